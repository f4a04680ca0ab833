//! One sandbox, with the steps that nearly every test takes.

use std::{ops::Deref, sync::Arc};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client, Finished,
    api::{
        CommandResult, CreateSnapshot, Reason, ResumeSandbox, RunCommand, Sandbox, SandboxFilter,
        SandboxState, Snapshot,
    },
};

use crate::{HostResources, host::Vm, until};

/// A `coppice dev`, or a fleet.
pub(crate) trait Cluster: Send + Sync {
    fn api(&self) -> Client;
    /// One for each worker.
    fn worker_resources(&self) -> Vec<&HostResources>;
}

/// Deletes the sandboxes that match, and waits until the host has nothing of theirs.
pub(crate) async fn delete_all(cluster: &dyn Cluster, filter: &SandboxFilter) -> Result<()> {
    for sandbox in cluster.api().sandboxes(filter).await? {
        cluster.worker_resources().iter().for_each(|resources| resources.record_seen());
        match cluster.api().delete_sandbox(&sandbox.id).await {
            Err(error) if error.status() != Some(404) => return Err(error.into()),
            _ => wait_released(cluster, &sandbox.id).await?,
        }
    }
    Ok(())
}

async fn wait_released(cluster: &dyn Cluster, sandbox: &str) -> Result<()> {
    for resources in cluster.worker_resources() {
        resources.wait_released(sandbox).await?;
    }
    Ok(())
}

/// A handle to a sandbox, which stays valid across restarts of its cluster. It derefs to the
/// sandbox's id.
#[derive(Clone)]
pub struct Guest {
    cluster: Arc<dyn Cluster>,
    id: String,
}

impl Guest {
    pub(crate) fn new(cluster: Arc<dyn Cluster>, id: &str) -> Self {
        cluster.worker_resources().iter().for_each(|resources| resources.record_seen());
        Self { cluster, id: id.to_owned() }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Runs a script that must succeed, and returns its output, trimmed.
    pub async fn sh(&self, script: &str) -> Result<String> {
        let result = self.run(script).await.with_context(|| format!("running `{script}`"))?;
        ensure!(result.exit_code == Some(0), "`{script}` failed: {result:#?}");
        Ok(result.stdout.trim().to_owned())
    }

    pub async fn run(&self, script: &str) -> coppice_client::Result<CommandResult> {
        self.api().run(self, &RunCommand::shell(script)).await
    }

    /// Starts a script with its stdin open, and returns the command's id.
    pub async fn start(&self, script: &str) -> Result<String> {
        let started = self.api().start(self, &RunCommand::shell(script).stdin_open(true)).await;
        Ok(started.with_context(|| format!("starting `{script}`"))?.id)
    }

    /// All that a command printed, once it has ended.
    pub async fn finish(&self, command: &str) -> Result<Finished> {
        let finished = async { self.api().events(self, command).await?.finish().await };
        finished.await.context("following a command")
    }

    /// Runs a script again and again until it succeeds.
    pub async fn until(&self, script: &str) -> Result<()> {
        until(&format!("`{script}`"), async || Ok(self.run(script).await?.exit_code == Some(0)))
            .await
    }

    pub async fn read(&self, path: &str) -> Result<Vec<u8>> {
        let content = async { self.api().read_file(self, path).await?.bytes().await };
        content.await.with_context(|| format!("reading {path}"))
    }

    pub async fn write(&self, path: &str, content: &[u8]) -> Result<()> {
        let written = self.api().write_file(self, path, content.to_vec()).await;
        written.with_context(|| format!("writing {path}"))
    }

    pub async fn record(&self) -> Result<Sandbox> {
        self.api().sandbox(self).await.context("reading a sandbox's record")
    }

    pub async fn wait_for_state(&self, state: SandboxState) -> Result<Sandbox> {
        let what = format!("the sandbox to be {state}");
        let reached = until(&what, async || Ok(self.record().await?.state == state)).await;
        let record = self.record().await?;
        reached.with_context(|| format!("it is {}, with {:?}", record.state, record.reason))?;
        Ok(record)
    }

    /// Waits until it has failed, and says why.
    pub async fn failure(&self) -> Result<Reason> {
        self.wait_for_state(SandboxState::Failed).await?.reason.context("it failed for no reason")
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        let taken = self.api().create_snapshot(self, &CreateSnapshot::default()).await;
        taken.context("taking a snapshot")
    }

    pub async fn suspend(&self) -> Result<Sandbox> {
        self.api().suspend(self).await.context("suspending")
    }

    pub async fn resume(&self) -> Result<Sandbox> {
        self.api().resume(self).await.context("resuming")
    }

    pub async fn resume_disk_only(&self) -> Result<Sandbox> {
        let request = ResumeSandbox::default().disk_only(true);
        self.api().resume_with(self, &request).await.context("resuming from the disk alone")
    }

    /// The VM that runs it now.
    pub fn vm(&self) -> Result<Vm> {
        self.vms().pop().with_context(|| format!("{} has no VM", self.id))
    }

    /// Its VMs that have a process, on every worker.
    pub fn vms(&self) -> Vec<Vm> {
        let all = self.cluster.worker_resources().into_iter().flat_map(HostResources::vms);
        all.filter(|vm| vm.belongs_to(self) && !vm.processes().is_empty()).collect()
    }

    /// Waits until the host has no directory, cgroup or process of it.
    pub async fn wait_released(&self) -> Result<()> {
        wait_released(&*self.cluster, self).await
    }

    pub fn api(&self) -> Client {
        self.cluster.api()
    }
}

impl Deref for Guest {
    type Target = str;

    fn deref(&self) -> &str {
        &self.id
    }
}
