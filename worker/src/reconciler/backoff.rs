//! Exponential backoff with jitter, so that a fleet's retries do not reach a new leader all at
//! once.

use std::{ops::Range, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};

const FIRST_DELAY: Duration = Duration::from_millis(50);
/// This is well within a lease, which a worker must renew soon after the schedulers are back.
const MAX_DELAY: Duration = Duration::from_secs(1);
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
            .with_min_delay(FIRST_DELAY / 2)
            .with_max_delay(MAX_DELAY / 2)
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

    /// Whether to log the current failure. Only the first and every fortieth are logged.
    pub fn should_log(&self) -> bool {
        self.failures.is_multiple_of(FAILURES_BETWEEN_WARNINGS)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delay()).await;
    }

    fn delay(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.delays.get_or_insert_with(|| self.jitter.delays()).next().unwrap_or(MAX_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(seed: u64) -> Vec<Duration> {
        let jitter = Jitter::new(seed);
        let mut backoff = jitter.backoff();
        (0..100).map(|_| backoff.delay()).collect()
    }

    #[test]
    fn delays_grow_to_a_limit_and_differ_between_workers() {
        let ours = delays(1);
        assert!(ours[0] <= FIRST_DELAY);
        assert!(ours[5..].iter().all(|delay| (MAX_DELAY / 2..=MAX_DELAY).contains(delay)));
        assert_eq!(ours, delays(1));
        assert_ne!(ours, delays(2));
    }
}
