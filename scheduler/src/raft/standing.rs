//! How this member stands in its group, as an operator would ask.

use openraft::Instant as _;
use tokio::time::timeout;

use super::Member;

pub struct Standing {
    pub votes: bool,
    /// Whether another member leads, and was heard within an election timeout.
    pub follows: bool,
    pub term: u64,
    pub voters: u64,
    /// Of the voters, by a leader's heartbeats.
    pub answering: u64,
    pub applied: u64,
}

impl Member {
    pub async fn standing(&self) -> Standing {
        let heard = self.raft.with_raft_state(|it| it.vote_last_modified()).await.ok().flatten();
        let fresh = heard.is_some_and(|at| at.elapsed() < self.config.election_timeout);
        self.metrics(|it| {
            let voters = || it.membership_config.voter_ids();
            // The vote outlives a restart. Only word of a commit shows that its leader does too.
            let commits =
                it.cluster_committed.is_some_and(|id| id.leader_id.term == it.current_term);
            Standing {
                votes: voters().any(|id| id == self.id),
                follows: fresh && commits && it.current_leader.is_some_and(|id| id != self.id),
                term: it.current_term,
                voters: voters().count() as u64,
                answering: voters().filter(|id| self.hears(it, *id)).count() as u64,
                applied: it.last_applied.map_or(0, |id| id.index),
            }
        })
    }

    /// Whether it applies, within a heartbeat, all that it knows by now to be committed. A busy
    /// group always has some entry on its way.
    pub async fn keeps_up(&self) -> bool {
        let committed = self.metrics(|it| it.cluster_committed.map(|id| id.index));
        let wait = self.raft.wait(None);
        let applied = wait.applied_index_at_least(committed, "readiness");
        matches!(timeout(self.config.heartbeat, applied).await, Ok(Ok(_)))
    }
}
