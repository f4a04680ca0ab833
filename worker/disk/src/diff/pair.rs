//! Two filesystems, and the comparison of an inode of one with an inode of the other.

use std::{collections::BTreeSet, ops::Range};

use super::{
    limits::{self, Budget},
    ranges::Ranges,
};
use crate::{
    Result,
    ext4::{Extents, Filesystem, Inode, Kind},
};

/// How much of two files is read at a time.
const STEP_BYTES: u64 = 256 << 10;

pub struct DiskPair<'a> {
    pub from: Filesystem,
    pub to: Filesystem,
    /// Every other byte of the two disks is equal, once their journals are replayed.
    pub changed: &'a Ranges,
    pub budget: Budget,
}

/// Adds what the journals replay to the ranges in which the stored images may differ.
pub fn with_journals(stored: &Ranges, disks: [&Filesystem; 2]) -> Ranges {
    let [from, to] = disks.map(|disk| {
        let size = disk.superblock().block_size;
        let replayed = disk.replayed_blocks();
        BTreeSet::from_iter(
            replayed.map(|it| (it.block * size, it.source * size, size, it.escaped)),
        )
    });
    // A journal keeps its transactions long after they were written to their places, so two
    // snapshots of one sandbox replay many blocks from the same copies.
    let rewritten = from
        .intersection(&to)
        .filter(|&&(_, source, size, _)| stored.overlaps(source..source + size));
    let replayed = from.symmetric_difference(&to).chain(rewritten);
    stored.iter().chain(replayed.map(|&(start, _, size, _)| start..start + size)).collect()
}

/// Compares all that a diff reports of an inode, except its content.
pub fn same_attributes(old: &Inode, new: &Inode) -> bool {
    (old.kind, old.mode, old.uid, old.gid) == (new.kind, new.mode, new.uid, new.gid)
}

impl<'a> DiskPair<'a> {
    /// Each pair has the whole budget of a call.
    pub fn new(disks: [&Filesystem; 2], changed: &'a Ranges) -> Self {
        let [from, to] = disks.map(|disk| disk.with_budget(limits::METADATA_READS));
        Self { from, to, changed, budget: Budget::default() }
    }

    /// A directory has no content of its own: its entries are other paths.
    pub fn same_content(&self, old: &Inode, new: &Inode) -> Result<bool> {
        if old.kind == Kind::Directory && new.kind == Kind::Directory {
            return Ok(true);
        }
        self.compare(old, new, |range| self.same_bytes(old, new, range))
    }

    /// Whether two inodes are known to hold the same, with no data read. That includes the entries
    /// of directories.
    pub fn same_storage(&self, old: &Inode, new: &Inode) -> Result<bool> {
        Ok(old.flags == new.flags && self.compare(old, new, |_| Ok(false))?)
    }

    /// Asks `is_equal` about each part that is neither a hole in both nor in the same unchanged
    /// blocks. So a huge sparse file costs little, and so does a small write to a large file.
    fn compare(
        &self,
        old: &Inode,
        new: &Inode,
        is_equal: impl Fn(Range<u64>) -> Result<bool>,
    ) -> Result<bool> {
        match old.kind {
            kind if kind != new.kind => return Ok(false),
            Kind::Symlink => return Ok(self.from.read_link(old)? == self.to.read_link(new)?),
            Kind::CharDevice | Kind::BlockDevice => return Ok(old.device == new.device),
            Kind::Fifo | Kind::Socket => return Ok(true),
            Kind::File | Kind::Directory if old.size != new.size => return Ok(false),
            _ if old.is_inline() || new.is_inline() => return is_equal(0..old.size),
            Kind::File | Kind::Directory => {}
        }
        let mut old_map = FileMap::new(&self.from, old, &self.budget);
        let mut new_map = FileMap::new(&self.to, new, &self.budget);
        let mut offset = 0;
        while offset < old.size {
            let (old_place, old_end) = old_map.at(offset)?;
            let (new_place, new_end) = new_map.at(offset)?;
            let end = old_end.min(new_end).min(old.size);
            if old_place != new_place {
                if !is_equal(offset..end)? {
                    return Ok(false);
                }
            } else if let Some(place) = old_place {
                for part in self.changed.within(place..place + (end - offset)) {
                    if !is_equal(part.start - place + offset..part.end - place + offset)? {
                        return Ok(false);
                    }
                }
            }
            offset = end;
        }
        Ok(true)
    }

    fn same_bytes(&self, old: &Inode, new: &Inode, mut range: Range<u64>) -> Result<bool> {
        while !range.is_empty() {
            let length = STEP_BYTES.min(range.end - range.start);
            let before = self.read(&self.from, old, range.start, length)?;
            if before != self.read(&self.to, new, range.start, length)? {
                return Ok(false);
            }
            range.start += length;
        }
        Ok(true)
    }

    /// The caller bounds `length`.
    pub fn read(&self, disk: &Filesystem, file: &Inode, at: u64, length: u64) -> Result<Vec<u8>> {
        // A read costs a whole block, however little of it is wanted.
        self.budget.spend_content(length.max(disk.superblock().block_size))?;
        let mut bytes = vec![0; usize::try_from(length).expect("the length is bounded")];
        let read = disk.read_at(file, at, &mut bytes)?;
        bytes.truncate(read);
        Ok(bytes)
    }
}

/// Says where a file's bytes are on its disk, for offsets that only grow.
struct FileMap<'a> {
    extents: Extents,
    block_size: u64,
    budget: &'a Budget,
    /// The bytes of the file that the latest extent holds.
    span: Range<u64>,
    /// The byte of the disk at which that extent starts.
    place: u64,
}

impl<'a> FileMap<'a> {
    fn new(disk: &Filesystem, file: &Inode, budget: &'a Budget) -> Self {
        let block_size = disk.superblock().block_size;
        Self { extents: disk.extents(file, 0), block_size, budget, span: 0..0, place: 0 }
    }

    /// The byte of the disk that holds `offset`, or `None` in a hole, and the offset at which that
    /// extent or hole ends.
    fn at(&mut self, offset: u64) -> Result<(Option<u64>, u64)> {
        while self.span.end <= offset {
            let Some(extent) = self.extents.next().transpose()? else {
                self.span = u64::MAX..u64::MAX;
                break;
            };
            self.budget.spend_record()?;
            if !extent.unwritten {
                let start = extent.logical * self.block_size;
                self.span = start..start + extent.length * self.block_size;
                self.place = extent.physical * self.block_size;
            }
        }
        Ok(match offset.checked_sub(self.span.start) {
            Some(into) => (Some(self.place + into), self.span.end),
            None => (None, self.span.start),
        })
    }
}
