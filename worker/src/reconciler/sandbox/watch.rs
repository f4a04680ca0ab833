//! Watches a running sandbox for the two things that only its worker can see: trouble and idleness.
//! A sandbox that nobody is using, and that has no idle timer, is never disturbed.

use std::time::Duration;

use coppice_proto::{Code, cluster::Reason};
use tokio::time::sleep;

use super::Door;
use crate::reconciler::machine::{Condition, Guest};

const HEALTH_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_millis(500);

/// Returns when the sandbox's trouble is no longer `known`: it has some other, or none.
pub async fn health(door: &Door, vm: &dyn Guest, known: Option<&Reason>) -> Option<Reason> {
    loop {
        sleep(HEALTH_INTERVAL).await;
        if known.is_none() && !door.agent_is_wanted() {
            continue;
        }
        let trouble = match vm.examine().await {
            Condition::Well => None,
            Condition::Waiting => continue,
            Condition::Troubled(error) => Some(error),
        };
        // A guest that waits for the store will answer in the end, so its callers wait too.
        if let Some(error) = trouble.as_ref().filter(|it| it.code == Code::AgentUnresponsive) {
            door.evict(error.clone());
        }
        let trouble = trouble.map(Reason::from);
        if trouble.as_ref().map(|it| &it.code) != known.map(|it| &it.code) {
            return trouble;
        }
    }
}

/// Returns once nothing has used the sandbox, or kept it awake, for `limit`.
pub async fn idleness(door: &Door, vm: &dyn Guest, limit: Option<Duration>) {
    let Some(limit) = limit else { return std::future::pending().await };
    loop {
        sleep(IDLE_INTERVAL).await;
        if door.unused_for(limit) && vm.has_rested(limit).await && door.note_idle(limit) {
            return;
        }
    }
}
