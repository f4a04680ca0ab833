pub mod console;
pub mod creates;
pub mod keys;
pub mod pool;
pub mod records;
pub mod usage;
pub mod webhook;

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::Result;
use coppice_simulated_workers::{SimulatedWorkers, SimulatedWorkersConfig};
use coppice_storage::{Store, StoreConfig};
use coppice_tests::{
    fleet::{Fleet, FleetSpec},
    within,
};

/// One scheduler and one gateway, on loopback.
pub(super) async fn start_without_workers() -> Result<Arc<Fleet>> {
    let (schedulers, workers, gateways) = (1, 0, 1);
    let spec =
        FleetSpec { namespaced: false, schedulers, workers, gateways, ..FleetSpec::default() };
    Fleet::start(spec).await
}

/// Simulated workers for a fleet on loopback, with room for this many sandboxes twice over.
pub(super) async fn start_workers(
    fleet: &Fleet,
    workers: usize,
    sandboxes: usize,
) -> Result<SimulatedWorkers> {
    let mut simulated = SimulatedWorkers::start(SimulatedWorkersConfig {
        authority: fleet.authority().clone(),
        schedulers: fleet.scheduler_endpoints(),
        store: Store::open(StoreConfig::new(format!("file://{}/store", fleet.dir().display())))?,
        address: Ipv4Addr::LOCALHOST.into(),
        workers,
        room: 2 * sandboxes.div_ceil(workers) as u64,
    })
    .await?;
    within(120, "the simulated workers to connect", simulated.connected()).await??;
    Ok(simulated)
}
