//! A worker process's mounts, and what simulated guests do on them.
//!
//! A session ends with its process, as if the volume server had crashed too. An operation that is
//! under way outlives its placement, so it also stands for a VM that should have been stopped.

use std::{
    collections::BTreeMap,
    fmt,
    str::FromStr,
    sync::{Arc, Weak},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use coppice_proto::{
    cluster::{
        Assignment, Empty, PinnedObjects, volume_commit::Mount as MountWriter,
        volume_pins_server::VolumePins,
    },
    volumes::{Create, OpenFile, ROOT_INODE},
};
use coppice_simulated_workers::SnapshotStore;
use coppice_storage::ImageRef;
use coppice_volume::{
    Client, Commit, CommitError, Coordinator, Errno, Head, MemoryPool, Origin, Session,
    TreeBackend, TreeConfig, Verdict,
};
use coppice_worker::{HeadCache, reconciler::PlacementId};
use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tonic::{Request, Response, Status};

use super::model::{Content, Model};
use crate::{
    history::{CoveragePoint, cover},
    plant::PlantedBug,
    random::sleep_random,
};

/// A call with this header performs an [`Operation`] on its sandbox's volume.
pub const OPERATION: &str = "volume-operation";
/// What an edit fails with if its open file no longer reads as it did.
pub const OPEN_FILE_LOST: &str = "an open file has lost its content";
/// The files that every writer overwrites.
pub const FILES: [&str; 2] = ["left", "right"];
/// The size of the blobs that a large file is stored in.
const BLOCK_BYTES: u32 = 64 << 10;

#[derive(Clone, Debug)]
pub enum Operation {
    /// Makes the shared files, empty. No other operation makes a name that two writers use.
    SetUp,
    /// Replaces a file's content or makes the file, and syncs.
    Write(String),
    /// Keeps a file open for long, and then rewrites only its second block. Its commit therefore
    /// needs a chunk that only the open file may have kept from collection.
    Edit(String),
    /// Reads every file through a new mount, and checks it.
    Read,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SetUp => f.write_str("set up"),
            Self::Write(file) => write!(f, "write {file}"),
            Self::Edit(file) => write!(f, "edit {file}"),
            Self::Read => f.write_str("read all"),
        }
    }
}

impl FromStr for Operation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once(' ') {
            Some(("set", "up")) => Self::SetUp,
            Some(("write", file)) => Self::Write(file.into()),
            Some(("edit", file)) => Self::Edit(file.into()),
            Some(("read", "all")) => Self::Read,
            _ => bail!("{text:?} is no operation"),
        })
    }
}

pub struct Mounts {
    model: Arc<Model>,
    heads: Arc<HeadCache>,
    snapshots: SnapshotStore,
    memory: Arc<MemoryPool>,
    placements: Mutex<BTreeMap<PlacementId, Arc<Mount>>>,
    /// Every session that may still be in use, whatever has become of its placement.
    sessions: Mutex<Vec<Weak<Session>>>,
}

struct Mount {
    assignment: Assignment,
    /// It is opened by the first operation.
    client: OnceCell<Client>,
}

impl Mounts {
    pub fn new(model: Arc<Model>, heads: Arc<HeadCache>, snapshots: SnapshotStore) -> Self {
        let (placements, sessions) = Default::default();
        Self { model, heads, snapshots, memory: MemoryPool::new(1 << 30), placements, sessions }
    }

    pub fn attach(&self, assignment: &Assignment) {
        if !assignment.mounts.is_empty() {
            self.model.note_epoch(&assignment.sandbox, assignment.epoch);
            let mount = Mount { assignment: assignment.clone(), client: OnceCell::new() };
            self.placements.lock().insert(PlacementId::of(assignment), mount.into());
        }
    }

    pub fn detach(&self, placement: &PlacementId) {
        self.placements.lock().remove(placement);
    }

    /// `request` is the operation's id, a space and the operation.
    pub async fn perform(&self, placement: &PlacementId, request: &str) -> Result<()> {
        let (id, operation) = request.split_once(' ').context("it has no id")?;
        let mount = self.placements.lock().get(placement).cloned().context("it has no mount")?;
        let began = self.model.begin(id).context("this is a copy of an earlier call")?;
        let client = mount.client.get_or_try_init(|| self.open(&mount.assignment)).await?;
        match operation.parse()? {
            Operation::SetUp => {
                for file in FILES {
                    find_or_create(client, file).await?;
                }
                Ok(client.sync().await?)
            }
            Operation::Write(file) => self.write(client, &file, (id, began), false).await,
            Operation::Edit(file) => self.write(client, &file, (id, began), true).await,
            Operation::Read => self.read_all(&mount.assignment).await,
        }
    }

    async fn write(
        &self,
        client: &Client,
        name: &str,
        (id, began): (&str, u64),
        is_edit: bool,
    ) -> Result<()> {
        let (mut file, _) = client.open(find_or_create(client, name).await?).await?;
        let mut first = if is_edit { read_block(client, &file, 0).await? } else { String::new() };
        if first.is_empty() {
            first = id.into();
            client.write(&mut file, 0, block(id)).await?;
        } else {
            sleep_random(2000..=10_000).await;
            let again = read_block(client, &file, 0).await;
            ensure!(again.as_ref() == Ok(&first), "{OPEN_FILE_LOST}: {again:?}");
        }
        client.write(&mut file, BLOCK_BYTES.into(), block(id)).await?;
        let is_partial = first != id;
        self.model.note_write(name, Content { first, second: id.into() }, began);
        client.publish(&file).await?;
        client.close(file).await?;
        client.sync().await?;
        self.model.note_synced(id);
        if is_partial {
            cover(CoveragePoint::VolumeEdited);
        }
        Ok(())
    }

    /// Only a new mount is promised every sync, even while its worker is cut off now and then.
    async fn read_all(&self, assignment: &Assignment) -> Result<()> {
        let (files, began) = (self.model.synced_files(), self.model.now());
        let client = self.open(assignment).await?;
        for name in files {
            let mut found = Content::default();
            match client.lookup(ROOT_INODE, &name).await {
                Err(Errno::ENOENT) => {}
                attributes => {
                    let (file, _) = client.open(attributes?.inode).await?;
                    found.first = read_block(&client, &file, 0).await?;
                    found.second = read_block(&client, &file, BLOCK_BYTES.into()).await?;
                }
            }
            self.model.check_read(&name, &found, began);
        }
        Ok(())
    }

    async fn open(&self, assignment: &Assignment) -> Result<Client> {
        let mount = assignment.mounts[0].mount.clone().context("it names no volume")?;
        let (sandbox, epoch) = (assignment.sandbox.clone(), assignment.epoch);
        let writer = MountWriter { sandbox, epoch, path: mount.path };
        let real = self.heads.mount(&mount.volume, writer.clone());
        let config = TreeConfig {
            tables: self.snapshots.tables(&assignment.keys)?,
            coordinator: Arc::new(CheckedCoordinator { real, writer, model: self.model.clone() }),
            memory: self.memory.clone(),
        };
        let backend = Arc::new(TreeBackend::open(config, None).await?);
        let session = Session::new(backend, false, Origin::Restored, None);
        self.sessions.lock().push(Arc::downgrade(&session));
        Ok(Client::new(session))
    }
}

#[tonic::async_trait]
impl VolumePins for Mounts {
    type ListVolumePinsStream = BoxStream<'static, Result<PinnedObjects, Status>>;

    async fn list_volume_pins(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListVolumePinsStream>, Status> {
        let (mut images, mut uploads) = (self.heads.pins(), Vec::new());
        let sessions = Vec::from_iter(self.sessions.lock().iter().filter_map(Weak::upgrade));
        for session in sessions.into_iter().filter(|_| !PlantedBug::UnpinnedFiles.is_planted()) {
            let pins = session.backend().pins().await;
            images.extend(pins.images);
            uploads.extend(pins.uploads);
        }
        let images = images.iter().map(ImageRef::to_bytes).map(Into::into).collect();
        Ok(Response::new(stream::iter([Ok(PinnedObjects { images, uploads })]).boxed()))
    }
}

/// Shows the model each commit and its verdict.
struct CheckedCoordinator {
    real: Arc<dyn Coordinator>,
    writer: MountWriter,
    model: Arc<Model>,
}

#[tonic::async_trait]
impl Coordinator for CheckedCoordinator {
    async fn head(&self) -> Head {
        self.real.head().await
    }

    async fn commit(&self, commit: &Commit) -> Result<Verdict, CommitError> {
        self.model.note_commit(&self.writer.sandbox, self.writer.epoch, commit);
        let answer = self.real.commit(commit).await;
        match &answer {
            Ok(verdict) => self.model.check_verdict(commit, verdict),
            Err(CommitError::Fenced(_)) => cover(CoveragePoint::VolumeFenced),
            Err(CommitError::Unavailable(_)) => {}
        }
        answer
    }
}

async fn find_or_create(client: &Client, name: &str) -> Result<u64, Errno> {
    let (parent, mode) = (ROOT_INODE, libc::S_IFREG | 0o644);
    let create = Create { parent, name: name.to_owned().into(), mode, ..Create::default() };
    match client.lookup(parent, name).await {
        Err(Errno::ENOENT) => client.create(create).await,
        found => found,
    }
    .map(|attributes| attributes.inode)
}

/// An id, padded with spaces.
fn block(id: &str) -> Bytes {
    let mut block = vec![b' '; BLOCK_BYTES as usize];
    block[..id.len()].copy_from_slice(id.as_bytes());
    block.into()
}

async fn read_block(client: &Client, file: &OpenFile, offset: u64) -> Result<String, Errno> {
    let block = client.read(file, offset, BLOCK_BYTES).await?;
    Ok(String::from_utf8_lossy(block.trim_ascii_end()).into_owned())
}
