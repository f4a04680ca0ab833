//! Decodes a snapshot's images and keys for the store, and uploads new snapshots.

use std::{
    fs::File,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use coppice_pager::Sealed;
use coppice_proto::{
    UploadId,
    cluster::{self, Assignment, Captured, Class, Images, SavedMount, Size},
};
use coppice_storage::{
    Change, DataKey, ImageDiff, ImageRef, KeyId, Keyring, PageHints, Store, Upload,
};
use tokio::task::spawn_blocking;

use super::{
    DiskDiff,
    memory_layers::{MemoryLayers, sparse_change},
    mounts::PendingSave,
};

/// Less changed memory than this is stored as it is. Searching it for pages that are stored already
/// would slow the snapshot of an idle guest, and save little.
const MIN_SEARCHED_BYTES: u64 = 4 << 20;

/// A sandbox's or a template's keys. The first encrypts what it uploads.
#[derive(Clone, Debug)]
pub struct Keys(Vec<DataKey>);

impl Keys {
    pub fn decode(keys: &[cluster::Key]) -> Result<Self> {
        let decode = |key: &cluster::Key| {
            let id = KeyId::from_bytes(key.id[..].try_into()?);
            anyhow::Ok(DataKey::from_parts(id, key.secret[..].try_into()?))
        };
        Ok(Self(keys.iter().map(decode).collect::<Result<_>>().context("a key is malformed")?))
    }

    pub fn to_vec(&self) -> Vec<DataKey> {
        self.0.clone()
    }

    pub fn ring(&self) -> Keyring {
        self.0.iter().cloned().collect()
    }

    pub fn upload(&self, store: &Store, id: &UploadId) -> Result<Upload> {
        let key = self.0.first().context("there is no key to upload with")?;
        Ok(store.upload(id.as_str(), key.clone(), self.ring()))
    }
}

/// What a VM starts from, and what its changes are relative to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub disk: ImageRef,
    /// The memory and device state. Without them, the disk is booted.
    pub machine: Option<MemorySnapshot>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemorySnapshot {
    pub class: Class,
    pub memory: ImageRef,
    pub devices: ImageRef,
    pub working_set: Option<ImageRef>,
    /// The names that the guest had looked up, one a line.
    pub lookups: Option<ImageRef>,
    pub mounts: Vec<SavedMount>,
}

impl Snapshot {
    /// The disk grows to `size`, and the guest grows its filesystem when it next boots.
    pub fn decode(images: &Images, size: Size) -> Result<Self> {
        let machine = images.machine.as_ref().map(|machine| {
            let optional = |bytes: &Bytes| (!bytes.is_empty()).then(|| ImageRef::from_bytes(bytes));
            anyhow::Ok(MemorySnapshot {
                class: machine.class.clone().unwrap_or_default(),
                memory: ImageRef::from_bytes(&machine.memory)?,
                devices: ImageRef::from_bytes(&machine.devices)?,
                working_set: optional(&machine.working_set).transpose()?,
                lookups: optional(&machine.lookups).transpose()?,
                mounts: machine.mounts.clone(),
            })
        });
        let disk = ImageRef::from_bytes(&images.disk)?.grown(size.disk_bytes());
        Ok(Self { disk, machine: machine.transpose()? })
    }

    pub fn head_of(assignment: &Assignment) -> Result<Self> {
        let images = assignment.head.as_ref().context("its assignment names no images")?;
        Self::decode(images, assignment.size.unwrap_or_default())
    }

    pub fn encode(&self) -> Images {
        let encode = |image: &ImageRef| Bytes::from(image.to_bytes());
        let machine = self.machine.as_ref().map(|machine| cluster::Machine {
            class: Some(machine.class.clone()),
            memory: encode(&machine.memory),
            devices: encode(&machine.devices),
            working_set: machine.working_set.as_ref().map(encode).unwrap_or_default(),
            lookups: machine.lookups.as_ref().map(encode).unwrap_or_default(),
            mounts: machine.mounts.clone(),
        });
        Images { disk: encode(&self.disk), machine }
    }
}

/// All that has changed since the last committed snapshot. It is on the worker's disk and does not
/// change, even if the guest runs on.
pub struct Diff {
    pub disk: DiskDiff,
    pub disk_synced: bool,
    pub machine: Option<MachineDiff>,
}

pub struct MachineDiff {
    pub class: Class,
    /// The size of the guest's memory, in bytes.
    pub len: u64,
    /// Those up to the disk's seal are taken.
    pub layers: MemoryLayers,
    /// The pages above those, unless they have become a layer too.
    pub changes: Option<PathBuf>,
    /// Byte ranges, in whole pages, that the guest has freed. They are stored as zeros, whatever
    /// the layers, `changes` and the parent hold there.
    pub freed: Vec<Range<u64>>,
    pub devices: Vec<u8>,
    pub lookups: Vec<String>,
    pub mounts: Option<PendingSave>,
    /// Without a new one, the parent's is kept.
    pub working_set: Option<Vec<u8>>,
}

impl Diff {
    pub fn of_disk(disk: DiskDiff) -> Self {
        Self { disk, disk_synced: false, machine: None }
    }

    /// Stores `parent` with these changes. When this returns, the result is durable.
    pub async fn upload(&self, parent: &Snapshot, upload: Upload) -> Result<Captured> {
        self.upload_since(None, parent, upload).await
    }

    /// As [`Self::upload`], for a `parent` that holds the layers up to the seal `since`.
    pub async fn upload_since(
        &self,
        since: Option<Sealed>,
        parent: &Snapshot,
        upload: Upload,
    ) -> Result<Captured> {
        let snapshot = match &self.machine {
            Some(machine) => self.upload_with_memory(machine, since, parent, &upload).await?,
            None => {
                let disk = upload.write(&parent.disk, self.disk_changes(since).await?).await?;
                Snapshot { disk, machine: None }
            }
        };
        finish(upload, &snapshot, self.disk_synced).await
    }

    async fn upload_with_memory(
        &self,
        machine: &MachineDiff,
        since: Option<Sealed>,
        parent: &Snapshot,
        upload: &Upload,
    ) -> Result<Snapshot> {
        let images = async {
            let memory = machine.memory_diff(since, self.disk.sealed, parent.machine.as_ref());
            let (changes, memory) = tokio::try_join!(self.disk_changes(since), memory)?;
            if bytes_to_read(&memory) < MIN_SEARCHED_BYTES {
                let disk = upload.write(&parent.disk, changes);
                return Ok(tokio::try_join!(disk, upload.write(&memory.parent, memory.changes))?);
            }
            let disk = ImageDiff { parent: parent.disk.clone(), changes };
            let hints = PageHints::beside(&self.disk.layers);
            anyhow::Ok(upload.write_machine(disk, memory, &hints).await?)
        };
        let lookups = machine.lookups.join("\n");
        let lookups = (!lookups.is_empty()).then_some(lookups.as_bytes());
        let ((disk, memory), devices, working_set, lookups, mounts) = tokio::try_join!(
            images,
            async { Ok(upload.write_bytes(&machine.devices).await?) },
            write_optional(upload, machine.working_set.as_deref()),
            write_optional(upload, lookups),
            machine.saved_mounts(),
        )?;
        let working_set = working_set.or_else(|| parent.machine.as_ref()?.working_set.clone());
        let class = machine.class.clone();
        let machine = MemorySnapshot { class, memory, devices, working_set, lookups, mounts };
        Ok(Snapshot { disk, machine: Some(machine) })
    }

    async fn disk_changes(&self, since: Option<Sealed>) -> Result<Vec<Change>> {
        let disk = self.disk.clone();
        spawn_blocking(move || disk.changes(since)).await?.context("reading the disk")
    }
}

impl MachineDiff {
    /// Waits until the guest's volumes are committed, and their sessions are stored.
    pub async fn saved_mounts(&self) -> Result<Vec<SavedMount>> {
        let Some(pending) = self.mounts.clone() else { return Ok(Vec::new()) };
        Ok(pending.await?.mounts.to_vec())
    }

    async fn memory_diff(
        &self,
        since: Option<Sealed>,
        through: Option<Sealed>,
        parent: Option<&MemorySnapshot>,
    ) -> Result<ImageDiff> {
        let (layers, top) = (self.layers.clone(), self.changes.as_deref().map(open).transpose()?);
        let read = move || {
            let mut changes = layers.changes(since, through)?;
            changes.extend(top.map(sparse_change).transpose()?);
            anyhow::Ok(changes)
        };
        let mut changes = spawn_blocking(read).await?.context("reading the memory")?;
        changes.push(Change::zeros(self.freed.clone()));
        let parent = parent.map_or(ImageRef::zeros(self.len), |parent| parent.memory.clone());
        Ok(ImageDiff { parent, changes })
    }
}

fn bytes_to_read(diff: &ImageDiff) -> u64 {
    let in_files = diff.changes.iter().filter(|change| change.file.is_some());
    in_files.flat_map(|change| &change.ranges).map(|range| range.end - range.start).sum()
}

async fn write_optional(upload: &Upload, bytes: Option<&[u8]>) -> Result<Option<ImageRef>> {
    let Some(bytes) = bytes else { return Ok(None) };
    Ok(Some(upload.write_bytes(bytes).await?))
}

/// Uploads a sparse file as a diff on `parent`, or on zeros. Its holes are left unchanged.
pub async fn write_sparse(
    upload: &Upload,
    parent: Option<&ImageRef>,
    path: PathBuf,
) -> Result<ImageRef> {
    write_file(upload, parent, open(&path)?).await
}

pub async fn write_file(
    upload: &Upload,
    parent: Option<&ImageRef>,
    file: File,
) -> Result<ImageRef> {
    let len = file.metadata()?.len();
    let change = spawn_blocking(move || sparse_change(file)).await??;
    Ok(upload.write(parent.unwrap_or(&ImageRef::zeros(len)), vec![change]).await?)
}

fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("opening {}", path.display()))
}

pub async fn finish(upload: Upload, snapshot: &Snapshot, disk_synced: bool) -> Result<Captured> {
    let stats = upload.finish().await?;
    Ok(Captured {
        images: Some(snapshot.encode()),
        disk_synced,
        changed_bytes: stats.changed_bytes,
        uploaded_bytes: stats.uploaded_bytes,
        history: Bytes::new(),
    })
}
