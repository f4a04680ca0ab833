//! Finding the frames that hold some pages.

use super::{Level, Node, rebased, slot_pages};
use crate::Result;
use crate::chunk::FrameRef;
use crate::extent::{Extent, Pages, within, without};
use crate::fetch::Reader;

/// A node to read, and the pages to look up in it.
struct Visit {
    node: FrameRef,
    highest: Level,
    /// The image's page at which the node starts.
    start: u64,
    /// Counted from `start`.
    wanted: Vec<Pages>,
}

/// The extents that hold data within `wanted`, in order. All other pages are zeros.
///
/// It loads only the nodes that it needs, and those of one depth together.
pub(crate) async fn lookup(
    reader: &Reader,
    root: Option<&FrameRef>,
    wanted: Vec<Pages>,
) -> Result<Vec<Extent>> {
    let mut visits = Vec::from_iter(Visit::of_root(root, wanted));
    let mut found = Vec::new();
    while !visits.is_empty() {
        let nodes = reader.nodes(visits.iter().map(|visit| visit.node.clone()).collect()).await?;
        for visit in std::mem::take(&mut visits) {
            visit.search(&nodes[&visit.node], &mut found, &mut visits)?;
        }
    }
    found.sort_by_key(|extent| extent.pages.start);
    Ok(found)
}

/// Like [`lookup`], if every node that it needs is in memory.
pub(crate) fn lookup_cached(
    reader: &Reader,
    root: Option<&FrameRef>,
    wanted: Vec<Pages>,
) -> Option<Vec<Extent>> {
    let mut visits = Vec::from_iter(Visit::of_root(root, wanted));
    let mut found = Vec::new();
    while let Some(visit) = visits.pop() {
        let node = reader.cached_node(&visit.node)?;
        visit.search(&node, &mut found, &mut visits).ok()?;
    }
    found.sort_by_key(|extent| extent.pages.start);
    Some(found)
}

impl Visit {
    fn of_root(root: Option<&FrameRef>, wanted: Vec<Pages>) -> Option<Self> {
        let root = root.filter(|_| !wanted.is_empty())?;
        Some(Self { node: root.clone(), highest: Level::TOP, start: 0, wanted })
    }

    /// Adds the node's own extents to `found`, and the children that hold the rest to `next`.
    fn search(&self, node: &Node, found: &mut Vec<Extent>, next: &mut Vec<Self>) -> Result<()> {
        node.check_level(self.highest, &self.node)?;
        let here = self.wanted.iter().flat_map(|pages| within(&node.extents, pages.clone()));
        let data = here.filter(|extent| extent.data.is_some());
        found.extend(data.map(|extent| rebased(extent, self.start, 0)));

        let Some(below) = node.level.below() else { return Ok(()) };
        let open = without(&self.wanted, &node.extents);
        for (&slot, child) in &node.children {
            let span = slot_pages(slot, below);
            let wanted: Vec<_> = within(&open, span.clone())
                .map(|pages| pages.start - span.start..pages.end - span.start)
                .collect();
            if !wanted.is_empty() {
                let start = self.start + span.start;
                next.push(Self { node: child.clone(), highest: below, start, wanted });
            }
        }
        Ok(())
    }
}
