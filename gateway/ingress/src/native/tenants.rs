//! `/v1/cluster/tenants` and `/v1/cluster/keys`

use axum::{Json, extract::State, response::IntoResponse};
use coppice_proto::{
    Result,
    api::{CreateKey, Key, NewKey, Page, SetQuota, Tenant},
};
use http::{StatusCode, header::CACHE_CONTROL};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Answer, Shared,
    extract::{Asked, Path, Sent},
    gate::Note,
    query::{Fields, FromQuery},
};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(list_tenants))
        .routes(routes!(get_tenant, set_tenant))
        .routes(routes!(create_key, list_keys))
        .routes(routes!(revoke_key))
}

struct OfTenant(Option<String>);

impl FromQuery for OfTenant {
    fn take(fields: &mut Fields) -> Result<Self> {
        fields.optional("tenant").map(Self)
    }
}

/// List tenants
#[utoipa::path(
    get, path = "/v1/cluster/tenants", tag = "tenants",
    responses((status = 200, description = "By name.", body = Page<Tenant>)),
)]
async fn list_tenants(
    State(operations): State<Shared>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Page<Tenant>>> {
    Ok(Json(operations.tenants(&caller).await?))
}

/// Get a tenant
#[utoipa::path(
    get, path = "/v1/cluster/tenants/{tenant}", tag = "tenants", params(("tenant" = String, Path)),
    responses((status = 200, description = "Its quota, and what it uses.", body = Tenant)),
)]
async fn get_tenant(
    State(operations): State<Shared>,
    Path(tenant): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Tenant>> {
    Ok(Json(operations.tenant(&caller, &tenant).await?))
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
    State(operations): State<Shared>,
    Path(tenant): Path<String>,
    Sent(caller, quota): Sent<SetQuota>,
) -> Answer<Json<Tenant>> {
    Ok(Json(operations.set_tenant(&caller, tenant, quota).await?))
}

/// Make an API key
#[utoipa::path(
    post, path = "/v1/cluster/keys", tag = "tenants", request_body = CreateKey,
    responses((status = 201, description = "It works through every gateway.", body = NewKey)),
)]
async fn create_key(
    State(operations): State<Shared>,
    Sent(caller, asked): Sent<CreateKey>,
) -> Answer<impl IntoResponse> {
    let new = operations.create_key(&caller, asked).await?;
    Ok((StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], Note::target(&new.key.id), Json(new)))
}

/// List API keys
#[utoipa::path(
    get, path = "/v1/cluster/keys", tag = "tenants", params(("tenant" = Option<String>, Query)),
    responses((status = 200, description = "With no secrets.", body = Page<Key>)),
)]
async fn list_keys(
    State(operations): State<Shared>,
    Asked(caller, OfTenant(tenant)): Asked<OfTenant>,
) -> Answer<Json<Page<Key>>> {
    Ok(Json(operations.keys(&caller, tenant).await?))
}

/// Revoke an API key
///
/// The tokens and signed URLs that it obtained end, and so does all that is open under any of them.
#[utoipa::path(
    delete, path = "/v1/cluster/keys/{key}", tag = "tenants",
    params(("key" = String, Path, description = "A key's id, not its secret.")),
    responses((status = 204, description = "It is gone.")),
)]
async fn revoke_key(
    State(operations): State<Shared>,
    Path(key): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<StatusCode> {
    operations.revoke_key(&caller, key).await?;
    Ok(StatusCode::NO_CONTENT)
}
