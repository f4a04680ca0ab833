//! One call to the API: its time limit, its retries, its timing, and the cause if it fails.

use std::{error::Error as _, io, iter, sync::atomic::Ordering, time::Duration};

use coppice_client::{Client, Error};
use nix::errno::Errno;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Run, stage::Load, stats::Outcome};
use crate::{report::cause, show};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_MESSAGE_CHARS: usize = 400;
/// The run is ending, which is no fault.
const STOPPED: &str = "interrupted";

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: String,
    pub operation: String,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(cause: &str, message: impl AsRef<str>) -> Self {
        let cut = |text: &str, most| text.chars().take(most).collect();
        let message = cut(message.as_ref(), MAX_MESSAGE_CHARS);
        Self { cause: cut(cause, 64), operation: String::new(), message }
    }

    pub fn stopped() -> Self {
        Self::new(STOPPED, "the run was interrupted")
    }

    pub fn is_stop(&self) -> bool {
        self.cause == STOPPED
    }

    pub fn is_not_found(&self) -> bool {
        self.cause == coppice_client::Code::NotFound.name()
    }

    #[must_use]
    pub fn during(self, operation: &str) -> Self {
        Self { operation: operation.into(), ..self }
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        let sources = || iter::successors(error.source(), |&it| it.source());
        let errno = sources().find_map(|it| it.downcast_ref::<io::Error>()?.raw_os_error());
        let is_ours = matches!(
            errno.map(Errno::from_raw),
            Some(Errno::EMFILE | Errno::ENFILE | Errno::EADDRNOTAVAIL)
        );
        let cause = match error {
            Error::Api(api) if api.code.is_empty() => &format!("http_{}", api.status),
            Error::Api(api) => &api.code,
            _ if is_ours => cause::GENERATOR,
            Error::Connect(_) => "no_connection",
            Error::Transport(_) => "broken_connection",
            _ => "bad_answer",
        };
        Self::new(cause, sources().last().map_or_else(|| error.to_string(), ToString::to_string))
    }
}

impl Run {
    /// Makes a call that is not part of the load, with retries.
    pub(super) async fn call_with_retry<T, F>(&self, attempt: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = coppice_client::Result<T>>,
    {
        self.attempts(true, attempt, drop).await
    }

    async fn attempts<T, F>(
        &self,
        retry: bool,
        attempt: impl Fn(Client) -> F,
        retried: impl Fn(Failure),
    ) -> Result<T>
    where
        F: Future<Output = coppice_client::Result<T>>,
    {
        let (limit, mut wait) = (self.scenario.timeout, MIN_RETRY_DELAY);
        let (deadline, serial) =
            (Instant::now() + limit, self.serial.fetch_add(1, Ordering::Relaxed));
        let (client, turn) = match retry {
            // A gateway that has lost its network neither answers nor hangs up.
            true => (self.client.idempotent(format!("loadtest-{}-{serial}", self.id)), limit / 4),
            false => (self.client.clone(), limit),
        };
        loop {
            let began = Instant::now();
            let failure = match timeout_at(deadline.min(began + turn), attempt(client.clone()))
                .await
            {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) if retry && error.retryable() => {
                    wait = wait.max(error.api().and_then(|it| it.retry_after).unwrap_or_default());
                    Failure::from(&error)
                }
                Ok(Err(error)) => return Err(Failure::from(&error)),
                Err(_) => {
                    let waited = show::seconds(began.elapsed().as_secs_f64());
                    Failure::new(cause::TIMEOUT, format!("no answer came in {waited}"))
                }
            };
            if !retry || wait >= deadline.saturating_duration_since(Instant::now()) {
                return Err(failure);
            }
            retried(failure);
            // Add jitter, so that calls which failed together do not retry together.
            let pause = sleep(wait.mul_f64(rand::random_range(1.0..1.25)));
            self.stop.run_until_cancelled(pause).await.ok_or_else(Failure::stopped)?;
            wait = MAX_RETRY_DELAY.min(wait * 2);
        }
    }
}

impl Load {
    /// A call of the load's, under the scenario's rule for retries.
    pub async fn call<T, F>(&self, operation: &str, attempt: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = coppice_client::Result<T>>,
    {
        let retried = |failure: Failure| self.stats.lock().retry(&failure.during(operation));
        let answer = self.run.attempts(self.run.scenario.retry, attempt, retried).await;
        answer.map_err(|failure| failure.during(operation))
    }

    /// Counts an operation that has just ended, with its time from when it was `due`.
    pub fn ended<T>(&self, operation: &str, due: Instant, result: Result<T>) -> Result<T> {
        let is_late = due.elapsed().as_secs_f64() * 1000.0 > self.run.scenario.target.latency_ms;
        let outcome = match &result {
            Ok(_) => Outcome::Succeeded,
            Err(failure) if failure.is_stop() => return result,
            Err(failure) if is_late || failure.cause == cause::TIMEOUT => Outcome::FailedSlowly,
            Err(_) => Outcome::Failed,
        };
        self.stats.lock().record(operation, due, outcome);
        result.map_err(|failure| failure.during(operation))
    }

    /// An operation that is one call. Whatever makes something is awaited in this way even when the
    /// run is stopping: a call that is dropped may take effect after the sweep.
    pub async fn timed<T, F>(
        &self,
        operation: &str,
        due: Instant,
        attempt: impl Fn(Client) -> F,
    ) -> Result<T>
    where
        F: Future<Output = coppice_client::Result<T>>,
    {
        if self.run.stop.is_cancelled() {
            return Err(Failure::stopped());
        }
        let result = self.call(operation, attempt).await;
        self.ended(operation, due, result)
    }

    pub async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.run.stop.run_until_cancelled(work).await.unwrap_or_else(|| Err(Failure::stopped()))
    }

    pub fn check(&self, holds: bool, cause: &str, why: impl FnOnce() -> String) -> Result<()> {
        self.stats.lock().stage.checks += 1;
        if holds { Ok(()) } else { Err(Failure::new(cause, why())) }
    }
}
