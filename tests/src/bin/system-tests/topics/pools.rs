//! A warm pool refills in parallel, and follows demand within its bounds.

use anyhow::{Context, Result, ensure};
use coppice_client::api::{Pool, SetPool};
use coppice_tests::{host::Process, until};
use nix::sys::signal::Signal;

use crate::test_env::{MEMORY_MIB, TestEnv};

cases! {
    a_pool_restores_several_vms_at_once.alone().qemu_only(),
    a_pool_grows_with_a_burst_of_creates.alone(),
}

/// This needs two CPUs, and the lab VM has one.
async fn a_pool_restores_several_vms_at_once(t: &TestEnv) -> Result<()> {
    let body = async {
        // While the pager is stopped, no restore can finish and so make way for the next.
        let pager = Stopped::new(t.pager_server()?);
        set_pool(t, SetPool::target(2)).await?;
        until("the restores to begin", async || Ok(pooled_vmms(t).len() == 2)).await?;
        ensure!(pool(t).await?.ready == 0);
        drop(pager);
        until("the pool to fill", async || Ok(pool(t).await?.ready == 2)).await
    };
    body.await.and(remove_pool(t).await)
}

async fn a_pool_grows_with_a_burst_of_creates(t: &TestEnv) -> Result<()> {
    let body = async {
        set_pool(t, SetPool::target(1).max_target(2)).await?;
        until("the pool to fill", async || Ok(pool(t).await?.ready == 1)).await?;
        ensure!(pool(t).await?.wanted == Some(1));
        let pooled = pooled_vmms(t);

        let (first, second) = tokio::try_join!(t.sandbox(), t.sandbox())?;
        ensure!(
            pooled.contains(&first.vm()?.vmm().ok()) || pooled.contains(&second.vm()?.vmm().ok())
        );
        until("the pool to grow", async || Ok(pool(t).await?.ready == 2)).await?;
        let listing = t.cli(&["pool", "ls"]).output().await?;
        let listing = String::from_utf8(listing.stdout)?;
        ensure!(listing.contains("2/2 (1 to 2)"), "{listing}");
        Ok(())
    };
    body.await.and(remove_pool(t).await)
}

pub async fn set_pool(t: &TestEnv, pool: SetPool) -> Result<Pool> {
    Ok(t.api().set_pool("base", &pool.memory_mib(MEMORY_MIB)).await?)
}

pub async fn pool(t: &TestEnv) -> Result<Pool> {
    t.api().pools().await?.pop().context("there is no pool")
}

/// Leaves the shared server as the other tests expect it.
pub async fn remove_pool(t: &TestEnv) -> Result<()> {
    set_pool(t, SetPool::target(0)).await?;
    until("the pool to go", async || Ok(pooled_vmms(t).is_empty())).await
}

/// An entry for each pooled VM that no sandbox has claimed, with its VMM if that has started.
pub fn pooled_vmms(t: &TestEnv) -> Vec<Option<Process>> {
    t.vms().iter().filter(|vm| vm.belongs_to("pool")).map(|vm| vm.vmm().ok()).collect()
}

/// A process that is stopped until this is dropped.
struct Stopped(Process);

impl Stopped {
    fn new(process: Process) -> Self {
        process.signal(Signal::SIGSTOP);
        Self(process)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.0.signal(Signal::SIGCONT);
    }
}
