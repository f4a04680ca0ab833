//! What an SDK adds to a call, and whether one process can drive a thousand sandboxes at once.
//!
//! Each SDK has a driver, which stays running. For each line `ACTION SIDE` that it reads, it does
//! that once, through the `sdk` or the `bare` HTTP library, and prints how many seconds that took.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result};
use coppice_client::api::CreateSandbox;
use coppice_tests::{Settings, within};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::Mutex,
};

use super::fleet::{start_without_workers, start_workers};
use crate::{
    figure::{Measurement, Target},
    sampling::{Times, scaled},
    servers::Servers,
};

const WORKERS: usize = 10;
const CREATES_AT_ONCE: usize = 64;
const SMALL_OVERHEAD: Target = Target::RatioAtMost(1.1);

pub async fn python(_: &Servers) -> Result<Measurement> {
    let baseline = "`httpx.Client`, and for many commands a thread and a client for each sandbox";
    measure(python_driver("sync")?, baseline).await
}

pub async fn python_async(_: &Servers) -> Result<Measurement> {
    let baseline = "`httpx.AsyncClient`, and for many commands a client for each sandbox";
    measure(python_driver("async")?, baseline).await
}

pub async fn typescript(_: &Servers) -> Result<Measurement> {
    let settings = Settings::get();
    let mut command = Command::new(settings.node()?);
    command.arg(settings.checkout()?.join("sdk/typescript/bench/driver.mjs"));
    measure(command, "Node's `fetch`").await
}

fn python_driver(flavour: &str) -> Result<Command> {
    let project = Settings::get().checkout()?.join("sdk/python");
    let mut command = Command::new(project.join(".venv/bin/python"));
    command.arg("-B").arg(project.join("bench/driver.py")).arg(flavour);
    command.env("PYTHONPATH", project.join("src"));
    Ok(command)
}

async fn measure(mut command: Command, baseline: &str) -> Result<Measurement> {
    let (count, call_rounds, many_rounds) = scaled((1000, 2000, 6), (50, 20, 1));
    let fleet = start_without_workers().await?;
    let (api, _simulated) = (fleet.api(), start_workers(&fleet, WORKERS, count).await?);
    let request = CreateSandbox::default();
    let creates = stream::iter(0..count).map(|_| api.create_sandbox(&request));
    let ids: Vec<_> =
        creates.buffer_unordered(CREATES_AT_ONCE).map_ok(|it| it.id).try_collect().await?;

    command.env("COPPICE_URL", fleet.url()).env("COPPICE_API_KEY", fleet.key());
    command.env("COPPICE_BENCH_SANDBOXES", ids.join(","));
    let driver = Mutex::new(Driver::start(command)?);
    let compare = async |action, rounds| {
        let time = async |side| driver.lock().await.time(action, side).await;
        Times::interleave(rounds, async || time("sdk").await, async || time("bare").await).await
    };

    let mut figures = Vec::new();
    for (action, name) in [("get", "get a sandbox"), ("run", "run a command")] {
        let times = compare(action, call_rounds).await?;
        figures.extend([times.figure(name, 50).target(SMALL_OVERHEAD), times.figure(name, 99)]);
    }
    let times = compare("many", many_rounds).await.with_context(|| fleet.log_tail())?;
    figures.push(times.figure(&format!("a command in each of {count} sandboxes at once"), 50));
    Ok(Measurement {
        method: format!(
            "One scheduler, one gateway and {WORKERS} simulated workers, on loopback. Baseline: the \
             same requests by {baseline}, with the answers parsed. The two take turns in one process, \
             for {call_rounds} samples of each call and {many_rounds} of the {count} commands. None \
             of those commands ends until all of them run."
        ),
        figures,
    })
}

struct Driver {
    actions: ChildStdin,
    times: Lines<BufReader<ChildStdout>>,
    _process: Child,
}

impl Driver {
    fn start(mut command: Command) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().context("cannot start the SDK's driver")?;
        let actions = process.stdin.take().context("its stdin is piped")?;
        let times = BufReader::new(process.stdout.take().context("its stdout is piped")?).lines();
        Ok(Self { actions, times, _process: process })
    }

    async fn time(&mut self, action: &str, side: &str) -> Result<Duration> {
        self.actions.write_all(format!("{action} {side}\n").as_bytes()).await?;
        let line = within(120, "the SDK's driver", self.times.next_line()).await??;
        let seconds = line.with_context(|| format!("the driver failed at `{action} {side}`"))?;
        Ok(Duration::try_from_secs_f64(seconds.parse()?)?)
    }
}
