//! Block groups, whose descriptors say where the inodes and bitmaps are.

use bytes::Bytes;

use super::{
    Filesystem,
    fields::{crc, crc_without, joined, le16, le32, to_usize},
};
use crate::{Error, Result};

const INODE_UNINIT: u16 = 0x1;
const BLOCK_UNINIT: u16 = 0x2;
const CHECKSUM: usize = 0x1E;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub block_bitmap: u64,
    pub inode_bitmap: u64,
    pub inode_table: u64,
    /// How many slots of the table have ever been used. The rest may hold anything.
    pub initialized_inodes: u32,
    /// If not, the bitmap may hold anything, and no file has a block in the group.
    pub has_block_bitmap: bool,
}

impl Filesystem {
    pub fn group(&self, number: u32) -> Result<Group> {
        let superblock = self.superblock();
        let corrupt = |what| Error::Corrupt(format!("block group {number} {what}"));
        if number >= superblock.group_count {
            return Err(corrupt("does not exist"));
        }
        let block = self.block(superblock.descriptor_block(number))?;
        let offset = u64::from(number) * superblock.descriptor_size % superblock.block_size;
        let raw = &block[to_usize(offset)..][..to_usize(superblock.descriptor_size)];
        if let Some(seed) = superblock.checksum_seed {
            let checksum = crc_without::<2>(crc(seed, &number.to_le_bytes()), raw, CHECKSUM);
            if checksum & 0xFFFF != u32::from(le16(raw, CHECKSUM)) {
                return Err(corrupt("has a wrong checksum"));
            }
        }

        let (flags, unused) = if superblock.has_lazy_groups() {
            (le16(raw, 0x12), (u32::from(le16(raw, 0x32)) << 16) | u32::from(le16(raw, 0x1C)))
        } else {
            (0, 0)
        };
        let used = superblock.inodes_per_group.saturating_sub(unused);
        let [block_bitmap, inode_bitmap, inode_table] =
            [0x0, 0x4, 0x8].map(|field| joined(le32(raw, 0x20 + field), le32(raw, field)));
        if block_bitmap.max(inode_bitmap).max(inode_table) >= superblock.block_count {
            return Err(corrupt("lies outside the filesystem"));
        }
        Ok(Group {
            block_bitmap,
            inode_bitmap,
            inode_table,
            initialized_inodes: if flags & INODE_UNINIT == 0 { used } else { 0 },
            has_block_bitmap: flags & BLOCK_UNINIT == 0,
        })
    }

    /// One bit for each of a group's blocks, set if it is in use. Nothing means that no file has
    /// ever had a block there.
    pub fn block_bitmap(&self, number: u32) -> Result<Option<Bytes>> {
        if self.superblock().blocks_per_cluster > 1 {
            return Err(Error::Unsupported("the filesystem has `bigalloc` clusters".into()));
        }
        let group = self.group(number)?;
        group.has_block_bitmap.then(|| self.block(group.block_bitmap)).transpose()
    }
}
