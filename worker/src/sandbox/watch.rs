//! Watches a running sandbox for the two things that only its worker can see: trouble and idleness.
//! A sandbox that nobody is using, and that has no idle timer, is never disturbed.

use std::time::Duration;

use coppice_proto::{Code, Error, cluster::Reason};
use tokio::time::sleep;

use super::Door;
use crate::vm::{ANSWER_LIMIT, Agent, Stall, Vitals};

const HEALTH_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_millis(500);

/// Returns when the sandbox's trouble is no longer `known`: it has some other, or none.
pub async fn health(
    door: &Door,
    agent: &Agent,
    vitals: &Vitals,
    known: Option<&Reason>,
) -> Option<Reason> {
    loop {
        sleep(HEALTH_INTERVAL).await;
        if known.is_none() && !door.agent_is_wanted() {
            continue;
        }
        let trouble = match vitals.stall().await {
            Some(Stall::Failing(cause)) => Some(Code::StoreUnavailable.because(cause)),
            Some(Stall::Slow) => continue,
            None => probe(agent, vitals).await,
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

async fn probe(agent: &Agent, vitals: &Vitals) -> Option<Error> {
    let answered = vitals.within(ANSWER_LIMIT, async { Ok(agent.status().await) }).await;
    answered.err()?.downcast().ok()
}

/// Returns once nothing has used the sandbox, or kept it awake, for `limit`.
pub async fn idleness(door: &Door, agent: &Agent, limit: Option<Duration>) {
    let Some(limit) = limit else { return std::future::pending().await };
    loop {
        sleep(IDLE_INTERVAL).await;
        if door.unused_for(limit) {
            let status = agent.status().await;
            let quiet = status.quiet_ms.is_none_or(|ms| Duration::from_millis(ms) >= limit);
            if status.awake_commands == 0 && quiet && door.note_idle(limit) {
                return;
            }
        }
    }
}
