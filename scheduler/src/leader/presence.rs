//! Which workers are listening. This stays out of the log, and shows only in answers.

use std::{collections::HashMap, time::Duration};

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
    Lost,
    /// Gone for no longer than a restart takes.
    Away,
    Attending,
}

enum Seat {
    /// The token ends the stream, should the worker open another.
    Taken(CancellationToken),
    Empty {
        since: Instant,
    },
}

pub struct Presence {
    seats: watch::Sender<HashMap<String, Seat>>,
    patience: Duration,
}

impl Presence {
    pub fn new(known: impl Iterator<Item = String>, patience: Duration) -> Self {
        let seats = known.map(|name| (name, Seat::Empty { since: Instant::now() }));
        Self { seats: watch::Sender::new(seats.collect()), patience }
    }

    pub fn attend(&self, worker: &str) -> Attendance<'_> {
        let superseded = CancellationToken::new();
        self.seats.send_modify(|seats| {
            let seat = Seat::Taken(superseded.clone());
            if let Some(Seat::Taken(earlier)) = seats.insert(worker.to_owned(), seat) {
                earlier.cancel();
            }
        });
        Attendance { presence: self, worker: worker.to_owned(), superseded }
    }

    pub async fn anyone(&self) {
        let mut seats = self.seats.subscribe();
        _ = seats.wait_for(|seats| seats.values().any(|seat| matches!(seat, Seat::Taken(_)))).await;
    }

    pub fn standing(&self, worker: &str) -> Standing {
        self.seats.borrow().get(worker).map_or(Standing::Away, |seat| self.judge(seat))
    }

    pub fn lost(&self) -> Vec<String> {
        let seats = self.seats.borrow();
        let lost = seats.iter().filter(|(_, seat)| self.judge(seat) == Standing::Lost);
        lost.map(|(name, _)| name.clone()).collect()
    }

    fn judge(&self, seat: &Seat) -> Standing {
        match seat {
            Seat::Taken(_) => Standing::Attending,
            Seat::Empty { since } if since.elapsed() < self.patience => Standing::Away,
            Seat::Empty { .. } => Standing::Lost,
        }
    }

    pub fn check_reachable(&self, sandbox: &Sandbox) -> Result<()> {
        match sandbox.worker() {
            Some(worker) if self.standing(worker) == Standing::Lost => Err(unreachable(worker)),
            _ => Ok(()),
        }
    }

    /// Shows the sandbox as unreachable if its worker is lost.
    pub fn overlay(&self, mut route: Route) -> Route {
        if let Some(sandbox) = &mut route.sandbox
            && let Some(worker) = &sandbox.worker
            && self.standing(worker) == Standing::Lost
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
            if !self.superseded.is_cancelled() {
                seats.insert(self.worker.clone(), Seat::Empty { since: Instant::now() });
            }
        });
    }
}
