//! What was measured at one load.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    scenario::{Target, operation},
    show::{count, counted, millis, percent, ratio},
};

/// The causes of failure that are not codes of the API's.
pub mod cause {
    pub const WRONG: &str = "wrong_result";
    /// Something that was acknowledged is gone.
    pub const LOST: &str = "lost";
    /// After a failure, it could not be found out whether anything was lost.
    pub const UNVERIFIED: &str = "unverified";
    /// A failover took the sandbox back, to no earlier than its last acknowledged save.
    pub const ROLLED_BACK: &str = "rolled_back";
    pub const TIMEOUT: &str = "timeout";
    /// Not sent, as `in_flight` were under way.
    pub const SHED: &str = "shed";
    /// The generator's machine had no descriptor or port left.
    pub const GENERATOR: &str = "generator";

    /// The causes that fail a run even if they occur only once.
    pub const FATAL: [&str; 3] = [WRONG, LOST, UNVERIFIED];
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// Arrivals a second. Null for a burst.
    pub rate: Option<f64>,
    /// When the stage began, from the start of the first stage.
    pub began_s: f64,
    /// The arrivals were due within this time.
    pub window_s: f64,
    /// The time until the last arrival had ended.
    pub took_s: f64,
    pub cut_short: bool,
    /// All arrivals. Those that an interruption ended count as neither completed nor failed.
    pub arrivals: u64,
    pub completed: u64,
    pub failed: u64,
    /// Outputs, files and states that were compared with what they should be.
    pub checks: u64,
    pub operations: Vec<Operation>,
    /// What ended a sandbox's steps, the commonest first.
    pub errors: Vec<Cause>,
    /// The errors that were retried.
    pub retried: Vec<Cause>,
    /// The length of each bucket in an operation's timeline.
    pub moment_s: f64,
    pub samples: Vec<Sample>,
    pub usage: Usage,
    pub generator: GeneratorLoad,
}

/// The results of one operation. Latency counts from when it was due, and covers successes and
/// timeouts only, since quick refusals would lower the percentiles.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub name: String,
    pub succeeded: u64,
    pub failed: u64,
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
    /// Microseconds, to three digits, each with its count.
    pub histogram: Vec<(u64, u64)>,
    /// The results, grouped by when they ended.
    pub timeline: Vec<TimeBucket>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeBucket {
    pub succeeded: u64,
    pub failed: u64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub cause: String,
    pub operation: String,
    pub count: u64,
    /// The first one's message.
    pub example: String,
}

/// One sample of the cluster's state. All but the first three fields need an admin key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub at_s: f64,
    pub in_flight: u64,
    pub pool_ready: Option<u32>,
    /// Every tenant's, pooled ones included.
    pub vms: Option<u64>,
    pub term: Option<u64>,
    /// The CPU use of the busiest host.
    pub cpu_share: Option<f64>,
    /// The share of memory in use on the fullest host.
    pub memory_share: Option<f64>,
    pub disk_share: Option<f64>,
    /// The memory in use on all hosts together.
    pub memory_mib: Option<u64>,
    /// The reserved shares of what the ready workers offer: vCPUs, memory and disk.
    pub reserved_shares: Option<[f64; 3]>,
}

/// The resources that the stage used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Copies and restored ones included.
    pub sandboxes: u64,
    /// The total time that they had a VM, and how much of that was in `idle` steps.
    pub vm_s: f64,
    pub idle_s: f64,
    /// The CPU time of the workers' hosts, less their idle use and the generator's own.
    pub cpu_s: Option<f64>,
    /// The mean of what some guests counted as used, just before their end.
    pub guest_memory_mib: Option<f64>,
    /// Snapshots, by the step that took them.
    pub saves: BTreeMap<String, SnapshotStats>,
    /// The changed bytes of each snapshot that a VM was started from, summed over the starts.
    pub restored_bytes: u64,
}

/// Snapshots of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SnapshotStats {
    pub count: u64,
    pub changed_bytes: u64,
    pub uploaded_bytes: u64,
    pub largest_bytes: u64,
    /// The fewest objects that hold what each uploaded.
    pub chunks: u64,
}

/// How hard the generator itself worked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GeneratorLoad {
    /// How late its timers were.
    pub late_p99_ms: f64,
    pub cpu_s: f64,
    /// The generator's share of its machine's CPUs.
    pub cpu_share: f64,
}

impl Operation {
    /// The nearest-rank percentile.
    pub fn percentile_ms(&self, percentile: f64) -> Option<f64> {
        let all: f64 = self.histogram.iter().map(|(_, count)| *count as f64).sum();
        let (rank, mut seen) = (all * percentile / 100.0 - 1e-9, 0.0);
        let (micros, _) = self.histogram.iter().find(|(_, count)| {
            seen += *count as f64;
            seen >= rank
        })?;
        Some(*micros as f64 / 1000.0)
    }

    /// The operation's table row: its name, two counts and four latencies.
    pub fn cells(&self) -> [String; 7] {
        let show = |ms| if self.histogram.is_empty() { "-".into() } else { millis(ms) };
        let [p50, p90, p99, max] = [self.p50_ms, self.p90_ms, self.p99_ms, self.max_ms].map(show);
        [self.name.clone(), count(self.succeeded), count(self.failed), p50, p90, p99, max]
    }
}

impl Stage {
    /// The offered rate, or for a burst the rate achieved.
    pub fn effective_rate(&self) -> f64 {
        self.rate.unwrap_or(ratio(self.completed as f64, self.took_s))
    }

    pub fn operation(&self, name: &str) -> Option<&Operation> {
        self.operations.iter().find(|operation| operation.name == name)
    }

    pub fn succeeded(&self, operation: &str) -> f64 {
        self.operation(operation).map_or(0.0, |it| it.succeeded as f64)
    }

    pub fn errors(&self, cause: &str) -> u64 {
        self.errors.iter().filter(|it| it.cause == cause).map(|it| it.count).sum()
    }

    pub fn failed_share(&self) -> f64 {
        ratio(self.failed as f64, self.failed as f64 + self.completed as f64)
    }

    pub fn latency_ms(&self, target: &Target) -> Option<f64> {
        self.operation(&target.operation)?.percentile_ms(target.percentile)
    }

    pub fn fails_too_often(&self, target: &Target) -> bool {
        self.failed_share() * 100.0 > target.errors_percent + 1e-9
    }

    pub fn holds(&self, target: &Target) -> bool {
        !self.fails_too_often(target)
            && self.latency_ms(target).is_some_and(|ms| ms <= target.latency_ms)
            && cause::FATAL.iter().all(|cause| self.errors(cause) == 0)
    }

    /// Describes the stage's latency and failures in the target's terms.
    pub fn score(&self, target: &Target) -> String {
        let latency = self.latency_ms(target).map_or("never reached".into(), millis);
        let (failed, all) = (count(self.failed), counted(self.arrivals, "arrival"));
        format!(
            "{} p{} {latency}, and {failed} of {all} failed",
            target.operation, target.percentile
        )
    }

    /// The signs that the figures are the generator's and not the cluster's.
    pub fn generator_limits(&self) -> Vec<String> {
        let GeneratorLoad { late_p99_ms, cpu_share, .. } = self.generator;
        let create_ms = self.operation(operation::CREATE).map_or(0.0, |it| it.p99_ms);
        let (shed, starved) = (self.errors(cause::SHED), self.errors(cause::GENERATOR));
        let signs = [
            (late_p99_ms > f64::max(10.0, create_ms / 10.0))
                .then(|| format!("its timers were {} late at p99", millis(late_p99_ms))),
            (cpu_share > 0.8).then(|| format!("it took {} of its processors", percent(cpu_share))),
            (shed > 0).then(|| format!("it shed {} at its `in_flight`", counted(shed, "arrival"))),
            (starved > 0).then(|| format!("it had no socket for {}", counted(starved, "request"))),
        ];
        signs.into_iter().flatten().collect()
    }

    /// The mean that a snapshot uploaded.
    pub fn snapshot_bytes(&self) -> Option<f64> {
        let sum =
            |of: fn(&SnapshotStats) -> u64| self.usage.saves.values().map(|it| of(it) as f64).sum();
        let (bytes, count): (f64, f64) = (sum(|it| it.uploaded_bytes), sum(|it| it.count));
        (count > 0.0).then(|| bytes / count)
    }

    /// The mean CPU time of the workers' hosts for a sandbox.
    pub fn cpu_s(&self) -> Option<f64> {
        let sandboxes = Some(self.usage.sandboxes as f64).filter(|count| *count > 0.0)?;
        Some(self.usage.cpu_s? / sandboxes)
    }
}
