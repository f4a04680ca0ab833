//! What a sandbox uses of its CPU, memory and disk.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::agent;

/// As the guest itself counts. Its root can falsify them, so they are no basis for a bill.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Metrics {
    pub vcpus: u32,
    /// Of all vCPUs together, over the last 200 ms: 0 to 100.
    pub cpu_percent: f64,
    /// Summed over the vCPUs, since the guest booted.
    pub cpu_ms: u64,
    /// The sandbox's size, less what its kernel keeps.
    pub memory_bytes: u64,
    /// What cannot be freed for a new program.
    pub memory_used_bytes: u64,
    pub memory_cache_bytes: u64,
    pub disk_bytes: u64,
    pub disk_used_bytes: u64,
}

impl From<agent::Usage> for Metrics {
    fn from(usage: agent::Usage) -> Self {
        Self {
            vcpus: usage.vcpus,
            cpu_percent: usage.cpu_percent,
            cpu_ms: usage.cpu_ms,
            memory_bytes: usage.memory_bytes,
            memory_used_bytes: usage.memory_used_bytes,
            memory_cache_bytes: usage.memory_cache_bytes,
            disk_bytes: usage.disk_bytes,
            disk_used_bytes: usage.disk_used_bytes,
        }
    }
}
