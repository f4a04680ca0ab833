//! A live VM: its VMM, its agent and its images. Dropping one leaves it running, since VMs outlive
//! the worker; [`Folder`] is what ends it.

mod agent;
mod base;
mod clearing;
mod console;
mod folder;
mod guest;
mod inspect;
mod pooled;
mod record;
mod start;
mod vitals;
mod working_set;

use std::{fs::File, io::Read, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use coppice_pager::Sealed;
use coppice_storage::{ImageRef, Upload};
use coppice_telemetry::Phase;
use nix::fcntl::{FallocateFlags, fallocate};
use prost::Message;

use self::working_set::{Recording, WorkingSet};
pub use self::{
    agent::{Agent, Destination},
    folder::Folder,
    start::Identity,
    vitals::Vitals,
};
use crate::{
    host::Host,
    slot::Slot,
    snapshot::{Diff, MachineDiff, Snapshot},
    uplink::Uplink,
    vmm::Monitor,
};

/// How long a guest may take to flush its disk before it is paused regardless.
const SYNC_LIMIT: Duration = Duration::from_secs(10);
/// How long a VMM or an agent may take to answer.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(30);
const SAVE_LIMIT: Duration = Duration::from_secs(600);
const MAX_DEVICE_STATE_BYTES: u64 = 16 << 20;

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
    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    pub fn vitals(&self) -> &Vitals {
        &self.vitals
    }

    pub fn folder(&self) -> &Folder {
        &self.id.folder
    }

    /// If so, the pager still knows it by the name that it had there.
    fn is_from_the_pool(&self) -> bool {
        self.vitals.name != self.id.folder.name()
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
