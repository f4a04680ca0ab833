//! Which workers are in touch. This stays out of the log, and shows only in answers.

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::{
    Code, Error, Result,
    cluster::{Route, State},
};
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::stored::Sandbox;

/// From worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Silent,
    /// Gone for no longer than a restart takes.
    Away,
    Attending,
}

struct Seat {
    stream: Stream,
    /// When its next heartbeat is due, once it has sent one. A frozen worker's stream stays open.
    due: Option<Instant>,
}

impl Seat {
    fn empty() -> Self {
        Self { stream: Stream::Closed(Instant::now()), due: None }
    }
}

enum Stream {
    /// The token ends it, should the worker open another.
    Open(CancellationToken),
    Closed(Instant),
}

pub struct Presence {
    seats: watch::Sender<BTreeMap<String, Seat>>,
    /// Between heartbeats.
    pace: Duration,
    patience: Duration,
}

impl Presence {
    pub fn new(known: &[String], pace: Duration, patience: Duration) -> Self {
        let seats = known.iter().map(|name| (name.clone(), Seat::empty()));
        Self { seats: watch::Sender::new(seats.collect()), pace, patience }
    }

    pub fn attend(&self, worker: &str) -> Attendance<'_> {
        let superseded = CancellationToken::new();
        self.seats.send_modify(|seats| {
            let earlier = seats.remove(worker);
            if let Some(Seat { stream: Stream::Open(earlier), .. }) = &earlier {
                earlier.cancel();
            }
            let due = earlier.and_then(|it| it.due).map(|_| Instant::now() + self.pace);
            seats.insert(worker.to_owned(), Seat { stream: Stream::Open(superseded.clone()), due });
        });
        Attendance { presence: self, worker: worker.to_owned(), superseded }
    }

    /// Seats those whose hello was committed, but who were gone before they could attend.
    pub fn expect<'a>(&self, workers: impl ExactSizeIterator<Item = &'a String>) {
        self.seats.send_modify(|seats| {
            if seats.len() < workers.len() {
                workers.for_each(|name| _ = seats.entry(name.clone()).or_insert_with(Seat::empty));
            }
        });
    }

    pub fn note_heartbeat(&self, worker: &str) {
        self.seats.send_modify(|seats| {
            if let Some(seat) = seats.get_mut(worker) {
                seat.due = Some(Instant::now() + self.pace);
            }
        });
    }

    pub async fn anyone(&self) {
        let open = |seat: &Seat| matches!(seat.stream, Stream::Open(_));
        _ = self.seats.subscribe().wait_for(|seats| seats.values().any(open)).await;
    }

    pub fn standing(&self, worker: &str) -> Standing {
        let seats = self.seats.borrow();
        seats.get(worker).map_or(Standing::Away, |seat| self.judge(seat, Instant::now()))
    }

    #[cfg(test)]
    pub fn is_away(&self, worker: &str) -> bool {
        self.standing(worker) == Standing::Away
    }

    pub fn silent(&self) -> Vec<String> {
        let (seats, now) = (self.seats.borrow(), Instant::now());
        let silent = seats.iter().filter(|(_, seat)| self.judge(seat, now) == Standing::Silent);
        silent.map(|(name, _)| name.clone()).collect()
    }

    fn judge(&self, seat: &Seat, now: Instant) -> Standing {
        let missed_since = match (&seat.stream, seat.due) {
            (Stream::Closed(since), due) => due.map_or(*since, |due| due.min(*since)),
            (Stream::Open(_), Some(due)) if now > due + self.pace => due,
            (Stream::Open(_), _) => return Standing::Attending,
        };
        if now < missed_since + self.patience { Standing::Away } else { Standing::Silent }
    }

    pub fn check_reachable(&self, sandbox: &Sandbox) -> Result<()> {
        match sandbox.worker() {
            Some(worker) if self.standing(worker) == Standing::Silent => Err(unreachable(worker)),
            _ => Ok(()),
        }
    }

    /// Shows the sandbox as unreachable if its worker is silent.
    pub fn overlay(&self, mut route: Route) -> Route {
        if let Some(sandbox) = &mut route.sandbox
            && let Some(worker) = &sandbox.worker
            && self.standing(worker) == Standing::Silent
        {
            sandbox.reason = Some(unreachable(worker).into());
            sandbox.set_state(State::Unreachable);
            // The worker may return with no entry to mark it. The true route must then win.
            route.version -= 1;
        }
        route
    }
}

pub fn unreachable(worker: &str) -> Error {
    Code::WorkerUnreachable.because(format!("worker {worker} has lost touch with the scheduler"))
}

/// A worker attends for as long as this lives.
pub struct Attendance<'a> {
    presence: &'a Presence,
    worker: String,
    superseded: CancellationToken,
}

impl Attendance<'_> {
    pub async fn superseded(&self) {
        self.superseded.cancelled().await;
    }
}

impl Drop for Attendance<'_> {
    fn drop(&mut self) {
        self.presence.seats.send_modify(|seats| {
            if let Some(seat) =
                seats.get_mut(&self.worker).filter(|_| !self.superseded.is_cancelled())
            {
                seat.stream = Stream::Closed(Instant::now());
            }
        });
    }
}
