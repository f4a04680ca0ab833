//! Writing the tree of a new image, which shares every node that it can with its parent's.

use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt};

use super::{Level, Node, SLOTS, rebased, slot_pages};
use crate::chunk::{Compressor, Content, FrameRef};
use crate::extent::{Extent, Run, overlay, within};
use crate::fetch::Reader;
use crate::packer::Packer;
use crate::{Result, compute};

/// How many pages must wait above a slot before its child is rewritten.
///
/// With 64, a node of any level holds at most 1024 extents, some 6 KiB, and rewriting it is paid
/// for by 256 KiB of changed pages. Readers do not depend on this number.
const PUSH_DOWN_PAGES: u64 = 64;
/// Encoding this many extents is quicker than handing them to another thread.
const FEW_EXTENTS: usize = 256;

/// Lays `changes` over the tree at `root`, in an image of `pages` pages, and returns the new root.
pub(crate) async fn update(
    reader: &Reader,
    packer: &Packer,
    root: Option<&FrameRef>,
    pages: u64,
    changes: Vec<Extent>,
) -> Result<Option<FrameRef>> {
    if changes.is_empty() {
        return Ok(root.cloned());
    }
    let nodes = reader.nodes(root.into_iter().cloned().collect()).await?;
    let node = editable(nodes.iter().next(), Level::spanning(pages))?;
    rewrite(reader, packer, node, changes).await
}

/// Returns a node of `level` with the same content as `old`.
pub(super) fn editable(old: Option<(&FrameRef, &Arc<Node>)>, level: Level) -> Result<Node> {
    let Some((frame, old)) = old else { return Ok(Node::empty(level)) };
    old.check_level(level, frame)?;
    if old.level == level {
        return Ok(Node::clone(old));
    }
    // The image has grown since `old` was its root.
    Ok(Node { children: [(0, frame.clone())].into(), ..Node::empty(level) })
}

/// Stores `node` with `changes` over it, unless that leaves nothing but zeros.
fn rewrite<'a>(
    reader: &'a Reader,
    packer: &'a Packer,
    mut node: Node,
    changes: Vec<Extent>,
) -> BoxFuture<'a, Result<Option<FrameRef>>> {
    async move {
        node.extents = overlay(&node.extents, changes);
        match node.level.below() {
            None => node.extents.retain(|extent| extent.data.is_some()),
            Some(below) => {
                let due = take_due(&mut node, below);
                let old = due.iter().filter_map(|(slot, _)| node.children.get(slot).cloned());
                let old = reader.nodes(old.collect()).await?;
                for (slot, changes) in due {
                    let child = node.children.remove(&slot);
                    let child = editable(child.and_then(|child| old.get_key_value(&child)), below)?;
                    let child = rewrite(reader, packer, child, changes).await?;
                    node.children.extend(child.map(|child| (slot, child)));
                }
            }
        }
        if node.extents.is_empty() && node.children.is_empty() {
            return Ok(None);
        }
        let is_small = node.extents.len() <= FEW_EXTENTS;
        let pack = move || Ok(Compressor::new().pack(Content::Node, &node.encode()));
        let packed = compute(is_small, pack);
        packer.append(packed.await?).await.map(Some)
    }
    .boxed()
}

/// Takes the extents of each slot where enough wait, and drops what no longer has any effect.
fn take_due(node: &mut Node, below: Level) -> Vec<(u64, Vec<Extent>)> {
    let extents = std::mem::take(&mut node.extents);
    let mut due = Vec::new();
    for slot in 0..SLOTS {
        let span = slot_pages(slot, below);
        let mut waiting: Vec<_> = within(&extents, span.clone()).collect();
        if count(&waiting) == below.pages() {
            node.children.remove(&slot);
        }
        if !node.children.contains_key(&slot) {
            waiting.retain(|extent| extent.data.is_some());
        }
        if count(&waiting) < PUSH_DOWN_PAGES {
            node.extents.extend(waiting);
        } else {
            due.push((slot, waiting.into_iter().map(|e| rebased(e, 0, span.start)).collect()));
        }
    }
    due
}

fn count(extents: &[Extent]) -> u64 {
    extents.iter().map(Run::page_count).sum()
}
