//! Serves `DiskReader`. Requests and answers pass between a gateway and a reader process as bytes,
//! and are never decoded here.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use coppice_proto::{
    Call, Code, Result,
    disks::{MAY_BE_BEHIND, disk_reader_server, open_request::Purpose},
    limits::AGENT_MESSAGE_BYTES,
};
use coppice_telemetry::{Histogram, RequestSpan, request_span};
use futures::{StreamExt, future::BoxFuture, stream};
use http::{HeaderMap, HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body::Frame;
use http_body_util::{BodyExt, Limited, StreamBody};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, body::Body, metadata::GRPC_CONTENT_TYPE, server::NamedService};
use tower::Service;
use tracing::Instrument;

use super::{
    pool::ReaderPool,
    reader::Output,
    tickets::{Grant, Tickets},
};

const METHODS: [(&str, Purpose); 8] = [
    ("ReadFile", Purpose::Files),
    ("ReadRange", Purpose::Files),
    ("ReadArchive", Purpose::Files),
    ("Stat", Purpose::Files),
    ("ListFolder", Purpose::Files),
    ("Diff", Purpose::Diff),
    ("Patch", Purpose::Diff),
    ("CountChanges", Purpose::Diff),
];

/// A gRPC message starts with a flag for compression, and its length.
const PREFIX_BYTES: usize = 5;
/// A caller that takes nothing for this long loses its reader.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// No call keeps its images from collection for longer.
const CALL_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

static CALLS: Histogram<2> = Histogram::new(
    "coppice_worker_disk_read_seconds",
    "Calls that read a stored disk, from their arrival to their last byte",
    ["call", "outcome"],
);

/// One gRPC message of an answer.
struct Message {
    bytes: Bytes,
    may_be_behind: bool,
}

#[derive(Clone)]
pub struct DiskReaderService {
    pub tickets: Arc<Tickets>,
    pub pool: Arc<ReaderPool>,
}

impl DiskReaderService {
    async fn serve(self, call: &Call, request: Request<Body>) -> Result<Response<Body>> {
        let known = METHODS.into_iter().find(|(name, _)| *name == method(&request));
        let (method, purpose) =
            known.ok_or_else(|| Code::InvalidRequest.because("the worker has no such call"))?;
        let grant = self.tickets.redeem(call, purpose)?;
        let request = read_request(request.into_body()).await?;

        // A task drives the reader, so that its limits hold while nobody polls the answer.
        let (messages, mut queue) = mpsc::channel(2);
        let run = async move { self.run(method, &request, grant, messages).await };
        let outcome = tokio::spawn(run.in_current_span());
        let outcome = async {
            outcome.await.unwrap_or_else(|error| Err(Code::Internal.because(error.to_string())))
        };
        let Some(first) = queue.recv().await else {
            outcome.await?;
            return Ok(Status::ok("").into_http());
        };

        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, GRPC_CONTENT_TYPE)]);
        if first.may_be_behind {
            headers.insert(MAY_BE_BEHIND, HeaderValue::from_static("true"));
        }
        let trailers = stream::once(async {
            let status = outcome.await.map_or_else(Status::from, |()| Status::ok(""));
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        });
        let messages = stream::iter([first]).chain(ReceiverStream::new(queue));
        let frames = messages.map(|message| Ok(Frame::data(message.bytes))).chain(trailers);
        let mut response = Response::new(Body::new(StreamBody::new(frames)));
        *response.headers_mut() = headers;
        Ok(response)
    }

    async fn run(
        &self,
        method: &'static str,
        request: &[u8],
        grant: Grant,
        messages: mpsc::Sender<Message>,
    ) -> Result<()> {
        let started = Instant::now();
        let relay = timeout(CALL_TIMEOUT, self.relay(method, request, &grant, &messages));
        let outcome = tokio::select! {
            biased;
            outcome = relay => outcome.unwrap_or_else(|_| {
                Err(Code::RequestTimeout.because("a disk may be read for at most 6 hours at a time"))
            }),
            () = messages.closed() => Err(caller_left()),
        };
        let name = outcome.as_ref().map_or_else(|error| error.code.name(), |()| "ok");
        CALLS.observe([method, name], started.elapsed());
        outcome
    }

    async fn relay(
        &self,
        method: &str,
        request: &[u8],
        grant: &Grant,
        messages: &mpsc::Sender<Message>,
    ) -> Result<()> {
        let mut lease = self.pool.take(grant).await?;
        lease.reader.begin(method, request).await?;
        loop {
            match lease.reader.next(&grant.images).await? {
                Output::Message { bytes, may_be_behind } => {
                    let message = Message { bytes: with_prefix(&bytes), may_be_behind };
                    messages
                        .send_timeout(message, STALL_TIMEOUT)
                        .await
                        .map_err(|_| caller_left())?;
                }
                Output::End(outcome) => {
                    self.pool.give_back(lease);
                    return outcome;
                }
            }
        }
    }
}

impl NamedService for DiskReaderService {
    const NAME: &'static str = disk_reader_server::SERVICE_NAME;
}

impl Service<Request<Body>> for DiskReaderService {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (service, mut call) = (self.clone(), Call::from_headers(request.headers()));
        let method = method(&request);
        let Call { request_id, traceparent, .. } = &mut call;
        let span = request_span("worker", format_args!("{method}"), request_id, traceparent);
        Box::pin(async move {
            let response = service.serve(&call, request).instrument(span.clone()).await;
            let response = response.inspect_err(|error| span.fail(error.code.name()));
            Ok(response.unwrap_or_else(|error| Status::from(error).into_http()))
        })
    }
}

fn method(request: &Request<Body>) -> &str {
    request.uri().path().rsplit('/').next().unwrap_or_default()
}

/// Returns the one message of a request's body.
async fn read_request(body: Body) -> Result<Bytes> {
    let body = timeout(STALL_TIMEOUT, Limited::new(body, AGENT_MESSAGE_BYTES).collect()).await;
    let body = body.ok().and_then(Result::ok).map(|body| body.to_bytes());
    let message = body.filter(|it| it.len() >= PREFIX_BYTES).map(|it| it.slice(PREFIX_BYTES..));
    message.ok_or_else(|| Code::InvalidRequest.because("the request is cut short, or too long"))
}

fn with_prefix(message: &[u8]) -> Bytes {
    let len = u32::try_from(message.len()).expect("a reader's frames are short");
    [&[0][..], &len.to_be_bytes(), message].concat().into()
}

fn caller_left() -> coppice_proto::Error {
    Code::RequestTimeout.because("the caller left, or took none of the answer for 60 s")
}
