//! The host's side of a volume.
//!
//! ```text
//! a guest's connection ─┐                   ┌─ TreeBackend ─┬─ the chunk store
//!                       ├─ Session ─ Backend               └─ Coordinator, which keeps the head
//!               Client ─┘                   └─ any other back end
//! ```
//!
//! A [`Session`] serves one mount. It speaks the protocol of `protos/volumes.proto`, checks every
//! request as a hostile one, and passes it to a [`Backend`]. [`TreeBackend`] is the back end of
//! Coppice's own volumes. `docs/volume-format.md` gives their stored format.

mod backend;
mod bucket;
mod client;
mod connection;
mod coordinator;
mod files;
mod memory;
mod session;
pub mod testing;
mod tree;
mod validate;

pub use backend::{Backend, Pins, SavedSession, Stats};
pub use bucket::{BucketBackend, BucketConfig};
pub use client::Client;
pub use coordinator::{Commit, CommitError, Coordinator, Head, LocalCoordinator, Root, Verdict};
pub use coppice_proto::volumes::hello::Origin;
pub use files::{Files, Incoming};
pub use memory::{MemoryAccount, MemoryPool};
pub use nix::errno::Errno;
pub use session::{Frozen, Session};
pub use tree::{TreeBackend, TreeConfig, UPLOAD_PREFIX};

/// What a volume can hold. The protocol's own limits are in [`coppice_proto::volumes`].
pub mod limits {
    /// A larger file gives `EFBIG`.
    pub const FILE_BYTES: u64 = 1 << 40;
    /// The most names in a volume, which may all be in one directory. Another gives `ENOSPC`.
    pub const ENTRIES: u64 = 50_000_000;
    /// A directory cannot be made or moved deeper than this. That gives `ENAMETOOLONG`.
    pub const DEPTH: usize = 256;
    /// The most names of one file. Another gives `EMLINK`.
    pub const LINKS: u32 = 65_000;
    /// A symlink with a longer target gives `ENAMETOOLONG`.
    pub const TARGET_BYTES: usize = 4095;
    /// The most files that a mount has open. Another gives `ENFILE`.
    pub const OPEN_FILES: usize = 16_384;
    /// The most bytes in the files that a mount of a customer's bucket has open and has written to.
    /// More gives `EDQUOT`.
    pub const BUCKET_DRAFT_BYTES: u64 = 64 << 30;
    /// What each name counts against the quota, so that empty files are not free.
    pub const ENTRY_BYTES: u64 = 512;
}

/// Converts a size or an offset to an index.
fn to_usize(size: u64) -> usize {
    usize::try_from(size).expect("a host has 64-bit addresses")
}
