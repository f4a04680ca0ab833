//! A machine as the reconciler drives it.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use coppice_proto::{
    Code, UploadId,
    cluster::{Assignment, Heartbeat, Key, Orders, Stock},
};
use coppice_simulated_workers::SnapshotStore;
use coppice_worker::reconciler::{Guest, Machine, PlacementId, Shortage, Upload, VmSlot};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Host, Hosts, Lines, Vm, VmDir, guest::Handle};
use crate::{
    history::{CoveragePoint, cover, note},
    plant::PlantedBug,
    random::{chance, sleep_random},
};

/// A worker process's handle to its simulated machine.
#[derive(Clone)]
pub struct Driver {
    pub(super) hosts: Arc<Hosts>,
    name: String,
    pub(super) snapshots: SnapshotStore,
    stocks: Arc<Mutex<Vec<Stock>>>,
}

impl Driver {
    pub fn new(hosts: Arc<Hosts>, name: &str, snapshots: SnapshotStore) -> Self {
        Self { hosts, name: name.into(), snapshots, stocks: Arc::default() }
    }

    /// The epoch of the sandbox's latest directory here.
    pub fn epoch_of(&self, sandbox: &str) -> Option<u64> {
        self.host(|host| {
            host.dirs.values().filter(|it| it.sandbox == sandbox).map(|it| it.epoch).max()
        })
    }

    pub(super) fn host<T>(&self, work: impl FnOnce(&mut Host) -> T) -> T {
        self.hosts.with(&self.name, work)
    }

    pub(super) async fn load(&self, image: &[u8], keys: &[Key]) -> Result<Lines> {
        let text = String::from_utf8(self.snapshots.load(image, keys).await?)?;
        Ok(text.lines().map(String::from).collect())
    }

    /// Lays changes over the assignment's head. Without `memory`, the snapshot is a disk alone.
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
            sleep_random(10..=200).await;
            let (disk, memory) = (text(disk), memory.map(text));
            let captured =
                driver.snapshots.save(&id, &order.keys, &disk, memory.as_deref()).await?;
            // Its objects are in the bucket, and only the open upload keeps them there.
            sleep_random(10..=400).await;
            driver.maybe_fail().inspect_err(|_| cover(CoveragePoint::UploadFailed))?;
            Ok(captured)
        })
    }

    fn maybe_fail(&self) -> Result<()> {
        ensure!(!chance(self.host(|host| host.failure_rate)), "the store is down");
        Ok(())
    }
}

#[tonic::async_trait]
impl Machine for Driver {
    fn bind_to_cluster(&self, cluster: &str) -> Result<()> {
        let own = self.host(|host| host.cluster.get_or_insert(cluster.into()).clone());
        ensure!(own == cluster, "it belongs to cluster {own}, and not to {cluster}");
        Ok(())
    }

    fn apply_orders(&self, orders: &Orders) {
        if let Some(stocks) = &orders.stocks {
            self.stocks.lock().clone_from(&stocks.items);
        }
    }

    fn heartbeat(&self) -> Heartbeat {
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
            sleep_random(200..=200).await;
        }
        Shortage { evictions: 2, critical: chance(30) }
    }

    fn vm_slot(self: Arc<Self>, orders: watch::Receiver<Assignment>) -> Arc<dyn VmSlot> {
        self.host(|host| host.sandboxes.insert(orders.borrow().sandbox.clone()));
        Arc::new(SimulatedSlot { driver: Self::clone(&self), orders })
    }

    fn placements(&self) -> Result<Vec<PlacementId>> {
        let all = |host: &mut Host| -> Lines {
            host.dirs.keys().chain(host.fence.placements()).cloned().collect()
        };
        Ok(self.host(all).into_iter().map(PlacementId::from_name).collect())
    }

    fn memory_used(&self, placement: &PlacementId) -> u64 {
        let dirty =
            |host: &mut Host| Some(host.dirs.get(placement.as_str())?.vm.as_ref()?.dirty.len());
        self.host(dirty).unwrap_or_default() as u64
    }

    /// A guest works only when it is called, and the reconciler sees the calls.
    async fn is_idle(&self, _: &PlacementId, _: Duration) -> bool {
        true
    }

    /// A guest flushes each line as it writes it, so this only takes time.
    async fn flush(&self, _: &PlacementId) -> Result<()> {
        sleep_random(1..=50).await;
        Ok(())
    }

    async fn stop_vm(&self, placement: &PlacementId) {
        sleep_random(1..=30).await;
        if self.host(|host| host.dirs.get_mut(placement.as_str())?.vm.take()).is_some() {
            note!("ends {placement}");
        }
    }

    async fn discard(&self, placement: &PlacementId) {
        let is_dead =
            |host: &mut Host| host.dirs.get(placement.as_str()).is_some_and(|it| it.vm.is_none());
        if PlantedBug::KeptFolder.is_planted() && self.host(is_dead) {
            return;
        }
        self.stop_vm(placement).await;
        sleep_random(1..=50).await;
        self.host(|host| host.dirs.remove(placement.as_str()));
    }
}

struct SimulatedSlot {
    driver: Driver,
    orders: watch::Receiver<Assignment>,
}

#[tonic::async_trait]
impl VmSlot for SimulatedSlot {
    async fn start(&self, order: &Assignment) -> Result<Box<dyn Guest>> {
        let (driver, name) = (&self.driver, PlacementId::of(order).to_string());
        if driver.host(|host| host.is_short_of_memory) {
            cover(CoveragePoint::StartRefused);
            bail!(Code::NoCapacity.because("its host is short of memory"));
        }
        let (sandbox, epoch) = (order.sandbox.clone(), order.epoch);
        let dir = VmDir { sandbox, epoch, layers: Lines::new(), vm: None };
        driver.host(|host| host.dirs.insert(name.clone(), dir));
        sleep_random(40..=300).await;
        driver.maybe_fail()?;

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
            host.dirs.get_mut(&name).context("its folder is gone")?.vm = Some(vm);
            Ok(())
        })?;
        note!("starts {name}");
        driver.hosts.check_one_copy(&order.sandbox);
        let guest = Handle::attach(driver, order)?;
        sleep_random(1..=50).await;
        Ok(Box::new(guest))
    }

    async fn adopt(&self, order: &Assignment) -> Result<Box<dyn Guest>> {
        sleep_random(1..=50).await;
        let guest = Handle::attach(&self.driver, order)?;
        note!("adopts {}", PlacementId::of(order));
        cover(CoveragePoint::VmAdopted);
        Ok(Box::new(guest))
    }

    fn capture_disk(&self, order: &Assignment, upload: &UploadId) -> Result<Upload> {
        let layers =
            |host: &mut Host| Some(host.dirs.get(PlacementId::of(order).as_str())?.layers.clone());
        let layers = self.driver.host(layers).context("its folder is gone")?;
        cover(CoveragePoint::DiskSalvaged);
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

    async fn disconnect(&self) {}
}
