//! All that the ledger may not do: read the clock, draw ids, choose workers, wait, and use the
//! bucket. It keeps nothing that matters after a restart.

mod access;
mod authority;
mod calls;
mod collect;
mod inspect;
mod keys;
mod placement;
mod presence;
mod reads;
mod sandboxes;
mod snapshots;
mod templates;
mod timers;
mod uploads;
mod validate;
mod workers;

use std::{sync::Arc, time::Duration};

use coppice_proto::{ClusterId, Result, cluster::Empty};
use coppice_storage::DataKey;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{calls::Turns, collect::Collector, presence::Presence, templates::Builds};
use crate::{
    Config, StartError,
    feed::stopping,
    raft::Replica,
    stored::{CloseUpload, Cluster, Command, FORMAT},
};

/// How long a restart waits for a store that it has claimed before.
const CLAIM_PATIENCE: Duration = Duration::from_secs(5);

pub struct Leader {
    pub replica: Arc<Replica>,
    pub presence: Presence,
    pub stop: CancellationToken,
    config: Arc<Config>,
    cluster_id: String,
    turns: Turns,
    builds: Builds,
    /// Locked for a round of collection or verification.
    collector: tokio::sync::Mutex<Collector>,
    tasks: TaskTracker,
}

impl Leader {
    pub async fn start(
        replica: Arc<Replica>,
        config: Arc<Config>,
    ) -> Result<Arc<Self>, StartError> {
        let cluster_id = take_office(&replica, &config).await?;
        let workers = replica.peek(|ledger| ledger.workers.detach());
        let leader = Arc::new(Self {
            presence: Presence::new(workers.map(|it| it.hello.name), config.unreachable_after),
            replica,
            stop: CancellationToken::new(),
            config,
            cluster_id,
            turns: Turns::default(),
            builds: Builds::default(),
            collector: Default::default(),
            tasks: TaskTracker::new(),
        });
        leader.background(leader.clone().run_timers());
        leader.background(leader.clone().watch_workers());
        leader.background(leader.clone().collect_regularly());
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

    let claim = config.store.claim(&cluster.id);
    if cluster.claimed {
        // Each round of collection claims it again, so nothing is deleted on trust.
        match tokio::time::timeout(CLAIM_PATIENCE, claim).await {
            Ok(Err(error)) if error.is_transient() => tracing::warn!(%error, "starting anyway"),
            Ok(claimed) => claimed?,
            Err(_) => tracing::warn!("the store does not answer; starting anyway"),
        }
    } else {
        claim.await?;
        replica.commit(Command::Claim(Empty {})).await?;
    }

    // The tasks that opened these ended with the last leader.
    for upload in replica.peek(|ledger| ledger.uploads.detach()) {
        replica.commit(Command::CloseUpload(CloseUpload { id: upload.id, product: None })).await?;
    }
    Ok(cluster.id)
}
