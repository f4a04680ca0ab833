//! What all of a leader's components share for the length of its term.

use std::{sync::Arc, time::Duration};

use coppice_mesh::{Callee, Link};
use coppice_proto::{ClusterId, Result, cluster::WorkerInfo};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Config,
    backup::{BackupStore, RevocationLog},
    feed::stopping,
    keys::Keys,
    raft::Replica,
    stored::Command,
};

/// How long a revocation's answer waits for the store. The revocation is in force already.
const STORE_WAIT: Duration = Duration::from_secs(1);
const STORE_RETRY: Duration = Duration::from_secs(5);

pub struct Context {
    pub replica: Arc<Replica>,
    pub config: Arc<Config>,
    pub cluster_id: ClusterId,
    pub keys: Keys,
    /// Cancelled when the term ends.
    pub stop: CancellationToken,
    tasks: TaskTracker,
    logging_revocations: Mutex<()>,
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
            config,
            cluster_id,
            keys,
            stop,
            tasks,
            logging_revocations: Mutex::default(),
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

    /// Writes the ledger's queued revocations to the store, where a restore finds them. While the
    /// store is down, this returns and the leader keeps trying in the background.
    pub async fn log_revocations(self: &Arc<Self>) {
        let cx = self.clone();
        let written = self.detach(async move {
            let _one_writer = cx.logging_revocations.lock().await;
            while let Err(error) = cx.try_log_revocations().await {
                tracing::warn!(%error, "a revocation is not in the store yet");
                sleep(STORE_RETRY).await;
            }
            Ok(())
        });
        _ = timeout(STORE_WAIT, written).await;
    }

    async fn try_log_revocations(&self) -> Result<()> {
        let queued = self.replica.read_local(|ledger| ledger.header.unlogged_revocations.clone());
        let Some(last) = queued.last() else { return Ok(()) };
        RevocationLog(self.backup_store()).append(&queued).await?;
        self.replica.commit(Command::MarkRevocationsLogged(last.revision())).await
    }

    pub fn link(&self, WorkerInfo { name, endpoint, .. }: &WorkerInfo) -> Result<Link> {
        self.config.dialer.link(endpoint, Callee::Worker(name))
    }
}
