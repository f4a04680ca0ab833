//! The span of one role's part in a request, and the W3C trace context that links it to the others.

use std::fmt;

use opentelemetry::{
    Context, Value,
    trace::{SpanContext, SpanId, Status, TraceContextExt, TraceFlags, TraceId, TraceState},
};
use tracing::{
    Span,
    field::{Empty, display},
};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::is_exporting;

pub const TARGET: &str = "request";

/// Starts the span of one role's part in a request. `call` must contain no user data.
///
/// `traceparent` is the caller's, or empty to start a new trace. If spans are exported, it is
/// replaced with this span's, to be passed on.
pub fn request_span(
    role: &str,
    call: fmt::Arguments<'_>,
    request_id: &str,
    traceparent: &mut String,
) -> Span {
    let parent = parse(traceparent);
    let span = tracing::info_span!(
        target: TARGET,
        "request",
        request_id = (!request_id.is_empty()).then_some(display(request_id)),
        trace_id = parent.as_ref().map(|it| display(it.trace_id())),
        call,
        tenant = Empty,
        otel.name = format_args!("{role} {call}"),
        otel.kind = "server",
    );
    if is_exporting() {
        let is_root = parent.is_none();
        let parent = parent.map(|it| Context::new().with_remote_span_context(it));
        _ = span.set_parent(parent.unwrap_or_default());
        let own = span.context().span().span_context().clone();
        if is_root {
            span.record("trace_id", display(own.trace_id()));
        }
        *traceparent = format(&own);
    }
    span
}

/// Extra attributes for an exported span. They do not reach the log.
pub trait RequestSpan {
    fn note(&self, key: &'static str, value: impl Into<Value>);

    /// Marks the span as failed. It takes only the error's code, since the message may contain user
    /// data.
    fn fail(&self, code: &str);
}

impl RequestSpan for Span {
    fn note(&self, key: &'static str, value: impl Into<Value>) {
        if is_exporting() {
            self.set_attribute(key, value);
        }
    }

    fn fail(&self, code: &str) {
        if is_exporting() {
            self.set_status(Status::error(code.to_owned()));
        }
    }
}

pub fn is_traceparent(text: &str) -> bool {
    parse(text).is_some()
}

fn parse(traceparent: &str) -> Option<SpanContext> {
    let mut parts = traceparent.strip_prefix("00-")?.split('-');
    let mut hex = |len| {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        parts.next().filter(|part| part.len() == len && part.bytes().all(is_digit))
    };
    let (trace, span) = (TraceId::from_hex(hex(32)?).ok()?, SpanId::from_hex(hex(16)?).ok()?);
    let flags = TraceFlags::new(u8::from_str_radix(hex(2)?, 16).ok()?) & TraceFlags::SAMPLED;
    let context = SpanContext::new(trace, span, flags, true, TraceState::NONE);
    (context.is_valid() && parts.next().is_none()).then_some(context)
}

pub fn format(span: &SpanContext) -> String {
    format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), u8::from(span.is_sampled()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "00-0af92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

    #[test]
    fn only_a_well_formed_traceparent_is_read() {
        assert_eq!(format(&parse(GOOD).unwrap()), GOOD);
        let zeros = GOOD.replace("00f067aa0ba902b7", "0000000000000000");
        let signed = GOOD.replace("-0a", "-+a");
        for bad in ["", &GOOD[..54], &GOOD.to_uppercase(), &format!("{GOOD}-00"), &zeros, &signed] {
            assert!(!is_traceparent(bad), "{bad}");
        }
    }
}
