//! Webhooks' settings, and how far each has come in its tenant's events.

use coppice_proto::{
    Code, Result,
    cluster::{self, UpdateWebhookRequest},
};

use super::{ApplyResult, Index, Ledger, Outcome, Row, Transaction};
use crate::stored::{
    Answer, CreateWebhook, SaveWebhookProgress, UpdateWebhook, Webhook, WebhookProgress,
    revoked_access::Subject,
};

impl Ledger {
    pub fn webhook(&self, tenant: &str, id: &str) -> Result<Webhook> {
        let found = self.webhooks.get(id).filter(|webhook| webhook.tenant == tenant);
        found.ok_or_else(|| Code::NotFound.because(format!("there is no webhook {id:.80}")))
    }
}

impl Transaction<'_> {
    pub(super) fn create_webhook(&mut self, create: CreateWebhook) -> ApplyResult {
        let CreateWebhook { info, secret } = create;
        let answer = Answer { webhook: Some(info.id.clone()), ..Answer::default() };
        let info = cluster::Webhook { created_unix_ms: self.now_ms, ..info };
        let mut webhook =
            Webhook { tenant: self.tenant.clone(), info, secret, ..Webhook::default() };
        self.start_from_now(&mut webhook);
        self.ledger.webhooks.put(&webhook);
        Ok(Outcome::Done(answer.into()))
    }

    pub(super) fn update_webhook(&mut self, update: UpdateWebhook) -> Result<()> {
        let UpdateWebhookRequest { id, url, events, labels, description, enabled, .. } =
            update.change;
        let mut webhook = self.ledger.webhook(&self.tenant, &id)?;
        if enabled == Some(true) && !webhook.info.enabled {
            self.start_from_now(&mut webhook);
        }
        let old = webhook.info;
        webhook.info = cluster::Webhook {
            url: url.unwrap_or(old.url),
            events: events.map_or(old.events, |events| events.value),
            labels: labels.map_or(old.labels, |labels| labels.value),
            description: description.unwrap_or(old.description),
            enabled: enabled.unwrap_or(old.enabled),
            ..old
        };
        webhook.secret = update.secret.unwrap_or(webhook.secret);
        self.ledger.webhooks.put(&webhook);
        Ok(())
    }

    /// A delete is logged as a revocation, so that a restore does not send events there again.
    pub(super) fn delete_webhook(&mut self, id: String) -> Result<()> {
        self.ledger.webhook(&self.tenant, &id)?;
        self.ledger.webhooks.remove(&id);
        self.queue_revocation(Subject::WebhookId(id));
        Ok(())
    }

    pub(super) fn save_webhook_progress(&mut self, save: SaveWebhookProgress) {
        let SaveWebhookProgress { id, enabled_revision, progress } = save;
        if let Some(webhook) = self.ledger.webhooks.get(&id)
            && webhook.enabled_revision == enabled_revision
        {
            self.ledger.webhooks.put(&Webhook { progress, ..webhook });
        }
    }

    fn start_from_now(&self, webhook: &mut Webhook) {
        webhook.enabled_revision = self.ledger.header.revision;
        webhook.progress =
            WebhookProgress { read_through: self.ledger.journal_end(), ..Default::default() };
    }
}

impl Row for Webhook {
    fn key(&self) -> String {
        self.info.id.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        vec![(Index::Tenant(&self.tenant), self.info.created_unix_ms)]
    }
}
