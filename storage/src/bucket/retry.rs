//! When to try a request again, and when to give up.

use std::{iter::Peekable, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep, timeout};

use super::{failure::Failure, meters};
use crate::Outage;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The tries of one request.
pub(super) struct Retry {
    deadline: Instant,
    /// Before jitter.
    pauses: Peekable<ExponentialBackoff>,
}

impl Retry {
    pub fn within(patience: Duration) -> Self {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .without_max_times();
        Self { deadline: Instant::now() + patience, pauses: pauses.build().peekable() }
    }

    /// Tries `request` until it succeeds, fails in a way that will not pass, or time is up.
    ///
    /// The first try has `limit`, and each that runs out doubles it.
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
            let outcome = limited(limit.min(self.deadline - began), request()).await;
            meters::note(operation, began, &outcome);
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

    /// Waits for the next try, or gives `failure` back at once if there should be none.
    pub async fn after(&mut self, failure: Failure) -> Result<(), Failure> {
        use Outage::{Slow, Throttling, Unavailable};
        let Failure::Outage(Unavailable | Slow | Throttling, detail) = &failure else {
            return Err(failure);
        };
        let pause =
            self.pauses.next().unwrap_or(LONGEST_PAUSE).mul_f64(rand::random_range(0.5..1.0));
        let next = *self.pauses.peek().unwrap_or(&LONGEST_PAUSE);
        // A try with no time left would only hide the real cause behind a timeout.
        if Instant::now() + pause + next >= self.deadline {
            return Err(failure);
        }
        tracing::debug!(detail, ?pause, "retrying a request to the store");
        sleep(pause).await;
        Ok(())
    }
}

pub(super) async fn limited<T>(
    limit: Duration,
    request: impl Future<Output = object_store::Result<T>>,
) -> Result<T, Failure> {
    let outcome = timeout(limit, request).await.map_err(|_| Failure::late(limit))?;
    outcome.map_err(|error| Failure::from(&error))
}
