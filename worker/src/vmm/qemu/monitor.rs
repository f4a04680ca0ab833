//! Pauses, resumes and saves a QEMU guest.

use std::{collections::HashMap, fs::File, mem, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::api::execute;
use crate::{
    jail::Process,
    vmm::{Files, Launch, MemoryMap, Monitor, Pages, name, pagemap::PAGE},
};

const PAGE_BYTES: usize = 4096;
const COPY_BYTES: usize = 1 << 20;

/// A digest of each page as it was last saved, by offset. QEMU keeps no log of writes, and the
/// kernel knows only which pages were ever written, so this is what makes a save incremental.
/// The hash need not resist an attacker: a collision would harm only the guest that made it.
type Digests = HashMap<u64, u128>;

pub struct QemuMonitor {
    process: Process,
    files: Files,
    saved: Digests,
}

impl QemuMonitor {
    pub fn new(process: Process, files: Files) -> Self {
        Self { process, files, saved: Digests::new() }
    }
}

#[async_trait]
impl Monitor for QemuMonitor {
    async fn start(&mut self, _: &Launch) -> Result<()> {
        // The command line said it all. While the state is loading, this takes effect afterwards.
        self.resume().await
    }

    async fn pause(&mut self) -> Result<()> {
        execute(&self.process, "stop", json!({})).await
    }

    async fn resume(&mut self) -> Result<()> {
        execute(&self.process, "cont", json!({})).await
    }

    async fn save(&mut self, pages: Pages) -> Result<()> {
        // In spite of its name, this is how to get the device state without the memory.
        let target = json!({"filename": name::DEVICES, "live": false});
        execute(&self.process, "xen-save-devices-state", target).await?;

        let mut saved = mem::take(&mut self.saved);
        if pages == Pages::All {
            saved.clear();
        }
        let (process, changes) = (self.process.clone(), self.files.changes.clone());
        let copy = move || copy_changed(&process, &changes, &mut saved).map(|()| saved);
        self.saved = tokio::task::spawn_blocking(copy).await??;
        Ok(())
    }
}

fn copy_changed(process: &Process, changes: &Path, saved: &mut Digests) -> Result<()> {
    let changes = File::options().write(true).open(changes)?;
    let memory = File::open(process.proc("mem"))?;
    let map = MemoryMap::of(process)?;
    ensure!(map.mapped_bytes() == changes.metadata()?.len(), "QEMU has not mapped all its memory");

    let mut buffer = vec![0; COPY_BYTES];
    for run in map.written()? {
        for start in (0..run.len).step_by(COPY_BYTES) {
            let piece = &mut buffer[..usize::try_from(run.len - start)?.min(COPY_BYTES)];
            memory.read_exact_at(piece, run.address + start).context("reading guest memory")?;
            let offsets = (0..).map(|page| run.offset + start + page * PAGE);
            for (page, offset) in piece.chunks(PAGE_BYTES).zip(offsets) {
                let digest = xxh3_128(page);
                if saved.insert(offset, digest) != Some(digest) {
                    changes.write_all_at(page, offset).context("writing changed pages")?;
                }
            }
        }
    }
    Ok(())
}
