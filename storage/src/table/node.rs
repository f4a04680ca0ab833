//! A table's node, in memory and as bytes.

use std::collections::BTreeSet;

use bytes::Bytes;
use prost::Message;

use super::{Link, Row, Value};
use crate::chunk::{Content, FrameRef};
use crate::manifest::encoding::{Decoded, StoredFrames, ensure, frame_at, unversioned, versioned};

/// It is far above the height of any real table, and bounds a walk down a damaged one.
const TOP_LEVEL: u32 = 32;

/// The rows of a leaf, which has level 0, are the table's. Those of any other node link to its
/// children, each under that child's first key. There is at least one row, and their keys ascend.
#[derive(Debug, Eq, PartialEq)]
pub(crate) struct TableNode {
    pub(super) level: u32,
    pub(super) rows: Vec<Row>,
}

#[derive(Message)]
struct StoredNode {
    #[prost(uint32, tag = "1")]
    level: u32,
    #[prost(message, required, tag = "2")]
    frames: StoredFrames,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    keys: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    values: Vec<Bytes>,
    /// A row of `frames` counted from one, or zero.
    #[prost(uint64, repeated, tag = "5")]
    links: Vec<u64>,
}

impl TableNode {
    pub fn frames(&self) -> impl Iterator<Item = &FrameRef> {
        self.rows.iter().filter_map(|(_, value)| Some(&value.link.as_ref()?.0))
    }

    /// Roughly the memory that it holds.
    pub fn weight(&self) -> u64 {
        let weight = |(key, value): &Row| size_of::<Row>() + key.len() + value.bytes.len();
        self.rows.iter().map(weight).sum::<usize>() as u64
    }

    /// The row of an inner node below which `key` belongs.
    pub(super) fn child_for(&self, key: &[u8]) -> usize {
        self.rows.partition_point(|(first, _)| **first <= *key).saturating_sub(1)
    }

    pub fn encode(&self) -> Vec<u8> {
        let frames = Vec::from_iter(self.frames().collect::<BTreeSet<_>>());
        let row = |link: &Link| frames.partition_point(|other| **other <= link.0) as u64;
        let values = self.rows.iter().map(|(_, value)| value);
        versioned(&StoredNode {
            level: self.level,
            frames: StoredFrames::encode_rows(&frames),
            keys: self.rows.iter().map(|(key, _)| key.clone()).collect(),
            values: values.clone().map(|value| value.bytes.clone()).collect(),
            links: values.map(|value| value.link.as_ref().map_or(0, row)).collect(),
        })
    }

    pub fn decode(bytes: &[u8]) -> Decoded<Self> {
        let StoredNode { level, frames, keys, values, links } = unversioned(bytes)?;
        ensure(level <= TOP_LEVEL, "a node is above the top level")?;
        ensure(
            keys.len() == values.len() && keys.len() == links.len(),
            "columns differ in length",
        )?;
        ensure(!keys.is_empty(), "a node has no rows")?;
        ensure(keys.is_sorted_by(|a, b| a < b), "keys are out of order")?;
        let frames = frames.decode_rows()?;
        let mut rows = Vec::with_capacity(keys.len());
        for ((key, bytes), link) in keys.into_iter().zip(values).zip(links) {
            let frame = frame_at(&frames, link)?;
            let is_table = frame.is_some_and(|frame| frame.content == Content::Table);
            ensure(level == 0 || is_table, "a child is not a node")?;
            let link = frame.map(|frame| Link::new(frame).ok_or("a row links to part of an image"));
            rows.push((key, Value { bytes, link: link.transpose()? }));
        }
        Ok(Self { level, rows })
    }
}
