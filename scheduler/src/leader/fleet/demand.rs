//! Sizes a warm pool by the creates that it has had to serve.
//!
//! A pool must hold the VMs that are claimed in the time that it takes to replace one. It grows at
//! once, since a create that finds it empty is slow. It shrinks slowly, since bursts recur and each
//! VM that is dropped may have to be restored again.

use std::{collections::VecDeque, mem, ops::RangeInclusive, time::Duration};

use tokio::time::Instant;

/// Covers a worker's longest wait before a refill, the restore, and the heartbeat that reports it.
const REFILL_TIME: Duration = Duration::from_secs(5);
/// A pool shrinks after each period of this length in which it was always larger than needed.
const SHRINK_PERIOD: Duration = Duration::from_mins(1);

pub struct Demand {
    /// The creates since the last update.
    new_creates: u32,
    /// The creates that each update within [`REFILL_TIME`] found, oldest first.
    recent: VecDeque<(Instant, u32)>,
    wanted: u32,
    period_began: Instant,
    /// The most that was needed since `period_began`.
    period_peak: u32,
}

impl Demand {
    pub fn new(now: Instant) -> Self {
        Self {
            new_creates: 0,
            recent: VecDeque::new(),
            wanted: 0,
            period_began: now,
            period_peak: 0,
        }
    }

    pub fn note_create(&mut self) {
        self.new_creates = self.new_creates.saturating_add(1);
    }

    /// What the last update returned.
    pub fn wanted(&self) -> u32 {
        self.wanted
    }

    /// Returns the number of VMs that the pool should hold now.
    pub fn update(&mut self, now: Instant, bounds: RangeInclusive<u32>) -> u32 {
        self.recent.push_back((now, mem::take(&mut self.new_creates)));
        self.recent.retain(|(at, _)| now - *at < REFILL_TIME);
        let creates = self.recent.iter().map(|(_, creates)| *creates).fold(0, u32::saturating_add);

        let within_bounds = |count: u32| count.min(*bounds.end()).max(*bounds.start());
        let needed = within_bounds(creates.saturating_add(creates / 4));
        self.wanted = within_bounds(self.wanted).max(needed);
        self.period_peak = self.period_peak.max(needed);
        if needed == self.wanted || now - self.period_began >= SHRINK_PERIOD {
            self.wanted -= self.wanted.saturating_sub(self.period_peak).div_ceil(4);
            (self.period_began, self.period_peak) = (now, 0);
        }
        self.wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Pool {
        demand: Demand,
        now: Instant,
        bounds: RangeInclusive<u32>,
    }

    impl Pool {
        fn new(bounds: RangeInclusive<u32>) -> Self {
            let now = Instant::now();
            Self { demand: Demand::new(now), now, bounds }
        }

        /// Returns what is wanted after `seconds` at this rate of creates.
        fn serve(&mut self, per_second: u32, seconds: u32) -> u32 {
            for _ in 0..seconds {
                (0..per_second).for_each(|_| self.demand.note_create());
                self.now += Duration::from_secs(1);
                self.demand.update(self.now, self.bounds.clone());
            }
            self.demand.wanted()
        }
    }

    #[test]
    fn a_pool_grows_at_once_and_only_within_its_bounds() {
        let mut pool = Pool::new(2..=100);
        assert_eq!(pool.serve(0, 1), 2);
        assert_eq!(pool.serve(16, 1), 20);
        assert_eq!(pool.serve(1000, 1), 100);
        assert_eq!(Pool::new(3..=3).serve(1000, 1), 3);
    }

    #[test]
    fn a_steady_rate_gives_a_steady_size() {
        let mut pool = Pool::new(1..=1000);
        assert_eq!(pool.serve(8, 5), 50);
        assert!((0..600).all(|_| pool.serve(8, 1) == 50));
    }

    #[test]
    fn a_pool_shrinks_slowly_and_all_the_way() {
        let mut pool = Pool::new(4..=100);
        pool.serve(1000, 1);
        assert_eq!(pool.serve(0, 60), 100);
        assert_eq!([(); 3].map(|()| pool.serve(0, 60)), [76, 58, 44]);
        assert_eq!(pool.serve(0, 20 * 60), 4);
    }

    #[test]
    fn a_pool_keeps_what_a_recurring_burst_needs() {
        let mut pool = Pool::new(1..=100);
        pool.serve(1000, 1);
        for _ in 0..60 {
            assert!(pool.serve(0, 44) >= 40);
            pool.serve(32, 1);
        }
        assert_eq!(pool.demand.wanted(), 40);
    }

    #[test]
    fn new_bounds_apply_at_once() {
        let mut pool = Pool::new(1..=100);
        pool.serve(1000, 1);
        pool.bounds = 1..=10;
        assert_eq!(pool.serve(0, 1), 10);
        pool.bounds = 200..=200;
        assert_eq!(pool.serve(0, 1), 200);
    }
}
