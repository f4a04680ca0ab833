//! What workers call.

use coppice_proto::cluster::{Empty, Hello, Orders, SandboxReport, fleet_server::Fleet};
use tonic::Request;

use super::{Replies, Reply, Service};

#[tonic::async_trait]
impl Fleet for Service {
    type AttendStream = Replies<Orders>;

    async fn attend(&self, request: Request<Hello>) -> Reply<Replies<Orders>> {
        let hello = request.into_inner();
        let leader = self.leader().await?;
        leader.register(&hello).await?;
        Ok(self.stream(&leader, leader.clone().orders(hello.name)))
    }

    async fn renew(
        &self,
        _: Request<coppice_proto::cluster::Heartbeat>,
    ) -> Reply<coppice_proto::cluster::Lease> {
        Err(tonic::Status::unimplemented("leases"))
    }

    async fn report(&self, request: Request<SandboxReport>) -> Reply<Empty> {
        self.run(request, async |leader, _, report| leader.report(report).await.map(|()| Empty {}))
            .await
    }
}
