//! The front for E2B's clients. Like the native one, it translates and delegates to the services.
//!
//! | A request | Shows | Goes to |
//! |---|---|---|
//! | for port 49983, where E2B has its own agent | the sandbox's access token | [`envd`] |
//! | for another port, with E2B's headers | a token, or none | [`ports`] |
//! | for one of E2B's routes on the API's own name | an API key, or a volume's token | [`control`] |

mod create;
mod egress;
mod envd;
mod errors;
mod events;
mod lifecycle;
mod paging;
mod ports;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod tokens;
mod unsupported;
mod usage;
mod views;
mod volumes;
mod webhooks;

use std::sync::Arc;

use axum::{Router, extract::Request, middleware};
use coppice_proto::{
    ApiKey, Code, Result,
    api::{Map, PORT_HEADER, SANDBOX_HEADER},
    cluster::{Sandbox, template_name},
};
use http::{HeaderMap, Method, Uri, uri::Authority};
use tower::ServiceExt;

use crate::{
    ports::PortProxy,
    service::Port,
    web::{
        ApiError, AppState, AuditLog, Gate, GatePolicy, ScopedRouter, bearer, gate, wrap_request,
    },
};

pub use self::envd::fuzzing;

const SANDBOX_ID: &str = "e2b-sandbox-id";
const SANDBOX_PORT: &str = "e2b-sandbox-port";
const ENVD_PORT: &str = "49983";

/// The control plane, and volumes' files.
pub fn control(services: AppState, audit_log: Arc<AuditLog>) -> Router {
    let (authenticated, permissions) = authenticated_routes().into_parts();
    let gate = Gate::new(Arc::clone(&services), audit_log, Box::new(E2bPolicy), permissions);
    let open = unsupported::routes().merge(templates::signed_routes());
    open.merge(authenticated.route_layer(middleware::from_fn_with_state(gate, gate::enforce)))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::map_response(errors::render_control))
        .layer(middleware::from_fn(wrap_request))
        .with_state(Arc::clone(&services))
        .merge(volumes::content::router(services))
}

/// The routes that take an API key.
pub fn authenticated_routes() -> ScopedRouter {
    ScopedRouter::new()
        .merge(sandboxes::routes())
        .merge(lifecycle::routes())
        .merge(events::routes())
        .merge(usage::routes())
        .merge(snapshots::routes())
        .merge(webhooks::routes())
        .merge(templates::routes())
        .merge(secrets::routes())
        .merge(volumes::routes())
}

struct E2bPolicy;

impl GatePolicy for E2bPolicy {
    fn api_key(&self, headers: &HeaderMap) -> Result<ApiKey> {
        match headers.get("x-api-key") {
            Some(key) => Ok(ApiKey::new(key.to_str().unwrap_or_default())),
            None => bearer(headers)
                .map_err(|_| Code::Unauthorized.because("send an API key as `X-API-Key: KEY`")),
        }
    }

    /// Every call but a read is audited, under its method and route.
    fn audit_action(&self, method: &Method, route: &str) -> Option<String> {
        (method != Method::GET).then(|| format!("e2b {method} {route}"))
    }
}

/// Serves the requests that E2B's clients make of a sandbox, and passes the others to `rest`.
pub fn route_or_else(rest: Router, proxy: Arc<PortProxy>) -> Router {
    let (envd, ports) = (envd::router(Arc::clone(&proxy)), ports::router(Arc::clone(&proxy)));
    Router::new().fallback_service(tower::service_fn(move |request: Request| {
        let has = |header| request.headers().contains_key(header);
        // A server may have an `X-Access-Token` of its own, so only ours counts.
        let has_access = |port: &Port| {
            let (signer, id) = (proxy.services.auth.signer(), &port.sandbox);
            signer.is_ok_and(|signer| {
                tokens::Token::Access.verify(request.headers(), &signer, id).is_some()
            })
        };
        let router = match target_port(&proxy, &request) {
            Some(Ok((port, _))) if port.number.to_string() == ENVD_PORT => &envd,
            Some(_) if has(SANDBOX_ID) || has(tokens::TRAFFIC_HEADER) => &ports,
            Some(Ok((port, _))) if has(tokens::ACCESS_HEADER) && has_access(&port) => &ports,
            // On one port, a signed URL names no sandbox.
            None if request.uri().path() == "/files"
                && !has(SANDBOX_HEADER)
                && !has(PORT_HEADER) =>
            {
                &envd
            }
            _ => &rest,
        };
        router.clone().oneshot(request)
    }))
}

/// The port that a request names, and its host if it does so by that. The host comes first, so that
/// a page cannot show another sandbox's under its own origin.
fn target_port(proxy: &PortProxy, request: &Request) -> Option<Result<(Port, Option<Authority>)>> {
    if let Some((port, host)) = proxy.by_host(request) {
        return Some(Ok((port, Some(host))));
    }
    let text = |name| Some(String::from_utf8_lossy(request.headers().get(name)?.as_bytes()));
    let (sandbox, number) = (text(SANDBOX_ID)?, text(SANDBOX_PORT));
    Some(Port::parse(&sandbox, number.as_deref().unwrap_or(ENVD_PORT)).map(|port| (port, None)))
}

/// The variables by which a program finds that it is in one of E2B's sandboxes.
fn identity_env(sandbox: &Sandbox) -> Map {
    [
        ("E2B_SANDBOX", "true"),
        ("E2B_SANDBOX_ID", &sandbox.id),
        ("E2B_TEMPLATE_ID", template_name(&sandbox.template)),
    ]
    .map(|(name, value)| (name.to_owned(), value.to_owned()))
    .into()
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    Code::MethodNotAllowed.because(format!("{} does not take {method}", uri.path())).into()
}
