//! Coppice's own HTTP API. Handlers translate and delegate to [`Operations`].

mod builds;
mod cluster;
mod commands;
mod entries;
mod envelope;
mod extract;
pub mod files;
mod fleet;
pub mod gate;
mod lifecycle;
mod metrics;
mod network;
mod openapi;
mod ports;
pub mod query;
pub mod ranges;
mod revocable;
mod sandboxes;
mod snapshots;
mod sse;
mod templates;
mod tenants;
mod trace;
mod websocket;

use std::sync::Arc;

use axum::{Extension, Router, extract::State, middleware, routing::get};
use bytes::Bytes;
use coppice_proto::Code;
use http::{
    Method, Uri,
    header::{CONNECTION, CONTENT_TYPE},
};
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::{
    envelope::{Failure, explain, wrap},
    extract::{Asked, Path, Sent, json, paced, pieces, whole},
    gate::{Gate, Note},
    query::{Fields, FromQuery},
    revocable::revocable_answer,
    trace::ForPort,
};
pub use crate::operations::Trace;
use crate::{audit::AuditLog, operations::Operations};

pub type Shared = Arc<Operations>;
pub type Answer<T> = Result<T, Failure>;
pub type Noted = Extension<Note>;

pub fn router(operations: Shared, audit_log: Arc<AuditLog>) -> Router {
    let keyed = OpenApiRouter::new()
        .merge(sandboxes::routes())
        .merge(lifecycle::routes())
        .merge(commands::routes())
        .merge(files::routes())
        .merge(entries::routes())
        .merge(ports::routes())
        .merge(metrics::routes())
        .merge(snapshots::routes())
        .merge(network::routes())
        .merge(templates::routes())
        .merge(builds::routes())
        .merge(cluster::routes())
        .merge(fleet::routes())
        .merge(tenants::routes());
    let gate = Arc::new(Gate::new(Arc::clone(&operations), audit_log, keyed.get_openapi()));
    let (router, paths) = OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(readiness))
        .merge(keyed.route_layer(middleware::from_fn_with_state(gate, gate::pass)))
        .split_for_parts();
    let document = ([(CONTENT_TYPE, "application/json")], Bytes::from(openapi::document(paths)));
    router
        .route("/v1/openapi.json", get(|| async { document }))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(envelope::wrap))
        .with_state(operations)
}

/// What a connection past the limit is served.
pub fn overloaded(limit: usize) -> Router {
    let error = Code::Unavailable
        .because(format!("this gateway has {limit} connections, which is its limit; try again"));
    Router::new()
        .fallback(|| async { ([(CONNECTION, "close")], Failure::from(error)) })
        .layer(middleware::from_fn(envelope::wrap))
}

/// Check that the gateway is alive
#[utoipa::path(
    get, path = "/healthz", tag = "cluster", security(()),
    responses((status = 200, description = "It is.", body = String)),
)]
async fn health() -> &'static str {
    "ok\n"
}

/// Check that the gateway serves requests
///
/// It does once it has the keys and the routes, and goes on doing so while there is no leader.
#[utoipa::path(
    get, path = "/readyz", tag = "cluster", security(()),
    responses((status = 200, description = "It does.", body = String)),
)]
async fn readiness(State(operations): State<Shared>) -> Answer<&'static str> {
    operations.ready()?;
    Ok("ok\n")
}

async fn no_route(uri: Uri) -> Failure {
    let path = uri.path();
    Code::NotFound.because(format!("there is no route {path}; /v1/openapi.json lists them")).into()
}

async fn wrong_method(method: Method, uri: Uri) -> Failure {
    let message = format!("{} does not take {method}; the Allow header says what does", uri.path());
    Code::MethodNotAllowed.because(message).into()
}
