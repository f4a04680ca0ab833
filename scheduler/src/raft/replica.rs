//! The ledger as its leader reads and writes it, for one term.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{Call, Code, Error, Result};
use coppice_telemetry::Phase;
use openraft::{
    Instant as _, ReadPolicy,
    async_runtime::WatchReceiver,
    errors::{LinearizableReadError, RaftError},
    type_config::alias::LeaderIdOf,
};
use prost::Message;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Member, Types, Verdict,
    batcher::{Batcher, WriteError},
    now_ms, unavailable,
};
use crate::{
    feed::{Feed, PendingCall},
    ledger::{Ledger, Refusal},
    stored::{Command, Entry, Idempotency},
};

/// Once its term is over, a replica adds no entry and confirms no read, even if its member leads
/// again.
pub struct Replica {
    pub feed: Arc<Feed>,
    pub(super) member: Arc<Member>,
    pub(super) leader: LeaderIdOf<Types>,
    /// Held while the membership changes.
    pub(super) changing: Mutex<()>,
    over: CancellationToken,
    batcher: Batcher,
    /// Tracks the batcher's task.
    writing: TaskTracker,
    /// Rounds of heartbeats that confirm reads: how many have begun, and the last to succeed.
    rounds_begun: AtomicU64,
    round_confirmed: Mutex<u64>,
}

impl Replica {
    pub(super) async fn begin(member: Arc<Member>, leader: LeaderIdOf<Types>) -> Result<Arc<Self>> {
        let (over, writing) = (CancellationToken::new(), TaskTracker::new());
        let (batcher, writer) = Batcher::new(&member, leader);
        writing.spawn(over.clone().run_until_cancelled_owned(writer));
        let replica = Self {
            feed: member.state.feed.clone(),
            member,
            leader,
            changing: Mutex::default(),
            over,
            batcher,
            writing,
            rounds_begun: AtomicU64::new(0),
            round_confirmed: Mutex::new(0),
        };
        let settle = async {
            replica.read_barrier().await?;
            // This member may have led earlier in the same Raft term, and may have entries in
            // flight. The metrics include them all by now, because the barrier above came after
            // them.
            let last = replica.member.metrics(|it| it.last_log_index);
            let wait = replica.member.raft.wait(None);
            wait.applied_index_at_least(last, "becoming leader").await.map_err(unavailable)?;
            replica.finish_change().await
        };
        tokio::select! {
            biased;
            settled = settle => settled?,
            () = replica.deposed() => return Err(term_over()),
        }
        replica.feed.expire_pending_cleanups(Duration::ZERO);
        Ok(Arc::new(replica))
    }

    /// The Raft term. Successive `Leader`s on one member may share it.
    pub fn term(&self) -> u64 {
        self.leader.term
    }

    /// The endpoints of the group's members.
    pub fn endpoints(&self) -> watch::Receiver<Vec<String>> {
        self.member.endpoints.subscribe()
    }

    /// Resolves when another member leads, or might: the quorum has been silent for as long as
    /// its members wait before an election.
    pub async fn deposed(&self) {
        let (member, config) = (&self.member, &self.member.config);
        let mut changes = member.raft.server_metrics();
        let began = Instant::now();
        let watch = async {
            while member.leadership() == Some(self.leader) {
                let heard = member.metrics(|it| it.last_quorum_acked);
                let silence = heard.map_or(began.elapsed(), |at| at.elapsed());
                if silence > config.election_timeout && !member.is_alone() {
                    break;
                }
                if let Ok(Err(_)) = timeout(config.heartbeat, changes.changed()).await {
                    break;
                }
            }
        };
        self.over.run_until_cancelled(watch).await;
    }

    /// Ends the term and fails every waiting call. Nothing more reaches Raft once this returns.
    pub async fn end(&self) {
        self.over.cancel();
        self.writing.close();
        self.writing.wait().await;
        self.feed.fail_pending_calls();
    }

    pub fn is_over(&self) -> bool {
        self.over.is_cancelled()
    }

    pub(super) async fn in_term<T>(
        &self,
        work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Result<T> {
        self.over.run_until_cancelled(work).await.unwrap_or_else(|| Err(term_over()))
    }

    /// Ends the term, and returns the error for the call that found it must end.
    pub(super) fn resign(&self) -> Error {
        self.over.cancel();
        term_over()
    }

    /// Waits until the ledger holds everything committed before the call, and a quorum has
    /// confirmed since the call that this member leads. Callers that arrive during a round share
    /// the next one.
    pub async fn read_barrier(&self) -> Result<()> {
        let too_early = self.rounds_begun.load(SeqCst);
        // Boxed, so that this rarely used state does not enlarge every call's future.
        let mut confirm = Box::pin(async {
            let mut confirmed = self.round_confirmed.lock().await;
            while *confirmed <= too_early {
                let round = self.rounds_begun.fetch_add(1, SeqCst) + 1;
                match self.member.raft.ensure_linearizable(ReadPolicy::ReadIndex).await {
                    Ok(read) if *read.committed_leader_id() == self.leader => *confirmed = round,
                    Err(RaftError::APIError(LinearizableReadError::QuorumNotEnough(_))) => {}
                    Err(RaftError::Fatal(error)) => return Err(unavailable(error)),
                    _ => return Err(self.resign()),
                }
            }
            Ok(())
        });
        self.in_term(confirm.as_mut()).await
    }

    /// A linearizable read.
    pub async fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> Result<T> {
        self.read_barrier().await?;
        Ok(self.read_local(read))
    }

    /// Reads what this member has applied so far, which may be stale.
    pub fn read_local<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.member.state.ledger.read())
    }

    /// Joins the earlier call with the same idempotency key, if there was one.
    pub fn find_original_call(&self, call: &Call) -> Result<Option<PendingCall>> {
        let Some(claim) = idempotency(call) else { return Ok(None) };
        self.read_local(|ledger| {
            let first = ledger.find_original_call(&call.tenant, &claim).transpose()?;
            Ok(first.map(|outcome| self.feed.follow(outcome)))
        })
    }

    /// Commits and applies a command. Returns `None` if it was planned from an outdated state.
    pub fn propose(
        &self,
        call: &Call,
        command: Command,
    ) -> impl Future<Output = Result<Option<PendingCall>>> + use<'_> {
        let entry = Entry {
            now_ms: now_ms(),
            tenant: call.tenant.clone(),
            idempotency: idempotency(call),
            traceparent: String::new(),
            key: call.key_id(),
            command: Some(command),
        };
        // Encoded at once, so that the future does not hold the command.
        let entry = Bytes::from(entry.encode_to_vec());
        let origin = self.feed.traces.expect(&entry, call);
        async move {
            let _held = origin;
            match Phase::Commit.of(self.in_term(pin!(self.write(entry)))).await? {
                Ok(pending) => Ok(Some(pending)),
                Err(Refusal::Error(error)) => Err(error),
                Err(Refusal::Outdated) => Ok(None),
            }
        }
    }

    async fn write(&self, entry: Bytes) -> Result<Verdict> {
        loop {
            match self.batcher.write(entry.clone()).await {
                Ok(verdict) => return Ok(verdict),
                // Wait until the quorum answers or the term ends.
                Err(WriteError::LeaseExpired) => self.read_barrier().await?,
                Err(WriteError::TermOver) => return Err(self.resign()),
                Err(WriteError::Fatal(error)) => return Err(error),
            }
        }
    }

    /// Commits one of the scheduler's own commands, which has no plan to recheck and no caller to
    /// answer.
    pub async fn commit(&self, command: Command) -> Result<()> {
        self.propose(&Call::default(), command).await.map(drop)
    }
}

fn idempotency(call: &Call) -> Option<Idempotency> {
    call.idempotency.clone().map(|claim| Idempotency { key: claim.key, digest: claim.digest })
}

fn term_over() -> Error {
    Code::Unavailable.because("the scheduler has ceased to lead; the call may yet take effect")
}
