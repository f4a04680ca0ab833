//! A request's span and metrics. Both identify it only by its route's template, since a path or a
//! query can hold a name or a token.

use std::fmt;

use axum::extract::{MatchedPath, Request};
use coppice_proto::Code;
use coppice_telemetry::{
    Counter, Histogram, RequestSpan, is_exporting, is_traceparent, request_span,
};
use http::StatusCode;
use tokio::time::Instant;
use tracing::Span;

use crate::service::Trace;

const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
/// A load balancer's health checks. They are not sampled, as they would flood the traces.
const CHECKS: [&str; 2] = ["/healthz", "/readyz"];

static REQUESTS: Counter<3> = Counter::new(
    "coppice_gateway_requests",
    "Requests that this gateway has answered",
    ["method", "route", "status"],
);
static DURATIONS: Histogram<2> = Histogram::new(
    "coppice_gateway_request_duration_seconds",
    "The time from a request to the start of its response",
    ["method", "route"],
);
static ERRORS: Counter<1> =
    Counter::new("coppice_gateway_errors", "Error responses, by error code", ["code"]);

#[derive(Clone, Copy, Debug)]
pub struct RequestId(u64);

impl RequestId {
    pub fn random() -> Self {
        Self(rand::random())
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Marks a request for a sandbox's own server.
#[derive(Clone, Copy)]
pub struct PortRequest;

pub struct RequestTelemetry {
    pub span: Span,
    method: &'static str,
    route: String,
    for_port: bool,
    began: Instant,
}

impl RequestTelemetry {
    /// Joins the client's trace if `traceparent` is valid, and puts a [`Trace`] in the request's
    /// extensions.
    pub fn begin(request: &mut Request, id: RequestId) -> Self {
        let method = METHODS.into_iter().find(|it| *it == request.method()).unwrap_or("OTHER");
        let for_port = request.extensions().get::<PortRequest>().is_some();
        let matched = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
        let route = if for_port { "port" } else { matched.unwrap_or("unknown") }.to_owned();

        let given = request.headers().get("traceparent").and_then(|value| value.to_str().ok());
        let mut traceparent = match given.filter(|text| is_traceparent(text)) {
            Some(given) => given.to_owned(),
            None if CHECKS.contains(&&*route) => new_traceparent(false),
            None if is_exporting() => String::new(),
            None => new_traceparent(true),
        };
        let request_id = id.to_string();
        let span = request_span(
            "gateway",
            format_args!("{method} {route}"),
            &request_id,
            &mut traceparent,
        );
        request.extensions_mut().insert(Trace { traceparent, request_id });
        Self { span, method, route, for_port, began: Instant::now() }
    }

    pub fn end(&self, status: StatusCode) {
        let Self { span, method, route, .. } = self;
        span.note("http.response.status_code", i64::from(status.as_u16()));
        // A sandbox can return any of 900 statuses, which are too many label values.
        let status = match self.for_port {
            true => format!("{}xx", status.as_u16() / 100),
            false => status.as_str().to_owned(),
        };
        DURATIONS.observe([(*method).to_owned(), route.clone()], self.began.elapsed());
        REQUESTS.add([(*method).to_owned(), route.clone(), status], 1);
    }
}

/// Call it in the request's span.
pub fn record_error(code: Code, status: StatusCode) {
    ERRORS.add([code.name()], 1);
    if status.is_server_error() {
        Span::current().fail(code.name());
    }
}

/// Makes a trace id that has no exported span, but still ties the roles' logs together.
fn new_traceparent(sampled: bool) -> String {
    // All zeros would be invalid.
    let (trace, span) = (rand::random::<u128>() | 1, rand::random::<u64>() | 1);
    format!("00-{trace:032x}-{span:016x}-{:02x}", u8::from(sampled))
}
