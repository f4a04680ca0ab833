//! Coppice's own HTTP API. Handlers translate and delegate to the services.

mod builds;
mod cluster;
mod commands;
mod diffs;
mod entries;
mod events;
mod files;
mod fleet;
mod keys;
mod lifecycle;
mod lineage;
mod metrics;
mod network;
mod openapi;
mod policy;
mod ports;
mod sandboxes;
mod sign_in;
mod snapshot_files;
mod snapshots;
mod sse;
mod templates;
mod tenant_settings;
mod tenants;
mod timelines;
mod usage;
mod volume_files;
mod volumes;
mod webhooks;
mod websocket;

use std::sync::Arc;

use axum::{Router, extract::State, middleware, routing::get};
use bytes::Bytes;
use coppice_proto::Code;
use http::{Method, Uri, header::CONTENT_TYPE};
use utoipa_axum::{router::OpenApiRouter, routes};

use self::policy::NativePolicy;
use crate::web::{ApiError, ApiResult, AppState, AuditLog, Gate, gate, wrap_request};

pub fn router(services: AppState, audit_log: Arc<AuditLog>) -> Router {
    let authenticated = OpenApiRouter::new()
        .merge(sandboxes::routes())
        .merge(lifecycle::routes())
        .merge(events::routes())
        .merge(commands::routes())
        .merge(files::routes())
        .merge(entries::routes())
        .merge(ports::routes())
        .merge(metrics::routes())
        .merge(snapshots::routes())
        .merge(snapshot_files::routes())
        .merge(volumes::routes())
        .merge(volume_files::routes())
        .merge(diffs::routes())
        .merge(timelines::routes())
        .merge(lineage::routes())
        .merge(usage::routes())
        .merge(network::routes())
        .merge(webhooks::routes())
        .merge(templates::routes())
        .merge(builds::routes())
        .merge(cluster::routes())
        .merge(fleet::routes())
        .merge(keys::routes())
        .merge(sign_in::routes())
        .merge(tenant_settings::routes())
        .merge(tenants::routes());
    let open = sign_in::open_routes();
    let audited = authenticated.get_openapi().clone().merge_from(open.get_openapi().clone());
    let policy = Box::new(NativePolicy::new(&audited));
    let permissions = policy::permissions(authenticated.get_openapi());
    let gate = Gate::new(Arc::clone(&services), audit_log, policy, permissions);
    let (router, paths) = OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(readiness))
        .merge(open.route_layer(middleware::from_fn_with_state(gate.clone(), gate::audit)))
        .merge(authenticated.route_layer(middleware::from_fn_with_state(gate, gate::enforce)))
        .split_for_parts();
    let document = ([(CONTENT_TYPE, "application/json")], Bytes::from(openapi::document(paths)));
    router
        .route("/v1/openapi.json", get(|| async { document }))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(wrap_request))
        .with_state(services)
}

/// Check that the gateway is alive
#[utoipa::path(
    get, path = "/healthz", tag = "cluster", security(()),
    responses((status = 200, description = "The gateway is alive.", body = String)),
)]
async fn health() -> &'static str {
    "ok\n"
}

/// Check that the gateway serves requests
///
/// The gateway is ready once it has the keys and the routes, and stays ready while there is no
/// leader.
#[utoipa::path(
    get, path = "/readyz", tag = "cluster", security(()),
    responses((status = 200, description = "The gateway is ready.", body = String)),
)]
async fn readiness(State(services): State<AppState>) -> ApiResult<&'static str> {
    services.routes.ready()?;
    Ok("ok\n")
}

async fn no_route(uri: Uri) -> ApiError {
    let path = uri.path();
    Code::NotFound.because(format!("there is no route {path}; /v1/openapi.json lists them")).into()
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; the Allow header says what does", uri.path());
    Code::MethodNotAllowed.because(message).into()
}
