//! A scheduler's configuration, and the errors that stop it from starting.

use std::{collections::BTreeMap, io, num::NonZero, path::PathBuf, sync::Arc, time::Duration};

use coppice_egress::HttpClient;
use coppice_mesh::{Callee, Dialer, check_name};
use coppice_proto::{Code, Error};
use coppice_storage::{ClusterKey, Store};

use crate::Disk;

pub const MAX_MEMBERS: usize = 7;
const HEARTBEATS_PER_ELECTION: u32 = 5;

#[derive(Clone, Debug)]
pub struct Config {
    /// A directory that only this scheduler uses. It is created if it is missing.
    pub data_dir: PathBuf,
    pub store: Store,
    pub cluster_key: ClusterKey,
    /// The name in its certificate.
    pub name: String,
    /// The endpoints of the group's first members, by name. If this is empty, the scheduler forms a
    /// group of one. If the scheduler is not listed, it waits to be added. Ignored once it is a
    /// member.
    pub founders: BTreeMap<String, String>,
    /// Reaches the other schedulers, and workers.
    pub dialer: Dialer,
    /// Reaches the URLs that tenants choose, such as their webhooks' receivers.
    pub http_client: HttpClient,
    /// The time between a leader's heartbeats.
    pub heartbeat: Duration,
    /// The least time for which a follower hears no leader before it calls an election.
    pub election_timeout: Duration,
    /// How long a worker may run `failover` sandboxes without hearing from a leader.
    pub lease: Duration,
    /// The minimum number of entries between dumps. After a dump, the log keeps half this many of
    /// the entries that the dump covers.
    pub entries_between_dumps: u64,
    /// Holds the log in place of sled, for the simulation.
    pub disk: Option<Arc<dyn Disk>>,
    /// How long a condemned object stays in the bucket.
    pub collect_grace: Duration,
    /// The time between rounds of compaction and collection.
    pub collect_every: Duration,
    /// The time between automatic backups. `None` turns them off.
    pub backup_every: Option<Duration>,
    /// How many backups to keep, along with the chunks that they reference.
    pub backups_kept: NonZero<usize>,
    /// How long a worker may be disconnected before its sandboxes show as unreachable.
    pub unreachable_after: Duration,
    /// The `checkpoint_s` of a sandbox when neither it nor its tenant chooses one.
    pub checkpoint_s: Option<NonZero<u32>>,
    /// How long a worker's egress intermediate lasts. It is renewed after a quarter of that.
    pub intermediate_life: Duration,
    /// The most bytes of stored answers for one tenant's idempotency keys. Beyond it, new keys are
    /// refused.
    pub receipt_bytes: usize,
    /// The longest that events and usage wait for the store. `None` leaves it to each journal.
    pub journal_delay: Option<Duration>,
    /// How often the usage of sandboxes that keep running is moved to the journal.
    pub usage_cut_every: Duration,
    /// The most bytes of usage that may wait for the store. Beyond it, no sandbox is started.
    pub usage_backlog_bytes: usize,
}

impl Config {
    /// The configuration of a group of one.
    pub fn new(data_dir: impl Into<PathBuf>, store: Store, cluster_key: ClusterKey) -> Self {
        Self {
            data_dir: data_dir.into(),
            store,
            cluster_key,
            name: "local".into(),
            founders: BTreeMap::new(),
            dialer: Dialer::default(),
            http_client: HttpClient::default(),
            heartbeat: Duration::from_millis(100),
            election_timeout: Duration::from_secs(1),
            lease: Duration::from_secs(15),
            entries_between_dumps: 50_000,
            disk: None,
            collect_grace: Duration::from_secs(600),
            collect_every: Duration::from_secs(600),
            backup_every: None,
            backups_kept: const { NonZero::new(24).unwrap() },
            unreachable_after: Duration::from_secs(10),
            checkpoint_s: NonZero::new(300),
            intermediate_life: Duration::from_hours(48),
            receipt_bytes: 256 << 20,
            journal_delay: None,
            usage_cut_every: Duration::from_hours(24),
            usage_backlog_bytes: 256 << 20,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let invalid = |why: String| Err(Code::InvalidRequest.because(why));
        let Self { heartbeat, election_timeout, .. } = *self;
        check_name(&self.name)?;
        if heartbeat < Duration::from_millis(1) {
            return invalid(format!("the heartbeat is {heartbeat:?}, and must be at least 1ms"));
        }
        let min = heartbeat.saturating_mul(HEARTBEATS_PER_ELECTION);
        if !(min..=Duration::from_hours(1)).contains(&election_timeout) {
            return invalid(format!(
                "the election timeout is {election_timeout:?}, and must be between \
                 {HEARTBEATS_PER_ELECTION} heartbeats ({min:?}) and an hour"
            ));
        }
        if self.entries_between_dumps == 0 {
            return invalid("there must be at least one entry between dumps".into());
        }
        if self.founders.len() > MAX_MEMBERS {
            return invalid(format!("a group has at most {MAX_MEMBERS} founders"));
        }
        let mut taken = BTreeMap::new();
        for (name, endpoint) in &self.founders {
            check_name(name)?;
            self.dialer.link(endpoint, Callee::Scheduler(name))?;
            if let Some(other) = taken.insert(endpoint, name) {
                return invalid(format!("the founders {other} and {name} are both at {endpoint}"));
            }
        }
        Ok(())
    }

    pub(crate) fn data_error(&self, cause: io::Error) -> StartError {
        StartError::Data { dir: self.data_dir.clone(), cause }
    }
}

/// Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    #[error(transparent)]
    Config(Error),
    #[error("cannot use the scheduler's data in {}: {cause}", dir.display())]
    Data { dir: PathBuf, cause: io::Error },
    #[error(
        "the cluster key is not the one that the data in {} was written with; \
         put the original key back, since no snapshot opens without it",
        dir.display()
    )]
    WrongClusterKey { dir: PathBuf },
    #[error(transparent)]
    Store(#[from] coppice_storage::Error),
    #[error(transparent)]
    Log(#[from] Error),
}

impl StartError {
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Log(_) => true,
            Self::Store(error) => error.is_transient(),
            _ => false,
        }
    }
}
