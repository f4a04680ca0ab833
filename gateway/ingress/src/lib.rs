//! The way in: the HTTP API.
//!
//! ```text
//! server ─► native (HTTP and JSON) ─► operations ─┬─► scheduler   lifecycle
//!                                         ▲       └─► worker      commands and files
//!                                   watched routes
//! ```
//!
//! An ingress holds nothing that it cannot get again, so any number can stand behind a load
//! balancer. Its copy of the keys and routes lets it reach running sandboxes with no scheduler.

mod limits;
mod native;
mod operations;
mod server;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{limits::Limits, operations::Operations};

#[derive(Clone, Debug)]
pub struct Config {
    /// The scheduler's endpoint, such as `unix:///run/coppice/scheduler.sock`.
    pub scheduler: String,
}

/// Serves the API until `shutdown`. The scheduler need not be up yet: `/readyz` says when it is.
pub async fn serve(
    config: Config,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> coppice_proto::Result<()> {
    serve_within(Limits::DEFAULT, config, listener, shutdown).await
}

async fn serve_within(
    limits: Limits,
    config: Config,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> coppice_proto::Result<()> {
    let operations = Arc::new(Operations::new(&config.scheduler, limits)?);
    let router = native::router(Arc::clone(&operations));
    tokio::select! {
        () = server::run(listener, router, limits, shutdown) => Ok(()),
        never = operations.watch_routes() => match never {},
    }
}
