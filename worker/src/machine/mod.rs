//! Implements the reconciler's traits with real VMs. The simulation has its own implementations.

mod fence;
mod guest;
mod slot;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use coppice_proto::cluster::{Assignment, Heartbeat, Orders};
use tokio::sync::watch;

use self::slot::HostBerth;
use crate::{
    host::{Host, data_dir, hardware, memory::Pressure},
    pool::Pool,
    reconciler::{Berth, Machine, PlacementId, Shortage},
    template,
    vm::{Folder, inspect},
};

pub struct HostMachine {
    pub host: Arc<Host>,
    pub pool: Arc<Pool>,
}

impl HostMachine {
    fn folder(&self, placement: &PlacementId) -> Folder {
        Folder::new(&self.host.vms, placement.to_string())
    }
}

#[async_trait]
impl Machine for HostMachine {
    fn belong_to(&self, cluster: &str) -> Result<()> {
        data_dir::belong_to(cluster, &self.host.data_dir)
    }

    fn heed(&self, orders: &Orders) {
        if let Some(trust) = &orders.trust {
            self.host.gateway.set_trust(trust.clone());
        }
        if let Some(stocks) = &orders.stocks {
            self.pool.order(&stocks.items);
        }
        if !orders.schedulers.is_empty() {
            self.host.gateway.fleet.set_schedulers(&orders.schedulers);
        }
    }

    fn pulse(&self) -> Heartbeat {
        let memory = self.host.memory.measure();
        let hardware = hardware::measure(&self.host.data_dir, memory);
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
        self.host.memory.changed().await;
    }

    async fn memory_shortage(&self) -> Shortage {
        let memory = self.host.memory.shortage().await;
        Shortage {
            critical: self.host.memory.pressure() == Pressure::Critical,
            evictions: memory.concurrent_evictions(),
        }
    }

    fn memory_used(&self, placement: &PlacementId) -> u64 {
        inspect::private_memory_bytes(&self.folder(placement))
    }

    async fn is_idle(&self, placement: &PlacementId, limit: Duration) -> bool {
        inspect::guest_is_idle(&self.folder(placement), limit).await
    }

    async fn flush(&self, placement: &PlacementId) -> Result<()> {
        inspect::flush_guest(&self.folder(placement)).await
    }

    fn berth(self: Arc<Self>, orders: watch::Receiver<Assignment>) -> Arc<dyn Berth> {
        Arc::new(HostBerth::new(self.host.clone(), self.pool.clone(), orders))
    }

    fn placements(&self) -> Result<Vec<PlacementId>> {
        let mut folders = Folder::all(&self.host.vms)?;
        folders.retain(|folder| !template::is_builder(folder) && !folder.is_pooled());
        let names = folders.iter().map(|folder| folder.name().to_owned());
        let names: BTreeSet<_> = names.chain(self.host.fence.placements()).collect();
        Ok(names.into_iter().map(PlacementId::from_name).collect())
    }

    fn vouches_for(&self, order: &Assignment) -> bool {
        let folder = self.folder(&PlacementId::of(order));
        order.head.as_ref().is_some_and(|head| folder.has_base(head))
    }

    async fn keep_record(&self, order: &Assignment) -> Result<()> {
        self.folder(&PlacementId::of(order)).keep_record(order).await
    }

    fn record(&self, placement: &PlacementId) -> Option<Assignment> {
        self.folder(placement).record()
    }

    async fn bury(&self, placement: &PlacementId) {
        if let Err(error) = self.folder(placement).end_vm(&self.host).await {
            tracing::error!(vm = placement.as_str(), "clearing a dead VM away: {error:#}");
        }
    }

    async fn discard(&self, placement: &PlacementId) {
        self.folder(placement).discard(&self.host).await;
    }
}
