//! Writing new images.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{collections::HashSet, fmt, slice};

use futures::{StreamExt, TryStreamExt, stream};

use crate::chunk::{FrameRef, MAX_FRAME_PAGES, check_upload_id};
use crate::compact::Plan;
use crate::dedup::{ChangedImage, MemoryWindows};
use crate::extent::{Data, Extent, Pages, Run, overlay, push_page, union};
use crate::fetch::Reader;
use crate::image::frames_of;
use crate::packer::Packer;
use crate::pages::{self, BATCHES_AT_ONCE, FileRun, PackedPages};
use crate::{Change, DataKey, Error, ImageRef, MAX_IMAGE_LEN, PAGE_LEN, PAGE_SIZE, Result};
use crate::{ObjectName, PageHints, compute, manifest, run_blocking, to_usize};

/// Sorting this many ranges is quicker than handing them to another thread.
const FEW_RANGES: usize = 512;
/// So is compressing this many bytes.
const SHORT_BLOB_LEN: usize = 64 << 10;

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

/// An image to write: `parent`, with `changes` applied in order.
#[derive(Clone, Debug)]
pub struct ImageDiff {
    pub parent: ImageRef,
    pub changes: Vec<Change>,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct UploadStats {
    /// The bytes of the pages and blobs that were written. [`Change::zeros`] counts only where the
    /// parent had data, and memory that was found to equal its parent's does not count.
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
        let (written, zeros) = self.resolve(parent, changes).await?;
        let extents = self.store_runs(&written.runs, parent.len, None).await?;
        self.store_changes(parent, extents, zeros).await
    }

    /// Writes a VM's disk and its memory, and returns them in that order. Unlike two calls of
    /// [`Self::write`], it avoids storing a memory page that the disk or the memory's parent holds.
    ///
    /// The memory may then need any key that the disk's parent needs. `hints` should know the pages
    /// that the VM has read from the disk. Those that are written here are added to them.
    pub async fn write_machine(
        &self,
        disk: ImageDiff,
        memory: ImageDiff,
        hints: &PageHints,
    ) -> Result<(ImageRef, ImageRef)> {
        let store_disk = async {
            let (written, zeros) = self.resolve(&disk.parent, disk.changes).await?;
            let extents = self.store_runs(&written.runs, disk.parent.len, Some(hints)).await?;
            Ok((written, extents, zeros))
        };
        let read_memory = async {
            let (written, zeros) = self.resolve(&memory.parent, memory.changes).await?;
            let mut windows = MemoryWindows::of(&self.reader, &written);
            let first = windows.read_next().await?;
            Result::Ok((first, windows, zeros))
        };
        let ((disk_written, disk_extents, disk_zeros), (first, mut windows, memory_zeros)) =
            futures::try_join!(store_disk, read_memory)?;

        let finish_memory = async {
            let (mut extents, mut next) = (Vec::new(), first);
            while let Some(changed) = next {
                let found = changed.deduplicate(&disk_written, &disk_extents, hints).await;
                let stored = self.store_runs(&found.rest, memory.parent.len, None).await?;
                extents.extend(overlay(&stored, found.shared));
                next = windows.read_next().await?;
            }
            self.store_changes(&memory.parent, extents, memory_zeros).await
        };
        let finish_disk = self.store_changes(&disk.parent, disk_extents.clone(), disk_zeros);
        futures::try_join!(finish_disk, finish_memory)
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
        Ok(self.compact_together(slice::from_ref(image), &HashSet::new()).await?.remove(0))
    }

    /// Like [`Self::compact`] for each of `images`, but the pages that they share stay shared, and
    /// are laid out to suit the first image that has them. The `shared` chunks are kept for others
    /// anyway, so their frames stay where they are.
    pub async fn compact_together(
        &self,
        images: &[ImageRef],
        shared: &HashSet<ObjectName>,
    ) -> Result<Vec<ImageRef>> {
        for image in images {
            self.prepare(image).await?;
        }
        let plan = Plan::new(&self.reader, images, self.packer.series.key, shared).await?;
        let batches = pages::batches(plan.moving.clone());
        let moves = plan.moves(&self.store_pages(batches, |batch| self.repack(batch)).await?);
        let mut compacted = images.to_vec();
        for (index, image) in compacted.iter_mut().enumerate() {
            // Build a new tree: the old nodes still refer to overridden frames, which would keep
            // those from being collected.
            if let Some(extents) = plan.rewritten(index, &moves) {
                *image = self.store_manifest(&ImageRef::zeros(image.len), extents).await?;
            }
        }
        Ok(compacted)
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

    /// Flattens `changes` into the pages to read from files, and those to set to zeros.
    async fn resolve<'a>(
        &self,
        parent: &'a ImageRef,
        changes: Vec<Change>,
    ) -> Result<(ChangedImage<'a>, Vec<Pages>)> {
        self.prepare(parent).await?;
        let ranges: usize = changes.iter().map(|change| change.ranges.len()).sum();
        let len = parent.len;
        let runs = compute(ranges <= FEW_RANGES, move || pages::resolve(changes, len)).await?;
        let (zeros, runs): (Vec<_>, Vec<_>) = runs.into_iter().partition(FileRun::is_zeros);
        Ok((ChangedImage { parent, runs: runs.into() }, zeros.iter().map(Run::pages).collect()))
    }

    /// Stores changed pages of an image of `len` bytes, and notes them in `hints`.
    async fn store_runs(
        &self,
        runs: &[FileRun],
        len: u64,
        hints: Option<&PageHints>,
    ) -> Result<Vec<Extent>> {
        let pack = |runs: Vec<FileRun>| {
            let hints = hints.cloned();
            run_blocking(move || {
                let bytes = pages::read(&runs, len)?;
                if let Some(hints) = hints {
                    hints.write_pages(runs.iter().flat_map(Run::pages), &bytes);
                }
                Ok(pages::pack(&runs, bytes))
            })
        };
        self.store_pages(pages::batches(runs.to_vec()), pack).await
    }

    /// Stores the manifest of `parent` with `extents` over it, and zeros over its data in `zeros`.
    async fn store_changes(
        &self,
        parent: &ImageRef,
        extents: Vec<Extent>,
        zeros: Vec<Pages>,
    ) -> Result<ImageRef> {
        let zeroed = manifest::lookup(&self.reader, parent.root.as_ref(), zeros).await?;
        let zeroed = union(zeroed.iter().map(Run::pages)).into_iter();
        let extents = overlay(&extents, zeroed.map(|pages| Extent { pages, data: None }).collect());
        let changed: u64 = extents.iter().map(Run::page_count).sum();
        self.changed_bytes.fetch_add(changed * PAGE_SIZE, Ordering::Relaxed);
        self.store_manifest(parent, extents).await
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
            compute(bytes.len() <= SHORT_BLOB_LEN, move || Ok(pages::pack(&runs, batch)))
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
