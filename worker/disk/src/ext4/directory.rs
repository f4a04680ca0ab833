//! Directories, as sequences of blocks of entries.
//!
//! The nodes of a directory's index look like blocks with no entry, so a scan needs no index.

use std::vec;

use bytes::Bytes;

use super::{
    Extent, Extents, Filesystem, Inode, Kind, ROOT,
    fields::{byte, crc, le16, le32, to_usize},
    htree,
    inode::BLOCK_FIELD_BYTES,
};
use crate::{Error, Result};

const HEADER_BYTES: usize = 8;
/// A block's checksum is in a last, unused entry of this size.
const TAIL_BYTES: usize = 12;
/// This holds over two million entries with the longest names.
const MAX_BYTES: u64 = 1 << 30;
/// A scan reads this many adjacent blocks at a time.
const RUN_BLOCKS: u64 = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    /// It is not empty, and has no slash or NUL.
    pub name: Vec<u8>,
    pub inode: u32,
    /// What the entry claims. The inode decides.
    pub kind: Option<Kind>,
}

/// A directory's entries in the disk's order, without `.` and `..`. They end after an error.
pub struct Entries {
    blocks: Option<Blocks>,
    entries: vec::IntoIter<DirEntry>,
}

/// A directory's blocks, each checked and cut down to its entries.
struct Blocks {
    filesystem: Filesystem,
    dir: Inode,
    inline: Vec<Bytes>,
    extents: Extents,
    /// What is still to be read of the current extent.
    extent: Option<Extent>,
    /// The blocks that are read but not yet returned.
    run: Bytes,
}

impl Filesystem {
    pub fn entries(&self, dir: &Inode) -> Result<Entries> {
        Ok(Entries { blocks: Some(Blocks::new(self, dir)?), entries: Vec::new().into_iter() })
    }

    /// As [`Self::entries`], but lends each name to `visit`, with its inode's number and kind.
    pub fn for_each_entry(
        &self,
        dir: &Inode,
        mut visit: impl FnMut(&[u8], u32, Option<Kind>),
    ) -> Result<()> {
        let mut blocks = Blocks::new(self, dir)?;
        while let Some(block) = blocks.next()? {
            self.parse_entries(dir, &block, |name, inode, kind| {
                if !is_dots(name) {
                    visit(name, inode, kind);
                }
            })?;
        }
        Ok(())
    }

    /// The entries in one block of a directory. All those of an inline directory are in block 0.
    pub fn entries_in_block(&self, dir: &Inode, logical: u64) -> Result<Vec<DirEntry>> {
        require_directory(dir)?;
        if dir.is_inline() && logical == 0 {
            return self.entries(dir)?.collect();
        }
        match self.directory_block(dir, logical)? {
            Some(block) => self.collect_entries(dir, &entry_bytes(dir, block)?),
            None => Ok(Vec::new()),
        }
    }

    /// The inode that has this name in a directory. A name must match exactly, even where the
    /// guest would ignore its case.
    pub fn lookup(&self, dir: &Inode, name: &[u8]) -> Result<Option<u32>> {
        require_directory(dir)?;
        match name {
            b"." => return Ok(Some(dir.number)),
            b".." => return self.parent(dir).map(Some),
            _ => {}
        }
        if let Some(index) = htree::Index::open(self, dir)? {
            return index.lookup(name);
        }
        let mut blocks = Blocks::new(self, dir)?;
        while let Some(block) = blocks.next()? {
            if let Some(found) = self.find_entry(dir, &block, name)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The inode that a directory's `..` names.
    pub fn parent(&self, dir: &Inode) -> Result<u32> {
        require_directory(dir)?;
        if dir.is_inline() {
            return Ok(le32(dir.block_field(), 0));
        }
        let parent = self.find_in_block(dir, 0, b"..")?;
        parent.ok_or_else(|| dir.corrupt("is a directory with no parent"))
    }

    pub(super) fn find_in_block(
        &self,
        dir: &Inode,
        logical: u64,
        name: &[u8],
    ) -> Result<Option<u32>> {
        let block = self.directory_block(dir, logical)?;
        let block = block.ok_or_else(|| dir.corrupt("is a directory that lacks a block"))?;
        self.find_entry(dir, &entry_bytes(dir, block)?, name)
    }

    pub(super) fn directory_block(&self, dir: &Inode, logical: u64) -> Result<Option<Bytes>> {
        if logical >= dir.size / self.block_size() {
            return Ok(None);
        }
        self.physical_block(dir, logical)?.map(|number| self.block(number)).transpose()
    }

    fn find_entry(&self, dir: &Inode, bytes: &[u8], wanted: &[u8]) -> Result<Option<u32>> {
        let mut found = None;
        self.parse_entries(dir, bytes, |name, inode, _| {
            if name == wanted {
                found.get_or_insert(inode);
            }
        })?;
        Ok(found)
    }

    fn collect_entries(&self, dir: &Inode, bytes: &[u8]) -> Result<Vec<DirEntry>> {
        let mut entries = Vec::new();
        self.parse_entries(dir, bytes, |name, inode, kind| {
            if !is_dots(name) {
                entries.push(DirEntry { name: name.to_vec(), inode, kind });
            }
        })?;
        Ok(entries)
    }

    fn parse_entries(
        &self,
        dir: &Inode,
        mut bytes: &[u8],
        mut visit: impl FnMut(&[u8], u32, Option<Kind>),
    ) -> Result<()> {
        let invalid = || dir.corrupt("is a directory with an invalid entry");
        let superblock = self.superblock();
        while !bytes.is_empty() {
            let (entry, rest) =
                bytes.split_at_checked(le16(bytes, 4).into()).ok_or_else(invalid)?;
            let name_end = HEADER_BYTES + usize::from(byte(entry, 6));
            let name = entry.get(HEADER_BYTES..name_end).ok_or_else(invalid)?;
            if let inode @ 1.. = le32(entry, 0) {
                // A slash would let the name lead out of the folder that an archive is unpacked in.
                let is_name = !name.is_empty() && !name.contains(&b'/') && !name.contains(&0);
                let is_file = (superblock.first_inode..=superblock.inode_count).contains(&inode);
                if !is_name || !(is_file || inode == ROOT) {
                    return Err(invalid());
                }
                let kind = entry_kind(byte(entry, 7)).filter(|_| superblock.has_kinds_in_entries());
                visit(name, inode, kind);
            }
            bytes = rest;
        }
        Ok(())
    }
}

impl Blocks {
    fn new(filesystem: &Filesystem, dir: &Inode) -> Result<Self> {
        require_directory(dir)?;
        let mut inline = Vec::new();
        if dir.is_inline() {
            // The parent's number comes first, in place of `.` and `..`.
            let content = Bytes::from(filesystem.inline_content(dir)?);
            inline = vec![content.slice(BLOCK_FIELD_BYTES..), content.slice(4..BLOCK_FIELD_BYTES)];
        }
        Ok(Self {
            filesystem: filesystem.clone(),
            dir: dir.clone(),
            inline,
            extents: filesystem.extents(dir, 0),
            extent: None,
            run: Bytes::new(),
        })
    }

    fn next(&mut self) -> Result<Option<Bytes>> {
        if self.dir.is_inline() {
            return Ok(self.inline.pop());
        } else if self.run.is_empty() && !self.read_run()? {
            return Ok(None);
        }
        let block = self.run.split_to(to_usize(self.filesystem.block_size()));
        entry_bytes(&self.dir, block).map(Some)
    }

    /// Returns false at the directory's end.
    fn read_run(&mut self) -> Result<bool> {
        let block_size = self.filesystem.block_size();
        let end = self.dir.size / block_size;
        let extent = loop {
            match self.extent.take().map(Ok).or_else(|| self.extents.next()).transpose()? {
                Some(extent) if extent.logical >= end => return Ok(false),
                Some(extent) if extent.unwritten => {}
                Some(extent) => break extent,
                None => return Ok(false),
            }
        };
        let count = extent.length.min(end - extent.logical).min(RUN_BLOCKS);
        self.extent = (count < extent.length).then_some(Extent {
            logical: extent.logical + count,
            physical: extent.physical + count,
            length: extent.length - count,
            ..extent
        });
        self.run = if count == 1 {
            self.filesystem.block(extent.physical)?
        } else {
            self.filesystem.spend(count)?;
            let mut run = vec![0; to_usize(count * block_size)];
            self.filesystem.read_blocks(extent.physical, &mut run)?;
            run.into()
        };
        Ok(true)
    }
}

impl Entries {
    fn read_block(&mut self, mut blocks: Blocks) -> Result<()> {
        if let Some(block) = blocks.next()? {
            self.entries = blocks.filesystem.collect_entries(&blocks.dir, &block)?.into_iter();
            self.blocks = Some(blocks);
        }
        Ok(())
    }
}

impl Iterator for Entries {
    type Item = Result<DirEntry>;

    fn next(&mut self) -> Option<Result<DirEntry>> {
        while self.entries.len() == 0 {
            let blocks = self.blocks.take()?;
            if let Err(error) = self.read_block(blocks) {
                return Some(Err(error));
            }
        }
        self.entries.next().map(Ok)
    }
}

fn require_directory(dir: &Inode) -> Result<()> {
    if dir.kind != Kind::Directory {
        return Err(Error::NotADirectory);
    } else if dir.size > MAX_BYTES {
        let limit = MAX_BYTES >> 30;
        return Err(Error::TooLarge(format!("a directory's entries take more than {limit} GiB")));
    }
    dir.require_plaintext()
}

/// Verifies a block's checksum, and returns the part of it that holds entries.
fn entry_bytes(dir: &Inode, block: Bytes) -> Result<Bytes> {
    let Some(seed) = dir.checksum_seed else { return Ok(block) };
    let tail = block.len() - TAIL_BYTES;
    let (is_intact, end) = match htree::table_offset(&block) {
        Some(table) => (htree::is_intact(seed, &block, table), block.len()),
        None => (crc(seed, &block[..tail]) == le32(&block, block.len() - 4), tail),
    };
    if !is_intact {
        return Err(dir.corrupt("is a directory with a wrong checksum"));
    }
    Ok(block.slice(..end))
}

fn is_dots(name: &[u8]) -> bool {
    matches!(name, b"." | b"..")
}

fn entry_kind(code: u8) -> Option<Kind> {
    Some(match code {
        1 => Kind::File,
        2 => Kind::Directory,
        3 => Kind::CharDevice,
        4 => Kind::BlockDevice,
        5 => Kind::Fifo,
        6 => Kind::Socket,
        7 => Kind::Symlink,
        _ => return None,
    })
}
