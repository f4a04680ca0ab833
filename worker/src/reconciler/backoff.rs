//! Waits between retries, spread so that a fleet does not fall on a new leader all at once.

use std::{ops::Range, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};

const FIRST: Duration = Duration::from_millis(50);
/// Well within a lease, which a worker must renew soon after the schedulers are back.
const LONGEST: Duration = Duration::from_secs(1);
/// About half a minute of failures.
const FAILURES_BETWEEN_WARNINGS: u32 = 40;

#[derive(Clone)]
pub struct Jitter(Arc<Mutex<StdRng>>);

impl Jitter {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(StdRng::seed_from_u64(seed))))
    }

    pub fn between(&self, range: Range<f64>) -> f64 {
        self.0.lock().random_range(range)
    }

    pub fn backoff(&self) -> Backoff<'_> {
        Backoff { jitter: self, delays: None, failures: 0 }
    }

    /// `backon` adds up to the delay itself as jitter, so it is given half of each bound.
    fn delays(&self) -> ExponentialBackoff {
        ExponentialBuilder::new()
            .with_min_delay(FIRST / 2)
            .with_max_delay(LONGEST / 2)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(self.0.lock().random())
            .build()
    }
}

pub struct Backoff<'a> {
    jitter: &'a Jitter,
    /// Created at the first failure.
    delays: Option<ExponentialBackoff>,
    failures: u32,
}

impl Backoff<'_> {
    pub fn reset(&mut self) {
        *self = self.jitter.backoff();
    }

    /// Whether the failure at hand is worth a line in the log.
    pub fn is_news(&self) -> bool {
        self.failures.is_multiple_of(FAILURES_BETWEEN_WARNINGS)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.pause()).await;
    }

    fn pause(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.delays.get_or_insert_with(|| self.jitter.delays()).next().unwrap_or(LONGEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses(seed: u64) -> Vec<Duration> {
        let jitter = Jitter::new(seed);
        let mut backoff = jitter.backoff();
        (0..100).map(|_| backoff.pause()).collect()
    }

    #[test]
    fn pauses_grow_to_a_limit_and_differ_between_workers() {
        let ours = pauses(1);
        assert!(ours[0] <= FIRST);
        assert!(ours[5..].iter().all(|pause| (LONGEST / 2..=LONGEST).contains(pause)));
        assert_eq!(ours, pauses(1));
        assert_ne!(ours, pauses(2));
    }
}
