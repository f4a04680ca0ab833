//! The machine under a worker.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::cluster;

/// What a worker's host really has, and how much is in use by anything that runs there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Hardware {
    /// Workers on one machine have the same. It changes when the machine starts again.
    pub boot_id: String,
    pub cpu_model: String,
    pub cpus: u32,
    /// Since the host booted, summed over its processors.
    pub cpu_busy_ms: u64,
    /// Likewise. Waiting for a disk counts as idle.
    pub cpu_idle_ms: u64,
    pub memory_mib: u64,
    /// With what the kernel would give back from its caches.
    pub free_memory_mib: u64,
    /// Of the filesystem that holds the worker's data directory.
    pub disk_mib: u64,
    pub free_disk_mib: u64,
}

impl From<cluster::Hardware> for Hardware {
    fn from(host: cluster::Hardware) -> Self {
        Self {
            boot_id: host.boot_id,
            cpu_model: host.cpu_model,
            cpus: host.cpus,
            cpu_busy_ms: host.cpu_busy_ms,
            cpu_idle_ms: host.cpu_idle_ms,
            memory_mib: host.memory_mib,
            free_memory_mib: host.free_memory_mib,
            disk_mib: host.disk_mib,
            free_disk_mib: host.free_disk_mib,
        }
    }
}
