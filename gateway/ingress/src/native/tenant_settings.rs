//! `/v1/tenant`, and a tenant's defaults and maxima under `/v1/cluster/tenants`

use axum::{Json, extract::State};
use coppice_proto::api::{SetDefaults, SetMaxima, Tenant};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, Path};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(get_own_tenant))
        .routes(routes!(set_own_defaults))
        .routes(routes!(set_defaults))
        .routes(routes!(set_maxima))
}

/// Get the key's own tenant
#[utoipa::path(
    get, path = "/v1/tenant", tag = "tenants",
    security(("key" = ["read", "tenant"])),
    responses((status = 200, description = "Its quota, defaults and maxima.", body = Tenant)),
)]
async fn get_own_tenant(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Tenant>> {
    Ok(Json(services.tenant_settings.own(&caller).await?))
}

/// Replace the defaults of the key's own tenant
///
/// They apply to the sandboxes that are created afterwards, whichever key creates them.
#[utoipa::path(
    put, path = "/v1/tenant/defaults", tag = "tenants", request_body = SetDefaults,
    security(("key" = ["manage", "tenant"])),
    responses((status = 200, description = "The tenant, with its new defaults.", body = Tenant)),
)]
async fn set_own_defaults(
    State(services): State<AppState>,
    AuthedJson(caller, defaults): AuthedJson<SetDefaults>,
) -> ApiResult<(Audited, Json<Tenant>)> {
    let tenant = services.tenant_settings.set_defaults(&caller, caller.tenant(), defaults).await?;
    Ok((AuditDetails::target(&tenant.name), Json(tenant)))
}

/// Replace a tenant's defaults
#[utoipa::path(
    put, path = "/v1/cluster/tenants/{tenant}/defaults", tag = "tenants",
    params(("tenant" = String, Path)), request_body = SetDefaults,
    security(("key" = ["admin"])),
    responses((status = 200, description = "The tenant, with its new defaults.", body = Tenant)),
)]
async fn set_defaults(
    State(services): State<AppState>,
    Path(tenant): Path<String>,
    AuthedJson(caller, defaults): AuthedJson<SetDefaults>,
) -> ApiResult<Json<Tenant>> {
    Ok(Json(services.tenant_settings.set_defaults(&caller, &tenant, defaults).await?))
}

/// Replace a tenant's maxima
///
/// A sandbox whose timers exceed them gets the maximum instead, counted from now. If its `ttl_s` is
/// shortened, its `on_ttl` becomes `suspend`. A sandbox that is too large keeps its size.
#[utoipa::path(
    put, path = "/v1/cluster/tenants/{tenant}/maxima", tag = "tenants",
    params(("tenant" = String, Path)), request_body = SetMaxima,
    security(("key" = ["admin"])),
    responses((status = 200, description = "The tenant, with its new maxima.", body = Tenant)),
)]
async fn set_maxima(
    State(services): State<AppState>,
    Path(tenant): Path<String>,
    AuthedJson(caller, maxima): AuthedJson<SetMaxima>,
) -> ApiResult<Json<Tenant>> {
    Ok(Json(services.tenant_settings.set_maxima(&caller, tenant, maxima).await?))
}
