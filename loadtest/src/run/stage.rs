//! One load, offered on time whatever the server does, until its last arrival has ended.

use std::{convert::Infallible, sync::Arc, time::Duration};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::TaskTracker;

use super::{News, Progress, Run, arrival, calls::Failure, tally::Tally, watch::Watch};
use crate::{
    arrivals::Schedule,
    report::{Sample, Setting, Stage, cause},
    scenario::operation,
    show::ratio,
};

const PULSE: Duration = Duration::from_millis(50);
const FIRST_INTERVAL: Duration = Duration::from_millis(500);
/// At this many, every other is dropped and the interval doubles.
const MOST_SAMPLES: usize = 400;
/// On busier hosts the load takes its time from other work, and the counters hardly show it.
const BUSIEST_AT_REST: f64 = 0.5;

/// What the arrivals of one stage share.
pub struct Load {
    pub run: Arc<Run>,
    pub tally: Mutex<Tally>,
}

impl Run {
    pub(super) async fn stage(
        self: &Arc<Self>,
        schedule: Schedule,
        watch: &mut Watch,
        setting: &mut Setting,
        tell: &(dyn Fn(News) + Sync),
    ) -> Stage {
        let (clock, own_cpu_s, began) = (watch.hosts.clock(), cpu_s(), Instant::now());
        let tally = Tally::new(&self.scenario, &schedule, began);
        let load = Arc::new(Load { run: self.clone(), tally: Mutex::new(tally) });
        let (tasks, mut samples) = (TaskTracker::new(), Vec::new());
        // A task of its own, so that neither the samples nor the progress can hold an arrival up.
        let offer = tokio::spawn(load.clone().offer(schedule.clone(), began, tasks.clone()));
        tokio::select! {
            done = offer => done.expect("offering does not panic"),
            never = load.pulse(&schedule, &tasks, tell) => match never {},
            never = sample(watch, began, &tasks, &mut samples) => match never {},
        }
        let (took_s, own_cpu_s) = (began.elapsed().as_secs_f64(), cpu_s() - own_cpu_s);
        let mut stage = Stage { took_s, samples, ..load.tally.lock().summary() };
        setting.vmms.append(&mut load.tally.lock().vmms);
        stage.cut_short = stage.completed + stage.failed < schedule.count;
        stage.generator.cpu_s = own_cpu_s;
        stage.generator.cpu_share = ratio(own_cpu_s, took_s * f64::from(setting.generator_cpus));

        tell(News::Doing("reading what the workers used"));
        if self.stop.run_until_cancelled(watch.settle()).await == Some(true) {
            let idle = setting.fleet.as_ref().and_then(|fleet| fleet.idle_cpu_share);
            let idle = idle.filter(|share| *share <= BUSIEST_AT_REST);
            let own = if setting.generator_on_a_worker { own_cpu_s } else { 0.0 };
            let used = watch.hosts.since(&clock).zip(idle);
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
            let mut tally = self.tally.lock();
            tally.stage.arrivals += 1;
            if (tasks.len() as u64) < scenario.in_flight {
                tasks.spawn(arrival::arrive(self.clone(), due));
            } else {
                let why = format!("{} arrivals were under way already", scenario.in_flight);
                tally.error(&Failure::new(cause::SHED, why).during(operation::CREATE));
                tally.stage.failed += 1;
            }
        }
        tasks.close();
        tasks.wait().await;
    }

    /// Notes how late timers are, also while no arrival is due, and tells the progress.
    async fn pulse(
        &self,
        schedule: &Schedule,
        tasks: &TaskTracker,
        tell: &(dyn Fn(News) + Sync),
    ) -> Infallible {
        loop {
            let progress = {
                let tally = self.tally.lock();
                Progress {
                    rate: schedule.rate,
                    planned: schedule.count,
                    ended: tally.stage.completed + tally.stage.failed,
                    failed: tally.stage.failed,
                    in_flight: tasks.len() as u64,
                    latency_ms: tally.latency_ms(&self.run.scenario.target),
                }
            };
            tell(News::Progress(progress));
            for _ in 0..4 {
                let due = Instant::now() + PULSE;
                sleep_until(due).await;
                self.tally.lock().late(due);
            }
        }
    }
}

async fn sample(
    watch: &mut Watch,
    began: Instant,
    tasks: &TaskTracker,
    samples: &mut Vec<Sample>,
) -> Infallible {
    let mut interval = FIRST_INTERVAL;
    loop {
        let sample = watch.look().await;
        let (at_s, in_flight) = (began.elapsed().as_secs_f64(), tasks.len() as u64);
        samples.push(Sample { at_s, in_flight, ..sample });
        if samples.len() == MOST_SAMPLES {
            *samples = samples.iter().copied().step_by(2).collect();
            interval *= 2;
        }
        sleep(interval).await;
    }
}

/// Of this process.
fn cpu_s() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_SELF);
    usage.map_or(0.0, |it| (it.user_time() + it.system_time()).num_microseconds() as f64 / 1e6)
}
