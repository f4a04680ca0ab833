//! The `Scheduler` service. The ingress has already checked the client's API key and its scope.

use coppice_proto::{
    Call, SandboxId,
    cluster::{
        ApiKey, BranchReply, BranchRequest, Collection, CreateChildKeyRequest, CreateRequest,
        CreateSnapshotRequest, DiskPiece, Empty, KeepSnapshotRequest, KeyPage, KeyRequest,
        LifecycleEvent, Lineage, LineageRequest, ListChildKeysRequest, ListSandboxesRequest,
        ListSnapshotsRequest, ListStepsRequest, PutSecretRequest, ResumeRequest, RollbackRequest,
        Route, RouteUpdate, Routes, SandboxFilter, SandboxPage, SandboxRequest, SealedKey, Secret,
        SecretList, SecretRequest, SecretValue, SetNetworkRequest, SignInCodeRequest,
        SignInDeadline, Snapshot, SnapshotPage, SnapshotRequest, StepPage, SuspendRequest,
        Templates, UndoRequest, UpdateRequest, Verification, WatchEventsRequest,
        WatchRoutesRequest, scheduler_server::Scheduler,
    },
};
use tonic::Request;

use super::{Replies, Reply, Service, lookup_id};
use crate::stored::{Suspension, suspension::Cause};

#[tonic::async_trait]
impl Scheduler for Service {
    type ExportDiskStream = Replies<DiskPiece>;
    type WatchRoutesStream = Replies<RouteUpdate>;
    type WatchEventsStream = Replies<LifecycleEvent>;

    async fn create_sandbox(&self, request: Request<CreateRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| leader.sandboxes.create(&call, &it).await).await
    }

    async fn get_sandbox(&self, request: Request<SandboxRequest>) -> Reply<Route> {
        self.read(request, async |leader, call, it| leader.queries.route(&call, &it.sandbox).await)
            .await
    }

    async fn locate(&self, request: Request<SandboxRequest>) -> Reply<Route> {
        self.read(request, async |leader, _, it| {
            let id: SandboxId = lookup_id("sandbox", &it.sandbox)?;
            leader.queries.locate(&id).await
        })
        .await
    }

    async fn list_sandboxes(&self, request: Request<ListSandboxesRequest>) -> Reply<SandboxPage> {
        self.read(request, async |leader, call, it| leader.queries.list_sandboxes(&call, &it).await)
            .await
    }

    async fn update_sandbox(&self, request: Request<UpdateRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| leader.sandboxes.update(&call, &it).await).await
    }

    async fn delete_sandbox(&self, request: Request<SandboxRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| {
            leader.sandboxes.delete(&call, &it.sandbox).await
        })
        .await
    }

    async fn delete_sandboxes(&self, request: Request<SandboxFilter>) -> Reply<Routes> {
        self.run(request, async |leader, call, filter| {
            Ok(Routes { items: leader.sandboxes.delete_all(&call, filter).await? })
        })
        .await
    }

    async fn pause(&self, request: Request<SandboxRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| leader.sandboxes.pause(&call, &it.sandbox).await)
            .await
    }

    async fn suspend(&self, request: Request<SuspendRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| {
            let [drop_memory, wakeable] =
                [it.drop_memory, it.wakeable].map(|on| on.then_some(true));
            let suspension = Suspension { drop_memory, wakeable, ..Cause::Request.into() };
            leader.sandboxes.suspend(&call, &it.sandbox, suspension).await
        })
        .await
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| leader.sandboxes.resume(&call, &it).await).await
    }

    async fn wake(&self, request: Request<SandboxRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| leader.sandboxes.wake(&call, &it.sandbox).await)
            .await
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| leader.snapshots.rollback(&call, &it).await)
            .await
    }

    async fn branch(&self, request: Request<BranchRequest>) -> Reply<BranchReply> {
        self.run(request, async |leader, call, it| leader.snapshots.branch(&call, &it).await).await
    }

    async fn undo(&self, request: Request<UndoRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| leader.timelines.undo(&call, &it).await).await
    }

    async fn list_steps(&self, request: Request<ListStepsRequest>) -> Reply<StepPage> {
        self.read(request, async |leader, call, it| leader.queries.list_steps(&call, &it).await)
            .await
    }

    async fn revoke_tokens(&self, request: Request<SandboxRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| {
            leader.access.revoke_tokens(&call, &it.sandbox).await
        })
        .await
    }

    async fn set_network(&self, request: Request<SetNetworkRequest>) -> Reply<Route> {
        self.run(request, async |leader, call, it| leader.access.set_network(&call, &it).await)
            .await
    }

    async fn set_secret(&self, request: Request<SecretValue>) -> Reply<Empty> {
        self.run(request, async |leader, call, secret| {
            let request = PutSecretRequest { secret: Some(secret), ..Default::default() };
            leader.access.set_secret(&call, request).await.map(|_| Empty {})
        })
        .await
    }

    async fn put_secret(&self, request: Request<PutSecretRequest>) -> Reply<Secret> {
        self.run(request, async |leader, call, it| leader.access.set_secret(&call, it).await).await
    }

    async fn delete_secret(&self, request: Request<SecretRequest>) -> Reply<Empty> {
        self.run(request, async |leader, call, it| {
            leader.access.delete_secret(&call, &it.name).await.map(|()| Empty {})
        })
        .await
    }

    async fn list_secrets(&self, request: Request<Empty>) -> Reply<SecretList> {
        self.read(request, async |leader, call, _| {
            Ok(SecretList { items: leader.access.list_secrets(&call).await? })
        })
        .await
    }

    async fn create_snapshot(&self, request: Request<CreateSnapshotRequest>) -> Reply<Snapshot> {
        self.run(request, async |leader, call, it| leader.snapshots.snapshot(&call, &it).await)
            .await
    }

    async fn keep_snapshot(&self, request: Request<KeepSnapshotRequest>) -> Reply<Snapshot> {
        self.run(request, async |leader, call, it| leader.snapshots.keep(&call, it).await).await
    }

    async fn get_snapshot(&self, request: Request<SnapshotRequest>) -> Reply<Snapshot> {
        self.read(request, async |leader, call, it| {
            let found = leader.replica.read(|ledger| ledger.view(&call)?.snapshot(&it.snapshot));
            Ok(found.await??.info)
        })
        .await
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Reply<SnapshotPage> {
        self.read(request, async |leader, call, it| leader.queries.list_snapshots(&call, &it).await)
            .await
    }

    async fn delete_snapshot(&self, request: Request<SnapshotRequest>) -> Reply<Empty> {
        self.run(request, async |leader, call, it| {
            leader.snapshots.delete_snapshot(&call, &it.snapshot).await.map(|()| Empty {})
        })
        .await
    }

    async fn get_lineage(&self, request: Request<LineageRequest>) -> Reply<Lineage> {
        self.read(request, async |leader, call, it| leader.lineages.get(&call, &it).await).await
    }

    async fn export_disk(&self, request: Request<SnapshotRequest>) -> Reply<Replies<DiskPiece>> {
        let (call, id_or_name) = (Call::of(&request), &request.get_ref().snapshot);
        let leader = self.leader().await?;
        Ok(self.stream(&leader, leader.snapshots.export_disk(&call, id_or_name).await?))
    }

    async fn create_child_key(&self, request: Request<CreateChildKeyRequest>) -> Reply<ApiKey> {
        self.run(request, async |leader, call, it| leader.child_keys.create(&call, &it).await).await
    }

    async fn list_child_keys(&self, request: Request<ListChildKeysRequest>) -> Reply<KeyPage> {
        self.read(request, async |leader, call, it| leader.child_keys.list(&call, &it).await).await
    }

    async fn revoke_child_key(&self, request: Request<KeyRequest>) -> Reply<Empty> {
        self.run(request, async |leader, call, it| {
            leader.child_keys.revoke(&call, &it.id).await.map(|()| Empty {})
        })
        .await
    }

    async fn put_sign_in_code(&self, request: Request<SealedKey>) -> Reply<SignInDeadline> {
        self.run(request, async |leader, call, it| leader.sign_in_codes.put(&call, it)).await
    }

    async fn take_sign_in_code(&self, request: Request<SignInCodeRequest>) -> Reply<SealedKey> {
        self.run(request, async |leader, _, it| leader.sign_in_codes.take(&it.code_digest)).await
    }

    async fn list_templates(&self, request: Request<Empty>) -> Reply<Templates> {
        self.read(request, async |leader, call, _| {
            Ok(Templates { items: leader.catalog.templates(&call).await? })
        })
        .await
    }

    async fn verify(&self, request: Request<Empty>) -> Reply<Verification> {
        self.run(request, async |leader, _, _| leader.collector.verify().await).await
    }

    async fn collect(&self, request: Request<Empty>) -> Reply<Collection> {
        self.run(request, async |leader, _, _| leader.collector.collect().await).await
    }

    async fn watch_routes(
        &self,
        request: Request<WatchRoutesRequest>,
    ) -> Reply<Replies<RouteUpdate>> {
        let leader = self.leader().await?;
        Ok(self.stream(&leader, leader.watches.clone().routes(request.into_inner())))
    }

    async fn watch_events(
        &self,
        request: Request<WatchEventsRequest>,
    ) -> Reply<Replies<LifecycleEvent>> {
        let (leader, call) = (self.leader().await?, Call::of(&request));
        Ok(self.stream(&leader, leader.watches.clone().events(call, request.into_inner()).await?))
    }
}
