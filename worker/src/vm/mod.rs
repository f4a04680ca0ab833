//! A live VM: its VMM, its agent and its images. Dropping one leaves it running, since VMs outlive
//! the worker; [`Folder`] is what ends it.

mod agent;
mod console;
mod dir;
pub mod inspect;
pub mod snapshot;
mod uplink;
mod vitals;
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
    dir::Folder,
    uplink::Uplink,
    vitals::{Stall, Vitals},
};
use self::{
    console::Console,
    snapshot::{Diff, Keys, MachineDiff, Snapshot},
    working_set::{Recording, WorkingSet},
};
use crate::{
    error::OutOfMemory,
    host::{Host, cache},
    sys::{cgroup::Limits, jail::Jail, network::Slot, oom},
    vmm::{Launch, Monitor},
};

/// Generous, since a guest may be emulated inside another emulated guest.
const START_LIMIT: Duration = Duration::from_secs(180);
/// A fresh restore is the quicker way once a pooled guest has been silent for this long.
const TAKE_LIMIT: Duration = Duration::from_secs(5);
/// How long a guest may take to flush its disk before it is paused regardless.
const SYNC_LIMIT: Duration = Duration::from_secs(10);
/// How long a VMM or an agent may take to answer.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(30);
const SAVE_LIMIT: Duration = Duration::from_secs(600);
const MAX_DEVICE_STATE_BYTES: u64 = 16 << 20;
/// Takes the paths that nearly any first command takes, its output's among them.
const REHEARSAL: &str = "ls / >/dev/null; echo";

/// Which VM is meant.
#[derive(Clone, Debug)]
pub struct Identity {
    pub folder: Folder,
    pub hostname: String,
    pub size: Size,
}

pub struct Vm {
    host: Arc<Host>,
    id: Identity,
    slot: Slot,
    monitor: Box<dyn Monitor>,
    agent: Agent,
    vitals: Vitals,
    motion: Motion,
    /// The image that the pager lays the disk's layers over, if known.
    disk_base: Option<ImageRef>,
    /// The last layer of the latest diff, until a committed snapshot holds it.
    sealed: Option<Sealed>,
    /// The names that the guest had looked up before its restore, until it has a way out.
    lookups: Vec<String>,
    recording: Option<Recording>,
    /// Recorded, and not yet part of a committed snapshot.
    working_set: Option<WorkingSet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Motion {
    Running,
    Paused {
        disk_synced: bool,
    },
    /// It was adopted, or its VMM did not answer.
    Unknown,
}

impl Vm {
    /// Restores `from`, or boots its disk, and returns once the guest takes commands. After a
    /// failure the caller removes the folder, and with it whatever was made. Without an uplink, the
    /// guest reaches nothing.
    pub async fn start(
        host: &Arc<Host>,
        id: Identity,
        from: &Snapshot,
        keys: &Keys,
        uplink: Option<&Uplink>,
    ) -> Result<Self> {
        let Identity { folder, size, .. } = &id;
        let _reservation = host.memory.admit(size.memory_mib).await?;
        let slot = Phase::Slot.of(host.slots.take()).await?;
        let uid = slot.uid();
        folder.create(uid, size.memory_bytes())?;
        // The scheduler takes a VM's snapshots to be of the class that the VM was restored from.
        let class = from.machine.as_ref().map(|machine| machine.class.clone());
        let class = class.unwrap_or_else(|| host.vmm.current.class());
        let driver = host.vmm.restoring(&class)?;
        folder.record_class(&class)?;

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
            fs::write(folder.files().devices, devices.context("reading the device state")?)?;
            // It only saves time, so a restore can do without.
            let working_set = working_set.ok().and_then(|bytes| WorkingSet::decode(bytes).ok());
            prefetch = working_set.unwrap_or_default().ranges();
        } else {
            boot = Some(host.cache.boot_files(&cache::log_step).await?);
        }

        let pager = host.pager.get().await?;
        let attach = Attach {
            name: folder.name().to_owned(),
            memory: from.machine.as_ref().map(|machine| machine.memory.clone()),
            disk: from.disk.clone(),
            layers: folder.layers(),
            keys: keys.to_vec(),
            prefetch: prefetch.clone(),
        };
        let plug_in = uplink.map(|it| it.plug_in(slot.clone(), take(&mut lookups)));
        let plug_in = OptionFuture::from(plug_in.map(|it| Phase::Uplink.of(it)));
        let (images, plugged_in) =
            tokio::join!(Phase::Attach.of(pager.client.attach(attach)), plug_in);
        plugged_in.transpose()?;
        let images = images?;
        let memory = match images.memory {
            Some(memory) => {
                working_set::warm(pager.process.sees(&memory), prefetch);
                memory
            }
            None => folder.blank_memory(size.memory_bytes(), uid)?,
        };
        let launch = Launch { size: *size, disk: images.disk, memory, files: folder.files(), boot };

        let limits = Limits {
            // One more for the VMM's own threads.
            cpus: size.vcpus + 1,
            // The host's page tables for a guest grow with it.
            memory_bytes: size.memory_bytes() / 64 * 65 + driver.overhead_bytes(),
            background: folder.is_pooled(),
        };
        let make_cgroup = || host.cgroups.create(folder.name(), limits, &folder.cgroup_record());
        let cgroup = Phase::Cgroup.during(make_cgroup)?;
        let console = Console::open(&launch.files.console)?;
        let output = Console::writer(&launch.files.console)?;
        let (mount_point, mounts) = (folder.jail(), pager.process.other_mounts()?);
        let jail = Jail { slot: slot.clone(), mounts, mount_point, cgroup, output };
        let vmm = Phase::Jail.of(driver.spawn(jail, &launch)).await?;
        oom::make_expendable(&vmm).context("raising the VMM's OOM score")?;
        // From here on the fence finds the VMM. Before, there was nothing for it to kill.
        ensure!(!host.fence.has_killed(folder.name()).await, "its lease has ended");

        let (name, cgroup) = (folder.name().to_owned(), folder.cgroup());
        let vitals = Vitals { name, vmm, cgroup, console, pager };
        let mut vm = Self::new(host, id, slot, vitals, Some(from.disk.clone()));
        let Self { id, vitals, monitor, agent, .. } = &mut vm;
        let first_steps = async {
            Phase::Load.of(monitor.start(&launch)).await?;
            // An image's own authorities must be on the disk before ours is added to them.
            let is_unfinished = uplink.is_none() && launch.boot.is_some();
            let root = if is_unfinished { String::new() } else { host.gateway.root().await? };
            Phase::Wake.of(agent.activate(&id.hostname, Some(&root))).await
        };
        vitals.within(START_LIMIT, first_steps).await?;
        (vm.motion, vm.lookups) = (Motion::Running, lookups);
        vm.recording = launch.boot.is_none().then(|| Recording::start(vm.vitals.vmm.clone()));
        Ok(vm)
    }

    /// Takes over the VM that an earlier worker process left in the folder.
    pub async fn adopt(host: &Arc<Host>, id: Identity, uplink: &Uplink) -> Result<Self> {
        let folder = &id.folder;
        let cgroup = folder.cgroup();
        ensure!(!cgroup.was_oom_killed(), OutOfMemory);
        let vmm = cgroup.processes().pop().context("its VMM is gone")?;
        // It may have been started by a release that set no score.
        if let Err(error) = oom::make_expendable(&vmm) {
            tracing::warn!("raising the VMM's OOM score: {error}");
        }
        let (pager, name) = (host.pager.get().await?, folder.attachment());
        ensure!(pager.client.attachments().await?.contains(&name), "its pager is gone");
        let slot = Slot::of_process(vmm.pid())?;
        let console = Console::open(&folder.files().console)?;
        let vitals = Vitals { name, vmm, cgroup, console, pager };
        // The VM is worth keeping even so, and is attached as soon as a gateway runs.
        if let Err(error) = uplink.plug_in(slot.clone(), Vec::new()).await {
            tracing::warn!("{error:#}");
        }
        Ok(Self::new(host, id, slot, vitals, None))
    }

    fn new(
        host: &Arc<Host>,
        id: Identity,
        slot: Slot,
        vitals: Vitals,
        disk_base: Option<ImageRef>,
    ) -> Self {
        Self {
            host: host.clone(),
            // Every release answers the same calls.
            monitor: host.vmm.current.monitor(vitals.vmm.clone(), id.folder.files()),
            agent: Agent::new(slot.clone()),
            slot,
            sealed: None,
            lookups: Vec::new(),
            motion: Motion::Unknown,
            recording: None,
            working_set: None,
            id,
            vitals,
            disk_base,
        }
    }

    /// Goes through a take and a first command, so that the real ones find their pages in place.
    pub async fn rehearse(&mut self) -> Result<()> {
        let Self { agent, id, vitals, .. } = &*self;
        let steps = async {
            agent.exercise(REHEARSAL).await?;
            agent.activate(&id.hostname, None).await?;
            agent.exercise(REHEARSAL).await
        };
        vitals.within(ANSWER_LIMIT * 4, steps).await?;

        let pager = &vitals.pager.client;
        let too_old = "the pager is from before warm pools, and stays until it serves no sandbox";
        pager.add_keys(&vitals.name, &[]).await.context(too_old)?;
        id.folder.cgroup().bring_forward()
    }

    /// Makes it a sandbox's, whose folder already [stands for](Folder::stand_for) its own.
    pub async fn hand_to(&mut self, id: Identity, uplink: &Uplink) -> Result<()> {
        self.id = id;
        let lookups = std::mem::take(&mut self.lookups);
        let activate = self.vitals.within(TAKE_LIMIT, self.agent.activate(&self.id.hostname, None));
        let plug_in = Phase::Uplink.of(uplink.plug_in(self.slot.clone(), lookups));
        // The first flush of a new layer also syncs the link that makes this VM a sandbox's.
        let seal = self.vitals.pager.client.seal(&self.vitals.name);
        let (activated, plugged_in, sealed) = tokio::join!(Phase::Wake.of(activate), plug_in, seal);
        sealed?;
        activated.and(plugged_in)
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    pub fn vitals(&self) -> &Vitals {
        &self.vitals
    }

    pub fn folder(&self) -> &Folder {
        &self.id.folder
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.motion, Motion::Paused { .. })
    }

    /// The pager attached a pooled VM with the pool's keys, which do not open the sandbox's own
    /// snapshots. This gives it the sandbox's keys, and does nothing for any other VM.
    pub async fn add_keys_if_pooled(&self, keys: &Keys) -> Result<()> {
        if self.vitals.name != self.id.folder.name() {
            self.vitals.pager.client.add_keys(&self.vitals.name, &keys.to_vec()).await?;
        }
        Ok(())
    }

    /// Stops the vCPUs. The guest flushes its disk first, as it cannot once it is paused.
    pub async fn pause(&mut self) -> Result<()> {
        let disk_synced = match self.motion {
            Motion::Paused { .. } => return Ok(()),
            Motion::Unknown => false,
            Motion::Running => {
                let grace = SYNC_LIMIT + Duration::from_secs(2);
                let sync = self.vitals.within(grace, self.agent.sync(SYNC_LIMIT));
                Phase::Sync.of(sync).await.unwrap_or(false)
            }
        };
        self.motion = Motion::Unknown;
        Phase::Pause.of(self.vitals.within(ANSWER_LIMIT, self.monitor.pause())).await?;
        self.motion = Motion::Paused { disk_synced };
        self.id.folder.mark_paused();
        Ok(())
    }

    pub async fn resume(&mut self) -> Result<()> {
        if self.motion == Motion::Running {
            return Ok(());
        }
        self.motion = Motion::Unknown;
        self.id.folder.unmark_paused()?;
        Phase::Resume.of(self.vitals.within(ANSWER_LIMIT, self.monitor.resume())).await?;
        self.motion = Motion::Running;
        // The guest runs either way, and a silent agent is noticed when someone needs it.
        let set_clock = self.agent.activate(&self.id.hostname, None);
        if let Err(error) = Phase::Wake.of(self.vitals.within(SYNC_LIMIT, set_clock)).await {
            tracing::warn!("setting the guest's clock: {error:#}");
        }
        Ok(())
    }

    /// Pauses the guest and copies out what has changed. The guest may run again at once.
    ///
    /// Each copy is laid over the one before until [`Self::forget`], so a diff that is never
    /// committed is part of the next.
    pub async fn freeze(&mut self) -> Result<Diff> {
        if let Some(recording) = self.recording.take() {
            self.working_set = recording.finish().await;
        }
        // Each snapshot that fails leaves a layer. This one can do without their being merged.
        if self.sealed.is_some()
            && let Err(error) = self.vitals.pager.client.merge(&self.vitals.name).await
        {
            tracing::warn!("{error}");
        }
        self.pause().await?;

        let folder = &self.id.folder;
        let pages = folder.begin_save()?;
        Phase::Save.of(self.vitals.within(SAVE_LIMIT, self.monitor.save(pages))).await?;
        folder.end_save()?;
        self.sealed = Some(Phase::Seal.of(self.vitals.pager.client.seal(&self.vitals.name)).await?);
        let lookups = self.host.gateway.lookups(folder.name()).await;

        // The VMM wrote these, and may have been broken into.
        let (files, mut devices) = (folder.files(), Vec::new());
        File::open(files.devices)?.take(MAX_DEVICE_STATE_BYTES).read_to_end(&mut devices)?;
        let whole = files.changes.metadata()?.len() == self.id.size.memory_bytes();
        ensure!(whole, "the VMM saved memory of the wrong size");

        Ok(Diff {
            layers: folder.layers(),
            sealed: self.sealed,
            disk_synced: self.motion == Motion::Paused { disk_synced: true },
            machine: Some(MachineDiff {
                class: folder.class().unwrap_or_else(|| self.host.vmm.current.class()),
                changes: files.changes,
                devices,
                lookups,
                working_set: self.working_set.as_ref().map(Message::encode_to_vec),
            }),
        })
    }

    /// Stores the disk alone, with all that was ever written to it, and goes on from the result.
    pub async fn save_disk(&mut self, parent: &Snapshot, upload: Upload) -> Result<ImageRef> {
        let synced = self.vitals.within(SAVE_LIMIT * 2, self.agent.sync(SAVE_LIMIT)).await?;
        ensure!(synced, "the guest did not flush its disk");
        self.pause().await?;
        self.sealed = Some(self.vitals.pager.client.seal(&self.vitals.name).await?);
        let diff = Diff { sealed: self.sealed, ..Diff::of_disk(self.id.folder.layers()) };
        let images = diff.upload(parent, upload).await?.images.unwrap_or_default();
        let disk = ImageRef::from_bytes(&images.disk)?;
        self.forget(&disk).await?;
        self.resume().await.map(|()| disk)
    }

    /// Gives it a way out, or another policy.
    pub async fn plug_in(&self, uplink: &Uplink) -> Result<()> {
        uplink.plug_in(self.slot.clone(), Vec::new()).await
    }

    /// Drops the local copy of the latest diff, now that a committed snapshot with the disk `disk`
    /// holds it.
    pub async fn forget(&mut self, disk: &ImageRef) -> Result<()> {
        let (pager, folder) = (&self.vitals.pager.client, &self.id.folder);
        pager.rebase(&self.vitals.name, disk.clone(), self.sealed.take()).await?;
        (self.disk_base, self.working_set) = (Some(disk.clone()), None);

        let changes = File::options().write(true).open(folder.files().changes)?;
        let len = self.id.size.memory_bytes().try_into()?;
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(tokio::task::spawn_blocking(move || fallocate(changes, punch, 0, len)).await??)
    }

    /// Has the pager read from the latest committed disk, so that earlier ones can be collected.
    /// Its layers stay, and do no harm if that disk holds them already.
    pub async fn follow(&mut self, disk: &ImageRef) -> Result<()> {
        if self.disk_base.as_ref() != Some(disk) {
            self.vitals.pager.client.rebase(&self.vitals.name, disk.clone(), None).await?;
            self.disk_base = Some(disk.clone());
        }
        Ok(())
    }

    /// Ends the recording of the pages touched since the restore, and returns their stored form.
    pub async fn take_working_set(&mut self) -> Option<Vec<u8>> {
        Some(self.recording.take()?.finish().await?.encode_to_vec())
    }
}
