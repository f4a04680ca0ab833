//! What one sandbox costs, by a report; and a check of those costs against another run.

use serde::Serialize;

use crate::{
    report::{Report, Stage},
    scenario::operation::{CREATE, DELETE, DELETE_SNAPSHOT},
    show::{self, ratio},
};

/// The entries that each operation puts in the schedulers' log: its order, and its worker's report.
const COMMITS: [(&str, f64); 8] = [
    (CREATE, 2.0),
    ("restore", 2.0),
    ("suspend", 2.0),
    ("resume", 2.0),
    ("snapshot", 2.0),
    ("branch", 2.0),
    (DELETE, 1.0),
    (DELETE_SNAPSHOT, 1.0),
];
/// What the pager fetches at a fault.
pub const READ_BYTES: f64 = 65_536.0;

/// The mean costs of one sandbox, counting branched and restored copies as sandboxes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Costs {
    /// The seconds with a VM, and the part of that spent in `idle` steps.
    pub life_s: f64,
    pub idle_s: f64,
    pub cpu_s: Option<f64>,
    pub memory_mib: Option<f64>,
    /// Creates from the template, which a pool can serve.
    pub creates: f64,
    pub commits: f64,
    pub uploaded_bytes: f64,
    pub puts: f64,
    pub gets: f64,
}

impl Costs {
    pub fn of(report: &Report) -> Self {
        let stage @ Stage { usage, .. } = report.main_stage();
        let each = |all: f64| ratio(all, usage.sandboxes as f64);
        let saves = || usage.saves.values();
        Self {
            life_s: each(usage.vm_s),
            idle_s: each(usage.idle_s),
            cpu_s: stage.cpu_s(),
            memory_mib: report.memory.map(|memory| memory.mib),
            creates: each(stage.succeeded(CREATE)),
            commits: each(commits(stage)),
            uploaded_bytes: each(saves().map(|it| it.uploaded_bytes as f64).sum()),
            puts: each(saves().map(|it| it.chunks as f64).sum()),
            gets: each(usage.restored_bytes as f64 / READ_BYTES),
        }
    }
}

pub fn commits(stage: &Stage) -> f64 {
    // The start of each copy in a branch is reported too.
    let copies =
        stage.usage.sandboxes as f64 - stage.succeeded(CREATE) - stage.succeeded("restore");
    COMMITS.iter().map(|(name, each)| stage.succeeded(name) * each).sum::<f64>() + copies.max(0.0)
}

/// A figure of a later run, as predicted from an earlier run and as measured.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Prediction {
    pub figure: &'static str,
    pub unit: &'static str,
    pub predicted: f64,
    pub measured: f64,
    pub error_percent: f64,
}

/// Predicts `later` from the costs in `earlier`. Of `later` the prediction uses only the load: its
/// sandboxes a second, and how long they were told to idle.
pub fn check(earlier: &Report, later: &Report) -> Vec<Prediction> {
    let (known, found, stage) = (Costs::of(earlier), Costs::of(later), later.main_stage());
    let rate = stage.effective_rate() * ratio(stage.usage.sandboxes as f64, stage.arrivals as f64);
    let life_s = known.life_s - known.idle_s + found.idle_s;
    let figures = |costs: Costs| {
        [
            ("running at once", "sandboxes", Some(rate * costs.life_s)),
            ("processors kept busy", "processors", costs.cpu_s.map(|cpu_s| rate * cpu_s)),
            ("memory in use", "MiB", costs.memory_mib.map(|mib| rate * costs.life_s * mib)),
            ("uploads", "KiB/s", Some(rate * costs.uploaded_bytes / 1024.0)),
        ]
    };
    let pairs = figures(Costs { life_s, ..known }).into_iter().zip(figures(found));
    let prediction = |((figure, unit, predicted), (.., measured)): (
        (_, _, Option<f64>),
        (_, _, Option<f64>),
    )| {
        let (predicted, measured) = (predicted?, measured.filter(|it| *it > 0.0)?);
        let error_percent = (predicted / measured - 1.0) * 100.0;
        Some(Prediction { figure, unit, predicted, measured, error_percent })
    };
    pairs.filter_map(prediction).collect()
}

impl Prediction {
    pub fn cells(&self) -> [String; 4] {
        let [predicted, measured] =
            [self.predicted, self.measured].map(|it| format!("{} {}", show::number(it), self.unit));
        [self.figure.into(), predicted, measured, format!("{:+.0}%", self.error_percent)]
    }
}
