//! The copy-on-write tree from an image's pages to frames.
//!
//! The tree's shape is fixed: a leaf spans 1024 pages, and any other node has 16 slots, each with
//! the span of the level below. Every node may hold extents, which override its children for the
//! same pages. That keeps scattered changes cheap. Rewriting a leaf for each lone page would cost
//! more than the page, so changes wait in an upper node until enough of them share a slot.

#[cfg(test)]
mod costs;
mod difference;
pub(crate) mod encoding;
mod lookup;
mod update;

use std::collections::BTreeMap;

pub(crate) use difference::difference;
pub(crate) use encoding::{decode_root, encode_root};
pub(crate) use lookup::{lookup, lookup_cached};
pub(crate) use update::update;

use crate::chunk::FrameRef;
use crate::extent::{Extent, Pages, Run};
use crate::{Damage, Result};

const LEAF_PAGES: u64 = 1024;
const SLOTS: u64 = 16;

/// A node's height above the leaves.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Level(u32);

impl Level {
    pub const TOP: Self = Self(6);

    /// The lowest level that spans so many pages.
    fn spanning(pages: u64) -> Self {
        (0..Self::TOP.0).map(Self).find(|level| level.pages() >= pages).unwrap_or(Self::TOP)
    }

    pub const fn pages(self) -> u64 {
        LEAF_PAGES * SLOTS.pow(self.0)
    }

    fn below(self) -> Option<Self> {
        self.0.checked_sub(1).map(Self)
    }
}

/// A node of the tree. Pages are counted from its own start, and those that it does not cover are
/// zeros.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Node {
    level: Level,
    extents: Vec<Extent>,
    /// By slot. A child of less than the level below spans only the start of its slot.
    children: BTreeMap<u64, FrameRef>,
}

impl Node {
    fn empty(level: Level) -> Self {
        Self { level, extents: Vec::new(), children: BTreeMap::new() }
    }

    /// Every frame that the node refers to, some of them more than once.
    pub fn frames(&self) -> impl Iterator<Item = &FrameRef> {
        let data = self.extents.iter().filter_map(|extent| extent.data.as_ref());
        data.map(|data| &data.frame).chain(self.children.values())
    }

    /// Roughly the memory that it holds.
    pub fn weight(&self) -> u64 {
        (size_of::<Self>() + (self.extents.len() + self.children.len()) * size_of::<Extent>())
            as u64
    }

    /// Refuses a node that is not below its parent, which is what bounds the tree's depth.
    fn check_level(&self, highest: Level, frame: &FrameRef) -> Result<()> {
        if self.level > highest {
            return Err(frame.damaged(Damage::Malformed("a node is too high for its place")));
        }
        Ok(())
    }
}

fn slot_pages(slot: u64, below: Level) -> Pages {
    slot * below.pages()..(slot + 1) * below.pages()
}

/// The same extent, counted from `to` in place of `from`.
fn rebased(extent: Extent, from: u64, to: u64) -> Extent {
    let start = extent.pages.start + from - to;
    Extent { pages: start..start + extent.page_count(), ..extent }
}
