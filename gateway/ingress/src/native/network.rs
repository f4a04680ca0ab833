//! `/v1/sandboxes/{sandbox}/network` and `/v1/secrets`

use axum::{Json, extract::State};
use coppice_proto::{
    api::{Network, NetworkRecord, Page, Sandbox, Secret, SetSecret},
    cluster::SecretValue,
};
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::SandboxRef,
    web::{ApiResult, AppState, AuthedJson, AuthedQuery, Path},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(set_network))
        .routes(routes!(network_log))
        .routes(routes!(list_secrets))
        .routes(routes!(set_secret, delete_secret))
}

/// Replace a sandbox's outbound policy
///
/// This works in any state, and does not wake the sandbox.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/network", tag = "network",
    params(("sandbox" = String, Path)), request_body = Network,
    security(("key" = ["manage"])),
    responses((
        status = 200, body = Sandbox,
        description = "It is in force, and the connections that it does not allow have ended.",
    )),
)]
async fn set_network(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, network): AuthedJson<Network>,
) -> ApiResult<Json<Sandbox>> {
    Ok(Json(services.sandboxes.set_network(&caller, &sandbox, network.try_into()?).await?.into()))
}

/// List what a sandbox reached and was refused
///
/// This works in any state, and wakes nothing.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/network/log", tag = "network",
    params(("sandbox" = String, Path)),
    security(("key" = ["read"])),
    responses((status = 200, description = "Oldest first.", body = Page<NetworkRecord>)),
)]
async fn network_log(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<NetworkRecord>>> {
    Ok(Json(services.histories.network_log(&caller, &sandbox).await?))
}

/// List secrets
#[utoipa::path(
    get, path = "/v1/secrets", tag = "network",
    security(("key" = ["read", "tenant"])),
    responses((status = 200, description = "By name, with no values.", body = Page<Secret>)),
)]
async fn list_secrets(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Secret>>> {
    Ok(Json(Page::new(services.secrets.list(&caller).await?, None)))
}

/// Make or replace a secret
#[utoipa::path(
    put, path = "/v1/secrets/{name}", tag = "network",
    params(("name" = String, Path, description = "Up to 64 letters, digits, `_` and `-`.")),
    request_body = SetSecret,
    security(("key" = ["manage", "tenant"])),
    responses((status = 204, description = "Every sandbox that uses it has the new value.")),
)]
async fn set_secret(
    State(services): State<AppState>,
    Path(name): Path<String>,
    AuthedJson(caller, secret): AuthedJson<SetSecret>,
) -> ApiResult<StatusCode> {
    let secret = SecretValue { name, value: secret.value, hosts: secret.hosts };
    services.secrets.set(&caller, secret).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete a secret
///
/// The requests that would carry it are refused from then on.
#[utoipa::path(
    delete, path = "/v1/secrets/{name}", tag = "network", params(("name" = String, Path)),
    security(("key" = ["manage", "tenant"])),
    responses((status = 204, description = "No sandbox can use it any more.")),
)]
async fn delete_secret(
    State(services): State<AppState>,
    Path(name): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.secrets.delete(&caller, name).await?;
    Ok(StatusCode::NO_CONTENT)
}
