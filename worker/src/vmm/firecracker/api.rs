//! Firecracker's HTTP API. The SDK's own client drops error bodies and can hang, so only its
//! models are used.

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use firecracker_rs_sdk::models::InternalError;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};

use crate::{sys::process::Process, vmm::name};

const MAX_REPLY_BYTES: usize = 64 << 10;

pub async fn call(
    process: &Process,
    method: Method,
    path: &str,
    body: impl Serialize,
) -> Result<()> {
    exchange(process, method, path, serde_json::to_vec(&body)?).await.map(drop)
}

pub async fn get<T: DeserializeOwned>(process: &Process, path: &str) -> Result<T> {
    let answer = exchange(process, Method::GET, path, Vec::new()).await?;
    serde_json::from_slice(&answer).with_context(|| format!("reading Firecracker's {path}"))
}

/// Makes one call on a connection of its own, so that an abandoned call leaves nothing behind.
async fn exchange(process: &Process, method: Method, path: &str, body: Vec<u8>) -> Result<Bytes> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(header::CONTENT_TYPE, "application/json")
        .body(Full::new(Bytes::from(body)))?;
    let stream = TokioIo::new(process.connect(name::SOCKET).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);

    let response = sender.send_request(request).await.context("Firecracker hung up")?;
    let status = response.status();
    let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
    let body = body.map_err(|error| anyhow!("reading Firecracker's answer: {error}"))?.to_bytes();
    if status.is_success() {
        return Ok(body);
    }
    let fault = serde_json::from_slice::<InternalError>(&body)
        .map_or_else(|_| String::from_utf8_lossy(&body).into_owned(), |error| error.fault_message);
    bail!("Firecracker refused {path}: {fault}")
}
