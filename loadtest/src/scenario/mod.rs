//! What a run does. Each *arrival* creates a sandbox, takes the steps, and deletes it.

mod read;
mod steps;
mod table;
#[cfg(test)]
mod tests;

use std::{ops::RangeInclusive, time::Duration};

use coppice_client::api::CreateSandbox;
use serde::{Deserialize, Serialize};

pub use self::table::{ParseError, time};
use crate::arrivals::Arrivals;

pub const RATE: RangeInclusive<f64> = 0.001..=100_000.0;
pub const COUNT: RangeInclusive<u64> = 1..=10_000_000;
pub const MAX_DURATION: Duration = Duration::from_secs(7 * 86_400);

const SHIPPED: [(&str, &str); 6] = [
    ("burst", include_str!("../../scenarios/burst.toml")),
    ("steady", include_str!("../../scenarios/steady.toml")),
    ("agent", include_str!("../../scenarios/agent.toml")),
    ("branch", include_str!("../../scenarios/branch.toml")),
    ("density", include_str!("../../scenarios/density.toml")),
    ("soak", include_str!("../../scenarios/soak.toml")),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub name: String,
    pub description: String,
    /// The file itself.
    pub text: String,
    pub arrivals: Arrivals,
    pub sandbox: CreateSandbox,
    /// The most arrivals under way at once. More are shed.
    pub in_flight: u64,
    /// The timeout of each operation, including its retries.
    pub timeout: Duration,
    /// Repeat what fails with a retryable error, under an idempotency key.
    pub retry: bool,
    pub target: Target,
    /// How many times an arrival takes the steps.
    pub rounds: u32,
    pub steps: Vec<Step>,
}

/// The latency and error rate that a load must meet to count as held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub operation: String,
    pub percentile: f64,
    pub latency_ms: f64,
    /// The share of arrivals that may fail.
    pub errors_percent: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The operation that its times are counted under.
    pub name: String,
    pub action: Action,
    pub repeat: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Command(Script),
    /// A command that runs on, and must outlive each suspend and branch.
    Start(String),
    Write {
        path: String,
        kib: u32,
    },
    Read {
        path: String,
    },
    Idle(Duration),
    Suspend,
    Resume,
    Snapshot,
    /// Makes a sandbox of the latest snapshot, checks it and deletes it.
    Restore,
    /// The steps after it are taken by each copy.
    Branch(u32),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Script {
    pub run: String,
    pub exit_code: i32,
    /// The whole expected output, ignoring trailing white space.
    pub expect: Option<String>,
    pub contains: Option<String>,
}

/// The operations that are no step of a scenario's.
pub mod operation {
    pub const CREATE: &str = "create";
    /// From an arrival's time to the end of its first step, if that is a command.
    pub const FIRST_OUTPUT: &str = "first_output";
    /// Leaving a mark in memory and on disk before a save, and finding it afterwards.
    pub const MARK: &str = "mark";
    pub const CHECK: &str = "check";
    pub const DELETE_SNAPSHOT: &str = "delete_snapshot";
    pub const DELETE: &str = "delete";
}

impl Scenario {
    pub fn shipped() -> impl Iterator<Item = Self> {
        let parse = |(name, text)| Self::parse(name, text).expect("a test reads each of them");
        SHIPPED.into_iter().map(parse)
    }

    /// The operations that the scenario times, in the order that they first happen.
    pub fn operations(&self) -> Vec<&str> {
        use operation::*;
        let mut names = vec![CREATE];
        for (index, Step { name, action, .. }) in self.steps.iter().enumerate() {
            match action {
                Action::Idle(_) => {}
                Action::Command(_) if index == 0 => names.extend([FIRST_OUTPUT, name]),
                Action::Suspend | Action::Snapshot => names.extend([MARK, name]),
                Action::Resume | Action::Restore => names.extend([name, CHECK]),
                Action::Branch(_) => names.extend([MARK, name, CHECK]),
                _ => names.push(name),
            }
        }
        let snapshots = self.steps.iter().any(|step| step.action == Action::Snapshot);
        names.extend(snapshots.then_some(DELETE_SNAPSHOT).into_iter().chain([DELETE]));
        let mut seen = std::collections::HashSet::new();
        names.retain(|name| seen.insert(*name));
        names
    }

    /// The longest that an arrival can take, with every call slow and an audit at the end.
    pub(crate) fn longest_arrival(&self) -> Duration {
        let step = |step: &Step| match step.action {
            Action::Idle(time) => time * step.repeat,
            Action::Command(_) | Action::Start(_) | Action::Write { .. } | Action::Read { .. } => {
                self.timeout * step.repeat
            }
            _ => self.timeout * 6 * step.repeat,
        };
        self.steps.iter().map(step).sum::<Duration>() * self.rounds + self.timeout * 8
    }
}

impl Target {
    pub const PERCENTILE: RangeInclusive<f64> = 1.0..=100.0;
    pub const ERRORS_PERCENT: RangeInclusive<f64> = 0.0..=100.0;
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { operation, percentile, latency_ms, errors_percent } = self;
        let latency = crate::show::millis(*latency_ms);
        write!(
            f,
            "{operation} p{percentile} within {latency}, and at most {errors_percent}% failed"
        )
    }
}
