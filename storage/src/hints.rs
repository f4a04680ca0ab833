//! Hints of what a VM's disk pages hold, which let an upload find them again in the VM's memory.
//!
//! A hint is part of a page's hash, and the page's number. It is never trusted: an upload compares
//! the bytes before it shares a page. So the file is neither synced, locked nor checked, any process
//! may write it, and a hint that is lost, stale or false costs only the saving.
//!
//! The file is a sparse table of little-endian 64-bit entries. Page `n` has slot `n % SLOTS`, and
//! its entry is the fingerprint with `n / SLOTS` in the low bits. An empty slot is zeros.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, mpsc};
use std::{io, mem, thread};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::{MAX_IMAGE_LEN, PAGE_LEN, PAGE_SIZE, data_ranges, to_usize};

/// Pages that are 32 GiB apart share a slot, which bounds the file at 64 MiB.
const SLOTS: u64 = 1 << 23;
const ENTRY_SIZE: u64 = 8;
/// The bits of an entry that say which of its slot's pages it describes.
const PAGE_BITS: u64 = MAX_IMAGE_LEN / PAGE_SIZE / SLOTS - 1;
/// How many hints wait in memory before they are written.
const PENDING_HINTS: usize = 256;
/// More than this wait only if the host's disk has stalled, and are then dropped.
const MAX_PENDING_HINTS: usize = 16 << 10;
const SCAN_LEN: usize = 64 << 10;

/// One thread writes the hints of all disks, so that a guest's read never waits for that.
static WRITER: LazyLock<mpsc::Sender<PageHints>> = LazyLock::new(|| {
    let (writer, due) = mpsc::channel::<PageHints>();
    let write = move || due.into_iter().for_each(|hints| hints.flush());
    if let Err(error) = thread::Builder::new().name("hints".into()).spawn(write) {
        tracing::warn!(%error, "cannot start the thread that writes hints");
    }
    writer
});

/// The high bits of a fast hash of a page. Anyone can make two pages that share one.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    /// A page of zeros has none, since it is never stored.
    pub fn of(page: &[u8]) -> Option<Self> {
        (page != [0; PAGE_LEN]).then(|| Self(xxh3_64(page) & !PAGE_BITS))
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Hint {
    pub page: u64,
    pub fingerprint: Fingerprint,
}

/// The hints of one VM's disk. It keeps no file open, and clones share what is not yet written.
#[derive(Clone, Debug)]
pub struct PageHints {
    path: PathBuf,
    pending: Arc<Mutex<Vec<Hint>>>,
    /// Held while hints are written, so that a flush waits for the one before.
    flushing: Arc<Mutex<()>>,
}

impl PageHints {
    /// The hints in the file that has the name of `path`, with the extension `hints`.
    pub fn beside(path: &Path) -> Self {
        let (pending, flushing) = Default::default();
        Self { path: path.with_extension("hints"), pending, flushing }
    }

    /// Makes the file, unless it exists. Without it, hints are dropped. Nothing else makes it, so a
    /// late write cannot bring it back into a directory that is being removed.
    pub fn create(&self) -> io::Result<()> {
        let mut options = File::options();
        options.write(true).create(true).truncate(false).mode(0o600).open(&self.path).map(drop)
    }

    /// Notes the whole pages among `bytes`, which the disk holds at `offset`. It does no I/O.
    pub fn record(&self, offset: u64, bytes: &[u8]) {
        let first = offset.div_ceil(PAGE_SIZE);
        let whole = bytes.get(to_usize(first * PAGE_SIZE - offset)..).unwrap_or_default();
        let hints = hints_of(first.., whole);
        let mut pending = self.pending.lock();
        let before = pending.len();
        pending.extend(hints.into_iter().take(MAX_PENDING_HINTS - before));
        if before < PENDING_HINTS && pending.len() >= PENDING_HINTS {
            drop(pending);
            _ = WRITER.send(self.clone());
        }
    }

    /// Writes the hints of `pages`, which lie one after another in `bytes`. It blocks.
    pub(crate) fn write_pages(&self, pages: impl Iterator<Item = u64>, bytes: &[u8]) {
        // Earlier hints go first, so that they do not replace these.
        self.flush();
        self.write_or_log(&hints_of(pages, bytes));
    }

    /// Lets other processes see every hint so far. It blocks.
    pub fn flush(&self) {
        let _flushing = self.flushing.lock();
        let hints = mem::take(&mut *self.pending.lock());
        self.write_or_log(&hints);
    }

    fn write_or_log(&self, hints: &[Hint]) {
        if !hints.is_empty()
            && let Err(error) = self.write(hints)
        {
            tracing::debug!(path = %self.path.display(), %error, "cannot write hints");
        }
    }

    fn write(&self, hints: &[Hint]) -> io::Result<()> {
        let file = File::options().write(true).open(&self.path)?;
        for run in hints.chunk_by(|a, b| a.page % SLOTS + 1 == b.page % SLOTS) {
            let entry = |hint: &Hint| (hint.fingerprint.0 | (hint.page / SLOTS)).to_le_bytes();
            let entries = Vec::from_iter(run.iter().flat_map(entry));
            file.write_all_at(&entries, run[0].page % SLOTS * ENTRY_SIZE)?;
        }
        Ok(())
    }

    /// Gives every hint to `visit`, unless that means reading more than `max_bytes`. It blocks.
    pub(crate) fn scan(&self, max_bytes: u64, mut visit: impl FnMut(Hint)) -> io::Result<()> {
        self.flush();
        let file = File::open(&self.path)?;
        let mut ranges = data_ranges(&file)?;
        ranges.retain(|range| range.end <= SLOTS * ENTRY_SIZE);
        if ranges.iter().map(|range| range.end - range.start).sum::<u64>() > max_bytes {
            return Ok(());
        }
        let mut buffer = vec![0; SCAN_LEN];
        for range in ranges {
            for start in range.clone().step_by(SCAN_LEN) {
                let piece = &mut buffer[..to_usize(range.end - start).min(SCAN_LEN)];
                file.read_exact_at(piece, start)?;
                let entries = piece.as_chunks().0.iter().copied().map(u64::from_le_bytes);
                for (entry, slot) in entries.zip(start / ENTRY_SIZE..).filter(|it| it.0 != 0) {
                    let page = (entry & PAGE_BITS) * SLOTS + slot;
                    visit(Hint { page, fingerprint: Fingerprint(entry & !PAGE_BITS) });
                }
            }
        }
        Ok(())
    }
}

fn hints_of(pages: impl Iterator<Item = u64>, bytes: &[u8]) -> Vec<Hint> {
    let hint = |(bytes, page)| Some(Hint { page, fingerprint: Fingerprint::of(bytes)? });
    bytes.chunks_exact(PAGE_LEN).zip(pages).filter_map(hint).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_pages_are_hinted_anywhere_on_a_disk_in_a_bounded_file() {
        let dir = tempfile::tempdir().unwrap();
        let hints = PageHints::beside(&dir.path().join("layers"));
        let last = MAX_IMAGE_LEN / PAGE_SIZE - 1;
        hints.create().unwrap();
        hints.record(100, &[1; 2 * PAGE_LEN]);
        hints.record(5 * PAGE_SIZE, &[0; PAGE_LEN]);
        hints.record((SLOTS + 2) * PAGE_SIZE, &[1; PAGE_LEN]);
        hints.record(last * PAGE_SIZE, &[1; PAGE_LEN]);

        let mut found = Vec::new();
        hints.scan(u64::MAX, |hint| found.push(hint)).unwrap();
        let fingerprint = Fingerprint::of(&[1; PAGE_LEN]).unwrap();
        assert_eq!(found, [1, SLOTS + 2, last].map(|page| Hint { page, fingerprint }));
        assert_eq!(hints.path.metadata().unwrap().len(), 64 << 20);
        hints.scan(PAGE_SIZE, |_| panic!("the scan is over its limit")).unwrap();
    }
}
