//! The scheduler's part in a request's trace.

use coppice_proto::{Call, Result};
use coppice_telemetry::{RequestSpan, request_span};
use futures::FutureExt;
use tonic::{Request, codegen::http::Uri};
use tracing::{Instrument, Span};

/// Starts a span, and puts its context in `call`. Calls without a trace context, such as
/// heartbeats, get no span.
pub fn begin<T>(request: &Request<T>, call: &mut Call) -> Span {
    if call.traceparent.is_empty() {
        return Span::none();
    }
    let method = request.extensions().get::<Uri>().and_then(|uri| uri.path().rsplit('/').next());
    let (method, Call { request_id, traceparent, tenant, .. }) = (method.unwrap_or("call"), call);
    let span = request_span("scheduler", format_args!("{method}"), request_id, traceparent);
    span.record("tenant", tenant.as_str());
    span
}

pub fn within<T>(
    span: Span,
    work: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    let conclude = |outcome: &Result<T>| {
        let (span, code) = (Span::current(), outcome.as_ref().err().map(|it| it.code.name()));
        if !span.is_none() {
            code.inspect(|code| span.fail(code));
            tracing::debug!(code, "answered");
        }
    };
    work.inspect(conclude).instrument(span)
}
