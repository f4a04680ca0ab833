//! The `Metering` service, which the ingress calls.

use coppice_proto::cluster::{UsagePage, UsageRequest, metering_server::Metering};
use tonic::Request;

use super::{Reply, Service};

#[tonic::async_trait]
impl Metering for Service {
    async fn get_usage(&self, request: Request<UsageRequest>) -> Reply<UsagePage> {
        self.read(request, async |leader, call, it| leader.usage.query(&call, it).await).await
    }
}
