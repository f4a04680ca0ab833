//! A standby VM, with the checks that it is exactly what a restore would give.

use anyhow::{Context, Result, ensure};
use coppice_proto::cluster::Assignment;
use coppice_worker::reconciler::{PlacementId, StandbyVm};
use tokio_util::sync::CancellationToken;

use super::SimulatedBackend;
use crate::{
    history::{CoveragePoint, cover, note, require},
    random::sleep_random,
};

pub struct SimulatedStandby {
    backend: SimulatedBackend,
    placement: String,
    ended: CancellationToken,
}

impl SimulatedStandby {
    pub fn enter(
        backend: SimulatedBackend,
        placement: String,
        ended: CancellationToken,
    ) -> Result<Self> {
        let is_saved = backend.host(|host| {
            let dir = host.dirs.get_mut(&placement)?;
            let vm = dir.vm.as_mut()?;
            (vm.on_standby, dir.sealed) = (true, Default::default());
            host.last_standby.insert(dir.sandbox.clone(), vm.memory.clone());
            Some(!vm.running && vm.dirty.is_empty() && dir.layers.is_empty())
        });
        let is_saved = is_saved.context("its VM has ended")?;
        require!(is_saved, Durable, "{placement} is on standby with more than its snapshot holds");
        note!("keeps {placement} on standby");
        cover(CoveragePoint::StandbyKept);
        Ok(Self { backend, placement, ended })
    }
}

/// Runs the VM that was handed over to `start`.
pub async fn wake(backend: &SimulatedBackend, start: &Assignment) -> Result<()> {
    let placement = &PlacementId::of(start).to_string();
    let head = start.head.as_ref().context("its assignment names no images")?;
    let disk = backend.load(&head.disk, &start.keys).await?;
    let memory = match &head.machine {
        Some(machine) => Some(backend.load(&machine.memory, &start.keys).await?),
        None => None,
    };
    sleep_random(1..=20).await;
    backend.maybe_fail()?;
    let is_current = backend.host(|host| {
        ensure!(!host.fence.has_killed(placement), "the fence has killed it");
        let dir = host.dirs.get_mut(placement).context("its folder is gone")?;
        let vm = dir.vm.as_mut().context("its VM has ended")?;
        let is_later = start.epoch > dir.epoch;
        (dir.epoch, vm.running, vm.on_standby) = (start.epoch, true, false);
        Ok(is_later && memory.as_ref() == Some(&vm.memory) && disk == &vm.base | &dir.layers)
    })?;
    require!(is_current, Durable, "{placement} was resumed from a stale standby VM");
    note!("wakes {placement} from standby");
    cover(CoveragePoint::StandbyClaimed);
    backend.hosts.check_one_copy(&start.sandbox);
    Ok(())
}

#[tonic::async_trait]
impl StandbyVm for SimulatedStandby {
    fn hand_over(self: Box<Self>, to: &PlacementId) -> Result<()> {
        let from = &self.placement;
        let is_fenced = self.backend.host(|host| {
            let dir = host.dirs.remove(from)?;
            host.dirs.insert(to.to_string(), dir);
            Some(host.fence.placements().any(|held| held == from))
        });
        require!(is_fenced != Some(true), NoLeaks, "the fence still holds {from}");
        is_fenced.map(drop).context("its folder is gone")
    }

    async fn ended(&self) {
        self.ended.cancelled().await;
    }
}
