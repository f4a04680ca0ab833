//! Inodes.

use bytes::Bytes;

use super::{
    Filesystem, ROOT, Superblock,
    fields::{byte, crc, joined, le16, le32, to_usize},
};
use crate::{Error, Result};

const FLAG_ENCRYPTED: u32 = 0x800;
const FLAG_INDEXED: u32 = 0x1000;
const FLAG_EXTENTS: u32 = 0x8_0000;
const FLAG_INLINE_DATA: u32 = 0x1000_0000;
const FLAG_CASEFOLD: u32 = 0x4000_0000;

/// Every inode has this much, and then says how much more it has.
const BASE_BYTES: usize = 128;
const LINKS: usize = 0x1A;
const BLOCK_FIELD: usize = 0x28;
pub(super) const BLOCK_FIELD_BYTES: usize = 60;
const CHECKSUM_LOW: usize = 0x7C;
const CHECKSUM_HIGH: usize = 0x82;

#[derive(Clone, Debug)]
pub struct Inode {
    pub number: u32,
    pub kind: Kind,
    /// The permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub links: u16,
    pub generation: u32,
    pub flags: u32,
    pub modified: Time,
    pub changed: Time,
    /// A device's major and minor numbers, and zeros for anything else.
    pub device: (u32, u32),
    /// The block that holds more extended attributes, or zero.
    pub attribute_block: u64,
    /// The inode's whole slot in its table.
    pub raw: Bytes,
    /// Seeds the checksums of the blocks that the inode owns.
    pub(super) checksum_seed: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    CharDevice,
    BlockDevice,
    Fifo,
    Socket,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Filesystem {
    /// An inode that something refers to, and that must therefore be in use.
    pub fn inode(&self, number: u32) -> Result<Inode> {
        self.inode_if_used(number)?.ok_or_else(|| corrupt(number, "is not in use"))
    }

    /// An orphan counts as unused, although a process may still have had it open.
    pub fn inode_if_used(&self, number: u32) -> Result<Option<Inode>> {
        match self.slot(number)? {
            Some(raw) if le16(&raw, LINKS) > 0 => Inode::parse(number, &raw, self.superblock()),
            _ => Ok(None),
        }
    }

    /// An inode that has no link but still owns its blocks, because a process had it open.
    pub fn orphan(&self, number: u32) -> Result<Option<Inode>> {
        let Some(raw) = self.slot(number)?.filter(|raw| le16(raw, LINKS) == 0) else {
            return Ok(None);
        };
        let per_group = self.superblock().inodes_per_group;
        let bitmap = self.block(self.group((number - 1) / per_group)?.inode_bitmap)?;
        let bit = ((number - 1) % per_group) as usize;
        if byte(&bitmap, bit / 8) & (1 << (bit % 8)) == 0 {
            return Ok(None);
        }
        Inode::parse(number, &raw, self.superblock())
    }

    /// An inode's bytes, unless its slot has never been written.
    fn slot(&self, number: u32) -> Result<Option<Bytes>> {
        let superblock = self.superblock();
        if !(1..=superblock.inode_count).contains(&number) {
            return Ok(None);
        }
        let group = self.group((number - 1) / superblock.inodes_per_group)?;
        let slot = (number - 1) % superblock.inodes_per_group;
        if slot >= group.initialized_inodes {
            return Ok(None);
        }
        let offset = u64::from(slot) * superblock.inode_size;
        let block = self.block(group.inode_table + offset / superblock.block_size)?;
        let start = to_usize(offset % superblock.block_size);
        Ok(Some(block.slice(start..start + to_usize(superblock.inode_size))))
    }

    pub fn root(&self) -> Result<Inode> {
        let root = self.inode(ROOT)?;
        if root.kind == Kind::Directory { Ok(root) } else { Err(root.corrupt("is no directory")) }
    }
}

impl Inode {
    fn parse(number: u32, raw: &[u8], superblock: &Superblock) -> Result<Option<Self>> {
        let (mode, links, generation) = (le16(raw, 0x0), le16(raw, LINKS), le32(raw, 0x64));
        if mode == 0 {
            return Ok(None);
        }
        let Some(fields) = raw.get(..fields_end(raw)) else {
            return Err(corrupt(number, "is larger than its slot"));
        };
        let checksum_seed = (superblock.checksum_seed)
            .map(|seed| crc(crc(seed, &number.to_le_bytes()), &generation.to_le_bytes()));
        if checksum_seed.is_some_and(|seed| !is_intact(seed, raw)) {
            return Err(corrupt(number, "has a wrong checksum"));
        }
        let kind = match mode >> 12 {
            0o01 => Kind::Fifo,
            0o02 => Kind::CharDevice,
            0o04 => Kind::Directory,
            0o06 => Kind::BlockDevice,
            0o10 => Kind::File,
            0o12 => Kind::Symlink,
            0o14 => Kind::Socket,
            _ => return Err(corrupt(number, "is of no known kind")),
        };
        let has_long_size = kind == Kind::File || superblock.has_large_directories();
        let size = joined(if has_long_size { le32(raw, 0x6C) } else { 0 }, le32(raw, 0x4));
        if size > superblock.block_size << 32 {
            return Err(corrupt(number, "is larger than a file can be"));
        }
        let id = |high, low| (u32::from(le16(raw, high)) << 16) | u32::from(le16(raw, low));
        let is_device = matches!(kind, Kind::CharDevice | Kind::BlockDevice);
        Ok(Some(Self {
            number,
            kind,
            mode: u32::from(mode & 0o7777),
            uid: id(0x78, 0x2),
            gid: id(0x7A, 0x18),
            size,
            links,
            generation,
            flags: le32(raw, 0x20),
            modified: Time::parse(le32(fields, 0x10), le32(fields, 0x88)),
            changed: Time::parse(le32(fields, 0xC), le32(fields, 0x84)),
            device: if is_device { device_numbers(raw) } else { (0, 0) },
            attribute_block: joined(le16(raw, 0x76), le32(raw, 0x68)),
            raw: Bytes::copy_from_slice(raw),
            checksum_seed,
        }))
    }

    /// Whether the content is in the inode itself, as a short symlink's target is.
    pub fn is_inline(&self) -> bool {
        self.flags & FLAG_INLINE_DATA != 0
            || self.kind == Kind::Symlink && self.size < BLOCK_FIELD_BYTES as u64
    }

    /// The root of the extent tree or of the block map, or the start of inline content.
    pub fn block_field(&self) -> &[u8] {
        &self.raw[BLOCK_FIELD..][..BLOCK_FIELD_BYTES]
    }

    /// The rest of the slot, where extended attributes go.
    pub(super) fn spare_bytes(&self) -> Bytes {
        self.raw.slice(fields_end(&self.raw)..)
    }

    pub(super) fn has_blocks(&self) -> bool {
        matches!(self.kind, Kind::File | Kind::Directory | Kind::Symlink) && !self.is_inline()
    }

    pub(super) fn has_extents(&self) -> bool {
        self.flags & FLAG_EXTENTS != 0
    }

    /// Whether this directory has an index by the hashes of its names' own bytes.
    pub(super) fn has_plain_index(&self) -> bool {
        self.flags & (FLAG_INDEXED | FLAG_CASEFOLD) == FLAG_INDEXED && self.has_blocks()
    }

    pub(super) fn require_plaintext(&self) -> Result<()> {
        if self.flags & FLAG_ENCRYPTED == 0 {
            return Ok(());
        }
        Err(Error::Unsupported("it has encrypted content".into()))
    }

    pub(crate) fn corrupt(&self, what: &str) -> Error {
        corrupt(self.number, what)
    }
}

impl Time {
    /// The extra field's two low bits extend the seconds past 2038.
    fn parse(seconds: u32, extra: u32) -> Self {
        let seconds = i64::from(seconds.cast_signed()) + (i64::from(extra & 3) << 32);
        Self { seconds, nanoseconds: extra >> 2 }
    }
}

fn fields_end(raw: &[u8]) -> usize {
    BASE_BYTES + usize::from(le16(raw, BASE_BYTES))
}

fn is_intact(seed: u32, raw: &[u8]) -> bool {
    let has_high = fields_end(raw) >= CHECKSUM_HIGH + 2;
    let mut zeroed = raw.to_vec();
    zeroed[CHECKSUM_LOW..][..2].fill(0);
    if has_high {
        zeroed[CHECKSUM_HIGH..][..2].fill(0);
    }
    let checksum = crc(seed, &zeroed);
    checksum & 0xFFFF == u32::from(le16(raw, CHECKSUM_LOW))
        && (!has_high || checksum >> 16 == u32::from(le16(raw, CHECKSUM_HIGH)))
}

/// Numbers that fit a byte each are in the first word, and others in the second.
fn device_numbers(raw: &[u8]) -> (u32, u32) {
    match (le32(raw, BLOCK_FIELD), le32(raw, BLOCK_FIELD + 4)) {
        (0, wide) => ((wide >> 8) & 0xFFF, (wide & 0xFF) | ((wide >> 12) & 0xF_FF00)),
        (narrow, _) => ((narrow >> 8) & 0xFF, narrow & 0xFF),
    }
}

fn corrupt(number: u32, what: &str) -> Error {
    Error::Corrupt(format!("inode {number} {what}"))
}
