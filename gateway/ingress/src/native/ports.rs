//! `/v1/sandboxes/{sandbox}/ports/{port}/…`

use axum::{
    Extension, Json,
    extract::{Request, State},
    response::Response,
};
use coppice_proto::api::{CreatePortUrl, PortUrl};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::websocket::Handshake;
use crate::{
    ports::PortDomain,
    service::{Port, SandboxRef},
    web::{ApiResult, AppState, AuthedJson, AuthedQuery, Path},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(create_port_url)).routes(routes!(open_tunnel))
}

/// Get a URL and a token that open one port
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/ports/{port}/url", tag = "ports",
    params(("sandbox" = String, Path), ("port" = u16, Path, description = "A TCP port.")),
    request_body = CreatePortUrl,
    security(("key" = ["use"])),
    responses((status = 200, description = "They work on every gateway.", body = PortUrl)),
)]
async fn create_port_url(
    State(services): State<AppState>,
    Path((sandbox, port)): Path<(SandboxRef, String)>,
    Extension(domain): Extension<PortDomain>,
    AuthedJson(caller, body): AuthedJson<CreatePortUrl>,
) -> ApiResult<Json<PortUrl>> {
    let (port, token, expires_at) =
        services.ports.token(&caller, &sandbox, Port::number(&port)?, body.ttl_s).await?;
    Ok(Json(PortUrl::new(domain.url(&port, &token), token, expires_at)))
}

/// Open a TCP connection to a port, as a WebSocket
///
/// Binary messages carry the bytes. The text `end` says that its sender has no more. The gateway
/// closes with 1000 once both have, or with 1011 and the cause if the connection breaks.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/ports/{port}/tunnel", tag = "ports",
    params(("sandbox" = String, Path), ("port" = u16, Path, description = "A TCP port.")),
    security(("key" = ["use"])),
    responses((status = 101, description = "The port has accepted the connection.")),
)]
async fn open_tunnel(
    State(services): State<AppState>,
    Path((sandbox, port)): Path<(SandboxRef, String)>,
    AuthedQuery(caller, ()): AuthedQuery,
    mut request: Request,
) -> ApiResult<Response> {
    let handshake = Handshake::of(&mut request)?;
    let tunnel = services.ports.tunnel(&caller, &sandbox, Port::number(&port)?).await?;
    Ok(handshake.upgrade(tunnel, caller, services.limits))
}
