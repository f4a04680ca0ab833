//! A live VM: its VMM, its agent and its images. Dropping one leaves it running, since VMs outlive
//! the worker; [`VmDir`] is what ends it.

mod agent;
mod capture;
mod console;
mod dir;
mod disk_changes;
mod egress_attachment;
mod free_blocks;
pub mod inspect;
mod liveness;
mod memory_layers;
pub mod mounts;
pub mod snapshot;
mod standby;
mod start;
pub mod usage;
mod working_set;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_proto::cluster::Size;
use coppice_storage::ImageRef;
use coppice_telemetry::Phase;
use prost::Message;
use tokio::time::{Instant, timeout};

pub use self::{
    agent::{Agent, Destination},
    capture::LayeredDiff,
    dir::VmDir,
    disk_changes::DiskDiff,
    egress_attachment::EgressAttachment,
    liveness::{Liveness, Stall},
    mounts::AssignedMounts,
};
use self::{
    console::Console,
    disk_changes::{DiskChanges, ListFree},
    mounts::Mounts,
    snapshot::Keys,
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
/// How long a guest that is about to be ended may take to hand over what it closed on its volumes.
const FLUSH_VOLUMES_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a VMM or an agent may take to answer.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// Pauses for steps may put a guest's clock this far behind before it is set again.
const MAX_CLOCK_LAG: Duration = Duration::from_millis(100);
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
    disk: DiskChanges,
    /// Absent if it has no volume.
    mounts: Option<Mounts>,
    /// When the pause under way began, if it is for a step.
    paused_for_step_at: Option<Instant>,
    /// The length of such pauses since the guest's clock was set.
    clock_lag: Duration,
    /// The names that the guest had looked up at the snapshot that it last came from or gave. They
    /// are for its next attachment to the egress gateway.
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
    pub async fn adopt(
        host: &Arc<Host>,
        id: Identity,
        egress: &EgressAttachment,
        assigned: &AssignedMounts,
    ) -> Result<Self> {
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
        let mounts = Mounts::adopt(host, &slot, assigned);
        Ok(Self { mounts, ..Self::new(host, id, slot, liveness, None) })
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
            disk: DiskChanges::default(),
            mounts: None,
            paused_for_step_at: None,
            clock_lag: Duration::ZERO,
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
    pub async fn assign_to(
        &mut self,
        id: Identity,
        egress: &EgressAttachment,
        assigned: &AssignedMounts,
    ) -> Result<()> {
        self.id = id;
        let lookups = std::mem::take(&mut self.lookups);
        let activate = self
            .liveness
            .with_timeout(ASSIGN_TIMEOUT, self.agent.activate(&self.id.hostname, None));
        let activate =
            Mounts::start(&self.host, &self.slot, &self.agent, Some(assigned), &[], activate);
        let activate = self.liveness.with_timeout(RESPONSE_TIMEOUT, activate);
        let connect = Phase::Uplink.of(egress.connect(self.slot.clone(), lookups));
        // The first flush of a new layer also syncs the link that makes this VM a sandbox's.
        let seal = self.liveness.pager.client.seal(&self.liveness.name);
        let (activated, connected, sealed) = tokio::join!(Phase::Wake.of(activate), connect, seal);
        sealed?;
        self.mounts = activated?;
        connected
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

    /// Why the guest is waiting for a volume, if it is.
    pub async fn volume_stall(&self) -> Option<String> {
        self.mounts.as_ref()?.stall().await.cause
    }

    /// As [`Self::volume_stall`], if a snapshot would have to wait too.
    async fn blocking_volume_stall(&self) -> Option<String> {
        let stall = self.mounts.as_ref()?.stall().await;
        stall.cause.filter(|_| stall.blocks_snapshots)
    }

    /// Has a running guest hand over what it closed on its volumes, within a short limit.
    pub async fn flush_volumes(&self) {
        if self.mounts.is_some() && self.run_state == RunState::Running {
            let flush = self.liveness.while_alive(self.agent.flush_volumes());
            _ = timeout(FLUSH_VOLUMES_TIMEOUT, flush).await;
        }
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
        self.sync_and_pause(self.disk.listing_for_pause(), None).await
    }

    /// A guest that fails to flush is paused regardless. Given a limit, it also freezes the guest's
    /// volumes for a capture, and fails with the guest still running if that takes longer.
    async fn sync_and_pause(
        &mut self,
        listing: ListFree,
        freeze_within: Option<Duration>,
    ) -> Result<()> {
        self.paused_for_step_at = None;
        // It is absent unless the agent has answered.
        let synced = match self.run_state {
            RunState::Paused { .. } | RunState::Unknown => None,
            RunState::Running => self.sync(SYNC_TIMEOUT, true, listing).await.ok(),
        };
        let disk_synced = synced.unwrap_or(false);
        if let Some((mounts, limit)) = self.mounts.as_mut().zip(freeze_within) {
            if synced.is_some() {
                mounts.flush(&self.agent, limit).await?;
            }
            mounts.freeze(limit).await?;
        }
        if self.is_paused() { Ok(()) } else { self.pause_vcpus(disk_synced).await }
    }

    /// Has a running guest flush its disk, and returns whether that ended within `limit`.
    async fn sync(&mut self, limit: Duration, zero_freed: bool, listing: ListFree) -> Result<bool> {
        let grace = limit + Duration::from_secs(2);
        let sync = self.liveness.with_timeout(grace, self.agent.sync(limit, zero_freed));
        let reply = Phase::Sync.of(sync).await?;
        let should_list = match listing {
            ListFree::Never => false,
            ListFree::IfFreed => reply.has_freed_blocks,
            ListFree::Always => true,
        };
        if reply.synced && should_list {
            let disk_bytes = self.id.size.disk_bytes();
            Phase::Sync
                .of(self.disk.list_free_blocks(&self.liveness, &self.agent, disk_bytes))
                .await;
        }
        Ok(reply.synced)
    }

    async fn pause_vcpus(&mut self, disk_synced: bool) -> Result<()> {
        self.run_state = RunState::Unknown;
        Phase::Pause.of(self.liveness.with_timeout(RESPONSE_TIMEOUT, self.monitor.pause())).await?;
        self.run_state = RunState::Paused { disk_synced };
        self.id.dir.mark_paused();
        Ok(())
    }

    pub async fn resume(&mut self) -> Result<()> {
        if let Some(mounts) = &mut self.mounts {
            mounts.thaw();
        }
        if self.run_state == RunState::Running {
            return Ok(());
        }
        self.run_state = RunState::Unknown;
        self.id.dir.unmark_paused()?;
        Phase::Resume
            .of(self.liveness.with_timeout(RESPONSE_TIMEOUT, self.monitor.resume()))
            .await?;
        self.run_state = RunState::Running;
        if let Some(paused_at) = self.paused_for_step_at.take() {
            self.clock_lag += paused_at.elapsed();
            if self.clock_lag < MAX_CLOCK_LAG {
                return Ok(());
            }
        }
        self.clock_lag = Duration::ZERO;
        // The guest runs either way, and a silent agent is noticed when someone needs it.
        let set_clock = self.agent.activate(&self.id.hostname, None);
        if let Err(error) =
            Phase::Wake.of(self.liveness.with_timeout(SYNC_TIMEOUT, set_clock)).await
        {
            tracing::warn!("setting the guest's clock: {error:#}");
        }
        Ok(())
    }

    /// Attaches the VM to the egress gateway, or replaces its policy.
    pub async fn connect(&self, egress: &EgressAttachment) -> Result<()> {
        egress.connect(self.slot.clone(), Vec::new()).await
    }

    /// Ends the recording of the pages touched since the restore, and returns their stored form.
    pub async fn take_working_set(&mut self) -> Option<Vec<u8>> {
        Some(self.recording.take()?.finish().await?.encode_to_vec())
    }
}
