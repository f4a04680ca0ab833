//! A live VM: its VMM, its agent and its images. Dropping one leaves it running, since VMs outlive
//! the worker; [`VmDir`] is what ends it.

mod agent;
mod console;
mod dir;
mod egress_attachment;
pub mod inspect;
mod liveness;
pub mod snapshot;
mod working_set;

use std::{
    fs::{self, File},
    io::Read,
    mem::take,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use coppice_pager::{Attach, Sealed};
use coppice_proto::cluster::Size;
use coppice_storage::{ImageRef, Upload};
use coppice_telemetry::Phase;
use futures::future::{OptionFuture, join3};
use nix::fcntl::{FallocateFlags, fallocate};
use prost::Message;

pub use self::{
    agent::{Agent, Destination},
    dir::VmDir,
    egress_attachment::EgressAttachment,
    liveness::{Liveness, Stall},
};
use self::{
    console::Console,
    snapshot::{Diff, Keys, MachineDiff, Snapshot},
    working_set::{Recording, WorkingSet},
};
use crate::{
    error::OutOfMemory,
    host::{Host, cache},
    sys::{cgroup::Limits, jail::Jail, network::NetworkSlot, oom},
    vmm::{Launch, Monitor},
};

/// This is generous, since a guest may be emulated inside another emulated guest.
const START_TIMEOUT: Duration = Duration::from_secs(180);
/// If a pooled guest is silent for this long, a fresh restore is quicker.
const ASSIGN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a guest may take to flush its disk before it is paused regardless.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a VMM or an agent may take to answer.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const SAVE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_DEVICE_STATE_BYTES: u64 = 16 << 20;
/// This script touches the pages that nearly any first command needs, including those for output.
const WARM_UP_SCRIPT: &str = "ls / >/dev/null; echo";

/// What identifies a VM: its directory, host name and size.
#[derive(Clone, Debug)]
pub struct Identity {
    pub dir: VmDir,
    pub hostname: String,
    pub size: Size,
}

pub struct Vm {
    host: Arc<Host>,
    id: Identity,
    slot: NetworkSlot,
    monitor: Box<dyn Monitor>,
    agent: Agent,
    liveness: Liveness,
    run_state: RunState,
    /// The image that the pager lays the disk's layers over, if known.
    disk_base: Option<ImageRef>,
    /// The last layer of the latest diff, until a committed snapshot holds it.
    sealed: Option<Sealed>,
    /// The names that the guest had looked up before its restore, until it is attached for egress.
    lookups: Vec<String>,
    recording: Option<Recording>,
    /// A recorded working set that no committed snapshot holds yet.
    working_set: Option<WorkingSet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RunState {
    Running,
    Paused {
        disk_synced: bool,
    },
    /// The VM was adopted, or its VMM did not answer.
    Unknown,
}

impl Vm {
    /// Restores `from`, or boots its disk, and returns once the guest takes commands. After a
    /// failure the caller removes the directory, and with it whatever was made. Without `egress`,
    /// the guest reaches nothing.
    pub async fn start(
        host: &Arc<Host>,
        id: Identity,
        from: &Snapshot,
        keys: &Keys,
        egress: Option<&EgressAttachment>,
    ) -> Result<Self> {
        let Identity { dir, size, .. } = &id;
        let _reservation = host.memory.admit(size.memory_mib).await?;
        let slot = Phase::Slot.of(host.slots.take()).await?;
        let uid = slot.uid();
        dir.create(uid, size.memory_bytes())?;
        // The scheduler takes a VM's snapshots to be of the class that the VM was restored from.
        let class = from.machine.as_ref().map(|machine| machine.class.clone());
        let class = class.unwrap_or_else(|| host.vmm.current.class());
        let driver = host.vmm.restoring(&class)?;
        dir.record_class(&class)?;

        let (mut boot, mut prefetch, mut lookups) = (None, Vec::new(), Vec::new());
        if let Some(machine) = &from.machine {
            let nothing = ImageRef::zeros(0);
            let read = |image: &ImageRef| {
                let image = host.store.image(image.clone(), keys.ring());
                async move { image.read_all().await }
            };
            let working_set = machine.working_set.as_ref().unwrap_or(&nothing);
            let names = machine.lookups.as_ref().unwrap_or(&nothing);
            let all = join3(read(&machine.devices), read(working_set), read(names));
            let (devices, working_set, names) = Phase::Fetch.of(all).await;
            let names = names.context("reading the names that the guest had looked up")?;
            lookups.extend(String::from_utf8_lossy(&names).lines().map(str::to_owned));
            fs::write(dir.files().devices, devices.context("reading the device state")?)?;
            // The working set only saves time, so a restore goes on without it.
            let working_set = working_set.ok().and_then(|bytes| WorkingSet::decode(bytes).ok());
            prefetch = working_set.unwrap_or_default().ranges();
        } else {
            boot = Some(host.cache.boot_files(&cache::log_step).await?);
        }

        let pager = host.pager.get().await?;
        let attach = Attach {
            name: dir.name().to_owned(),
            memory: from.machine.as_ref().map(|machine| machine.memory.clone()),
            disk: from.disk.clone(),
            layers: dir.layers(),
            keys: keys.to_vec(),
            prefetch: prefetch.clone(),
        };
        let connect = egress.map(|it| it.connect(slot.clone(), take(&mut lookups)));
        let connect = OptionFuture::from(connect.map(|it| Phase::Uplink.of(it)));
        let (images, connected) =
            tokio::join!(Phase::Attach.of(pager.client.attach(attach)), connect);
        connected.transpose()?;
        let images = images?;
        let memory = match images.memory {
            Some(memory) => {
                working_set::warm(pager.process.path_from_host(&memory), prefetch);
                memory
            }
            None => dir.blank_memory(size.memory_bytes(), uid)?,
        };
        let launch = Launch {
            size: *size,
            disk: images.disk,
            disk_limits: host.disk_limits,
            memory,
            files: dir.files(),
            boot,
        };

        let limits = Limits {
            // One more for the VMM's own threads.
            cpus: size.vcpus + 1,
            // The host's page tables for a guest grow with it.
            memory_bytes: size.memory_bytes() / 64 * 65 + driver.overhead_bytes(),
            background: dir.is_pooled(),
        };
        let make_cgroup = || host.cgroups.create(dir.name(), limits, &dir.cgroup_record());
        let cgroup = Phase::Cgroup.during(make_cgroup)?;
        let console = Console::open(&launch.files.console)?;
        let output = Console::writer(&launch.files.console)?;
        let (mount_point, mounts) = (dir.jail(), pager.process.other_mounts()?);
        let jail = Jail { slot: slot.clone(), mounts, mount_point, cgroup, output };
        let vmm = Phase::Jail.of(driver.spawn(jail, &launch)).await?;
        oom::raise_oom_score(&vmm).context("raising the VMM's OOM score")?;
        // From here on the fence finds the VMM. Before, there was nothing for it to kill.
        ensure!(!host.fence.has_killed(&dir.placement()).await, "its lease has ended");

        let (name, cgroup) = (dir.name().to_owned(), dir.cgroup());
        let liveness = Liveness { name, vmm, cgroup, console, pager };
        let mut vm = Self::new(host, id, slot, liveness, Some(from.disk.clone()));
        let Self { id, liveness, monitor, agent, .. } = &mut vm;
        let first_steps = async {
            Phase::Load.of(monitor.start(&launch)).await?;
            // A disk that is still being built gets no egress root CA yet, because the image's own
            // CAs must be there first.
            let is_unfinished = egress.is_none() && launch.boot.is_some();
            let root = if is_unfinished { String::new() } else { host.gateway.root().await? };
            let wake = Phase::Wake.of(agent.activate(&id.hostname, Some(&root)));
            tokio::try_join!(wake, monitor.finish_start(&launch))
        };
        liveness.with_timeout(START_TIMEOUT, first_steps).await?;
        (vm.run_state, vm.lookups) = (RunState::Running, lookups);
        vm.recording = launch.boot.is_none().then(|| Recording::start(vm.liveness.vmm.clone()));
        Ok(vm)
    }

    /// Takes over the VM that an earlier worker process left in the directory.
    pub async fn adopt(host: &Arc<Host>, id: Identity, egress: &EgressAttachment) -> Result<Self> {
        let dir = &id.dir;
        let cgroup = dir.cgroup();
        ensure!(!cgroup.was_oom_killed(), OutOfMemory);
        let vmm = cgroup.processes().pop().context("its VMM is gone")?;
        // It may have been started by a release that set no score.
        if let Err(error) = oom::raise_oom_score(&vmm) {
            tracing::warn!("raising the VMM's OOM score: {error}");
        }
        let (pager, name) = (host.pager.get().await?, dir.pager_name());
        ensure!(pager.client.attachments().await?.contains(&name), "its pager is gone");
        let slot = NetworkSlot::of_process(vmm.pid())?;
        let console = Console::open(&dir.files().console)?;
        let liveness = Liveness { name, vmm, cgroup, console, pager };
        // A failure is only logged, since `egress` attaches the VM as soon as a gateway runs.
        if let Err(error) = egress.connect(slot.clone(), Vec::new()).await {
            tracing::warn!("{error:#}");
        }
        Ok(Self::new(host, id, slot, liveness, None))
    }

    fn new(
        host: &Arc<Host>,
        id: Identity,
        slot: NetworkSlot,
        liveness: Liveness,
        disk_base: Option<ImageRef>,
    ) -> Self {
        Self {
            host: host.clone(),
            // Every release answers the same calls.
            monitor: host.vmm.current.monitor(liveness.vmm.clone(), id.dir.files()),
            agent: Agent::new(slot.clone()),
            slot,
            sealed: None,
            lookups: Vec::new(),
            run_state: RunState::Unknown,
            recording: None,
            working_set: None,
            id,
            liveness,
            disk_base,
        }
    }

    /// Runs an activation and a first command on a pooled VM, so that the real ones find their
    /// pages in memory.
    pub async fn warm_up(&mut self) -> Result<()> {
        let Self { agent, id, liveness, .. } = &*self;
        let steps = async {
            agent.run_warm_up(WARM_UP_SCRIPT).await?;
            agent.activate(&id.hostname, None).await?;
            agent.run_warm_up(WARM_UP_SCRIPT).await
        };
        liveness.with_timeout(RESPONSE_TIMEOUT * 4, steps).await?;

        let pager = &liveness.pager.client;
        let too_old = "the pager is from before warm pools, and stays until it serves no sandbox";
        pager.add_keys(&liveness.name, &[]).await.context(too_old)?;
        id.dir.cgroup().restore_cpu_weight()
    }

    /// Gives a pooled VM to a sandbox, whose directory already [links](Directory::stand_for) to the
    /// VM's.
    pub async fn assign_to(&mut self, id: Identity, egress: &EgressAttachment) -> Result<()> {
        self.id = id;
        let lookups = std::mem::take(&mut self.lookups);
        let activate = self
            .liveness
            .with_timeout(ASSIGN_TIMEOUT, self.agent.activate(&self.id.hostname, None));
        let connect = Phase::Uplink.of(egress.connect(self.slot.clone(), lookups));
        // The first flush of a new layer also syncs the link that makes this VM a sandbox's.
        let seal = self.liveness.pager.client.seal(&self.liveness.name);
        let (activated, connected, sealed) = tokio::join!(Phase::Wake.of(activate), connect, seal);
        sealed?;
        activated.and(connected)
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    pub fn liveness(&self) -> &Liveness {
        &self.liveness
    }

    pub fn dir(&self) -> &VmDir {
        &self.id.dir
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.run_state, RunState::Paused { .. })
    }

    /// The pager attached a pooled VM with the pool's keys, which do not open the sandbox's own
    /// snapshots. This gives it the sandbox's keys, and does nothing for any other VM.
    pub async fn add_keys_if_pooled(&self, keys: &Keys) -> Result<()> {
        if self.liveness.name != self.id.dir.name() {
            self.liveness.pager.client.add_keys(&self.liveness.name, &keys.to_vec()).await?;
        }
        Ok(())
    }

    /// Stops the vCPUs. The guest flushes its disk first, as it cannot once it is paused.
    pub async fn pause(&mut self) -> Result<()> {
        let disk_synced = match self.run_state {
            RunState::Paused { .. } => return Ok(()),
            RunState::Unknown => false,
            RunState::Running => {
                let grace = SYNC_TIMEOUT + Duration::from_secs(2);
                let sync = self.liveness.with_timeout(grace, self.agent.sync(SYNC_TIMEOUT));
                Phase::Sync.of(sync).await.unwrap_or(false)
            }
        };
        self.run_state = RunState::Unknown;
        Phase::Pause.of(self.liveness.with_timeout(RESPONSE_TIMEOUT, self.monitor.pause())).await?;
        self.run_state = RunState::Paused { disk_synced };
        self.id.dir.mark_paused();
        Ok(())
    }

    pub async fn resume(&mut self) -> Result<()> {
        if self.run_state == RunState::Running {
            return Ok(());
        }
        self.run_state = RunState::Unknown;
        self.id.dir.unmark_paused()?;
        Phase::Resume
            .of(self.liveness.with_timeout(RESPONSE_TIMEOUT, self.monitor.resume()))
            .await?;
        self.run_state = RunState::Running;
        // The guest runs either way, and a silent agent is noticed when someone needs it.
        let set_clock = self.agent.activate(&self.id.hostname, None);
        if let Err(error) =
            Phase::Wake.of(self.liveness.with_timeout(SYNC_TIMEOUT, set_clock)).await
        {
            tracing::warn!("setting the guest's clock: {error:#}");
        }
        Ok(())
    }

    /// Pauses the guest and copies out what has changed. The guest may run again at once.
    ///
    /// Each copy is laid over the one before until [`Self::commit_capture`], so a diff that is
    /// never committed is part of the next.
    pub async fn capture(&mut self) -> Result<Diff> {
        if let Some(recording) = self.recording.take() {
            self.working_set = recording.finish().await;
        }
        // Each failed snapshot leaves a layer, so merge them. This snapshot works even if the merge
        // fails.
        if self.sealed.is_some()
            && let Err(error) = self.liveness.pager.client.merge(&self.liveness.name).await
        {
            tracing::warn!("{error}");
        }
        self.pause().await?;

        let dir = &self.id.dir;
        let pages = dir.begin_save()?;
        Phase::Save.of(self.liveness.with_timeout(SAVE_TIMEOUT, self.monitor.save(pages))).await?;
        dir.end_save()?;
        self.sealed =
            Some(Phase::Seal.of(self.liveness.pager.client.seal(&self.liveness.name)).await?);
        let lookups = self.host.gateway.lookups(dir.name()).await;

        // The VMM wrote these, and may be compromised.
        let (files, mut devices) = (dir.files(), Vec::new());
        File::open(files.devices)?.take(MAX_DEVICE_STATE_BYTES).read_to_end(&mut devices)?;
        let whole = files.changes.metadata()?.len() == self.id.size.memory_bytes();
        ensure!(whole, "the VMM saved memory of the wrong size");

        Ok(Diff {
            layers: dir.layers(),
            sealed: self.sealed,
            disk_synced: self.run_state == RunState::Paused { disk_synced: true },
            machine: Some(MachineDiff {
                class: dir.class().unwrap_or_else(|| self.host.vmm.current.class()),
                changes: files.changes,
                devices,
                lookups,
                working_set: self.working_set.as_ref().map(Message::encode_to_vec),
            }),
        })
    }

    /// Flushes and stores the disk without the memory, and resumes the guest on the stored disk.
    pub async fn save_disk(&mut self, parent: &Snapshot, upload: Upload) -> Result<ImageRef> {
        let synced =
            self.liveness.with_timeout(SAVE_TIMEOUT * 2, self.agent.sync(SAVE_TIMEOUT)).await?;
        ensure!(synced, "the guest did not flush its disk");
        self.pause().await?;
        self.sealed = Some(self.liveness.pager.client.seal(&self.liveness.name).await?);
        let diff = Diff { sealed: self.sealed, ..Diff::of_disk(self.id.dir.layers()) };
        let images = diff.upload(parent, upload).await?.images.unwrap_or_default();
        let disk = ImageRef::from_bytes(&images.disk)?;
        self.commit_capture(&disk).await?;
        self.resume().await.map(|()| disk)
    }

    /// Attaches the VM to the egress gateway, or replaces its policy.
    pub async fn connect(&self, egress: &EgressAttachment) -> Result<()> {
        egress.connect(self.slot.clone(), Vec::new()).await
    }

    /// Drops the local copy of the latest diff, now that a committed snapshot with the disk `disk`
    /// holds it.
    pub async fn commit_capture(&mut self, disk: &ImageRef) -> Result<()> {
        let (pager, dir) = (&self.liveness.pager.client, &self.id.dir);
        pager.rebase(&self.liveness.name, disk.clone(), self.sealed.take()).await?;
        (self.disk_base, self.working_set) = (Some(disk.clone()), None);

        let changes = File::options().write(true).open(dir.files().changes)?;
        let len = self.id.size.memory_bytes().try_into()?;
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(tokio::task::spawn_blocking(move || fallocate(changes, punch, 0, len)).await??)
    }

    /// Has the pager read from the latest committed disk, so that earlier ones can be collected.
    /// Its layers stay, and do no harm if that disk holds them already.
    pub async fn rebase(&mut self, disk: &ImageRef) -> Result<()> {
        if self.disk_base.as_ref() != Some(disk) {
            self.liveness.pager.client.rebase(&self.liveness.name, disk.clone(), None).await?;
            self.disk_base = Some(disk.clone());
        }
        Ok(())
    }

    /// Ends the recording of the pages touched since the restore, and returns their stored form.
    pub async fn take_working_set(&mut self) -> Option<Vec<u8>> {
        Some(self.recording.take()?.finish().await?.encode_to_vec())
    }
}
