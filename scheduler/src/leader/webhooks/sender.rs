//! The task that reads one webhook's events, sends them, and saves how far it has come.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use coppice_proto::{
    Result,
    api::DeliveryOutcome,
    cluster::{Delivery, EventRecord, delivery::Outcome},
};
use coppice_telemetry::Counter;
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    backlog::{Attempt, Backlog, MAX_AGE_DAYS, sandbox_of},
    delivery_log::DeliveryLog,
    format::{self, Signer},
    receivers,
};
use crate::{
    leader::{
        context::Context,
        events::{EventBatch, EventLog},
        tenant_http,
    },
    raft::now_ms,
    stored::{Command, JournalKind, Position, SaveWebhookProgress, Webhook},
};

const CONCURRENT_ATTEMPTS: usize = 16;
const READ_RETRY: Duration = Duration::from_secs(5);
/// A new leader repeats the deliveries of about this long.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// While no event is finished, the failed attempts are saved only this often.
const FAILURES_SAVE_INTERVAL: Duration = Duration::from_secs(60);

pub static ATTEMPTS: Counter<1> =
    Counter::new("coppice_webhook_attempts", "Attempts to deliver an event", ["outcome"]);

pub struct Sender {
    pub cx: Arc<Context>,
    pub events: Arc<EventLog>,
    pub webhook: Webhook,
    pub backlog: Arc<Mutex<Backlog>>,
    pub log: Arc<DeliveryLog>,
    /// Only the first abandoned event is logged, since a dead receiver has many.
    pub has_abandoned: AtomicBool,
}

/// A read that is under way, and the position that it began after.
type Read<'a> = Option<(Position, BoxFuture<'a, EventBatch>)>;

impl Sender {
    pub async fn run(self) {
        if let Err(error) = self.try_run().await
            && !self.cx.replica.is_over()
        {
            tracing::warn!(webhook = self.webhook.info.id, %error, "its sender has stopped");
        }
    }

    /// Returns only if the webhook is disabled, or the term is over.
    async fn try_run(&self) -> Result<()> {
        if !self.webhook.info.enabled {
            return self.log.save().await;
        }
        // If the secret does not open, each attempt fails with that cause, where the tenant sees it.
        let secret = self.cx.keys.open_webhook_secret(&self.webhook);
        let signer = secret.and_then(|secret| Signer::new(self.webhook.info.format(), &secret));
        tokio::select! {
            () = self.deliver_loop(&signer) => Ok(()),
            outcome = self.save_loop() => outcome,
        }
    }

    async fn deliver_loop(&self, signer: &Result<Signer>) {
        let (mut read, mut reread): (Read, Read) = (None, None);
        let mut attempts = FuturesUnordered::new();
        loop {
            let next_due = {
                let mut backlog = self.backlog.lock();
                if read.is_none() {
                    read = backlog.next_read().map(|after| (after, self.read(after).boxed()));
                }
                // A read from a later position may be waiting for an event that is yet to happen.
                if let Some(after) = backlog.next_reread()
                    && reread.as_ref().is_none_or(|(began_after, _)| after < *began_after)
                {
                    reread = Some((after, self.read(after).boxed()));
                }
                while attempts.len() < CONCURRENT_ATTEMPTS
                    && let Some(attempt) = backlog.begin_attempt(Instant::now())
                {
                    attempts.push(self.attempt(signer, attempt));
                }
                backlog.next_due().filter(|_| attempts.len() < CONCURRENT_ATTEMPTS)
            };
            tokio::select! {
                Some((_, batch)) = finish(&mut read) => {
                    self.backlog.lock().add_new(batch, Instant::now());
                }
                Some((after, batch)) = finish(&mut reread) => {
                    self.backlog.lock().add_reread(after, batch, Instant::now());
                }
                Some(()) = attempts.next() => {}
                Some(()) = OptionFuture::from(next_due.map(sleep_until)) => {}
            }
            // Reads from memory, and attempts at a refused address, wait for nothing.
            tokio::task::consume_budget().await;
        }
    }

    /// The wanted events among the tenant's next ones.
    async fn read(&self, after: Position) -> EventBatch {
        let Webhook { tenant, info, .. } = &self.webhook;
        let mut reader = self.events.follow(tenant, after);
        loop {
            match reader.next().await {
                Ok(mut batch) => {
                    batch.events.retain(|(_, event)| format::wants(info, event));
                    return batch;
                }
                Err(error) => tracing::debug!(webhook = info.id, %error, "cannot read its events"),
            }
            sleep(READ_RETRY).await;
        }
    }

    async fn attempt(&self, signer: &Result<Signer>, mut attempt: Attempt) {
        let (began, at_unix_ms) = (Instant::now(), now_ms());
        let unsent = self.reason_not_to_send(&attempt, at_unix_ms);
        attempt.is_hopeless = unsent.is_some();
        let event = &attempt.event;
        let answer = match unsent {
            Some(reason) => Err(format!("it was not sent, since {reason}")),
            None => self.send(signer, event, at_unix_ms).await,
        };
        let error = match &answer {
            Ok(status) if status.is_success() => None,
            Ok(status) => Some(format!("the receiver answered {status}")),
            Err(error) => Some(error.clone()),
        };
        // The lock is held until the attempt is in the log, so that no progress is saved without it.
        let mut backlog = self.backlog.lock();
        let outcome = backlog.end_attempt(&attempt, error.clone(), Instant::now(), now_ms());
        self.log.record(Delivery {
            event: event.id.clone(),
            event_type: event.r#type.clone(),
            sandbox: sandbox_of(event).into(),
            at_unix_ms,
            duration_ms: began.elapsed().as_millis().try_into().unwrap_or(u32::MAX),
            attempt: attempt.number,
            outcome: outcome.into(),
            status: answer.as_ref().ok().map(StatusCode::as_u16).map(u32::from),
            error,
        });
        if outcome == Outcome::Abandoned && !self.has_abandoned.swap(true, Relaxed) {
            let (webhook, tenant) = (&self.webhook.info.id, &self.webhook.tenant);
            tracing::warn!(webhook, tenant, "a webhook's events are being abandoned");
        }
        ATTEMPTS.add([DeliveryOutcome::from(outcome).name()], 1);
    }

    fn reason_not_to_send(&self, attempt: &Attempt, now_ms: u64) -> Option<String> {
        if format::is_unsendable(&self.webhook.info, &attempt.event) {
            return Some("E2B has no event that says that earlier ones were dropped".into());
        }
        attempt.is_too_old(now_ms).then(|| format!("it had waited for {MAX_AGE_DAYS} days"))
    }

    async fn send(
        &self,
        signer: &Result<Signer>,
        event: &EventRecord,
        now_ms: u64,
    ) -> Result<StatusCode, String> {
        let signer = signer.as_ref().map_err(ToString::to_string)?;
        let request = signer.request(&self.webhook.info, event, now_ms);
        let request = request.map_err(|error| error.to_string())?;
        receivers::send(tenant_http::client(&self.cx).await, request).await
    }

    /// The log is saved before the progress. So while the bucket works, an event that will not be
    /// sent again is in the saved log.
    async fn save_loop(&self) -> Result<()> {
        let Webhook { info, enabled_revision, progress, .. } = &self.webhook;
        let (mut saved, mut saved_finished) = (progress.clone(), None);
        let mut log_saved_at = Instant::now();
        loop {
            sleep(SAVE_INTERVAL).await;
            let (progress, finished) = {
                let backlog = self.backlog.lock();
                (backlog.progress(), backlog.finished())
            };
            let is_urgent = saved_finished.replace(finished) != Some(finished);
            if is_urgent || log_saved_at.elapsed() >= FAILURES_SAVE_INTERVAL {
                if let Ok(Err(error)) = timeout(SAVE_INTERVAL, self.log.save()).await {
                    tracing::debug!(webhook = info.id, %error, "cannot save its deliveries");
                }
                log_saved_at = Instant::now();
            }
            // A quiet webhook keeps up with the outbox, so that a new leader needs no bucket for it.
            let is_behind = self.cx.replica.read_local(|ledger| {
                !ledger.outbox(JournalKind::Events).has_all_after(saved.read_through)
            });
            if progress != saved && (is_urgent || is_behind) {
                saved = progress.clone();
                let (id, enabled_revision) = (info.id.clone(), *enabled_revision);
                let save = SaveWebhookProgress { id, enabled_revision, progress };
                self.cx.replica.commit(Command::SaveWebhookProgress(save)).await?;
            }
        }
    }
}

/// Waits for the read, if there is one, and then clears it. Cancelling this leaves the read going.
async fn finish(read: &mut Read<'_>) -> Option<(Position, EventBatch)> {
    let batch = (&mut read.as_mut()?.1).await;
    read.take().map(|(after, _)| (after, batch))
}
