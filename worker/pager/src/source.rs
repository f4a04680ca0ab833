//! An image in the store, fetched ahead of a reader who keeps going straight on.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use bytes::Bytes;
use coppice_storage::Image;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Runs that are followed at once.
const RUNS: usize = 8;
/// Requests made together arrive in any order, so one this near to a run's end continues it.
const NEAR: u64 = 256 << 10;
/// Shorter runs get no help, so that scattered reads fetch only what they touch.
const LONG_RUN: u64 = 512 << 10;
const MOST_AHEAD: u64 = 8 << 20;

pub struct Source {
    image: Image,
    runs: Mutex<Runs>,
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
        if let Some(ahead) = self.runs.lock().follow(offset..offset + len) {
            self.prefetch(vec![ahead]);
        }
        Ok(data)
    }

    /// Fills the store's cache in the background, for as long as this source is in use.
    pub fn prefetch(&self, ranges: Vec<Range<u64>>) {
        if ranges.is_empty() {
            return;
        }
        let image = self.image.clone();
        tokio::spawn(self.dropped.clone().run_until_cancelled_owned(async move {
            if let Err(error) = image.prefetch(&ranges).await {
                tracing::debug!(%error, "a prefetch failed; its pages will come on demand");
            }
        }));
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

/// Most recently continued first.
#[derive(Default)]
struct Runs(VecDeque<Run>);

#[derive(Default)]
struct Run {
    bytes_read: u64,
    end: u64,
    fetched_to: u64,
}

impl Runs {
    /// Notes a read, and returns what to fetch ahead of it. That stays within half of what the run
    /// has read, which bounds the waste when it stops.
    fn follow(&mut self, read: Range<u64>) -> Option<Range<u64>> {
        let continued = self.0.iter().position(|run| run.end.abs_diff(read.start) <= NEAR);
        let mut run = continued.and_then(|index| self.0.remove(index)).unwrap_or_default();
        run.bytes_read += read.end.saturating_sub(read.start.max(run.end));
        run.end = run.end.max(read.end);

        let window = MOST_AHEAD.min(run.bytes_read / 2);
        let ahead = run.fetched_to.max(run.end)..run.end + window;
        let due = run.bytes_read >= LONG_RUN && ahead.end >= ahead.start + window / 4;
        if due {
            run.fetched_to = ahead.end;
        }
        self.0.truncate(RUNS - 1);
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
        let mut runs = Runs::default();
        for piece in 0..100 {
            for at in (0..6).map(|step| piece * (10 << 20) + step * STEP) {
                assert_eq!(runs.follow(at..at + STEP), None);
                assert_eq!(runs.follow(at..at + STEP), None);
            }
        }
    }

    #[test]
    fn interleaved_long_runs_are_each_fetched_ahead_once_and_within_bounds() {
        let mut runs = Runs::default();
        let mut fetched_to = [0, 1 << 30];
        for read in (0..1024).map(|step| step * STEP) {
            for (start, fetched_to) in [0, 1 << 30].into_iter().zip(&mut fetched_to) {
                let end = start + read + STEP;
                assert!(read < LONG_RUN || end <= *fetched_to, "{read} was not fetched ahead");
                if let Some(ahead) = runs.follow(start + read..end) {
                    assert!(ahead.start >= *fetched_to);
                    assert!(ahead.end - end <= MOST_AHEAD.min((read + STEP) / 2));
                    *fetched_to = ahead.end;
                }
            }
        }
    }
}
