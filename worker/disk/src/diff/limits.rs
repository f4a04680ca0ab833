//! What one call may cost. A hostile disk can describe far more than it stores.

use std::cell::Cell;

use coppice_proto::agent::DESCRIPTION_BYTES;

use crate::{Error, Result};

/// Reads of metadata blocks on each disk, cached ones included. An inode takes two.
pub const METADATA_READS: u64 = 5_000_000;
/// Directory entries and extents, on both disks together.
const RECORDS: u64 = 10_000_000;
/// File content that is read, from both disks together.
const CONTENT_BYTES: u64 = 8 << 30;
/// The listings of a directory and of all its parents, which are in memory together.
pub const LISTING_BYTES: usize = 128 << 20;
/// Linux's `PATH_MAX`.
pub const PATH_BYTES: usize = 4096;

pub const PATTERNS: usize = 64;
pub const PATTERN_BYTES: usize = 1024;

pub const PAGE_ENTRIES: usize = 1000;
/// A page ends with the entry that passes this size. The rest is room for that entry and the
/// cursor, whose paths and targets can each triple as they are made UTF-8.
pub const PAGE_BYTES: usize = DESCRIPTION_BYTES - 16 * PATH_BYTES;
pub const COUNTED_FILES: u32 = 10_000;

pub const PATCH_BYTES: usize = 32 << 20;
pub const PATCHED_FILE_BYTES: u64 = 8 << 20;

/// The work that a call has done so far.
#[derive(Default)]
pub struct Budget {
    records: Cell<u64>,
    content_bytes: Cell<u64>,
}

impl Budget {
    pub fn spend_record(&self) -> Result<()> {
        if self.records.replace(self.records.get() + 1) < RECORDS {
            return Ok(());
        }
        Err(Error::TooLarge(format!(
            "a diff reads at most {RECORDS} directory entries and extents"
        )))
    }

    pub fn spend_content(&self, bytes: u64) -> Result<()> {
        self.content_bytes.set(self.content_bytes.get().saturating_add(bytes));
        if self.content_bytes.get() <= CONTENT_BYTES {
            return Ok(());
        }
        Err(Error::TooLarge(format!("a diff reads at most {} GiB of files", CONTENT_BYTES >> 30)))
    }
}
