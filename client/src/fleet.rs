//! Schedulers, workers and warm pools. All but listing the pools needs an admin key.

use coppice_proto::api::{
    AddMember, ChangeWorker, Cluster, Member, Page, Pool, Revocation, RevokeNode, SetPool, Worker,
    WorkerChange, WorkerSandbox,
};
use reqwest::Method;

use crate::{Client, Result};

impl Client {
    /// Also succeeds while there is no leader. The result then has a `problem`.
    pub async fn cluster(&self) -> Result<Cluster> {
        self.get(&["cluster"])?.send_json().await
    }

    pub async fn members(&self) -> Result<Vec<Member>> {
        Ok(self.get(&["cluster", "members"])?.send_json::<Page<_>>().await?.items)
    }

    /// Returns once the scheduler has caught up and votes.
    pub async fn add_member(&self, name: &str, endpoint: &str) -> Result<Member> {
        self.post(&["cluster", "members"])?.json(&AddMember::new(name, endpoint)).send_json().await
    }

    pub async fn remove_member(&self, name: &str) -> Result<()> {
        self.request(Method::DELETE, &["cluster", "members", name])?.send().await
    }

    pub async fn workers(&self) -> Result<Vec<Worker>> {
        Ok(self.get(&["cluster", "workers"])?.send_json::<Page<_>>().await?.items)
    }

    pub async fn worker(&self, name: &str) -> Result<Worker> {
        self.get(&["cluster", "workers", name])?.send_json().await
    }

    /// Every tenant's sandboxes on the worker, and how far a drain has got with each.
    pub async fn worker_sandboxes(&self, worker: &str) -> Result<Vec<WorkerSandbox>> {
        let request = self.get(&["cluster", "workers", worker, "sandboxes"])?;
        Ok(request.send_json::<Page<_>>().await?.items)
    }

    /// Stops new sandboxes from being placed on the worker.
    pub async fn cordon(&self, worker: &str, how: &ChangeWorker) -> Result<WorkerChange> {
        self.change_worker(worker, "cordon", how).await
    }

    /// Ends a cordon, and a drain.
    pub async fn uncordon(&self, worker: &str, how: &ChangeWorker) -> Result<WorkerChange> {
        self.change_worker(worker, "uncordon", how).await
    }

    /// Cordons the worker and moves its sandboxes. Answers once each has moved or is stuck.
    pub async fn drain(&self, worker: &str, how: &ChangeWorker) -> Result<WorkerChange> {
        self.change_worker(worker, "drain", how).await
    }

    /// Declares an unresponsive worker permanently lost. Its sandboxes go back to their last
    /// snapshots.
    pub async fn declare_lost(&self, worker: &str, how: &ChangeWorker) -> Result<WorkerChange> {
        self.change_worker(worker, "declare-lost", how).await
    }

    /// Revokes the certificates of a `worker` or a `gateway`, and its join tokens so far.
    pub async fn revoke_node(&self, role: &str, name: &str) -> Result<Revocation> {
        self.post(&["cluster", "revocations"])?.json(&RevokeNode::new(role, name)).send_json().await
    }

    pub async fn pools(&self) -> Result<Vec<Pool>> {
        Ok(self.get(&["pools"])?.send_json::<Page<_>>().await?.items)
    }

    /// Returns before the pool has filled. A target of zero removes it.
    pub async fn set_pool(&self, template: &str, pool: &SetPool) -> Result<Pool> {
        self.request(Method::PUT, &["pools", template])?.json(pool).send_json().await
    }

    async fn change_worker(
        &self,
        worker: &str,
        action: &str,
        how: &ChangeWorker,
    ) -> Result<WorkerChange> {
        self.post(&["cluster", "workers", worker, action])?.json(how).send_json().await
    }
}
