//! A node's logs, traces and metrics.
//!
//! ```text
//! request ─► phase ─┬─► export ─► OTLP receiver        meter ─┬─► endpoint ─► Prometheus
//!    └─► log        └─► meter                  probe ─► scrape ┘
//! ```
//!
//! Until a process turns them on, spans and meters cost one load of a flag and keep no state. The
//! simulation relies on that.

mod endpoint;
mod export;
mod log;
mod meter;
mod phase;
mod probe;
mod process;
mod request;
mod scrape;

use tracing_subscriber::{layer::SubscriberExt, util::SubscriberInitExt};

pub use self::{
    endpoint::serve,
    export::{Exporter, Receiver, is_exporting},
    log::LogFormat,
    meter::{Counter, Histogram, encode_metrics, start_metering},
    phase::Phase,
    probe::{Probe, Probes},
    request::{RequestSpan, is_traceparent, request_span},
    scrape::Scrape,
};

/// Sends this process's log to stderr, and its spans to `exporter`. Call it once.
pub fn start(format: LogFormat, exporter: Option<&Exporter>) {
    let log = log::layer(format, exporter.is_some(), std::io::stderr);
    let registry = tracing_subscriber::registry().with(log);
    match exporter {
        Some(exporter) => registry.with(exporter.layer()).init(),
        None => registry.init(),
    }
}
