//! The `Webhooks` service. The gateway lets only keys that manage the whole tenant call it.

use coppice_proto::cluster::{
    CreateWebhookRequest, DeliveryList, Empty, ListDeliveriesRequest, NewWebhook,
    UpdateWebhookRequest, Webhook, WebhookList, WebhookRequest, webhooks_server::Webhooks,
};
use tonic::Request;

use super::{Reply, Service};

#[tonic::async_trait]
impl Webhooks for Service {
    async fn create_webhook(&self, request: Request<CreateWebhookRequest>) -> Reply<NewWebhook> {
        self.run(request, async |leader, call, it| leader.webhooks.create(&call, it).await).await
    }

    async fn get_webhook(&self, request: Request<WebhookRequest>) -> Reply<Webhook> {
        self.read(request, async |leader, call, it| leader.webhooks.get(&call, &it.id).await).await
    }

    async fn list_webhooks(&self, request: Request<Empty>) -> Reply<WebhookList> {
        self.read(request, async |leader, call, _| {
            Ok(WebhookList { items: leader.webhooks.list(&call).await? })
        })
        .await
    }

    async fn update_webhook(&self, request: Request<UpdateWebhookRequest>) -> Reply<Webhook> {
        self.run(request, async |leader, call, it| leader.webhooks.update(&call, it).await).await
    }

    async fn delete_webhook(&self, request: Request<WebhookRequest>) -> Reply<Empty> {
        self.run(request, async |leader, call, it| {
            leader.webhooks.delete(&call, &it.id).await.map(|()| Empty {})
        })
        .await
    }

    async fn list_deliveries(
        &self,
        request: Request<ListDeliveriesRequest>,
    ) -> Reply<DeliveryList> {
        self.read(request, async |leader, call, it| leader.webhooks.deliveries(&call, it).await)
            .await
    }
}
