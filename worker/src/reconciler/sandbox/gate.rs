//! Admits requests for commands and files to a sandbox. They bypass the task that owns it.

use std::{sync::Arc, time::Duration};

use coppice_mesh::Link;
use coppice_proto::{Code, Error, Result, limits};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

pub struct RequestGate {
    state: Mutex<State>,
    aborts: watch::Sender<Error>,
    /// See [`super::idle_time`]. It is set and cleared only while `state` is locked.
    pub(super) idle_since: watch::Sender<Option<Instant>>,
}

struct State {
    /// The link to the agent while the gate is open, or else the error for new requests.
    agent: Result<Link>,
    in_flight: usize,
    /// How many of the requests in flight do not count as use of the sandbox.
    passive: usize,
    last_used: Instant,
    /// No call has come since the sandbox was found idle.
    idle: bool,
    /// A call failed in a way that a healthy agent would not cause.
    agent_failed: bool,
}

impl RequestGate {
    pub fn closed() -> Arc<Self> {
        let refusal = Code::StaleEpoch.because("the sandbox is not ready yet");
        let (aborts, _) = watch::channel(refusal.clone());
        let state = State {
            agent: Err(refusal),
            in_flight: 0,
            passive: 0,
            last_used: Instant::now(),
            idle: false,
            agent_failed: false,
        };
        Arc::new(Self { state: Mutex::new(state), aborts, idle_since: watch::Sender::default() })
    }

    pub fn open(&self, agent: Link) {
        let mut state = self.state.lock();
        if state.agent.is_err() {
            (state.agent, state.last_used) = (Ok(agent), Instant::now());
            self.end_idle_time();
        }
    }

    /// Rejects new requests. Those in flight carry on.
    pub fn close(&self, refusal: Error) {
        let mut state = self.state.lock();
        state.agent = Err(refusal);
        self.begin_idle_time(Instant::now());
    }

    /// Counts the sandbox as idle for the last `quiet`, unless a request came in that time.
    pub(super) fn begin_idle_time_if_unused(&self, quiet: Duration) {
        let state = self.state.lock();
        if state.unused_for(quiet) {
            self.begin_idle_time(Instant::now() - quiet);
        }
    }

    fn begin_idle_time(&self, at: Instant) {
        self.idle_since.send_if_modified(|since| since.is_none() && since.replace(at).is_none());
    }

    fn end_idle_time(&self) {
        self.idle_since.send_if_modified(|since| since.take().is_some());
    }

    /// Notes that the sandbox is idle, unless it was used within `quiet`.
    pub fn note_idle(&self, quiet: Duration) -> bool {
        let mut state = self.state.lock();
        state.idle = state.unused_for(quiet);
        state.idle
    }

    /// Closes the gate, unless a request has come since [`Self::note_idle`]. The check and the
    /// close are atomic.
    pub fn close_if_idle(&self, refusal: Error) -> bool {
        let mut state = self.state.lock();
        if state.idle {
            state.agent = Err(refusal);
        }
        state.idle
    }

    /// Fails the requests in flight.
    pub fn abort_requests(&self, why: Error) {
        self.aborts.send_replace(why);
    }

    /// Rejects new requests, and fails those in flight.
    pub fn close_and_abort(&self, why: Error) {
        self.close(why.clone());
        self.abort_requests(why);
    }

    pub fn has_requests(&self) -> bool {
        self.state.lock().in_flight > 0
    }

    pub fn unused_for(&self, quiet: Duration) -> bool {
        self.state.lock().unused_for(quiet)
    }

    /// The time since the last call ended, or zero while one is in flight.
    pub fn time_unused(&self) -> Duration {
        let state = self.state.lock();
        if state.unused_for(Duration::ZERO) { state.last_used.elapsed() } else { Duration::ZERO }
    }

    /// Whether a request is in flight, or the agent has failed one since this was last called.
    pub fn needs_health_check(&self) -> bool {
        let mut state = self.state.lock();
        std::mem::take(&mut state.agent_failed) || state.in_flight > 0
    }

    pub fn enter(self: &Arc<Self>) -> Result<(RequestGuard, Link)> {
        self.admit(true)
    }

    /// Admits a request that does not keep the sandbox awake.
    pub fn enter_passive(self: &Arc<Self>) -> Result<(RequestGuard, Link)> {
        self.admit(false)
    }

    fn admit(self: &Arc<Self>, is_activity: bool) -> Result<(RequestGuard, Link)> {
        let mut state = self.state.lock();
        let agent = state.agent.clone()?;
        if state.in_flight >= limits::OPEN_CALLS {
            return Err(Code::LimitExceeded.because(format!(
                "a sandbox takes {} requests and streams at once; close some first",
                limits::OPEN_CALLS
            )));
        }
        state.in_flight += 1;
        if is_activity {
            state.idle = false;
            self.end_idle_time();
        } else {
            state.passive += 1;
        }
        Ok((
            RequestGuard { gate: self.clone(), aborts: self.aborts.subscribe(), is_activity },
            agent,
        ))
    }
}

impl State {
    fn unused_for(&self, quiet: Duration) -> bool {
        self.in_flight == self.passive && self.last_used.elapsed() >= quiet
    }
}

/// Counts one request as in flight until it is dropped.
pub struct RequestGuard {
    gate: Arc<RequestGate>,
    aborts: watch::Receiver<Error>,
    is_activity: bool,
}

impl RequestGuard {
    /// Fails as a new request would, if the gate has closed since this one came.
    pub fn check_gate(&self) -> Result<()> {
        self.gate.state.lock().agent.as_ref().map(drop).map_err(Clone::clone)
    }

    pub async fn aborted(&mut self) -> Error {
        // The sender lives in the gate, which this guard keeps alive.
        _ = self.aborts.changed().await;
        self.aborts.borrow().clone()
    }

    /// Returns the error for a broken connection to the agent. It waits a moment first, because if
    /// the VM has ended, that gives a better reason.
    pub async fn connection_lost(&mut self) -> Error {
        self.gate.state.lock().agent_failed = true;
        let explained = tokio::time::timeout(Duration::from_secs(1), self.aborted()).await;
        explained.unwrap_or_else(|_| {
            Code::AgentUnresponsive.because("the guest's agent broke off the call")
        })
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        let mut state = self.gate.state.lock();
        state.in_flight -= 1;
        if self.is_activity {
            state.last_used = Instant::now();
        } else {
            state.passive -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn open_gate() -> Arc<RequestGate> {
        let gate = RequestGate::closed();
        gate.open(Link::new(tower::service_fn(|_| std::future::pending())));
        gate
    }

    #[tokio::test]
    async fn a_call_after_the_idle_report_keeps_the_gate_open() {
        let (gate, refusal) = (open_gate(), Code::SandboxSuspended.because("asleep"));
        assert!(gate.note_idle(Duration::ZERO));
        let guard = gate.enter().unwrap();
        assert!(!gate.note_idle(Duration::ZERO));
        drop(guard);
        assert!(!gate.close_if_idle(refusal.clone()));
        assert!(gate.note_idle(Duration::ZERO));
        assert!(gate.close_if_idle(refusal.clone()));
        assert_eq!(gate.enter().err(), Some(refusal));
    }

    #[tokio::test]
    async fn a_passive_request_does_not_keep_a_sandbox_awake() {
        let gate = open_gate();
        let _passive = gate.enter_passive().unwrap();
        assert!(gate.note_idle(Duration::ZERO));
        drop(gate.enter_passive().unwrap());
        assert!(gate.close_if_idle(Code::SandboxSuspended.because("asleep")));
    }

    #[tokio::test]
    async fn an_abort_ends_only_the_requests_in_flight() {
        let (gate, why) = (open_gate(), Code::AgentUnresponsive.because("silent"));
        let (mut before, _) = gate.enter().unwrap();
        gate.abort_requests(why.clone());
        let (mut after, _) = gate.enter().unwrap();
        assert_eq!(before.aborted().await, why);
        assert_eq!(after.aborted().now_or_never(), None);
    }

    #[tokio::test]
    async fn calls_past_the_limit_are_refused() {
        let gate = open_gate();
        let mut guards: Vec<_> = (0..limits::OPEN_CALLS).map(|_| gate.enter().unwrap()).collect();
        assert_eq!(gate.enter().err().unwrap().code, Code::LimitExceeded);
        guards.pop();
        assert!(gate.enter().is_ok());
    }
}
