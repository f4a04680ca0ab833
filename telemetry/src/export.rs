//! Sending spans to an OTLP receiver. They wait in a bounded queue that a thread of its own
//! empties, so a receiver that is slow or gone costs spans and nothing else.

use std::{
    str::FromStr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use http::Uri;
use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_otlp::{ExporterBuildError, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{
        BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracerProvider, SpanData, SpanExporter,
    },
};
use tonic::transport::Endpoint;
use tracing::{Level, Subscriber};
use tracing_subscriber::{Layer, filter::filter_fn, registry::LookupSpan};

use crate::{Counter, phase, request};

const QUEUED_SPANS: usize = 8192;
const EXPORT_INTERVAL: Duration = Duration::from_secs(1);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

static EXPORTING: AtomicBool = AtomicBool::new(false);
static SPANS: Counter<1> =
    Counter::new("coppice_exported_spans", "Spans sent to the OTLP receiver", ["outcome"]);

pub fn is_exporting() -> bool {
    EXPORTING.load(Relaxed)
}

/// The address of an OTLP/gRPC receiver.
#[derive(Clone, Debug)]
pub struct Receiver(Uri);

impl FromStr for Receiver {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write http://HOST:PORT, of a receiver of OTLP over gRPC";
        let uri: Uri = text.parse().map_err(|_| FORM)?;
        if uri.scheme_str() == Some("https") {
            return Err("spans are sent without TLS; name a collector on this host, by http://");
        }
        let has_host = uri.host().is_some_and(|host| !host.is_empty());
        let is_bare = uri.path() == "/" && !text.contains(['@', '?', '#']);
        let fits = uri.scheme_str() == Some("http") && has_host && uri.port().is_some() && is_bare;
        fits.then_some(Self(uri)).ok_or(FORM)
    }
}

pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// Needs a tokio runtime. `ratio` is the sampling ratio for traces that start in this process.
    pub fn new(
        Receiver(uri): Receiver,
        ratio: f64,
        role: &str,
        node: &str,
    ) -> Result<Self, ExporterBuildError> {
        // We supply the channel, so that neither a default nor an environment variable can redirect
        // spans.
        let endpoint = Endpoint::from(uri).connect_timeout(EXPORT_TIMEOUT).timeout(EXPORT_TIMEOUT);
        let otlp = opentelemetry_otlp::SpanExporter::builder().with_tonic();
        let otlp =
            otlp.with_channel(endpoint.connect_lazy()).with_timeout(EXPORT_TIMEOUT).build()?;
        let batches = BatchConfigBuilder::default().with_max_queue_size(QUEUED_SPANS);
        let batches =
            BatchSpanProcessor::builder(MonitoredExporter { otlp, failing: false.into() })
                .with_batch_config(batches.with_scheduled_delay(EXPORT_INTERVAL).build());
        let resource = Resource::builder_empty().with_attributes([
            KeyValue::new("service.name", format!("coppice-{role}")),
            KeyValue::new("service.instance.id", node.to_owned()),
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        ]);
        let provider = SdkTracerProvider::builder()
            .with_span_processor(batches.build())
            .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(ratio))))
            .with_resource(resource.build());
        Ok(Self(provider.build()))
    }

    /// The layer that exports spans. It leaves out log events, which may contain user data.
    pub(crate) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        EXPORTING.store(true, Relaxed);
        let ours = filter_fn(|it| [request::TARGET, phase::TARGET].contains(&it.target()));
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer("coppice"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
            .with_filter(ours.with_max_level_hint(Level::INFO))
    }

    /// Waits briefly for the last spans to be sent. The runtime must still be running.
    pub fn finish(self) {
        _ = self.0.shutdown_with_timeout(SHUTDOWN_TIMEOUT);
    }
}

/// Logs and counts failed exports, which the library would not report.
#[derive(Debug)]
struct MonitoredExporter {
    otlp: opentelemetry_otlp::SpanExporter,
    failing: AtomicBool,
}

impl SpanExporter for MonitoredExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let count = batch.len() as u64;
        let outcome = self.otlp.export(batch).await;
        SPANS.add([if outcome.is_ok() { "ok" } else { "failed" }], count);
        match (&outcome, self.failing.swap(outcome.is_err(), Relaxed)) {
            (Err(error), false) => tracing::warn!("the OTLP receiver takes no spans: {error}"),
            (Ok(()), true) => tracing::info!("the OTLP receiver takes spans again"),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receiver_is_a_bare_http_address() {
        for good in ["http://127.0.0.1:4317", "http://otel.test:4317/", "http://[::1]:1"] {
            assert!(good.parse::<Receiver>().is_ok(), "{good}");
        }
        for bad in ["", "a:1", "http://a", "http://:1", "http://a:1/v1/traces", "http://u:p@a:1"] {
            assert!(bad.parse::<Receiver>().unwrap_err().contains("HOST:PORT"), "{bad}");
        }
        assert!("https://a:1".parse::<Receiver>().unwrap_err().contains("TLS"));
    }
}
