//! Choosing which pages of an image are worth writing again.
//!
//! Every snapshot scatters an image over more frames and leaves dead pages in the old ones, which
//! makes reads fetch more than they need and keeps chunks from collection.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use futures::{StreamExt, TryStreamExt, stream};

use crate::chunk::{FrameRef, MAX_FRAME_PAGES};
use crate::extent::{Extent, Run};
use crate::fetch::Reader;
use crate::image::frames_of;
use crate::{Image, KeyId, ObjectName, PAGE_SIZE, Result};

/// Scatter is judged in windows of this many pages, the size of a typical read.
const WINDOW_PAGES: u64 = 64;
/// How many frames a window may touch beyond the fewest that could hold it.
const SPARE_FRAMES: u64 = 2;
/// A chunk is emptied once it holds this many bytes that the image does not need...
const DEAD_CHUNK_BYTES: u64 = 1 << 20;
/// ...and they are this many times the bytes that it does.
const DEAD_CHUNK_RATIO: u64 = 3;
const SIZE_REQUESTS: usize = 16;

/// How scattered an image is in the store.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Fragmentation {
    /// Runs of pages that are not zeros.
    pub extents: u64,
    /// The frames that hold them.
    pub frames: u64,
    /// The bytes of those pages.
    pub data_bytes: u64,
    /// Of these, the ones that [`Upload::compact`](crate::Upload::compact) would write again.
    pub fragmented_bytes: u64,
}

impl Fragmentation {
    /// Whether at least 4 MiB, and a quarter of the image's data, is fragmented.
    pub fn is_worth_compacting(&self) -> bool {
        self.fragmented_bytes >= (self.data_bytes / 4).max(4 << 20)
    }
}

impl Image {
    /// Reads the whole manifest but no page. It assumes that the compaction would use the key that
    /// the image was last written with.
    pub async fn fragmentation(&self) -> Result<Fragmentation> {
        let Some(root) = &self.reference.root else { return Ok(Fragmentation::default()) };
        let bytes =
            |extents: &[Extent]| extents.iter().map(Run::page_count).sum::<u64>() * PAGE_SIZE;
        let extents = self.extents().await?;
        Ok(Fragmentation {
            extents: extents.len() as u64,
            frames: frames_of(&extents).collect::<HashSet<_>>().len() as u64,
            data_bytes: bytes(&extents),
            fragmented_bytes: bytes(&plan(&self.reader, extents, root.series.key).await?.moving),
        })
    }
}

/// An image's extents in two sorted lists.
pub(crate) struct Plan {
    pub moving: Vec<Extent>,
    pub staying: Vec<Extent>,
}

/// Chooses the extents to rewrite. The rules apply in order, since moving some pages leaves the
/// frames and chunks of others emptier.
pub(crate) async fn plan(reader: &Reader, extents: Vec<Extent>, key: KeyId) -> Result<Plan> {
    let (staying, shared): (Vec<_>, Vec<_>) =
        extents.into_iter().partition(|extent| frame(extent).series.key == key);
    let mut plan = Plan { moving: Vec::new(), staying };

    let window = |extent: &Extent| extent.pages.start / WINDOW_PAGES;
    plan.move_groups(window, |_, extents| {
        let fewest = pages(extents).div_ceil(MAX_FRAME_PAGES.into());
        distinct_frames(extents).len() as u64 > fewest + SPARE_FRAMES
    });
    plan.move_groups(
        |extent| frame(extent).clone(),
        |frame, extents| pages(extents) * 2 < frame.content.pages().into(),
    );
    let sizes = chunk_sizes(reader, &plan.staying).await?;
    plan.move_groups(
        |extent| frame(extent).object(),
        |chunk, extents| {
            let live: u64 = distinct_frames(extents).iter().map(|f| u64::from(f.len)).sum();
            sizes[chunk].saturating_sub(live) >= DEAD_CHUNK_BYTES.max(live * DEAD_CHUNK_RATIO)
        },
    );

    plan.staying.extend(shared);
    plan.staying.sort_by_key(|extent| extent.pages.start);
    plan.moving.sort_by_key(|extent| extent.pages.start);
    Ok(plan)
}

impl Plan {
    /// Groups the extents that stay so far, and moves the groups that `should_move`.
    fn move_groups<G: Eq + Hash>(
        &mut self,
        group_of: impl Fn(&Extent) -> G,
        should_move: impl Fn(&G, &[Extent]) -> bool,
    ) {
        let mut groups: HashMap<G, Vec<Extent>> = HashMap::new();
        for extent in self.staying.drain(..) {
            groups.entry(group_of(&extent)).or_default().push(extent);
        }
        for (group, extents) in groups {
            let moves = should_move(&group, &extents);
            if moves { &mut self.moving } else { &mut self.staying }.extend(extents);
        }
    }
}

async fn chunk_sizes(reader: &Reader, extents: &[Extent]) -> Result<HashMap<ObjectName, u64>> {
    let chunks: HashSet<_> = extents.iter().map(|extent| frame(extent).object()).collect();
    let size = |chunk| async move { reader.fetcher.bucket.size(&chunk).await.map(|n| (chunk, n)) };
    stream::iter(chunks).map(size).buffer_unordered(SIZE_REQUESTS).try_collect().await
}

fn frame(extent: &Extent) -> &FrameRef {
    &extent.data.as_ref().expect("a lookup gives no extents of zeros").frame
}

fn distinct_frames(extents: &[Extent]) -> HashSet<&FrameRef> {
    extents.iter().map(frame).collect()
}

fn pages(extents: &[Extent]) -> u64 {
    extents.iter().map(Run::page_count).sum()
}
