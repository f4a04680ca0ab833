//! This member's status in its group, for readiness and metrics.

use openraft::Instant as _;
use tokio::time::timeout;

use super::Member;

pub struct MemberStatus {
    pub votes: bool,
    /// Whether another member leads, and was heard within an election timeout.
    pub follows: bool,
    pub term: u64,
    pub voters: u64,
    /// How many voters answer this leader's heartbeats.
    pub responding: u64,
    pub applied: u64,
}

impl Member {
    pub async fn status(&self) -> MemberStatus {
        let heard = self.raft.with_raft_state(|it| it.vote_last_modified()).await.ok().flatten();
        let fresh = heard.is_some_and(|at| at.elapsed() < self.config.election_timeout);
        self.metrics(|it| {
            let voters = || it.membership_config.voter_ids();
            // The vote survives a restart, so only a commit in this term shows that its leader is
            // still alive.
            let commits =
                it.cluster_committed.is_some_and(|id| id.leader_id.term == it.current_term);
            MemberStatus {
                votes: voters().any(|id| id == self.id),
                follows: fresh && commits && it.current_leader.is_some_and(|id| id != self.id),
                term: it.current_term,
                voters: voters().count() as u64,
                responding: voters().filter(|id| self.has_heard_from(it, *id)).count() as u64,
                applied: it.last_applied.map_or(0, |id| id.index),
            }
        })
    }

    /// Whether this member applies, within a heartbeat, every entry that it now knows to be
    /// committed. It must wait, because a busy group always has an entry in flight.
    pub async fn is_caught_up(&self) -> bool {
        let committed = self.metrics(|it| it.cluster_committed.map(|id| id.index));
        let wait = self.raft.wait(None);
        let applied = wait.applied_index_at_least(committed, "readiness");
        matches!(timeout(self.config.heartbeat, applied).await, Ok(Ok(_)))
    }
}
