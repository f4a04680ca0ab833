//! Finding the frames that hold some pages.

use super::{Level, rebased, slot_pages};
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
    let root = root.filter(|_| !wanted.is_empty());
    let first =
        root.map(|root| Visit { node: root.clone(), highest: Level::TOP, start: 0, wanted });
    let mut visits = Vec::from_iter(first);
    let mut found = Vec::new();

    while !visits.is_empty() {
        let nodes = reader.nodes(visits.iter().map(|visit| visit.node.clone()).collect()).await?;
        for visit in std::mem::take(&mut visits) {
            let node = &nodes[&visit.node];
            node.check_level(visit.highest, &visit.node)?;
            let here = visit.wanted.iter().flat_map(|pages| within(&node.extents, pages.clone()));
            let data = here.filter(|extent| extent.data.is_some());
            found.extend(data.map(|extent| rebased(extent, visit.start, 0)));

            let Some(below) = node.level.below() else { continue };
            let open = without(&visit.wanted, &node.extents);
            for (&slot, child) in &node.children {
                let span = slot_pages(slot, below);
                let wanted: Vec<_> = within(&open, span.clone())
                    .map(|pages| pages.start - span.start..pages.end - span.start)
                    .collect();
                if !wanted.is_empty() {
                    let start = visit.start + span.start;
                    visits.push(Visit { node: child.clone(), highest: below, start, wanted });
                }
            }
        }
    }
    found.sort_by_key(|extent| extent.pages.start);
    Ok(found)
}
