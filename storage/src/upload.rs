//! Writing new images.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, num::NonZero, sync::LazyLock};

use futures::{StreamExt, TryStreamExt, stream};

use crate::chunk::{FrameRef, MAX_FRAME_PAGES, check_upload_id};
use crate::extent::{Data, Extent, Run, overlay, push_page, union};
use crate::fetch::Reader;
use crate::image::frames_of;
use crate::packer::Packer;
use crate::pages::{self, FileRun, PackedPages};
use crate::{Change, DataKey, Error, Image, ImageRef, MAX_IMAGE_LEN, PAGE_LEN, PAGE_SIZE, Result};
use crate::{compact, manifest, run_blocking, to_usize};

/// How many batches of pages one write works on at once: enough to keep the cores busy.
static BATCHES_AT_ONCE: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(32) + 1);

/// How many bytes an [`Appender`] buffers before it stores them.
const APPEND_LEN: usize = 4 << 20;

/// Images being written, which share chunks. None is durable until [`Upload::finish`] succeeds.
///
/// Writes may run at the same time. What a dropped or failed upload has sent is garbage.
pub struct Upload {
    reader: Reader,
    packer: Packer,
    changed_bytes: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct UploadStats {
    /// The bytes of the pages and blobs that were written. [`Change::zeros`] counts only where the
    /// parent had data.
    pub changed_bytes: u64,
    /// The size of the chunks that were stored.
    pub uploaded_bytes: u64,
}

impl Upload {
    pub(crate) fn new(upload_id: &str, key: &DataKey, reader: Reader) -> Self {
        let packer = Packer::new(upload_id, key, reader.fetcher.clone());
        Self { reader, packer, changed_bytes: AtomicU64::new(0) }
    }

    /// Writes the image that is `parent` with `changes` applied in order.
    pub async fn write(&self, parent: &ImageRef, changes: Vec<Change>) -> Result<ImageRef> {
        self.prepare(parent).await?;
        let len = parent.len;
        let runs = run_blocking(move || pages::resolve(changes, len)).await?;
        let (zeros, written): (Vec<_>, Vec<_>) = runs.into_iter().partition(FileRun::is_zeros);
        let zeros = zeros.iter().map(Run::pages).collect();
        let zeroed = manifest::lookup(&self.reader, parent.root.as_ref(), zeros).await?;
        let zeroed = union(zeroed.iter().map(Run::pages));
        let changed: u64 =
            written.iter().map(Run::page_count).chain(zeroed.iter().map(Run::page_count)).sum();
        let batches = pages::batches(written);
        let pack =
            |runs: Vec<_>| run_blocking(move || Ok(pages::pack(&runs, pages::read(&runs, len)?)));
        let extents = self.store_pages(batches, pack).await?;
        self.changed_bytes.fetch_add(changed * PAGE_SIZE, Ordering::Relaxed);
        let zeroed = zeroed.into_iter().map(|pages| Extent { pages, data: None });
        self.store_manifest(parent, overlay(&extents, zeroed.collect())).await
    }

    /// Writes an image that holds just `bytes`.
    pub async fn write_bytes(&self, bytes: &[u8]) -> Result<ImageRef> {
        self.appender().end_with(bytes).await
    }

    /// Like [`Self::write_bytes`], for bytes that arrive in pieces.
    pub fn appender(&self) -> Appender<'_> {
        Appender { upload: self, extents: Vec::new(), stored: 0, waiting: Vec::new() }
    }

    /// An image of the same bytes in fewer and fuller frames, or `image` if it has none to improve.
    ///
    /// Frames under another key than this upload's are shared with others, and stay where they are.
    pub async fn compact(&self, image: &ImageRef) -> Result<ImageRef> {
        self.prepare(image).await?;
        let extents = Image::new(image.clone(), self.reader.clone()).extents().await?;
        let plan = compact::plan(&self.reader, extents, self.packer.series.key).await?;
        if plan.moving.is_empty() {
            return Ok(image.clone());
        }
        let moved =
            self.store_pages(pages::batches(plan.moving), |batch| self.repack(batch)).await?;
        // Build a new tree: the old nodes still refer to overridden frames, which would keep those
        // from being collected.
        self.store_manifest(&ImageRef::zeros(image.len), overlay(&plan.staying, moved)).await
    }

    /// Makes every image of this upload durable.
    pub async fn finish(self) -> Result<UploadStats> {
        let uploaded_bytes = self.packer.flush().await?;
        Ok(UploadStats { changed_bytes: self.changed_bytes.into_inner(), uploaded_bytes })
    }

    /// Checks that an image can be built on `parent`, and that `parent` can be read.
    async fn prepare(&self, parent: &ImageRef) -> Result<()> {
        check_upload_id(&self.packer.series.upload_id)?;
        if parent.len > MAX_IMAGE_LEN {
            return Err(Error::invalid("image", format!("{} bytes is over 64 TiB", parent.len)));
        }
        if parent.root.as_ref().is_some_and(|root| root.series == self.packer.series) {
            self.packer.flush().await?;
        }
        Ok(())
    }

    /// Packs a few batches at a time and stores them in order, so that neighbours stay neighbours.
    async fn store_pages<B, F>(
        &self,
        batches: Vec<B>,
        pack: impl FnMut(B) -> F,
    ) -> Result<Vec<Extent>>
    where
        F: Future<Output = Result<PackedPages>>,
    {
        let mut batches = stream::iter(batches).map(pack).buffered(*BATCHES_AT_ONCE);
        let mut extents = Vec::new();
        while let Some(batch) = batches.try_next().await? {
            let mut frames: Vec<FrameRef> = Vec::with_capacity(batch.frames.len());
            for packed in batch.frames {
                frames.push(self.packer.append(packed).await?);
            }
            let mut places = frames.iter().flat_map(|frame| {
                (0..MAX_FRAME_PAGES.into()).map(|skip| Data { frame: frame.clone(), skip })
            });
            for (page, has_data) in batch.pages {
                push_page(&mut extents, page, if has_data { places.next() } else { None });
            }
        }
        Ok(extents)
    }

    async fn repack(&self, extents: Vec<Extent>) -> Result<PackedPages> {
        let frames = self.reader.pages(frames_of(&extents).collect()).await?;
        run_blocking(move || {
            let pieces = extents.iter().filter_map(|extent| {
                let Data { frame, skip } = extent.data.as_ref()?;
                let len = to_usize(extent.page_count()) * PAGE_LEN;
                Some(&frames[frame][to_usize(*skip) * PAGE_LEN..][..len])
            });
            Ok(pages::pack(&extents, pieces.collect::<Vec<_>>().concat()))
        })
        .await
    }

    async fn store_manifest(&self, parent: &ImageRef, changes: Vec<Extent>) -> Result<ImageRef> {
        let root = parent.root.as_ref();
        let root = manifest::update(&self.reader, &self.packer, root, parent.pages(), changes);
        Ok(ImageRef { len: parent.len, root: root.await? })
    }
}

/// An image that is written from its first byte to its last.
#[derive(Debug)]
pub struct Appender<'a> {
    upload: &'a Upload,
    extents: Vec<Extent>,
    /// How many bytes the extents cover. Until the end, that is whole pages.
    stored: u64,
    waiting: Vec<u8>,
}

impl Appender<'_> {
    pub async fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.waiting.extend_from_slice(bytes);
        if self.waiting.len() >= APPEND_LEN {
            let rest = self.waiting.split_off(self.waiting.len() / APPEND_LEN * APPEND_LEN);
            let whole = std::mem::replace(&mut self.waiting, rest);
            self.store(&whole).await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<ImageRef> {
        let last = std::mem::take(&mut self.waiting);
        self.end_with(&last).await
    }

    async fn end_with(mut self, bytes: &[u8]) -> Result<ImageRef> {
        self.store(bytes).await?;
        self.upload.store_manifest(&ImageRef::zeros(self.stored), self.extents).await
    }

    async fn store(&mut self, bytes: &[u8]) -> Result<()> {
        let first = self.stored / PAGE_SIZE;
        let so_far = ImageRef::zeros(self.stored + bytes.len() as u64);
        self.upload.prepare(&so_far).await?;
        let pack = |runs: Vec<std::ops::Range<u64>>| {
            let len = to_usize(runs[0].page_count()) * PAGE_LEN;
            let rest = &bytes[to_usize(runs[0].start - first) * PAGE_LEN..];
            let mut batch = rest[..len.min(rest.len())].to_vec();
            batch.resize(len, 0);
            run_blocking(move || Ok(pages::pack(&runs, batch)))
        };
        let batches = pages::batches(Vec::from_iter(Some(first..so_far.pages())));
        self.extents.extend(self.upload.store_pages(batches, pack).await?);
        self.upload.changed_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        self.stored = so_far.len;
        Ok(())
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Upload({})", self.packer.series.upload_id)
    }
}
