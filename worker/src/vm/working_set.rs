//! The pages that a guest touches just after a restore, which the next restore fetches ahead.

use std::{
    collections::VecDeque, fs::File, ops::Range, os::unix::fs::FileExt, path::PathBuf,
    time::Duration,
};

use nix::fcntl::{
    PosixFadviseAdvice::{POSIX_FADV_RANDOM, POSIX_FADV_WILLNEED},
    posix_fadvise,
};
use prost::Message;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use crate::{sys::process::Process, vmm::MemoryMap};

const WINDOW: Duration = Duration::from_secs(2);
/// Fetching more ahead would cost a guest that does not need it again.
const MAX_BYTES: u64 = 64 << 20;
/// The most that the kernel reads from the pager for one piece of advice.
const PIECE_BYTES: usize = 64 << 10;
const PIECES_AT_ONCE: usize = 4;

/// The stored form: the distance to each range from the end of the one before, then its length,
/// in bytes. A later format takes another field.
#[derive(Clone, PartialEq, Message)]
pub struct WorkingSet {
    #[prost(uint64, repeated, tag = "1")]
    steps: Vec<u64>,
}

impl WorkingSet {
    /// Takes sorted ranges that do not overlap, and keeps as many as fit.
    fn new(ranges: &[Range<u64>]) -> Self {
        let (mut steps, mut end, mut room) = (Vec::new(), 0, MAX_BYTES);
        for range in ranges {
            let len = (range.end - range.start).min(room);
            if len == 0 {
                break;
            }
            steps.extend([range.start.saturating_sub(end), len]);
            (end, room) = (range.end, room - len);
        }
        Self { steps }
    }

    pub fn ranges(&self) -> Vec<Range<u64>> {
        let mut end = 0_u64;
        let range = |&[gap, len]: &[u64; 2]| {
            let start = end.saturating_add(gap);
            end = start.saturating_add(len);
            start..end
        };
        self.steps.as_chunks().0.iter().map(range).collect()
    }
}

/// Brings `ranges` of a memory file into the host's page cache, while the VMM is still starting.
///
/// The pager fetches them from the store, but a guest would still wait for it at each first touch.
pub fn warm(memory: PathBuf, ranges: Vec<Range<u64>>) {
    tokio::task::spawn_blocking(move || -> anyhow::Result<()> {
        let file = File::open(memory)?;
        posix_fadvise(&file, 0, 0, POSIX_FADV_RANDOM)?;
        let mut pieces = ranges.into_iter().flat_map(|range| {
            let starts = range.clone().step_by(PIECE_BYTES);
            starts.map(move |start| start..range.end.min(start + PIECE_BYTES as u64))
        });
        let mut under_way = VecDeque::new();
        loop {
            for piece in pieces.by_ref().take(PIECES_AT_ONCE - under_way.len()) {
                let (start, len) = (piece.start.try_into()?, (piece.end - piece.start).try_into()?);
                posix_fadvise(&file, start, len, POSIX_FADV_WILLNEED)?;
                under_way.push_back(piece);
            }
            // Waiting for the oldest keeps the guest's own faults from queueing behind them all.
            let Some(oldest) = under_way.pop_front() else { return Ok(()) };
            file.read_exact_at(&mut [0], oldest.end - 1)?;
        }
    });
}

/// Records the pages that a VM touches just after its restore.
pub struct Recording {
    cut_short: oneshot::Sender<()>,
    result: AbortOnDropHandle<Option<WorkingSet>>,
}

impl Recording {
    pub fn start(vmm: Process) -> Self {
        let (cut_short, wanted) = oneshot::channel();
        let result = tokio::spawn(async move {
            _ = tokio::time::timeout(WINDOW, wanted).await;
            let touched = tokio::task::spawn_blocking(move || MemoryMap::of(&vmm)?.touched());
            Some(WorkingSet::new(&touched.await.ok()?.ok()?))
        });
        Self { cut_short, result: AbortOnDropHandle::new(result) }
    }

    pub async fn finish(self) -> Option<WorkingSet> {
        _ = self.cut_short.send(());
        self.result.await.ok()?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_never_changes() {
        let ranges = [4096..8192, 1 << 32..(1 << 32) + 4096];
        let stored = b"\x0a\x0b\x80\x20\x80\x20\x80\xc0\xff\xff\x0f\x80\x20";
        assert_eq!(WorkingSet::new(&ranges).encode_to_vec(), stored);
        assert_eq!(WorkingSet::decode(&stored[..]).unwrap().ranges(), ranges);
    }

    #[test]
    fn a_large_set_is_cut_to_the_limit() {
        let ranges = WorkingSet::new(&[0..4096, 8192..1 << 30, 1 << 31..1 << 32]).ranges();
        assert_eq!(ranges, [0..4096, 8192..MAX_BYTES + 4096]);
    }
}
