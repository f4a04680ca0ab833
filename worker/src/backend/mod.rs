//! Implements the reconciler's traits with real VMs. The simulation has its own implementations.

mod fence;
mod local_capture;
mod running_vm;
mod slot;
mod standby;

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use async_trait::async_trait;
use coppice_proto::cluster::{Assignment, AssignmentUpdate, Heartbeat};
use tokio::sync::watch;

use self::{slot::HostVmSlot, standby::HandedOver};
use crate::{
    history::Histories,
    host::{Host, data_dir, hardware, memory::Pressure},
    pool::Pool,
    reconciler::{HostBackend, PlacementId, Shortage, VmSlot},
    template,
    vm::{VmDir, inspect, mounts},
};

pub struct LinuxBackend {
    host: Arc<Host>,
    pool: Arc<Pool>,
    histories: Arc<Histories>,
    handed_over: Arc<HandedOver>,
    /// The placements in the first complete list that this process was sent.
    first_placements: OnceLock<BTreeSet<PlacementId>>,
}

impl LinuxBackend {
    pub fn new(host: Arc<Host>, pool: Arc<Pool>, histories: Arc<Histories>) -> Self {
        Self {
            host,
            pool,
            histories,
            handed_over: Arc::default(),
            first_placements: OnceLock::new(),
        }
    }

    /// Whether an earlier worker process may have been given the placement too.
    fn may_predate_process(&self, placement: &PlacementId) -> bool {
        self.first_placements.get().is_none_or(|first| first.contains(placement))
    }

    fn dir(&self, placement: &PlacementId) -> VmDir {
        VmDir::new(&self.host.vms, placement.to_string())
    }
}

#[async_trait]
impl HostBackend for LinuxBackend {
    fn bind_to_cluster(&self, cluster: &str) -> Result<()> {
        data_dir::bind_to_cluster(cluster, &self.host.data_dir)
    }

    fn apply_update(&self, update: &AssignmentUpdate) {
        if update.complete {
            let placements = || update.assignments.iter().map(PlacementId::of).collect();
            self.first_placements.get_or_init(placements);
        }
        if let Some(trust) = &update.trust {
            self.host.gateway.set_trust(trust.clone());
        }
        if let Some(pool_specs) = &update.pool_specs {
            self.pool.set_targets(&pool_specs.items);
        }
        if !update.schedulers.is_empty() {
            self.host.gateway.fleet.set_schedulers(&update.schedulers);
        }
    }

    fn heartbeat(&self) -> Heartbeat {
        let memory = self.host.memory.measure();
        let hardware = hardware::measure(&self.host.data_dir, memory);
        Heartbeat {
            free_memory_mib: memory.free_mib,
            reserved_memory_mib: memory.reserve_mib(),
            free_disk_mib: hardware.free_disk_mib,
            hardware: Some(hardware),
            pooled: self.pool.ready_counts().into_iter().collect(),
            ..Heartbeat::default()
        }
    }

    async fn pool_changed(&self) {
        self.pool.changed().await;
    }

    async fn pressure_changed(&self) {
        self.host.memory.changed().await;
    }

    async fn memory_shortage(&self) -> Shortage {
        let memory = self.host.memory.shortage().await;
        Shortage {
            critical: self.host.memory.pressure() == Pressure::Critical,
            evictions: memory.concurrent_evictions(),
        }
    }

    fn has_room_for_standby(&self) -> bool {
        standby::has_room(self.host.memory.measure())
    }

    fn memory_used(&self, placement: &PlacementId) -> u64 {
        inspect::private_memory_bytes(&self.dir(placement))
    }

    async fn is_idle(&self, placement: &PlacementId, limit: Duration) -> bool {
        inspect::guest_is_idle(&self.dir(placement), limit).await
    }

    async fn flush(&self, placement: &PlacementId) -> Result<()> {
        let flushed = inspect::flush_guest(&self.dir(placement)).await;
        flushed.and(mounts::sync(&self.host, placement.as_str()).await)
    }

    fn vm_slot(self: Arc<Self>, assignments: watch::Receiver<Assignment>) -> Arc<dyn VmSlot> {
        Arc::new(HostVmSlot::new(&self, assignments))
    }

    fn placements(&self) -> Result<Vec<PlacementId>> {
        let mut dirs = VmDir::all_but_linked_to(&self.host.vms)?;
        dirs.retain(|dir| !template::is_builder(dir) && !dir.is_pooled());
        let on_disk = dirs.iter().map(VmDir::placement);
        let all: BTreeSet<_> = on_disk.chain(self.host.fence.placements()).collect();
        Ok(all.into_iter().collect())
    }

    fn confirms(&self, assignment: &Assignment) -> bool {
        let dir = self.dir(&PlacementId::of(assignment));
        assignment.head.as_ref().is_some_and(|head| dir.has_base(head))
    }

    async fn store_record(&self, assignment: &Assignment) -> Result<()> {
        self.dir(&PlacementId::of(assignment)).store_record(assignment).await
    }

    fn record(&self, placement: &PlacementId) -> Option<Assignment> {
        self.dir(placement).record()
    }

    async fn stop_vm(&self, placement: &PlacementId) {
        if let Err(error) = self.dir(placement).stop_vm(&self.host).await {
            tracing::error!(vm = placement.as_str(), "cleaning up after a dead VM: {error:#}");
        }
    }

    async fn discard(&self, placement: &PlacementId) {
        // A suspend is answered before this, and its caller may count on the memory for a start.
        let _ending = self.host.memory.mark_ending();
        drop(self.handed_over.take(placement));
        self.dir(placement).discard(&self.host).await;
        self.histories.discard(placement).await;
    }
}
