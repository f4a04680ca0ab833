//! The decoders as the fuzz targets call them. Each panics if it finds a broken rule, and says
//! whether the input decoded.
//!
//! They take what lies behind authentication, since no fuzzer would get past it.

use crate::ImageRef;
use crate::chunk::{Content, MAX_FRAME_PAGES, unpack};
use crate::manifest::Node;

/// Decodes a manifest node and an image reference. What decodes must survive a round trip.
pub fn manifest(bytes: &[u8]) -> bool {
    let node = Node::decode(bytes).inspect(|node| {
        assert_eq!(Node::decode(&node.encode()).as_ref(), Ok(node));
    });
    let image = ImageRef::from_bytes(bytes).inspect(|image| {
        assert_eq!(ImageRef::from_bytes(&image.to_bytes()).ok().as_ref(), Some(image));
    });
    node.is_ok() || image.is_ok()
}

/// Decodes a frame of a chunk. The first byte chooses what it is said to hold.
pub fn chunk(bytes: &[u8]) -> bool {
    let Some((&pages, packed)) = bytes.split_first() else { return false };
    let pages = pages % (MAX_FRAME_PAGES + 1);
    let content = Content::from_pages(pages.into()).expect("it is within the limit");
    let Ok(plain) = unpack(content, packed) else { return false };
    if content == Content::Node {
        return manifest(&plain);
    }
    assert_eq!(plain.len(), usize::from(pages) * crate::PAGE_LEN);
    true
}
