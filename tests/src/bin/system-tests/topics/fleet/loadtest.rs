//! `coppice loadtest` on a fleet that fills up, and on one whose nodes die.

use std::{fs, process::Stdio};

use anyhow::{Context, Result, ensure};
use coppice_client::api::{ChangeWorker, SandboxFilter, SnapshotFilter, WorkerState};
use coppice_loadtest::{
    ramp::Resource,
    report::{Report, cause},
};
use coppice_tests::{eventually, until};
use tempfile::TempDir;
use tokio::process::Child;

use super::{T, hosts, retry_request};
use crate::{fleet_env::VCPUS, test_env::MEMORY_MIB};

cases! {
    on Fleet:
    a_ramp_names_what_the_workers_are_short_of.full(),
    a_soak_finds_its_save_again_after_the_leader_and_its_worker_die.full(),
}

fn start(t: &T, folder: &TempDir, line: &str, scenario: &str) -> Result<Child> {
    fs::write(folder.path().join("own.toml"), scenario)?;
    let line = format!("loadtest {line} own.toml --memory {MEMORY_MIB} --json");
    let mut command = t.cli(&Vec::from_iter(line.split(' ')));
    Ok(command.current_dir(folder).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
}

async fn end(t: &T, run: Child) -> Result<Report> {
    let output = run.wait_with_output().await?;
    ensure!(output.status.success(), "{output:?}");
    assert_eq!(t.api().sandboxes(&SandboxFilter::default()).await?, []);
    Report::from_json(str::from_utf8(&output.stdout)?)
}

async fn a_ramp_names_what_the_workers_are_short_of(t: &T) -> Result<()> {
    let (api, folder) = (t.api(), TempDir::new()?);
    api.cordon(&api.workers().await?[0].name, &ChangeWorker::default()).await?;
    // Each sandbox outlives its stage, so a stage needs as many vCPUs as its rate.
    let scenario = "arrivals = { rate = 2, count = 1 }\nstep = [{ do = 'idle', time = 3 }]";
    let run = start(t, &folder, "ramp --hold 1s --refine 0 --latency 1m", scenario)?;
    let report = end(t, run).await?;
    let knee = report.knee.context("no knee")?;
    assert_eq!(knee.held, Some(VCPUS.into()));
    assert_eq!(knee.limit.context("no limit")?.resource, Some(Resource::OfferedVcpus));
    assert_eq!(report.setting.fleet.context("no fleet")?.hosts[0].count, 1);
    Ok(())
}

async fn a_soak_finds_its_save_again_after_the_leader_and_its_worker_die(t: &T) -> Result<()> {
    let (api, folder, now) = (t.api(), TempDir::new()?, ChangeWorker::default());
    let scenario = r#"
        arrivals = { rate = 1, count = 1 }
        limits = { retry = true, timeout = "3m" }
        step = [
            { do = "snapshot" },
            { do = "write", path = "unsaved", kib = 1 },
            { do = "command", run = "test -e unsaved && sleep 600" },
        ]
    "#;
    let run = start(t, &folder, "run --errors-percent 100", scenario)?;
    let waiting = async || {
        let all = api.snapshots(&SnapshotFilter::default()).await?;
        let mut own = all.into_iter().filter(|it| it.labels.contains_key("coppice-loadtest"));
        let Some(taken) = own.next() else { return Ok(None) };
        Ok((!api.commands(&taken.sandbox).await?.is_empty()).then_some(taken.sandbox))
    };
    let guest = t.guest(&eventually("the run's command", waiting).await?);
    let (worker, _) = hosts(t, &guest).await?;
    worker.destroy().await?;
    t.leader().await?.kill().await?;
    retry_request(async || api.declare_lost(&worker.name, &now).await).await?;

    let report = end(t, run).await?;
    assert_eq!((report.errors(cause::ROLLED_BACK), report.errors(cause::LOST)), (1, 0));
    t.give_token(worker)?;
    t.ensure_running().await?;
    let state =
        async || retry_request(async || api.worker(&worker.name).await).await.map(|it| it.state);
    until("the worker to rejoin", async || Ok(state().await? == WorkerState::Ready)).await
}
