//! Comparing two images by their trees, with no page read.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::update::editable;
use super::{Level, Node, lookup, slot_pages};
use crate::Result;
use crate::chunk::FrameRef;
use crate::extent::{Extent, Pages, Run, union, within, without};
use crate::fetch::Reader;

/// The two trees' nodes for one span of pages.
struct Pair {
    nodes: [Option<FrameRef>; 2],
    highest: Level,
    /// The image's page at which the nodes start.
    start: u64,
}

/// The pages that the two trees store in different places, or that only one has data for.
pub(crate) async fn difference(
    reader: &Reader,
    roots: [Option<&FrameRef>; 2],
) -> Result<Vec<Pages>> {
    let unshared = unshared(reader, roots).await?;
    let [ours, theirs] = roots.map(|root| lookup(reader, root, unshared.clone()));
    let (ours, theirs) = futures::try_join!(ours, theirs)?;
    Ok(unequal(&ours, &theirs))
}

/// The pages that may differ. Two nodes that differ there can still be overridden from above.
async fn unshared(reader: &Reader, roots: [Option<&FrameRef>; 2]) -> Result<Vec<Pages>> {
    let nodes = roots.map(Option::<&FrameRef>::cloned);
    let mut pairs = vec![Pair { nodes, highest: Level::TOP, start: 0 }];
    let mut found = Vec::new();
    while !pairs.is_empty() {
        pairs.retain(|pair| pair.nodes[0] != pair.nodes[1]);
        let frames = pairs.iter().flat_map(|pair| pair.nodes.iter().flatten().cloned()).collect();
        let nodes = reader.nodes(frames).await?;
        for pair in std::mem::take(&mut pairs) {
            let [ours, theirs] = pair.at_one_level(&nodes)?;
            let here = unequal(&ours.extents, &theirs.extents).into_iter();
            found.extend(here.map(|pages| pair.start + pages.start..pair.start + pages.end));

            let Some(below) = ours.level.below() else { continue };
            let slots = BTreeSet::from_iter(ours.children.keys().chain(theirs.children.keys()));
            pairs.extend(slots.into_iter().map(|slot| Pair {
                nodes: [&ours, &theirs].map(|node| node.children.get(slot).cloned()),
                highest: below,
                start: pair.start + slot_pages(*slot, below).start,
            }));
        }
    }
    Ok(union(found))
}

impl Pair {
    fn at_one_level(&self, nodes: &HashMap<FrameRef, Arc<Node>>) -> Result<[Node; 2]> {
        let loaded = self.nodes.each_ref().map(|frame| nodes.get_key_value(frame.as_ref()?));
        let levels = loaded.iter().flatten().map(|(_, node)| node.level);
        let level = levels.max().map_or(self.highest, |level| level.min(self.highest));
        Ok([editable(loaded[0], level)?, editable(loaded[1], level)?])
    }
}

/// The pages that only one list covers, or that the two take from different places.
fn unequal(ours: &[Extent], theirs: &[Extent]) -> Vec<Pages> {
    let overlaps = ours.iter().flat_map(|our| {
        within(theirs, our.pages()).filter(move |their| our.slice(their.pages()) != *their)
    });
    let lone = without(ours, theirs).into_iter().chain(without(theirs, ours));
    union(overlaps.chain(lone).map(|extent| extent.pages))
}
