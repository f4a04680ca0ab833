//! An HTTP server through which a [suite](crate::suite) causes faults in the fleet.
//!
//! | A request for | Does |
//! |---|---|
//! | `/gateways/restart` | Kills and restarts each gateway in turn, which breaks every open stream |
//! | `/gateways/kill` | Kills all the gateways |
//! | `/gateways/start` | Starts them again |
//! | `/sandboxes/ID/move` | Moves the sandbox, and the rest of its worker's, to another worker |
//!
//! The answer is 200 once that is done, or 500 with the reason.

use anyhow::{Context, Result, bail, ensure};
use coppice_client::api::ChangeWorker;
use coppice_mesh::Role;
use coppice_tests::fleet::Fleet;
use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

/// Answers one request at a time, so that faults never overlap. It returns only if it fails.
pub async fn serve(listener: TcpListener, fleet: &Fleet) -> Result<()> {
    loop {
        let stream = TokioIo::new(listener.accept().await?.0);
        let service = service_fn(|request| answer(fleet, request));
        let served = http1::Builder::new().keep_alive(false).serve_connection(stream, service);
        served.await.context("serving a suite's request for a fault")?;
    }
}

async fn answer(fleet: &Fleet, request: Request<Incoming>) -> http::Result<Response<String>> {
    let (status, reason) = match apply(fleet, request.uri().path()).await {
        Ok(()) => (StatusCode::OK, String::new()),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
    };
    Response::builder().status(status).body(reason)
}

async fn apply(fleet: &Fleet, path: &str) -> Result<()> {
    match Vec::from_iter(path.split('/').skip(1))[..] {
        ["gateways", "restart"] => {
            for gateway in fleet.all(Role::Gateway) {
                gateway.kill().await?;
                fleet.ensure_running().await?;
            }
        }
        ["gateways", "kill"] => {
            for gateway in fleet.all(Role::Gateway) {
                gateway.kill().await?;
            }
        }
        ["gateways", "start"] => fleet.ensure_running().await?,
        ["sandboxes", id, "move"] => move_sandbox(fleet, id).await?,
        _ => bail!("there is no such fault: {path}"),
    }
    Ok(())
}

async fn move_sandbox(fleet: &Fleet, id: &str) -> Result<()> {
    let api = fleet.api();
    let worker = api.sandbox(id).await?.worker.context("the sandbox is on no worker")?;
    let drained = api.drain(&worker, &ChangeWorker::default()).await?;
    api.uncordon(&worker, &ChangeWorker::default()).await?;
    let has_moved = api.sandbox(id).await?.worker.is_some_and(|now| now != worker);
    ensure!(has_moved, "the sandbox did not move: {:?}", drained.sandboxes);
    Ok(())
}
