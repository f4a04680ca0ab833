//! `/v1/key`, `/v1/keys` and `/v1/cluster/keys`

use axum::{Json, extract::State, response::IntoResponse};
use coppice_proto::{
    Result,
    api::{CreateChildKey, CreateKey, Key, NewKey, Page, Timestamp},
    cluster,
};
use http::{StatusCode, header::CACHE_CONTROL};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::{Paging, check},
    web::{
        ApiResult, AppState, AuditDetails, AuthedJson, AuthedQuery, FromQuery, Path, QueryParams,
    },
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(get_own_key))
        .routes(routes!(create_child_key, list_child_keys))
        .routes(routes!(revoke_child_key))
        .routes(routes!(create_key, list_keys))
        .routes(routes!(revoke_key))
}

struct TenantFilter(Option<String>);

impl FromQuery for TenantFilter {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        fields.optional("tenant").map(Self)
    }
}

fn created(new: NewKey) -> impl IntoResponse {
    let audited = AuditDetails::target(&new.key.id);
    (StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], audited, Json(new))
}

/// Get the key that makes this call
///
/// It says what the key may do. This works while there is no leader.
#[utoipa::path(
    get, path = "/v1/key", tag = "keys", security(("key" = ["read"])),
    responses((status = 200, description = "Its record, with no secret.", body = Key)),
)]
async fn get_own_key(AuthedQuery(caller, ()): AuthedQuery) -> ApiResult<Json<Key>> {
    Ok(Json(caller.key()?.record().into()))
}

/// Make a narrower key
///
/// It is never wider or longer-lived than the caller's key, and is revoked with it.
#[utoipa::path(
    post, path = "/v1/keys", tag = "keys", request_body = CreateChildKey,
    security(("key" = ["read"])),
    responses((status = 201, description = "It works through every gateway.", body = NewKey)),
)]
async fn create_child_key(
    State(services): State<AppState>,
    AuthedJson(caller, body): AuthedJson<CreateChildKey>,
) -> ApiResult<impl IntoResponse> {
    Ok(created(services.keys.create_child(&caller, body).await?))
}

/// List your keys
///
/// A key sees itself and the keys that descend from it. One that an operator made also sees every
/// key that its tenant made.
#[utoipa::path(
    get, path = "/v1/keys", tag = "keys", security(("key" = ["read"])),
    params(("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    responses((status = 200, description = "Oldest first, with no secrets.", body = Page<Key>)),
)]
async fn list_child_keys(
    State(services): State<AppState>,
    AuthedQuery(caller, paging): AuthedQuery<Paging>,
) -> ApiResult<Json<Page<Key>>> {
    Ok(Json(services.keys.list_children(&caller, None, paging).await?))
}

/// Revoke one of your keys
///
/// The keys that descend from it end too, with their tokens and all that is open under any of them.
#[utoipa::path(
    delete, path = "/v1/keys/{key}", tag = "keys", security(("key" = ["read"])),
    params(("key" = String, Path, description = "A key's id, not its secret.")),
    responses((status = 204, description = "It was deleted.")),
)]
async fn revoke_child_key(
    State(services): State<AppState>,
    Path(key): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.keys.revoke_child(&caller, &key).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Make an API key
#[utoipa::path(
    post, path = "/v1/cluster/keys", tag = "tenants", request_body = CreateKey,
    security(("key" = ["admin"])),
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
    Ok(created(services.keys.create(&caller, key).await?))
}

/// List API keys
///
/// Short-lived keys are left out.
#[utoipa::path(
    get, path = "/v1/cluster/keys", tag = "tenants", params(("tenant" = Option<String>, Query)),
    security(("key" = ["admin"])),
    responses((status = 200, description = "With no secrets.", body = Page<Key>)),
)]
async fn list_keys(
    State(services): State<AppState>,
    AuthedQuery(caller, TenantFilter(tenant)): AuthedQuery<TenantFilter>,
) -> ApiResult<Json<Page<Key>>> {
    Ok(Json(services.keys.list(&caller, tenant).await?))
}

/// Revoke an API key
///
/// The keys that descend from it end too, with their tokens and all that is open under any of them.
#[utoipa::path(
    delete, path = "/v1/cluster/keys/{key}", tag = "tenants", security(("key" = ["admin"])),
    params(("key" = String, Path, description = "A key's id, not its secret.")),
    responses((status = 204, description = "It was deleted.")),
)]
async fn revoke_key(
    State(services): State<AppState>,
    Path(key): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.keys.revoke(&caller, &key).await?;
    Ok(StatusCode::NO_CONTENT)
}
