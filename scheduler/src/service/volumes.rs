//! The `Volumes` service, which the ingress calls, and `VolumeHeads`, which workers call.

use coppice_mesh::Peer;
use coppice_proto::cluster::{
    CommitReply, CreateVolumeRequest, Empty, Heads, ListVersionsRequest, ListVolumesRequest,
    OpenVolumeRequest, PollHeadsRequest, VersionPage, VersionRequest, Volume, VolumeCommit,
    VolumePage, VolumeRequest, VolumeTicket, VolumeVersion, volume_heads_server::VolumeHeads,
    volumes_server::Volumes,
};
use tonic::Request;

use super::{Reply, Service};

#[tonic::async_trait]
impl Volumes for Service {
    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> Reply<Volume> {
        self.run(request, async |leader, call, it| leader.volumes.create(&call, &it).await).await
    }

    async fn get_volume(&self, request: Request<VolumeRequest>) -> Reply<Volume> {
        self.read(request, async |leader, call, it| leader.volumes.get(&call, &it.volume).await)
            .await
    }

    async fn list_volumes(&self, request: Request<ListVolumesRequest>) -> Reply<VolumePage> {
        self.read(request, async |leader, call, it| leader.volumes.list(&call, &it).await).await
    }

    async fn delete_volume(&self, request: Request<VolumeRequest>) -> Reply<Empty> {
        self.run(request, async |leader, call, it| {
            leader.volumes.delete(&call, &it.volume).await.map(|()| Empty {})
        })
        .await
    }

    async fn create_version(&self, request: Request<VersionRequest>) -> Reply<VolumeVersion> {
        self.run(request, async |leader, call, it| leader.volumes.create_version(&call, &it).await)
            .await
    }

    async fn get_version(&self, request: Request<VersionRequest>) -> Reply<VolumeVersion> {
        self.read(request, async |leader, call, it| leader.volumes.version(&call, &it).await).await
    }

    async fn list_versions(&self, request: Request<ListVersionsRequest>) -> Reply<VersionPage> {
        self.read(request, async |leader, call, it| leader.volumes.list_versions(&call, &it).await)
            .await
    }

    async fn delete_version(&self, request: Request<VersionRequest>) -> Reply<Empty> {
        self.run(request, async |leader, call, it| {
            leader.volumes.delete_version(&call, &it).await.map(|()| Empty {})
        })
        .await
    }

    async fn restore_version(&self, request: Request<VersionRequest>) -> Reply<Volume> {
        self.run(request, async |leader, call, it| leader.volumes.restore_version(&call, &it).await)
            .await
    }

    async fn open_volume(&self, request: Request<OpenVolumeRequest>) -> Reply<VolumeTicket> {
        self.read(request, async |leader, call, it| leader.volumes.tickets.issue(&call, &it).await)
            .await
    }
}

#[tonic::async_trait]
impl VolumeHeads for Service {
    async fn poll_heads(&self, request: Request<PollHeadsRequest>) -> Reply<Heads> {
        let peer = Peer::of(&request).clone();
        self.read(request, async |leader, _, it| leader.volumes.heads.poll(&peer, &it).await).await
    }

    async fn commit(&self, request: Request<VolumeCommit>) -> Reply<CommitReply> {
        let peer = Peer::of(&request).clone();
        self.run(request, async move |leader, _, it| {
            leader.volumes.commits.commit(&peer, &it).await
        })
        .await
    }
}
