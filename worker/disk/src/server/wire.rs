//! What a worker and its reader process say to each other. Both run the same binary, so the
//! protocol has no version.
//!
//! A frame is a tag of one byte, a length of four, and that many bytes. The worker is root and the
//! reader may be compromised, so the reader's frames hold only integers, or bytes that the worker
//! passes on unread.
//!
//! ```text
//! worker: Sizes   Call        Bytes         Bytes                     Call …
//! reader:               Read         Read          Message … Done
//! ```

use std::{iter, ops::Range};

use bytes::{Buf, BufMut};
use coppice_proto::limits::AGENT_MESSAGE_BYTES;

pub const HEADER_BYTES: usize = 5;
/// The longest frame that a reader may send.
pub const MAX_FRAME_BYTES: usize = AGENT_MESSAGE_BYTES;
/// The most that one [`Tag::Read`] may ask for.
pub const MAX_READ_BYTES: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// From the worker, once: the length of each image.
    Sizes,
    /// From the worker: the name of a method of `DiskReader`, a newline, and the request.
    Call,
    /// From the worker: the answer to `Read` or `Compare`.
    Bytes,
    /// Asks for a part of an image. See [`ReadRequest`].
    Read,
    /// Asks, at most once, for the ranges in which the two images may differ.
    Compare,
    /// Before any `Message`: a disk's journal could not be replayed whole.
    Behind,
    /// One encoded message of the call's answer.
    Message,
    /// The call succeeded.
    Done,
    /// The call failed: the name of an error code, a newline, and the message.
    Failed,
}

impl Tag {
    const ALL: [Self; 9] = {
        use Tag::*;
        [Sizes, Call, Bytes, Read, Compare, Behind, Message, Done, Failed]
    };

    pub fn header(self, len: usize) -> [u8; HEADER_BYTES] {
        let [a, b, c, d] = u32::try_from(len).expect("a frame is under 4 GiB").to_be_bytes();
        [self as u8, a, b, c, d]
    }

    /// Returns a frame's tag and length.
    pub fn parse([tag, len @ ..]: [u8; HEADER_BYTES]) -> Option<(Self, usize)> {
        Some((*Self::ALL.get(usize::from(tag))?, u32::from_be_bytes(len) as usize))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    /// An index into [`Tag::Sizes`].
    pub image: u8,
    pub offset: u64,
    pub len: u32,
}

impl ReadRequest {
    pub fn encode(self) -> Vec<u8> {
        [&[self.image][..], &self.offset.to_be_bytes(), &self.len.to_be_bytes()].concat()
    }

    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        let (image, offset) = (bytes.try_get_u8().ok()?, bytes.try_get_u64().ok()?);
        let len = bytes.try_get_u32().ok()?;
        (bytes.is_empty() && len <= MAX_READ_BYTES).then_some(Self { image, offset, len })
    }
}

pub fn encode_numbers(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    numbers.into_iter().for_each(|number| bytes.put_u64(number));
    bytes
}

pub(super) fn parse_numbers(mut bytes: &[u8]) -> impl Iterator<Item = u64> {
    iter::from_fn(move || bytes.try_get_u64().ok())
}

/// Encodes sorted ranges. If there are over `limit`, neighbours are joined with the gaps between
/// them, which can only make a diff slower.
pub fn encode_ranges(ranges: &[Range<u64>], limit: usize) -> Vec<u8> {
    let groups = ranges.chunks(ranges.len().div_ceil(limit).max(1));
    encode_numbers(groups.flat_map(|group| [group[0].start, group[group.len() - 1].end]))
}

pub(super) fn parse_ranges(bytes: &[u8]) -> Vec<Range<u64>> {
    let mut numbers = parse_numbers(bytes);
    iter::from_fn(|| Some(numbers.next()?..numbers.next()?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tag_survives_and_no_other_is_accepted() {
        for tag in Tag::ALL {
            assert_eq!(Tag::parse(tag.header(70_000)), Some((tag, 70_000)));
        }
        assert_eq!(Tag::parse([9, 0, 0, 0, 0]), None);
    }

    #[test]
    fn a_read_must_be_whole_and_short() {
        let read = ReadRequest { image: 1, offset: u64::MAX, len: MAX_READ_BYTES };
        let bytes = read.encode();
        assert_eq!(ReadRequest::parse(&bytes), Some(read));
        assert_eq!(ReadRequest::parse(&bytes[1..]), None);
        assert_eq!(ReadRequest::parse(&[&bytes[..], &[0]].concat()), None);
        let long = ReadRequest { len: MAX_READ_BYTES + 1, ..read };
        assert_eq!(ReadRequest::parse(&long.encode()), None);
    }

    #[test]
    fn joined_ranges_cover_the_originals() {
        let ranges = [0..1, 4..5, 8..9, 12..13, 16..17];
        assert_eq!(parse_ranges(&encode_ranges(&ranges, 5)), ranges);
        assert_eq!(parse_ranges(&encode_ranges(&ranges, 2)), [0..9, 12..17]);
        assert!(encode_ranges(&[], 2).is_empty());
    }
}
