//! Waiting on conditions. A deadline here only tells a hang from slowness.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use crate::Settings;

const CONDITION_S: u32 = 90;
const FIRST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_millis(250);

/// This many seconds, stretched by the run's patience.
pub fn patient(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into()).mul_f64(Settings::get().patience)
}

pub async fn within<T>(seconds: u32, what: &str, work: impl Future<Output = T>) -> Result<T> {
    let limit = patient(seconds);
    timeout(limit, work).await.ok().with_context(|| format!("waited {limit:?} for {what}"))
}

/// Asks until `probe` has an answer. An error from it ends the wait.
pub async fn eventually<T>(
    what: &str,
    mut probe: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let polling = async {
        let mut delay = FIRST_POLL;
        loop {
            if let Some(answer) = probe().await.with_context(|| format!("waiting for {what}"))? {
                return Ok(answer);
            }
            sleep(delay).await;
            delay = LONGEST_POLL.min(delay * 2);
        }
    };
    within(CONDITION_S, what, polling).await?
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    eventually(what, async || Ok(holds().await?.then_some(()))).await
}

/// Repeats a request for as long as the answer says that this may help.
pub async fn persist<A>(request: impl AsyncFn() -> coppice_client::Result<A>) -> Result<A> {
    let attempt = async || match request().await {
        Err(error) if error.retryable() => Ok(None),
        answer => Ok(Some(answer?)),
    };
    eventually("a request to be served", attempt).await
}
