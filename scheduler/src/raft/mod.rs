//! The ledger inside openraft. Nothing outside this folder knows the library.

mod codec;
mod dump;
mod flush;
mod log;
mod machine;
mod network;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::DirBuilder,
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{Call, Code, Error, Result};
use openraft::{BasicNode, Raft, ReadPolicy, SnapshotPolicy};
use parking_lot::RwLock;

use self::{log::Log, machine::Machine, network::NoPeers};
use crate::{
    feed::{Feed, Progress},
    ledger::{Ledger, Refusal},
    stored::{Command, Entry, Idempotency},
};

openraft::declare_raft_types!(pub Types: D = Entry, R = Option<Result<Progress, Refusal>>);

const MEMBER: u64 = 1;
const ENTRIES_BETWEEN_DUMPS: u64 = 5000;
/// Covers the replay of the log on a slow machine.
const ELECTION_PATIENCE: Duration = Duration::from_secs(120);

/// This scheduler's member of the Raft group.
pub struct Replica {
    raft: Raft<Types, Machine>,
    ledger: Arc<RwLock<Ledger>>,
    pub feed: Arc<Feed>,
}

impl Replica {
    /// Returns once this member leads and has applied its whole log.
    pub async fn open(dir: &Path) -> io::Result<Self> {
        let dir = std::path::absolute(dir)?;
        let (log, machine) = tokio::task::spawn_blocking(move || {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
            dir.parent().map_or(Ok(()), flush::sync_path)?;
            Ok::<_, io::Error>((
                Log::open(&dir.join("log"), flush::sync_path)?,
                Machine::open(&dir)?,
            ))
        })
        .await??;
        let (ledger, feed) = (machine.ledger.clone(), machine.feed.clone());
        let config = openraft::Config {
            snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_BETWEEN_DUMPS),
            // The commit index is not stored, so only an election tells how much to apply.
            enable_leader_restore: Some(false),
            ..Default::default()
        };
        let config = Arc::new(config.validate().map_err(io::Error::other)?);
        let raft = Raft::new(MEMBER, config, NoPeers, log, machine).await;
        let replica = Self { raft: raft.map_err(io::Error::other)?, ledger, feed };
        if let Err(error) = replica.lead().await {
            replica.shutdown().await;
            return Err(io::Error::other(error));
        }
        replica.feed.forget_vacated(Duration::ZERO);
        Ok(replica)
    }

    async fn lead(&self) -> Result<()> {
        if self.raft.is_initialized().await.map_err(unavailable)? {
            self.raft.trigger().elect(false).await.map_err(unavailable)?;
        } else {
            let members = BTreeMap::from([(MEMBER, BasicNode::default())]);
            self.raft.initialize(members).await.map_err(unavailable)?;
        }
        let wait = self.raft.wait(Some(ELECTION_PATIENCE));
        wait.state(openraft::ServerState::Leader, "election").await.map_err(unavailable)?;
        self.catch_up().await
    }

    /// Returns once the ledger holds all that was committed before the call.
    pub async fn catch_up(&self) -> Result<()> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map(drop).map_err(unavailable)
    }

    /// A linearizable read.
    pub async fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> Result<T> {
        self.catch_up().await?;
        Ok(self.peek(read))
    }

    /// Reads what this member has applied so far.
    pub fn peek<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.ledger.read())
    }

    /// Joins the first call that had this one's idempotency key.
    pub fn recall(&self, call: &Call) -> Result<Option<Progress>> {
        let Some(claim) = idempotency(call) else { return Ok(None) };
        self.peek(|ledger| {
            let first = ledger.recall(&call.tenant, &claim).transpose()?;
            Ok(first.map(|outcome| self.feed.follow(outcome)))
        })
    }

    /// Commits and applies a command. Returns `None` if it was planned from an outdated state.
    pub async fn propose(&self, call: &Call, command: Command) -> Result<Option<Progress>> {
        let entry = Entry {
            now_ms: now_ms(),
            tenant: call.tenant.clone(),
            idempotency: idempotency(call),
            traceparent: call.traceparent.clone(),
            command: Some(command),
        };
        match self.raft.client_write(entry).await.map_err(unavailable)?.data {
            Some(Ok(progress)) => Ok(Some(progress)),
            Some(Err(Refusal::Error(error))) => Err(error),
            Some(Err(Refusal::Outdated)) | None => Ok(None),
        }
    }

    /// Commits a command of the scheduler's own, which rests on no plan and begins no call.
    pub async fn commit(&self, command: Command) -> Result<()> {
        self.propose(&Call::default(), command).await.map(drop)
    }

    pub async fn shutdown(&self) {
        if let Err(error) = self.raft.shutdown().await {
            tracing::error!(%error, "Raft did not stop cleanly");
        }
        self.feed.hang_up();
    }
}

/// The time as entries carry it.
pub fn now_ms() -> u64 {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_1970.as_millis().try_into().unwrap_or(u64::MAX)
}

fn idempotency(call: &Call) -> Option<Idempotency> {
    call.idempotency.clone().map(|claim| Idempotency { key: claim.key, digest: claim.digest })
}

fn unavailable(error: impl Display) -> Error {
    Code::Unavailable.because(format!("the scheduler cannot use its log: {error}"))
}
