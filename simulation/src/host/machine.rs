//! A machine as the reconciler drives it.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use coppice_proto::{
    Code, UploadId,
    cluster::{Assignment, Heartbeat, Key, Orders, Stock},
};
use coppice_simulated_workers::SnapshotStore;
use coppice_worker::reconciler::{Berth, Guest, Machine, PlacementId, Shortage, Upload};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Folder, Hall, Host, Lines, Vm, guest::Handle};
use crate::{
    dice::{chance, dawdle},
    history::{Mark, note, reach},
    plant::Plant,
};

/// One process's way to its machine.
#[derive(Clone)]
pub struct Driver {
    pub(super) hall: Arc<Hall>,
    name: String,
    pub(super) snapshots: SnapshotStore,
    stocks: Arc<Mutex<Vec<Stock>>>,
}

impl Driver {
    pub fn new(hall: Arc<Hall>, name: &str, snapshots: SnapshotStore) -> Self {
        Self { hall, name: name.into(), snapshots, stocks: Arc::default() }
    }

    /// The epoch of the sandbox's latest folder here.
    pub fn epoch_of(&self, sandbox: &str) -> Option<u64> {
        self.host(|host| {
            host.folders.values().filter(|it| it.sandbox == sandbox).map(|it| it.epoch).max()
        })
    }

    pub(super) fn host<T>(&self, work: impl FnOnce(&mut Host) -> T) -> T {
        self.hall.with(&self.name, work)
    }

    pub(super) async fn load(&self, image: &[u8], keys: &[Key]) -> Result<Lines> {
        let text = String::from_utf8(self.snapshots.load(image, keys).await?)?;
        Ok(text.lines().map(String::from).collect())
    }

    /// Lays changes over the order's head. Without `memory`, the snapshot is a disk alone.
    pub(super) fn upload(
        &self,
        order: &Assignment,
        id: &str,
        mut disk: Lines,
        mut memory: Option<Lines>,
    ) -> Upload {
        self.host(|host| host.uploads.insert(id.into()));
        let (driver, order, id) = (self.clone(), order.clone(), id.to_owned());
        Box::pin(async move {
            let head = order.head.as_ref().context("its orders name no images")?;
            disk.extend(driver.load(&head.disk, &order.keys).await?);
            if let Some((memory, machine)) = memory.as_mut().zip(head.machine.as_ref()) {
                memory.extend(driver.load(&machine.memory, &order.keys).await?);
            }
            let text = |lines: Lines| Vec::from_iter(lines).join("\n").into_bytes();
            dawdle(10..=200).await;
            let (disk, memory) = (text(disk), memory.map(text));
            let captured =
                driver.snapshots.save(&id, &order.keys, &disk, memory.as_deref()).await?;
            // Its objects are in the bucket, and only the open upload keeps them there.
            dawdle(10..=400).await;
            driver.try_luck().inspect_err(|_| reach(Mark::UploadFailed))?;
            Ok(captured)
        })
    }

    fn try_luck(&self) -> Result<()> {
        ensure!(!chance(self.host(|host| host.failure_rate)), "the store is down");
        Ok(())
    }
}

#[tonic::async_trait]
impl Machine for Driver {
    fn belong_to(&self, cluster: &str) -> Result<()> {
        let own = self.host(|host| host.cluster.get_or_insert(cluster.into()).clone());
        ensure!(own == cluster, "it belongs to cluster {own}, and not to {cluster}");
        Ok(())
    }

    fn heed(&self, orders: &Orders) {
        if let Some(stocks) = &orders.stocks {
            self.stocks.lock().clone_from(&stocks.items);
        }
    }

    fn pulse(&self) -> Heartbeat {
        let stocked = self.stocks.lock().iter().map(|it| (it.id.clone(), it.count)).collect();
        Heartbeat {
            free_memory_mib: if self.host(|host| host.is_short_of_memory) { 0 } else { 1 << 20 },
            free_disk_mib: 1 << 20,
            stocked,
            ..Heartbeat::default()
        }
    }

    async fn memory_shortage(&self) -> Shortage {
        while !self.host(|host| host.is_short_of_memory) {
            dawdle(200..=200).await;
        }
        Shortage { evictions: 2, critical: chance(30) }
    }

    fn berth(self: Arc<Self>, orders: watch::Receiver<Assignment>) -> Arc<dyn Berth> {
        self.host(|host| host.sandboxes.insert(orders.borrow().sandbox.clone()));
        Arc::new(Room { driver: Self::clone(&self), orders })
    }

    fn placements(&self) -> Result<Vec<PlacementId>> {
        let all = |host: &mut Host| -> Lines {
            host.folders.keys().chain(host.fence.placements()).cloned().collect()
        };
        Ok(self.host(all).into_iter().map(PlacementId::from_name).collect())
    }

    fn memory_used(&self, placement: &PlacementId) -> u64 {
        let dirty =
            |host: &mut Host| Some(host.folders.get(placement.as_str())?.vm.as_ref()?.dirty.len());
        self.host(dirty).unwrap_or_default() as u64
    }

    /// A guest works only when it is called, and the reconciler sees the calls.
    async fn is_idle(&self, _: &PlacementId, _: Duration) -> bool {
        true
    }

    /// A guest flushes each line as it writes it, so this only takes time.
    async fn flush(&self, _: &PlacementId) -> Result<()> {
        dawdle(1..=50).await;
        Ok(())
    }

    async fn bury(&self, placement: &PlacementId) {
        dawdle(1..=30).await;
        if self.host(|host| host.folders.get_mut(placement.as_str())?.vm.take()).is_some() {
            note!("ends {placement}");
        }
    }

    async fn discard(&self, placement: &PlacementId) {
        let is_dead = |host: &mut Host| {
            host.folders.get(placement.as_str()).is_some_and(|it| it.vm.is_none())
        };
        if Plant::KeptFolder.is_planted() && self.host(is_dead) {
            return;
        }
        self.bury(placement).await;
        dawdle(1..=50).await;
        self.host(|host| host.folders.remove(placement.as_str()));
    }
}

struct Room {
    driver: Driver,
    orders: watch::Receiver<Assignment>,
}

#[tonic::async_trait]
impl Berth for Room {
    async fn start(&self, order: &Assignment) -> Result<Box<dyn Guest>> {
        let (driver, name) = (&self.driver, PlacementId::of(order).to_string());
        if driver.host(|host| host.is_short_of_memory) {
            reach(Mark::StartRefused);
            bail!(Code::NoCapacity.because("its host is short of memory"));
        }
        let (sandbox, epoch) = (order.sandbox.clone(), order.epoch);
        let folder = Folder { sandbox, epoch, layers: Lines::new(), vm: None };
        driver.host(|host| host.folders.insert(name.clone(), folder));
        dawdle(40..=300).await;
        driver.try_luck()?;

        let head = order.head.clone().context("its orders name no images")?;
        let base = driver.load(&head.disk, &order.keys).await?;
        let (memory, dirty) = match &head.machine {
            Some(machine) => (driver.load(&machine.memory, &order.keys).await?, Lines::new()),
            None => (base.clone(), base.clone()),
        };
        let (origin, ended) = ((head, order.keys.clone()), CancellationToken::new());
        let _life = ended.clone().drop_guard();
        let vm = Vm { running: true, base, memory, dirty, origin, ended, _life };
        driver.host(|host| {
            ensure!(!host.fence.has_killed(&name), "the fence has killed it");
            host.folders.get_mut(&name).context("its folder is gone")?.vm = Some(vm);
            Ok(())
        })?;
        note!("starts {name}");
        driver.hall.check_one_copy(&order.sandbox);
        let guest = Handle::attach(driver, order)?;
        dawdle(1..=50).await;
        Ok(Box::new(guest))
    }

    async fn adopt(&self, order: &Assignment) -> Result<Box<dyn Guest>> {
        dawdle(1..=50).await;
        let guest = Handle::attach(&self.driver, order)?;
        note!("adopts {}", PlacementId::of(order));
        reach(Mark::VmAdopted);
        Ok(Box::new(guest))
    }

    fn salvage(&self, order: &Assignment, upload: &UploadId) -> Result<Upload> {
        let layers = |host: &mut Host| {
            Some(host.folders.get(PlacementId::of(order).as_str())?.layers.clone())
        };
        let layers = self.driver.host(layers).context("its folder is gone")?;
        reach(Mark::DiskSalvaged);
        Ok(self.driver.upload(order, upload.as_str(), layers, None))
    }

    async fn enforce_access(&self, enforced: &watch::Sender<u64>) -> Infallible {
        let mut orders = self.orders.clone();
        loop {
            let revision = orders.borrow_and_update().access.as_ref().map_or(0, |it| it.revision);
            enforced.send_if_modified(|it| std::mem::replace(it, revision) != revision);
            if orders.changed().await.is_err() {
                return pending().await;
            }
        }
    }

    async fn unplug(&self) {}
}
