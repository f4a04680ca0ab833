//! Runs one stage. Arrivals start on schedule whatever the server does, and the stage ends with its
//! last arrival.

use std::{convert::Infallible, sync::Arc, time::Duration};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::TaskTracker;

use super::{
    Progress, Run, RunEvent, arrival, calls::Failure, monitor::ClusterMonitor, stats::StageStats,
};
use crate::{
    arrivals::Schedule,
    report::{Environment, Sample, Stage, cause},
    scenario::operation,
    show::ratio,
};

const TIMER_CHECK_INTERVAL: Duration = Duration::from_millis(50);
const FIRST_INTERVAL: Duration = Duration::from_millis(500);
/// At this many samples, every other one is dropped and the interval doubles.
const MAX_SAMPLES: usize = 400;
/// On busier hosts the load takes its time from other work, and the counters hardly show it.
const MAX_IDLE_CPU_SHARE: f64 = 0.5;

/// What the arrivals of one stage share.
pub struct Load {
    pub run: Arc<Run>,
    pub stats: Mutex<StageStats>,
}

impl Run {
    pub(super) async fn stage(
        self: &Arc<Self>,
        schedule: Schedule,
        monitor: &mut ClusterMonitor,
        setting: &mut Environment,
        on_event: &(dyn Fn(RunEvent) + Sync),
    ) -> Stage {
        let (clock, own_cpu_s, began) = (monitor.hosts.clock(), cpu_s(), Instant::now());
        let stats = StageStats::new(&self.scenario, &schedule, began);
        let load = Arc::new(Load { run: self.clone(), stats: Mutex::new(stats) });
        let (tasks, mut samples) = (TaskTracker::new(), Vec::new());
        // A task of its own, so that neither the samples nor the progress can hold an arrival up.
        let offer = tokio::spawn(load.clone().offer(schedule.clone(), began, tasks.clone()));
        tokio::select! {
            done = offer => done.expect("offering does not panic"),
            never = load.report_progress(&schedule, &tasks, on_event) => match never {},
            never = sample(monitor, began, &tasks, &mut samples) => match never {},
        }
        let (took_s, own_cpu_s) = (began.elapsed().as_secs_f64(), cpu_s() - own_cpu_s);
        let mut stage = Stage { took_s, samples, ..load.stats.lock().summary() };
        setting.vmms.append(&mut load.stats.lock().vmms);
        stage.cut_short = stage.completed + stage.failed < schedule.count;
        stage.generator.cpu_s = own_cpu_s;
        stage.generator.cpu_share = ratio(own_cpu_s, took_s * f64::from(setting.generator_cpus));

        on_event(RunEvent::Activity("reading what the workers used"));
        if self.stop.run_until_cancelled(monitor.wait_for_fresh_samples()).await == Some(true) {
            let idle = setting.fleet.as_ref().and_then(|fleet| fleet.idle_cpu_share);
            let idle = idle.filter(|share| *share <= MAX_IDLE_CPU_SHARE);
            let own = if setting.generator_on_a_worker { own_cpu_s } else { 0.0 };
            let used = monitor.hosts.since(&clock).zip(idle);
            let used = used.map(|((busy_s, all_s), idle)| busy_s - all_s * idle - own);
            stage.usage.cpu_s = used.filter(|seconds| *seconds > 0.0);
        }
        stage
    }
}

impl Load {
    async fn offer(self: Arc<Self>, schedule: Schedule, began: Instant, tasks: TaskTracker) {
        let Run { stop, scenario, .. } = &*self.run;
        for due in schedule.map(|time| began + time) {
            if due > Instant::now() {
                stop.run_until_cancelled(sleep_until(due)).await;
            }
            if stop.is_cancelled() {
                break;
            }
            let mut stats = self.stats.lock();
            stats.stage.arrivals += 1;
            if (tasks.len() as u64) < scenario.in_flight {
                tasks.spawn(arrival::arrive(self.clone(), due));
            } else {
                let why = format!("{} arrivals were under way already", scenario.in_flight);
                stats.error(&Failure::new(cause::SHED, why).during(operation::CREATE));
                stats.stage.failed += 1;
            }
        }
        tasks.close();
        tasks.wait().await;
    }

    /// Notes how late timers are, also while no arrival is due, and tells the progress.
    async fn report_progress(
        &self,
        schedule: &Schedule,
        tasks: &TaskTracker,
        on_event: &(dyn Fn(RunEvent) + Sync),
    ) -> Infallible {
        loop {
            let progress = {
                let stats = self.stats.lock();
                Progress {
                    rate: schedule.rate,
                    planned: schedule.count,
                    ended: stats.stage.completed + stats.stage.failed,
                    failed: stats.stage.failed,
                    in_flight: tasks.len() as u64,
                    latency_ms: stats.latency_ms(&self.run.scenario.target),
                }
            };
            on_event(RunEvent::Progress(progress));
            for _ in 0..4 {
                let due = Instant::now() + TIMER_CHECK_INTERVAL;
                sleep_until(due).await;
                self.stats.lock().late(due);
            }
        }
    }
}

async fn sample(
    monitor: &mut ClusterMonitor,
    began: Instant,
    tasks: &TaskTracker,
    samples: &mut Vec<Sample>,
) -> Infallible {
    let mut interval = FIRST_INTERVAL;
    loop {
        let sample = monitor.take_sample().await;
        let (at_s, in_flight) = (began.elapsed().as_secs_f64(), tasks.len() as u64);
        samples.push(Sample { at_s, in_flight, ..sample });
        if samples.len() == MAX_SAMPLES {
            *samples = samples.iter().copied().step_by(2).collect();
            interval *= 2;
        }
        sleep(interval).await;
    }
}

/// The CPU time of this process.
fn cpu_s() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_SELF);
    usage.map_or(0.0, |it| (it.user_time() + it.system_time()).num_microseconds() as f64 / 1e6)
}
