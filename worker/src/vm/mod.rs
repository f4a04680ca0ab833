//! A live VM: its VMM, its agent and its images. Dropping one leaves it running, since VMs outlive
//! the worker; [`VmDir`] is what ends it.

mod agent;
mod console;
mod dir;
mod egress_attachment;
mod free_blocks;
pub mod inspect;
mod liveness;
pub mod snapshot;
mod standby;
mod start;
mod working_set;

use std::{fs::File, io::Read, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_pager::Sealed;
use coppice_proto::cluster::Size;
use coppice_storage::{ImageRef, Upload};
use coppice_telemetry::Phase;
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
    free_blocks::FreeBlocks,
    snapshot::{Diff, Keys, MachineDiff, Snapshot},
    working_set::{Recording, WorkingSet},
};
use crate::{
    error::OutOfMemory,
    host::Host,
    sys::{network::NetworkSlot, oom},
    vmm::Monitor,
};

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
    /// The latest listing, until the layers that it refers to are merged or committed.
    free_blocks: Option<FreeBlocks>,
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
            free_blocks: None,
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
    /// snapshots. This gives the sandbox's keys to a VM that was claimed from a pool or standby.
    pub async fn add_keys_if_claimed(&self, keys: &Keys) -> Result<()> {
        if self.liveness.name != self.id.dir.name() {
            self.liveness.pager.client.add_keys(&self.liveness.name, &keys.to_vec()).await?;
        }
        Ok(())
    }

    /// Stops the vCPUs. The guest flushes its disk first, as it cannot once it is paused.
    pub async fn pause(&mut self) -> Result<()> {
        // Each listing adds a layer, so pauses that no snapshot follows make only one.
        let may_list = self.free_blocks.is_none();
        self.sync_and_pause(|has_freed_blocks| has_freed_blocks && may_list).await
    }

    /// `should_list` is told whether the guest has freed blocks since they were last listed.
    async fn sync_and_pause(&mut self, should_list: impl FnOnce(bool) -> bool) -> Result<()> {
        let disk_synced = match self.run_state {
            RunState::Paused { .. } => return Ok(()),
            RunState::Unknown => false,
            RunState::Running => {
                let grace = SYNC_TIMEOUT + Duration::from_secs(2);
                let sync = self.liveness.with_timeout(grace, self.agent.sync(SYNC_TIMEOUT));
                let reply = Phase::Sync.of(sync).await.unwrap_or_default();
                if reply.synced && should_list(reply.has_freed_blocks) {
                    let disk_bytes = self.id.size.disk_bytes();
                    let list = FreeBlocks::list(&self.liveness, &self.agent, disk_bytes);
                    self.free_blocks = Phase::Sync.of(list).await;
                }
                reply.synced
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
        let recording = self.recording.take().map(Recording::finish);
        // Each failed snapshot leaves a layer, so merge them. This snapshot works even if the merge
        // fails.
        let (mut may_list, mut lost_listing) = (true, false);
        if self.sealed.is_some() {
            lost_listing = self.free_blocks.take().is_some();
            let merged = self.liveness.pager.client.merge(&self.liveness.name).await;
            // A merge whose call failed may yet run, and move later writes below a listing's seal.
            may_list = merged.inspect_err(|error| tracing::warn!("{error}")).is_ok();
        }
        self.sync_and_pause(|has_freed| may_list && (has_freed || lost_listing)).await?;
        if let Some(recording) = recording {
            self.working_set = recording.await;
        }

        let dir = &self.id.dir;
        let pages = dir.begin_save()?;
        let save = self.liveness.with_timeout(SAVE_TIMEOUT, self.monitor.save(pages));
        let lookups = self.host.gateway.lookups(dir.name());
        let (freed, lookups) = tokio::join!(Phase::Save.of(save), lookups);
        let freed = freed?;
        dir.end_save()?;
        let seal = Phase::Seal.of(self.liveness.pager.client.seal(&self.liveness.name));
        self.sealed = Some(seal.await?);

        // The VMM wrote these, and may be compromised.
        let (files, mut devices) = (dir.files(), Vec::new());
        File::open(files.devices)?.take(MAX_DEVICE_STATE_BYTES).read_to_end(&mut devices)?;
        let whole = files.changes.metadata()?.len() == self.id.size.memory_bytes();
        ensure!(whole, "the VMM saved memory of the wrong size");

        Ok(Diff {
            layers: dir.layers(),
            sealed: self.sealed,
            free_blocks: self.free_blocks.clone(),
            disk_synced: self.run_state == RunState::Paused { disk_synced: true },
            machine: Some(MachineDiff {
                class: dir.class().unwrap_or_else(|| self.host.vmm.current.class()),
                changes: files.changes,
                freed,
                devices,
                lookups,
                working_set: self.working_set.as_ref().map(Message::encode_to_vec),
            }),
        })
    }

    /// Flushes and stores the disk without the memory, and resumes the guest on the stored disk.
    pub async fn save_disk(&mut self, parent: &Snapshot, upload: Upload) -> Result<ImageRef> {
        let reply =
            self.liveness.with_timeout(SAVE_TIMEOUT * 2, self.agent.sync(SAVE_TIMEOUT)).await?;
        ensure!(reply.synced, "the guest did not flush its disk");
        // What a step has deleted may be a secret, however small it is.
        self.sync_and_pause(|_| true).await?;
        self.sealed = Some(self.liveness.pager.client.seal(&self.liveness.name).await?);
        let (sealed, free_blocks) = (self.sealed, self.free_blocks.clone());
        let diff = Diff { sealed, free_blocks, ..Diff::of_disk(self.id.dir.layers()) };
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
        self.free_blocks = None;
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
