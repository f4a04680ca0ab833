//! Firecracker's HTTP API. The SDK's own client drops error bodies and can hang, so only its
//! models are used.

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use firecracker_rs_sdk::models::InternalError;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde::Serialize;

use crate::{jail::Process, vmm::name};

const MAX_REPLY_BYTES: usize = 64 << 10;

/// Makes one call on a connection of its own, so that an abandoned call leaves nothing behind.
pub async fn call(
    process: &Process,
    method: Method,
    path: &str,
    body: impl Serialize,
) -> Result<()> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(header::CONTENT_TYPE, "application/json")
        .body(Full::new(Bytes::from(serde_json::to_vec(&body)?)))?;
    let stream = TokioIo::new(process.connect(name::SOCKET).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);

    let response = sender.send_request(request).await.context("Firecracker hung up")?;
    if response.status().is_success() {
        return Ok(());
    }
    let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
    let body = body.map_err(|error| anyhow!("reading Firecracker's answer: {error}"))?.to_bytes();
    let fault = serde_json::from_slice::<InternalError>(&body)
        .map_or_else(|_| String::from_utf8_lossy(&body).into_owned(), |error| error.fault_message);
    bail!("Firecracker refused {path}: {fault}")
}
