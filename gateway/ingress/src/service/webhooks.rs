//! A tenant's webhooks. The leader keeps them, and sends their events.

use coppice_proto::{
    Result,
    cluster::{
        CreateWebhookRequest, DeliveryList, Empty, ListDeliveriesRequest, NewWebhook,
        UpdateWebhookRequest, Webhook, WebhookRequest,
    },
};

use super::{
    caller::Caller,
    leader::{Leader, RetryPolicy, call},
};

pub struct Webhooks {
    pub(super) leader: Leader,
}

impl Webhooks {
    pub async fn create(
        &self,
        caller: &Caller,
        request: CreateWebhookRequest,
    ) -> Result<NewWebhook> {
        call!(self.leader.webhooks().create_webhook, caller, RetryPolicy::WithGeneratedKey, request)
            .await
    }

    pub async fn get(&self, caller: &Caller, id: String) -> Result<Webhook> {
        let request = WebhookRequest { id };
        call!(self.leader.webhooks().get_webhook, caller, RetryPolicy::Always, request).await
    }

    /// Oldest first.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<Webhook>> {
        let list =
            call!(self.leader.webhooks().list_webhooks, caller, RetryPolicy::Always, Empty {});
        Ok(list.await?.items)
    }

    pub async fn update(&self, caller: &Caller, request: UpdateWebhookRequest) -> Result<Webhook> {
        call!(self.leader.webhooks().update_webhook, caller, RetryPolicy::Always, request).await
    }

    pub async fn delete(&self, caller: &Caller, id: String) -> Result<()> {
        let request = WebhookRequest { id };
        call!(self.leader.webhooks().delete_webhook, caller, RetryPolicy::WithGeneratedKey, request)
            .await
            .map(drop)
    }

    /// Newest first.
    pub async fn deliveries(
        &self,
        caller: &Caller,
        request: ListDeliveriesRequest,
    ) -> Result<DeliveryList> {
        call!(self.leader.webhooks().list_deliveries, caller, RetryPolicy::Always, request).await
    }
}
