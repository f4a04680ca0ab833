//! All that the ledger may not do: read the clock, draw ids, choose workers, wait, and use the
//! bucket. It lasts one term, and keeps nothing that the next cannot do without.

mod access;
mod authority;
mod backups;
mod calls;
mod classes;
mod collect;
mod drain;
mod eviction;
mod inspect;
mod keys;
mod leases;
mod meters;
mod placement;
mod pools;
mod presence;
mod reads;
mod reclaim;
mod revocations;
mod rooms;
mod sandboxes;
mod settings;
mod silence;
mod snapshots;
mod status;
mod templates;
mod tenants;
mod timers;
mod uploads;
mod validate;
mod watch;
mod workers;

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use coppice_proto::{ClusterId, Result, cluster::Empty};
use coppice_storage::DataKey;
use parking_lot::Mutex;
use tokio::{sync::OnceCell, time::Instant};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    calls::Turns,
    collect::Collector,
    leases::Leases,
    presence::Presence,
    rooms::Rooms,
    templates::{Flights, Runs},
};
pub use self::{
    keys::change_key,
    uploads::{references, store_error},
};
use crate::{
    Config, StartError,
    feed::stopping,
    raft::Replica,
    stored::{CloseUpload, Cluster, Command, FORMAT, worker::Duty},
};

/// How long a lone scheduler waits for a store that it has claimed before.
const CLAIM_PATIENCE: Duration = Duration::from_secs(5);

pub struct Leader {
    pub replica: Arc<Replica>,
    pub presence: Presence,
    pub stop: CancellationToken,
    config: Arc<Config>,
    cluster_id: String,
    started: Instant,
    leases: Leases,
    /// The log has this leader's length of lease.
    lease_noted: OnceCell<()>,
    /// Held from a plan to its hold, so that the next plan counts it. Taken under the ledger's lock.
    planning: Mutex<()>,
    /// Never held while waiting for the ledger's lock.
    rooms: Mutex<Rooms>,
    turns: Turns,
    /// A worker has one round of its drain at a time.
    rounds: Turns,
    /// The workers whose drains have a task.
    draining: Mutex<BTreeSet<String>>,
    flights: Flights,
    runs: Runs,
    /// When the newest backup was taken. Zero until that is known.
    pub last_backup_ms: AtomicU64,
    /// Locked for a backup, and for a round of collection or verification.
    collector: tokio::sync::Mutex<Collector>,
    tasks: TaskTracker,
}

impl Leader {
    pub async fn start(
        replica: Arc<Replica>,
        config: Arc<Config>,
    ) -> Result<Arc<Self>, StartError> {
        let cluster_id = take_office(&replica, &config).await?;
        let (header, hosts) = replica.peek(|it| (it.header.clone(), it.hosts.clone()));
        let known = Vec::from_iter(hosts.keys().cloned());
        let longest_lease = Duration::from_millis(header.longest_lease_ms());
        let leader = Arc::new(Self {
            presence: Presence::new(&known, workers::pace(&config), config.unreachable_after),
            leases: Leases::new(&known, config.lease, longest_lease),
            lease_noted: OnceCell::new(),
            planning: Mutex::default(),
            rooms: Mutex::default(),
            replica,
            stop: CancellationToken::new(),
            config,
            cluster_id,
            started: Instant::now(),
            turns: Turns::default(),
            rounds: Turns::default(),
            draining: Mutex::default(),
            flights: Flights::default(),
            runs: Runs::default(),
            last_backup_ms: AtomicU64::new(0),
            collector: Default::default(),
            tasks: TaskTracker::new(),
        });
        leader.background(leader.clone().run_timers());
        leader.background(leader.clone().call_the_roll());
        leader.background(leader.clone().rehouse_regularly());
        leader.background(leader.clone().tend_pools());
        leader.background(leader.clone().collect_regularly());
        leader.background(leader.clone().back_up_regularly());
        for (name, _) in hosts.iter().filter(|(_, it)| it.worker.duty() == Duty::Draining) {
            leader.keep_draining(name);
        }
        Ok(leader)
    }

    pub async fn shutdown(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Starts work that goes on even if its result is no longer awaited, until shutdown.
    pub fn detach<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let task = self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(work));
        async { task.await.ok().flatten().unwrap_or_else(|| Err(stopping())) }
    }

    fn background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(work));
    }
}

/// Founds the cluster if need be, checks the key and the bucket, and returns the cluster's id.
async fn take_office(replica: &Replica, config: &Config) -> Result<String, StartError> {
    let cluster = loop {
        if let Some(cluster) = replica.peek(|ledger| ledger.header.cluster.clone()) {
            break cluster;
        }
        let (id, platform_key) =
            (ClusterId::random(), config.cluster_key.wrap(&DataKey::generate()));
        let (id, platform_key) = (id.into(), platform_key.into());
        let cluster = Cluster { id, version: FORMAT, platform_key, ..Cluster::default() };
        replica.commit(Command::Found(cluster)).await?;
    };
    if config.cluster_key.unwrap(&cluster.platform_key).is_err() {
        return Err(StartError::WrongClusterKey { dir: config.data_dir.clone() });
    }
    authority::found(replica, &config.cluster_key).await?;
    // Only members that read this format have taken entries from this leader.
    if let Some(interval_s) = config.checkpoint_s.filter(|_| cluster.version < 4) {
        replica.commit(Command::EnableCheckpoints(interval_s.get())).await?;
    }
    if cluster.version < FORMAT {
        replica.commit(Command::Raise(FORMAT)).await?;
    }

    // Each round of collection claims it again, so nothing is deleted on trust. A group's new
    // leader leaves the check to that, since every write is waiting for it.
    let claim = config.store.claim(&cluster.id);
    if !cluster.claimed {
        claim.await?;
        replica.commit(Command::Claim(Empty {})).await?;
    } else if replica.endpoints().borrow().len() <= 1 {
        match tokio::time::timeout(CLAIM_PATIENCE, claim).await {
            Ok(Err(error)) if error.is_transient() => tracing::warn!(%error, "starting anyway"),
            Ok(claimed) => claimed?,
            Err(_) => tracing::warn!("the store does not answer; starting anyway"),
        }
    }

    // The tasks that opened these ended with the last leader.
    for upload in replica.peek(|ledger| ledger.uploads.detach()) {
        replica.commit(Command::CloseUpload(CloseUpload { id: upload.id, product: None })).await?;
    }
    templates::abandon_builds(replica).await?;
    Ok(cluster.id.clone())
}
