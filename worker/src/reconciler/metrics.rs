//! The reconciler's metrics and trace spans.

use std::time::Duration;

use coppice_proto::{
    Code, Error,
    cluster::{Operation, Reason, evict_request::Cause, operation::Kind},
};
use coppice_telemetry::{Counter, Histogram, RequestSpan, request_span};
use tracing::Span;

use super::standby::DropReason;
use crate::error::ExitCause;

const OPERATIONS: [&str; 5] = ["start", "pause", "unpause", "snapshot", "suspend"];
const OUTCOMES: [&str; 3] = ["ok", "failed", "declined"];

static ENDED: Counter<2> = Counter::new(
    "coppice_worker_operations",
    "Sandbox operations that the worker has carried out",
    ["operation", "outcome"],
);
static DURATIONS: Histogram<1> = Histogram::new(
    "coppice_worker_operation_duration_seconds",
    "The duration of sandbox operations, excluding the report to the scheduler",
    ["operation"],
);
static ADOPTIONS: Counter<1> = Counter::new(
    "coppice_worker_adoptions",
    "Attempts to adopt a VM left by an earlier worker process",
    ["outcome"],
);
static EVICTIONS: Counter<2> = Counter::new(
    "coppice_worker_evictions",
    "The worker's attempts to have a sandbox moved or suspended",
    ["cause", "outcome"],
);
static OOM_KILLS: Counter<0> =
    Counter::new("coppice_worker_oom_kills", "Sandboxes killed by the host's OOM killer", []);
static STANDBYS_KEPT: Counter<0> =
    Counter::new("coppice_worker_standby_kept", "VMs put on standby after a suspend", []);
static STANDBY_HITS: Counter<0> =
    Counter::new("coppice_worker_standby_hits", "Resumes that a standby VM served", []);
static STANDBY_DROPS: Counter<1> =
    Counter::new("coppice_worker_standby_drops", "Standby VMs that were ended unused", ["reason"]);
static STEPS: Counter<1> = Counter::new(
    "coppice_worker_steps",
    "Steps that have ended and been committed or forgotten, by whether both snapshots were saved",
    ["outcome"],
);
static STEP_CAPTURES: Histogram<0> = Histogram::new(
    "coppice_worker_step_capture_duration_seconds",
    "How long the capture of a step holds back the sandbox's next command",
    [],
);

pub fn init_metrics() {
    ["saved", "unsaved"].into_iter().for_each(|outcome| STEPS.add([outcome], 0));
    STANDBYS_KEPT.add([""; 0], 0);
    STANDBY_HITS.add([""; 0], 0);
    DropReason::ALL.into_iter().for_each(|reason| STANDBY_DROPS.add([reason.name()], 0));
    OOM_KILLS.add([""; 0], 0);
    for cause in [Cause::HostShutdown, Cause::MemoryPressure].map(cause_name) {
        ["ok", "failed"].into_iter().for_each(|outcome| EVICTIONS.add([cause, outcome], 0));
    }
    ["ok", "lost"].into_iter().for_each(|outcome| ADOPTIONS.add([outcome], 0));
    for operation in OPERATIONS {
        OUTCOMES.into_iter().for_each(|outcome| ENDED.add([operation, outcome], 0));
    }
}

pub fn record_adoption(survived: bool) {
    ADOPTIONS.add([if survived { "ok" } else { "lost" }], 1);
}

pub fn record_step(is_saved: bool) {
    STEPS.add([if is_saved { "saved" } else { "unsaved" }], 1);
}

pub fn record_step_capture(took: Duration) {
    STEP_CAPTURES.observe([""; 0], took);
}

pub fn record_standby_kept() {
    STANDBYS_KEPT.add([""; 0], 1);
}

pub fn record_standby_hit() {
    STANDBY_HITS.add([""; 0], 1);
}

pub fn record_standby_drop(reason: DropReason) {
    STANDBY_DROPS.add([reason.name()], 1);
}

pub fn record_eviction(cause: Cause, evicted: bool) {
    EVICTIONS.add([cause_name(cause), if evicted { "ok" } else { "failed" }], 1);
}

pub fn cause_name(cause: Cause) -> &'static str {
    match cause {
        Cause::HostShutdown => "shutdown",
        Cause::MemoryPressure => "memory",
    }
}

pub fn record_exit(reason: &Reason) {
    if reason.code == ExitCause::OutOfMemory.code() {
        OOM_KILLS.add([""; 0], 1);
    }
}

/// Opens the operation's span, and writes the span's trace context back into `operation`.
pub fn span(sandbox: &str, operation: &mut Operation) -> Span {
    let (name, Operation { request_id, traceparent, .. }) = (name(operation), operation);
    let span = request_span("worker", format_args!("{name}"), request_id, traceparent);
    span.note("coppice.sandbox", sandbox.to_owned());
    span
}

fn name(operation: &Operation) -> &'static str {
    match &operation.kind {
        Some(Kind::Start(_)) => "start",
        Some(Kind::Pause(_)) => "pause",
        Some(Kind::Unpause(_)) => "unpause",
        Some(Kind::Capture(capture)) if capture.suspend => "suspend",
        Some(Kind::Capture(_)) => "snapshot",
        None => "unknown",
    }
}

/// Records an operation's outcome and duration. Call it inside the operation's span.
pub fn record_operation(operation: &Operation, error: Option<&Error>, took: Duration) {
    let outcome = match error {
        None => "ok",
        Some(error) if matches!(error.code, Code::NotIdle | Code::NoCapacity) => "declined",
        Some(error) => {
            Span::current().fail(error.code.name());
            "failed"
        }
    };
    tracing::debug!(outcome, ?took, "finished");
    ENDED.add([name(operation), outcome], 1);
    DURATIONS.observe([name(operation)], took);
}
