//! `loadtest plan` and `loadtest check`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use coppice_loadtest::{
    plan::{self, Goal, Plan, Prediction},
    report::Report,
    show::{bytes, count, counted, number},
};

use super::{files, summary, within};
use crate::{
    output::{self, Format, line},
    units::{mebibytes, seconds},
};

#[derive(clap::Args)]
pub struct Request {
    /// A report's directory, or its JSON
    report: PathBuf,
    /// Sandboxes per day, such as 5M or 20k
    #[arg(long, value_name = "N", value_parser = amount)]
    per_day: f64,
    /// The ratio of the peak rate to the daily mean
    #[arg(long, value_name = "FACTOR", default_value_t = 2.0, value_parser = within(1.0..=1000.0))]
    peak: f64,
    /// How long each sandbox has a VM [default: as in the report]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    lifetime: Option<u32>,
    /// The number of CPUs per worker, each assumed to be as fast as those in the report
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    host_cpus: u32,
    /// The memory per worker, such as 256G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    host_memory: u32,
    /// The size of the filesystem that holds each worker's data directory
    #[arg(long, value_name = "SIZE", value_parser = size)]
    host_disk: Option<u32>,
    /// The maximum utilisation of a host at peak load
    #[arg(long, value_name = "PERCENT", default_value_t = 70.0, value_parser = within(1.0..=100.0))]
    utilisation: f64,
    /// The number of CPUs that each sandbox's own workload uses, such as 0.05
    #[arg(long, value_name = "N", default_value_t = 0.0, value_parser = within(0.0..=32.0))]
    sandbox_cpus: f64,
    /// How long snapshots are kept [default: the lifetime]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    keep: Option<u32>,
    /// The commits per second that your schedulers can sustain [default: the rate in the report]
    #[arg(long, value_name = "N", value_parser = amount)]
    commits_per_s: Option<f64>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Check {
    /// The report whose costs the prediction is based on
    earlier: PathBuf,
    /// A report of the same work at another rate, or with other idle times
    later: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Request {
    pub fn run(self) -> Result<()> {
        let report = files::report(&self.report)?;
        let size = &report.setting.sandbox;
        ensure!(size.memory_mib <= self.host_memory, "--host-memory is less than one sandbox's");
        let goal = Goal {
            per_day: self.per_day,
            peak: self.peak,
            lifetime_s: self.lifetime.map(f64::from),
            host_cpus: self.host_cpus,
            host_memory_mib: self.host_memory,
            host_disk_mib: self.host_disk,
            utilisation: self.utilisation / 100.0,
            sandbox_cpus: self.sandbox_cpus,
            keep_s: self.keep.map(f64::from),
            commits_per_s: self.commits_per_s,
        };
        let plan = Plan::new(&report, goal).with_context(|| self.report.display().to_string())?;
        if self.format.json {
            return output::json(&plan);
        }
        let mark =
            plan.figures.mark().map(|mark| format!(", from {mark} figures")).unwrap_or_default();
        let workers = counted(plan.workers, "worker");
        line(format!("{workers} with the spare, and a pool of {}{mark}", count(plan.pool)))?;
        let (daily, requests) =
            (bytes(plan.bucket_bytes_per_day), number(plan.bucket_requests_per_s));
        line(format!(
            "The bucket takes {daily} a day, and {requests} requests a second at the peak"
        ))?;
        line(format!("Measured on {}: {}", report.setting.vmm(), report.setting.hardware()))?;
        line(format!("The sandbox: {size}"))?;
        let mut part = "";
        let rows = plan.lines.into_iter().map(|it| {
            let is_first = std::mem::replace(&mut part, it.part) != it.part;
            [if is_first { it.part } else { "" }.into(), it.what.into(), it.result, it.arithmetic]
        });
        summary::table(["PART", "FIGURE", "RESULT", "ARITHMETIC"], rows.collect())?;
        line("")?;
        plan.cautions.iter().try_for_each(line)
    }
}

impl Check {
    pub fn run(self) -> Result<()> {
        let (earlier, later) = (files::report(&self.earlier)?, files::report(&self.later)?);
        for (path, report) in [(&self.earlier, &earlier), (&self.later, &later)] {
            ensure!(
                report.main_stage().completed > 0,
                "no arrival completed in {}",
                path.display()
            );
            ensure!(
                !report.main_stage().cut_short,
                "the run in {} was interrupted",
                path.display()
            );
        }
        let steps = |it: &Report| {
            Vec::from_iter(it.main_stage().operations.iter().map(|it| it.name.clone()))
        };
        ensure!(steps(&earlier) == steps(&later), "the two did not time the same operations");
        later.setting.figures.warning().into_iter().for_each(output::note);
        let header = ["FIGURE", "PREDICTED", "MEASURED", "ERROR"];
        self.format.table(&plan::check(&earlier, &later), header, Prediction::cells)
    }
}

fn amount(text: &str) -> Result<f64, String> {
    let (digits, scale) = match text.char_indices().last() {
        Some((at, 'k' | 'K')) => (&text[..at], 1e3),
        Some((at, 'm' | 'M')) => (&text[..at], 1e6),
        _ => (text, 1.0),
    };
    let amount = digits.parse().map(|number: f64| number * scale).ok();
    let expected = "expected a number from 1 to 1e12, such as 5000, 20k or 5M";
    amount.filter(|amount| (1.0..=1e12).contains(amount)).ok_or_else(|| expected.into())
}

fn size(text: &str) -> Result<u32, String> {
    Some(mebibytes(text)?).filter(|mib| *mib > 0).ok_or_else(|| "it must be more than 0".into())
}
