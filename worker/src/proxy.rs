//! Serves the agent's `Workspace` service for every sandbox of the worker.
//!
//! Calls pass through as HTTP/2 frames and are never decoded here, so a guest has no parser to
//! attack, and flow control bounds what is held on its behalf.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use coppice_proto::{Call, Code, Error, Result, agent::workspace_server};
use coppice_telemetry::{Phase, RequestSpan, request_span};
use futures::{future::BoxFuture, stream};
use http::{HeaderMap, Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tonic::{Status, body::Body, server::NamedService};
use tower::{Service, ServiceExt};
use tracing::Instrument;

use crate::reconciler::{Reconciler, Visit};

#[derive(Clone)]
pub struct Proxy(pub Arc<Reconciler>);

impl NamedService for Proxy {
    const NAME: &'static str = workspace_server::SERVICE_NAME;
}

impl Service<Request<Body>> for Proxy {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let (reconciler, mut call) = (self.0.clone(), Call::from_headers(request.headers()));
        Call::untrace(request.headers_mut());
        let method = request.uri().path().rsplit('/').next().unwrap_or_default();
        let Call { request_id, traceparent, .. } = &mut call;
        let span = request_span("worker", format_args!("{method}"), request_id, traceparent);
        span.note("coppice.sandbox", call.sandbox.clone());
        Box::pin(async move {
            let response = forward(&reconciler, call, request).instrument(span.clone()).await;
            let response = response.inspect_err(|error| span.fail(error.code.name()));
            Ok(response.unwrap_or_else(|error| Status::from(error).into_http()))
        })
    }
}

async fn forward(
    reconciler: &Reconciler,
    call: Call,
    request: Request<Body>,
) -> Result<Response<Body>> {
    // Polling a sandbox's figures is no use of it.
    let polls = request.uri().path().ends_with("/Measure");
    let (mut visit, agent) =
        if polls { reconciler.look_in(&call) } else { reconciler.enter(&call) }?;
    let response = tokio::select! {
        response = Phase::Answer.of(agent.oneshot(request)) => response,
        why = visit.evicted() => return Err(unanswered(why)),
    };
    match response {
        Ok(response) if response.body().is_end_stream() => Ok(response),
        Ok(response) => Ok(response.map(|body| escort(body, visit))),
        Err(_) => Err(unanswered(visit.broken().await)),
    }
}

/// The call may have had its effect, so it must not fail with a code that invites a repeat.
fn unanswered(why: Error) -> Error {
    match why.code {
        Code::SandboxSuspended | Code::SandboxPaused | Code::StaleEpoch => {
            Code::Conflict.because(format!("{why} before it answered"))
        }
        _ => why,
    }
}

/// Passes `body` on, and ends it with a status of our own if the sandbox cannot finish it.
fn escort(body: Body, visit: Visit) -> Body {
    let frames = stream::unfold(Some((body, visit)), |open| async move {
        let (mut body, mut visit) = open?;
        let why = tokio::select! {
            biased;
            frame = body.frame() => match frame? {
                Ok(frame) => return Some((Ok(frame), Some((body, visit)))),
                Err(_) => visit.broken().await,
            },
            why = visit.evicted() => why,
        };
        let mut trailers = HeaderMap::new();
        Some((
            Status::from(why).add_header(&mut trailers).map(|()| Frame::trailers(trailers)),
            None,
        ))
    });
    Body::new(StreamBody::new(frames))
}
