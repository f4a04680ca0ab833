//! The port that operators' tools call: `/metrics`, `/healthz` and `/readyz`.

use std::{
    convert::Infallible,
    time::{Duration, SystemTime},
};

use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{ALLOW, CONTENT_TYPE},
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::Probes;

/// The port has no authentication, so callers get few of the process's descriptors, and only for a
/// short time.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PLAIN: &str = "text/plain; charset=utf-8";

pub async fn serve(listener: TcpListener, probes: Probes) -> Infallible {
    let (started, mut connections) = (SystemTime::now(), JoinSet::new());
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() == MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let probes = probes.clone();
        let service = service_fn(move |request| handle_request(request, probes.clone(), started));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        connections.spawn(timeout(CONNECTION_TIMEOUT, connection));
    }
}

async fn handle_request(
    request: Request<Incoming>,
    probes: Probes,
    started: SystemTime,
) -> http::Result<Response<String>> {
    let reply = |status, kind| Response::builder().status(status).header(CONTENT_TYPE, kind);
    let plain_text = |status, text: &str| reply(status, PLAIN).body(format!("{text}\n"));
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let mut refusal = plain_text(StatusCode::METHOD_NOT_ALLOWED, "use GET")?;
        refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return Ok(refusal);
    }
    match request.uri().path() {
        "/metrics" => reply(StatusCode::OK, OPEN_METRICS).body(probes.scrape(started).await),
        "/healthz" => plain_text(StatusCode::OK, "ok"),
        "/readyz" => match probes.readiness().await {
            Ok(()) => plain_text(StatusCode::OK, "ok"),
            Err(reason) => plain_text(StatusCode::SERVICE_UNAVAILABLE, &reason),
        },
        _ => plain_text(StatusCode::NOT_FOUND, "this port serves /metrics, /healthz and /readyz"),
    }
}
