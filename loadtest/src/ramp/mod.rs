//! The search for the highest rate that holds a target: double until one misses, then close in.

mod limit;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::limit::{Limit, Resource};
use crate::{
    report::{Environment, Stage},
    scenario::{RATE, Target},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ramp {
    /// Arrivals a second: the first to try, and the most.
    pub from: f64,
    pub to: f64,
    /// For how long each rate is offered.
    pub hold: Duration,
    /// How many stages may follow the first that misses.
    pub refine: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Knee {
    /// The highest rate that held, and the lowest that did not.
    pub held: Option<f64>,
    pub missed: Option<f64>,
    pub limit: Option<Limit>,
}

impl Ramp {
    /// The rate to try after these, each of which held or did not.
    pub fn next(&self, tried: &[(f64, bool)]) -> Option<f64> {
        let since_a_miss = tried.iter().skip_while(|(_, held)| *held).count();
        if since_a_miss as u64 > self.refine.into() {
            return None;
        }
        match bracket(tried) {
            (None, None) => Some(self.from),
            (Some(held), None) => (held < self.to).then(|| self.to.min(held * 2.0)),
            (None, Some(missed)) => Some(missed / 2.0).filter(|rate| self.can_offer(*rate)),
            (Some(held), Some(missed)) => Some(held.midpoint(missed)),
        }
    }

    /// Whether a stage at this rate has an arrival.
    pub fn can_offer(&self, rate: f64) -> bool {
        RATE.contains(&rate) && rate * self.hold.as_secs_f64() >= 1.0
    }
}

fn bracket(tried: &[(f64, bool)]) -> (Option<f64>, Option<f64>) {
    let rates = |wanted| tried.iter().filter(move |(_, held)| *held == wanted).map(|it| it.0);
    (rates(true).reduce(f64::max), rates(false).reduce(f64::min))
}

/// The finished stages, as [`Ramp::next`] takes them.
pub fn tried(stages: &[Stage], target: &Target) -> Vec<(f64, bool)> {
    let whole = stages.iter().filter(|stage| !stage.cut_short);
    whole.map(|stage| (stage.effective_rate(), stage.holds(target))).collect()
}

impl Knee {
    pub fn find(stages: &[Stage], target: &Target, setting: &Environment) -> Self {
        let (held, missed) = bracket(&tried(stages, target));
        let good = stages.iter().find(|stage| Some(stage.effective_rate()) == held);
        let mut bad = Vec::from_iter(stages.iter().filter(|it| !it.cut_short && !it.holds(target)));
        bad.sort_by(|a, b| a.effective_rate().total_cmp(&b.effective_rate()));
        // Just past the knee the evidence may be weak, so a stage with a higher rate may name the
        // limit.
        let limits = Vec::from_iter(bad.iter().map(|it| Limit::find(it, good, target, setting)));
        let limit = limits.iter().find(|it| it.resource.is_some()).or(limits.first()).cloned();
        Self { held, missed, limit }
    }
}
