//! A read-only ext4 parser for hostile disks.
//!
//! It shows the filesystem as the guest's kernel would after mounting it: every read goes through
//! the committed transactions of the journal. It reads only the blocks that a call needs, and
//! verifies the checksum of each structure that it interprets, bitmaps aside.
//!
//! No number on the disk sizes an allocation unchecked. Every loop moves forward through a bounded
//! range or goes down a tree of bounded depth, so a cycle cannot hold it. A disk can still make a
//! bounded loop long, by pointing many times at the same blocks, so a caller gives each request a
//! [budget](Filesystem::with_budget).
//!
//! Two kinds of stale data need no special handling. An orphan that was unlinked has no name, and
//! one that was being truncated already has its new size. A snapshot stores free blocks as zeros,
//! but a block is free only once a committed transaction says so, and after the replay nothing
//! refers to it.

mod attributes;
mod content;
mod device;
mod directory;
mod extents;
mod fields;
mod group;
mod htree;
mod inode;
mod journal;
mod superblock;
#[cfg(test)]
mod tests;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

pub use attributes::Attribute;
use bytes::Bytes;
use device::Device;
pub use device::Replayed;
pub use directory::{DirEntry, Entries};
pub use extents::{Extent, Extents};
pub(crate) use fields::to_usize;
pub use group::Group;
pub use inode::{Inode, Kind, Time};
use journal::Replay;
pub use superblock::Superblock;

use crate::{Error, Image, Result};

/// The root directory's inode.
pub const ROOT: u32 = 2;

/// A handle on an open filesystem. Its clones share one cache and one budget.
#[derive(Clone)]
pub struct Filesystem {
    shared: Arc<Shared>,
    budget: Arc<AtomicU64>,
}

struct Shared {
    device: Device,
    superblock: Superblock,
    may_be_behind: Option<&'static str>,
}

impl Filesystem {
    pub fn open(image: impl Image + 'static) -> Result<Self> {
        let image: Arc<dyn Image> = Arc::new(image);
        // The superblock leads to the journal, which may hold a newer superblock.
        let superblock = Superblock::read(&*image)?;
        let device = Device::new(image.clone(), superblock.block_size, Replay::default());
        let stale = Self::new(device, superblock.clone(), None);
        let (replay, may_be_behind) = journal::replay(&stale)?;

        let device = Device::new(image, superblock.block_size, replay);
        let superblock = superblock.reread(&device)?;
        Ok(Self::new(device, superblock, may_be_behind))
    }

    fn new(device: Device, superblock: Superblock, may_be_behind: Option<&'static str>) -> Self {
        let shared = Arc::new(Shared { device, superblock, may_be_behind });
        Self { shared, budget: Arc::new(u64::MAX.into()) }
    }

    /// A handle that fails once it has read this many blocks of metadata, cached or not.
    pub fn with_budget(&self, blocks: u64) -> Self {
        Self { shared: self.shared.clone(), budget: Arc::new(blocks.into()) }
    }

    /// How many more blocks of metadata this handle may read.
    pub fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    /// Why some of what the guest wrote to the disk may not show. What was only in the guest's
    /// memory leaves no trace, so the caller must know whether the guest had synced.
    pub fn may_be_behind(&self) -> Option<&'static str> {
        self.shared.may_be_behind
    }

    pub fn superblock(&self) -> &Superblock {
        &self.shared.superblock
    }

    /// The blocks whose content comes from the journal, in order.
    pub fn replayed_blocks(&self) -> impl Iterator<Item = Replayed> {
        self.shared.device.replayed_blocks()
    }

    /// Reads a block of metadata through the cache.
    pub fn block(&self, number: u64) -> Result<Bytes> {
        self.spend(1)?;
        self.shared.device.cached_block(number)
    }

    /// Fills `buffer`, which holds whole blocks, with neither the cache nor the budget.
    pub fn read_blocks(&self, first: u64, buffer: &mut [u8]) -> Result<()> {
        self.shared.device.read(first, buffer)
    }

    pub(crate) fn spend(&self, blocks: u64) -> Result<()> {
        let left = self.budget().checked_sub(blocks).ok_or_else(|| {
            Error::TooLarge("it needs more of the disk's metadata than one request may read".into())
        })?;
        self.budget.store(left, Relaxed);
        Ok(())
    }

    fn block_size(&self) -> u64 {
        self.superblock().block_size
    }
}
