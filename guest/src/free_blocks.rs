//! Lists the free blocks of the root filesystem, so that a snapshot need not store what deleted
//! files left in them.

use std::{
    fs::{self, File},
    io,
    mem::offset_of,
    os::fd::AsRawFd,
};

use coppice_proto::agent::{FreeBlocks, MAX_FREE_EXTENTS};
use nix::sys::statvfs::fstatvfs;

/// The disk's I/O counters. The seventh is the number of sectors written.
const DISK_COUNTERS: &str = "/sys/block/vda/stat";
const SECTOR_BYTES: u64 = 512;
/// A listing reads every block group's bitmap, which is not worth it to save less than this.
const WORTH_LISTING_BYTES: u64 = 1 << 20;

const RECORDS_PER_CALL: usize = 512;
/// The kernel's `FMR_OWN_FREE`, `FMR_OF_SPECIAL_OWNER` and `FMR_OF_LAST`.
const OWNER_FREE: u64 = 1;
const SPECIAL_OWNER: u32 = 0x10;
const LAST_RECORD: u32 = 0x20;

/// The kernel's `fsmap`: one extent of the disk, in bytes, and its owner.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Record {
    device: u32,
    flags: u32,
    physical: u64,
    owner: u64,
    offset: u64,
    length: u64,
    reserved: [u64; 3],
}

/// The kernel's `fsmap_head`, with room for the records that it returns.
#[repr(C)]
pub struct Query {
    flags: [u32; 2],
    capacity: u32,
    returned: u32,
    reserved: [u64; 6],
    after: Record,
    through: Record,
    records: [Record; RECORDS_PER_CALL],
}

nix::ioctl_readwrite_bad!(
    get_fs_map,
    nix::request_code_readwrite!(b'X', 59, offset_of!(Query, records)),
    Query
);

/// Lists the extents that are free now, up to [`MAX_FREE_EXTENTS`]. With `data=ordered`, as the
/// root is mounted, ext4 counts a block as free only once the journal has committed its release. So
/// the disk no longer refers to any of them.
pub fn list(root: &File) -> io::Result<FreeBlocks> {
    let end = Record {
        device: u32::MAX,
        flags: u32::MAX,
        physical: u64::MAX,
        owner: u64::MAX,
        offset: u64::MAX,
        ..Record::default()
    };
    let mut query = Box::new(Query {
        flags: [0; 2],
        capacity: RECORDS_PER_CALL.try_into().map_err(io::Error::other)?,
        returned: 0,
        reserved: [0; 6],
        after: Record::default(),
        through: end,
        records: [Record::default(); RECORDS_PER_CALL],
    });
    let mut free = FreeBlocks::default();
    loop {
        // SAFETY: the descriptor is open, and the call writes at most `capacity` records.
        unsafe { get_fs_map(root.as_raw_fd(), &raw mut *query) }?;
        let records = &query.records[..query.returned as usize];
        let is_free = |it: &&Record| it.flags & SPECIAL_OWNER != 0 && it.owner == OWNER_FREE;
        for record in records.iter().filter(is_free).take(MAX_FREE_EXTENTS - free.offsets.len()) {
            free.offsets.push(record.physical);
            free.lengths.push(record.length);
        }
        let next = records.last().filter(|last| last.flags & LAST_RECORD == 0);
        match next {
            Some(&last) if free.offsets.len() < MAX_FREE_EXTENTS => query.after = last,
            _ => return Ok(free),
        }
    }
}

/// Estimates the bytes that have been freed since the last listing. The kernel does not count them,
/// but whatever was written without making the filesystem fuller has replaced or freed something.
pub struct FreedEstimate {
    last: DiskUsage,
    freed_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct DiskUsage {
    written_bytes: u64,
    free_bytes: u64,
}

impl DiskUsage {
    pub fn measure(root: &File) -> io::Result<Self> {
        let counters = fs::read_to_string(DISK_COUNTERS)?;
        let sectors = counters.split_whitespace().nth(6).unwrap_or_default();
        let sectors: u64 = sectors.parse().map_err(io::Error::other)?;
        let filesystem = fstatvfs(root)?;
        Ok(Self {
            written_bytes: sectors * SECTOR_BYTES,
            free_bytes: filesystem.blocks_free() * filesystem.fragment_size(),
        })
    }
}

impl FreedEstimate {
    pub fn since(start: DiskUsage) -> Self {
        Self { last: start, freed_bytes: 0 }
    }

    /// Adds a sample, and returns whether a listing is worth its cost now.
    pub fn add(&mut self, now: DiskUsage) -> bool {
        let written = now.written_bytes.saturating_sub(self.last.written_bytes);
        self.freed_bytes += (written + now.free_bytes).saturating_sub(self.last.free_bytes);
        self.last = now;
        self.freed_bytes >= WORTH_LISTING_BYTES
    }

    pub fn reset(&mut self) {
        self.freed_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample is the MiB written so far, and the MiB that are free.
    fn is_worth_listing(samples: &[(u64, u64)]) -> bool {
        let usage = |&(written, free): &(u64, u64)| DiskUsage {
            written_bytes: written << 20,
            free_bytes: free << 20,
        };
        let mut estimate = FreedEstimate::since(usage(&samples[0]));
        samples[1..].iter().fold(false, |_, sample| estimate.add(usage(sample)))
    }

    #[test]
    fn a_listing_is_worth_it_only_once_blocks_may_have_been_freed() {
        assert!(!is_worth_listing(&[(5, 900), (5, 900)]), "idle");
        assert!(!is_worth_listing(&[(5, 900), (205, 700)]), "written and kept");
        assert!(is_worth_listing(&[(5, 900), (205, 900)]), "written and deleted");
        assert!(is_worth_listing(&[(5, 700), (5, 900)]), "only deleted");
        assert!(is_worth_listing(&[(5, 700), (5, 100), (5, 300)]), "deleted after a fallocate");
    }

    #[test]
    fn the_structures_have_the_kernels_sizes() {
        assert_eq!((size_of::<Record>(), offset_of!(Query, records)), (64, 192));
    }
}
