//! Runs seeds, each in a process of its own, and sums them up.

use std::{
    env,
    num::NonZero,
    ops::Range,
    process::{Command, ExitStatus},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use parking_lot::Mutex;

use crate::{
    history::{BROKEN, CoveragePoint, REACHED},
    plant::PlantedBug,
};

/// A campaign this long must reach every [`CoveragePoint`].
const FULL_COVERAGE_SEEDS: u64 = 100;
const FAILURE_TAIL_LINES: usize = 60;

pub struct Campaign {
    pub plant: Option<PlantedBug>,
    pub keep_going: bool,
}

struct Run {
    seed: u64,
    history: String,
    status: ExitStatus,
}

struct Summary {
    left: Range<u64>,
    /// How many runs reached each.
    coverage: Vec<(CoveragePoint, u64)>,
    failures: Vec<Run>,
}

impl Campaign {
    pub fn replay(&self, seed: u64) -> Result<()> {
        let run = self.run_one(seed)?;
        print!("{}", run.history);
        ensure!(run.status.success(), "seed {seed} failed: {}", run.verdict());
        Ok(())
    }

    pub fn run(&self, seeds: Range<u64>) -> Result<()> {
        let (start, count) = (Instant::now(), seeds.end - seeds.start);
        let coverage = CoveragePoint::value_variants().iter().map(|&point| (point, 0)).collect();
        let summary = Mutex::new(Summary { left: seeds, coverage, failures: Vec::new() });
        thread::scope(|scope| {
            let cores = thread::available_parallelism().map_or(1, NonZero::get);
            let threads: Vec<_> = (0..cores).map(|_| scope.spawn(|| self.work(&summary))).collect();
            threads.into_iter().try_for_each(|it| it.join().expect("running a seed cannot panic"))
        })?;

        let Summary { coverage, mut failures, .. } = summary.into_inner();
        failures.sort_by_key(|run| run.seed);
        if let Some(first) = failures.first() {
            let lines: Vec<_> = first.history.lines().collect();
            println!("{}\n", lines[lines.len().saturating_sub(FAILURE_TAIL_LINES)..].join("\n"));
            failures.iter().for_each(|run| println!("seed {}: {}", run.seed, run.verdict()));
            let repeat = self.arguments(first.seed).join(" ");
            bail!(
                "seed {} failed; for its whole history, cargo xtask simulate {repeat}",
                first.seed
            );
        }
        coverage.iter().for_each(|(point, runs)| println!("{runs:6} reached {point:?}"));
        println!("{count} seeds kept every promise, in {:.0?}", start.elapsed());
        let missed = Vec::from_iter(coverage.iter().filter(|it| it.1 == 0).map(|it| it.0));
        ensure!(
            count < FULL_COVERAGE_SEEDS || missed.is_empty(),
            "but none of them reached {missed:?}"
        );
        Ok(())
    }

    fn work(&self, summary: &Mutex<Summary>) -> Result<()> {
        let next = || {
            let mut summary = summary.lock();
            let goes_on = self.keep_going || summary.failures.is_empty();
            summary.left.next().filter(|_| goes_on)
        };
        while let Some(seed) = next() {
            let run = self.run_one(seed)?;
            let mut summary = summary.lock();
            for (point, runs) in &mut summary.coverage {
                *runs += u64::from(run.history.contains(&format!("\n{REACHED}{point:?}\n")));
            }
            summary.failures.extend(Some(run).filter(|run| !run.status.success()));
        }
        Ok(())
    }

    fn run_one(&self, seed: u64) -> Result<Run> {
        // Prefer tmpfs, where a sync costs nothing.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        let mut command = Command::new(env::current_exe()?);
        command.args(self.arguments(seed)).arg("--inside").arg(dir.path());
        let output = command.output().with_context(|| format!("starting seed {seed}"))?;
        let history = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
        Ok(Run { seed, history, status: output.status })
    }

    fn arguments(&self, seed: u64) -> Vec<String> {
        let plant = self.plant.and_then(|plant| plant.to_possible_value());
        let plant = plant.map(|plant| format!("--plant={}", plant.get_name()));
        ["--seed".into(), seed.to_string()].into_iter().chain(plant).collect()
    }
}

impl Run {
    fn verdict(&self) -> String {
        match self.history.split_once(&format!("\n{BROKEN}")) {
            Some((_, how)) => format!("it broke {}", how.trim_end()),
            None => format!("it hung or crashed ({})", self.status),
        }
    }
}
