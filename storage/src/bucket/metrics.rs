//! Metrics of the requests to the store.

use coppice_telemetry::{Counter, Histogram};
use tokio::time::Instant;

use super::failure::Failure;

static REQUESTS: Counter<2> = Counter::new(
    "coppice_store_requests",
    "Requests to the object store, including retries",
    ["operation", "outcome"],
);
static DURATIONS: Histogram<1> = Histogram::new(
    "coppice_store_request_duration_seconds",
    "The duration of each attempt at an object store request",
    ["operation"],
);
pub static BYTES: Counter<1> =
    Counter::new("coppice_store_bytes", "Chunk bytes uploaded and downloaded", ["operation"]);
pub static HEDGES: Counter<1> = Counter::new(
    "coppice_store_hedged_reads",
    "Second requests that were sent for slow reads, and those that answered first",
    ["event"],
);

/// Records one attempt. "Not found" counts as a success, since the store did answer.
pub(super) fn record<T>(operation: &'static str, began: Instant, outcome: &Result<T, Failure>) {
    let failed = matches!(outcome, Err(Failure::Outage(..)));
    REQUESTS.add([operation, "ok"], (!failed).into());
    REQUESTS.add([operation, "failed"], failed.into());
    DURATIONS.observe([operation], began.elapsed());
}
