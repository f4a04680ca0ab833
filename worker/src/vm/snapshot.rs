//! Decodes a snapshot's images and keys for the store, and uploads new snapshots.

use std::{
    fs::File,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use coppice_pager::Sealed;
use coppice_proto::{
    UploadId,
    cluster::{self, Assignment, Captured, Class, Images, Size},
};
use coppice_storage::{Change, DataKey, ImageRef, KeyId, Keyring, Store, Upload};

use super::free_blocks::FreeBlocks;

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
        });
        Images { disk: encode(&self.disk), machine }
    }
}

/// All that has changed since the last committed snapshot. It is on the worker's disk and does not
/// change, even if the guest runs on.
pub struct Diff {
    pub layers: PathBuf,
    /// The last layer to take. A dead VM's are all taken.
    pub sealed: Option<Sealed>,
    pub free_blocks: Option<FreeBlocks>,
    pub disk_synced: bool,
    pub machine: Option<MachineDiff>,
}

pub struct MachineDiff {
    pub class: Class,
    pub changes: PathBuf,
    /// Byte ranges, in whole pages, that the guest has freed. They are stored as zeros, whatever
    /// `changes` and the parent hold there.
    pub freed: Vec<Range<u64>>,
    pub devices: Vec<u8>,
    pub lookups: Vec<String>,
    /// Without a new one, the parent's is kept.
    pub working_set: Option<Vec<u8>>,
}

impl Diff {
    /// A diff of the disk alone, such as a dead VM leaves.
    pub fn of_disk(layers: PathBuf) -> Self {
        Self { layers, sealed: None, free_blocks: None, disk_synced: false, machine: None }
    }

    /// Stores `parent` with these changes. When this returns, the result is durable.
    pub async fn upload(&self, parent: &Snapshot, upload: Upload) -> Result<Captured> {
        let disk = async {
            let (layers, sealed) = (self.layers.clone(), self.sealed);
            let free_blocks = self.free_blocks.clone();
            let read = move || match free_blocks {
                Some(free_blocks) => free_blocks.among_changes(&layers, sealed),
                None => coppice_pager::changes(&layers, sealed),
            };
            let changes = tokio::task::spawn_blocking(read).await?.context("reading the disk")?;
            anyhow::Ok(upload.write(&parent.disk, changes).await?)
        };
        let machine = async {
            match &self.machine {
                Some(diff) => diff.upload(parent.machine.as_ref(), &upload).await.map(Some),
                None => Ok(None),
            }
        };
        let (disk, machine) = tokio::try_join!(disk, machine)?;
        finish(upload, &Snapshot { disk, machine }, self.disk_synced).await
    }
}

impl MachineDiff {
    async fn upload(
        &self,
        parent: Option<&MemorySnapshot>,
        upload: &Upload,
    ) -> Result<MemorySnapshot> {
        let memory = parent.map(|parent| &parent.memory);
        let working_set = match &self.working_set {
            Some(bytes) => Some(upload.write_bytes(bytes).await?),
            None => parent.and_then(|parent| parent.working_set.clone()),
        };
        let lookups = match self.lookups.join("\n") {
            names if names.is_empty() => None,
            names => Some(upload.write_bytes(names.as_bytes()).await?),
        };
        let (len, changed) = sparse_change(open(&self.changes)?).await?;
        let changes = vec![changed, Change::zeros(self.freed.clone())];
        Ok(MemorySnapshot {
            class: self.class.clone(),
            devices: upload.write_bytes(&self.devices).await?,
            memory: upload.write(memory.unwrap_or(&ImageRef::zeros(len)), changes).await?,
            working_set,
            lookups,
        })
    }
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
    let (len, change) = sparse_change(file).await?;
    Ok(upload.write(parent.unwrap_or(&ImageRef::zeros(len)), vec![change]).await?)
}

fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("opening {}", path.display()))
}

/// A sparse file's length, and the pages that are not holes.
async fn sparse_change(file: File) -> Result<(u64, Change)> {
    let (len, file) = (file.metadata()?.len(), Arc::new(file));
    let find = move || coppice_storage::data_ranges(&file).map(|ranges| Change { file, ranges });
    Ok((len, tokio::task::spawn_blocking(find).await??))
}

pub async fn finish(upload: Upload, snapshot: &Snapshot, disk_synced: bool) -> Result<Captured> {
    let stats = upload.finish().await?;
    Ok(Captured {
        images: Some(snapshot.encode()),
        disk_synced,
        changed_bytes: stats.changed_bytes,
        uploaded_bytes: stats.uploaded_bytes,
    })
}
