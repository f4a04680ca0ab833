//! The `Admin` service. The ingress has already checked that the caller has an admin key.

use coppice_proto::cluster::{
    ApiKey, ApiKeys, Backup, BackupRequest, Backups, Classes, Empty, FleetStatus, KeyRequest,
    ListKeysRequest, Pool, PoolRequest, Pools, Revocation, Tenant, TenantStatus, Tenants,
    WorkerChange, WorkerRequest, WorkerSandboxes, admin_server::Admin,
};
use tonic::Request;

use super::{Reply, Service};
use crate::stored::worker::AdminState;

#[tonic::async_trait]
impl Admin for Service {
    async fn get_fleet(&self, request: Request<Empty>) -> Reply<FleetStatus> {
        self.read(request, async |leader, _, _| leader.status.fleet_status().await).await
    }

    async fn cordon(&self, request: Request<WorkerRequest>) -> Reply<WorkerChange> {
        self.run(request, async |leader, _, it| {
            leader.drainer.set_admin_state(&it, AdminState::Cordoned).await
        })
        .await
    }

    async fn uncordon(&self, request: Request<WorkerRequest>) -> Reply<WorkerChange> {
        self.run(request, async |leader, _, it| {
            leader.drainer.set_admin_state(&it, AdminState::Serving).await
        })
        .await
    }

    async fn drain(&self, request: Request<WorkerRequest>) -> Reply<WorkerChange> {
        self.run(request, async |leader, _, it| leader.drainer.drain(&it).await).await
    }

    async fn list_worker_sandboxes(
        &self,
        request: Request<WorkerRequest>,
    ) -> Reply<WorkerSandboxes> {
        self.read(request, async |leader, call, it| {
            Ok(WorkerSandboxes { items: leader.drainer.sandboxes_on(&call, &it.worker).await? })
        })
        .await
    }

    async fn declare_lost(&self, request: Request<WorkerRequest>) -> Reply<WorkerChange> {
        self.run(request, async |leader, _, it| leader.liveness.declare_lost(&it).await).await
    }

    async fn revoke_node(&self, request: Request<Revocation>) -> Reply<Revocation> {
        self.run(request, async |leader, _, it| leader.access.revoke_node(it).await).await
    }

    async fn set_pool(&self, request: Request<PoolRequest>) -> Reply<Pool> {
        self.run(request, async |leader, call, it| leader.pools.set_pool(&call, &it).await).await
    }

    async fn list_pools(&self, request: Request<Empty>) -> Reply<Pools> {
        self.read(request, async |leader, call, _| {
            Ok(Pools { items: leader.pools.list_pools(&call).await? })
        })
        .await
    }

    async fn set_tenant(&self, request: Request<Tenant>) -> Reply<TenantStatus> {
        self.run(request, async |leader, _, it| leader.tenants.set_tenant(it).await).await
    }

    async fn list_tenants(&self, request: Request<Empty>) -> Reply<Tenants> {
        self.read(request, async |leader, _, _| {
            Ok(Tenants { items: leader.tenants.list_tenants().await? })
        })
        .await
    }

    async fn add_key(&self, request: Request<ApiKey>) -> Reply<ApiKey> {
        self.run(request, async |leader, call, it| leader.tenants.add_key(&call, it).await).await
    }

    async fn list_keys(&self, request: Request<ListKeysRequest>) -> Reply<ApiKeys> {
        self.read(request, async |leader, _, it| {
            Ok(ApiKeys { items: leader.tenants.list_keys(&it).await? })
        })
        .await
    }

    async fn revoke_key(&self, request: Request<KeyRequest>) -> Reply<Empty> {
        self.run(request, async |leader, _, it| {
            leader.tenants.revoke_key(&it.id).await.map(|()| Empty {})
        })
        .await
    }

    async fn take_backup(&self, request: Request<Empty>) -> Reply<Backup> {
        self.run(request, async |leader, call, _| leader.backups.take_backup(&call).await).await
    }

    async fn list_backups(&self, request: Request<Empty>) -> Reply<Backups> {
        self.read(request, async |leader, _, _| Ok(Backups { items: leader.backups.list().await? }))
            .await
    }

    async fn delete_backup(&self, request: Request<BackupRequest>) -> Reply<Empty> {
        self.run(request, async |leader, _, it| {
            leader.backups.delete(&it.id).await.map(|()| Empty {})
        })
        .await
    }

    async fn release_collection(&self, request: Request<Empty>) -> Reply<Empty> {
        self.run(request, async |leader, _, _| {
            leader.fleet.wait_for_reclaims().await?;
            leader.collector.release_collection().await.map(|()| Empty {})
        })
        .await
    }

    async fn list_classes(&self, request: Request<Empty>) -> Reply<Classes> {
        self.read(request, async |leader, _, _| {
            Ok(Classes { items: leader.status.classes().await? })
        })
        .await
    }
}
