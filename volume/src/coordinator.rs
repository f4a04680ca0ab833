//! A volume's latest commit, and how a writer replaces it.

use async_trait::async_trait;
use coppice_proto::cluster::{VolumeHead, VolumeRoot};
use coppice_storage::ImageRef;
use parking_lot::Mutex;

use crate::limits;

/// One state of a volume. It never changes, so a version or a copy is only another record of it.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Root {
    /// The root for collection, verification and backups.
    pub tree: ImageRef,
    /// The sizes of all files and symlinks. A file with several names counts once.
    pub bytes: u64,
    /// The names in all directories.
    pub entries: u64,
}

impl Root {
    /// A new volume, which takes no room in the store.
    pub const fn empty() -> Self {
        Self { tree: ImageRef::zeros(0), bytes: 0, entries: 0 }
    }

    /// What it counts against the quota.
    pub const fn charged_bytes(&self) -> u64 {
        self.bytes.saturating_add(self.entries.saturating_mul(limits::ENTRY_BYTES))
    }
}

/// A volume's latest commit.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Head {
    /// Rises whenever the root changes, and never falls.
    pub revision: u64,
    pub root: Root,
    /// How far [`Root::charged_bytes`] may grow. It can change within a revision.
    pub limit_bytes: u64,
}

/// A request to replace the head, if that still has the revision `base`.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Commit {
    /// Random, and the same in each repeat of this commit.
    pub id: u64,
    pub base: u64,
    /// All of its chunks are in the store.
    pub root: Root,
    /// What the writer has uploaded since its last commit that was accepted.
    pub uploaded_bytes: u64,
}

/// The answer to a commit, with the head as of that answer.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Verdict {
    Accepted(Head),
    /// It has not taken effect, and never will.
    Conflict(Head),
}

#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub enum CommitError {
    /// It may or may not have taken effect. The writer repeats it until it knows.
    #[error("cannot commit to the volume: {0}")]
    Unavailable(String),
    /// This writer may never commit again.
    #[error("this mount may no longer change the volume: {0}")]
    Fenced(String),
}

/// The keeper of a volume's head, as one mount sees it. In a cluster that is the scheduler.
#[async_trait]
pub trait Coordinator: Send + Sync {
    /// A head with every commit that has been answered, or else the last one known. Each lookup
    /// calls this, so it should answer from memory.
    async fn head(&self) -> Head;

    /// A repeat of a commit that took effect must be accepted again, whatever has followed it.
    async fn commit(&self, commit: &Commit) -> Result<Verdict, CommitError>;
}

/// A head that only this process knows. It serves a mount that pins a version, and tests.
#[derive(Debug)]
pub struct LocalCoordinator(Mutex<Head>);

impl LocalCoordinator {
    pub fn new(root: Root, limit_bytes: u64) -> Self {
        Self(Mutex::new(Head { revision: 0, root, limit_bytes }))
    }

    /// Replaces the root, as putting back a version does.
    pub fn set_root(&self, root: Root) {
        let mut head = self.0.lock();
        head.revision += 1;
        head.root = root;
    }

    pub fn set_limit(&self, limit_bytes: u64) {
        self.0.lock().limit_bytes = limit_bytes;
    }
}

#[async_trait]
impl Coordinator for LocalCoordinator {
    async fn head(&self) -> Head {
        self.0.lock().clone()
    }

    /// It never fails, so no commit is repeated.
    async fn commit(&self, commit: &Commit) -> Result<Verdict, CommitError> {
        let mut head = self.0.lock();
        if head.revision != commit.base {
            return Ok(Verdict::Conflict(head.clone()));
        }
        head.revision += 1;
        head.root = commit.root.clone();
        Ok(Verdict::Accepted(head.clone()))
    }
}

impl From<Root> for VolumeRoot {
    fn from(Root { tree, bytes, entries }: Root) -> Self {
        Self { tree: tree.to_bytes().into(), bytes, entries }
    }
}

impl TryFrom<VolumeRoot> for Root {
    type Error = coppice_storage::Error;

    fn try_from(VolumeRoot { tree, bytes, entries }: VolumeRoot) -> Result<Self, Self::Error> {
        let tree = if tree.is_empty() { ImageRef::zeros(0) } else { ImageRef::from_bytes(&tree)? };
        Ok(Self { tree, bytes, entries })
    }
}

impl TryFrom<VolumeHead> for Head {
    type Error = coppice_storage::Error;

    fn try_from(
        VolumeHead { revision, root, limit_bytes }: VolumeHead,
    ) -> Result<Self, Self::Error> {
        Ok(Self { revision, root: root.unwrap_or_default().try_into()?, limit_bytes })
    }
}
