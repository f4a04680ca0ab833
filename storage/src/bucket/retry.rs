//! The retry policy for requests to the store.

use std::{iter::Peekable, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep, timeout};

use super::{failure::Failure, metrics};
use crate::Outage;

const MIN_DELAY: Duration = Duration::from_millis(20);
const MAX_DELAY: Duration = Duration::from_secs(1);

/// The retry state of one request.
pub(super) struct Retry {
    deadline: Instant,
    /// The delays between attempts, before jitter.
    delays: Peekable<ExponentialBackoff>,
}

impl Retry {
    pub fn within(time_limit: Duration) -> Self {
        let delays = ExponentialBuilder::new()
            .with_min_delay(MIN_DELAY)
            .with_max_delay(MAX_DELAY)
            .without_max_times();
        Self { deadline: Instant::now() + time_limit, delays: delays.build().peekable() }
    }

    /// Repeats `request` until it succeeds, fails permanently, or the deadline passes.
    ///
    /// The first attempt times out after `limit`, and each timeout doubles the limit.
    pub async fn run<T, F>(
        mut self,
        operation: &'static str,
        mut limit: Duration,
        request: impl Fn() -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        loop {
            let began = Instant::now();
            let outcome = with_timeout(limit.min(self.deadline - began), request()).await;
            metrics::record(operation, began, &outcome);
            let failure = match outcome {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            if let Failure::Outage(Outage::Slow, _) = failure {
                limit *= 2;
            }
            self.after(failure).await?;
        }
    }

    /// Waits until the next attempt is due, or returns `failure` at once if there should be none.
    pub async fn after(&mut self, failure: Failure) -> Result<(), Failure> {
        use Outage::{Slow, Throttling, Unavailable};
        let Failure::Outage(Unavailable | Slow | Throttling, detail) = &failure else {
            return Err(failure);
        };
        let pause = self.delays.next().unwrap_or(MAX_DELAY).mul_f64(rand::random_range(0.5..1.0));
        let next = *self.delays.peek().unwrap_or(&MAX_DELAY);
        // An attempt with no time left would only hide the real cause behind a timeout.
        if Instant::now() + pause + next >= self.deadline {
            return Err(failure);
        }
        tracing::debug!(detail, ?pause, "retrying a request to the store");
        sleep(pause).await;
        Ok(())
    }
}

pub(super) async fn with_timeout<T>(
    limit: Duration,
    request: impl Future<Output = object_store::Result<T>>,
) -> Result<T, Failure> {
    let outcome = timeout(limit, request).await.map_err(|_| Failure::timed_out(limit))?;
    outcome.map_err(|error| Failure::from(&error))
}
