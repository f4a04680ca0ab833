//! Measuring and summarising latencies.

use std::{
    env,
    time::{Duration, Instant},
};

use anyhow::Result;
use coppice_tests::Settings;

use crate::figure::Figure;

pub fn is_quick() -> bool {
    env::var_os("COPPICE_BENCH_QUICK").is_some_and(|flag| flag == "1")
}

/// A count or a size: the real one, or its stand-in for a quick run.
pub fn scaled<T>(real: T, quick: T) -> T {
    if is_quick() { quick } else { real }
}

/// How many samples to take: on this host, or in the lab VM, where each takes far longer.
pub fn samples(on_host: usize, in_lab: usize) -> usize {
    scaled(if Settings::get().in_lab { in_lab } else { on_host }, 1)
}

pub async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<Duration> {
    let start = Instant::now();
    work.await?;
    Ok(start.elapsed())
}

/// Our samples and the baseline's, equal in number and each sorted.
pub struct Times {
    ours: Vec<Duration>,
    baseline: Vec<Duration>,
}

impl Times {
    /// Samples the two in turn, so that noise hits both. Each goes first in half of the rounds,
    /// and an extra round before them warms both up.
    pub async fn interleave(
        rounds: usize,
        mut ours: impl AsyncFnMut() -> Result<Duration>,
        mut baseline: impl AsyncFnMut() -> Result<Duration>,
    ) -> Result<Self> {
        ours().await?;
        baseline().await?;
        let mut times = Self { ours: Vec::new(), baseline: Vec::new() };
        for round in 0..rounds {
            if round % 2 == 0 {
                times.ours.push(ours().await?);
                times.baseline.push(baseline().await?);
            } else {
                times.baseline.push(baseline().await?);
                times.ours.push(ours().await?);
            }
        }
        times.ours.sort();
        times.baseline.sort();
        Ok(times)
    }

    /// Ours and the baseline's.
    pub fn percentile(&self, percent: usize) -> [Duration; 2] {
        [&self.ours, &self.baseline].map(|times| percentile(times, percent))
    }

    pub fn figure(&self, name: &str, percent: usize) -> Figure {
        let [ours, baseline] = self.percentile(percent).map(millis);
        Figure::new(format!("{name}, p{percent}"), "ms", ours).with_baseline(baseline)
    }

    /// What Coppice adds to the baseline.
    pub fn overhead(&self, percent: usize) -> Figure {
        let [ours, baseline] = self.percentile(percent).map(millis);
        Figure::new(format!("Coppice's own, p{percent}"), "ms", ours - baseline)
    }
}

/// The nearest-rank percentile of sorted times.
pub fn percentile(times: &[Duration], percent: usize) -> Duration {
    times[(times.len() * percent).div_ceil(100) - 1]
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}
