//! Where an inode's blocks are, by its extent tree or by the older map of indirect blocks.
//!
//! Both are read one leaf at a time, from the root down. A leaf says at which block of the file the
//! next one begins, and that number only grows, so no shape of tree makes a walk go round.

use std::{collections::BTreeSet, vec};

use bytes::Bytes;

use super::{
    Filesystem, Inode,
    fields::{crc, joined, le16, le32, to_usize},
};
use crate::Result;

const MAGIC: u16 = 0xF30A;
/// The size of a node's header, and of each of its entries.
const ENTRY_BYTES: usize = 12;
const MAX_DEPTH: u16 = 5;
/// A longer length marks an unwritten extent.
const MAX_LENGTH: u16 = 1 << 15;
/// No file has a block with this number.
const END: u64 = 1 << 32;
const DIRECT_BLOCKS: usize = 12;

/// A run of a file's blocks that is also a run on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub logical: u64,
    pub physical: u64,
    pub length: u64,
    /// It is allocated, but reads as zeros whatever its blocks hold.
    pub unwritten: bool,
}

impl Extent {
    /// The first block of the file after it.
    pub fn end(&self) -> u64 {
        self.logical + self.length
    }
}

/// An inode's extents, in order. They end after an error.
pub struct Extents {
    filesystem: Filesystem,
    inode: Inode,
    leaf: vec::IntoIter<Extent>,
    next_leaf: u64,
}

struct Leaf {
    extents: Vec<Extent>,
    /// The first block of the file that a later leaf maps.
    end: u64,
    /// The blocks that were read on the way to it.
    path: Vec<u64>,
}

impl Filesystem {
    /// The extents that end after `from_block`. They may go on past the inode's size.
    pub fn extents(&self, inode: &Inode, from_block: u64) -> Extents {
        Extents {
            filesystem: self.clone(),
            inode: inode.clone(),
            leaf: Vec::new().into_iter(),
            next_leaf: if inode.has_blocks() { from_block } else { END },
        }
    }

    /// The blocks of an inode's extent tree, or its indirect blocks, in order.
    pub fn mapping_blocks(&self, inode: &Inode) -> Result<Vec<u64>> {
        let (mut blocks, mut next) = (BTreeSet::new(), 0);
        while inode.has_blocks() && next < END {
            let leaf = self.leaf(inode, next)?;
            blocks.extend(leaf.path);
            next = leaf.end;
        }
        Ok(blocks.into_iter().collect())
    }

    /// Where one block of an inode is, unless it reads as zeros.
    pub(super) fn physical_block(&self, inode: &Inode, logical: u64) -> Result<Option<u64>> {
        if !inode.has_blocks() || logical >= END {
            return Ok(None);
        }
        let mut extents = self.leaf(inode, logical)?.extents.into_iter();
        let extent = extents.find(|extent| (extent.logical..extent.end()).contains(&logical));
        Ok(extent.filter(|it| !it.unwritten).map(|it| it.physical + logical - it.logical))
    }

    /// The leaf that maps `logical`, or would if it were not a hole.
    fn leaf(&self, inode: &Inode, logical: u64) -> Result<Leaf> {
        let leaf = if inode.has_extents() {
            self.tree_leaf(inode, logical)?
        } else {
            self.indirect_leaf(inode, logical)?
        };
        let block_count = self.superblock().block_count;
        if leaf.extents.iter().any(|it| it.physical == 0 || it.physical + it.length > block_count) {
            return Err(inode.corrupt("has blocks outside the filesystem"));
        }
        Ok(leaf)
    }

    fn tree_leaf(&self, inode: &Inode, logical: u64) -> Result<Leaf> {
        let invalid = || inode.corrupt("has an invalid extent tree");
        let mut node = Bytes::copy_from_slice(inode.block_field());
        let mut depth = le16(&node, 6).min(MAX_DEPTH);
        let (mut range, mut path) = (0..END, Vec::new());
        loop {
            let (count, capacity) = (usize::from(le16(&node, 2)), usize::from(le16(&node, 4)));
            let tail = ENTRY_BYTES * (1 + capacity);
            let is_node = le16(&node, 0) == MAGIC && le16(&node, 6) == depth;
            if !is_node || count > capacity || tail > node.len() {
                return Err(invalid());
            }
            // The inode's own checksum covers the root.
            let seed = inode.checksum_seed.filter(|_| !path.is_empty());
            if seed.is_some_and(|seed| crc(seed, &node[..tail]) != le32(&node, tail)) {
                return Err(inode.corrupt("has an extent block with a wrong checksum"));
            }
            let entries = &node[ENTRY_BYTES..].as_chunks::<ENTRY_BYTES>().0[..count];
            if depth == 0 {
                let extents: Vec<_> = entries.iter().map(parse_extent).collect();
                let mut free = range.start;
                for extent in &extents {
                    if extent.length == 0 || extent.logical < free || extent.end() > range.end {
                        return Err(invalid());
                    }
                    free = extent.end();
                }
                return Ok(Leaf { extents, end: range.end, path });
            }

            let key = |entry: &[u8; ENTRY_BYTES]| u64::from(le32(entry, 0));
            let is_ordered = entries.is_sorted_by(|left, right| key(left) < key(right));
            if count == 0 || !is_ordered || !entries.iter().all(|it| range.contains(&key(it))) {
                return Err(invalid());
            }
            // The first child also takes the blocks before its key.
            let index = entries[1..].partition_point(|entry| key(entry) <= logical);
            let start = if index == 0 { range.start } else { key(&entries[index]) };
            range = start..entries.get(index + 1).map_or(range.end, key);
            let child = joined(le16(&entries[index], 8), le32(&entries[index], 4));
            path.push(child);
            (node, depth) = (self.block(child)?, depth - 1);
        }
    }

    /// After the direct pointers, the inode points at three trees, of one, two and three levels.
    fn indirect_leaf(&self, inode: &Inode, logical: u64) -> Result<Leaf> {
        let (direct, trees) = inode.block_field().split_at(DIRECT_BLOCKS * 4);
        let mut start = DIRECT_BLOCKS as u64;
        if logical < start {
            return Ok(Leaf { extents: runs(0, direct), end: start, path: Vec::new() });
        }
        let fanout = self.block_size() / 4;
        let (mut tree, mut span) = (0, fanout);
        while logical >= start + span && tree < 3 {
            (tree, start, span) = (tree + 1, start + span, span * fanout);
        }
        let (mut pointer, mut path) = (le32(trees, tree * 4), Vec::new());
        while pointer != 0 {
            let block = self.block(pointer.into())?;
            path.push(u64::from(pointer));
            if span == fanout {
                return Ok(Leaf { extents: runs(start, &block), end: start + span, path });
            }
            span /= fanout;
            let index = (logical - start) / span;
            (pointer, start) = (le32(&block, to_usize(index * 4)), start + index * span);
        }
        Ok(Leaf { extents: Vec::new(), end: if tree < 3 { start + span } else { END }, path })
    }
}

impl Iterator for Extents {
    type Item = Result<Extent>;

    fn next(&mut self) -> Option<Result<Extent>> {
        while self.leaf.len() == 0 && self.next_leaf < END {
            let from = std::mem::replace(&mut self.next_leaf, END);
            match self.filesystem.leaf(&self.inode, from) {
                Ok(Leaf { mut extents, end, .. }) => {
                    extents.retain(|extent| extent.end() > from);
                    (self.leaf, self.next_leaf) = (extents.into_iter(), end);
                }
                Err(error) => return Some(Err(error)),
            }
        }
        self.leaf.next().map(Ok)
    }
}

fn parse_extent(entry: &[u8; ENTRY_BYTES]) -> Extent {
    let length = le16(entry, 4);
    let unwritten = length > MAX_LENGTH;
    Extent {
        logical: le32(entry, 0).into(),
        physical: joined(le16(entry, 6), le32(entry, 8)),
        length: u64::from(if unwritten { length - MAX_LENGTH } else { length }),
        unwritten,
    }
}

/// Joins the pointers to a file's blocks, from `start` on, into extents.
fn runs(start: u64, pointers: &[u8]) -> Vec<Extent> {
    let mut extents: Vec<Extent> = Vec::new();
    for (logical, &pointer) in (start..).zip(pointers.as_chunks::<4>().0) {
        let physical = u64::from(u32::from_le_bytes(pointer));
        match extents.last_mut() {
            _ if physical == 0 => {}
            Some(last) if (last.end(), last.physical + last.length) == (logical, physical) => {
                last.length += 1;
            }
            _ => extents.push(Extent { logical, physical, length: 1, unwritten: false }),
        }
    }
    extents
}
