//! Sizes a fleet from a report and a goal, showing the arithmetic of each step.

mod costs;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use coppice_proto::limits;
use serde::Serialize;

pub use self::costs::{Costs, Prediction, check};
use crate::{
    ramp::Resource,
    report::{GuestKind, Overcommit, Report},
    scenario::operation::CREATE,
    show::{bytes, counted, mebibytes, number as n, percent, ratio, seconds, whole},
};

const DAY_S: f64 = 86_400.0;
const MIB: f64 = 1_048_576.0;
/// A worker's own defaults, with a current VMM.
const OVERCOMMIT: Overcommit = Overcommit { cpu: 32.0, memory: 4.0, disk: 8.0 };
/// A worker begins to give up its pool when less than this share of its memory is free, which is
/// 1¼ of its reserve on a host of 4 GiB or more.
const PRESSURE_SHARE: f64 = 1.25 / 16.0;
/// A deleted sandbox stays on record this long.
const DELETED_S: f64 = 3600.0;
/// The budget for one record in a scheduler's memory.
const RECORD_BYTES: f64 = 2048.0;
/// Until an unused object is deleted: up to a round of collection, the grace, and another round.
const COLLECTION_S: f64 = 1800.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Goal {
    pub per_day: f64,
    /// The peak rate divided by the daily mean.
    pub peak: f64,
    /// How long a sandbox has a VM. The default is the report's.
    pub lifetime_s: Option<f64>,
    pub host_cpus: u32,
    pub host_memory_mib: u32,
    pub host_disk_mib: Option<u32>,
    /// The share of a host that the peak may take.
    pub utilisation: f64,
    /// The CPUs that a sandbox's own work keeps busy, beyond the scenario's.
    pub sandbox_cpus: f64,
    /// How long a snapshot is kept. The default is the sandbox's lifetime.
    pub keep_s: Option<f64>,
    /// What the schedulers are known to commit in a second.
    pub commits_per_s: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Plan {
    pub figures: GuestKind,
    /// The number of workers, including one spare.
    pub workers: u64,
    /// The resource that needs the most workers.
    pub bound_by: &'static str,
    pub pool: u64,
    /// The schedulers' commit rate divided by what the peak needs. It is a lower bound, unless the
    /// goal gives the rate.
    pub scheduler_headroom: f64,
    pub bucket_bytes_per_day: f64,
    pub bucket_bytes: f64,
    pub bucket_requests_per_s: f64,
    pub lines: Vec<Line>,
    pub cautions: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Line {
    pub part: &'static str,
    pub what: &'static str,
    pub result: String,
    pub arithmetic: String,
}

/// Builds a plan, one section at a time.
struct PlanBuilder<'a> {
    report: &'a Report,
    goal: Goal,
    costs: Costs,
    /// Sandboxes a second, at the peak.
    rate: f64,
    life_s: f64,
    part: &'static str,
    plan: Plan,
}

impl Plan {
    pub fn new(report: &Report, goal: Goal) -> Result<Self> {
        ensure!(
            report.main_stage().completed > 0,
            "none of its arrivals completed, so it has no costs"
        );
        let costs = Costs::of(report);
        let mut builder = PlanBuilder {
            report,
            goal,
            costs,
            rate: goal.per_day / DAY_S * goal.peak,
            life_s: goal.lifetime_s.unwrap_or(costs.life_s),
            part: "Load",
            plan: Self { figures: report.setting.figures, ..Self::default() },
        };
        builder.warnings();
        let most = builder.load();
        builder.pool();
        builder.workers(most);
        builder.schedulers(most);
        builder.bucket();
        Ok(builder.plan)
    }
}

/// Adds three standard deviations, which Poisson arrivals exceed about one time in 700.
fn with_headroom(mean: f64) -> f64 {
    (mean + 3.0 * mean.sqrt()).ceil()
}

/// How many VMs fit in `room`, with three standard deviations to spare for bursts that coincide.
fn vms_that_fit(mean: f64, deviation: f64, room: f64) -> f64 {
    // The condition is a quadratic in the square root of that number.
    let spread = 3.0 * deviation;
    (((spread * spread + 4.0 * mean * room).sqrt() - spread) / (2.0 * mean)).powi(2)
}

impl PlanBuilder<'_> {
    fn line(&mut self, what: &'static str, result: String, arithmetic: String) {
        self.plan.lines.push(Line { part: self.part, what, result, arithmetic });
    }

    /// Returns the most sandboxes that run at once.
    fn load(&mut self) -> f64 {
        let (Goal { per_day, peak, .. }, rate) = (self.goal, self.rate);
        let (mean, life) = (rate * self.life_s, n(self.life_s));
        let sum = format!("{} a day ÷ 86,400 s × {}", n(per_day), n(peak));
        self.line("peak rate", format!("{}/s", n(rate)), sum);
        self.line("running at once", n(mean), format!("{}/s × {life} s", n(rate)));
        self.line(
            "with room for chance",
            n(with_headroom(mean)),
            format!("{0} + 3 × √{0}", n(mean)),
        );
        with_headroom(mean)
    }

    fn pool(&mut self) {
        self.part = "Pool";
        let refill_s =
            self.report.main_stage().operation(CREATE).map_or(0.0, |it| it.p99_ms / 1000.0);
        let creates = self.rate * self.costs.creates;
        let (taken, pool) = (creates * refill_s, with_headroom(creates * refill_s));
        let sum = format!("{} creates/s × {} s, the p99 of a create", n(creates), n(refill_s));
        self.line("taken during a refill", n(taken), sum);
        self.line("pool", n(pool), format!("{0} + 3 × √{0}", n(taken)));
        self.plan.pool = whole(pool);
        if pool > f64::from(*limits::POOL_TARGET.end()) {
            self.plan.cautions.push("That pool is larger than a pool may be.".into());
        }
    }

    fn workers(&mut self, most: f64) {
        self.part = "Workers";
        let Self { report, goal, costs, rate, .. } = *self;
        let (size, vms) = (&report.setting.sandbox, most + self.plan.pool as f64);
        let (cpus, memory) = (f64::from(goal.host_cpus), f64::from(goal.host_memory_mib));
        let (share, used) = (goal.utilisation, percent(goal.utilisation));
        let offer =
            report.setting.fleet.as_ref().and_then(|it| it.overcommit).unwrap_or(OVERCOMMIT);
        self.line("VMs", n(vms), format!("{} running + {} pooled", n(most), n(vms - most)));

        let mut needs = Vec::new();
        let (cpu_s, own) = (costs.cpu_s.unwrap_or(0.0), goal.sandbox_cpus);
        if costs.cpu_s.is_some() || own > 0.0 {
            let busy = format!("{}/s × {} s + {} × {}", n(rate), n(cpu_s), n(most), n(own));
            let sum = format!("({busy}) ÷ ({cpus} processors × {used})");
            needs.push(("processor time", (rate * cpu_s + most * own) / (cpus * share), sum));
        }
        if let Some(each) = self.knee_per_cpu() {
            let sum = format!("{}/s ÷ ({}/s a processor × {cpus})", n(rate), n(each));
            needs.push(("the knee", rate / (each * cpus), sum));
        }
        let each = costs.memory_mib.unwrap_or(size.memory_mib.into());
        let sum = format!("{} × {} ÷ ({} × {used})", n(vms), mebibytes(each), mebibytes(memory));
        needs.push(("memory in use", vms * each / (memory * share), sum));
        if let Some(deviation) = report.memory.map(|it| it.deviation_mib).filter(|it| *it > 0.0) {
            let fit = vms_that_fit(each, deviation, memory * (1.0 - PRESSURE_SHARE));
            let [each, deviation, memory] = [each, deviation, memory].map(mebibytes);
            let sum = format!(
                "{} ÷ N, where N × {each} + 3 × √N × {deviation} = {memory} × {}, so N = {}",
                n(vms),
                percent(1.0 - PRESSURE_SHARE),
                n(fit)
            );
            needs.push(("memory in bursts", vms / fit, sum));
        }
        let (size_mib, disk_mib) = (f64::from(size.memory_mib), f64::from(size.disk_mib));
        let disk = goal.host_disk_mib.map(f64::from);
        for (what, each, has, factor, show) in [
            ("vCPUs on offer", size.vcpus.into(), Some(cpus), offer.cpu, n as fn(f64) -> String),
            ("memory on offer", size_mib, Some(memory), offer.memory, mebibytes),
            ("disk on offer", disk_mib + size_mib, disk, offer.disk, mebibytes),
        ] {
            let Some(has) = has.filter(|_| factor > 0.0) else { continue };
            let sum =
                format!("{} × {} ÷ ({} × {} overcommit)", n(vms), show(each), show(has), n(factor));
            needs.push((what, vms * each / (has * factor), sum));
        }

        let mut greatest = 0.0;
        for (what, need, sum) in needs {
            self.line(what, n(need), sum);
            if need > greatest {
                (greatest, self.plan.bound_by) = (need, what);
            }
        }
        self.plan.workers = whole(greatest.ceil() + 1.0);
        let sum = format!("{} for {}, rounded up, + 1 spare", n(greatest), self.plan.bound_by);
        self.line("workers", n(self.plan.workers as f64), sum);
    }

    /// Sandboxes per second per CPU at the knee. `None` unless CPU was the limit.
    fn knee_per_cpu(&self) -> Option<f64> {
        let knee = self.report.knee.as_ref()?;
        let held = knee.held.filter(|_| {
            knee.limit.as_ref().is_some_and(|limit| limit.resource == Some(Resource::HostCpu))
        })?;
        let setting = &self.report.setting;
        let cpus = setting.fleet.as_ref()?.eligible_cpus.map(f64::from).or(setting.cpus())?;
        Some(ratio(held, self.costs.creates * cpus)).filter(|it| *it > 0.0)
    }

    fn schedulers(&mut self, most: f64) {
        self.part = "Schedulers";
        let (rate, each) = (self.rate, self.costs.commits);
        let sum = format!("{}/s × {} for a sandbox", n(rate), n(each));
        self.line("commits", format!("{}/s", n(rate * each)), sum);
        let stage = self.report.main_stage();
        let (can, source, floor) = match self.goal.commits_per_s {
            Some(can) => (can, "as given", ""),
            None => (ratio(costs::commits(stage), stage.took_s), "seen in the run", "≥ "),
        };
        let headroom = ratio(can, rate * each);
        let sum = format!("{}/s {source} ÷ {}/s", n(can), n(rate * each));
        let is_known = floor.is_empty() || headroom >= 1.0;
        let result = if is_known { format!("{floor}{}×", n(headroom)) } else { "unknown".into() };
        self.line("headroom", result, sum);
        self.plan.scheduler_headroom = headroom;
        let sum = format!("({} running + {}/s × 3,600 s deleted) × 2 KiB", n(most), n(rate));
        self.line("memory for records", bytes((most + rate * DELETED_S) * RECORD_BYTES), sum);
        if headroom < 1.0 {
            self.plan.cautions.push(match self.goal.commits_per_s {
                Some(_) => "The schedulers cannot carry this peak. Split it among clusters.".into(),
                None => "The run did not show that the schedulers can carry this peak. Measure \
                         them, and give --commits-per-s."
                    .into(),
            });
        }
    }

    fn bucket(&mut self) {
        self.part = "Bucket";
        let Self { goal, costs, rate, .. } = *self;
        let (daily, kept_s) =
            (goal.per_day * costs.uploaded_bytes, goal.keep_s.unwrap_or(self.life_s));
        let sum = format!("{} a day × {}", n(goal.per_day), bytes(costs.uploaded_bytes));
        self.line("growth", format!("{}/day", bytes(daily)), sum);
        // What is kept for less than a day follows the peak, and cannot pass a day's growth.
        let days = (kept_s + COLLECTION_S) / DAY_S;
        let factor = goal.peak.min(1.0 / days).max(1.0);
        let span = format!("({} kept + 30 min to collect)", seconds(kept_s));
        let sum = format!("{}/day × {span} × {} for the peak", bytes(daily), n(factor));
        self.line("levels off at", bytes(daily * days * factor), sum);
        let sum = format!("{}/s × {}", n(rate), mebibytes(costs.uploaded_bytes / MIB));
        self.line("uploads", format!("{}/s", bytes(rate * costs.uploaded_bytes)), sum);
        let sum = format!("{}/s × {} for a sandbox, of up to 4 MiB each", n(rate), n(costs.puts));
        self.line("PUT, and later DELETE", format!("{}/s", n(rate * costs.puts)), sum);
        let sum = format!(
            "{}/s × {} reads of 64 KiB, if all that changed is read back",
            n(rate),
            n(costs.gets)
        );
        self.line("GET", format!("{}/s", n(rate * costs.gets)), sum);
        self.plan.bucket_bytes_per_day = daily;
        self.plan.bucket_bytes = daily * days * factor;
        self.plan.bucket_requests_per_s = rate * (2.0 * costs.puts + costs.gets);
    }

    fn warnings(&mut self) {
        let Self { report, goal, costs, .. } = *self;
        let (setting, stage) = (&report.setting, report.main_stage());
        let few =
            format!("The costs are the means of only {}.", counted(stage.completed, "arrival"));
        let longer = format!(
            "The run's sandboxes lived {}. What they would do in the rest of {} is not counted: \
             give --sandbox-cpus, and expect more memory.",
            seconds(costs.life_s),
            seconds(self.life_s)
        );
        let all = [
            (setting.figures != GuestKind::Real, setting.figures.warning().unwrap_or_default()),
            (
                !stage.holds(&report.target),
                "The run missed its target, so its costs are those of overload.",
            ),
            (
                stage.cut_short,
                "The run was interrupted, so its sandboxes' lives and costs are too small.",
            ),
            (stage.completed < 100, &few),
            (
                costs.cpu_s.is_none(),
                "Processor time was not measured, so more workers may be needed.",
            ),
            (
                costs.memory_mib.is_none(),
                "Memory was not measured, so each VM counts at its full size.",
            ),
            (self.life_s > 2.0 * costs.life_s && goal.sandbox_cpus == 0.0, &longer),
            (
                goal.host_disk_mib.is_none(),
                "The workers' disks are not counted without --host-disk.",
            ),
            (
                setting.pool > 0,
                "A pool served the run's creates, so a refill takes longer than they did.",
            ),
            (setting.sandbox.checkpoint_s.is_some(), "Checkpoints are not counted."),
            (costs.puts == 0.0, "The scenario took no snapshot, so the bucket's figures are zero."),
        ];
        self.plan.cautions = all.iter().filter(|it| it.0).map(|it| it.1.to_owned()).collect();
    }
}
