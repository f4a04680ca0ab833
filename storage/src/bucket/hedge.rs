//! Hedged reads: when a read takes longer than nearly all recent ones did, a second request races
//! it. An object store's slowest answers are mostly chance, and a guest is waiting.

use std::{collections::VecDeque, pin::pin, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::metrics::HEDGES;

/// How many recent reads are remembered, and how many it takes to judge the next.
const SAMPLES: usize = 256;
const MIN_SAMPLES: usize = 32;
const PERCENTILE: usize = 95;
/// Less than this is lost to scheduling on a busy host, which a second request does not cure.
const MIN_DELAY: Duration = Duration::from_millis(10);
/// Longer reads take longer, so they are timed apart.
const MAX_SHORT_READ: u64 = 128 << 10;
/// A hedge costs the credit that this many reads earn, so a slow store gets a tenth more requests.
const READS_PER_HEDGE: u32 = 10;
const MAX_CREDIT: u32 = 10 * READS_PER_HEDGE;

#[derive(Default)]
pub(super) struct Hedger {
    short: Mutex<History>,
    long: Mutex<History>,
}

#[derive(Default)]
struct History {
    recent: VecDeque<Duration>,
    credit: u32,
}

impl Hedger {
    /// The first answer to `request`, which reads `len` bytes and may be made twice.
    pub async fn run<T, E, F>(&self, len: u64, request: impl Fn() -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        let history = if len <= MAX_SHORT_READ { &self.short } else { &self.long };
        let (began, delay) = (Instant::now(), history.lock().delay());
        let mut first = pin!(request());
        let early = match delay {
            Some(delay) => timeout(delay, &mut first).await.ok(),
            None => None,
        };
        let answer = match early {
            Some(answer) => answer,
            None if delay.is_some() && history.lock().spend() => race(first, request()).await,
            None => first.await,
        };
        if answer.is_ok() {
            history.lock().record(began.elapsed());
        }
        answer
    }
}

/// If the second request fails, as it may when the store throttles, the first still gets its time.
async fn race<T, E>(
    first: impl Future<Output = Result<T, E>>,
    second: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    HEDGES.add(["sent"], 1);
    let (answer, won) = tokio::select! {
        biased;
        answer = first => (answer, false),
        Ok(value) = second => (Ok(value), true),
    };
    HEDGES.add(["won"], won.into());
    answer
}

impl History {
    fn delay(&self) -> Option<Duration> {
        if self.recent.len() < MIN_SAMPLES {
            return None;
        }
        let mut recent = Vec::from_iter(self.recent.iter().copied());
        let rank = recent.len() * PERCENTILE / 100;
        Some(MIN_DELAY.max(*recent.select_nth_unstable(rank).1))
    }

    fn spend(&mut self) -> bool {
        self.credit.checked_sub(READS_PER_HEDGE).map(|left| self.credit = left).is_some()
    }

    fn record(&mut self, time: Duration) {
        self.recent.truncate(SAMPLES - 1);
        self.recent.push_front(time);
        self.credit = MAX_CREDIT.min(self.credit + 1);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;

    /// Makes a read whose requests take these milliseconds, and of which the second may fail.
    /// Returns the milliseconds that it took, and how many requests it made.
    async fn read(hedger: &Hedger, len: u64, times: [u64; 2], second_fails: bool) -> (u128, usize) {
        let (began, requests) = (Instant::now(), Cell::new(0));
        let request = || {
            let nth = requests.replace(requests.get() + 1);
            async move {
                sleep(Duration::from_millis(times[nth])).await;
                if nth == 1 && second_fails { Err(()) } else { Ok(()) }
            }
        };
        hedger.run(len, request).await.unwrap();
        (began.elapsed().as_millis(), requests.get())
    }

    async fn used_to_20_ms() -> Hedger {
        let hedger = Hedger::default();
        for _ in 0..SAMPLES {
            assert_eq!(read(&hedger, 1, [20, 20], false).await, (20, 1));
        }
        hedger
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_read_ends_with_the_first_good_answer() {
        let hedger = used_to_20_ms().await;
        assert_eq!(read(&hedger, 1, [1000, 20], false).await, (40, 2));
        assert_eq!(read(&hedger, 1, [30, 1000], false).await, (30, 2));
        assert_eq!(read(&hedger, 1, [100, 1], true).await, (100, 2));
        assert_eq!(read(&hedger, 1 << 20, [100, 1], false).await, (100, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_turns_slow_is_not_asked_twice_as_often() {
        let hedger = used_to_20_ms().await;
        let reads = join_all((0..200).map(|_| read(&hedger, 1, [500, 500], false))).await;
        assert_eq!(reads.iter().map(|(_, requests)| requests).sum::<usize>(), 210);
        assert_eq!(read(&hedger, 1, [500, 500], false).await, (500, 1));
    }
}
