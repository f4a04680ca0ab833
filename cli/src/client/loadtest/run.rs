//! `loadtest run` and `loadtest ramp`.

use std::{
    fs,
    path::PathBuf,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use clap::value_parser;
use coppice_client::Client;
use coppice_loadtest::{
    ramp,
    report::Report,
    run::{self, Options, Progress, RunEvent},
    scenario::{self, COUNT, RATE, Scenario, Target},
    show::{millis, number},
};
use procfs::process::Process;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{files, summary, with_client, within};
use crate::{
    client::options::Size,
    output::{self, Format},
    progress,
};

const INTERRUPTED: u8 = 130;
/// With no terminal to draw on, progress is a line this often.
const LOG_INTERVAL_S: u64 = 30;
const BAR_WIDTH: u64 = 16;

#[derive(clap::Args)]
pub struct Run {
    /// The number of arrivals. Setting this or --duration replaces both of the scenario's limits
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(COUNT))]
    count: Option<u64>,
    /// How long arrivals continue
    #[arg(long, value_name = "TIME", value_parser = scenario::time)]
    duration: Option<Duration>,
    /// Arrivals per second
    #[arg(long, value_parser = within(RATE))]
    rate: Option<f64>,
    #[command(flatten)]
    test: Test,
}

#[derive(clap::Args)]
pub struct Ramp {
    /// The first rate [default: the scenario's, or 1]
    #[arg(long, value_name = "RATE", value_parser = within(RATE))]
    from: Option<f64>,
    /// The highest rate to try
    #[arg(long, value_name = "RATE", default_value_t = 1000.0, value_parser = within(RATE))]
    to: f64,
    /// How long to hold each rate
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = scenario::time)]
    hold: Duration,
    /// The maximum number of further stages after the first that misses the target
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(..=10))]
    refine: u32,
    #[command(flatten)]
    test: Test,
}

#[derive(clap::Args)]
struct Test {
    /// A name from `scenarios`, or a TOML file
    scenario: PathBuf,
    /// The directory for report.html and report.json [default: loadtest-RUN]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// An earlier report to compare with
    #[arg(long, value_name = "REPORT")]
    compare: Option<PathBuf>,
    /// The seed for random arrival times
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    format: Format,
    /// The template to use instead of the scenario's
    #[arg(long, help_heading = "The sandbox")]
    template: Option<String>,
    #[command(flatten, next_help_heading = "The sandbox")]
    size: Size,
    /// The operation that the latency target applies to
    #[arg(long, help_heading = "The target")]
    operation: Option<String>,
    /// The latency percentile, such as 99
    #[arg(long, help_heading = "The target", value_parser = within(Target::PERCENTILE))]
    percentile: Option<f64>,
    /// The maximum latency at that percentile, such as 500ms
    #[arg(long, help_heading = "The target", value_name = "TIME", value_parser = scenario::time)]
    latency: Option<Duration>,
    /// The percentage of arrivals that may fail
    #[arg(long, help_heading = "The target", value_parser = within(Target::ERRORS_PERCENT))]
    errors_percent: Option<f64>,
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        let mut scenario = self.test.scenario()?;
        scenario.arrivals = scenario.arrivals.with(self.rate, self.count, self.duration);
        scenario.arrivals.schedule(0).map_err(|(key, why)| anyhow!("--{key}: {why}"))?;
        self.test.run(scenario, None)
    }
}

impl Ramp {
    pub fn run(self) -> Result<ExitCode> {
        let Self { from, to, hold, refine, test } = self;
        let scenario = test.scenario()?;
        let from = from.unwrap_or(scenario.arrivals.rate.unwrap_or(1.0).min(to));
        let ramp = ramp::Ramp { from, to, hold, refine };
        ensure!(from <= to, "--from is above --to");
        ensure!(ramp.can_offer(from), "--hold is too short for one arrival at {from} a second");
        let last = scenario.arrivals.with(Some(to), None, Some(hold)).schedule(0);
        last.map_err(|(_, why)| anyhow!("--to and --hold: {why}"))?;
        test.run(scenario, Some(ramp))
    }
}

impl Test {
    fn scenario(&self) -> Result<Scenario> {
        let mut scenario = files::scenario(&self.scenario)?;
        let Scenario { sandbox, target, .. } = &mut scenario;
        sandbox.template = self.template.clone().or(sandbox.template.take());
        sandbox.vcpus = self.size.vcpus.or(sandbox.vcpus);
        sandbox.memory_mib = self.size.memory.or(sandbox.memory_mib);
        sandbox.disk_mib = self.size.disk.or(sandbox.disk_mib);
        *target = Target {
            operation: self.operation.as_ref().unwrap_or(&target.operation).clone(),
            percentile: self.percentile.unwrap_or(target.percentile),
            latency_ms: self.latency.map_or(target.latency_ms, |it| it.as_secs_f64() * 1000.0),
            errors_percent: self.errors_percent.unwrap_or(target.errors_percent),
        };
        scenario.check_target().map_err(|why| anyhow!("--operation: {why}"))?;
        Ok(scenario)
    }

    fn run(self, scenario: Scenario, ramp: Option<ramp::Ramp>) -> Result<ExitCode> {
        let earlier = self.compare.as_deref().map(files::report).transpose()?;
        let id = hex::encode(rand::random::<[u8; 6]>());
        let dir = self.out.unwrap_or_else(|| format!("loadtest-{id}").into());
        let (is_new, json) = (!dir.exists(), files::prepare(&dir)?);
        let stop = CancellationToken::new();
        let options = Options { id, seed: self.seed, ramp, stop: stop.clone() };
        let mut report = match with_client(async |client| run_load(client, scenario, options).await)
        {
            Ok(report) => report,
            Err(error) => {
                _ = is_new.then(|| fs::remove_dir(&dir));
                return Ok(output::report(
                    &error,
                    if stop.is_cancelled() { INTERRUPTED } else { 1 },
                ));
            }
        };
        earlier.inspect(|earlier| report.compare_with(earlier));
        summary::print(&report, &files::save(&report, &json)?, self.format)?;
        Ok(if report.interrupted { INTERRUPTED } else { u8::from(!report.passed()) }.into())
    }
}

async fn run_load(client: &Client, scenario: Scenario, options: Options) -> Result<Report> {
    let handles_sighup = !ignores_sighup();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (mut terminate, mut hang_up) =
        (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let (id, stop, is_ramp) = (options.id.clone(), options.stop.clone(), options.ramp.is_some());
    output::note(format_args!("run {id}, against {}", client.url().origin().ascii_serialization()));

    let (bar, target) = (progress::spinner(""), scenario.target.clone());
    let logged = AtomicU64::new(0);
    let on_event = |event: RunEvent| match event {
        RunEvent::Activity(what) => bar.set_message(what),
        RunEvent::Progress(progress) => {
            let line = describe(progress, &target);
            bar.set_message(output::escape(&line));
            let due = bar.elapsed().as_secs() / LOG_INTERVAL_S;
            if bar.is_hidden() && logged.swap(due, Relaxed) < due {
                output::note(line);
            }
        }
        RunEvent::Finished(stage) if is_ramp && !stage.cut_short => bar.suspend(|| {
            let verb = if stage.holds(&target) { "held" } else { "missed" };
            output::note(format_args!(
                "{}/s {verb}: {}",
                number(stage.effective_rate()),
                stage.score(&target)
            ));
        }),
        RunEvent::Finished(_) => {}
    };
    let signals = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hang_up.recv(), if handles_sighup => {}
        }
        stop.cancel();
        bar.suspend(|| {
            output::note("stopping, and removing what the run made; Ctrl-C again leaves it")
        });
        interrupt.recv().await;
    };
    tokio::select! {
        report = run::run(client, scenario, options, &on_event) => report,
        () = signals => Err(anyhow!("`coppice loadtest clean {id}` removes what is left")),
    }
}

/// As under `nohup`, where a long run is meant to outlive its terminal.
fn ignores_sighup() -> bool {
    // Signal N is bit N - 1 of the mask, and SIGHUP is 1.
    Process::myself().and_then(|process| process.status()).is_ok_and(|it| it.sigign & 1 == 1)
}

fn describe(progress: Progress, Target { operation, percentile, .. }: &Target) -> String {
    let Progress { rate, planned, ended, failed, in_flight, latency_ms } = progress;
    let cell = |cell| if cell * planned < ended * BAR_WIDTH { '█' } else { '░' };
    let bar = String::from_iter((0..BAR_WIDTH).map(cell));
    let rate = rate.map(|rate| format!(" at {}/s", number(rate))).unwrap_or_default();
    let latency = latency_ms.map(|ms| format!(", {operation} p{percentile} {}", millis(ms)));
    let latency = latency.unwrap_or_default();
    format!("{bar} {ended}/{planned}{rate}, {in_flight} under way, {failed} failed{latency}")
}
