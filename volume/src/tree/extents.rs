//! Pieces of data at their offsets in a file.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;

use crate::to_usize;

/// No piece is empty, and none overlaps another.
#[derive(Clone, Default)]
pub(super) struct Extents(BTreeMap<u64, Bytes>);

impl Extents {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Lays `data`, which is not empty, over what is there.
    pub fn insert(&mut self, offset: u64, data: Bytes) {
        let end = offset + data.len() as u64;
        self.split_at(offset);
        self.split_at(end);
        self.0.extract_if(offset..end, |_, _| true).for_each(drop);
        self.0.insert(offset, data);
    }

    pub fn truncate(&mut self, len: u64) {
        self.split_at(len);
        self.0.split_off(&len);
    }

    /// The parts of the pieces that lie within `range`, in order.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Bytes)> {
        let first = self.0.range(..=range.start).next_back().map_or(0, |(&offset, _)| offset);
        self.0.range(first..range.end).filter_map(move |(&offset, data)| {
            let (start, end) = (offset.max(range.start), range.end.min(offset + data.len() as u64));
            (start < end)
                .then(|| (start, data.slice(to_usize(start - offset)..to_usize(end - offset))))
        })
    }

    /// The parts of `range` that no piece covers, in order.
    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let (mut gaps, mut at) = (Vec::new(), range.start);
        for (offset, data) in self.within(range.clone()).chain([(range.end, Bytes::new())]) {
            gaps.extend((at < offset).then_some(at..offset));
            at = offset + data.len() as u64;
        }
        gaps
    }

    /// The bytes of `range`, with zeros in the gaps.
    pub fn assemble(&self, range: Range<u64>) -> Bytes {
        let len = to_usize(range.end - range.start);
        let mut bytes = Vec::new();
        for (offset, data) in self.within(range.clone()) {
            if data.len() == len {
                return data;
            }
            bytes.reserve_exact(len - bytes.len());
            bytes.resize(to_usize(offset - range.start), 0);
            bytes.extend_from_slice(&data);
        }
        bytes.resize(len, 0);
        bytes.into()
    }

    /// Cuts in two the piece that lies across `at`.
    fn split_at(&mut self, at: u64) {
        if let Some((&offset, data)) = self.0.range_mut(..at).next_back()
            && at - offset < data.len() as u64
        {
            let tail = data.split_off(to_usize(at - offset));
            self.0.insert(at, tail);
        }
    }
}
