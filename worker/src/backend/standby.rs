//! A standby VM as the reconciler sees it.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;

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

/// The standby VMs that later placements have been given, and have yet to claim.
#[derive(Default)]
pub struct HandedOver(Mutex<BTreeMap<PlacementId, Vm>>);

impl HandedOver {
    pub fn take(&self, placement: &PlacementId) -> Option<Vm> {
        self.0.lock().remove(placement)
    }
}

pub struct HostStandby {
    vm: Vm,
    /// It ends at the hand-over, since the worker can then no longer drop the VM.
    _reclaimable: Reclaimable,
    handed_over: Arc<HandedOver>,
}

impl HostStandby {
    /// Takes a VM whose last capture has been committed.
    pub fn new(vm: Vm, reclaimable: Reclaimable, handed_over: Arc<HandedOver>) -> Result<Self> {
        ensure!(vm.dir().last_disk_write().is_none(), "its disk has changed since its snapshot");
        Ok(Self { vm, _reclaimable: reclaimable, handed_over })
    }
}

#[async_trait]
impl StandbyVm for HostStandby {
    fn hand_over(self: Box<Self>, to: &PlacementId) -> Result<()> {
        let Self { vm, handed_over, .. } = *self;
        vm.dir().hand_over(to)?;
        handed_over.0.lock().insert(to.clone(), vm);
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
