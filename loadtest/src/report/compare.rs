//! Compares a run with an earlier one.

use coppice_client::api::Timestamp;
use serde::{Deserialize, Serialize};

use super::Report;
use crate::show::{self, counted, number};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    /// The id of the earlier run.
    pub run: String,
    pub started_at: Timestamp,
    /// How the two were set up differently.
    pub differences: Vec<String>,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub figure: String,
    pub unit: Unit,
    pub earlier: f64,
    pub now: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Ms,
    Bytes,
    Share,
    PerSecond,
}

impl Report {
    pub fn compare_with(&mut self, earlier: &Self) {
        let mut differences = Vec::new();
        for ((what, then), (_, now)) in earlier.conditions().into_iter().zip(self.conditions()) {
            if then != now {
                differences.push(format!("{what} was {then}, and is now {now}."));
            }
        }
        if earlier.scenario == self.scenario && earlier.scenario_text != self.scenario_text {
            differences.push("The scenario's file has changed.".into());
        }
        let before = earlier.figures();
        let changes = self.figures().into_iter().filter_map(|(figure, unit, now)| {
            let (.., earlier) = before.iter().find(|(name, ..)| *name == figure)?;
            Some(Change { figure, unit, earlier: (*earlier)?, now: now? })
        });
        let (run, started_at) = (earlier.run.clone(), earlier.started_at);
        self.comparison =
            Some(Comparison { run, started_at, differences, changes: changes.collect() });
    }

    fn conditions(&self) -> [(&'static str, String); 7] {
        let (setting, stage) = (&self.setting, self.main_stage());
        let burst = || format!("a burst of {}", counted(stage.arrivals, "arrival"));
        [
            ("The scenario", self.scenario.clone()),
            ("The load", stage.rate.map_or_else(burst, |it| format!("{} a second", number(it)))),
            ("The target", self.target.to_string()),
            ("The VMM", setting.vmm()),
            ("The hardware", setting.hardware()),
            ("The sandbox", setting.sandbox.to_string()),
            ("The warm pool", setting.pool.to_string()),
        ]
    }

    fn figures(&self) -> Vec<(String, Unit, Option<f64>)> {
        let stage = self.main_stage();
        let mut all = vec![
            ("The knee".into(), Unit::PerSecond, self.knee.as_ref().and_then(|knee| knee.held)),
            ("Failed arrivals".into(), Unit::Share, Some(stage.failed_share())),
            ("Processor time for a sandbox".into(), Unit::Ms, stage.cpu_s().map(|s| s * 1000.0)),
            (
                "Memory for a sandbox".into(),
                Unit::Bytes,
                self.memory.map(|it| it.mib * 1_048_576.0),
            ),
            ("Uploaded for a snapshot".into(), Unit::Bytes, stage.snapshot_bytes()),
        ];
        for operation in &stage.operations {
            let figure =
                |p| (format!("{} p{p}", operation.name), Unit::Ms, operation.percentile_ms(p));
            all.extend([50.0, 99.0].map(figure));
        }
        all
    }
}

impl Change {
    /// The figure, the earlier value, the present one and the difference.
    pub fn cells(&self) -> [String; 4] {
        let show = |value| match self.unit {
            Unit::Ms => show::millis(value),
            Unit::Bytes => show::bytes(value),
            Unit::Share => show::percent(value),
            Unit::PerSecond => format!("{}/s", number(value)),
        };
        let change = match self.earlier {
            earlier if earlier == self.now => "same".into(),
            0.0 => "new".into(),
            earlier => format!("{:+.0}%", (self.now / earlier - 1.0) * 100.0),
        };
        [self.figure.clone(), show(self.earlier), show(self.now), change]
    }

    /// `None` within a tenth, as two runs of the same often differ by that much.
    pub fn is_better(&self) -> Option<bool> {
        let is_clear = (self.now - self.earlier).abs() > self.earlier / 10.0;
        is_clear.then_some((self.now > self.earlier) == (self.unit == Unit::PerSecond))
    }
}
