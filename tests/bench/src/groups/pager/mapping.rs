//! A file mapped as a VMM maps its memory.

use std::{
    ffi::c_void,
    fs::File,
    num::NonZero,
    ptr::NonNull,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

pub struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: It is only ever read.
unsafe impl Sync for Mapping {}

pub struct PageReads {
    /// What was read at each offset.
    pub words: Vec<u64>,
    /// The time of each read, sorted.
    pub times: Vec<Duration>,
    pub per_second: f64,
}

impl Mapping {
    pub fn of(file: &File) -> Result<Self> {
        let len = NonZero::try_from(usize::try_from(file.metadata()?.len())?)?;
        // SAFETY: The kernel chooses the address, so no other memory is replaced.
        let start =
            unsafe { mmap(None, len, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE, file, 0) };
        Ok(Self { start: start?, len: len.get() })
    }

    pub fn touch(&self, offsets: &[usize], threads: usize) -> PageReads {
        let began = Instant::now();
        let (words, mut times): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            let parts = offsets.chunks(offsets.len().div_ceil(threads));
            let read_all = |part: &[usize]| Vec::from_iter(part.iter().map(|at| self.read(*at)));
            let readers = Vec::from_iter(parts.map(|part| scope.spawn(move || read_all(part))));
            readers.into_iter().flat_map(|it| it.join().expect("the offsets are good")).unzip()
        });
        let per_second = offsets.len() as f64 / began.elapsed().as_secs_f64();
        times.sort();
        PageReads { words, times, per_second }
    }

    fn read(&self, offset: usize) -> (u64, Duration) {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.len);
        let began = Instant::now();
        // SAFETY: The word is aligned and inside the mapping.
        let word = unsafe { self.start.byte_add(offset).cast::<u64>().read_volatile() };
        (word, began.elapsed())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: This is the whole mapping, and nothing borrows from it.
        _ = unsafe { munmap(self.start, self.len) };
    }
}
