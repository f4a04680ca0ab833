//! The generator.
//!
//! ```text
//! warm up ─► read the idle hosts ─► stage ─► stage … ─► sweep ─► report
//! ```

mod arrival;
mod audit;
mod calls;
mod hosts;
mod stage;
mod steps;
mod sweep;
mod tally;
#[cfg(test)]
mod tests;
mod watch;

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
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

pub use self::sweep::{Leftovers, leftovers, sweep};
use self::watch::Watch;
use crate::{
    arrivals::Schedule,
    ramp::{self, Knee, Ramp},
    report::{FORMAT, Figures, Report, Setting, Size, Stage},
    scenario::Scenario,
};

/// On all that a run makes, with the run's id.
pub const RUN_LABEL: &str = "coppice-loadtest";
const ARRIVAL_LABEL: &str = "coppice-loadtest-arrival";
/// The first create may have to build its template.
const WARM_UP: Duration = Duration::from_secs(1800);

pub struct Options {
    /// Goes in labels and idempotency keys, so no two runs may share it.
    pub id: String,
    pub seed: u64,
    /// In place of the scenario's own rate and bounds.
    pub ramp: Option<Ramp>,
    /// Ends the run early. It still removes what it made, and reports.
    pub stop: CancellationToken,
}

pub enum News<'a> {
    Doing(&'static str),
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
    /// So far, in the target's terms.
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
pub async fn run(
    client: &Client,
    scenario: Scenario,
    options: Options,
    tell: &(dyn Fn(News) + Sync),
) -> Result<Report> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // A run that does go short of them says so.
    _ = setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files);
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
    let watch = run.stop.run_until_cancelled(Watch::start(client)).await;
    let watch = watch.context("interrupted")??;

    let measured = run.measure(client, watch, &options, tell).await;
    tell(News::Doing("removing what the run made"));
    let listed = run.strays().await;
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
        mut watch: Watch,
        options: &Options,
        tell: &(dyn Fn(News) + Sync),
    ) -> Result<Report> {
        let Scenario { name, description, text, target, .. } = &self.scenario;
        tell(News::Doing("warming up with one sandbox, which may have to prepare its template"));
        let first = self.warm_up(client).await?;
        tell(News::Doing("reading what the workers use without the load"));
        let mut setting = Setting {
            vmms: first.vmm.into_iter().collect(),
            sandbox: Size {
                template: first.template,
                vcpus: first.vcpus,
                memory_mib: first.memory_mib,
                disk_mib: first.disk_mib,
                checkpoint_s: first.checkpoint_s,
            },
            generator_cpus: available_parallelism()?.get().try_into()?,
            ..Setting::default()
        };
        self.stop
            .run_until_cancelled(watch.survey(&mut setting, &self.scenario.sandbox.worker_labels))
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
            let stage = self.stage(schedule, &mut watch, &mut setting, tell).await;
            tell(News::Finished(&stage));
            // A create that timed out may yet hold room that the next stage needs.
            if options.ramp.is_some()
                && stage.failed > 0
                && let Ok(found) = self.strays().await
            {
                strays.extend(found);
                // The last sweep says so if this cannot be done.
                _ = sweep(client, &self.id).await;
                self.stop.run_until_cancelled(watch.settle()).await;
            }
            stages.push(Stage { began_s, ..stage });
        }
        setting.figures = Figures::of(&setting.vmms);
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
            memory: watch.hosts.memory(),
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
        let made = timeout(WARM_UP, client.create_sandbox(&self.request(0))).await;
        let sandbox = made.context("the first sandbox took over 30 minutes")?;
        let sandbox = sandbox.context("creating the first sandbox")?;
        self.persist(|client| {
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
