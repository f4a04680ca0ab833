//! The memory of a VM's local captures, as a stack of layers like its disk's.
//!
//! ```text
//! the VMM saves ─► `changes` ── push ─► layer ── upload, commit ─► removed
//! ```
//!
//! A VMM always writes into the one `changes` file, so a capture that must outlast the next moves
//! its pages out. A layer is a sparse file that is named for the disk's seal at the same capture.
//! The guest's saved memory is its last committed snapshot's, then each layer in order, and then
//! `changes`. A kill leaves that true at every point, since a page leaves `changes` only once a layer
//! has it, and the oldest layer is removed first. Nothing is synced, as a host crash ends the VM.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use coppice_pager::Sealed;
use coppice_storage::{Change, data_ranges};
use nix::fcntl::{FallocateFlags, fallocate};

use super::dir::unlink;

const COPY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct MemoryLayers(pub PathBuf);

impl MemoryLayers {
    /// Moves the pages of `changes` into a new top layer, and returns their size. It blocks.
    pub fn push(&self, changes: &Path, memory_bytes: u64, sealed: Sealed) -> Result<u64> {
        match fs::create_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made?,
        }
        let changes = File::options().read(true).write(true).open(changes)?;
        let path = self.path(sealed);
        let layer = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        // `changes` still has every page, and the disk may be full.
        let moved = copy_pages(&changes, &layer, memory_bytes)
            .inspect_err(|_| _ = fs::remove_file(&path))?;
        empty(&changes, memory_bytes)?;
        Ok(moved)
    }

    /// The layers after the seal `since` and up to `through`, oldest first. It blocks.
    pub fn changes(
        &self,
        since: Option<Sealed>,
        through: Option<Sealed>,
    ) -> io::Result<Vec<Change>> {
        let wanted = self.up_to(through)?.into_iter().filter(|sealed| Some(*sealed) > since);
        wanted.map(|sealed| sparse_change(File::open(self.path(sealed))?)).collect()
    }

    /// Removes the layers up to a seal, or all of them, once a committed snapshot holds them.
    pub async fn remove(&self, through: Option<Sealed>) -> Result<()> {
        let paths = Vec::from_iter(self.up_to(through)?.into_iter().map(|it| self.path(it)));
        if paths.is_empty() { Ok(()) } else { unlink::remove(paths).await }
    }

    fn up_to(&self, through: Option<Sealed>) -> io::Result<Vec<Sealed>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut seals = Vec::new();
        for entry in entries {
            let number = entry?.file_name().to_string_lossy().parse();
            seals.extend(number.map(Sealed::from_number));
        }
        seals.retain(|sealed| through.is_none_or(|last| *sealed <= last));
        seals.sort_unstable();
        Ok(seals)
    }

    fn path(&self, sealed: Sealed) -> PathBuf {
        self.0.join(format!("{:08}", sealed.number()))
    }
}

/// Makes `to` a sparse copy of the first `len` bytes of `from`, and returns the size of its data.
fn copy_pages(from: &File, to: &File, len: u64) -> Result<u64> {
    to.set_len(len)?;
    let (mut buffer, mut copied) = (vec![0; COPY_BYTES], 0);
    for range in data_ranges(from)? {
        // The VMM may be compromised, and have made its file longer.
        let end = range.end.min(len);
        for start in (range.start..end).step_by(COPY_BYTES) {
            let piece = &mut buffer[..usize::try_from(end - start)?.min(COPY_BYTES)];
            from.read_exact_at(piece, start)?;
            to.write_all_at(piece, start)?;
            copied += piece.len() as u64;
        }
    }
    Ok(copied)
}

/// The pages of a sparse file that are not holes. It blocks.
pub fn sparse_change(file: File) -> io::Result<Change> {
    Ok(Change { ranges: data_ranges(&file)?, file: Some(Arc::new(file)) })
}

/// Makes a file of `len` bytes one hole. It blocks.
pub fn empty(file: &File, len: u64) -> Result<()> {
    let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    Ok(fallocate(file, punch, 0, len.try_into()?)?)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    const PAGES: usize = 16;
    const PAGE: u64 = 4096;
    const BYTES: u64 = PAGES as u64 * PAGE;

    /// Each page is filled with one byte.
    type Memory = [u8; PAGES];

    fn apply(mut memory: Memory, changes: Vec<Change>) -> Memory {
        for Change { file, ranges } in changes {
            for offset in ranges.into_iter().flatten().step_by(4096) {
                let page = usize::try_from(offset / PAGE).unwrap();
                file.as_ref().unwrap().read_exact_at(&mut memory[page..=page], offset).unwrap();
            }
        }
        memory
    }

    #[tokio::test]
    async fn each_capture_is_whole_wherever_a_move_or_a_removal_is_cut_short() {
        for seed in 0..20 {
            let (mut random, dir) = (SmallRng::seed_from_u64(seed), tempfile::tempdir().unwrap());
            let (layers, path) =
                (MemoryLayers(dir.path().join("memory")), dir.path().join("changes"));
            let changes = File::create(&path).unwrap();
            changes.set_len(BYTES).unwrap();
            let (mut live, mut head, mut queue) = ([9; PAGES], [9; PAGES], Vec::new());

            for sealed in (1..40).map(Sealed::from_number) {
                let page = random.random_range(0..PAGES);
                live[page] = random.random_range(0..4);
                changes.write_all_at(&[live[page]; 4096], page as u64 * PAGE).unwrap();
                if layers.0.exists() && random.random_bool(0.2) {
                    // The worker is killed during the move, with half a page copied.
                    let torn = File::create(layers.path(sealed)).unwrap();
                    torn.set_len(BYTES).unwrap();
                    torn.write_all_at(&[0xee; 100], page as u64 * PAGE).unwrap();
                    queue.clear();
                    continue;
                }
                layers.push(&path, BYTES, sealed).unwrap();
                assert_eq!(data_ranges(&changes).unwrap(), []);
                assert_eq!(apply(head, layers.changes(None, Some(sealed)).unwrap()), live);
                if let Some(&(since, parent)) = queue.last() {
                    let step = layers.changes(Some(since), Some(sealed)).unwrap();
                    assert_eq!(apply(parent, step), live, "seed {seed}");
                }
                queue.push((sealed, live));

                if random.random_bool(0.4) {
                    let committed;
                    (committed, head) = queue.remove(0);
                    let removed = committed.number().saturating_sub(random.random_range(0..3));
                    layers.remove(Some(Sealed::from_number(removed))).await.unwrap();
                }
            }
            layers.remove(None).await.unwrap();
            assert!(layers.changes(None, None).unwrap().is_empty());
        }
    }
}
