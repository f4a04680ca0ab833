//! The bytes of files and symlinks.

use super::{Filesystem, Inode, fields::to_usize, inode::BLOCK_FIELD_BYTES};
use crate::Result;

/// The most that one read asks of the image.
const RUN_BYTES: u64 = 1 << 20;

impl Filesystem {
    /// Fills `buffer` unless the file ends first, and returns how much it has filled. Holes and
    /// unwritten extents are zeros.
    pub fn read_at(&self, inode: &Inode, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        inode.require_plaintext()?;
        let length = buffer.len().min(to_usize(inode.size.saturating_sub(offset)));
        if length == 0 {
            return Ok(0);
        }
        let buffer = &mut buffer[..length];
        buffer.fill(0);
        if inode.is_inline() {
            let content = self.inline_content(inode)?;
            let rest = content.get(to_usize(offset)..).unwrap_or_default();
            let stored = rest.len().min(length);
            buffer[..stored].copy_from_slice(&rest[..stored]);
            return Ok(length);
        }

        let (block_size, end) = (self.block_size(), offset + length as u64);
        for extent in self.extents(inode, offset / block_size) {
            let extent = extent?;
            let from = offset.max(extent.logical * block_size);
            let to = end.min(extent.end() * block_size);
            if from < to && !extent.unwritten {
                let position = extent.physical * block_size + (from - extent.logical * block_size);
                let part = to_usize(from - offset)..to_usize(to - offset);
                self.read_bytes(position, &mut buffer[part])?;
            }
            if to == end {
                break;
            }
        }
        Ok(length)
    }

    /// A symlink's target, which is not empty and has no NUL.
    pub fn read_link(&self, inode: &Inode) -> Result<Vec<u8>> {
        let invalid = || inode.corrupt("is a symlink with an invalid target");
        if !(1..self.block_size()).contains(&inode.size) {
            return Err(invalid());
        }
        let mut target = vec![0; to_usize(inode.size)];
        self.spend(1)?;
        self.read_at(inode, 0, &mut target)?;
        if target.contains(&0) { Err(invalid()) } else { Ok(target) }
    }

    /// What does not fit the inode's block field goes on in an extended attribute.
    pub(super) fn inline_content(&self, inode: &Inode) -> Result<Vec<u8>> {
        let mut content = inode.block_field().to_vec();
        if inode.size > BLOCK_FIELD_BYTES as u64 {
            content.extend_from_slice(&self.inline_attribute(inode)?);
        }
        Ok(content)
    }

    /// Reads from any byte of the disk.
    fn read_bytes(&self, mut position: u64, mut buffer: &mut [u8]) -> Result<()> {
        let block_size = self.block_size();
        while !buffer.is_empty() {
            let (first, skip) = (position / block_size, position % block_size);
            let count = (buffer.len() as u64).min(RUN_BYTES - skip);
            let (part, rest) = buffer.split_at_mut(to_usize(count));
            if skip == 0 && count.is_multiple_of(block_size) {
                self.read_blocks(first, part)?;
            } else {
                let mut blocks = vec![0; to_usize((skip + count).next_multiple_of(block_size))];
                self.read_blocks(first, &mut blocks)?;
                part.copy_from_slice(&blocks[to_usize(skip)..to_usize(skip + count)]);
            }
            (position, buffer) = (position + count, rest);
        }
        Ok(())
    }
}
