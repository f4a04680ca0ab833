//! Commands that run nothing. Each prints its sandbox's id, and exits with 0.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use coppice_proto::agent::{Command, Event, Exit, RunRequest, event::Kind, workspace_server};
use futures::{
    FutureExt, StreamExt,
    future::{self, BoxFuture, Ready},
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tokio::sync::Barrier;
use tonic::{
    Request, Response, Status,
    body::Body,
    codegen::{Service, http},
    server::{Grpc, NamedService, ServerStreamingService},
};
use tonic_prost::ProstCodec;

/// A command with this variable ends only once that many such commands are running, on any of the
/// workers. A client can thus prove that it drives them all at once.
const BARRIER_VARIABLE: &str = "SIMULATED_BARRIER";

type Events = BoxStream<'static, Result<Event, Status>>;

/// Serves `Run`, and no other call of a guest's agent.
#[derive(Clone, Default)]
pub struct InstantCommands {
    barriers: Arc<Mutex<HashMap<usize, Arc<Barrier>>>>,
}

impl InstantCommands {
    fn run(&self, mut request: RunRequest) -> Events {
        let size = request.env.get(BARRIER_VARIABLE).and_then(|it| it.parse().ok()).unwrap_or(1);
        let new_barrier = || Arc::new(Barrier::new(size));
        let barrier = Arc::clone(self.barriers.lock().entry(size).or_insert_with(new_barrier));
        let output = request.env.remove("COPPICE_SANDBOX_ID").unwrap_or_default();
        let length = output.len() as u64;

        let event = |position, kind| Ok(Event { position, kind: Some(kind) });
        let command = Command { id: request.id, pid: 2, ..Command::default() };
        let first = [event(0, Kind::Started(command)), event(length, Kind::Stdout(output.into()))];
        let last = async move {
            barrier.wait().await;
            event(length + 1, Kind::Ended(Exit { code: Some(0), ..Exit::default() }))
        };
        stream::iter(first).chain(stream::once(last)).boxed()
    }
}

impl ServerStreamingService<RunRequest> for InstantCommands {
    type Response = Event;
    type ResponseStream = Events;
    type Future = Ready<Result<Response<Events>, Status>>;

    fn call(&mut self, request: Request<RunRequest>) -> Self::Future {
        future::ok(Response::new(self.run(request.into_inner())))
    }
}

impl NamedService for InstantCommands {
    const NAME: &'static str = workspace_server::SERVICE_NAME;
}

impl Service<http::Request<Body>> for InstantCommands {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let commands = self.clone();
        let respond = async move {
            if !request.uri().path().ends_with("/Run") {
                return Status::unimplemented("a simulated guest only runs commands").into_http();
            }
            Grpc::new(ProstCodec::default()).server_streaming(commands, request).await
        };
        respond.map(Ok).boxed()
    }
}
