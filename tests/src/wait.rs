//! Waiting on conditions. A deadline here only tells a hang from slowness.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use crate::Settings;

const CONDITION_S: u32 = 90;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// This many seconds, multiplied by `COPPICE_TEST_PATIENCE`.
pub fn scaled_timeout(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into()).mul_f64(Settings::get().patience)
}

pub async fn within<T>(seconds: u32, what: &str, work: impl Future<Output = T>) -> Result<T> {
    let limit = scaled_timeout(seconds);
    timeout(limit, work).await.ok().with_context(|| format!("waited {limit:?} for {what}"))
}

/// Polls until `probe` returns a value. An error from it ends the wait.
pub async fn eventually<T>(
    what: &str,
    mut probe: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let polling = async {
        let mut delay = MIN_POLL_INTERVAL;
        loop {
            if let Some(answer) = probe().await.with_context(|| format!("waiting for {what}"))? {
                return Ok(answer);
            }
            sleep(delay).await;
            delay = MAX_POLL_INTERVAL.min(delay * 2);
        }
    };
    within(CONDITION_S, what, polling).await?
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    eventually(what, async || Ok(holds().await?.then_some(()))).await
}

/// Retries a request for as long as its error is retryable.
pub async fn retry_request<A>(request: impl AsyncFn() -> coppice_client::Result<A>) -> Result<A> {
    let attempt = async || match request().await {
        Err(error) if error.retryable() => Ok(None),
        answer => Ok(Some(answer?)),
    };
    eventually("a request to be served", attempt).await
}
