//! Extended attributes, which are in the inode's spare bytes and in one more block.

use bytes::Bytes;

use super::{
    Filesystem, Inode,
    fields::{byte, crc, crc_without, le16, le32, to_usize},
};
use crate::Result;

const MAGIC: u32 = 0xEA02_0000;
const BLOCK_HEADER_BYTES: usize = 32;
const BLOCK_CHECKSUM: usize = 16;
const ENTRY_HEADER_BYTES: usize = 16;
const MAX_VALUE_BYTES: usize = 64 << 10;
/// Marks an inode whose content is the value of an attribute.
const FLAG_VALUE_INODE: u32 = 0x20_0000;
/// Holds inline content. The kernel does not show it.
const INLINE_NAME: &[u8] = b"system.data";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attribute {
    /// With its namespace, as in `user.origin`.
    pub name: Vec<u8>,
    pub value: Bytes,
}

impl Filesystem {
    /// An inode's attributes, by name.
    pub fn attributes(&self, inode: &Inode) -> Result<Vec<Attribute>> {
        let mut attributes = self.attributes_in_inode(inode)?;
        attributes.extend(self.attributes_in_block(inode)?);
        attributes.retain(|attribute| attribute.name != INLINE_NAME);
        attributes.sort();
        Ok(attributes)
    }

    pub(super) fn inline_attribute(&self, inode: &Inode) -> Result<Bytes> {
        let mut attributes = self.attributes_in_inode(inode)?.into_iter();
        let found = attributes.find(|attribute| attribute.name == INLINE_NAME);
        Ok(found.ok_or_else(|| inode.corrupt("has lost its inline content"))?.value)
    }

    fn attributes_in_inode(&self, inode: &Inode) -> Result<Vec<Attribute>> {
        let spare = inode.spare_bytes();
        if le32(&spare, 0) != MAGIC {
            return Ok(Vec::new());
        }
        self.parse_attributes(inode, &spare.slice(4..), 0)
    }

    fn attributes_in_block(&self, inode: &Inode) -> Result<Vec<Attribute>> {
        let number @ 1.. = inode.attribute_block else { return Ok(Vec::new()) };
        let block = self.block(number)?;
        // Inodes may share the block, so its number seeds its checksum.
        let is_intact = self.superblock().checksum_seed.is_none_or(|seed| {
            let seed = crc(seed, &number.to_le_bytes());
            crc_without::<4>(seed, &block, BLOCK_CHECKSUM) == le32(&block, BLOCK_CHECKSUM)
        });
        if le32(&block, 0) != MAGIC || !is_intact {
            return Err(inode.corrupt("has an invalid block of attributes"));
        }
        self.parse_attributes(inode, &block, BLOCK_HEADER_BYTES)
    }

    /// The entries begin at `offset`, and say where in `area` their values are.
    fn parse_attributes(
        &self,
        inode: &Inode,
        area: &Bytes,
        mut offset: usize,
    ) -> Result<Vec<Attribute>> {
        let invalid = || inode.corrupt("has an invalid attribute");
        let mut attributes = Vec::new();
        while le32(area, offset) != 0 {
            let entry = &area[offset..];
            let name_end = ENTRY_HEADER_BYTES + usize::from(byte(entry, 0));
            let name = entry.get(ENTRY_HEADER_BYTES..name_end).ok_or_else(invalid)?;
            let (start, size) = (usize::from(le16(entry, 2)), to_usize(le32(entry, 8).into()));
            let value = match le32(entry, 4) {
                _ if size == 0 => Bytes::new(),
                0 if start + size <= area.len() => area.slice(start..start + size),
                holder @ 1.. if size <= MAX_VALUE_BYTES => self.value_in_inode(holder, size)?,
                _ => return Err(invalid()),
            };
            if let Some(prefix) = prefix(byte(entry, 1)) {
                attributes.push(Attribute { name: [prefix.as_bytes(), name].concat(), value });
            }
            offset += name_end.next_multiple_of(4);
        }
        Ok(attributes)
    }

    fn value_in_inode(&self, number: u32, size: usize) -> Result<Bytes> {
        let holder = self.inode(number)?;
        // Inline content would lead back here, through the holder's own attributes.
        if holder.flags & FLAG_VALUE_INODE == 0 || holder.is_inline() || holder.size != size as u64
        {
            return Err(holder.corrupt("is not an attribute's value"));
        }
        self.spend(holder.size.div_ceil(self.block_size()))?;
        let mut value = vec![0; size];
        self.read_at(&holder, 0, &mut value)?;
        Ok(value.into())
    }
}

/// An entry stores its namespace as a number.
fn prefix(namespace: u8) -> Option<&'static str> {
    Some(match namespace {
        1 => "user.",
        2 => "system.posix_acl_access",
        3 => "system.posix_acl_default",
        4 => "trusted.",
        6 => "security.",
        7 => "system.",
        _ => return None,
    })
}
