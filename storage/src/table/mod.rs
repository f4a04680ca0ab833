//! Sorted maps in the chunk store, of which volumes are made.
//!
//! A *table* is a copy-on-write B+ tree from keys to [`Value`]s. A value may link to another table,
//! or to a *blob*, which is a frame of plain bytes. Neither ever changes. An update writes new nodes
//! on the paths to the rows that it changes, and shares the rest.
//!
//! The store can see every link, so collection and verification follow them without knowing what
//! the rows mean. [`Link::to_image`] gives them a root to start from.

mod node;
mod read;
#[cfg(test)]
mod tests;
mod write;

use bytes::Bytes;

pub(crate) use node::TableNode;
pub use read::Tables;
pub use write::TableWriter;

use crate::chunk::{Content, FrameRef};
use crate::{Error, ImageRef, Result};

pub const MAX_BLOB_LEN: usize = 64 << 10;
/// The most bytes in a row's key and value together.
const MAX_ROW_LEN: usize = 8 << 10;

/// Names a table or a blob. An empty table has no link.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Link(FrameRef);

impl Link {
    pub fn is_blob(&self) -> bool {
        self.0.content == Content::Blob
    }

    /// Whether the two lie in one chunk, so that one request may fetch both.
    pub fn shares_chunk_with(&self, other: &Self) -> bool {
        self.0.shares_chunk_with(&other.0)
    }

    /// An empty image that depends on all that `link` reaches. It can be recorded, collected,
    /// verified and backed up as any image is, but nothing can be written on top of it.
    pub fn to_image(link: Option<&Self>) -> ImageRef {
        ImageRef { len: 0, root: link.map(|link| link.0.clone()) }
    }

    /// Undoes [`Self::to_image`].
    pub fn from_image(image: &ImageRef) -> Result<Option<Self>> {
        let not_a_link = || Error::invalid("link", "it names an image, and not a table or a blob");
        image.root.as_ref().map(|frame| Self::new(frame).ok_or_else(not_a_link)).transpose()
    }

    fn new(frame: &FrameRef) -> Option<Self> {
        matches!(frame.content, Content::Table | Content::Blob).then(|| Self(frame.clone()))
    }
}

/// What a table holds for a key.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Value {
    pub bytes: Bytes,
    pub link: Option<Link>,
}

impl From<Link> for Value {
    fn from(link: Link) -> Self {
        Self { bytes: Bytes::new(), link: Some(link) }
    }
}

/// A key and its value.
type Row = (Bytes, Value);
