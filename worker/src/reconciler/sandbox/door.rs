//! The way into a sandbox for commands and files, which bypass the task that owns it.

use std::{sync::Arc, time::Duration};

use coppice_mesh::Link;
use coppice_proto::{Code, Error, Result, limits};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

pub struct Door {
    state: Mutex<State>,
    evictions: watch::Sender<Error>,
}

struct State {
    /// The agent, or why callers are turned away.
    way: Result<Link>,
    visitors: usize,
    /// Those of the visitors that are no use of the sandbox.
    onlookers: usize,
    last_used: Instant,
    /// No call has come since the sandbox was found idle.
    idle: bool,
    /// A call failed in a way that a healthy agent would not cause.
    suspect: bool,
}

impl Door {
    pub fn closed() -> Arc<Self> {
        let refusal = Code::StaleEpoch.because("the sandbox is not ready yet");
        let (evictions, _) = watch::channel(refusal.clone());
        let state = State {
            way: Err(refusal),
            visitors: 0,
            onlookers: 0,
            last_used: Instant::now(),
            idle: false,
            suspect: false,
        };
        Arc::new(Self { state: Mutex::new(state), evictions })
    }

    pub fn open(&self, agent: Link) {
        let mut state = self.state.lock();
        if state.way.is_err() {
            (state.way, state.last_used) = (Ok(agent), Instant::now());
        }
    }

    /// Turns new calls away. Those inside carry on.
    pub fn close(&self, refusal: Error) {
        self.state.lock().way = Err(refusal);
    }

    /// Notes that the sandbox is idle, unless it was used within `quiet`.
    pub fn note_idle(&self, quiet: Duration) -> bool {
        let mut state = self.state.lock();
        state.idle = state.unused_for(quiet);
        state.idle
    }

    /// Closes, unless a call has come since [`Self::note_idle`]. None can slip in between.
    pub fn close_if_idle(&self, refusal: Error) -> bool {
        let mut state = self.state.lock();
        if state.idle {
            state.way = Err(refusal);
        }
        state.idle
    }

    /// Ends the calls inside.
    pub fn evict(&self, why: Error) {
        self.evictions.send_replace(why);
    }

    /// Closes and evicts.
    pub fn shut(&self, why: Error) {
        self.close(why.clone());
        self.evict(why);
    }

    pub fn unused_for(&self, quiet: Duration) -> bool {
        self.state.lock().unused_for(quiet)
    }

    /// The time since the last call ended, or zero while one is in flight.
    pub fn time_unused(&self) -> Duration {
        let state = self.state.lock();
        if state.unused_for(Duration::ZERO) { state.last_used.elapsed() } else { Duration::ZERO }
    }

    /// Whether anyone depends on the agent now, or was let down by it since this was last asked.
    pub fn agent_is_wanted(&self) -> bool {
        let mut state = self.state.lock();
        std::mem::take(&mut state.suspect) || state.visitors > 0
    }

    pub fn enter(self: &Arc<Self>) -> Result<(Visit, Link)> {
        self.admit(true)
    }

    /// Enters without keeping the sandbox awake.
    pub fn look_in(self: &Arc<Self>) -> Result<(Visit, Link)> {
        self.admit(false)
    }

    fn admit(self: &Arc<Self>, is_use: bool) -> Result<(Visit, Link)> {
        let mut state = self.state.lock();
        let agent = state.way.clone()?;
        if state.visitors >= limits::OPEN_CALLS {
            return Err(Code::LimitExceeded.because(format!(
                "a sandbox takes {} requests and streams at once; close some first",
                limits::OPEN_CALLS
            )));
        }
        state.visitors += 1;
        if is_use {
            state.idle = false;
        } else {
            state.onlookers += 1;
        }
        Ok((Visit { door: self.clone(), evictions: self.evictions.subscribe(), is_use }, agent))
    }
}

impl State {
    fn unused_for(&self, quiet: Duration) -> bool {
        self.visitors == self.onlookers && self.last_used.elapsed() >= quiet
    }
}

/// One call in flight.
pub struct Visit {
    door: Arc<Door>,
    evictions: watch::Receiver<Error>,
    is_use: bool,
}

impl Visit {
    pub async fn evicted(&mut self) -> Error {
        // The sender lives in the door, which this holds.
        _ = self.evictions.changed().await;
        self.evictions.borrow().clone()
    }

    /// The connection to the agent broke. If that is because the VM ended, the reason is a moment
    /// away, and worth the wait.
    pub async fn broken(&mut self) -> Error {
        self.door.state.lock().suspect = true;
        let explained = tokio::time::timeout(Duration::from_secs(1), self.evicted()).await;
        explained.unwrap_or_else(|_| {
            Code::AgentUnresponsive.because("the guest's agent broke off the call")
        })
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut state = self.door.state.lock();
        state.visitors -= 1;
        if self.is_use {
            state.last_used = Instant::now();
        } else {
            state.onlookers -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn open_door() -> Arc<Door> {
        let door = Door::closed();
        door.open(Link::new(tower::service_fn(|_| std::future::pending())));
        door
    }

    #[tokio::test]
    async fn a_call_after_the_idle_report_keeps_the_door_open() {
        let (door, refusal) = (open_door(), Code::SandboxSuspended.because("asleep"));
        assert!(door.note_idle(Duration::ZERO));
        let visit = door.enter().unwrap();
        assert!(!door.note_idle(Duration::ZERO));
        drop(visit);
        assert!(!door.close_if_idle(refusal.clone()));
        assert!(door.note_idle(Duration::ZERO));
        assert!(door.close_if_idle(refusal.clone()));
        assert_eq!(door.enter().err(), Some(refusal));
    }

    #[tokio::test]
    async fn looking_in_does_not_keep_a_sandbox_awake() {
        let door = open_door();
        let _inside = door.look_in().unwrap();
        assert!(door.note_idle(Duration::ZERO));
        drop(door.look_in().unwrap());
        assert!(door.close_if_idle(Code::SandboxSuspended.because("asleep")));
    }

    #[tokio::test]
    async fn an_eviction_ends_only_the_calls_that_were_inside() {
        let (door, why) = (open_door(), Code::AgentUnresponsive.because("silent"));
        let (mut before, _) = door.enter().unwrap();
        door.evict(why.clone());
        let (mut after, _) = door.enter().unwrap();
        assert_eq!(before.evicted().await, why);
        assert_eq!(after.evicted().now_or_never(), None);
    }

    #[tokio::test]
    async fn calls_past_the_limit_are_refused() {
        let door = open_door();
        let mut visits: Vec<_> = (0..limits::OPEN_CALLS).map(|_| door.enter().unwrap()).collect();
        assert_eq!(door.enter().err().unwrap().code, Code::LimitExceeded);
        visits.pop();
        assert!(door.enter().is_ok());
    }
}
