//! Finds a paused guest's changed pages by their content, with no help from its VMM.

use std::{collections::HashMap, fs::File, mem, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_128;

use super::{MemoryMap, Pages, pagemap::PAGE};
use crate::sys::process::Process;

const PAGE_BYTES: usize = 4096;
const COPY_BYTES: usize = 1 << 20;

/// A digest of each page as it was last saved, by offset. The kernel knows only which pages were
/// ever written, so the digests are what makes a save incremental.
/// The hash need not resist an attacker: a collision would harm only the guest that made it.
#[derive(Default)]
pub struct PageDiff(HashMap<u64, u128>);

impl PageDiff {
    /// Lays `pages` over the file `changes`. After a failure, the next call writes all of them.
    pub async fn save(
        &mut self,
        process: &Process,
        map: MemoryMap,
        changes: &Path,
        pages: Pages,
    ) -> Result<()> {
        let mut diff = mem::take(self);
        if pages == Pages::All {
            diff.0.clear();
        }
        let memory = File::open(process.proc("mem"))?;
        let changes = File::options().write(true).open(changes)?;
        let copy = move || diff.copy_changed(&memory, &map, &changes).map(|()| diff);
        *self = tokio::task::spawn_blocking(copy).await??;
        Ok(())
    }

    pub fn note_saved(&mut self, offset: u64, bytes: &[u8]) {
        self.0.extend((0..).map(|n| offset + n * PAGE).zip(bytes.chunks(PAGE_BYTES).map(xxh3_128)));
    }

    fn copy_changed(&mut self, memory: &File, map: &MemoryMap, changes: &File) -> Result<()> {
        let mut buffer = vec![0; COPY_BYTES];
        for run in map.written()? {
            for start in (0..run.len).step_by(COPY_BYTES) {
                let piece = &mut buffer[..usize::try_from(run.len - start)?.min(COPY_BYTES)];
                memory.read_exact_at(piece, run.address + start).context("reading guest memory")?;
                let offsets = (0..).map(|page| run.offset + start + page * PAGE);
                for (page, offset) in piece.chunks(PAGE_BYTES).zip(offsets) {
                    let digest = xxh3_128(page);
                    if self.0.insert(offset, digest) != Some(digest) {
                        changes.write_all_at(page, offset).context("writing changed pages")?;
                    }
                }
            }
        }
        Ok(())
    }
}
