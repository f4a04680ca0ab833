//! What a session needs of the place where a volume's files are kept.

use std::collections::HashSet;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_proto::volumes::{reply::Outcome, request::Operation};
use coppice_storage::ImageRef;

use crate::{Errno, Root};

/// The files of one mount. While its store is away, calls wait and [`Backend::stall`] says why.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Performs an operation as `protos/volumes.proto` describes it. `now` is the time that a
    /// change records.
    ///
    /// The session has checked the arguments, and makes one change at a time. The future may be
    /// dropped at any point, and the operation is then repeated, so it must have had no effect.
    async fn call(&self, operation: Operation, now: i64) -> Result<Option<Outcome>, Errno>;

    /// Commits every change so far, and stores the handles. The session makes no change meanwhile,
    /// and opens and closes nothing. It fills in [`SavedSession::state`] itself.
    async fn save(&self) -> Result<SavedSession, Errno>;

    /// What this mount needs of the chunk store, beyond the volume's latest commit.
    async fn pins(&self) -> Pins;

    /// Why calls are waiting, if a failure is the cause.
    fn stall(&self) -> Option<String>;

    /// Whether a `Publish` takes so long that a program's `close` should wait for it.
    fn publishes_slowly(&self) -> bool {
        false
    }

    fn stats(&self) -> Stats;

    /// Whether a file of any size can be renamed, without copying its data.
    fn has_cheap_renames(&self) -> bool {
        false
    }
}

/// A session at the instant of a snapshot. A guest that is restored from that snapshot carries on
/// with it.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct SavedSession {
    /// The volume as the guest saw it, which a branch's own copy starts from.
    pub root: Root,
    /// The open files. The snapshot must keep this from collection.
    pub handles: ImageRef,
    /// The rest, in at most a few hundred bytes.
    pub state: Bytes,
}

impl Default for SavedSession {
    fn default() -> Self {
        Self { root: Root::empty(), handles: ImageRef::zeros(0), state: Bytes::new() }
    }
}

/// What collection must keep for a mount.
#[derive(Debug, Default)]
pub struct Pins {
    pub images: HashSet<ImageRef>,
    /// The ids of uploads that nothing refers to yet.
    pub uploads: HashSet<String>,
}

/// What a mount has done since its session began.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Stats {
    pub commits: u64,
    /// Commits that were built again, because another writer's came first.
    pub conflicts: u64,
    /// Changes that were dropped, because another writer's had made them impossible.
    pub dropped_changes: u64,
    pub uploaded_bytes: u64,
    /// The memory that holds its changes now.
    pub buffered_bytes: u64,
}
