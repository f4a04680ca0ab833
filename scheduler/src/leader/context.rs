//! What all of a leader's components share for the length of its term.

use std::{collections::HashMap, sync::Arc};

use coppice_mesh::{Callee, Link};
use coppice_proto::{ClusterId, Result, cluster::WorkerInfo};
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::pins::Pins;
use crate::{Config, backup::BackupStore, feed::stopping, keys::Keys, raft::Replica};

pub struct Context {
    pub replica: Arc<Replica>,
    pub config: Arc<Config>,
    pub cluster_id: ClusterId,
    pub keys: Keys,
    pub pins: Pins,
    /// Set once [`super::tenant_http`] has given its client the fleet's addresses.
    pub http_knows_fleet: tokio::sync::OnceCell<()>,
    /// Cancelled when the term ends.
    pub stop: CancellationToken,
    tasks: TaskTracker,
    /// Each worker's endpoint and connection.
    links: Mutex<HashMap<String, (String, Link)>>,
}

impl Context {
    pub fn new(
        replica: Arc<Replica>,
        config: Arc<Config>,
        cluster_id: ClusterId,
        keys: Keys,
    ) -> Self {
        let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
        Self {
            replica,
            http_knows_fleet: Default::default(),
            config,
            cluster_id,
            keys,
            pins: Pins::default(),
            stop,
            tasks,
            links: Mutex::default(),
        }
    }

    pub async fn shutdown(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Runs `work` in its own task, which continues until the term ends even if the returned future
    /// is dropped.
    pub fn detach<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let task = self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(work));
        async { task.await.ok().flatten().unwrap_or_else(|| Err(stopping())) }
    }

    /// Runs a task until it ends or the term does.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    pub fn backup_store(&self) -> BackupStore<'_> {
        BackupStore::of(&self.config)
    }

    pub async fn claimed_backup_store(&self) -> Result<BackupStore<'_>> {
        let incarnation = self.replica.read_local(|ledger| ledger.incarnation());
        self.backup_store().claim(self.cluster_id.as_str(), incarnation).await?;
        Ok(self.backup_store())
    }

    /// A connection that is kept for the term, since a handshake would take longer than a small read.
    pub fn shared_link(&self, worker: &WorkerInfo) -> Result<Link> {
        let mut links = self.links.lock();
        if let Some((_, link)) = links.get(&worker.name).filter(|it| it.0 == worker.endpoint) {
            return Ok(link.clone());
        }
        let link = self.link(worker)?;
        links.insert(worker.name.clone(), (worker.endpoint.clone(), link.clone()));
        Ok(link)
    }

    pub fn link(&self, WorkerInfo { name, endpoint, .. }: &WorkerInfo) -> Result<Link> {
        self.config.dialer.link(endpoint, Callee::Worker(name))
    }
}
