//! The `TenantSettings` service.

use coppice_proto::cluster::{
    GetTenantRequest, SetDefaultsRequest, SetMaximaRequest, TenantStatus,
    tenant_settings_server::TenantSettings,
};
use tonic::Request;

use super::{Reply, Service};

#[tonic::async_trait]
impl TenantSettings for Service {
    async fn get_tenant(&self, request: Request<GetTenantRequest>) -> Reply<TenantStatus> {
        self.read(request, async |leader, _, it| leader.tenant_settings.get(&it.tenant).await).await
    }

    async fn set_defaults(&self, request: Request<SetDefaultsRequest>) -> Reply<TenantStatus> {
        self.run(request, async |leader, call, it| {
            leader
                .tenant_settings
                .set_defaults(&call, &it.tenant, it.defaults.unwrap_or_default())
                .await
        })
        .await
    }

    async fn set_maxima(&self, request: Request<SetMaximaRequest>) -> Reply<TenantStatus> {
        self.run(request, async |leader, call, it| {
            leader
                .tenant_settings
                .set_maxima(&call, &it.tenant, it.maxima.unwrap_or_default())
                .await
        })
        .await
    }
}
