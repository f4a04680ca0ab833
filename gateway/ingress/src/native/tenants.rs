//! `/v1/cluster/tenants`

use axum::{Json, extract::State};
use coppice_proto::{
    Code,
    api::{Page, SetQuota, Tenant},
    cluster,
};
use serde_json::Value;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::check,
    web::{ApiResult, AppState, AuthedJson, AuthedQuery, Path, parse_json},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(list_tenants)).routes(routes!(get_tenant, set_tenant))
}

/// List tenants
#[utoipa::path(
    get, path = "/v1/cluster/tenants", tag = "tenants",
    security(("key" = ["admin"])),
    responses((status = 200, description = "By name.", body = Page<Tenant>)),
)]
async fn list_tenants(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Tenant>>> {
    Ok(Json(services.tenants.list(&caller).await?))
}

/// Get a tenant
#[utoipa::path(
    get, path = "/v1/cluster/tenants/{tenant}", tag = "tenants", params(("tenant" = String, Path)),
    security(("key" = ["admin"])),
    responses((status = 200, description = "Its quota, and what it uses.", body = Tenant)),
)]
async fn get_tenant(
    State(services): State<AppState>,
    Path(tenant): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Tenant>> {
    Ok(Json(services.tenants.get(&caller, &tenant).await?))
}

/// Make a tenant, or replace its quota and defaults
///
/// It keeps what it already holds beyond a new limit.
#[utoipa::path(
    put, path = "/v1/cluster/tenants/{tenant}", tag = "tenants", params(("tenant" = String, Path)),
    request_body = SetQuota,
    security(("key" = ["admin"])),
    responses((status = 200, description = "Its quota, and what it uses.", body = Tenant)),
)]
async fn set_tenant(
    State(services): State<AppState>,
    Path(tenant): Path<String>,
    AuthedJson(caller, body): AuthedJson<Value>,
) -> ApiResult<Json<Tenant>> {
    let mut quota: SetQuota = parse_json(body.to_string().as_bytes())?;
    // On the wire, zero means never.
    let checkpoint_s = quota.checkpoint_s.map(|seconds| {
        seconds.map_or(Ok(0), |seconds| check::within("checkpoint_s", seconds, 1..=u32::MAX))
    });
    let checkpoint_s = checkpoint_s.transpose()?;
    // A client that reads a quota and writes it back must not lift a limit that it does not know.
    if body.get("volume_bytes").is_none() {
        quota.volume_bytes = match services.tenants.get(&caller, &tenant).await {
            Ok(old) => old.quota.volume_bytes,
            Err(error) if error.code == Code::NotFound => None,
            Err(error) => return Err(error.into()),
        };
    }
    let tenant = cluster::Tenant { name: tenant, quota: Some(quota.into()), checkpoint_s };
    Ok(Json(services.tenants.set(&caller, tenant).await?))
}
