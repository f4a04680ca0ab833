//! Choosing which pages of an image are worth writing again.
//!
//! Every snapshot scatters an image over more frames and leaves dead pages in the old ones, which
//! makes reads fetch more than they need and keeps chunks from collection.
//!
//! A VM's memory points at frames of its disk, so the two are compacted together. A stored page is
//! judged where it is first used, it is written once, and every use of it follows.

use std::collections::{HashMap, HashSet};
use std::{hash::Hash, mem, slice};

use futures::{StreamExt, TryStreamExt, stream};

use crate::chunk::{Content, FrameRef, MAX_FRAME_PAGES};
use crate::collect::chunks_of;
use crate::extent::{Data, Extent, Run, data_at, push_page, within};
use crate::fetch::Reader;
use crate::{Image, ImageRef, KeyId, Keyring, ObjectName, Result, Store};
use crate::{MAX_IMAGE_LEN, PAGE_SIZE, to_usize};

/// Scatter is judged in windows of this many pages, the size of a typical read.
const WINDOW_PAGES: u64 = 64;
/// How many frames a window may touch beyond the fewest that could hold it.
const SPARE_FRAMES: u64 = 2;
/// A chunk is emptied once it holds this many bytes that the image does not need...
const DEAD_CHUNK_BYTES: u64 = 1 << 20;
/// ...and they are this many times the bytes that it does.
const DEAD_CHUNK_RATIO: u64 = 3;
/// Images that are not fragmented are compacted if that frees this many bytes...
const MIN_FREED_BYTES: u64 = 8 << 20;
/// ...and they are this many times the bytes that it writes.
const FREED_RATIO: u64 = 3;
const SIZE_REQUESTS: usize = 16;
const IMAGE_SPAN: u64 = MAX_IMAGE_LEN / PAGE_SIZE;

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
        let images = slice::from_ref(&self.reference);
        let plan = Plan::new(&self.reader, images, root.series.key, &HashSet::new()).await?;
        Ok(plan.fragmentation(0))
    }
}

impl Store {
    /// Whether [`Upload::compact_together`](crate::Upload::compact_together) would pay: one of the
    /// images is fragmented, or it would free much more than it writes. It reads no page, and
    /// assumes the key that the last image was written with.
    pub async fn is_worth_compacting(
        &self,
        images: &[ImageRef],
        keyring: &Keyring,
        shared: &HashSet<ObjectName>,
    ) -> Result<bool> {
        let Some(root) = images.iter().rev().find_map(|image| image.root.as_ref()) else {
            return Ok(false);
        };
        let plan =
            Plan::new(&self.reader(keyring.clone()), images, root.series.key, shared).await?;
        let written = pages(&plan.moving) * PAGE_SIZE;
        Ok(plan.freed_bytes >= MIN_FREED_BYTES.max(written * FREED_RATIO)
            || (0..images.len()).any(|index| plan.fragmentation(index).is_worth_compacting()))
    }
}

/// What to rewrite of some images.
pub(crate) struct Plan {
    images: Vec<PlannedImage>,
    /// Each stored page that moves, once, at the first place that uses it. The images are numbered
    /// as one, each starting [`IMAGE_SPAN`] pages after the one before.
    pub moving: Vec<Extent>,
    /// The size of the chunks from which the images will need no page.
    freed_bytes: u64,
}

struct PlannedImage {
    extents: Vec<Extent>,
    /// Whether its tree refers to a chunk that is to be freed, if only for overridden pages.
    holds_freed_chunk: bool,
}

/// The new place of each page that has moved, by its frame and its index there.
pub(crate) type Moves = HashMap<FrameRef, HashMap<u64, Option<Data>>>;

impl Plan {
    /// Only frames under `key`, and outside the `shared` chunks, may move.
    pub async fn new(
        reader: &Reader,
        images: &[ImageRef],
        key: KeyId,
        shared: &HashSet<ObjectName>,
    ) -> Result<Self> {
        let may_move = |frame: &FrameRef| {
            frame.content != Content::Node
                && frame.series.key == key
                && !shared.contains(&frame.object())
        };
        let (mut extents, mut chunks) = (Vec::new(), Vec::new());
        for image in images {
            extents.push(Image::new(image.clone(), reader.clone()).extents().await?);
            chunks.push(chunks_of(reader, slice::from_ref(image), may_move).await?);
        }
        let sizes = chunk_sizes(reader, chunks.iter().flatten().cloned().collect()).await?;
        let Choice { moving, staying } = Choice::new(first_uses(&extents, may_move), &sizes);

        let kept: HashSet<_> = staying.iter().map(|extent| frame(extent).object()).collect();
        let freed = sizes.iter().filter(|(chunk, _)| !kept.contains(chunk));
        let images = extents.into_iter().zip(chunks).map(|(extents, chunks)| PlannedImage {
            extents,
            holds_freed_chunk: !chunks.is_subset(&kept),
        });
        Ok(Self { images: images.collect(), moving, freed_bytes: freed.map(|(_, n)| n).sum() })
    }

    fn fragmentation(&self, index: usize) -> Fragmentation {
        let (extents, start) = (&self.images[index].extents, index as u64 * IMAGE_SPAN);
        let moving = within(&self.moving, start..start + IMAGE_SPAN);
        Fragmentation {
            extents: extents.len() as u64,
            frames: distinct_frames(extents).len() as u64,
            data_bytes: pages(extents) * PAGE_SIZE,
            fragmented_bytes: moving.map(|extent| extent.page_count()).sum::<u64>() * PAGE_SIZE,
        }
    }

    /// `moved` says where the pages of `moving` were written.
    pub fn moves(&self, moved: &[Extent]) -> Moves {
        let mut moves = Moves::new();
        for extent in &self.moving {
            let of_frame = moves.entry(frame(extent).clone()).or_default();
            of_frame.extend(indexed_pages(extent).map(|(page, at)| (at, data_at(moved, page))));
        }
        moves
    }

    /// An image's extents after `moves`, or `None` if it can keep its tree.
    pub fn rewritten(&self, index: usize, moves: &Moves) -> Option<Vec<Extent>> {
        let image = &self.images[index];
        let (mut extents, mut changed) = (Vec::new(), image.holds_freed_chunk);
        for extent in &image.extents {
            let Some(moves) = moves.get(frame(extent)) else {
                extents.push(extent.clone());
                continue;
            };
            for (page, at) in indexed_pages(extent) {
                changed |= moves.contains_key(&at);
                let old = || extent.slice(page..page + 1).data;
                push_page(&mut extents, page, moves.get(&at).cloned().unwrap_or_else(old));
            }
        }
        changed.then_some(extents)
    }
}

/// The extents that `may_move`, numbered as in [`Plan::moving`], without the pages that an earlier
/// extent holds too.
fn first_uses(images: &[Vec<Extent>], may_move: impl Fn(&FrameRef) -> bool) -> Vec<Extent> {
    let mut used: HashMap<&FrameRef, [bool; MAX_FRAME_PAGES as usize]> = HashMap::new();
    let mut firsts = Vec::new();
    for (extents, index) in images.iter().zip(0..) {
        for extent in extents.iter().filter(|extent| may_move(frame(extent))) {
            let used = used.entry(frame(extent)).or_default();
            for (page, at) in indexed_pages(extent) {
                if !mem::replace(&mut used[to_usize(at)], true) {
                    let data = extent.slice(page..page + 1).data;
                    push_page(&mut firsts, index * IMAGE_SPAN + page, data);
                }
            }
        }
    }
    firsts
}

struct Choice {
    moving: Vec<Extent>,
    staying: Vec<Extent>,
}

impl Choice {
    /// Chooses the extents to rewrite. The rules apply in order, since moving some pages leaves the
    /// frames and chunks of others emptier.
    fn new(extents: Vec<Extent>, sizes: &HashMap<ObjectName, u64>) -> Self {
        let mut choice = Self { moving: Vec::new(), staying: extents };
        let window = |extent: &Extent| extent.pages.start / WINDOW_PAGES;
        choice.move_groups(window, |_, extents| {
            let fewest = pages(extents).div_ceil(MAX_FRAME_PAGES.into());
            distinct_frames(extents).len() as u64 > fewest + SPARE_FRAMES
        });
        choice.move_groups(
            |extent| frame(extent).clone(),
            |frame, extents| pages(extents) * 2 < frame.content.pages().into(),
        );
        choice.move_groups(
            |extent| frame(extent).object(),
            |chunk, extents| {
                let live: u64 = distinct_frames(extents).iter().map(|f| u64::from(f.len)).sum();
                sizes[chunk].saturating_sub(live) >= DEAD_CHUNK_BYTES.max(live * DEAD_CHUNK_RATIO)
            },
        );
        choice.moving.sort_by_key(|extent| extent.pages.start);
        choice
    }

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

async fn chunk_sizes(
    reader: &Reader,
    chunks: HashSet<ObjectName>,
) -> Result<HashMap<ObjectName, u64>> {
    let size = |chunk| async move { reader.fetcher.bucket.size(&chunk).await.map(|n| (chunk, n)) };
    stream::iter(chunks).map(size).buffer_unordered(SIZE_REQUESTS).try_collect().await
}

/// Each page of an extent, with its index in the extent's frame.
fn indexed_pages(extent: &Extent) -> impl Iterator<Item = (u64, u64)> {
    extent.pages().zip(extent.data.as_ref().map_or(0, |data| data.skip)..)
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
