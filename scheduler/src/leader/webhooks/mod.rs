//! Webhooks: the calls that manage them, and a task for each that sends it its tenant's events.
//!
//! ```text
//! log of events ─► backlog ─► format ─► receivers ─► the tenant's server
//!                     │                     │
//!              progress, in Raft     delivery log, in the bucket
//! ```
//!
//! No entry that changes a sandbox does any work for a webhook. Each task reads the log of events
//! from its own position, with its own bounded memory and requests. So a receiver that is slow or
//! dead delays neither a sandbox nor another receiver. [`backlog`] explains why no event is skipped
//! or reordered.
//!
//! A webhook belongs to its tenant, as a secret does, and outlives the API key that made it.
//! Otherwise rotating a key would silently stop the events.

mod backlog;
mod delivery_log;
mod format;
mod receivers;
mod sender;

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Call, Code, Result, WebhookId,
    api::DeliveryOutcome,
    cluster::{
        self, CreateWebhookRequest, DeliveryList, ListDeliveriesRequest, NewWebhook,
        UpdateWebhookRequest, WebhookSecret, webhook::Format,
    },
};
use coppice_telemetry::Scrape;
use futures::{FutureExt, future::BoxFuture};
use http::Uri;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;

use self::{backlog::Backlog, delivery_log::DeliveryLog, format::Signer, sender::Sender};
use super::{
    context::Context,
    events::EventLog,
    proposer::{KeyedMutex, Proposer},
    revocations::RevocationLogger,
    tenant_http,
    validate::{self, invalid},
};
use crate::{
    ledger::{Index, Ledger},
    raft::now_ms,
    stored::{Command, CreateWebhook, UpdateWebhook, Webhook},
};

const WEBHOOKS_PER_TENANT: usize = 16;
const URL_BYTES: usize = 2048;
const DESCRIPTION_BYTES: usize = 256;
/// A webhook's log is deleted with it. This catches the ones for which that failed.
const SWEEP_INTERVAL: Duration = Duration::from_hours(1);

pub struct Webhooks {
    cx: Arc<Context>,
    proposer: Arc<Proposer>,
    events: Arc<EventLog>,
    revocations: Arc<RevocationLogger>,
    /// Keyed by id.
    senders: Mutex<HashMap<String, SenderHandle>>,
    /// Held for a tenant from a change until its sender has restarted.
    changing: KeyedMutex,
    deleted: Notify,
}

struct SenderHandle {
    enabled_revision: u64,
    backlog: Arc<Mutex<Backlog>>,
    log: Arc<DeliveryLog>,
    /// Awaiting this stops the sender, and waits until it has stopped.
    stop: Option<BoxFuture<'static, ()>>,
}

impl Webhooks {
    pub fn new(
        cx: &Arc<Context>,
        proposer: &Arc<Proposer>,
        events: &Arc<EventLog>,
        revocations: &Arc<RevocationLogger>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            proposer: proposer.clone(),
            events: events.clone(),
            revocations: revocations.clone(),
            senders: Mutex::default(),
            changing: KeyedMutex::default(),
            deleted: Notify::new(),
        }
    }

    /// Starts each webhook's sender where the last leader saved it.
    pub fn resume_senders(&self) {
        for webhook in self.cx.replica.read_local(|ledger| ledger.webhooks.iter_frozen()) {
            self.start_sender(webhook);
        }
    }

    pub async fn sweep_loop(self: Arc<Self>) {
        loop {
            _ = timeout(SWEEP_INTERVAL, self.deleted.notified()).await;
            if let Err(error) = delivery_log::delete_orphans(&self.cx).await {
                tracing::warn!(%error, "cannot delete the logs of deleted webhooks yet");
            }
        }
    }

    pub async fn create(&self, call: &Call, request: CreateWebhookRequest) -> Result<NewWebhook> {
        let (tenant, mut info) = (&call.tenant, request.webhook.unwrap_or_default());
        let (format, id) = (info.format(), String::from(WebhookId::random()));
        check_events(format, &mut info.events)?;
        validate::labels("labels", &info.labels)?;
        check_description(&info.description)?;
        let secret = request.secret.map_or_else(format::generate_secret, |it| it.value);
        let secret = self.seal_secret(tenant, &id, format, &secret)?;
        self.check_url(&info.url).await?;
        let (key, pending_since_unix_ms, last_error) = (call.key.clone(), None, None);
        let info = cluster::Webhook { id, key, pending_since_unix_ms, last_error, ..info };
        let create = CreateWebhook { info, secret };
        let plan = |ledger: &Ledger| {
            if ledger.webhooks.ids(Index::Tenant(tenant)).len() >= WEBHOOKS_PER_TENANT {
                return Err(Code::LimitExceeded.because(format!(
                    "a tenant may have {WEBHOOKS_PER_TENANT} webhooks; delete one first"
                )));
            }
            Ok(Command::CreateWebhook(create.clone()))
        };

        let _changing = self.changing.lock(tenant).await;
        // A repeated call gets the first one's id, and so its secret.
        let id = self.proposer.propose_now(call, plan).await?.webhook.unwrap_or_default();
        self.restart_sender(&id).await;
        let webhook = self.cx.replica.read_local(|ledger| ledger.webhook(tenant, &id))?;
        let secret = Some(WebhookSecret { value: self.cx.keys.open_webhook_secret(&webhook)? });
        Ok(NewWebhook { webhook: Some(self.view(webhook)), secret })
    }

    pub async fn update(
        &self,
        call: &Call,
        mut change: UpdateWebhookRequest,
    ) -> Result<cluster::Webhook> {
        let (tenant, id) = (&call.tenant, change.id.clone());
        let format = self.find(call, &id).await?.info.format();
        change.events.iter_mut().try_for_each(|events| check_events(format, &mut events.value))?;
        change.labels.iter().try_for_each(|labels| validate::labels("labels", &labels.value))?;
        change.description.as_deref().map_or(Ok(()), check_description)?;
        let secret =
            change.secret.take().map(|it| self.seal_secret(tenant, &id, format, &it.value));
        let update = UpdateWebhook { change, secret: secret.transpose()? };
        if let Some(url) = &update.change.url {
            self.check_url(url).await?;
        }

        let _changing = self.changing.lock(tenant).await;
        self.proposer.propose_now(call, |_| Ok(Command::UpdateWebhook(update.clone()))).await?;
        self.restart_sender(&id).await;
        Ok(self.view(self.cx.replica.read_local(|ledger| ledger.webhook(tenant, &id))?))
    }

    pub async fn delete(&self, call: &Call, id: &str) -> Result<()> {
        let changing = self.changing.lock(&call.tenant).await;
        let plan =
            |ledger: &Ledger| Ok(Command::DeleteWebhook(ledger.webhook(&call.tenant, id)?.info.id));
        self.proposer.propose_now(call, plan).await?;
        self.restart_sender(id).await;
        drop(changing);
        self.deleted.notify_one();
        self.revocations.flush().await;
        Ok(())
    }

    pub async fn get(&self, call: &Call, id: &str) -> Result<cluster::Webhook> {
        Ok(self.view(self.find(call, id).await?))
    }

    pub async fn list(&self, call: &Call) -> Result<Vec<cluster::Webhook>> {
        let all = |it: &Ledger| Vec::from_iter(it.webhooks.find(Index::Tenant(&call.tenant)));
        Ok(self.cx.replica.read(all).await?.into_iter().map(|it| self.view(it)).collect())
    }

    pub async fn deliveries(
        &self,
        call: &Call,
        ListDeliveriesRequest { webhook, outcome, sandbox }: ListDeliveriesRequest,
    ) -> Result<DeliveryList> {
        self.find(call, &webhook).await?;
        let log = self.senders.lock().get(&webhook).map(|sender| sender.log.clone());
        let Some(log) = log else { return Ok(DeliveryList::default()) };
        let mut deliveries = log.list().await;
        deliveries.items.retain(|delivery| {
            outcome.is_none_or(|wanted| delivery.outcome == wanted)
                && sandbox.as_ref().is_none_or(|wanted| delivery.sandbox == *wanted)
        });
        Ok(deliveries)
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        // A counter that is absent until its first increase would hide that increase from alerts.
        sender::ATTEMPTS.add([DeliveryOutcome::Abandoned.name()], 0);
        let senders = self.senders.lock();
        let oldest_ms = senders.values().filter_map(|it| Some(it.backlog.lock().oldest()?.0)).min();
        scrape.gauge("coppice_webhooks", "Webhooks of all tenants", senders.len() as u64);
        scrape.gauge(
            "coppice_webhook_lag_seconds",
            "The age of the oldest event that waits for a webhook's receiver",
            oldest_ms.map_or(0, |at_ms| now_ms().saturating_sub(at_ms) / 1000),
        );
    }

    async fn find(&self, call: &Call, id: &str) -> Result<Webhook> {
        self.cx.replica.read(|ledger| ledger.webhook(&call.tenant, id)).await?
    }

    /// Adds what the webhook's sender knows to its record.
    fn view(&self, Webhook { info, .. }: Webhook) -> cluster::Webhook {
        let oldest = self.senders.lock().get(&info.id).and_then(|it| it.backlog.lock().oldest());
        let (pending_since_unix_ms, last_error) = oldest.unzip();
        cluster::Webhook { pending_since_unix_ms, last_error: last_error.flatten(), ..info }
    }

    fn seal_secret(&self, tenant: &str, id: &str, format: Format, secret: &str) -> Result<Bytes> {
        Signer::new(format, secret)?;
        Ok(self.cx.keys.seal_webhook_secret(tenant, id, secret))
    }

    /// An error repeats no part of the URL, which may hold a token.
    async fn check_url(&self, url: &str) -> Result<()> {
        let uri = url.parse::<Uri>().ok().filter(|_| url.len() <= URL_BYTES);
        let uri = uri.ok_or_else(|| {
            invalid(format!("`url` must be an HTTP or HTTPS URL of at most {URL_BYTES} bytes"))
        })?;
        tenant_http::check_url(&self.cx, "url", &uri).await
    }

    /// Stops a webhook's sender, and starts one with its present settings if it still exists. The
    /// new one tries at once the events that were waiting for a retry.
    async fn restart_sender(&self, id: &str) {
        let stop = self.senders.lock().get_mut(id).and_then(|sender| sender.stop.take());
        if let Some(stop) = stop {
            stop.await;
        }
        match self.cx.replica.read_local(|ledger| ledger.webhooks.get(id)) {
            Some(webhook) => self.start_sender(webhook),
            None => drop(self.senders.lock().remove(id)),
        }
    }

    fn start_sender(&self, webhook: Webhook) {
        let (id, enabled_revision) = (webhook.info.id.clone(), webhook.enabled_revision);
        let mut senders = self.senders.lock();
        let earlier = senders.get(&id);
        let log =
            earlier.map_or_else(|| DeliveryLog::new(&self.cx, &id).into(), |it| it.log.clone());
        // The earlier sender has come further than it has saved.
        let earlier = earlier.filter(|it| it.enabled_revision == enabled_revision);
        let progress =
            earlier.map_or_else(|| webhook.progress.clone(), |it| it.backlog.lock().progress());
        let backlog = Arc::new(Mutex::new(Backlog::resume(progress)));
        let sender = Sender {
            cx: self.cx.clone(),
            events: self.events.clone(),
            webhook,
            backlog: backlog.clone(),
            log: Arc::clone(&log),
            has_abandoned: false.into(),
        };
        let cancel = CancellationToken::new();
        let stopped =
            self.cx.detach(cancel.clone().run_until_cancelled_owned(sender.run()).map(Ok));
        let stop = async move {
            cancel.cancel();
            _ = stopped.await;
        };
        senders
            .insert(id, SenderHandle { enabled_revision, backlog, log, stop: Some(stop.boxed()) });
    }
}

/// Also drops repeats, which bounds the list.
fn check_events(format: Format, events: &mut Vec<String>) -> Result<()> {
    events.iter().try_for_each(|name| format::check_event_type(format, name))?;
    events.sort();
    events.dedup();
    Ok(())
}

fn check_description(description: &str) -> Result<()> {
    if description.len() <= DESCRIPTION_BYTES && !description.contains(char::is_control) {
        return Ok(());
    }
    Err(invalid(format!(
        "a webhook's description is one line of at most {DESCRIPTION_BYTES} bytes"
    )))
}
