//! The filesystem's geometry and features.

use std::ops::Range;

use super::{
    device::Device,
    fields::{array, crc, joined, le16, le32, to_usize},
};
use crate::{Error, Image, Result};

const OFFSET: u64 = 1024;
const BYTES: usize = 1024;
const MAGIC: u16 = 0xEF53;
/// A kernel mounts no filesystem whose blocks are larger than its pages.
const MAX_BLOCK_BYTES: usize = 4096;

const COMPAT_HAS_JOURNAL: u32 = 0x4;
const COMPAT_DIR_INDEX: u32 = 0x20;
const COMPAT_SPARSE_SUPER2: u32 = 0x200;

const RO_COMPAT_SPARSE_SUPER: u32 = 0x1;
const RO_COMPAT_GDT_CSUM: u32 = 0x10;
const RO_COMPAT_BIGALLOC: u32 = 0x200;
const RO_COMPAT_METADATA_CSUM: u32 = 0x400;

const INCOMPAT_FILETYPE: u32 = 0x2;
const INCOMPAT_RECOVER: u32 = 0x4;
const INCOMPAT_META_BG: u32 = 0x10;
const INCOMPAT_64BIT: u32 = 0x80;
const INCOMPAT_CSUM_SEED: u32 = 0x2000;
const INCOMPAT_LARGEDIR: u32 = 0x4000;
/// Those above, and `extent`, `mmp`, `flex_bg`, `ea_inode`, `inline_data`, `encrypt` and
/// `casefold`, which either do not concern a reader or are marked on each inode that uses them.
const INCOMPAT_KNOWN: u32 = 0x3_E7D6;

#[derive(Clone, Debug)]
pub struct Superblock {
    pub block_size: u64,
    pub block_count: u64,
    pub group_count: u32,
    pub inode_count: u32,
    pub inodes_per_group: u32,
    pub inode_size: u64,
    /// The inodes below this one are reserved. The root is among them.
    pub first_inode: u32,
    pub uuid: [u8; 16],
    /// Zero if there is none, as is the next.
    pub journal_inode: u32,
    pub orphan_file_inode: u32,
    pub first_data_block: u64,
    pub blocks_per_group: u64,
    /// A bit of a block bitmap stands for this many blocks.
    pub(super) blocks_per_cluster: u64,
    pub(super) descriptor_size: u64,
    /// Absent if metadata has no checksums.
    pub(super) checksum_seed: Option<u32>,
    pub(super) hash_seed: [u8; 16],
    pub(super) has_unsigned_hash: bool,
    pub(super) was_unmounted: bool,
    /// Room for the table of descriptors to grow into.
    reserved_descriptor_blocks: u64,
    first_meta_group: u64,
    backup_groups: [u32; 2],
    compat: u32,
    incompat: u32,
    ro_compat: u32,
}

impl Superblock {
    /// Reads it in place. That copy may be torn, so its checksum waits for [`Self::reread`].
    pub(super) fn read(image: &dyn Image) -> Result<Self> {
        let mut start = [0; MAX_BLOCK_BYTES];
        check(image.size() >= start.len() as u64, "disk size")?;
        image.read_exact_at(&mut start, 0)?;
        Self::parse(&start[to_usize(OFFSET)..][..BYTES])
    }

    /// Reads it again through the journal.
    pub(super) fn reread(&self, device: &Device) -> Result<Self> {
        let block = device.cached_block(OFFSET / self.block_size)?;
        let raw = &block[to_usize(OFFSET % self.block_size)..][..BYTES];
        let new = Self::parse(raw)?;
        let is_intact = crc(!0, &raw[..BYTES - 4]) == le32(raw, BYTES - 4);
        check(new.checksum_seed.is_none() || is_intact, "checksum")?;
        check(new.block_size == self.block_size, "block size")?;
        check(new.block_count <= device.block_count(), "block count")?;
        Ok(new)
    }

    fn parse(raw: &[u8]) -> Result<Self> {
        if le16(raw, 0x38) != MAGIC {
            return Err(Error::Corrupt("the disk has no ext4 superblock".into()));
        }
        let (compat, incompat, ro_compat) = (le32(raw, 0x5C), le32(raw, 0x60), le32(raw, 0x64));
        if let unknown @ 1.. = incompat & !INCOMPAT_KNOWN {
            return Err(Error::Unsupported(format!("the filesystem has features {unknown:#x}")));
        }
        let block_shift = le32(raw, 0x18);
        check(block_shift <= 2, "block size")?;
        let block_size = 1024_u64 << block_shift;
        let cluster_shift =
            if ro_compat & RO_COMPAT_BIGALLOC == 0 { block_shift } else { le32(raw, 0x1C) };
        check((block_shift..=20).contains(&cluster_shift), "cluster size")?;
        let blocks_per_cluster = 1_u64 << (cluster_shift - block_shift);

        let is_64_bit = incompat & INCOMPAT_64BIT != 0;
        let block_count = joined(if is_64_bit { le32(raw, 0x150) } else { 0 }, le32(raw, 0x4));
        let first_data_block = u64::from(le32(raw, 0x14));
        check(first_data_block <= 1 && first_data_block < block_count, "first block")?;
        check(block_count < 1 << 48, "block count")?;

        // One block holds each bitmap of a group.
        let (blocks_per_group, inodes_per_group) = (u64::from(le32(raw, 0x20)), le32(raw, 0x28));
        let bits = block_size * 8;
        check((8..=bits * blocks_per_cluster).contains(&blocks_per_group), "group size")?;
        check((1..=bits).contains(&u64::from(inodes_per_group)), "group size")?;
        let inode_count = le32(raw, 0x0);
        let group_count = inode_count / inodes_per_group;
        let groups_of_blocks = (block_count - first_data_block).div_ceil(blocks_per_group);
        check(inode_count.is_multiple_of(inodes_per_group), "inode count")?;
        check(u64::from(group_count) == groups_of_blocks, "inode count")?;

        let is_original = le32(raw, 0x4C) == 0;
        let (first_inode, inode_size) =
            if is_original { (11, 128) } else { (le32(raw, 0x54), u64::from(le16(raw, 0x58))) };
        check(first_inode >= 11, "first inode")?;
        let fits =
            |size: u64, least| size.is_power_of_two() && (least..=block_size).contains(&size);
        check(fits(inode_size, 128), "inode size")?;
        check(u64::from(inode_count) * inode_size <= block_count * block_size, "inode count")?;
        let descriptor_size = if is_64_bit { u64::from(le16(raw, 0xFE)) } else { 32 };
        check(fits(descriptor_size, if is_64_bit { 64 } else { 32 }), "descriptor size")?;

        let uuid: [u8; 16] = array(raw, 0x68);
        let seed =
            if incompat & INCOMPAT_CSUM_SEED == 0 { crc(!0, &uuid) } else { le32(raw, 0x270) };
        Ok(Self {
            block_size,
            block_count,
            group_count,
            inode_count,
            inodes_per_group,
            inode_size,
            first_inode,
            uuid,
            journal_inode: le32(raw, 0xE0),
            orphan_file_inode: le32(raw, 0x280),
            first_data_block,
            blocks_per_group,
            blocks_per_cluster,
            descriptor_size,
            checksum_seed: (ro_compat & RO_COMPAT_METADATA_CSUM != 0).then_some(seed),
            hash_seed: array(raw, 0xEC),
            has_unsigned_hash: le32(raw, 0x160) & 0x2 != 0,
            was_unmounted: le16(raw, 0x3A) & 0x1 != 0,
            reserved_descriptor_blocks: le16(raw, 0xCE).into(),
            first_meta_group: le32(raw, 0x104).into(),
            backup_groups: [le32(raw, 0x24C), le32(raw, 0x250)],
            compat,
            incompat,
            ro_compat,
        })
    }

    /// The block that holds a group's descriptor.
    pub fn descriptor_block(&self, group: u32) -> u64 {
        let per_block = self.block_size / self.descriptor_size;
        let index = u64::from(group) / per_block;
        if self.incompat & INCOMPAT_META_BG == 0 || index < self.first_meta_group.max(1) {
            return OFFSET / self.block_size + 1 + index;
        }
        // A filesystem that outgrew its table keeps each further block in the first group that the
        // block describes.
        let home = index * per_block;
        self.first_data_block + home * self.blocks_per_group + u64::from(self.has_backup(home))
    }

    /// The blocks at a group's start that hold the superblock and descriptors, or copies of them.
    pub fn header_blocks(&self, group: u32) -> Range<u64> {
        let (group, per_block) = (u64::from(group), self.block_size / self.descriptor_size);
        let has_meta_groups = self.incompat & INCOMPAT_META_BG != 0;
        let descriptors = if has_meta_groups && group / per_block >= self.first_meta_group {
            u64::from([0, 1, per_block - 1].contains(&(group % per_block)))
        } else if !self.has_backup(group) {
            0
        } else if has_meta_groups {
            self.first_meta_group + self.reserved_descriptor_blocks
        } else {
            u64::from(self.group_count).div_ceil(per_block) + self.reserved_descriptor_blocks
        };
        let start = self.first_data_block + group * self.blocks_per_group;
        start..start + u64::from(self.has_backup(group)) + descriptors
    }

    /// Whether a group begins with the superblock or a copy of it.
    fn has_backup(&self, group: u64) -> bool {
        if group == 0 {
            return true;
        } else if self.compat & COMPAT_SPARSE_SUPER2 != 0 {
            return self.backup_groups.map(u64::from).contains(&group);
        }
        let is_power = |base: u64| base.pow(group.ilog(base)) == group;
        self.ro_compat & RO_COMPAT_SPARSE_SUPER == 0 || [3, 5, 7].into_iter().any(is_power)
    }

    pub(super) fn has_journal(&self) -> bool {
        self.compat & COMPAT_HAS_JOURNAL != 0
    }

    pub(super) fn needs_recovery(&self) -> bool {
        self.incompat & INCOMPAT_RECOVER != 0
    }

    pub(super) fn has_directory_indexes(&self) -> bool {
        self.compat & COMPAT_DIR_INDEX != 0
    }

    pub(super) fn has_large_directories(&self) -> bool {
        self.incompat & INCOMPAT_LARGEDIR != 0
    }

    pub(super) fn has_kinds_in_entries(&self) -> bool {
        self.incompat & INCOMPAT_FILETYPE != 0
    }

    /// Whether a descriptor says how much of its group has never been written.
    pub(super) fn has_lazy_groups(&self) -> bool {
        self.ro_compat & (RO_COMPAT_GDT_CSUM | RO_COMPAT_METADATA_CSUM) != 0
    }
}

fn check(is_valid: bool, field: &str) -> Result<()> {
    if is_valid {
        Ok(())
    } else {
        Err(Error::Corrupt(format!("the superblock's {field} is wrong")))
    }
}
