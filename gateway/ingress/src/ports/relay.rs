//! One HTTP exchange with a server in a sandbox, over a tunnel of its own.

use std::error::Error as _;

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    response::Response,
};
use coppice_proto::{Code, Error, Result};
use futures::StreamExt;
use http::{
    HeaderValue, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING},
};
use hyper::{client::conn::http1, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncWriteExt, copy, split},
    sync::oneshot,
    time::sleep,
};
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::headers;
use crate::{limits::Limits, service::Tunnel, web::body_stream};

/// The most that is read ahead of the client. It also limits the size of a guest's response
/// headers.
const BUFFER_BYTES: usize = 64 << 10;

/// One type for both, so that hyper's client is compiled once.
pub type Upstream = Either<Tunnel, Box<TlsStream<Tunnel>>>;

/// Takes a request that has been through [`headers::strip_hop_by_hop`].
pub async fn exchange(mut request: Request, tunnel: Upstream, limits: Limits) -> Result<Response> {
    let client = headers::is_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
    let (sending, sent) = oneshot::channel();
    let request = for_guest(request, sending, limits);

    let mut http = http1::Builder::new();
    // Some small servers know a header only by its usual spelling.
    http.max_buf_size(BUFFER_BYTES).title_case_headers(true);
    let (mut guest, connection) = http.handshake(TokioIo::new(tunnel)).await.map_err(failed)?;
    // The task ends, and closes the tunnel, when the response has been read or dropped.
    tokio::spawn(connection.with_upgrades());
    let timed_out = async {
        let _ = sent.await;
        sleep(limits.response_timeout).await;
    };
    let mut reply = tokio::select! {
        reply = guest.send_request(request) => reply.map_err(failed)?,
        () = timed_out => {
            let seconds = limits.response_timeout.as_secs();
            return Err(Code::PortFailed.because(format!("the port gave no answer in {seconds} s")));
        }
    };

    let upgraded = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
    if upgraded {
        let client = client.filter(|_| headers::is_websocket(reply.headers()));
        let unexpected =
            || Code::PortFailed.because("the port switched to a protocol not asked for");
        tokio::spawn(splice(client.ok_or_else(unexpected)?, hyper::upgrade::on(&mut reply)));
    }
    // A new response, so that the guest chooses neither the version nor the words of its status.
    let (head, body) = reply.into_parts();
    let mut response = Response::new(Body::from_stream(Body::new(body).into_data_stream()));
    (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
    headers::strip_hop_by_hop(response.headers_mut(), upgraded);
    Ok(response)
}

/// Drops `sending` once the body has been sent, as the guest's response timeout starts then.
fn for_guest(request: Request, sending: oneshot::Sender<()>, limits: Limits) -> Request {
    let (mut head, mut body) = request.into_parts();
    head.version = Version::HTTP_11;
    head.extensions.clear();
    head.headers.remove(EXPECT);
    head.headers.entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    if !body.is_end_stream() {
        if !head.headers.contains_key(CONTENT_LENGTH) {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        body = Body::from_stream(
            body_stream(body, limits.body_idle_timeout).inspect(move |_| _ = &sending),
        );
    }
    Request::from_parts(head, body)
}

/// A WebSocket closes in band, so the end of either direction ends both.
async fn splice(client: OnUpgrade, guest: OnUpgrade) {
    let Ok((client, guest)) = tokio::try_join!(client, guest) else { return };
    let (mut from_client, mut to_client) = split(TokioIo::new(client));
    let (mut from_guest, mut to_guest) = split(TokioIo::new(guest));
    let _ = tokio::select! {
        copied = async { copy(&mut from_client, &mut to_guest).await.and(to_guest.shutdown().await) } => copied,
        copied = async { copy(&mut from_guest, &mut to_client).await.and(to_client.shutdown().await) } => copied,
    };
}

fn failed(error: hyper::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    // The client's own body stalled, or was cut short.
    if let Some(own) = causes.find_map(|cause| cause.downcast_ref::<Error>()) {
        return own.clone();
    }
    Code::PortFailed.because(match error {
        error if error.is_parse_too_large() => {
            format!("the port's answer has more than 100 headers, or {BUFFER_BYTES} bytes of them")
        }
        error if error.is_parse() => {
            format!("the port does not speak plain HTTP/1 ({error}); try `coppice forward`")
        }
        error => format!("the port broke off before it answered ({error})"),
    })
}
