//! Keeps space for the log, so that a scheduler on a full disk can still commit a delete.
//!
//! sled does not recover from a failed write, so the space must be there beforehand. It cannot be
//! left free either, since a guest that waits for space on the same disk would take it. So blocks
//! are allocated past the end of sled's main file, and a reserve file lends its own for the length
//! of each write. A filesystem that cannot allocate ahead gets neither.

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::{
    fcntl::{FallocateFlags, fallocate},
    sys::statvfs::fstatvfs,
};
use parking_lot::Mutex;

const MIB: u64 = 1 << 20;
const RESERVE_BYTES: u64 = 24 * MIB;
/// What must be free during a write: enough to extend the main file, and for a page that spills.
const HEADROOM_BYTES: u64 = 8 * MIB;
/// Covers the buffers that sled writes out later, on threads of its own.
const AHEAD_BYTES: u64 = 4 * MIB;

#[derive(Debug)]
pub struct Reserve {
    file: File,
    main_file: PathBuf,
    /// Whether the last write found the disk full. It is locked during each write.
    disk_full: Mutex<bool>,
}

impl Reserve {
    pub fn open(path: &Path, main_file: PathBuf) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        // A copied directory may have a sparse file here, which reserves nothing.
        let found = file.metadata()?;
        if found.blocks() * 512 < found.len() {
            file.set_len(0)?;
        }
        Ok(Self { file, main_file, disk_full: false.into() })
    }

    /// Runs a write to sled with space for it.
    pub fn with_space<T>(&self, write: impl FnOnce() -> T) -> io::Result<T> {
        let mut was_full = self.disk_full.lock();
        let (mut held, is_full) =
            (self.file.metadata()?.len(), free_bytes(&self.file)? < HEADROOM_BYTES);
        if is_full {
            if !*was_full {
                let mib = held / MIB;
                tracing::warn!("the scheduler's disk is full; its log has {mib} MiB in reserve");
            }
            held = held.saturating_sub(HEADROOM_BYTES);
            self.file.set_len(held)?;
        }
        *was_full = is_full;
        // Either allocation takes what it can get. If that is too little, a write fails and says
        // so.
        _ = self.allocate_ahead();
        let written = write();
        while held < RESERVE_BYTES
            && allocate(&self.file, FallocateFlags::empty(), held, MIB).is_ok()
        {
            held += MIB;
        }
        Ok(written)
    }

    /// sled truncates its file at times, which frees these blocks too.
    fn allocate_ahead(&self) -> io::Result<()> {
        let found = self.main_file.metadata()?;
        if found.blocks() * 512 + MIB < found.len() + AHEAD_BYTES {
            let file = File::options().write(true).open(&self.main_file)?;
            allocate(&file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, found.len() + AHEAD_BYTES)?;
        }
        Ok(())
    }
}

fn allocate(file: &File, mode: FallocateFlags, offset: u64, len: u64) -> io::Result<()> {
    Ok(fallocate(file, mode, offset.cast_signed(), len.cast_signed())?)
}

/// The space on the filesystem that holds `file`.
pub fn free_bytes(file: &File) -> io::Result<u64> {
    let stats = fstatvfs(file)?;
    Ok(stats.blocks_available() * stats.fragment_size())
}
