//! What a run found. This is `report.json`, from which the page and the plan are made.

mod compare;
mod findings;
#[cfg(test)]
pub(crate) mod samples;
mod setting;
mod stage;

use anyhow::{Context, Result, ensure};
use coppice_client::api::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::{
    compare::{Change, Comparison, Unit},
    findings::{Finding, Severity},
    setting::{Environment, Fleet, GuestKind, Host, Overcommit, Size},
    stage::{
        Cause, GeneratorLoad, Operation, Sample, SnapshotStats, Stage, TimeBucket, Usage, cause,
    },
};
use crate::{ramp::Knee, scenario::Target};

/// Rises when a field changes its meaning or goes. New fields leave it as it is.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    /// The generator's version.
    pub release: String,
    /// The value of the label on all that it made.
    pub run: String,
    pub started_at: Timestamp,
    pub url: String,
    pub scenario: String,
    pub description: String,
    pub scenario_text: String,
    pub seed: u64,
    pub target: Target,
    pub setting: Environment,
    /// One for a run. A ramp has one for each rate, in the order that it tried them.
    pub stages: Vec<Stage>,
    pub knee: Option<Knee>,
    pub memory: Option<Memory>,
    pub interrupted: bool,
    /// Sandboxes that were listed at the end, though all of their arrival's deletes had succeeded.
    pub strays: Vec<String>,
    /// Why the search for stray sandboxes failed.
    pub unlisted: Option<String>,
    /// Why the run's sandboxes and snapshots could not all be removed.
    pub unswept: Option<String>,
    pub comparison: Option<Comparison>,
}

/// What one more VM takes of its host's memory: the slope of a line through the workers' readings.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub mib: f64,
    pub standard_error_mib: f64,
    /// The standard deviation of one VM's memory, as it takes and returns it. It is 0 in the
    /// reports of release 0043ee2.
    #[serde(default)]
    pub deviation_mib: f64,
    pub readings: u64,
}

impl Report {
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        let text = coppice_proto::text::strip_bom(text);
        let Head { format } = serde_json::from_str(text).context("it is no load test's JSON")?;
        ensure!(format == FORMAT, "its format is {format}, and this coppice reads {FORMAT}");
        let report: Self = serde_json::from_str(text).context("it is damaged")?;
        ensure!(!report.stages.is_empty(), "it has no stages");
        Ok(report)
    }

    /// The stage that represents the run: the fastest that held the target, or else the slowest.
    pub fn main_stage(&self) -> &Stage {
        let by_rate = |a: &&Stage, b: &&Stage| a.effective_rate().total_cmp(&b.effective_rate());
        let whole = self.stages.iter().filter(|stage| !stage.cut_short);
        let held = whole.filter(|stage| stage.holds(&self.target)).max_by(by_rate);
        held.or_else(|| self.stages.iter().min_by(by_rate)).expect("a report has a stage")
    }

    /// The failures with this cause, in all stages.
    pub fn errors(&self, cause: &str) -> u64 {
        self.stages.iter().map(|stage| stage.errors(cause)).sum()
    }

    /// A list of causes from each stage, as one.
    pub fn causes(&self, of: impl Fn(&Stage) -> &[Cause]) -> Vec<Cause> {
        let mut all = Vec::<Cause>::new();
        for next in self.stages.iter().flat_map(of) {
            match all.iter_mut().find(|it| it.cause == next.cause && it.operation == next.operation)
            {
                Some(known) => known.count += next.count,
                None => all.push(next.clone()),
            }
        }
        all.sort_by_key(|cause| std::cmp::Reverse(cause.count));
        all
    }

    /// Whether a script should take it for a success. Slowness alone fails no plain run.
    pub fn passed(&self) -> bool {
        let is_sound = cause::FATAL.iter().all(|cause| self.errors(cause) == 0);
        let is_enough = match &self.knee {
            Some(knee) => knee.held.is_some(),
            None => !self.main_stage().fails_too_often(&self.target),
        };
        let is_clean = self.strays.is_empty() && self.unlisted.is_none() && self.unswept.is_none();
        is_sound && is_enough && is_clean
    }
}
