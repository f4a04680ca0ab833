//! An image in the store, with readahead for sequential reads.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use bytes::Bytes;
use coppice_storage::Image;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// How many sequential runs are tracked at once.
const TRACKED_RUNS: usize = 8;
/// Requests made together arrive in any order, so one this near to a run's end continues it.
const MAX_RUN_GAP: u64 = 256 << 10;
/// Shorter runs get no readahead, so that scattered reads fetch only what they touch.
const MIN_READAHEAD_RUN: u64 = 512 << 10;
const MAX_READAHEAD: u64 = 8 << 20;

pub struct Source {
    image: Image,
    runs: Mutex<ReadaheadTracker>,
    dropped: CancellationToken,
}

impl Source {
    pub fn new(image: Image) -> Arc<Self> {
        let (runs, dropped) = Default::default();
        Arc::new(Self { image, runs, dropped })
    }

    pub async fn read(&self, offset: u64, len: usize) -> Result<Bytes, String> {
        let len = len as u64;
        let data = self.image.read(offset, len).await.map_err(|error| error.to_string())?;
        self.read_ahead_of(offset..offset + len);
        Ok(data)
    }

    /// Reads zeros, and pages that the store has in memory. It never blocks.
    pub fn try_read(&self, offset: u64, len: usize) -> Option<Bytes> {
        let len = len as u64;
        let data = self.image.try_read(offset, len)?;
        self.read_ahead_of(offset..offset + len);
        Some(data)
    }

    /// Like [`Self::try_read`], but a short read may wait for the chunk cache on the host's disk.
    pub fn try_read_blocking(&self, offset: u64, len: usize) -> Option<Bytes> {
        let len = len as u64;
        let data = self.image.try_read_blocking(offset, len)?;
        self.read_ahead_of(offset..offset + len);
        Some(data)
    }

    fn read_ahead_of(&self, read: Range<u64>) {
        let ahead = self.runs.lock().follow(read);
        self.prefetch(ahead.into_iter().collect());
    }

    /// Fills the store's cache in the background, for as long as this source is in use.
    pub fn prefetch(&self, ranges: Vec<Range<u64>>) {
        if ranges.is_empty() {
            return;
        }
        self.in_background(|image| async move {
            if let Err(error) = image.prefetch(&ranges).await {
                tracing::debug!(%error, "a prefetch failed; its pages will come on demand");
            }
        });
    }

    /// Does `work` with the image, for as long as this source is in use.
    pub fn in_background<F>(&self, work: impl FnOnce(Image) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        tokio::spawn(self.dropped.clone().run_until_cancelled_owned(work(self.image.clone())));
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

/// The sequential runs, most recently continued first.
#[derive(Default)]
struct ReadaheadTracker(VecDeque<Run>);

#[derive(Default)]
struct Run {
    bytes_read: u64,
    end: u64,
    fetched_to: u64,
}

impl ReadaheadTracker {
    /// Notes a read, and returns what to fetch ahead of it. That stays within half of what the run
    /// has read, which bounds the waste when it stops.
    fn follow(&mut self, read: Range<u64>) -> Option<Range<u64>> {
        let continued = self.0.iter().position(|run| run.end.abs_diff(read.start) <= MAX_RUN_GAP);
        let mut run = continued.and_then(|index| self.0.remove(index)).unwrap_or_default();
        run.bytes_read += read.end.saturating_sub(read.start.max(run.end));
        run.end = run.end.max(read.end);

        let window = MAX_READAHEAD.min(run.bytes_read / 2);
        let ahead = run.fetched_to.max(run.end)..run.end + window;
        let due = run.bytes_read >= MIN_READAHEAD_RUN && ahead.end >= ahead.start + window / 4;
        if due {
            run.fetched_to = ahead.end;
        }
        self.0.truncate(TRACKED_RUNS - 1);
        self.0.push_front(run);
        due.then_some(ahead)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 64 << 10;

    #[test]
    fn short_runs_and_repeats_fetch_nothing_ahead() {
        let mut runs = ReadaheadTracker::default();
        for piece in 0..100 {
            for at in (0..6).map(|step| piece * (10 << 20) + step * STEP) {
                assert_eq!(runs.follow(at..at + STEP), None);
                assert_eq!(runs.follow(at..at + STEP), None);
            }
        }
    }

    #[test]
    fn interleaved_long_runs_are_each_fetched_ahead_once_and_within_bounds() {
        let mut runs = ReadaheadTracker::default();
        let mut fetched_to = [0, 1 << 30];
        for read in (0..1024).map(|step| step * STEP) {
            for (start, fetched_to) in [0, 1 << 30].into_iter().zip(&mut fetched_to) {
                let end = start + read + STEP;
                assert!(
                    read < MIN_READAHEAD_RUN || end <= *fetched_to,
                    "{read} was not fetched ahead"
                );
                if let Some(ahead) = runs.follow(start + read..end) {
                    assert!(ahead.start >= *fetched_to);
                    assert!(ahead.end - end <= MAX_READAHEAD.min((read + STEP) / 2));
                    *fetched_to = ahead.end;
                }
            }
        }
    }
}
