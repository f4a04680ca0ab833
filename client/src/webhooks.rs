//! Webhooks. All of it needs a key that manages the whole tenant.

use coppice_proto::api::{
    CreateWebhook, Delivery, DeliveryFilter, NewWebhook, Page, UpdateWebhook, Webhook,
};
use reqwest::Method;

use crate::{Client, Result};

impl Client {
    /// The answer is the only place that the signing secret is ever shown.
    pub async fn create_webhook(&self, request: &CreateWebhook) -> Result<NewWebhook> {
        self.post(&["webhooks"])?.json(request).send_json().await
    }

    pub async fn webhooks(&self) -> Result<Vec<Webhook>> {
        Ok(self.get(&["webhooks"])?.send_json::<Page<_>>().await?.items)
    }

    pub async fn webhook(&self, id: &str) -> Result<Webhook> {
        self.get(&["webhooks", id])?.send_json().await
    }

    pub async fn update_webhook(&self, id: &str, change: &UpdateWebhook) -> Result<Webhook> {
        self.request(Method::PATCH, &["webhooks", id])?.json(change).send_json().await
    }

    pub async fn delete_webhook(&self, id: &str) -> Result<()> {
        self.request(Method::DELETE, &["webhooks", id])?.send().await
    }

    /// A webhook's latest attempts to deliver events, newest first, on one page.
    pub async fn deliveries(
        &self,
        webhook: &str,
        filter: &DeliveryFilter,
    ) -> Result<Page<Delivery>> {
        self.get(&["webhooks", webhook, "deliveries"])?.query(filter).send_json().await
    }
}
