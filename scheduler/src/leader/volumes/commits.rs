//! Takes writers' commits to a volume. `ledger::mounts` decides which take effect.
//!
//! A writer that loses must build its commit again, so if all raced freely, each winner would waste
//! the work of every other. Commits to one volume therefore queue, and a writer that is told of a
//! conflict keeps its place at the front for a short while. That is only an optimization: the
//! ledger's comparison of revisions is what keeps the volume right.

use std::{collections::HashMap, sync::Arc, time::Duration};

use coppice_mesh::{Peer, Role};
use coppice_proto::{
    Call, Code, Result,
    cluster::{CommitReply, VolumeCommit, volume_commit::Writer},
};
use coppice_telemetry::Counter;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedMutexGuard, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{backups::VolumeBackups, heads::HeadPolls, pacing::CommitPacer, tickets::Tickets};
use crate::{
    leader::{
        context::Context,
        proposer::{Attempt, KeyedMutex, Plan, Proposer},
        validate,
        workers::authorize::check_unrevoked,
    },
    ledger::{CommitCheck, Ledger, volume_is_gone},
    raft::now_ms,
    stored::Command,
};

/// How long other commits wait for a writer that was told of a conflict.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);

static COMMITS: Counter<1> = Counter::new(
    "coppice_volume_head_commits",
    "Commits to volumes that the leader answered",
    ["outcome"],
);

/// The lock on a volume's queue, kept for one writer's next commit.
struct CommitReservation {
    writer: Option<Writer>,
    lock: OwnedMutexGuard<()>,
    /// Dropping this tells the turn's timer that the turn was taken.
    _taken: oneshot::Sender<()>,
}

pub struct Commits {
    cx: Arc<Context>,
    proposer: Arc<Proposer>,
    heads: Arc<HeadPolls>,
    tickets: Arc<Tickets>,
    backups: Arc<VolumeBackups>,
    pacer: CommitPacer,
    queues: KeyedMutex,
    /// By volume.
    turns: Arc<Mutex<HashMap<String, CommitReservation>>>,
}

impl Commits {
    pub(super) fn new(
        cx: &Arc<Context>,
        proposer: &Arc<Proposer>,
        heads: &Arc<HeadPolls>,
        tickets: &Arc<Tickets>,
        backups: &Arc<VolumeBackups>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            proposer: proposer.clone(),
            heads: heads.clone(),
            tickets: tickets.clone(),
            backups: backups.clone(),
            pacer: CommitPacer::default(),
            queues: KeyedMutex::default(),
            turns: Arc::default(),
        }
    }

    pub async fn commit(&self, peer: &Peer, commit: &VolumeCommit) -> Result<CommitReply> {
        peer.must_be(Role::Worker, &commit.worker)?;
        self.cx.replica.read_local(|ledger| check_unrevoked(ledger, peer))?;
        validate::volume_commit(commit)?;

        let lock = self.wait_for_turn(commit).await?;
        let accepted = self.propose(commit).await.inspect_err(|_| COMMITS.add(["refused"], 1))?;
        COMMITS.add([if accepted { "accepted" } else { "conflict" }], 1);
        if accepted {
            drop(lock);
            self.settle(commit).await?;
        } else {
            self.keep_turn(commit, lock);
        }
        let head = |ledger: &Ledger| Some(ledger.volume_head(&ledger.volumes.get(&commit.volume)?));
        let head =
            self.cx.replica.read_local(head).ok_or_else(|| volume_is_gone(&commit.volume))?;
        Ok(CommitReply { accepted, head: Some(head) })
    }

    /// Returns whether the commit has taken effect, now or earlier.
    async fn propose(&self, commit: &VolumeCommit) -> Result<bool> {
        let token = match &commit.writer {
            Some(Writer::Token(token)) => Some(token.as_str()),
            _ => None,
        };
        let call = match token.map(|token| self.tickets.writer(token, commit)).transpose()? {
            Some(writer) if writer.last_commit == Some(commit.id) => return Ok(true),
            Some(writer) => writer.call,
            None => Call::default(),
        };
        // A conflict needs no quorum. The revision has moved past the commit's base, and the same
        // state shows that this commit is not what moved it.
        let plan = |ledger: &Ledger| {
            Ok(match ledger.check_commit(commit, now_ms())? {
                CommitCheck::Applies(_) => Command::CommitVolume(commit.clone()).into(),
                CommitCheck::Repeat => Plan::Blocked(true),
                CommitCheck::Conflict => Plan::Blocked(false),
            })
        };
        let is_ahead = |ledger: &Ledger| commit.base > ledger.header.revision;
        // A base that this leader has not seen comes from a later one.
        if self.cx.replica.read_local(is_ahead) {
            self.cx.replica.read_barrier().await?;
        }
        match self.proposer.try_propose(&call, plan).await? {
            Attempt::Blocked(accepted) => Ok(accepted),
            Attempt::Accepted(..) => {
                token.inspect(|token| self.tickets.note_commit(token, commit.id));
                Ok(true)
            }
        }
    }

    /// Waits for all that the answer to an accepted commit promises.
    async fn settle(&self, commit: &VolumeCommit) -> Result<()> {
        let known = self.heads.wait_until_known(&commit.volume, Some(&commit.worker));
        let ((), recorded) = tokio::join!(known, self.backups.record(&commit.volume));
        // The commit has taken effect, so the writer must repeat it and never take this as a refusal.
        recorded.map_err(|error| Code::StoreUnavailable.because(error.message))
    }

    /// A writer that has kept its turn has waited for its tenant's rate already.
    async fn wait_for_turn(&self, commit: &VolumeCommit) -> Result<OwnedMutexGuard<()>> {
        let kept = {
            let mut turns = self.turns.lock();
            let is_ours =
                turns.get(&commit.volume).is_some_and(|turn| turn.writer == commit.writer);
            is_ours.then(|| turns.remove(&commit.volume)).flatten().map(|turn| turn.lock)
        };
        if let Some(lock) = kept {
            return Ok(lock);
        }
        // A file call's commit is left to the limits on requests.
        if let Some(Writer::Mount(_)) = commit.writer
            && let Some(volume) = self.cx.replica.read_local(|it| it.volumes.get(&commit.volume))
        {
            let wait = self.pacer.reserve(volume.info.tenant, Instant::now())?;
            if !wait.is_zero() {
                sleep(wait).await;
            }
        }
        Ok(self.queues.lock(&commit.volume).await)
    }

    fn keep_turn(&self, commit: &VolumeCommit, lock: OwnedMutexGuard<()>) {
        let ((_taken, mut taken), turns) = (oneshot::channel(), self.turns.clone());
        let (volume, writer) = (commit.volume.clone(), commit.writer.clone());
        turns.lock().insert(volume.clone(), CommitReservation { writer, lock, _taken });
        self.cx.spawn(async move {
            if timeout(TURN_TIMEOUT, &mut taken).await.is_err() {
                let mut turns = turns.lock();
                // Checked again under the lock, since the volume's turn may now be another's.
                if taken.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
                    turns.remove(&volume);
                }
            }
        });
    }
}
