//! Counters and histograms, each a `static` beside the code that it measures.
//!
//! A label must have few values, and none may come from a user: a series lasts as long as the
//! process.

use std::{
    borrow::Cow,
    sync::{
        LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;
use prometheus_client::{
    encoding::text::encode_registry,
    metrics::{counter, family::Family, histogram},
    registry::{Metric, Registry},
};

/// Histogram buckets in seconds, from a commit on a fast disk to the upload of a large guest.
const BUCKETS: [f64; 17] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
    60.0, 300.0,
];

static METERING: AtomicBool = AtomicBool::new(false);
static REGISTRY: LazyLock<RwLock<Registry>> = LazyLock::new(RwLock::default);

type Label = Cow<'static, str>;
type Labels<const N: usize> = [(&'static str, Label); N];

/// Turns metrics on. Until this is called, counters and histograms record nothing.
pub fn start_metering() {
    METERING.store(true, Relaxed);
}

pub fn is_metering() -> bool {
    METERING.load(Relaxed)
}

/// Encodes every metric that has been used as OpenMetrics text, without the final `# EOF`.
pub fn encode_metrics() -> String {
    let mut text = String::new();
    encode_registry(&mut text, &REGISTRY.read()).expect("a string takes any text");
    text
}

struct Meter<M, const N: usize> {
    name: &'static str,
    help: &'static str,
    labels: [&'static str; N],
    family: OnceLock<Family<Labels<N>, M>>,
}

impl<M, const N: usize> Meter<M, N>
where
    Family<Labels<N>, M>: Metric,
{
    fn with(&self, values: [impl Into<Label>; N], new: fn() -> M, record: impl FnOnce(&M)) {
        if !is_metering() {
            return;
        }
        let family = self.family.get_or_init(|| {
            let family = Family::new_with_constructor(new);
            REGISTRY.write().register(self.name, self.help, family.clone());
            family
        });
        let mut names = self.labels.into_iter();
        record(&family.get_or_create(&values.map(|it| (names.next().unwrap_or(""), it.into()))));
    }
}

/// A counter. The exported name ends in `_total`.
pub struct Counter<const N: usize>(Meter<counter::Counter, N>);

impl<const N: usize> Counter<N> {
    pub const fn new(name: &'static str, help: &'static str, labels: [&'static str; N]) -> Self {
        Self(Meter { name, help, labels, family: OnceLock::new() })
    }

    /// Add zero at startup to a series that an alert watches, or Prometheus misses its first
    /// increase.
    pub fn add(&self, labels: [impl Into<Label>; N], count: u64) {
        self.0.with(labels, Default::default, |counter| _ = counter.inc_by(count));
    }
}

pub struct Histogram<const N: usize>(Meter<histogram::Histogram, N>);

impl<const N: usize> Histogram<N> {
    pub const fn new(name: &'static str, help: &'static str, labels: [&'static str; N]) -> Self {
        Self(Meter { name, help, labels, family: OnceLock::new() })
    }

    pub fn observe(&self, labels: [impl Into<Label>; N], time: Duration) {
        let new = || histogram::Histogram::new(BUCKETS);
        self.0.with(labels, new, |histogram| histogram.observe(time.as_secs_f64()));
    }
}
