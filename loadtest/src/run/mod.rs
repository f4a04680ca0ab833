//! The generator.
//!
//! ```text
//! warm up ─► read the idle hosts ─► stage ─► stage … ─► sweep ─► report
//! ```

mod arrival;
mod audit;
mod calls;
mod hosts;
mod monitor;
mod stage;
mod stats;
mod steps;
mod sweep;
#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicU64},
    thread::available_parallelism,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use coppice_client::{
    Client,
    api::{CreateSandbox, Sandbox, Timestamp},
};
use futures::future::BoxFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use self::monitor::ClusterMonitor;
pub use self::sweep::{Leftovers, leftovers, sweep};
use crate::{
    arrivals::Schedule,
    ramp::{self, Knee, Ramp},
    report::{Environment, FORMAT, GuestKind, Report, Size, Stage},
    scenario::Scenario,
};

/// The label on everything that a run creates. Its value is the run's id.
pub const RUN_LABEL: &str = "coppice-loadtest";
const ARRIVAL_LABEL: &str = "coppice-loadtest-arrival";
/// The first create may have to build its template.
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(1800);

pub struct Options {
    /// Goes in labels and idempotency keys, so no two runs may share it.
    pub id: String,
    pub seed: u64,
    /// A ramp, which replaces the scenario's own rate and bounds.
    pub ramp: Option<Ramp>,
    /// Ends the run early. It still removes what it made, and reports.
    pub stop: CancellationToken,
}

pub enum RunEvent<'a> {
    Activity(&'static str),
    Progress(Progress),
    Finished(&'a Stage),
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub rate: Option<f64>,
    pub planned: u64,
    pub ended: u64,
    pub failed: u64,
    pub in_flight: u64,
    /// The latency so far, of the target's operation and percentile.
    pub latency_ms: Option<f64>,
}

/// What all of a run's arrivals share.
struct Run {
    client: Client,
    scenario: Scenario,
    id: String,
    stop: CancellationToken,
    /// Numbers arrivals and idempotency keys.
    serial: AtomicU64,
    /// The arrivals that may still have a sandbox.
    open: Mutex<HashSet<u64>>,
}

/// Each request under way takes a descriptor, so this raises the process's limit on them.
pub fn run<'a>(
    client: &'a Client,
    scenario: Scenario,
    options: Options,
    on_event: &'a (dyn Fn(RunEvent) + Sync),
) -> BoxFuture<'a, Result<Report>> {
    // Boxed, the future is compiled here and not in each crate that awaits it.
    Box::pin(run_stages(client, scenario, options, on_event))
}

async fn run_stages(
    client: &Client,
    scenario: Scenario,
    options: Options,
    on_event: &(dyn Fn(RunEvent) + Sync),
) -> Result<Report> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // A run that does run out of descriptors reports it.
    _ = setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit);
    let run = Arc::new(Run {
        // A refusal that the client waited out by itself would go uncounted.
        client: client.patience(Duration::ZERO),
        scenario,
        id: options.id.clone(),
        stop: options.stop.clone(),
        serial: AtomicU64::new(1),
        open: Mutex::default(),
    });
    run.schedule(&options, options.ramp.map(|ramp| ramp.from), 0)?;
    // This also finds a wrong URL or key, before there is anything to remove.
    let monitor = run.stop.run_until_cancelled(ClusterMonitor::start(client)).await;
    let monitor = monitor.context("interrupted")??;

    let measured = run.measure(client, monitor, &options, on_event).await;
    on_event(RunEvent::Activity("removing what the run made"));
    let listed = run.leaked_sandboxes().await;
    let unswept = sweep(client, &run.id).await.err().map(|error| format!("{error:#}"));
    match (measured, unswept) {
        (Ok(report), unswept) => {
            let (unlisted, strays) = (listed.clone().err(), listed.unwrap_or_default());
            Ok(Report { strays: [report.strays, strays].concat(), unlisted, unswept, ..report })
        }
        (Err(error), None) => Err(error),
        (Err(error), Some(_)) => {
            Err(error.context(format!("`coppice loadtest clean {}` may have work to do", run.id)))
        }
    }
}

impl Run {
    async fn measure(
        self: &Arc<Self>,
        client: &Client,
        mut monitor: ClusterMonitor,
        options: &Options,
        on_event: &(dyn Fn(RunEvent) + Sync),
    ) -> Result<Report> {
        let Scenario { name, description, text, target, .. } = &self.scenario;
        on_event(RunEvent::Activity(
            "warming up with one sandbox, which may have to prepare its template",
        ));
        let first = self.warm_up(client).await?;
        on_event(RunEvent::Activity("reading what the workers use without the load"));
        let mut setting = Environment {
            vmms: first.vmm.into_iter().collect(),
            sandbox: Size {
                template: first.template,
                vcpus: first.vcpus,
                memory_mib: first.memory_mib,
                disk_mib: first.disk_mib,
                checkpoint_s: first.checkpoint_s,
            },
            generator_cpus: available_parallelism()?.get().try_into()?,
            ..Environment::default()
        };
        self.stop
            .run_until_cancelled(
                monitor.read_baseline(&mut setting, &self.scenario.sandbox.worker_labels),
            )
            .await;
        if self.stop.is_cancelled() {
            bail!("interrupted before the first arrival");
        }

        let (started_at, began, mut stages) = (Timestamp::now(), Instant::now(), Vec::new());
        let mut strays = Vec::new();
        while stages.is_empty() || !self.stop.is_cancelled() {
            let rate = options.ramp.and_then(|ramp| ramp.next(&ramp::tried(&stages, target)));
            if rate.is_none() && !stages.is_empty() {
                break;
            }
            let schedule = self.schedule(options, rate, stages.len() as u64)?;
            let began_s = began.elapsed().as_secs_f64();
            let stage = self.stage(schedule, &mut monitor, &mut setting, on_event).await;
            on_event(RunEvent::Finished(&stage));
            // A create that timed out may yet hold room that the next stage needs.
            if options.ramp.is_some()
                && stage.failed > 0
                && let Ok(found) = self.leaked_sandboxes().await
            {
                strays.extend(found);
                // If this fails, the final sweep reports it.
                _ = sweep(client, &self.id).await;
                self.stop.run_until_cancelled(monitor.wait_for_fresh_samples()).await;
            }
            stages.push(Stage { began_s, ..stage });
        }
        setting.figures = GuestKind::of(&setting.vmms);
        Ok(Report {
            format: FORMAT,
            release: env!("CARGO_PKG_VERSION").into(),
            run: self.id.clone(),
            started_at,
            url: client.url().origin().ascii_serialization(),
            scenario: name.clone(),
            description: description.clone(),
            scenario_text: text.clone(),
            seed: options.seed,
            target: target.clone(),
            knee: options.ramp.map(|_| Knee::find(&stages, target, &setting)),
            setting,
            stages,
            memory: monitor.hosts.memory(),
            interrupted: self.stop.is_cancelled(),
            strays,
            unlisted: None,
            unswept: None,
            comparison: None,
        })
    }

    fn schedule(&self, options: &Options, rate: Option<f64>, stage: u64) -> Result<Schedule> {
        let arrivals = self.scenario.arrivals.with(rate, None, options.ramp.map(|ramp| ramp.hold));
        let schedule = arrivals.schedule(options.seed.wrapping_add(stage));
        schedule.map_err(|(key, why)| anyhow!("the arrivals' {key}: {why}"))
    }

    /// Keeps the template's preparation out of the figures, and stops a run that cannot work.
    async fn warm_up(&self, client: &Client) -> Result<Sandbox> {
        self.open.lock().insert(0);
        let client = client.idempotent(format!("loadtest-{}-0", self.id));
        let made = timeout(WARM_UP_TIMEOUT, client.create_sandbox(&self.request(0))).await;
        let sandbox = made.context("the first sandbox took over 30 minutes")?;
        let sandbox = sandbox.context("creating the first sandbox")?;
        self.call_with_retry(|client| {
            let id = &sandbox.id;
            async move { client.delete_sandbox(id).await }
        })
        .await
        .map_err(|failure| anyhow!("deleting the first sandbox: {}", failure.message))?;
        Ok(sandbox)
    }

    /// The scenario's sandbox, which ends by itself should the generator be killed.
    fn request(&self, arrival: u64) -> CreateSandbox {
        let request = self.scenario.sandbox.clone().ttl_s(self.ttl_s()).retain_s(self.ttl_s());
        request.label(RUN_LABEL, &self.id).label(ARRIVAL_LABEL, arrival.to_string())
    }

    fn ttl_s(&self) -> u32 {
        let longest = self.scenario.longest_arrival().as_secs();
        longest.saturating_add(60).try_into().unwrap_or(u32::MAX)
    }
}
