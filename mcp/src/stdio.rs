//! Serves one client, which started this process.

use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_client::Client;
use futures::{FutureExt, future::BoxFuture};
use rmcp::{ServiceExt, service::ServerInitializeError, transport::stdio};

use crate::{Settings, access::Access, server::Server};

/// Serves until stdin ends. A wrong key or name fails at once, while the user is still looking.
///
/// The future is boxed so that it is compiled here, and not again by the caller's crate.
pub fn serve_stdio(client: Client, settings: Settings) -> BoxFuture<'static, Result<()>> {
    serve(client, settings).boxed()
}

async fn serve(client: Client, settings: Settings) -> Result<()> {
    let key = client.own_key().await?;
    for name in &settings.shared_sandboxes {
        client.sandbox(name).await.context("cannot share a sandbox with the model")?;
    }
    match Server(Access::new(client, key, Arc::new(settings))).serve(stdio()).await {
        Ok(running) => Ok(running.waiting().await.map(drop)?),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(error).context("the client did not start an MCP session"),
    }
}
