//! Naming an image, and reading it.

use std::{fmt, ops::Range};

use bytes::Bytes;

use crate::chunk::FrameRef;
use crate::extent::{Extent, Pages, Run, union, within};
use crate::fetch::Reader;
use crate::{Error, PAGE_SIZE, Result, manifest, to_usize};

/// The longest single read, since its answer is held in memory.
const MAX_READ_LEN: u64 = 1 << 30;

/// All that is needed, with the bucket and the keys, to read an image. It holds no secret.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct ImageRef {
    pub(crate) len: u64,
    pub(crate) root: Option<FrameRef>,
}

impl ImageRef {
    /// An image of zeros, which takes no room in the store.
    pub const fn zeros(len: u64) -> Self {
        Self { len, root: None }
    }

    /// The length in bytes.
    pub const fn len(&self) -> u64 {
        self.len
    }

    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// This image with zeros added to make it `len` bytes long. It never shrinks.
    #[must_use]
    pub fn grown(&self, len: u64) -> Self {
        Self { len: len.max(self.len), root: self.root.clone() }
    }

    /// A versioned form of about a hundred bytes, which every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        manifest::encode_root(self.len, self.root.as_ref())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let decoded = manifest::decode_root(bytes);
        let (len, root) = decoded.map_err(|reason| Error::invalid("image reference", reason))?;
        Ok(Self { len, root })
    }

    pub(crate) const fn pages(&self) -> u64 {
        self.len.div_ceil(PAGE_SIZE)
    }
}

/// An image to read from. Clones are cheap.
#[derive(Clone)]
pub struct Image {
    pub(crate) reference: ImageRef,
    pub(crate) reader: Reader,
}

impl Image {
    pub(crate) fn new(reference: ImageRef, reader: Reader) -> Self {
        Self { reference, reader }
    }

    pub const fn reference(&self) -> &ImageRef {
        &self.reference
    }

    /// The length in bytes.
    pub const fn len(&self) -> u64 {
        self.reference.len
    }

    pub const fn is_empty(&self) -> bool {
        self.reference.is_empty()
    }

    /// The `len` bytes at `offset`, or fewer if the image ends first. At most 1 GiB at a time.
    ///
    /// This is safe to cancel: the fetches continue, and a retry joins them.
    pub async fn read(&self, offset: u64, len: u64) -> Result<Bytes> {
        let bytes = offset.min(self.len())..offset.saturating_add(len).min(self.len());
        if bytes.end - bytes.start > MAX_READ_LEN {
            return Err(Error::invalid("read", "it is longer than 1 GiB; read in pieces"));
        }
        let extents = self.lookup(union([self.pages_of(&bytes)])).await?;
        let frames = self.reader.pages(frames_of(&extents).collect()).await?;

        let mut buffer = vec![0; to_usize(bytes.end - bytes.start)];
        for extent in &extents {
            let Some(data) = &extent.data else { continue };
            let extent_start = extent.pages.start * PAGE_SIZE;
            let start = extent_start.max(bytes.start);
            let len = to_usize((extent.pages.end * PAGE_SIZE).min(bytes.end) - start);
            let from = to_usize(data.skip * PAGE_SIZE + start - extent_start);
            let piece = &frames[&data.frame][from..][..len];
            buffer[to_usize(start - bytes.start)..][..len].copy_from_slice(piece);
        }
        Ok(buffer.into())
    }

    pub async fn read_all(&self) -> Result<Bytes> {
        self.read(0, self.len()).await
    }

    /// Brings these byte ranges into the cache, the first ones first, without holding up reads.
    pub async fn prefetch(&self, ranges: &[Range<u64>]) -> Result<()> {
        let wanted: Vec<_> = ranges.iter().map(|bytes| self.pages_of(bytes)).collect();
        let extents = self.lookup(union(wanted.iter().cloned())).await?;
        let in_order = wanted.into_iter().flat_map(|pages| within(&extents, pages));
        let frames = in_order.filter_map(|extent| Some(extent.data?.frame)).collect();
        self.reader.prefetch(frames).await
    }

    /// The byte ranges, in order, outside which the image is all zeros.
    pub async fn data_ranges(&self) -> Result<Vec<Range<u64>>> {
        let pages = union(self.extents().await?.iter().map(Run::pages));
        Ok(pages.iter().map(|p| p.start * PAGE_SIZE..(p.end * PAGE_SIZE).min(self.len())).collect())
    }

    /// All the extents that hold data.
    pub(crate) async fn extents(&self) -> Result<Vec<Extent>> {
        self.lookup(union(Some(0..self.reference.pages()))).await
    }

    async fn lookup(&self, wanted: Vec<Pages>) -> Result<Vec<Extent>> {
        manifest::lookup(&self.reader, self.reference.root.as_ref(), wanted).await
    }

    fn pages_of(&self, bytes: &Range<u64>) -> Pages {
        let end = bytes.end.min(self.len());
        if bytes.start < end { bytes.start / PAGE_SIZE..end.div_ceil(PAGE_SIZE) } else { 0..0 }
    }
}

pub(crate) fn frames_of(extents: &[Extent]) -> impl Iterator<Item = FrameRef> {
    extents.iter().filter_map(|extent| Some(extent.data.as_ref()?.frame.clone()))
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Image").field(&self.reference).finish()
    }
}
