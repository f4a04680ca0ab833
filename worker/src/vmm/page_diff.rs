//! Finds a paused guest's changed and freed pages, with no help from its VMM.
//!
//! A page that the guest writes becomes private to the VMM, and stays so until the VMM discards it
//! on [the guest's word](super::balloon) that it is free. So a page that was private at some save,
//! and is not private now, is free. Its digest is forgotten, so the guest's next write to it is
//! saved even if that restores the old content.

use std::{fs::File, mem, ops::Range, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    MemoryMap, Pages,
    pagemap::{PAGE, Run},
};
use crate::sys::process::Process;

const PAGE_BYTES: usize = 4096;
const COPY_BYTES: usize = 1 << 20;

/// The hash need not resist an attacker: a collision would harm only the guest that made it.
type Digest = [u8; 16];

/// What earlier saves hold. Losing it costs a larger save, and leaves freed pages stored.
#[derive(Default)]
pub struct PageDiff {
    /// The offset and digest of each page that was private at the last save. The kernel knows only
    /// which pages were ever written, so the digests are what makes a save incremental.
    digests: Vec<(u64, Digest)>,
    /// All that was private at any save. Freed pages stay here, because the snapshot that first
    /// names them may fail.
    saved: Vec<Range<u64>>,
}

impl PageDiff {
    /// Records that the parent snapshot holds these whole pages, which are private to the VMM.
    pub fn note_saved(&mut self, offset: u64, bytes: &[u8]) {
        let offsets = (offset..).step_by(PAGE_BYTES);
        self.digests.extend(offsets.zip(bytes.chunks(PAGE_BYTES).map(digest)));
        self.saved.push(offset..offset + bytes.len() as u64);
    }

    /// Lays `pages` over the file `changes`, and returns the freed ranges. After a failure, the
    /// next call writes all private pages.
    pub async fn save(
        &mut self,
        process: &Process,
        map: MemoryMap,
        changes: &Path,
        pages: Pages,
    ) -> Result<Vec<Range<u64>>> {
        let mut diff = mem::take(self);
        if pages == Pages::All {
            diff.digests.clear();
        }
        let memory = File::open(process.proc("mem"))?;
        let changes = File::options().write(true).open(changes)?;
        let copy = move || {
            let freed = diff.copy_changed(&memory, map.written()?, &changes)?;
            anyhow::Ok((diff, freed))
        };
        let (diff, freed) = tokio::task::spawn_blocking(copy).await??;
        *self = diff;
        Ok(freed)
    }

    fn copy_changed(
        &mut self,
        memory: &File,
        mut private: Vec<Run>,
        changes: &File,
    ) -> Result<Vec<Range<u64>>> {
        private.sort_unstable_by_key(|run| run.offset);
        self.digests.sort_by_key(|&(offset, _)| offset);
        let count: u64 = private.iter().map(|run| run.len / PAGE).sum();
        let earlier = mem::replace(&mut self.digests, Vec::with_capacity(count.try_into()?));
        let mut buffer = vec![0; COPY_BYTES];
        for run in &private {
            for start in (0..run.len).step_by(COPY_BYTES) {
                let piece = &mut buffer[..usize::try_from(run.len - start)?.min(COPY_BYTES)];
                memory.read_exact_at(piece, run.address + start).context("reading guest memory")?;
                let offsets = (run.offset + start..).step_by(PAGE_BYTES);
                for (offset, page) in offsets.zip(piece.chunks(PAGE_BYTES)) {
                    let entry = (offset, digest(page));
                    let up_to_here = &earlier[..earlier.partition_point(|it| it.0 <= offset)];
                    if up_to_here.last() != Some(&entry) {
                        changes.write_all_at(page, offset).context("writing changed pages")?;
                    }
                    self.digests.push(entry);
                }
            }
        }
        let private = Vec::from_iter(private.iter().map(Run::range));
        self.saved = union([&self.saved[..], &private[..]].concat());
        Ok(difference(&self.saved, &private))
    }
}

fn digest(page: &[u8]) -> Digest {
    xxh3_128(page).to_ne_bytes()
}

/// Sorts the ranges, and merges those that touch.
fn union(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges.shrink_to_fit();
    ranges
}

/// Both lists are sorted, and each of `parts` lies within one range of `whole`.
fn difference(whole: &[Range<u64>], parts: &[Range<u64>]) -> Vec<Range<u64>> {
    let (mut rest, mut parts) = (Vec::new(), parts.iter().peekable());
    for range in whole {
        let mut start = range.start;
        while let Some(part) = parts.next_if(|part| part.start < range.end) {
            rest.push(start..part.start);
            start = part.end;
        }
        rest.push(start..range.end);
    }
    rest.retain(|range| !range.is_empty());
    rest
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    const PAGES: usize = 24;

    fn page_numbers(ranges: &[Range<u64>]) -> Vec<usize> {
        let offsets = ranges.iter().flat_map(|range| range.clone().step_by(PAGE_BYTES));
        offsets.map(|offset| usize::try_from(offset / PAGE).unwrap()).collect()
    }

    /// Each page is filled with one of a few bytes, so that a write often restores old content.
    #[test]
    fn a_snapshot_has_every_page_in_use_and_zeros_for_the_freed_whichever_uploads_fail() {
        for seed in 0..20 {
            let mut random = SmallRng::seed_from_u64(seed);
            let [memory, changes] = [(); 2].map(|()| tempfile::tempfile().unwrap());
            let (mut diff, mut private, mut stored) =
                (PageDiff::default(), [None; PAGES], [0_u8; PAGES]);
            let write = |page: usize, byte: u8| {
                memory.write_all_at(&[byte; PAGE_BYTES], page as u64 * PAGE).unwrap();
                Some(byte)
            };
            for page in [9, 3, 4] {
                (private[page], stored[page]) = (write(page, 1), 1);
                diff.note_saved(page as u64 * PAGE, &[1; PAGE_BYTES]);
            }
            let mut at_last_save = private;

            for _ in 0..30 {
                for _ in 0..random.random_range(0..12) {
                    let (page, byte) = (random.random_range(0..PAGES), random.random_range(0..3));
                    private[page] = if byte == 0 { None } else { write(page, byte) };
                }
                let offsets = (0..).step_by(PAGE_BYTES).zip(private);
                let runs = offsets.filter(|(_, byte)| byte.is_some());
                let runs = runs.map(|(offset, _)| Run { address: offset, offset, len: PAGE });
                let was_empty = changes.metadata().unwrap().len() == 0;
                let freed = diff.copy_changed(&memory, runs.collect(), &changes).unwrap();

                let mut snapshot = stored;
                for page in 0..PAGES {
                    let mut byte = [0];
                    changes.read_at(&mut byte, page as u64 * PAGE).unwrap();
                    if byte != [0] {
                        assert!(!was_empty || private[page] != at_last_save[page], "seed {seed}");
                        snapshot[page] = byte[0];
                    }
                }
                page_numbers(&freed).into_iter().for_each(|page| snapshot[page] = 0);
                assert_eq!(snapshot, private.map(Option::unwrap_or_default), "seed {seed}");
                at_last_save = private;
                if random.random_bool(0.6) {
                    stored = snapshot;
                    changes.set_len(0).unwrap();
                }
            }
        }
    }
}
