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
        let bytes = self.clamp(offset, len)?;
        let extents = self.lookup(union([self.pages_of(&bytes)])).await?;
        let frames = self.reader.pages(frames_of(&extents).collect()).await?;
        let read = assemble(&bytes, &extents, |frame| frames.get(frame).cloned());
        Ok(read.expect("every frame was fetched"))
    }

    /// Like [`Self::read`], if all that it needs is in memory. It does no I/O and starts no fetch.
    pub fn try_read(&self, offset: u64, len: u64) -> Option<Bytes> {
        let (bytes, extents) = self.try_lookup(offset, len)?;
        assemble(&bytes, &extents, |frame| self.reader.cached_pages(frame))
    }

    /// Like [`Self::try_read`], but a read within one frame may take it from the disk cache. So it
    /// may block on the host's disk. Longer reads are left to [`Self::read`], which is parallel.
    pub fn try_read_blocking(&self, offset: u64, len: u64) -> Option<Bytes> {
        let (bytes, extents) = self.try_lookup(offset, len)?;
        assemble(&bytes, &extents, |frame| match self.reader.cached_pages(frame) {
            None if extents.len() == 1 => self.reader.load_from_disk(frame),
            cached => cached,
        })
    }

    /// The part of a read that lies within the image, and its extents, if their nodes are in memory.
    fn try_lookup(&self, offset: u64, len: u64) -> Option<(Range<u64>, Vec<Extent>)> {
        let bytes = self.clamp(offset, len).ok()?;
        let wanted = union([self.pages_of(&bytes)]);
        let extents = manifest::lookup_cached(&self.reader, self.reference.root.as_ref(), wanted)?;
        Some((bytes, extents))
    }

    /// The bytes of `ranges` laid end to end, each cut short where the image ends. At most 1 GiB at
    /// a time. It makes fewer requests than a read of each would.
    pub async fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Bytes> {
        let clamp =
            |bytes: &Range<u64>| self.clamp(bytes.start, bytes.end.saturating_sub(bytes.start));
        let ranges = ranges.iter().map(clamp).collect::<Result<Vec<_>>>()?;
        let len = check_read_len(ranges.iter().map(|bytes| bytes.end - bytes.start).sum())?;
        let extents = self.lookup(union(ranges.iter().map(|bytes| self.pages_of(bytes)))).await?;
        let frames = self.reader.pages(frames_of(&extents).collect()).await?;
        let mut buffer = Vec::with_capacity(len);
        for bytes in ranges.iter().filter(|bytes| !bytes.is_empty()) {
            let extents = Vec::from_iter(within(&extents, self.pages_of(bytes)));
            let read = assemble(bytes, &extents, |frame| frames.get(frame).cloned());
            buffer.extend_from_slice(&read.expect("every frame was fetched"));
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
        Ok(self.bytes_of(&union(self.extents().await?.iter().map(Run::pages))))
    }

    /// The byte ranges, in order, outside which this image and `other` are equal, or `None` if they
    /// add up to more than `limit_bytes`. This image's keys must open both.
    ///
    /// It reads no page, and skips the subtrees that the two share. So equal pages that are stored
    /// in different places count as different.
    pub async fn difference(
        &self,
        other: &Self,
        limit_bytes: u64,
    ) -> Result<Option<Vec<Range<u64>>>> {
        if self.len() != other.len() {
            let lengths = format!("{} and {} bytes", self.len(), other.len());
            return Err(Error::invalid("comparison", format!("the images have {lengths}")));
        }
        let roots = [self.reference.root.as_ref(), other.reference.root.as_ref()];
        let ranges = self.bytes_of(&manifest::difference(&self.reader, roots).await?);
        let bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        Ok((bytes <= limit_bytes).then_some(ranges))
    }

    /// All the extents that hold data.
    pub(crate) async fn extents(&self) -> Result<Vec<Extent>> {
        self.lookup(union(Some(0..self.reference.pages()))).await
    }

    async fn lookup(&self, wanted: Vec<Pages>) -> Result<Vec<Extent>> {
        manifest::lookup(&self.reader, self.reference.root.as_ref(), wanted).await
    }

    /// The part of a read that lies within the image.
    fn clamp(&self, offset: u64, len: u64) -> Result<Range<u64>> {
        let bytes = offset.min(self.len())..offset.saturating_add(len).min(self.len());
        check_read_len(bytes.end - bytes.start).map(|_| bytes)
    }

    fn bytes_of(&self, pages: &[Pages]) -> Vec<Range<u64>> {
        let bytes = |p: Pages| p.start * PAGE_SIZE..(p.end * PAGE_SIZE).min(self.len());
        within(pages, 0..self.reference.pages()).map(bytes).collect()
    }

    fn pages_of(&self, bytes: &Range<u64>) -> Pages {
        let end = bytes.end.min(self.len());
        if bytes.start < end { bytes.start / PAGE_SIZE..end.div_ceil(PAGE_SIZE) } else { 0..0 }
    }
}

fn check_read_len(len: u64) -> Result<usize> {
    if len > MAX_READ_LEN {
        return Err(Error::invalid("read", "it is longer than 1 GiB; read in pieces"));
    }
    Ok(to_usize(len))
}

/// Puts `bytes` of an image together from the extents that hold data there.
fn assemble(
    bytes: &Range<u64>,
    extents: &[Extent],
    content_of: impl Fn(&FrameRef) -> Option<Bytes>,
) -> Option<Bytes> {
    let mut pieces = Vec::with_capacity(extents.len());
    for extent in extents {
        let Some(data) = &extent.data else { continue };
        let extent_start = extent.pages.start * PAGE_SIZE;
        let start = extent_start.max(bytes.start);
        let len = to_usize((extent.pages.end * PAGE_SIZE).min(bytes.end) - start);
        let from = to_usize(data.skip * PAGE_SIZE + start - extent_start);
        let piece = content_of(&data.frame)?.slice(from..from + len);
        pieces.push((to_usize(start - bytes.start), piece));
    }
    let len = to_usize(bytes.end - bytes.start);
    if let [(_, whole)] = &pieces[..]
        && whole.len() == len
    {
        return Some(whole.clone());
    }
    let mut buffer = vec![0; len];
    for (at, piece) in pieces {
        buffer[at..][..piece.len()].copy_from_slice(&piece);
    }
    Some(buffer.into())
}

pub(crate) fn frames_of(extents: &[Extent]) -> impl Iterator<Item = FrameRef> {
    extents.iter().filter_map(|extent| Some(extent.data.as_ref()?.frame.clone()))
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Image").field(&self.reference).finish()
    }
}
