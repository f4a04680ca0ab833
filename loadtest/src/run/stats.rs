//! A stage's counts and histograms, in memory that does not grow with its length.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use coppice_client::api::Snapshot;
use hdrhistogram::Histogram;
use tokio::time::Instant;

use super::calls::Failure;
use crate::{
    arrivals::Schedule,
    report::{Cause, Operation, Stage, TimeBucket},
    scenario::{Scenario, Target},
    show::whole,
};

/// At this many buckets, neighbours are merged.
const MAX_BUCKETS: usize = 120;
/// The store writes no larger object.
const CHUNK_BYTES: u64 = 4 << 20;
/// The server chooses its error codes, so the number of distinct causes needs a limit.
const MAX_CAUSES: usize = 200;

pub struct StageStats {
    /// The plain counts.
    pub stage: Stage,
    pub vmms: BTreeSet<String>,
    began: Instant,
    operations: Vec<Series>,
    late: Histogram<u64>,
    turns: u64,
    /// The sum and the count of the guests' memory readings.
    guest_bytes: (f64, f64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    /// Its time counts, since a caller waited for it.
    FailedSlowly,
    /// Its time is left out, since a quick refusal would lower the percentiles.
    Failed,
}

struct Series {
    name: String,
    all: Counts,
    buckets: Vec<Counts>,
}

#[derive(Clone)]
struct Counts {
    succeeded: u64,
    failed: u64,
    micros: Histogram<u64>,
}

impl StageStats {
    pub fn new(scenario: &Scenario, schedule: &Schedule, began: Instant) -> Self {
        let series =
            |name: &str| Series { name: name.into(), all: Counts::new(3), buckets: vec![] };
        Self {
            stage: Stage {
                rate: schedule.rate,
                window_s: schedule.window.as_secs_f64(),
                // A bucket with only an arrival or two in it would show only noise.
                moment_s: schedule
                    .rate
                    .map_or(0.25, |rate| (2.0 / rate).log2().ceil().exp2().max(0.5)),
                ..Stage::default()
            },
            vmms: BTreeSet::new(),
            began,
            operations: scenario.operations().into_iter().map(series).collect(),
            late: Counts::new(2).micros,
            turns: 0,
            guest_bytes: (0.0, 0.0),
        }
    }

    /// An operation has just ended.
    pub fn record(&mut self, name: &str, due: Instant, outcome: Outcome) {
        let now = Instant::now();
        let bucket = loop {
            let bucket = whole((now - self.began).as_secs_f64() / self.stage.moment_s);
            match usize::try_from(bucket) {
                Ok(bucket @ ..MAX_BUCKETS) => break bucket,
                _ => self.coarsen(),
            }
        };
        let series = self.operations.iter_mut().find(|series| series.name == name);
        let Series { all, buckets, .. } = series.expect("a scenario lists all its operations");
        buckets.resize_with(buckets.len().max(bucket + 1), || Counts::new(2));
        all.record(now - due, outcome);
        buckets[bucket].record(now - due, outcome);
    }

    pub fn error(&mut self, failure: &Failure) {
        count(&mut self.stage.errors, failure);
    }

    pub fn retry(&mut self, failure: &Failure) {
        count(&mut self.stage.retried, failure);
    }

    /// Records how late the generator is in starting something that was `due`.
    pub fn late(&mut self, due: Instant) {
        record(&mut self.late, due.elapsed());
    }

    pub fn saved(&mut self, step: &str, snapshot: &Snapshot) {
        let saves = self.stage.usage.saves.entry(step.into()).or_default();
        saves.count += 1;
        saves.changed_bytes += snapshot.changed_bytes;
        saves.uploaded_bytes += snapshot.uploaded_bytes;
        saves.largest_bytes = saves.largest_bytes.max(snapshot.uploaded_bytes);
        saves.chunks += snapshot.uploaded_bytes.div_ceil(CHUNK_BYTES);
    }

    /// True for the first that asks, and then for one in every so many.
    pub fn should_sample(&mut self, every: u64) -> bool {
        self.turns += 1;
        self.turns % every == 1
    }

    pub fn guest_used(&mut self, bytes: u64) {
        self.guest_bytes = (self.guest_bytes.0 + bytes as f64, self.guest_bytes.1 + 1.0);
    }

    pub fn latency_ms(&self, target: &Target) -> Option<f64> {
        let series = self.operations.iter().find(|series| series.name == target.operation)?;
        percentile_ms(&series.all.micros, target.percentile)
    }

    pub fn summary(&self) -> Stage {
        let mut stage = self.stage.clone();
        stage.operations = self.operations.iter().map(Series::summary).collect();
        stage.errors.sort_by_key(|cause| Reverse(cause.count));
        stage.retried.sort_by_key(|cause| Reverse(cause.count));
        stage.generator.late_p99_ms = percentile_ms(&self.late, 99.0).unwrap_or_default();
        let (bytes, guests) = self.guest_bytes;
        stage.usage.guest_memory_mib = (guests > 0.0).then(|| bytes / guests / 1_048_576.0);
        stage
    }

    fn coarsen(&mut self) {
        self.stage.moment_s *= 2.0;
        for Series { buckets, .. } in &mut self.operations {
            let merge = |pair: &[Counts]| pair.iter().fold(Counts::new(2), Counts::and);
            *buckets = buckets.chunks(2).map(merge).collect();
        }
    }
}

impl Series {
    fn summary(&self) -> Operation {
        let Counts { succeeded, failed, micros } = &self.all;
        let [p50_ms, p90_ms, p99_ms, max_ms] =
            [50.0, 90.0, 99.0, 100.0].map(|it| percentile_ms(micros, it).unwrap_or_default());
        let bucket = |counts: &Counts| TimeBucket {
            succeeded: counts.succeeded,
            failed: counts.failed,
            p50_ms: percentile_ms(&counts.micros, 50.0),
            p99_ms: percentile_ms(&counts.micros, 99.0),
        };
        let values = micros.iter_recorded().map(|it| (it.value_iterated_to(), it.count_at_value()));
        Operation {
            name: self.name.clone(),
            succeeded: *succeeded,
            failed: *failed,
            p50_ms,
            p90_ms,
            p99_ms,
            max_ms,
            histogram: values.collect(),
            timeline: self.buckets.iter().map(bucket).collect(),
        }
    }
}

impl Counts {
    fn new(digits: u8) -> Self {
        Self { succeeded: 0, failed: 0, micros: Histogram::new(digits).expect("5 or fewer digits") }
    }

    fn record(&mut self, time: Duration, outcome: Outcome) {
        *if outcome == Outcome::Succeeded { &mut self.succeeded } else { &mut self.failed } += 1;
        if outcome != Outcome::Failed {
            record(&mut self.micros, time);
        }
    }

    fn and(mut self, other: &Self) -> Self {
        self.micros.add(&other.micros).expect("the histogram grows to fit");
        Self {
            succeeded: self.succeeded + other.succeeded,
            failed: self.failed + other.failed,
            ..self
        }
    }
}

fn record(histogram: &mut Histogram<u64>, time: Duration) {
    histogram.record(whole(time.as_secs_f64() * 1e6)).expect("the histogram grows to fit");
}

fn percentile_ms(micros: &Histogram<u64>, percentile: f64) -> Option<f64> {
    (!micros.is_empty()).then(|| micros.value_at_percentile(percentile) as f64 / 1000.0)
}

fn count(causes: &mut Vec<Cause>, Failure { cause, operation, message }: &Failure) {
    let is_ours = crate::report::cause::FATAL.contains(&cause.as_str());
    let is_same = |it: &Cause, cause: &str| it.cause == cause && it.operation == *operation;
    let has_room = causes.len() < MAX_CAUSES || causes.iter().any(|it| is_same(it, cause));
    let cause = if is_ours || has_room { cause } else { "other" };
    match causes.iter_mut().find(|it| is_same(it, cause)) {
        Some(known) => known.count += 1,
        None => causes.push(Cause {
            cause: cause.into(),
            operation: operation.clone(),
            count: 1,
            example: message.clone(),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stage_keeps_every_count_in_few_moments() {
        let scenario = Scenario::shipped().next().unwrap();
        let mut stats =
            StageStats::new(&scenario, &scenario.arrivals.schedule(0).unwrap(), Instant::now());
        for _ in 0..50 {
            stats.began -= Duration::from_secs(3);
            stats.record("create", Instant::now() - Duration::from_secs(1), Outcome::Succeeded);
            stats.record("create", Instant::now(), Outcome::Failed);
        }
        let stage = stats.summary();
        let Operation { timeline, p50_ms, .. } = stage.operation("create").unwrap();
        assert!(timeline.len() <= MAX_BUCKETS && stage.moment_s == 2.0);
        assert_eq!(timeline.iter().map(|it| it.succeeded + it.failed).sum::<u64>(), 100);
        assert!(*p50_ms >= 1000.0, "refusals flattered it: {p50_ms}");
    }
}
