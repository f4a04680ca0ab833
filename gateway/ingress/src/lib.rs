//! The gateway's public side: Coppice's HTTP API, E2B's protocols, and sandboxes' ports.
//!
//! A module imports only from the layers below it, and the two fronts never import each other.
//!
//! ```text
//! native   e2b    the fronts: each translates its requests and responses, and decides nothing else
//!    ports        the reverse proxy to the servers in sandboxes
//!     web         the HTTP that they share: keys and scopes, audit, extractors, errors, downloads
//!   service       what the API does: calls the scheduler (lifecycle) and workers (commands, files)
//! ```
//!
//! [`serve`] joins them into one router, and `server` feeds it connections.
//!
//! An ingress holds nothing that it cannot fetch again, so any number can stand behind a load
//! balancer. Its copy of the keys and routes lets it reach running sandboxes while there is no leader.

mod e2b;
mod limits;
mod native;

mod ports;
mod probe;
mod server;
mod service;
#[cfg(test)]
mod tests;
mod tls;
mod web;

use std::{future::pending, path::PathBuf, pin::pin, sync::Arc};

use axum::{Extension, Router, middleware};
use coppice_mesh::{Dialer, Schedulers};
use coppice_telemetry::Probes;
use futures::future::BoxFuture;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use crate::{e2b::fuzzing, ports::PortDomain, tls::Tls, web::Origin};
use crate::{limits::Limits, service::Services, web::AuditLog};

/// Makes routes to serve beside the API, on its host name. It is given the native API, which those
/// routes may call in process, and the domain of the sandboxes' ports.
pub type ExtraRoutes = Box<dyn FnOnce(Router, &PortDomain) -> Router + Send>;

pub struct Config {
    pub schedulers: Schedulers,
    /// Connects to workers.
    pub dialer: Dialer,
    /// If unset, the API is served over plain HTTP.
    pub tls: Option<Tls>,
    /// If unset, audit records go to the process's log.
    pub audit_log: Option<PathBuf>,
    /// If unset, sandboxes' ports get names under `localhost`, on the listener's own port.
    pub port_domain: Option<PortDomain>,
    /// The origins whose pages may call the API from a browser.
    pub allowed_origins: Vec<Origin>,
    pub extra_routes: ExtraRoutes,
    /// The ingress registers its probe here, as `gateway`.
    pub probes: Probes,
}

/// Serves the API until `shutdown`, or until this gateway is revoked, which is an error. The
/// scheduler need not be up yet: `/readyz` says when it is.
///
/// The future is boxed so that it is compiled here. An `async fn` would be compiled again by each
/// crate that awaits it.
pub fn serve(
    config: Config,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> BoxFuture<'static, coppice_proto::Result<()>> {
    Box::pin(serve_with_limits(Limits::for_this_host(), config, listener, shutdown))
}

async fn serve_with_limits(
    limits: Limits,
    config: Config,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> coppice_proto::Result<()> {
    let Config {
        schedulers,
        dialer,
        tls,
        audit_log,
        port_domain,
        allowed_origins,
        extra_routes,
        probes,
    } = config;
    let services = Arc::new(Services::new(schedulers, dialer, limits));
    let audit_log = Arc::new(AuditLog::open(audit_log.as_deref())?);
    probes
        .add("gateway", probe::GatewayProbe { services: Arc::clone(&services), tls: tls.clone() });
    let local = listener.local_addr().map_or(0, |address| address.port());
    let domain = port_domain.unwrap_or_else(|| PortDomain::localhost(tls.is_some(), local));
    let native = native::router(Arc::clone(&services), Arc::clone(&audit_log));
    let extra = extra_routes(native.clone().layer(Extension(domain.clone())), &domain);
    let api = native
        .merge(e2b::control(Arc::clone(&services), Arc::clone(&audit_log)))
        .merge(extra.layer(middleware::from_fn(web::wrap_request)));
    let ports = Arc::new(ports::PortProxy { services: Arc::clone(&services), domain });
    let router = ports::route_or_else(api, Arc::clone(&ports), &allowed_origins);
    let router = e2b::route_or_else(router, ports);
    let acceptor = tls.as_ref().map(|tls| tls.acceptor.clone());
    let renewals = async {
        match &tls {
            Some(tls) => tls.reload_loop(limits.certificate_poll_interval).await,
            None => pending().await,
        }
    };
    let shutdown = shutdown.child_token();
    let mut server = pin!(server::run(listener, acceptor, router, limits, shutdown.clone()));
    let revoked = tokio::select! {
        () = &mut server => return Ok(()),
        revoked = services.route_watch.run() => revoked,
        never = renewals => match never {},
        never = web::audit_feed::run(&services, &audit_log) => match never {},
    };
    // Requests in flight are answered first. One of them may be the one that revoked this gateway.
    shutdown.cancel();
    server.await;
    Err(revoked)
}
