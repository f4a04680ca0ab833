//! A machine as the reconciler drives it.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use coppice_proto::{
    Code, UploadId,
    agent::Exit,
    cluster::{Assignment, AssignmentUpdate, Heartbeat, Key, PoolSpec, Step},
};
use coppice_simulated_workers::SnapshotStore;
use coppice_worker::reconciler::{
    HostBackend, PlacementId, RunningVm, Shortage, Upload, VmSlot, VmUsage,
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Host, Hosts, Lines, Vm, VmDir, running_vm::VmHandle, standby};
use crate::{
    history::{CoveragePoint, cover, note},
    plant::PlantedBug,
    random::{chance, sleep_random},
    volumes::Mounts,
};

/// A worker process's handle to its simulated machine.
#[derive(Clone)]
pub struct SimulatedBackend {
    pub(super) hosts: Arc<Hosts>,
    name: String,
    pub(super) snapshots: SnapshotStore,
    pool_specs: Arc<Mutex<Vec<PoolSpec>>>,
    pub mounts: Arc<Mounts>,
}

impl SimulatedBackend {
    pub fn new(
        hosts: Arc<Hosts>,
        name: &str,
        snapshots: SnapshotStore,
        mounts: Arc<Mounts>,
    ) -> Self {
        Self { hosts, name: name.into(), snapshots, pool_specs: Arc::default(), mounts }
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
        assignment: &Assignment,
        id: &str,
        mut disk: Lines,
        mut memory: Option<Lines>,
    ) -> Upload {
        self.host(|host| host.uploads.insert(id.into()));
        let (backend, assignment, id) = (self.clone(), assignment.clone(), id.to_owned());
        Box::pin(async move {
            let head = assignment.head.as_ref().context("its assignment names no images")?;
            disk.extend(backend.load(&head.disk, &assignment.keys).await?);
            if let Some((memory, machine)) = memory.as_mut().zip(head.machine.as_ref()) {
                memory.extend(backend.load(&machine.memory, &assignment.keys).await?);
            }
            let text = |lines: Lines| Vec::from_iter(lines).join("\n").into_bytes();
            sleep_random(10..=200).await;
            let (disk, memory) = (text(disk), memory.map(text));
            let captured =
                backend.snapshots.save(&id, &assignment.keys, &disk, memory.as_deref()).await?;
            // Its objects are in the bucket, and only the open upload keeps them there.
            sleep_random(10..=400).await;
            backend.maybe_fail().inspect_err(|_| cover(CoveragePoint::UploadFailed))?;
            Ok(captured)
        })
    }

    pub(super) fn maybe_fail(&self) -> Result<()> {
        ensure!(!chance(self.host(|host| host.failure_rate)), "the store is down");
        Ok(())
    }
}

#[tonic::async_trait]
impl HostBackend for SimulatedBackend {
    fn bind_to_cluster(&self, cluster: &str) -> Result<()> {
        let own = self.host(|host| host.cluster.get_or_insert(cluster.into()).clone());
        ensure!(own == cluster, "it belongs to cluster {own}, and not to {cluster}");
        Ok(())
    }

    fn apply_update(&self, update: &AssignmentUpdate) {
        if let Some(pool_specs) = &update.pool_specs {
            self.pool_specs.lock().clone_from(&pool_specs.items);
        }
    }

    fn heartbeat(&self) -> Heartbeat {
        let pooled = self.pool_specs.lock().iter().map(|it| (it.id.clone(), it.count)).collect();
        Heartbeat {
            free_memory_mib: if self.host(|host| host.is_short_of_memory) { 0 } else { 1 << 20 },
            free_disk_mib: 1 << 20,
            pooled,
            ..Heartbeat::default()
        }
    }

    async fn memory_shortage(&self) -> Shortage {
        while !self.host(|host| host.is_short_of_memory) {
            sleep_random(200..=200).await;
        }
        Shortage { evictions: 2, critical: chance(30) }
    }

    fn vm_slot(self: Arc<Self>, assignments: watch::Receiver<Assignment>) -> Arc<dyn VmSlot> {
        self.host(|host| host.sandboxes.insert(assignments.borrow().sandbox.clone()));
        self.mounts.attach(&assignments.borrow());
        Arc::new(SimulatedSlot { backend: Self::clone(&self), assignments })
    }

    fn placements(&self) -> Result<Vec<PlacementId>> {
        let all = |host: &mut Host| -> Lines {
            host.dirs.keys().chain(host.fence.placements()).cloned().collect()
        };
        Ok(self.host(all).into_iter().map(PlacementId::from_name).collect())
    }

    fn has_room_for_standby(&self) -> bool {
        !self.host(|host| host.is_short_of_memory)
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
        if let Some(vm) = self.host(|host| host.dirs.get_mut(placement.as_str())?.vm.take()) {
            note!("ends {placement}");
            if vm.on_standby {
                cover(CoveragePoint::StandbyDropped);
            }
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
    backend: SimulatedBackend,
    assignments: watch::Receiver<Assignment>,
}

impl SimulatedSlot {
    fn dir<T>(&self, work: impl FnOnce(&mut VmDir) -> T) -> Result<T> {
        let placement = PlacementId::of(&self.assignments.borrow());
        let outcome = self.backend.host(|host| host.dirs.get_mut(placement.as_str()).map(work));
        outcome.context("its folder is gone")
    }
}

#[tonic::async_trait]
impl VmSlot for SimulatedSlot {
    async fn start(&self, assignment: &Assignment) -> Result<Box<dyn RunningVm>> {
        let (backend, name) = (&self.backend, PlacementId::of(assignment).to_string());
        if backend.host(|host| host.is_short_of_memory) {
            cover(CoveragePoint::StartRefused);
            bail!(Code::NoCapacity.because("its host is short of memory"));
        }
        let (sandbox, epoch) = (assignment.sandbox.clone(), assignment.epoch);
        let dir = VmDir { sandbox, epoch, ..VmDir::default() };
        backend.host(|host| host.dirs.insert(name.clone(), dir));
        sleep_random(40..=300).await;
        backend.maybe_fail()?;

        let head = assignment.head.clone().context("its assignment names no images")?;
        let base = backend.load(&head.disk, &assignment.keys).await?;
        let (memory, dirty) = match &head.machine {
            Some(machine) => (backend.load(&machine.memory, &assignment.keys).await?, Lines::new()),
            None => (base.clone(), base.clone()),
        };
        let stale = backend.host(|host| host.last_standby.get(&assignment.sandbox).cloned());
        let (base, memory) = match stale.filter(|_| PlantedBug::StaleStandby.is_planted()) {
            Some(lines) => (lines.clone(), lines),
            None => (base, memory),
        };
        let (origin, ended) = ((head.clone(), assignment.keys.clone()), CancellationToken::new());
        let _life = ended.clone().drop_guard();
        let vm = Vm {
            running: true,
            on_standby: false,
            base,
            memory,
            dirty,
            origin,
            head,
            previous_head: None,
            ended,
            _life,
        };
        backend.host(|host| {
            ensure!(!host.fence.has_killed(&name), "the fence has killed it");
            host.dirs.get_mut(&name).context("its folder is gone")?.vm = Some(vm);
            Ok(())
        })?;
        note!("starts {name}");
        backend.hosts.check_one_copy(&assignment.sandbox);
        let handle = VmHandle::attach(backend, assignment)?;
        sleep_random(1..=50).await;
        Ok(Box::new(handle))
    }

    async fn claim(&self) -> Result<Box<dyn RunningVm>> {
        let assignment = self.assignments.borrow().clone();
        standby::wake(&self.backend, &assignment).await?;
        Ok(Box::new(VmHandle::attach(&self.backend, &assignment)?))
    }

    async fn adopt(&self, assignment: &Assignment) -> Result<Box<dyn RunningVm>> {
        sleep_random(1..=50).await;
        let handle = VmHandle::attach(&self.backend, assignment)?;
        note!("adopts {}", PlacementId::of(assignment));
        cover(CoveragePoint::VmAdopted);
        Ok(Box::new(handle))
    }

    fn capture_disk(&self, assignment: &Assignment, upload: &UploadId) -> Result<Upload> {
        let layers = |host: &mut Host| {
            Some(host.dirs.get(PlacementId::of(assignment).as_str())?.layers.clone())
        };
        let layers = self.backend.host(layers).context("its folder is gone")?;
        cover(CoveragePoint::DiskSalvaged);
        Ok(self.backend.upload(assignment, upload.as_str(), layers, None))
    }

    async fn follow_head(&self, assignment: &Assignment, holds: Option<u64>) -> Result<()> {
        let head = assignment.head.clone().context("its assignment names no images")?;
        let base = self.backend.load(&head.disk, &assignment.keys).await?;
        sleep_random(1..=20).await;
        self.dir(|dir| {
            if let Some(vm) = &mut dir.vm {
                vm.rebase(head, base);
            }
            dir.drop_through(holds.unwrap_or(0));
        })
    }

    async fn store_steps(&self, steps: Vec<Step>) -> Result<()> {
        sleep_random(1..=5).await;
        self.dir(|dir| dir.steps = steps)
    }

    fn append_step(&self, step: Step) -> Result<()> {
        self.dir(|dir| dir.steps.push(step))
    }

    fn stored_steps(&self) -> Vec<Step> {
        self.dir(|dir| dir.steps.clone()).unwrap_or_default()
    }

    /// A command ends with the call that carries it.
    async fn wait_for_command(&self, _: &str) -> Exit {
        Exit { code: Some(0), ..Exit::default() }
    }

    async fn enforce_access(&self, enforced: &watch::Sender<u64>) -> Infallible {
        let mut assignments = self.assignments.clone();
        loop {
            let revision =
                assignments.borrow_and_update().access.as_ref().map_or(0, |it| it.revision);
            enforced.send_if_modified(|it| std::mem::replace(it, revision) != revision);
            if assignments.changed().await.is_err() {
                return pending().await;
            }
        }
    }

    fn usage(&self) -> VmUsage {
        let Assignment { sandbox, epoch, .. } = self.assignments.borrow().clone();
        let sent = self.backend.host(|host| host.sent_bytes.get(&(sandbox, epoch)).copied());
        VmUsage { cpu_us: 0, egress_bytes: sent.unwrap_or(0) }
    }

    async fn disconnect(&self) {
        self.backend.mounts.detach(&PlacementId::of(&self.assignments.borrow()));
    }
}
