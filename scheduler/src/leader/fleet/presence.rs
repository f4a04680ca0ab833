//! Tracks which workers are connected. This is not in the Raft log, and shows only in API answers.

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::{
    Code, Error, Result,
    cluster::{Route, State},
};
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::stored::Sandbox;

/// Ordered from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liveness {
    Unreachable,
    /// Disconnected, but for no longer than a restart takes.
    Disconnected,
    Connected,
}

struct Session {
    stream: Stream,
    /// When the next heartbeat is due, once the worker has sent one. The stream alone proves
    /// nothing, since a frozen worker's stream stays open.
    due: Option<Instant>,
}

impl Session {
    fn disconnected() -> Self {
        Self { stream: Stream::Closed(Instant::now()), due: None }
    }
}

enum Stream {
    /// The token ends this stream if the worker opens another.
    Open(CancellationToken),
    Closed(Instant),
}

pub struct Presence {
    sessions: watch::Sender<BTreeMap<String, Session>>,
    /// The time between heartbeats.
    heartbeat_interval: Duration,
    unreachable_after: Duration,
}

impl Presence {
    pub fn new(
        known: &[String],
        heartbeat_interval: Duration,
        unreachable_after: Duration,
    ) -> Self {
        let sessions = known.iter().map(|name| (name.clone(), Session::disconnected()));
        Self {
            sessions: watch::Sender::new(sessions.collect()),
            heartbeat_interval,
            unreachable_after,
        }
    }

    pub fn connect(&self, worker: &str) -> ConnectionGuard<'_> {
        let superseded = CancellationToken::new();
        self.sessions.send_modify(|sessions| {
            let earlier = sessions.remove(worker);
            if let Some(Session { stream: Stream::Open(earlier), .. }) = &earlier {
                earlier.cancel();
            }
            let due =
                earlier.and_then(|it| it.due).map(|_| Instant::now() + self.heartbeat_interval);
            sessions.insert(
                worker.to_owned(),
                Session { stream: Stream::Open(superseded.clone()), due },
            );
        });
        ConnectionGuard { presence: self, worker: worker.to_owned(), superseded }
    }

    /// Starts to track the workers that registered, but disconnected before they opened a stream.
    pub fn track<'a>(&self, workers: impl ExactSizeIterator<Item = &'a String>) {
        self.sessions.send_modify(|sessions| {
            if sessions.len() < workers.len() {
                workers.for_each(|name| {
                    _ = sessions.entry(name.clone()).or_insert_with(Session::disconnected)
                });
            }
        });
    }

    pub fn note_heartbeat(&self, worker: &str) {
        self.sessions.send_modify(|sessions| {
            if let Some(session) = sessions.get_mut(worker) {
                session.due = Some(Instant::now() + self.heartbeat_interval);
            }
        });
    }

    pub async fn wait_for_any(&self) {
        let open = |session: &Session| matches!(session.stream, Stream::Open(_));
        _ = self.sessions.subscribe().wait_for(|sessions| sessions.values().any(open)).await;
    }

    pub fn liveness(&self, worker: &str) -> Liveness {
        let sessions = self.sessions.borrow();
        sessions
            .get(worker)
            .map_or(Liveness::Disconnected, |session| self.classify(session, Instant::now()))
    }

    #[cfg(test)]
    pub fn is_disconnected(&self, worker: &str) -> bool {
        self.liveness(worker) == Liveness::Disconnected
    }

    pub fn unreachable_workers(&self) -> Vec<String> {
        let (sessions, now) = (self.sessions.borrow(), Instant::now());
        let unreachable_workers = sessions
            .iter()
            .filter(|(_, session)| self.classify(session, now) == Liveness::Unreachable);
        unreachable_workers.map(|(name, _)| name.clone()).collect()
    }

    fn classify(&self, session: &Session, now: Instant) -> Liveness {
        let missed_since = match (&session.stream, session.due) {
            (Stream::Closed(since), due) => due.map_or(*since, |due| due.min(*since)),
            (Stream::Open(_), Some(due)) if now > due + self.heartbeat_interval => due,
            (Stream::Open(_), _) => return Liveness::Connected,
        };
        if now < missed_since + self.unreachable_after {
            Liveness::Disconnected
        } else {
            Liveness::Unreachable
        }
    }

    pub fn check_reachable(&self, sandbox: &Sandbox) -> Result<()> {
        match sandbox.worker() {
            Some(worker) if self.liveness(worker) == Liveness::Unreachable => {
                Err(unreachable(worker))
            }
            _ => Ok(()),
        }
    }

    /// Shows the sandbox as unreachable if its worker is.
    pub fn mark_if_unreachable(&self, mut route: Route) -> Route {
        if let Some(sandbox) = &mut route.sandbox
            && let Some(worker) = &sandbox.worker
            && self.liveness(worker) == Liveness::Unreachable
        {
            sandbox.reason = Some(unreachable(worker).into());
            sandbox.set_state(State::Unreachable);
            // The worker may reconnect without any new entry, so the stored route must have the
            // higher version.
            route.version -= 1;
        }
        route
    }
}

pub fn unreachable(worker: &str) -> Error {
    Code::WorkerUnreachable.because(format!("worker {worker} has lost touch with the scheduler"))
}

/// The worker counts as connected until this is dropped.
pub struct ConnectionGuard<'a> {
    presence: &'a Presence,
    worker: String,
    superseded: CancellationToken,
}

impl ConnectionGuard<'_> {
    pub async fn superseded(&self) {
        self.superseded.cancelled().await;
    }
}

impl Drop for ConnectionGuard<'_> {
    fn drop(&mut self) {
        self.presence.sessions.send_modify(|sessions| {
            if let Some(session) =
                sessions.get_mut(&self.worker).filter(|_| !self.superseded.is_cancelled())
            {
                session.stream = Stream::Closed(Instant::now());
            }
        });
    }
}
