//! Serves the agent's `Workspace` service for every sandbox of the worker.
//!
//! Calls pass through as HTTP/2 frames, so flow control bounds what is held on a guest's behalf.
//! Only a `Run` is decoded, for the sandbox's history and its timeline. The answer to a call that
//! changes files waits here until the change is on this host's disk.

mod commands;
mod sync;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use coppice_mesh::Link;
use coppice_proto::{
    Call, Code, Error, Result,
    agent::{RunRequest, workspace_server},
};
use coppice_telemetry::{Phase, RequestSpan, request_span};
use futures::{future::BoxFuture, stream};
use http::{HeaderMap, Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tonic::{Status, body::Body, server::NamedService};
use tower::{Service, ServiceExt};
use tracing::Instrument;

use self::sync::{Barrier, SyncError, SyncGroups};
use crate::{
    history::{Histories, Tap},
    reconciler::{ChangeGuard, Reconciler, RequestGuard},
};

/// What precedes each gRPC message.
const MESSAGE_HEADER_BYTES: usize = 5;

#[derive(Clone)]
pub struct Proxy {
    reconciler: Arc<Reconciler>,
    histories: Arc<Histories>,
    syncs: Arc<SyncGroups>,
}

/// What watches a call on its way to the agent and back.
#[derive(Default)]
struct Observers {
    barrier: Option<Barrier>,
    tap: Option<Tap>,
    /// It is held until the answer has ended.
    _change: Option<ChangeGuard>,
}

impl Proxy {
    pub fn new(reconciler: Arc<Reconciler>, histories: Arc<Histories>) -> Self {
        Self { reconciler, histories, syncs: Arc::default() }
    }

    async fn serve(&self, call: Call, request: Request<Body>) -> Result<Response<Body>> {
        // Polling a sandbox's metrics must not keep it awake.
        let polls = method(&request) == "Measure";
        let (mut guard, agent) = if polls {
            self.reconciler.enter_passive(&call)
        } else {
            self.reconciler.enter(&call)
        }?;
        let barrier = self.syncs.barrier(&call, method(&request), &agent);
        if method(&request) == "Run" {
            let (request, run) = commands::read_request(request).await?;
            let observers = self.begin_command(&call, &run, &mut guard).await?;
            return forward(guard, agent, request, Observers { barrier, ..observers }).await;
        }
        let _change = match (self.reconciler.timeline(&call)?, method(&request)) {
            (Some(timeline), method) if changes_files(method) => {
                Some(timeline.begin_upload(&mut guard).await?)
            }
            (Some(timeline), "WriteStdin" | "Signal" | "Tunnel") => Some(timeline.begin_change()),
            _ => None,
        };
        forward(guard, agent, request, Observers { barrier, tap: None, _change }).await
    }

    async fn begin_command(
        &self,
        call: &Call,
        run: &RunRequest,
        guard: &mut RequestGuard,
    ) -> Result<Observers> {
        let timeline = self.reconciler.timeline(call)?;
        let step = match timeline.as_ref().filter(|_| !run.transient) {
            Some(timeline) => {
                timeline.begin_step(guard, &run.id, &commands::command_line(run)).await?
            }
            None => None,
        };
        let tap = self.histories.tap(call, run);
        let _change = timeline.filter(|_| step.is_none()).map(|timeline| timeline.begin_change());
        // There is no tap only if the VM has just ended or left, which settles the step.
        if let Some((step, tap)) = step.zip(tap.as_ref()) {
            tokio::spawn(commands::follow(step, tap.progress()));
        }
        Ok(Observers { barrier: None, tap, _change })
    }
}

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
        let (proxy, mut call) = (self.clone(), Call::from_headers(request.headers()));
        Call::untrace(request.headers_mut());
        let method = method(&request);
        let Call { request_id, traceparent, .. } = &mut call;
        let span = request_span("worker", format_args!("{method}"), request_id, traceparent);
        span.note("coppice.sandbox", call.sandbox.clone());
        Box::pin(async move {
            let response = proxy.serve(call, request).instrument(span.clone()).await;
            let response = response.inspect_err(|error| span.fail(error.code.name()));
            Ok(response.unwrap_or_else(|error| Status::from(error).into_http()))
        })
    }
}

fn method(request: &Request<Body>) -> &str {
    request.uri().path().rsplit('/').next().unwrap_or_default()
}

fn changes_files(method: &str) -> bool {
    ["WriteFile", "WriteArchive", "RemoveFile", "MakeFolder", "Move", "SetAttributes"]
        .contains(&method)
}

async fn forward(
    mut guard: RequestGuard,
    agent: Link,
    request: Request<Body>,
    mut observers: Observers,
) -> Result<Response<Body>> {
    let response = tokio::select! {
        response = Phase::Answer.of(agent.oneshot(request)) => response,
        why = guard.aborted() => return Err(non_retryable(why)),
    };
    let Ok(mut response) = response else {
        return Err(non_retryable(guard.connection_lost().await));
    };
    if let Some(tap) = observers.tap.take() {
        response = tap.observe(response);
    }
    if response.body().is_end_stream() {
        return Ok(response);
    }
    Ok(response.map(|body| relay_body(body, guard, observers)))
}

/// The call may have taken effect, so it must not fail with a code that clients retry.
fn non_retryable(why: Error) -> Error {
    match why.code {
        Code::SandboxSuspended | Code::SandboxPaused | Code::StaleEpoch => {
            Code::Conflict.because(format!("{why} before it answered"))
        }
        _ => why,
    }
}

/// Passes `body` on, and ends it with a status of our own if the sandbox cannot finish it.
fn relay_body(body: Body, guard: RequestGuard, observers: Observers) -> Body {
    let frames = stream::unfold(Some((body, guard, observers)), |open| async move {
        let (mut body, mut guard, mut observers) = open?;
        let why = tokio::select! {
            biased;
            frame = body.frame() => match frame? {
                Ok(frame) => {
                    let bytes = frame.data_ref().map_or(0, |data| data.len());
                    let passed = match observers.barrier.take_if(|it| it.is_reached_by(bytes)) {
                        Some(barrier) => wait_for_barrier(barrier, &mut guard).await,
                        None => Ok(()),
                    };
                    match passed {
                        Ok(()) => return Some((Ok(frame), Some((body, guard, observers)))),
                        Err(why) => why,
                    }
                }
                Err(_) => guard.connection_lost().await,
            },
            why = guard.aborted() => why,
        };
        let mut trailers = HeaderMap::new();
        Some((
            Status::from(why).add_header(&mut trailers).map(|()| Frame::trailers(trailers)),
            None,
        ))
    });
    Body::new(StreamBody::new(frames))
}

async fn wait_for_barrier(barrier: Barrier, guard: &mut RequestGuard) -> Result<()> {
    let synced = tokio::select! {
        biased;
        synced = barrier.sync() => synced,
        why = guard.aborted() => return Err(non_retryable(why)),
    };
    match synced {
        Ok(()) => Ok(()),
        Err(SyncError::Disconnected) => Err(non_retryable(guard.connection_lost().await)),
        Err(SyncError::Failed(why)) => Err(Code::AgentUnresponsive
            .because(format!("the change was made, but may not be on the disk: {why}"))),
    }
}
