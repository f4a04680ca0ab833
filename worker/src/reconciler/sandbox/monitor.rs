//! Watches a running sandbox for the two things that only its worker can see: bad health and
//! idleness. Neither polls a sandbox that nobody is using, unless it has an idle timer.

use std::time::Duration;

use coppice_proto::{Code, cluster::Reason};
use tokio::time::sleep;

use super::RequestGate;
use crate::reconciler::backend::{GuestHealth, RunningVm};

const HEALTH_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_millis(500);

/// Waits until the sandbox's problem differs from `known`. Returns the new one, or `None` if it is
/// healthy.
pub async fn health(
    gate: &RequestGate,
    vm: &dyn RunningVm,
    known: Option<&Reason>,
) -> Option<Reason> {
    loop {
        sleep(HEALTH_INTERVAL).await;
        if known.is_none() && !gate.needs_health_check() {
            continue;
        }
        let problem = match vm.check_health().await {
            GuestHealth::Healthy => None,
            GuestHealth::WaitingForStore => continue,
            GuestHealth::Unhealthy(error) => Some(error),
        };
        // A guest that waits for the store will answer in the end, so its callers wait too.
        if let Some(error) = problem.as_ref().filter(|it| it.code == Code::AgentUnresponsive) {
            gate.abort_requests(error.clone());
        }
        let problem = problem.map(Reason::from);
        if problem.as_ref().map(|it| &it.code) != known.map(|it| &it.code) {
            return problem;
        }
    }
}

/// Returns once nothing has used the sandbox, or kept it awake, for `limit`.
pub async fn idleness(gate: &RequestGate, vm: &dyn RunningVm, limit: Option<Duration>) {
    let Some(limit) = limit else { return std::future::pending().await };
    loop {
        sleep(IDLE_INTERVAL).await;
        if gate.unused_for(limit) && vm.is_idle_for(limit).await && gate.note_idle(limit) {
            return;
        }
    }
}
