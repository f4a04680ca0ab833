//! A limit on a rate, shared by all of a sandbox's connections.

use std::{num::NonZeroU64, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// How far ahead of the rate a sandbox may get.
const BURST: Duration = Duration::from_millis(100);

pub struct Throttle {
    per_second: Option<NonZeroU64>,
    /// When the rate will have caught up with all that was used so far.
    debt_ends_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(per_second: Option<NonZeroU64>) -> Self {
        Self { per_second, debt_ends_at: Mutex::new(Instant::now()) }
    }

    /// Counts `amount` as used, and says until when its user must wait, if at all.
    pub fn charge(&self, amount: usize) -> Option<Instant> {
        let cost = Duration::from_secs_f64(amount as f64 / self.per_second?.get() as f64);
        let now = Instant::now();
        let mut debt_ends_at = self.debt_ends_at.lock();
        *debt_ends_at = now.max(*debt_ends_at) + cost;
        (*debt_ends_at > now + BURST).then(|| *debt_ends_at - BURST)
    }

    pub async fn acquire(&self, amount: usize) {
        if let Some(until) = self.charge(amount) {
            sleep_until(until).await;
        }
    }
}
