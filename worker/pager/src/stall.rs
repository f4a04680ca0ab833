//! A guest never sees a failed read or write. It waits while the pager retries, and this module
//! records the cause.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A request counts as slow after this long, which is longer than any served from this host's
/// memory.
const SLOW: Duration = Duration::from_millis(10);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

/// The file's VM was detached, which is the only reason to stop retrying.
#[derive(Debug)]
pub struct Detached;

/// The requests under way on one file.
#[derive(Default)]
pub struct Stalls {
    waits: Mutex<BTreeMap<u64, Wait>>,
    next: AtomicU64,
}

struct Wait {
    since: Instant,
    failure: Option<String>,
}

impl Stalls {
    /// Makes attempts until one succeeds or `detached` is ready.
    pub async fn retry_until<T, Attempt: Future<Output = Result<T, String>>>(
        &self,
        detached: impl Future,
        mut attempt: impl FnMut() -> Attempt,
    ) -> Result<T, Detached> {
        let guard = self.enter();
        let attempts = async {
            let mut delay = MIN_RETRY_DELAY;
            loop {
                match attempt().await {
                    Ok(done) => return done,
                    Err(cause) => guard.failed(cause),
                }
                tokio::time::sleep(delay).await;
                delay = MAX_RETRY_DELAY.min(delay * 2);
            }
        };
        tokio::select! {
            biased;
            _ = detached => Err(Detached),
            done = attempts => Ok(done),
        }
    }

    /// The last failure of the oldest request that has had one.
    pub fn failure(&self) -> Option<String> {
        self.waits.lock().values().find_map(|wait| wait.failure.clone())
    }

    pub fn is_slow(&self) -> bool {
        self.waits.lock().values().next().is_some_and(|oldest| oldest.since.elapsed() > SLOW)
    }

    /// Counts a request as under way until the guard is dropped.
    pub fn enter(&self) -> WaitGuard<'_> {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        self.waits.lock().insert(number, Wait { since: Instant::now(), failure: None });
        WaitGuard { stalls: self, number }
    }
}

pub struct WaitGuard<'a> {
    stalls: &'a Stalls,
    number: u64,
}

impl WaitGuard<'_> {
    fn failed(&self, cause: String) {
        if self.stalls.failure().is_none() {
            tracing::warn!(cause, "a guest is stalled");
        }
        self.stalls.waits.lock().entry(self.number).and_modify(|wait| wait.failure = Some(cause));
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.stalls.waits.lock().remove(&self.number);
    }
}
