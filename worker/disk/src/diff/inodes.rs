//! Finds the inodes that may have changed, from the blocks that did.
//!
//! An inode has changed only if its slot in the inode table has, or one of its blocks. The slots
//! are found by arithmetic, but nothing on the disk says who owns a block. A write nearly always
//! changes its file's slot too, and yet not if it goes through a mapping or to the device, or if
//! the guest crashes before the slot is written. So that is checked, not assumed: on the earlier
//! disk, each changed block must be free, hold the filesystem's own records, or belong to an inode
//! whose slot has changed. If one is left over whose bytes really differ, there is no answer.

use std::ops::Range;

use super::{
    pair::{DiskPair, same_attributes},
    ranges::Ranges,
};
use crate::{
    Result,
    ext4::{Inode, ROOT},
};

/// Past either of these, walking both trees is no slower, and a walk can stop at a page's end.
const MAX_INODES: usize = 20_000;
const MAX_COMPARED_BLOCKS: u32 = 16_384;
/// Bounds memory. A block that goes unexplained is compared, so the answer stays right.
const MAX_EXPLAINED_RANGES: usize = 1 << 20;

/// The inodes of the earlier disk that may differ on the later one in more than their times, or
/// `None` if the blocks do not tell.
pub fn changed_inodes(pair: &DiskPair) -> Result<Option<Vec<Inode>>> {
    let (from, to) = (pair.from.superblock(), pair.to.superblock());
    let comparable = from.block_size == to.block_size
        && from.inode_size == to.inode_size
        && from.inodes_per_group == to.inodes_per_group
        && from.group_count <= to.group_count
        // Only a whole replay of the journal makes the bitmaps and link counts agree with the rest.
        && from.journal_inode != 0
        && pair.from.may_be_behind().is_none();
    if !comparable {
        return Ok(None);
    }
    let blocks = pair.changed.within(0..from.block_count * from.block_size);
    let blocks = blocks.map(|it| it.start / from.block_size..it.end.div_ceil(from.block_size));
    let mut scan =
        Scan { pair, blocks: blocks.collect(), explained: vec![], inodes: vec![], compared: 0 };
    for group in 0..from.group_count {
        if !scan.compare_group(group)? {
            return Ok(None);
        }
    }
    for number in [from.journal_inode, from.orphan_file_inode] {
        if number != 0 {
            scan.explain_blocks_of(&pair.from.inode(number)?)?;
        }
    }
    Ok(scan.rest_is_free_or_equal()?.then_some(scan.inodes))
}

/// A method that returns `false` has found that the scan cannot give an answer.
struct Scan<'a> {
    pair: &'a DiskPair<'a>,
    /// The changed blocks.
    blocks: Ranges,
    /// Blocks whose change can affect no inode but those in `inodes`.
    explained: Vec<Range<u64>>,
    inodes: Vec<Inode>,
    /// How many blocks were read from both disks.
    compared: u32,
}

impl Scan<'_> {
    fn compare_group(&mut self, number: u32) -> Result<bool> {
        let DiskPair { from, to, .. } = self.pair;
        let (layout, old, new) = (from.superblock(), from.group(number)?, to.group(number)?);
        if old.inode_table != new.inode_table || old.initialized_inodes > new.initialized_inodes {
            return Ok(false);
        }
        let slots_per_block = layout.block_size / layout.inode_size;
        let table = |slots: u32| {
            old.inode_table..old.inode_table + u64::from(slots).div_ceil(slots_per_block)
        };
        self.explain(layout.header_blocks(number));
        self.explain(old.block_bitmap..old.block_bitmap + 1);
        self.explain(old.inode_bitmap..old.inode_bitmap + 1);
        self.explain(table(layout.inodes_per_group));

        let slot_size = usize::try_from(layout.inode_size).expect("a slot fits in a block");
        let changed = Vec::from_iter(self.blocks.within(table(old.initialized_inodes)));
        for block in changed.into_iter().flatten() {
            if !self.may_compare_block() {
                return Ok(false);
            }
            let (before, after) = (from.block(block)?, to.block(block)?);
            let first = u64::from(number) * u64::from(layout.inodes_per_group)
                + (block - old.inode_table) * slots_per_block
                + 1;
            let slots = before.chunks(slot_size).zip(after.chunks(slot_size));
            for (inode, _) in (first..).zip(slots).filter(|(_, (before, after))| before != after) {
                let Ok(inode) = u32::try_from(inode) else { return Ok(false) };
                self.compare_inode(inode)?;
            }
        }
        Ok(self.inodes.len() <= MAX_INODES)
    }

    fn compare_inode(&mut self, number: u32) -> Result<()> {
        let Some(old) = self.pair.from.inode_if_used(number)? else {
            // It had no name, so it can be reached only through a directory that has changed. It
            // still had blocks if it was deleted while open.
            return self.pair.from.orphan(number)?.map_or(Ok(()), |it| self.explain_blocks_of(&it));
        };
        self.explain_blocks_of(&old)?;
        if number != ROOT && number < self.pair.from.superblock().first_inode {
            return Ok(());
        }
        match self.pair.to.inode_if_used(number)? {
            Some(new) if same_attributes(&old, &new) && self.pair.same_storage(&old, &new)? => {}
            _ => self.inodes.push(old),
        }
        Ok(())
    }

    fn explain_blocks_of(&mut self, inode: &Inode) -> Result<()> {
        for extent in self.pair.from.extents(inode, 0) {
            let extent = extent?;
            self.pair.budget.spend_record()?;
            self.explain(extent.physical..extent.physical + extent.length);
        }
        for block in self.pair.from.mapping_blocks(inode)? {
            self.pair.budget.spend_record()?;
            self.explain(block..block + 1);
        }
        if inode.attribute_block != 0 {
            self.explain(inode.attribute_block..inode.attribute_block + 1);
        }
        Ok(())
    }

    fn explain(&mut self, blocks: Range<u64>) {
        if self.explained.len() < MAX_EXPLAINED_RANGES && self.blocks.overlaps(blocks.clone()) {
            self.explained.push(blocks);
        }
    }

    /// Blocks with equal bytes count as changed when the store has moved them, for example.
    fn rest_is_free_or_equal(&mut self) -> Result<bool> {
        let DiskPair { from, to, .. } = self.pair;
        let layout = from.superblock();
        let rest = self.blocks.without(&self.explained.drain(..).collect());
        for group in 0..layout.group_count {
            let first = layout.first_data_block + u64::from(group) * layout.blocks_per_group;
            let span = first..first + layout.blocks_per_group;
            if !rest.overlaps(span.clone()) {
                continue;
            }
            let Some(bitmap) = from.block_bitmap(group)? else { continue };
            for block in rest.within(span).flatten() {
                let bit = usize::try_from(block - first).expect("a bitmap fits in a block");
                let is_free = bitmap.get(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 0);
                if !is_free
                    && (!self.may_compare_block() || from.block(block)? != to.block(block)?)
                {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn may_compare_block(&mut self) -> bool {
        self.compared += 1;
        self.compared <= MAX_COMPARED_BLOCKS
    }
}
