//! Copies out what a VM has changed since its last committed snapshot, and drops the copy after the
//! next commit.

use std::{fs::File, io::Read, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use coppice_storage::{ImageRef, Upload};
use coppice_telemetry::Phase;
use prost::Message;
use tokio::{task::spawn_blocking, time::Instant};

use super::{
    ListFree, Recording, RunState, SYNC_TIMEOUT, Stall, Vm, memory_layers,
    snapshot::{Diff, MachineDiff, Snapshot},
};

const SAVE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long freezing a guest's volumes may take, and again saving them. Its changes there wait
/// meanwhile. A step gives up sooner, since commands wait for it.
const VOLUMES_TIMEOUT: Duration = Duration::from_secs(30);
const STEP_VOLUMES_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DEVICE_STATE_BYTES: u64 = 16 << 20;

/// A diff that later captures leave as it is.
pub struct LayeredDiff {
    pub diff: Diff,
    /// How much it adds to the host's disk.
    pub bytes: u64,
}

impl Vm {
    /// Pauses the guest and copies out what has changed. The guest may run again at once.
    ///
    /// Each copy is laid over the one before until [`Self::commit_capture`], so a diff that is
    /// never committed is part of the next.
    pub async fn capture(&mut self) -> Result<Diff> {
        self.capture_with(Some(VOLUMES_TIMEOUT)).await
    }

    /// As [`Self::capture`], but the diff has only the disk. So it does not wait for any volume.
    pub async fn capture_disk(&mut self) -> Result<Diff> {
        Ok(Diff { machine: None, ..self.capture_with(None).await? })
    }

    async fn capture_with(&mut self, volumes_limit: Option<Duration>) -> Result<Diff> {
        let recording = self.recording.take().map(Recording::finish);
        let listing = self.disk.merge(&self.liveness).await;
        self.sync_and_pause(listing, volumes_limit).await?;
        if let Some(recording) = recording {
            self.working_set = recording.await;
        }
        self.copy_out(volumes_limit).await
    }

    /// Pauses the guest for [`Self::capture_in_layers`], as any snapshot does.
    pub async fn pause_for_snapshot(&mut self) -> Result<()> {
        let recording = self.recording.take().map(Recording::finish);
        self.sync_and_pause(ListFree::IfFreed, Some(VOLUMES_TIMEOUT)).await?;
        if let Some(recording) = recording {
            self.working_set = recording.await;
        }
        Ok(())
    }

    /// Pauses the guest for a step. Only with `trim` does the guest first find its freed memory and
    /// blocks, which keeps them out of the snapshot.
    ///
    /// It gives up on a guest that is silent, or stalled on the store. Pausing that one could block
    /// for long, and leave Firecracker's replies late for good.
    pub async fn pause_for_step(&mut self, trim: bool) -> Result<()> {
        // A pause for an earlier step may have failed to end.
        self.resume().await?;
        if let Some(Stall::Failing(cause)) = self.liveness.stall().await {
            bail!("the guest waits for the store: {cause}");
        }
        if let Some(cause) = self.blocking_volume_stall().await {
            bail!("the guest waits for a volume: {cause}");
        }
        let listing = if trim { ListFree::IfFreed } else { ListFree::Never };
        let disk_synced = self.sync(SYNC_TIMEOUT, trim, listing).await?;
        if let Some(mounts) = &mut self.mounts {
            mounts.freeze(STEP_VOLUMES_TIMEOUT).await?;
        }
        self.paused_for_step_at = Some(Instant::now());
        self.pause_vcpus(disk_synced).await
    }

    /// Copies out what a paused guest has changed. The guest may run again at once, but the future
    /// must end before the VM's next capture.
    ///
    /// The layers stay apart until [`VmDir::follow_head`](super::VmDir::follow_head) drops them, so
    /// several such diffs can wait for their uploads.
    pub async fn capture_in_layers(
        &mut self,
    ) -> Result<impl Future<Output = Result<LayeredDiff>> + use<>> {
        let since = self.disk.last_seal();
        let is_step = self.paused_for_step_at.is_some();
        let volumes_limit = if is_step { STEP_VOLUMES_TIMEOUT } else { VOLUMES_TIMEOUT };
        let mut diff = self.copy_out(Some(volumes_limit)).await?;
        self.disk.forget_listing();
        self.working_set = None;
        let memory_bytes = self.id.size.memory_bytes();
        let finish = move || {
            let (machine, sealed) =
                diff.machine.as_mut().zip(diff.disk.sealed).context("it has no memory")?;
            let changes = machine.changes.take().context("it has no changes")?;
            let moved = machine.layers.push(&changes, memory_bytes, sealed)?;
            let written = coppice_pager::changes_between(&diff.disk.layers, since, Some(sealed))?;
            let written = written.iter().flat_map(|it| &it.ranges).map(|it| it.end - it.start);
            anyhow::Ok(LayeredDiff { bytes: moved + written.sum::<u64>(), diff })
        };
        Ok(async {
            let layered = spawn_blocking(finish).await?.context("setting the changes aside")?;
            // A capture whose volumes were not saved could never be uploaded, so it fails now.
            if let Some(machine) = &layered.diff.machine {
                machine.saved_mounts().await?;
            }
            Ok(layered)
        })
    }

    /// Given a limit, it also begins to save the guest's frozen volumes.
    async fn copy_out(&mut self, volumes_limit: Option<Duration>) -> Result<Diff> {
        let mounts = self.mounts.as_mut().zip(volumes_limit).map(|(it, limit)| it.save(limit));
        let dir = &self.id.dir;
        let pages = dir.begin_save()?;
        let save = self.liveness.with_timeout(SAVE_TIMEOUT, self.monitor.save(pages));
        let lookups = self.host.gateway.lookups(dir.name());
        let (freed, lookups) = tokio::join!(Phase::Save.of(save), lookups);
        let freed = freed?;
        dir.end_save()?;
        self.lookups.clone_from(&lookups);
        let disk = Phase::Seal.of(self.disk.seal(&self.liveness, dir.layers())).await?;

        // The VMM wrote these, and may be compromised.
        let (files, mut devices) = (dir.files(), Vec::new());
        File::open(files.devices)?.take(MAX_DEVICE_STATE_BYTES).read_to_end(&mut devices)?;
        let len = self.id.size.memory_bytes();
        ensure!(files.changes.metadata()?.len() == len, "the VMM saved memory of the wrong size");

        Ok(Diff {
            disk,
            disk_synced: self.run_state == RunState::Paused { disk_synced: true },
            machine: Some(MachineDiff {
                class: dir.class().unwrap_or_else(|| self.host.vmm.current.class()),
                len,
                layers: dir.memory_layers(),
                changes: Some(files.changes),
                freed,
                devices,
                lookups,
                mounts,
                working_set: self.working_set.as_ref().map(Message::encode_to_vec),
            }),
        })
    }

    /// Flushes and stores the disk without the memory, and resumes the guest on the stored disk.
    pub async fn save_disk(&mut self, parent: &Snapshot, upload: Upload) -> Result<ImageRef> {
        // What a step has deleted may be a secret, however small it is.
        let synced = self.sync(SAVE_TIMEOUT, true, ListFree::Always).await?;
        ensure!(synced, "the guest did not flush its disk");
        self.pause_vcpus(synced).await?;
        let diff = Diff::of_disk(self.disk.seal(&self.liveness, self.id.dir.layers()).await?);
        let images = diff.upload(parent, upload).await?.images.unwrap_or_default();
        let disk = ImageRef::from_bytes(&images.disk)?;
        self.commit_capture(&disk).await?;
        self.resume().await.map(|()| disk)
    }

    /// Drops the local copy of the latest diff, now that a committed snapshot with the disk `disk`
    /// holds it.
    pub async fn commit_capture(&mut self, disk: &ImageRef) -> Result<()> {
        self.disk.commit(&self.liveness, disk).await?;
        (self.disk_base, self.working_set) = (Some(disk.clone()), None);

        // The layers lie below `changes`, so they go first.
        self.id.dir.memory_layers().remove(None).await?;
        let changes = File::options().write(true).open(self.id.dir.files().changes)?;
        let len = self.id.size.memory_bytes();
        spawn_blocking(move || memory_layers::empty(&changes, len)).await?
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
}
