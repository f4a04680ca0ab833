//! The `soak` scenario on a whole fleet, while its nodes die at random.

mod faults;
mod memory;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_client::api::{CreateSandbox, SandboxFilter, SnapshotFilter};
use coppice_loadtest::{
    report::{Report, cause},
    run::RUN_LABEL,
};
use coppice_tests::fleet::{Fleet, FleetSpec, Node};
use tempfile::TempDir;
use tokio::time::Instant;

use crate::{
    figure::{Figure, Measurement, Target},
    sampling::scaled,
    servers::Servers,
};

/// Arrivals a second. Emulation on two cores carries it with room for the recoveries.
const RATE: f64 = 0.1;
const NONE: Target = Target::Under(1.0);

pub async fn with_faults(_: &Servers) -> Result<Measurement> {
    let (fleet, seconds) = (Fleet::start(FleetSpec::default()).await?, scaled(1800, 60));
    let (api, folder, seed) = (fleet.api(), TempDir::new()?, rand::random());
    // No fault should come while the template is prepared.
    fleet.create(&CreateSandbox::default().memory_mib(256)).await?;
    fleet.delete_all().await?;

    let line = format!(
        "loadtest run soak --rate {RATE} --duration {seconds} --memory 256 --errors-percent 100 \
         --out . --json"
    );
    let run = fleet.cli(&Vec::from_iter(line.split(' '))).current_dir(&folder).output();
    let end = Instant::now() + Duration::from_secs(seconds);
    let all = tokio::try_join!(
        async { Ok(run.await?) },
        faults::inject(&fleet, seed, end),
        faults::kill_pagers(&fleet, seed, end),
        memory::watch(&fleet, end)
    );
    let (output, faults, pager_kills, memory) = all.with_context(|| fleet.log_tail())?;
    let report = Report::from_json(str::from_utf8(&output.stdout)?);
    let report = report.with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
    ensure!(report.unswept.is_none(), "the run could not clear up: {:?}", report.unswept);
    ensure!(report.unlisted.is_none(), "the run could not list its own: {:?}", report.unlisted);

    let snapshots = api.snapshots(&SnapshotFilter::default()).await?;
    let left = report.strays.len()
        + api.sandboxes(&SandboxFilter::default()).await?.len()
        + snapshots.iter().filter(|it| it.labels.contains_key(RUN_LABEL)).count();
    let damaged = api.verify().await?.faults.len();
    let pager_deaths = faults::count_pager_deaths(&fleet)?;
    fleet.close().await?;

    let count = |name: &str, count: u64| Figure::new(name, "", count as f64);
    let stage = report.main_stage();
    let mut figures = Vec::from_iter(faults.iter().map(|(fault, times)| count(fault, *times)));
    figures.extend([
        count("pager processes killed", pager_kills),
        count("arrivals", stage.arrivals),
        count("completed", stage.completed),
        count("results checked", stage.checks),
        count("calls retried", stage.retried.iter().map(|it| it.count).sum()),
    ]);
    let others = stage.errors.iter().filter(|it| !cause::FATAL.contains(&&*it.cause));
    figures.extend(others.map(|it| count(&format!("{} in {}", it.cause, it.operation), it.count)));
    figures.extend(cause::FATAL.map(|cause| count(cause, report.errors(cause)).target(NONE)));
    figures.push(count("sandboxes that died with a pager", pager_deaths as u64).target(NONE));
    figures.push(count("sandboxes and snapshots left", left as u64).target(NONE));
    figures.push(count("faults that `verify` finds", damaged as u64).target(NONE));
    figures.extend(memory);
    Ok(Measurement {
        method: format!(
            "`coppice loadtest run soak` at {RATE} a second for {seconds} s, through HAProxy, on 3 \
             schedulers, 2 gateways and 2 workers. One node at a time fails, drawn from the seed \
             {seed}. One of the second worker's pager processes is killed every few seconds. The \
             first node of each role is frozen where another would be killed, so that its \
             anonymous memory shows any leak: the median of the last third of the run, against that \
             of the second. A VM, mount, cgroup or daemon that outlasts the fleet fails the run."
        ),
        figures,
    })
}

/// Whether it is one of the nodes that are never killed.
fn is_never_killed(node: &Node) -> bool {
    node.name.ends_with("-1")
}
