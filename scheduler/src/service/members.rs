//! The `Members` service, with which an admin changes the Raft group.

use coppice_proto::cluster::{
    AddMemberRequest, Empty, MemberList, MemberRequest, members_server::Members,
};
use tonic::Request;

use super::{Reply, Service};

#[tonic::async_trait]
impl Members for Service {
    async fn list_members(&self, request: Request<Empty>) -> Reply<MemberList> {
        self.read(request, async |leader, _, _| leader.replica.members().await).await
    }

    async fn add_member(&self, request: Request<AddMemberRequest>) -> Reply<MemberList> {
        self.run(request, async |leader, _, it| {
            leader.replica.add_member(it.name, it.endpoint).await
        })
        .await
    }

    async fn remove_member(&self, request: Request<MemberRequest>) -> Reply<MemberList> {
        self.run(request, async |leader, _, it| leader.replica.remove_member(&it.name).await).await
    }
}
