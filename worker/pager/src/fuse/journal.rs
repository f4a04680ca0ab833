//! The unanswered requests, in shared memory that outlives the process.
//!
//! The journal is a sparse file of equal slots. Each begins with one request, as the kernel sent
//! it. A slot may also hold a request that has been answered, so only the kernel can say which
//! ones count.

use std::{fs::File, io, num::NonZero, os::unix::fs::FileExt, slice};

use nix::{
    fcntl::{FallocateFlags, fallocate},
    sys::mman::{MapFlags, ProtFlags, mlock, mmap},
};
use parking_lot::Mutex;

use super::protocol::{ID_END, MAX_REQUEST, Request};

const SLOT: u64 = MAX_REQUEST as u64;

pub struct Journal {
    file: File,
    free: Mutex<FreeSlots>,
}

/// The offset of a slot in use. Dropping it leaves the request for a successor.
#[must_use]
pub struct Slot(u64);

struct FreeSlots {
    released: Vec<u64>,
    /// Every slot from this offset on is free.
    end: u64,
}

impl Journal {
    /// Opens a journal, and returns the requests in it for which `keep` returns something.
    pub fn open<T>(
        file: File,
        mut keep: impl FnMut(&Request) -> io::Result<Option<T>>,
    ) -> io::Result<(Self, Vec<(Slot, T)>)> {
        let end = file.metadata()?.len().next_multiple_of(SLOT);
        file.set_len(end)?;
        let journal = Self { file, free: Mutex::new(FreeSlots { released: Vec::new(), end }) };
        let mut kept = Vec::new();
        for slot in (0..end).step_by(MAX_REQUEST).map(Slot) {
            let mut len = [0; 4];
            journal.file.read_exact_at(&mut len, slot.0)?;
            let mut bytes = vec![0; MAX_REQUEST.min(u32::from_ne_bytes(len) as usize)];
            journal.file.read_exact_at(&mut bytes, slot.0)?;
            match Request::parse(&bytes).as_ref().map_or(Ok(None), &mut keep)? {
                Some(value) => kept.push((slot, value)),
                None => journal.release(slot),
            }
        }
        Ok((journal, kept))
    }

    /// Maps a slot for the rest of the process's life, as a buffer to receive requests in.
    pub fn buffer(&self) -> io::Result<&'static mut [u8]> {
        let offset = self.take().0.cast_signed();
        fallocate(&self.file, FallocateFlags::empty(), offset, SLOT.cast_signed())?;
        let len = NonZero::new(MAX_REQUEST).expect("it is not zero");
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: The mapping is new, lies within the file and is never unmapped. Its slot is
        // never released, and no successor opens the journal while this process runs.
        let buffer = unsafe {
            let start = mmap(None, len, access, MapFlags::MAP_SHARED, &self.file, offset)?;
            // The kernel fails a request if it must fault in the buffer for a process that is
            // being killed. So every page is mapped now, and is locked where that is allowed.
            _ = mlock(start, MAX_REQUEST);
            slice::from_raw_parts_mut(start.cast().as_ptr(), MAX_REQUEST)
        };
        buffer.fill(0);
        Ok(buffer)
    }

    /// Copies a request out of a buffer, so that the buffer can take the next.
    pub fn keep(&self, request: &Request) -> io::Result<Slot> {
        let slot = self.take();
        // The id goes last, so that a torn copy is not taken for the request.
        let (id, rest) = request.bytes.split_at(ID_END);
        self.file.write_all_at(rest, slot.0 + ID_END as u64)?;
        self.file.write_all_at(id, slot.0)?;
        Ok(slot)
    }

    /// Frees the slot of a request that has been answered.
    pub fn release(&self, slot: Slot) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // A failure costs only memory.
        _ = fallocate(&self.file, punch, slot.0.cast_signed(), SLOT.cast_signed());
        self.free.lock().released.push(slot.0);
    }

    fn take(&self) -> Slot {
        let mut free = self.free.lock();
        Slot(free.released.pop().unwrap_or_else(|| {
            free.end += SLOT;
            free.end - SLOT
        }))
    }
}
