//! `/v1/cluster/tenants` and `/v1/cluster/keys`

use axum::{Json, extract::State, response::IntoResponse};
use coppice_proto::{
    Result,
    api::{CreateKey, Key, NewKey, Page, SetQuota, Tenant, Timestamp},
    cluster,
};
use http::{StatusCode, header::CACHE_CONTROL};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::check,
    web::{
        ApiResult, AppState, AuditDetails, AuthedJson, AuthedQuery, FromQuery, Path, QueryParams,
    },
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(list_tenants))
        .routes(routes!(get_tenant, set_tenant))
        .routes(routes!(create_key, list_keys))
        .routes(routes!(revoke_key))
}

struct TenantFilter(Option<String>);

impl FromQuery for TenantFilter {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        fields.optional("tenant").map(Self)
    }
}

/// List tenants
#[utoipa::path(
    get, path = "/v1/cluster/tenants", tag = "tenants",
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
    responses((status = 200, description = "Its quota, and what it uses.", body = Tenant)),
)]
async fn set_tenant(
    State(services): State<AppState>,
    Path(tenant): Path<String>,
    AuthedJson(caller, quota): AuthedJson<SetQuota>,
) -> ApiResult<Json<Tenant>> {
    // On the wire, zero means never.
    let checkpoint_s = quota.checkpoint_s.map(|seconds| {
        seconds.map_or(Ok(0), |seconds| check::within("checkpoint_s", seconds, 1..=u32::MAX))
    });
    let (quota, checkpoint_s) = (Some(quota.into()), checkpoint_s.transpose()?);
    let tenant = cluster::Tenant { name: tenant, quota, checkpoint_s };
    Ok(Json(services.tenants.set(&caller, tenant).await?))
}

/// Make an API key
#[utoipa::path(
    post, path = "/v1/cluster/keys", tag = "tenants", request_body = CreateKey,
    responses((status = 201, description = "It works through every gateway.", body = NewKey)),
)]
async fn create_key(
    State(services): State<AppState>,
    AuthedJson(caller, body): AuthedJson<CreateKey>,
) -> ApiResult<impl IntoResponse> {
    let ttl_s = body.ttl_s.map(|s| check::within("ttl_s", s, 1..=u32::MAX)).transpose()?;
    let key = cluster::ApiKey {
        tenant: body.tenant.unwrap_or_else(|| caller.tenant().into()),
        admin: body.admin.unwrap_or(false),
        description: body.description.unwrap_or_default(),
        expires_unix_ms: ttl_s.map(|s| Timestamp::now().unix_ms() + u64::from(s) * 1000),
        ..cluster::ApiKey::default()
    };
    let new = services.tenants.create_key(&caller, key).await?;
    Ok((
        StatusCode::CREATED,
        [(CACHE_CONTROL, "no-store")],
        AuditDetails::target(&new.key.id),
        Json(new),
    ))
}

/// List API keys
#[utoipa::path(
    get, path = "/v1/cluster/keys", tag = "tenants", params(("tenant" = Option<String>, Query)),
    responses((status = 200, description = "With no secrets.", body = Page<Key>)),
)]
async fn list_keys(
    State(services): State<AppState>,
    AuthedQuery(caller, TenantFilter(tenant)): AuthedQuery<TenantFilter>,
) -> ApiResult<Json<Page<Key>>> {
    Ok(Json(services.tenants.keys(&caller, tenant).await?))
}

/// Revoke an API key
///
/// The tokens and signed URLs that it obtained end, and so does all that is open under any of them.
#[utoipa::path(
    delete, path = "/v1/cluster/keys/{key}", tag = "tenants",
    params(("key" = String, Path, description = "A key's id, not its secret.")),
    responses((status = 204, description = "It was deleted.")),
)]
async fn revoke_key(
    State(services): State<AppState>,
    Path(key): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.tenants.revoke_key(&caller, key).await?;
    Ok(StatusCode::NO_CONTENT)
}
