//! The `Fleet` service, which workers call.

use coppice_mesh::Peer;
use coppice_proto::cluster::{
    AssignmentUpdate, Empty, Endpoints, EvictRequest, Heartbeat, Lease, Measurements,
    ReclaimRequest, SandboxReport, WorkerInfo, fleet_server::Fleet,
};
use tonic::Request;

use super::{Replies, Reply, Service};

#[tonic::async_trait]
impl Fleet for Service {
    type AttendStream = Replies<AssignmentUpdate>;

    async fn attend(&self, request: Request<WorkerInfo>) -> Reply<Replies<AssignmentUpdate>> {
        let (peer, info) = (Peer::of(&request).clone(), request.into_inner());
        let leader = self.leader().await?;
        leader.sessions.register(&peer, &info).await?;
        Ok(self.stream(&leader, leader.sessions.clone().stream_assignments(peer, info)))
    }

    async fn renew(&self, request: Request<Heartbeat>) -> Reply<Lease> {
        let peer = Peer::of(&request).clone();
        self.read(request, async |leader, _, heartbeat| {
            leader.sessions.renew(&peer, heartbeat).await
        })
        .await
    }

    async fn evict(&self, request: Request<EvictRequest>) -> Reply<Empty> {
        let peer = Peer::of(&request).clone();
        self.run(request, async move |leader, _, it| {
            leader.rescheduler.evict(&peer, &it).await.map(|()| Empty {})
        })
        .await
    }

    async fn reclaim(&self, request: Request<ReclaimRequest>) -> Reply<Empty> {
        let peer = Peer::of(&request).clone();
        self.run(request, async move |leader, _, it| {
            leader.reclaimer.reclaim(&peer, &it.record).await.map(|()| Empty {})
        })
        .await
    }

    async fn list_workers(&self, request: Request<Empty>) -> Reply<Endpoints> {
        self.read(request, async |leader, _, _| Ok(leader.sessions.worker_endpoints())).await
    }

    async fn report_usage(&self, request: Request<Measurements>) -> Reply<Empty> {
        let peer = Peer::of(&request).clone();
        self.run(request, async move |leader, _, measurements| {
            leader.sessions.report_usage(&peer, measurements).await.map(|()| Empty {})
        })
        .await
    }

    async fn report(&self, request: Request<SandboxReport>) -> Reply<Empty> {
        let peer = Peer::of(&request).clone();
        self.run(request, async move |leader, _, report| {
            leader.sessions.report(&peer, report).await.map(|()| Empty {})
        })
        .await
    }
}
