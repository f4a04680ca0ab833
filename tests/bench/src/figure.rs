//! What a benchmark finds, and whether that meets its target.

use std::fmt;

/// The figures of one benchmark, and how they were taken.
pub struct Measurement {
    pub method: String,
    pub figures: Vec<Figure>,
}

pub struct Figure {
    pub name: String,
    pub unit: &'static str,
    pub ours: f64,
    pub baseline: Option<f64>,
    /// A figure without a target is only informational.
    pub target: Option<Target>,
}

#[derive(Clone, Copy)]
pub enum Target {
    RatioAtMost(f64),
    RatioAtLeast(f64),
    RatioUnder(f64),
    /// An upper limit on our own figure, in its unit.
    Under(f64),
    /// An upper limit on our figure minus the baseline, in their unit.
    ExcessUnder(f64),
}

impl Figure {
    pub fn new(name: impl Into<String>, unit: &'static str, ours: f64) -> Self {
        Self { name: name.into(), unit, ours, baseline: None, target: None }
    }

    pub fn with_baseline(self, baseline: f64) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    pub fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    pub fn ratio(&self) -> Option<f64> {
        self.baseline.map(|baseline| self.ours / baseline)
    }

    pub fn met(&self) -> Option<bool> {
        Some(match self.target? {
            Target::RatioAtMost(limit) => self.ratio()? <= limit,
            Target::RatioAtLeast(limit) => self.ratio()? >= limit,
            Target::RatioUnder(limit) => self.ratio()? < limit,
            Target::Under(limit) => self.ours < limit,
            Target::ExcessUnder(limit) => self.ours - self.baseline? < limit,
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RatioAtMost(limit) => write!(f, "ratio <= {limit}"),
            Self::RatioAtLeast(limit) => write!(f, "ratio >= {limit}"),
            Self::RatioUnder(limit) => write!(f, "ratio < {limit}"),
            Self::Under(limit) => write!(f, "ours < {limit}"),
            Self::ExcessUnder(limit) => write!(f, "growth < {limit}"),
        }
    }
}

pub const MIB: u64 = 1 << 20;

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}
