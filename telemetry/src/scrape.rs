//! The gauges of one scrape. They are read again each time, so none outlives what it measured.

use std::{sync::atomic::AtomicU64, time::SystemTime};

use prometheus_client::{
    encoding::text::encode_registry,
    metrics::{
        counter::ConstCounter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

#[derive(Default)]
pub struct Scrape {
    registry: Registry,
    relayed: String,
}

impl Scrape {
    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<u64>) {
        self.registry.register(name, help, ConstGauge::new(value.into() as f64));
    }

    /// A gauge with one label.
    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (impl Into<String>, u64)>,
    ) {
        let family = Family::<_, Gauge<f64, AtomicU64>>::default();
        for (kind, value) in values {
            family.get_or_create(&[(label, kind.into())]).set(value as f64);
        }
        self.registry.register(name, help, family);
    }

    /// A gauge of seconds since 1970.
    pub fn time(&mut self, name: &str, help: &str, time: SystemTime) {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        self.gauge(name, help, since.as_secs());
    }

    /// Adds another process's [`encode_metrics`](crate::encode_metrics), as `coppice_PROCESS_…`.
    pub fn relay(&mut self, process: &str, metrics: &str) {
        self.relayed += &metrics.replace("coppice_", &format!("coppice_{process}_"));
    }

    pub(crate) fn total(&mut self, name: &str, help: &str, value: f64) {
        self.registry.register(name, help, ConstCounter::new(value));
    }

    /// Encodes the scrape as OpenMetrics text, without the final `# EOF`.
    pub fn into_text(mut self) -> String {
        encode_registry(&mut self.relayed, &self.registry).expect("a string takes any text");
        self.relayed
    }
}
