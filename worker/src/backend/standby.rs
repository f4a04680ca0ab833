//! A standby VM as the reconciler sees it.

use anyhow::{Result, ensure};
use async_trait::async_trait;

use crate::{
    host::memory::{Memory, Reclaimable},
    reconciler::{PlacementId, StandbyVm},
    vm::Vm,
};

/// Standby VMs go long before memory is short. What they leave free is the host's page cache, and
/// the room that a warm pool needs to refill.
pub fn has_room(memory: Memory) -> bool {
    memory.free_mib >= (memory.total_mib / 4).max(memory.reserve_mib() * 2)
}

pub struct HostStandby {
    vm: Box<Vm>,
    /// Absent once the VM is handed over, since the worker can then no longer drop it.
    reclaimable: Option<Reclaimable>,
}

impl HostStandby {
    /// Takes a VM whose last capture has been committed.
    pub fn new(vm: Box<Vm>, reclaimable: Reclaimable) -> Result<Self> {
        ensure!(vm.dir().last_disk_write().is_none(), "its disk has changed since its snapshot");
        Ok(Self { vm, reclaimable: Some(reclaimable) })
    }

    pub fn into_vm(self) -> Box<Vm> {
        self.vm
    }
}

#[async_trait]
impl StandbyVm for HostStandby {
    fn hand_over(&mut self, to: &PlacementId) -> Result<()> {
        self.vm.dir().hand_over(to)?;
        drop(self.reclaimable.take());
        Ok(())
    }

    async fn ended(&self) {
        self.vm.liveness().ended().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn standby_vms_go_before_the_pool_and_any_sandbox() {
        for (total_mib, least_mib) in [(1000, 500), (4096, 1024), (524_288, 131_072)] {
            let memory = |free_mib| Memory { total_mib, free_mib };
            assert!(has_room(memory(least_mib)) && !has_room(memory(least_mib - 1)));
            assert!(least_mib > memory(0).target_mib());
        }
    }
}
