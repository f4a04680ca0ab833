//! Fits the store's limits to this host.

use coppice_storage::StoreConfig;

use super::memory::Meter;
use crate::sys::{cgroup::Hierarchy, info};

/// Sets the limits by the cores and the memory that cgroups leave to this process and to VMs.
///
/// A host with no usable cgroups keeps the defaults. The worker's own checks say what it lacks.
pub fn size_store(config: StoreConfig) -> StoreConfig {
    match Hierarchy::find().and_then(|hierarchy| Meter::new(&hierarchy)) {
        Ok(meter) => config.sized_for(info::cpus(), meter.read().total_mib << 20),
        Err(_) => config,
    }
}
