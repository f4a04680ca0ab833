//! When a failed request is sent again.

use std::{
    io,
    time::{Duration, SystemTime},
};

use http::{HeaderMap, header::RETRY_AFTER};

use super::RegistryAccess;
use crate::{Error, Result};

/// The waits after failures in a row, when the server asks for none.
const DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// Attempts at one document or layer, however much progress each makes.
const MAX_ATTEMPTS: usize = 20;
/// How long one document or layer may wait in all because of `Retry-After`.
const MAX_WAIT: Duration = Duration::from_mins(2);

/// Why one attempt failed. It is retried only if the error is [`Error::Unreachable`].
pub struct Failure {
    pub error: Error,
    pub retry_after: Option<Duration>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Error::from(error).into()
    }
}

/// Reads `Retry-After`, which is a number of seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = httpdate::parse_http_date(text).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

#[derive(Default)]
pub struct Retries {
    failures: usize,
    failures_in_a_row: usize,
    waited: Duration,
}

impl Retries {
    /// Records that the last attempt got somewhere before it failed.
    pub fn made_progress(&mut self) {
        self.failures_in_a_row = 0;
    }

    /// Waits until the next attempt is due, or returns the error if there is to be none.
    pub async fn wait(&mut self, failure: Failure, access: &RegistryAccess) -> Result<()> {
        let Failure { error, retry_after } = failure;
        self.failures += 1;
        if !matches!(error, Error::Unreachable(_)) || self.failures == MAX_ATTEMPTS {
            return Err(error);
        }
        let delay = if let Some(asked) = retry_after {
            let seconds = asked.as_secs();
            self.waited = self.waited.saturating_add(asked);
            if self.waited > MAX_WAIT {
                let limit = MAX_WAIT.as_secs();
                return Err(Error::Unreachable(format!(
                    "{error}; it asks for a retry in {seconds} s, and a pull waits {limit} s at \
                     most"
                )));
            }
            access.note(format!("{error}; waiting {seconds} s, as it asks"));
            asked.max(DELAYS[0])
        } else {
            self.failures_in_a_row += 1;
            *DELAYS.get(self.failures_in_a_row - 1).ok_or(error)?
        };
        tokio::time::sleep(delay).await;
        Ok(())
    }
}

pub async fn with_retry<T, F>(access: &RegistryAccess, attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T, Failure>>,
{
    let mut retries = Retries::default();
    loop {
        let failure = match attempt().await {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        retries.wait(failure, access).await?;
    }
}
