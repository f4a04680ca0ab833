//! Whether the console's first page slows down with the number of sandboxes on record.

use std::{process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client,
    api::{CreateChildKey, CreateSandbox, SandboxFilter},
};
use coppice_simulated_workers::SimulatedWorkers;
use coppice_tests::{Settings, fleet::Fleet};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    sync::Mutex,
};

use super::{start_without_workers, start_workers};
use crate::{
    figure::{Figure, Measurement, Target},
    sampling::{Times, millis, scaled, timed},
    servers::Servers,
};

const FEW: usize = 100;
const WORKERS: usize = 100;
const CREATES_AT_ONCE: usize = 256;
const OLDEST: &str = "the-oldest";

pub async fn first_page(_: &Servers) -> Result<Measurement> {
    let (many, rounds) = scaled((100_000, 30), (1000, 1));
    let (large, small) = (SizedCluster::with(many).await?, SizedCluster::with(FEW).await?);
    let browser = Mutex::new(Browser::start()?);
    let load = async |site: &SizedCluster| browser.lock().await.time_first_page(site).await;
    let times =
        Times::interleave(rounds, async || load(&large).await, async || load(&small).await).await?;
    browser.into_inner().close().await?;
    let search = Figure::new("a search of them all", "ms", millis(large.time_search().await?));
    Ok(Measurement {
        method: format!(
            "One scheduler, one gateway and {WORKERS} simulated workers, with {many} running \
             sandboxes. Baseline: another such cluster with {FEW}. Chromium opens the console with \
             an empty cache, and the time runs from the navigation to the first frame that lists \
             sandboxes. {rounds} samples each, in turn. The search is one run through the API."
        ),
        figures: vec![
            times.figure("the first page", 50).target(Target::RatioAtMost(1.5)),
            times.figure("the first page", 90),
            search,
        ],
    })
}

/// A cluster with a number of sandboxes, and a key for its console.
struct SizedCluster {
    api: Client,
    key: String,
    _simulated: SimulatedWorkers,
    fleet: Arc<Fleet>,
}

impl SizedCluster {
    async fn with(count: usize) -> Result<Self> {
        let fleet = start_without_workers().await?;
        let (api, _simulated) = (fleet.api(), start_workers(&fleet, WORKERS, count).await?);
        let request = CreateSandbox::default().label("team", "evals");
        api.create_sandbox(&request.clone().name(OLDEST)).await?;
        let creates = stream::iter(1..count).map(|_| api.create_sandbox(&request));
        let made = creates.buffer_unordered(CREATES_AT_ONCE).try_for_each(async |_| Ok(()));
        made.await.with_context(|| fleet.log_tail())?;
        let key = api.create_child_key(&CreateChildKey::default()).await?.secret;
        Ok(Self { api, key, _simulated, fleet })
    }

    async fn time_search(&self) -> Result<Duration> {
        timed(async {
            let found = self.api.sandboxes(&SandboxFilter::default().search(OLDEST)).await?;
            ensure!(found.len() == 1, "the search found {} sandboxes", found.len());
            Ok(())
        })
        .await
    }
}

/// Chromium, behind a script that answers each line with the time of one load.
struct Browser {
    script: Child,
    times: Lines<BufReader<ChildStdout>>,
}

impl Browser {
    fn start() -> Result<Self> {
        let settings = Settings::get();
        let mut script = Command::new(settings.node()?)
            .arg(settings.checkout()?.join("console/tests/time-first-page.ts"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let times = BufReader::new(script.stdout.take().context("stdout is a pipe")?).lines();
        Ok(Self { script, times })
    }

    async fn time_first_page(&mut self, site: &SizedCluster) -> Result<Duration> {
        let stdin = self.script.stdin.as_mut().context("stdin is a pipe")?;
        stdin.write_all(format!("{} {}\n", site.fleet.url(), site.key).as_bytes()).await?;
        let line = self.times.next_line().await?.context("the browser's script has ended")?;
        Ok(Duration::from_secs_f64(line.parse::<f64>()? / 1000.0))
    }

    /// Waiting closes the script's stdin, at which it closes Chromium.
    async fn close(mut self) -> Result<()> {
        ensure!(self.script.wait().await?.success(), "the browser's script failed");
        Ok(())
    }
}
