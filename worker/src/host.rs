//! What all the VMs of a worker share: the real machine under the reconciler.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use coppice_proto::cluster::{Assignment, Heartbeat, Orders};
use coppice_storage::Store;
use tokio::sync::watch;

use crate::{
    berth::HostBerth,
    data_dir,
    fence::FenceKeeper,
    gateway::Gateway,
    hardware,
    jail::Hierarchy,
    memory::MemoryMonitor,
    pager::PagerKeeper,
    pool::Pool,
    reconciler::{Berth, Machine, Shortage, placement},
    slot::Slots,
    template::{self, Cache},
    vm::Folder,
    vmm::Releases,
};

pub struct Host {
    pub data_dir: PathBuf,
    /// Holds a folder for each VM.
    pub vms: PathBuf,
    pub vmm: Releases,
    pub cgroups: Hierarchy,
    pub memory: MemoryMonitor,
    pub slots: Slots,
    pub pool: Pool,
    pub pager: PagerKeeper,
    pub gateway: Gateway,
    pub fence: Arc<FenceKeeper>,
    pub store: Store,
    pub cache: Cache,
}

#[async_trait]
impl Machine for Host {
    fn belong_to(&self, cluster: &str) -> Result<()> {
        data_dir::belong_to(cluster, &self.data_dir)
    }

    fn heed(&self, orders: &Orders) {
        if let Some(trust) = &orders.trust {
            self.gateway.set_trust(trust.clone());
        }
        if let Some(stocks) = &orders.stocks {
            self.pool.order(&stocks.items);
        }
        if !orders.schedulers.is_empty() {
            self.gateway.fleet.set_schedulers(&orders.schedulers);
        }
    }

    fn pulse(&self) -> Heartbeat {
        let memory = self.memory.measure();
        let hardware = hardware::measure(&self.data_dir, memory);
        Heartbeat {
            free_memory_mib: memory.free_mib,
            reserved_memory_mib: memory.reserve_mib(),
            free_disk_mib: hardware.free_disk_mib,
            hardware: Some(hardware),
            stocked: self.pool.stocked().into_iter().collect(),
            ..Heartbeat::default()
        }
    }

    async fn restocked(&self) {
        self.pool.changed().await;
    }

    async fn pressure_changed(&self) {
        self.memory.changed().await;
    }

    async fn memory_shortage(&self) -> Shortage {
        self.memory.shortage(|| self.pool.holds_memory()).await
    }

    fn memory_used(&self, placement: &str) -> u64 {
        Folder::new(&self.vms, placement.to_owned()).private_memory_bytes()
    }

    async fn is_idle(&self, placement: &str, limit: Duration) -> bool {
        Folder::new(&self.vms, placement.to_owned()).guest_is_idle(limit).await
    }

    async fn flush(&self, placement: &str) -> Result<()> {
        Folder::new(&self.vms, placement.to_owned()).flush_guest().await
    }

    fn berth(self: Arc<Self>, orders: watch::Receiver<Assignment>) -> Arc<dyn Berth> {
        Arc::new(HostBerth::new(self, orders))
    }

    fn placements(&self) -> Result<Vec<String>> {
        let mut folders = Folder::all(&self.vms)?;
        folders.retain(|folder| !template::is_builder(folder) && !folder.is_pooled());
        let names = folders.iter().map(|folder| folder.name().to_owned());
        Ok(names.chain(self.fence.placements()).collect::<BTreeSet<_>>().into_iter().collect())
    }

    fn vouches_for(&self, order: &Assignment) -> bool {
        let folder = Folder::new(&self.vms, placement(order));
        order.head.as_ref().is_some_and(|head| folder.has_base(head))
    }

    async fn keep_record(&self, order: &Assignment) -> Result<()> {
        Folder::new(&self.vms, placement(order)).keep_record(order).await
    }

    fn record(&self, placement: &str) -> Option<Assignment> {
        Folder::new(&self.vms, placement.to_owned()).record()
    }

    async fn bury(&self, placement: &str) {
        if let Err(error) = Folder::new(&self.vms, placement.to_owned()).end_vm(self).await {
            tracing::error!(vm = placement, "clearing a dead VM away: {error:#}");
        }
    }

    async fn discard(&self, placement: &str) {
        Folder::new(&self.vms, placement.to_owned()).discard(self).await;
    }
}
