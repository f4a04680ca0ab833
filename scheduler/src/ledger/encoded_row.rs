//! A row as a table holds it: encoded, and with its images apart so that rows can share them.
//!
//! Image references are most of a sandbox's row and of a snapshot's, and a suspended sandbox has
//! the same ones as its snapshot. Protobuf allows fields in any order, so the images' field is moved
//! to the end. The row is then its own bytes followed by the shared ones.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, decode_key, decode_varint, skip_field},
};

#[derive(Clone, Debug, PartialEq)]
pub struct EncodedRow {
    own: Arc<[u8]>,
    images: Option<Arc<[u8]>>,
}

impl EncodedRow {
    /// If one of the `others` has the same images as the row has in `images_field`, they share them.
    pub(super) fn new(
        row: &impl Message,
        images_field: Option<u32>,
        others: [Option<&Self>; 2],
    ) -> Self {
        let mut bytes = row.encode_to_vec();
        let Some((field, len)) = images_field.and_then(|number| find_field(&bytes, number)) else {
            return bytes.into();
        };
        bytes[field.start..].rotate_left(field.len());
        let (own, images) = bytes.split_at(bytes.len() - len);
        let mut known = others.into_iter().filter_map(|other| other?.images.as_ref());
        let images = known.find(|it| ***it == *images).map_or_else(|| images.into(), Arc::clone);
        Self { own: own.into(), images: Some(images) }
    }

    /// The row's encoding is these two, one after the other.
    pub fn parts(&self) -> [&[u8]; 2] {
        [&self.own, self.images.as_deref().unwrap_or_default()]
    }

    pub(super) fn decode<R: Message + Default>(&self) -> Result<R, DecodeError> {
        R::decode(Bytes::from(self.parts().concat()))
    }
}

impl From<Vec<u8>> for EncodedRow {
    fn from(bytes: Vec<u8>) -> Self {
        Self { own: bytes.into(), images: None }
    }
}

/// Where a message field is, with its tag and length, and how long its content is. Returns `None` if
/// it is absent or empty.
fn find_field(row: &[u8], number: u32) -> Option<(Range<usize>, usize)> {
    let mut rest = row;
    loop {
        let start = row.len() - rest.len();
        let (found, wire_type) = decode_key(&mut rest).ok()?;
        let mut value = rest;
        skip_field(wire_type, found, &mut rest, DecodeContext::default()).ok()?;
        if found == number {
            let len = usize::try_from(decode_varint(&mut value).ok()?).ok()?;
            return (len > 0).then_some((start..row.len() - rest.len(), len));
        }
    }
}
