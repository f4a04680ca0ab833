//! How much a worker offers to hold.

use std::path::Path;

use anyhow::Result;
use coppice_proto::{
    cluster::{Size, WorkerInfo},
    limits,
};

use super::memory::Memory;
use crate::{sys::info, vmm::Driver};

/// What a worker offers, as multiples of what its host has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overcommit {
    pub cpu: f64,
    /// The default is [`Self::default_memory`].
    pub memory: Option<f64>,
    pub disk: f64,
}

impl Default for Overcommit {
    fn default() -> Self {
        Self {
            // A sandbox spends most of its life waiting for the AI agent that uses it.
            cpu: 32.0,
            memory: None,
            // A disk takes room only for what was written since its last snapshot.
            disk: 8.0,
        }
    }
}

impl Overcommit {
    /// Guests can grow faster than evictions free memory. If they return what they free, the
    /// default leaves room for a quarter of them to be in a burst at once. Otherwise it relies only
    /// on their seldom using all their memory.
    pub fn default_memory(returns_freed_memory: bool) -> f64 {
        if returns_freed_memory { 4.0 } else { 2.0 }
    }

    /// Returns a [`WorkerInfo`] with only the capacity fields set.
    pub(crate) fn offer(
        self,
        memory: Memory,
        data_dir: &Path,
        vmm: &dyn Driver,
    ) -> Result<WorkerInfo> {
        let (cpus, disk_mib) = (info::cpus().try_into()?, info::disk_mib(data_dir)?);
        Ok(self.of(cpus, memory.total_mib, disk_mib, vmm.returns_freed_memory()))
    }

    fn of(
        self,
        cpus: u64,
        real_memory_mib: u64,
        real_disk_mib: u64,
        returns_freed_memory: bool,
    ) -> WorkerInfo {
        let vcpus = times(cpus, self.cpu);
        let memory = self.memory.unwrap_or(Self::default_memory(returns_freed_memory));
        let memory_mib = times(real_memory_mib, memory);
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
    fn more_memory_is_offered_only_where_guests_return_it() {
        let offer = |returns| Overcommit::default().of(4, 1000, 10_000, returns).memory_mib;
        assert_eq!([false, true].map(offer), [2000, 4000]);
    }

    #[test]
    fn one_sandbox_gets_no_more_than_the_host_has_or_offers() {
        let info = Overcommit { cpu: 0.1, memory: Some(1.5), disk: 0.5 }.of(4, 1000, 10_000, true);
        assert_eq!((info.vcpus, info.memory_mib, info.disk_mib), (1, 1500, 5000));
        assert_eq!(info.largest, Some(Size { vcpus: 1, memory_mib: 1000, disk_mib: 5000 }));
    }
}
