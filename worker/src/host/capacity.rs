//! How much a worker offers to hold.

use std::path::Path;

use anyhow::Result;
use coppice_proto::{
    cluster::{Size, WorkerInfo},
    limits,
};

use super::memory::Memory;
use crate::sys::info;

/// What a worker offers, as multiples of what its host has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overcommit {
    pub cpu: f64,
    pub memory: f64,
    pub disk: f64,
}

impl Default for Overcommit {
    fn default() -> Self {
        Self {
            // A sandbox spends most of its life waiting for the AI agent that uses it.
            cpu: 32.0,
            // A guest that waits returns its memory. Guests can grow faster than evictions free
            // memory, so this leaves room for a quarter of them to be in a burst at once.
            memory: 4.0,
            // A disk takes room only for what was written since its last snapshot.
            disk: 8.0,
        }
    }
}

impl Overcommit {
    /// Returns a [`WorkerInfo`] with only the capacity fields set.
    pub(crate) fn offer(self, memory: Memory, data_dir: &Path) -> Result<WorkerInfo> {
        Ok(self.of(info::cpus().try_into()?, memory.total_mib, info::disk_mib(data_dir)?))
    }

    fn of(self, cpus: u64, real_memory_mib: u64, real_disk_mib: u64) -> WorkerInfo {
        let vcpus = times(cpus, self.cpu);
        let memory_mib = times(real_memory_mib, self.memory);
        let disk_mib = times(real_disk_mib, self.disk);
        let fit = |amount: u64| u32::try_from(amount).unwrap_or(u32::MAX);
        let largest = Size {
            vcpus: fit(cpus.max(2).min(vcpus)),
            memory_mib: fit(real_memory_mib.min(memory_mib)).min(*limits::MEMORY_MIB.end()),
            disk_mib: fit(disk_mib).min(*limits::DISK_MIB.end()),
        };
        WorkerInfo { largest: Some(largest), vcpus, memory_mib, disk_mib, ..WorkerInfo::default() }
    }
}

/// Scales `amount`, but never to zero, which would mean no limit.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn times(amount: u64, factor: f64) -> u64 {
    ((amount as f64 * factor) as u64).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sandbox_gets_no_more_than_the_host_has_or_offers() {
        let info = Overcommit { cpu: 0.1, memory: 1.5, disk: 0.5 }.of(4, 1000, 10_000);
        assert_eq!((info.vcpus, info.memory_mib, info.disk_mib), (1, 1500, 5000));
        assert_eq!(info.largest, Some(Size { vcpus: 1, memory_mib: 1000, disk_mib: 5000 }));
    }
}
