//! The state that a server leaves for its successor, in shared memory.
//!
//! A change is saved before the worker learns of it, and before anything that depends on it is
//! deleted. Each control call can be repeated, so a kill at any point is mended by the retry.
//!
//! ```text
//! file = offset:u64 len:u64 … state … state      two states are written in turn
//! ```
//!
//! The header says which state is current. It is written last, by one call that no kill can split.

use std::{fs::File, io, os::unix::fs::FileExt};

use bytes::Buf;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;
use prost::Message;

use crate::{crash, wire::SavedState};

const FORMAT: u32 = 1;
/// The room for one state. The file is sparse.
const ROOM: u64 = 1 << 30;

pub struct SavedStateFile {
    file: File,
    /// The current state, and its offset.
    current: Mutex<(SavedState, u64)>,
}

impl SavedStateFile {
    pub fn open(file: File) -> io::Result<Self> {
        let mut header = [0; 16];
        file.read_at(&mut header, 0)?;
        let mut header = &header[..];
        let (offset, len) = (header.get_u64_ne(), header.get_u64_ne());
        let mut bytes = vec![0; usize::try_from(len).map_err(io::Error::other)?];
        file.read_exact_at(&mut bytes, offset)?;
        let state = SavedState::decode(&bytes[..])?;
        if state.format > FORMAT {
            let why = format!("its state has format {}, from a later release", state.format);
            return Err(io::Error::other(why));
        }
        Ok(Self { file, current: Mutex::new((SavedState { format: FORMAT, ..state }, offset)) })
    }

    pub fn get(&self) -> SavedState {
        self.current.lock().0.clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut SavedState)) {
        let (state, offset) = &mut *self.current.lock();
        change(state);
        let (next, spare) = if *offset == ROOM { (2 * ROOM, ROOM) } else { (ROOM, 2 * ROOM) };
        if let Err(error) = self.write(&state.encode_to_vec(), next, spare) {
            crash("save the pager's state", &error);
        }
        *offset = next;
    }

    fn write(&self, state: &[u8], offset: u64, spare: u64) -> io::Result<()> {
        self.file.write_all_at(state, offset)?;
        self.file
            .write_all_at([offset, state.len() as u64].map(u64::to_ne_bytes).as_flattened(), 0)?;
        // This also drops the keys of a VM that has been detached.
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(&self.file, punch, spare.cast_signed(), ROOM.cast_signed())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_reads_the_last_whole_state_unless_its_format_is_later() {
        let file = tempfile::tempfile().unwrap();
        let reopen = || SavedStateFile::open(file.try_clone().unwrap());
        for inode in 0..4 {
            let saved = reopen().unwrap();
            assert_eq!(saved.get().next_inode, inode);
            saved.update(|state| state.next_inode += 1);
            let spare = 3 * ROOM - saved.current.lock().1;
            file.write_all_at(b"half of the next state", spare).unwrap();
        }
        reopen().unwrap().update(|state| state.format += 1);
        assert!(reopen().err().unwrap().to_string().contains("later release"));
    }
}
