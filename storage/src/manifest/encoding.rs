//! Nodes and roots as bytes: a version, then a protobuf message.
//!
//! A node is stored by columns of small, mostly equal numbers, which compress to a few bytes for
//! each extent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use prost::Message;

use super::{Level, Node, SLOTS};
use crate::chunk::{Content, FrameRef, Series, check_upload_id};
use crate::extent::{Data, Extent, Run};
use crate::{KeyId, MAX_IMAGE_LEN};

const VERSION: u8 = 1;
const MAX_EXTENTS: usize = 4096;
const MAX_ROOT_LEN: usize = 1024;

/// The reason that bytes do not decode.
pub(crate) type Decoded<T> = Result<T, &'static str>;

#[derive(Message)]
struct StoredRoot {
    #[prost(uint64, tag = "1")]
    len: u64,
    /// The root node alone, or nothing if the image is all zeros.
    #[prost(message, required, tag = "2")]
    frames: StoredFrames,
}

#[derive(Message)]
struct StoredNode {
    #[prost(uint32, tag = "1")]
    level: u32,
    #[prost(message, required, tag = "2")]
    frames: StoredFrames,
    /// Pages from the end of the extent before.
    #[prost(uint64, repeated, tag = "3")]
    extent_gap: Vec<u64>,
    #[prost(uint64, repeated, tag = "4")]
    extent_pages: Vec<u64>,
    /// A row of `frames`, counted from one. 0 means that the pages are all zeros.
    #[prost(uint64, repeated, tag = "5")]
    extent_frame: Vec<u64>,
    #[prost(uint64, repeated, tag = "6")]
    extent_skip: Vec<u64>,
    /// For each slot, a row of `frames` counted from one, or zero. Empty in a leaf.
    #[prost(uint64, repeated, tag = "7")]
    children: Vec<u64>,
}

#[derive(Message)]
pub(crate) struct StoredFrames {
    #[prost(message, repeated, tag = "1")]
    series: Vec<StoredSeries>,
    #[prost(uint32, repeated, tag = "2")]
    chunk: Vec<u32>,
    /// Bytes from the end of the row before if that is in the same chunk, else from its start.
    #[prost(uint32, repeated, tag = "3")]
    gap: Vec<u32>,
    #[prost(uint32, repeated, tag = "4")]
    len: Vec<u32>,
    #[prost(uint32, repeated, tag = "5")]
    pages: Vec<u32>,
}

#[derive(Message)]
struct StoredSeries {
    #[prost(string, tag = "1")]
    upload_id: String,
    #[prost(bytes = "vec", tag = "2")]
    id: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    key: Vec<u8>,
    /// How many of the next rows are in this series.
    #[prost(uint32, tag = "4")]
    rows: u32,
}

pub(crate) fn encode_root(len: u64, root: Option<&FrameRef>) -> Vec<u8> {
    versioned(&StoredRoot { len, frames: StoredFrames::encode_rows(root.as_slice()) })
}

pub(crate) fn decode_root(bytes: &[u8]) -> Decoded<(u64, Option<FrameRef>)> {
    ensure(bytes.len() <= MAX_ROOT_LEN, "it is too long")?;
    let stored: StoredRoot = unversioned(bytes)?;
    ensure(stored.len <= MAX_IMAGE_LEN, "the image is longer than 64 TiB")?;
    match stored.frames.decode_rows()?.as_slice() {
        [] => Ok((stored.len, None)),
        [root] if root.content == Content::Node => Ok((stored.len, Some(root.clone()))),
        [link] if stored.len == 0 && matches!(link.content, Content::Table | Content::Blob) => {
            Ok((0, Some(link.clone())))
        }
        _ => Err("its root is not one node"),
    }
}

impl Node {
    pub fn encode(&self) -> Vec<u8> {
        let frames = Vec::from_iter(self.frames().collect::<BTreeSet<_>>());
        let row = |frame: Option<&FrameRef>| {
            frame.map_or(0, |frame| frames.partition_point(|other| *other <= frame) as u64)
        };
        let mut stored = StoredNode {
            level: self.level.0,
            frames: StoredFrames::encode_rows(&frames),
            ..StoredNode::default()
        };
        let mut end = 0;
        for extent in &self.extents {
            stored.extent_gap.push(extent.pages.start - end);
            stored.extent_pages.push(extent.page_count());
            stored.extent_frame.push(row(extent.data.as_ref().map(|data| &data.frame)));
            stored.extent_skip.push(extent.data.as_ref().map_or(0, |data| data.skip));
            end = extent.pages.end;
        }
        if self.level.below().is_some() {
            stored.children = (0..SLOTS).map(|slot| row(self.children.get(&slot))).collect();
        }
        versioned(&stored)
    }

    pub fn decode(bytes: &[u8]) -> Decoded<Self> {
        let stored: StoredNode = unversioned(bytes)?;
        let level = Level(stored.level);
        ensure(level <= Level::TOP, "a node is above the top level")?;
        let frames = stored.frames.decode_rows()?;
        Ok(Self {
            level,
            extents: stored.decode_extents(level, &frames)?,
            children: stored.decode_children(level, &frames)?,
        })
    }
}

impl StoredNode {
    fn decode_extents(&self, level: Level, frames: &[FrameRef]) -> Decoded<Vec<Extent>> {
        let rows = self.extent_gap.len();
        ensure(rows <= MAX_EXTENTS, "a node has too many extents")?;
        let others = [&self.extent_pages, &self.extent_frame, &self.extent_skip];
        ensure(others.iter().all(|column| column.len() == rows), "columns differ in length")?;

        let mut extents = Vec::with_capacity(rows);
        let mut end = 0u64;
        for row in 0..rows {
            let (count, skip) = (self.extent_pages[row], self.extent_skip[row]);
            let start = end.saturating_add(self.extent_gap[row]);
            end = start.saturating_add(count);
            ensure(count > 0 && end <= level.pages(), "an extent is empty or outside its node")?;
            let frame = frame_at(frames, self.extent_frame[row])?;
            let held = frame.map_or(count, |frame| frame.content.pages().into());
            ensure(skip.saturating_add(count) <= held, "an extent is outside its frame")?;
            let data = frame.map(|frame| Data { frame: frame.clone(), skip });
            extents.push(Extent { pages: start..end, data });
        }
        Ok(extents)
    }

    fn decode_children(
        &self,
        level: Level,
        frames: &[FrameRef],
    ) -> Decoded<BTreeMap<u64, FrameRef>> {
        let slots = level.below().map_or(0, |_| SLOTS);
        ensure(self.children.len() as u64 == slots, "a node has the wrong number of slots")?;
        let mut children = BTreeMap::new();
        for (slot, &row) in (0..).zip(&self.children) {
            if let Some(child) = frame_at(frames, row)? {
                ensure(child.content == Content::Node, "a child is not a node")?;
                children.insert(slot, child.clone());
            }
        }
        Ok(children)
    }
}

pub(crate) fn frame_at(frames: &[FrameRef], row: u64) -> Decoded<Option<&FrameRef>> {
    let Some(index) = row.checked_sub(1) else { return Ok(None) };
    frames.get(crate::to_usize(index)).map(Some).ok_or("a frame is not in the node's table")
}

impl StoredFrames {
    /// `frames` are sorted and do not overlap.
    pub fn encode_rows(frames: &[&FrameRef]) -> Self {
        let mut stored = Self::default();
        for frames in frames.chunk_by(|a, b| a.series == b.series) {
            let Series { upload_id, id, key } = &*frames[0].series;
            stored.series.push(StoredSeries {
                upload_id: upload_id.clone(),
                id: id.to_vec(),
                key: key.as_bytes().to_vec(),
                rows: frames.len().try_into().expect("a node has few frames"),
            });
            for frames in frames.chunk_by(|a, b| a.chunk == b.chunk) {
                let mut end = 0;
                for frame in frames {
                    stored.chunk.push(frame.chunk);
                    stored.gap.push(frame.offset - end);
                    stored.len.push(frame.len);
                    stored.pages.push(frame.content.code().into());
                    end = frame.offset + frame.len;
                }
            }
        }
        stored
    }

    pub fn decode_rows(&self) -> Decoded<Vec<FrameRef>> {
        let rows: usize = self.series.iter().map(|series| series.rows as usize).sum();
        ensure(rows <= MAX_EXTENTS + crate::to_usize(SLOTS), "a node has too many frames")?;
        let columns = [&self.chunk, &self.gap, &self.len, &self.pages];
        ensure(columns.iter().all(|column| column.len() == rows), "columns differ in length")?;

        let mut frames: Vec<FrameRef> = Vec::with_capacity(rows);
        for stored in &self.series {
            let series = Arc::new(stored.decode_series()?);
            for row in frames.len()..frames.len() + stored.rows as usize {
                let (chunk, len) = (self.chunk[row], self.len[row]);
                let before = frames.last().filter(|f| f.chunk == chunk && f.series == series);
                let offset = before.map_or(0, |f| f.offset + f.len).saturating_add(self.gap[row]);
                let content = Content::from_code(self.pages[row]).ok_or("a frame is too large")?;
                let frame = FrameRef { series: series.clone(), chunk, offset, len, content };
                let possible = frame.has_possible_len() && offset.checked_add(len).is_some();
                ensure(possible, "a frame has an impossible place or length")?;
                ensure(frames.last().is_none_or(|last| *last < frame), "frames are out of order")?;
                frames.push(frame);
            }
        }
        Ok(frames)
    }
}

impl StoredSeries {
    fn decode_series(&self) -> Decoded<Series> {
        check_upload_id(&self.upload_id).map_err(|_| "an upload id is not valid")?;
        let id = |bytes: &[u8]| <[u8; 16]>::try_from(bytes).map_err(|_| "an id is not 16 bytes");
        let key = KeyId::from_bytes(id(&self.key)?);
        Ok(Series { upload_id: self.upload_id.clone(), id: id(&self.id)?, key })
    }
}

pub(crate) fn versioned(message: &impl Message) -> Vec<u8> {
    [vec![VERSION], message.encode_to_vec()].concat()
}

pub(crate) fn unversioned<M: Message + Default>(bytes: &[u8]) -> Decoded<M> {
    match bytes.split_first() {
        Some((&VERSION, message)) => M::decode(message).map_err(|_| "its encoding is broken"),
        _ => Err("its version is unknown to this release"),
    }
}

pub(crate) fn ensure(holds: bool, otherwise: &'static str) -> Decoded<()> {
    if holds { Ok(()) } else { Err(otherwise) }
}
