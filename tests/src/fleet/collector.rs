//! An OTLP receiver that keeps every span.

use std::{
    collections::BTreeMap,
    net::TcpListener,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{KeyValue, any_value::Value},
};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

/// Dropping it closes its port.
pub struct Collector {
    pub url: String,
    state: Arc<State>,
    _server: JoinSet<Result<(), tonic::transport::Error>>,
}

#[derive(Default)]
struct State {
    spans: Mutex<Vec<Span>>,
    stalled: AtomicBool,
}

/// Ids are in hex.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub name: String,
    /// The span's start and end, since the Unix epoch.
    pub time: Range<Duration>,
    /// The attributes of the span and of its process.
    pub attributes: BTreeMap<String, String>,
}

impl Collector {
    pub fn start(listener: TcpListener) -> Result<Self> {
        let url = format!("http://{}", listener.local_addr()?);
        listener.set_nonblocking(true)?;
        let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?);
        let (state, mut server) = (Arc::<State>::default(), JoinSet::new());
        let service = TraceServiceServer::from_arc(state.clone());
        server.spawn(Server::builder().serve_with_incoming(service, incoming));
        Ok(Self { url, state, _server: server })
    }

    pub fn spans(&self) -> Vec<Span> {
        self.state.spans.lock().clone()
    }

    /// From now on it answers nothing.
    pub fn stall(&self) {
        self.state.stalled.store(true, Relaxed);
    }
}

#[tonic::async_trait]
impl TraceService for State {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        if self.stalled.load(Relaxed) {
            return std::future::pending().await;
        }
        for batch in request.into_inner().resource_spans {
            let process = batch.resource.unwrap_or_default().attributes;
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.spans.lock().extend(spans.map(|span| Span {
                trace: hex::encode(span.trace_id),
                id: hex::encode(span.span_id),
                parent: hex::encode(span.parent_span_id),
                name: span.name,
                time: Duration::from_nanos(span.start_time_unix_nano)
                    ..Duration::from_nanos(span.end_time_unix_nano),
                attributes: process.iter().cloned().chain(span.attributes).map(text).collect(),
            }));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

fn text(pair: KeyValue) -> (String, String) {
    match pair.value.and_then(|it| it.value) {
        Some(Value::StringValue(text)) => (pair.key, text),
        other => (pair.key, format!("{other:?}")),
    }
}
