//! The protocol that E2B's own agent, envd, serves on port 49983. No guest runs envd: the calls are
//! translated here into calls to Coppice's agent.

mod access;
mod connect;
mod entry;
mod filesystem;
mod frames;
pub mod fuzzing;
mod multipart;
mod process;
mod transfer;
mod watch;

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::Request,
    middleware::{Next, from_fn, from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use coppice_proto::{Code, api::Map};
use http::{HeaderValue, Method, StatusCode, Uri, header};

use self::access::EnvdContext;
pub use self::entry::name as entry_name;
use super::{errors, identity_env};
use crate::{
    ports::PortProxy,
    web::{ApiError, wrap_request},
};

pub fn router(proxy: Arc<PortProxy>) -> Router {
    let admission = from_fn_with_state(Arc::clone(&proxy), access::admit);
    let calls = Router::new()
        .merge(process::routes())
        .merge(filesystem::routes())
        .merge(watch::routes())
        .route_layer(from_fn(connect::within_deadline))
        .route_layer(admission.clone())
        .route("/process.Process/{method}", post(no_method))
        .route("/filesystem.Filesystem/{method}", post(no_method))
        .route_layer(map_response(errors::render_connect));
    Router::new()
        .route("/envs", get(environment))
        .route("/files", get(transfer::download).post(transfer::upload))
        .route_layer(admission)
        .route("/health", get(access::health))
        .merge(calls)
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(map_response(errors::render_sandbox))
        .layer(from_fn(allow_cors))
        .layer(from_fn(wrap_request))
        .with_state(proxy)
}

/// Allows any origin, because web pages upload to signed URLs. Cookies grant nothing here, so a
/// page can do only what its token allows.
async fn allow_cors(request: Request, next: Next) -> Response {
    let mut response = match *request.method() {
        Method::OPTIONS => StatusCode::NO_CONTENT.into_response(),
        _ => next.run(request).await,
    };
    let cors_headers = [
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, "*, authorization"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(cors_headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn environment(Extension(context): Extension<EnvdContext>) -> Json<Map> {
    let mut variables = context.record().env.clone();
    variables.extend(identity_env(context.record()));
    Json(variables)
}

async fn no_method(uri: Uri) -> Response {
    let error = Code::MethodNotAllowed.because(format!("there is no method {}", uri.path()));
    (StatusCode::NOT_IMPLEMENTED, ApiError::from(error)).into_response()
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    Code::NotFound.because(format!("port 49983 has no route {method} {}", uri.path())).into()
}
