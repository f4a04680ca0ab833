//! Finds the changed pages of a VM's memory that are stored already, so that they are stored once.
//!
//! | A memory page may equal | Because | It is found by |
//! |---|---|---|
//! | A page of the disk | The guest's page cache is a copy of disk blocks | [`PageHints`] |
//! | The parent's page at the same offset | KVM can mark a page dirty that was only read | A sample |
//!
//! Two rules make this safe, whatever the hints say:
//!
//! 1. A page is shared only after all its bytes were compared: with the authenticated frame that it
//!    will point at, or with the file from which this upload has just made that frame.
//! 2. That frame is this upload's own, or was found by a lookup in a parent of this upload. The
//!    caller keeps both from collection until it commits, as for any upload, and holds their keys.
//!
//! The result is an ordinary extent. From then on the memory's own manifest keeps the frame alive,
//! so it does not matter what becomes of the disk's page.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{sync::Arc, time::Duration, vec};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use crate::chunk::{FrameRef, MAX_FRAME_PAGES};
use crate::extent::{Data, Extent, Pages, Run, data_at, push_page, union, within, without};
use crate::fetch::Reader;
use crate::hints::{Fingerprint, Hint};
use crate::pages::{self, BATCH_PAGES, BATCHES_AT_ONCE, FileRun};
use crate::{Error, ImageRef, PAGE_LEN, PAGE_SIZE, PageHints, Result};
use crate::{manifest, run_blocking, to_usize};

/// The search holds up to 150 bytes for each page, so it takes this many at a time.
const WINDOW_PAGES: u64 = 128 << 10;
/// The search does without a store that takes longer than this to answer.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// The hints are read if they are no more than this, or an eighth of the changed memory. Reading
/// more would take longer than storing the pages does.
const FREE_HINT_BYTES: u64 = 256 << 10;
/// Bounds the hints that are held, however many equal pages a disk has.
const HINTS_PER_PAGE: usize = 4;
/// A restore fetches whole frames, so memory points at a frame only for this many of its pages.
const MIN_SHARED_PAGES: u32 = 4;
/// A frame that this host lacks is fetched only if that may spare uploading half as many pages.
const PAGES_WORTH_A_FETCH: usize = MAX_FRAME_PAGES as usize / 2;
/// How many frames one thread compares at a time.
const BATCH_FRAMES: usize = 32;

/// A smaller change is not compared with its parent.
const MIN_PAGES_TO_SAMPLE: usize = 1024;
/// A sample decodes a whole frame, so these keep the samples cheap beside storing the change.
const PAGES_PER_SAMPLE: usize = 128;
const MAX_SAMPLES: usize = 64;

/// An image, and the changes that an upload is laying over it.
pub(crate) struct ChangedImage<'a> {
    pub parent: &'a ImageRef,
    pub runs: Arc<[FileRun]>,
}

/// The changed pages of a memory image, sorted by what is to become of them.
pub(crate) struct Deduplicated {
    /// The pages that point at the disk's frames.
    pub shared: Vec<Extent>,
    /// The pages that must be stored. Those that equal the parent's are in neither list.
    pub rest: Vec<FileRun>,
}

/// A memory page, and a stored page that may equal it.
struct Candidate {
    page: u64,
    twin: Data,
}

/// What to do about a frame that no cache of this host holds.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Uncached {
    Skip,
    FetchIfWorthIt,
}

/// The changed pages of a memory image, in order, [`WINDOW_PAGES`] at a time.
pub(crate) struct MemoryWindows<'a> {
    reader: &'a Reader,
    unread: vec::IntoIter<ChangedImage<'a>>,
}

impl<'a> MemoryWindows<'a> {
    pub fn of(reader: &'a Reader, memory: &ChangedImage<'a>) -> Self {
        let (batches, parent) = (pages::batches(memory.runs.to_vec()), memory.parent);
        let windows = batches.chunks(to_usize(WINDOW_PAGES / BATCH_PAGES));
        let windows = windows.map(|batches| ChangedImage { parent, runs: batches.concat().into() });
        Self { reader, unread: Vec::from_iter(windows).into_iter() }
    }

    pub async fn read_next(&mut self) -> Result<Option<ChangedMemory<'a>>> {
        let Some(window) = self.unread.next() else { return Ok(None) };
        Ok(Some(ChangedMemory::read(self.reader, window).await?))
    }
}

/// One window of a memory image's changed pages.
pub(crate) struct ChangedMemory<'a> {
    reader: &'a Reader,
    memory: ChangedImage<'a>,
    /// The pages that are not zeros, in order.
    fingerprints: Vec<(u64, Fingerprint)>,
    has_store_failed: AtomicBool,
}

impl<'a> ChangedMemory<'a> {
    async fn read(reader: &'a Reader, memory: ChangedImage<'a>) -> Result<Self> {
        let len = memory.parent.len;
        let fingerprints = in_parallel(pages::batches(memory.runs.to_vec()), |runs| {
            run_blocking(move || {
                let bytes = pages::read(&runs, len)?;
                let pages = runs.iter().flat_map(Run::pages).zip(bytes.chunks(PAGE_LEN));
                Ok(pages
                    .filter_map(|(page, bytes)| Some((page, Fingerprint::of(bytes)?)))
                    .collect())
            })
        });
        Ok(Self {
            reader,
            fingerprints: fingerprints.await?,
            memory,
            has_store_failed: false.into(),
        })
    }

    /// `stored` says where this upload has put the disk's changed pages.
    pub async fn deduplicate(
        mut self,
        disk: &ChangedImage<'_>,
        stored: &[Extent],
        hints: &PageHints,
    ) -> Deduplicated {
        let unchanged = optional(self.unchanged().await);
        self.fingerprints.retain(|(page, _)| !covers(&unchanged, *page));
        let mut twins = optional(self.twins_on_disk(disk, stored, hints).await);
        twins.sort_by_key(|twin| twin.page);
        let mut shared = Vec::new();
        for Candidate { page, twin } in twins {
            push_page(&mut shared, page, Some(twin));
        }
        let rest = without(&without(&self.memory.runs, &unchanged), &shared);
        Deduplicated { shared, rest }
    }

    /// The pages that equal the parent's. All are compared only if one of a sample does.
    async fn unchanged(&self) -> Result<Vec<Pages>> {
        let count = self.fingerprints.len();
        if count < MIN_PAGES_TO_SAMPLE {
            return Ok(Vec::new());
        }
        // An odd step does not fall in with a pattern that repeats at a power of two.
        let step = PAGES_PER_SAMPLE.max(count / MAX_SAMPLES) | 1;
        if self.unchanged_among_every(step).await?.is_empty() {
            return Ok(Vec::new());
        }
        self.unchanged_among_every(1).await
    }

    async fn unchanged_among_every(&self, step: usize) -> Result<Vec<Pages>> {
        let pages = Vec::from_iter(self.fingerprints.iter().step_by(step).map(|(page, _)| *page));
        let extents = self.lookup(self.memory.parent, &pages).await;
        let candidate = |page| Some(Candidate { page, twin: data_at(&extents, page)? });
        let candidates = pages.into_iter().filter_map(candidate).collect();
        let equal = self.equal_to_frames(candidates, Uncached::Skip).await?;
        Ok(union(equal.into_iter().map(|equal| equal.page..equal.page + 1)))
    }

    async fn twins_on_disk(
        &self,
        disk: &ChangedImage<'_>,
        stored: &[Extent],
        hints: &PageHints,
    ) -> Result<Vec<Candidate>> {
        let hints = self.matching(hints).await?;
        let new = |hint: &Hint| Some((hint.fingerprint, (hint.page, data_at(stored, hint.page)?)));
        let new: HashMap<_, _> = hints.iter().filter_map(new).collect();

        let hints =
            Vec::from_iter(hints.into_iter().filter(|it| !new.contains_key(&it.fingerprint)));
        let hinted = Vec::from_iter(hints.iter().map(|hint| hint.page));
        let extents = self.lookup(disk.parent, &hinted).await;
        let old = |hint: &Hint| Some((hint.fingerprint, data_at(&extents, hint.page)?));
        let old: HashMap<_, _> = hints.iter().filter_map(old).collect();

        let (mut in_files, mut in_frames) = (Vec::new(), Vec::new());
        for &(page, fingerprint) in &self.fingerprints {
            if let Some((disk_page, twin)) = new.get(&fingerprint) {
                in_files.push((Candidate { page, twin: twin.clone() }, *disk_page));
            } else if let Some(twin) = old.get(&fingerprint) {
                in_frames.push(Candidate { page, twin: twin.clone() });
            }
        }
        retain_well_used(&mut in_files, |(candidate, _)| &candidate.twin);
        retain_well_used(&mut in_frames, |candidate| &candidate.twin);
        let (mut twins, more) = futures::try_join!(
            self.equal_to_files(in_files, disk),
            self.equal_to_frames(in_frames, Uncached::FetchIfWorthIt),
        )?;
        twins.extend(more);
        Ok(twins)
    }

    /// The hints that have the fingerprint of a changed page.
    async fn matching(&self, hints: &PageHints) -> Result<Vec<Hint>> {
        let max_bytes = FREE_HINT_BYTES.max(self.fingerprints.len() as u64 * PAGE_SIZE / 8);
        let (hints, fingerprints) = (hints.clone(), self.fingerprints.clone());
        run_blocking(move || {
            let room = fingerprints.into_iter().map(|(_, it)| (it, HINTS_PER_PAGE));
            let (mut room, mut found) = (room.collect::<HashMap<_, _>>(), Vec::new());
            let scanned = hints.scan(max_bytes, |hint| {
                if let Some(room @ 1..) = room.get_mut(&hint.fingerprint) {
                    *room -= 1;
                    found.push(hint);
                }
            });
            if let Err(error) = scanned {
                tracing::debug!(%error, "cannot read the hints");
            }
            Ok(found)
        })
        .await
    }

    /// Keeps the candidates that equal the changed disk page whose number comes with each.
    async fn equal_to_files(
        &self,
        candidates: Vec<(Candidate, u64)>,
        disk: &ChangedImage<'_>,
    ) -> Result<Vec<Candidate>> {
        in_parallel(in_batches(candidates, to_usize(BATCH_PAGES)), |batch| {
            let (read_memory, read_disk) = (self.memory.page_reader(), disk.page_reader());
            run_blocking(move || {
                let mut equal = Vec::new();
                for (candidate, disk_page) in batch {
                    if read_memory(candidate.page)? == read_disk(disk_page)? {
                        equal.push(candidate);
                    }
                }
                Ok(equal)
            })
        })
        .await
    }

    /// Keeps the candidates that equal their twins. It decodes each frame once.
    async fn equal_to_frames(
        &self,
        candidates: Vec<Candidate>,
        uncached: Uncached,
    ) -> Result<Vec<Candidate>> {
        let mut by_frame: BTreeMap<FrameRef, Vec<Candidate>> = BTreeMap::new();
        for candidate in candidates {
            by_frame.entry(candidate.twin.frame.clone()).or_default().push(candidate);
        }
        let batches = in_batches(Vec::from_iter(by_frame), BATCH_FRAMES);
        in_parallel(batches, |batch| self.compare_batch(batch, uncached)).await
    }

    async fn compare_batch(
        &self,
        batch: Vec<(FrameRef, Vec<Candidate>)>,
        uncached: Uncached,
    ) -> Result<Vec<Candidate>> {
        let wanted = batch.iter().map(|(frame, _)| frame.clone()).collect();
        let mut frames = self.reader.local_pages(wanted).await?;
        if uncached == Uncached::FetchIfWorthIt {
            let worth_it = batch.iter().filter(|(frame, candidates)| {
                candidates.len() >= PAGES_WORTH_A_FETCH && !frames.contains_key(frame)
            });
            let wanted = worth_it.map(|(frame, _)| frame.clone()).collect();
            frames.extend(self.ask_store(self.reader.pages(wanted)).await);
        }
        let read_memory = self.memory.page_reader();
        run_blocking(move || {
            let mut equal = Vec::new();
            for (frame, candidates) in batch {
                let Some(content) = frames.get(&frame) else { continue };
                for candidate in candidates {
                    let twin = &content[to_usize(candidate.twin.skip) * PAGE_LEN..][..PAGE_LEN];
                    if read_memory(candidate.page)? == twin {
                        equal.push(candidate);
                    }
                }
            }
            Ok(equal)
        })
        .await
    }

    async fn lookup(&self, image: &ImageRef, pages: &[u64]) -> Vec<Extent> {
        let wanted = union(pages.iter().map(|page| *page..page + 1));
        self.ask_store(manifest::lookup(self.reader, image.root.as_ref(), wanted)).await
    }

    /// The upload does not need these reads. So one that fails or is slow gives nothing, and no more
    /// are made for this window.
    async fn ask_store<T: Default>(&self, read: impl Future<Output = Result<T>>) -> T {
        if self.has_store_failed.load(Ordering::Relaxed) {
            return T::default();
        }
        match timeout(STORE_TIMEOUT, read).await {
            Ok(Ok(found)) => return found,
            Ok(Err(error)) => tracing::warn!(%error, "some pages may be stored twice"),
            Err(_) => tracing::warn!("the store is slow, so some pages may be stored twice"),
        }
        self.has_store_failed.store(true, Ordering::Relaxed);
        T::default()
    }
}

impl ChangedImage<'_> {
    /// A function that reads one of the changed pages. It blocks.
    fn page_reader(&self) -> impl Fn(u64) -> Result<Vec<u8>> + Send + use<> {
        let (runs, len) = (self.runs.clone(), self.parent.len);
        move |page| pages::read(&Vec::from_iter(within(&runs, page..page + 1)), len)
    }
}

/// A failed search costs only the saving.
fn optional<T>(found: Result<Vec<T>>) -> Vec<T> {
    let warn = |error: &Error| tracing::warn!(%error, "some pages may be stored twice");
    found.inspect_err(warn).unwrap_or_default()
}

/// Drops the candidates for each frame of which they would use only a few pages.
fn retain_well_used<T>(candidates: &mut Vec<T>, twin_of: fn(&T) -> &Data) {
    let mut used: HashMap<FrameRef, u32> = HashMap::new();
    for twin in candidates.iter().map(twin_of) {
        *used.entry(twin.frame.clone()).or_default() |= 1_u32 << twin.skip;
    }
    candidates.retain(|candidate| {
        let frame = &twin_of(candidate).frame;
        used[frame].count_ones() >= MIN_SHARED_PAGES.min(frame.content.pages().into())
    });
}

fn covers(runs: &[Pages], page: u64) -> bool {
    within(runs, page..page + 1).next().is_some()
}

fn in_batches<T>(items: Vec<T>, len: usize) -> Vec<Vec<T>> {
    let (count, mut items) = (items.len().div_ceil(len), items.into_iter());
    (0..count).map(|_| items.by_ref().take(len).collect()).collect()
}

/// Works on a few batches at a time, and joins their results in order.
async fn in_parallel<B, T, F>(batches: Vec<B>, work: impl FnMut(B) -> F) -> Result<Vec<T>>
where
    F: Future<Output = Result<Vec<T>>>,
{
    stream::iter(batches).map(work).buffered(*BATCHES_AT_ONCE).try_concat().await
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use object_store::memory::InMemory;

    use super::*;
    use crate::chunk::{Content, Series};
    use crate::{Change, DataKey, Keyring, Store, StoreConfig};

    fn written<'a>(parent: &'a ImageRef, bytes: &[u8]) -> ChangedImage<'a> {
        let file = Arc::new(tempfile::tempfile().unwrap());
        file.write_all_at(bytes, 0).unwrap();
        let change = Change { file: Some(file), ranges: Vec::from_iter(Some(0..parent.len)) };
        ChangedImage { parent, runs: pages::resolve(vec![change], parent.len).unwrap().into() }
    }

    #[test]
    fn windows_are_bounded_and_hold_every_page_in_order() {
        let store =
            Store::with_object_store(Arc::new(InMemory::new()), StoreConfig::new("memory:"));
        let parent = ImageRef::zeros((2 * WINDOW_PAGES + 1) * PAGE_SIZE);
        let reader = store.reader(Keyring::default());
        let windows = MemoryWindows::of(&reader, &written(&parent, &[])).unread;
        let pages = Vec::from_iter(windows.flat_map(|it| union(it.runs.iter().map(Run::pages))));
        let (one, two) = (WINDOW_PAGES, 2 * WINDOW_PAGES);
        assert_eq!(pages, [0..one, one..two, two..two + 1]);
    }

    /// An upload corrects the hints of the pages that it writes, so only a collision gets this far.
    #[tokio::test]
    async fn a_page_with_the_fingerprint_of_a_new_disk_page_is_still_compared() {
        let store =
            Store::with_object_store(Arc::new(InMemory::new()), StoreConfig::new("memory:"));
        let (reader, dir) = (store.reader(Keyring::default()), tempfile::tempdir().unwrap());
        let memory = [[1; PAGE_LEN], [2; PAGE_LEN]].concat();
        let mut disk = memory.clone();
        disk[PAGE_LEN - 1] = 0;
        let hints = PageHints::beside(&dir.path().join("layers"));
        hints.create().unwrap();
        hints.record(0, &memory);

        let key = DataKey::generate().id();
        let series = Arc::new(Series { upload_id: "up".into(), id: [0; 16], key });
        let frame = FrameRef { series, chunk: 0, offset: 8, len: 99, content: Content::Pages(2) };
        let stored = [Extent { pages: 0..2, data: Some(Data { frame, skip: 0 }) }];
        let parent = ImageRef::zeros(2 * PAGE_SIZE);
        let changed = ChangedMemory::read(&reader, written(&parent, &memory)).await.unwrap();
        let found = changed.deduplicate(&written(&parent, &disk), &stored, &hints).await;
        assert_eq!(found.shared, [stored[0].slice(1..2)]);
        assert_eq!(Vec::from_iter(found.rest.iter().flat_map(Run::pages)), [0]);
    }
}
