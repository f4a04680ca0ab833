//! The fleet that tests take turns on, and its repair after each test.

use std::{sync::Arc, thread::available_parallelism};

use anyhow::{Context, Result, anyhow};
use coppice_client::api::{ChangeWorker, CreateSandbox, SetPool};
use coppice_tests::{
    fleet::{Fleet, FleetSpec, OUTSIDE},
    within,
};
use tokio::sync::Mutex;

use crate::{
    case::Test,
    test_env::{FIRST_CREATE_S, MEMORY_MIB, TEST_S, catch_panic_and_hang},
};

/// What each worker offers, so that a test can fill it.
pub const VCPUS: u32 = 4;

pub fn small() -> CreateSandbox {
    CreateSandbox::default().memory_mib(MEMORY_MIB)
}

/// Starts when a test first needs it, and again after a test that failed.
#[derive(Default)]
pub struct FleetEnv(Mutex<Option<Arc<Fleet>>>);

impl FleetEnv {
    pub async fn run(&self, test: Test<Arc<Fleet>>) -> Result<()> {
        let mut turn = self.0.lock().await;
        let fleet = match turn.take() {
            Some(fleet) => fleet,
            None => start().await?,
        };
        let outcome = async {
            catch_panic_and_hang(test(&fleet)).await?;
            within(TEST_S, "the fleet", repair(&fleet)).await.flatten().context("mending the fleet")
        };
        outcome.await.map_err(|error| anyhow!("{error:?}\n\n{}", fleet.log_tail()))?;
        *turn = Some(fleet);
        Ok(())
    }

    pub async fn close(&self) -> Result<()> {
        let Some(fleet) = self.0.lock().await.take() else { return Ok(()) };
        fleet.close().await
    }
}

async fn start() -> Result<Arc<Fleet>> {
    let processors = u32::try_from(available_parallelism()?.get())?;
    let overcommit = (f64::from(VCPUS) + 0.1) / f64::from(processors);
    let fleet = Fleet::start(FleetSpec {
        spares: 1,
        // Certificates are renewed a few times in a run.
        scheduler_settings: format!(
            "open_range = [\"{OUTSIDE}\"]\nlease_s = 6\nunreachable_after_s = 5\n\
             certificate_life_s = 300\n"
        ),
        worker_settings: format!("open_range = [\"{OUTSIDE}\"]\ncpu_overcommit = {overcommit}\n"),
        ..FleetSpec::default()
    })
    .await?;
    // The first create prepares the template, which no test's deadline should have to cover.
    let first = within(FIRST_CREATE_S, "the first sandbox", fleet.create(&small())).await;
    first.flatten().with_context(|| fleet.log_tail())?;
    fleet.delete_all().await.with_context(|| fleet.log_tail())?;
    Ok(fleet)
}

async fn repair(fleet: &Fleet) -> Result<()> {
    fleet.ensure_running().await?;
    let api = fleet.api();
    for pool in api.pools().await? {
        api.set_pool(&pool.template, &SetPool::target(0).memory_mib(pool.memory_mib)).await?;
    }
    for worker in api.workers().await? {
        api.uncordon(&worker.name, &ChangeWorker::default()).await?;
    }
    fleet.delete_all().await
}
