//! `coppice loadtest`, on real VMs.

use std::{fs, path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client,
    api::{CreateKey, CreateSnapshot, SandboxFilter, SetQuota, SnapshotFilter},
};
use coppice_loadtest::{
    ramp::Resource,
    report::{GuestKind, Report, cause},
    run::leftovers,
};
use coppice_tests::{Settings, eventually, until, within};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::{
    fixtures::assert_mentions,
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_steady_run_is_checked_reported_and_planned_from,
    a_burst_runs_together.full(),
    an_agent_finds_its_state_after_a_resume.full(),
    branches_each_go_their_own_way.full(),
    a_soak_finds_each_save_again.full(),
    a_sandbox_that_vanishes_is_a_loss.full(),
    a_wrong_result_is_caught.full(),
    ctrl_c_removes_all_that_the_run_made_and_nothing_else.full(),
    clean_removes_what_a_killed_run_left.full(),
    a_ramp_names_the_quota_without_an_admin_key.full(),
    the_page_loads_in_a_browser_and_asks_for_nothing.qemu_only().full(),
}

/// Takes a snapshot, and waits for longer than any test.
const LINGERING: &str = r#"
    arrivals = { pattern = "burst", count = 2 }
    step = [{ do = "snapshot" }, { do = "idle", time = "1h" }]
"#;

/// A tenant of the test's own, so that all that it has is the run's, and a directory to work in.
struct LoadtestUser<'a> {
    env: &'a TestEnv,
    tenant: String,
    key: String,
    api: Client,
    folder: TempDir,
}

impl<'a> LoadtestUser<'a> {
    async fn new(env: &'a TestEnv, admin: bool) -> Result<Self> {
        let tenant = format!("load{:08x}", rand::random::<u32>());
        let request = CreateKey::default().tenant(&tenant).admin(admin);
        let key = env.api().create_key(&request).await?.secret;
        let api = Client::new(env.api().url(), &key)?;
        Ok(Self { env, tenant, key, api, folder: TempDir::new()? })
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.env.cli(&["loadtest"]);
        command.args(line.split(' ')).env("COPPICE_API_KEY", &self.key).current_dir(&self.folder);
        command
    }

    /// Writes to `out`. `scenario` is a name, or the text of a file.
    fn start(&self, verb: &str, scenario: &str, flags: &str) -> Result<Child> {
        fs::write(self.folder.path().join("own.toml"), scenario)?;
        let name = if scenario.contains('=') { "own.toml" } else { scenario };
        let line = format!("{verb} {name} --memory {MEMORY_MIB} --out out {flags}");
        Ok(self.command(line.trim()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
    }

    /// What a run printed and reported. It must end with this status.
    async fn end(&self, run: Child, status: i32) -> Result<(String, Report)> {
        let output = run.wait_with_output().await?;
        let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(output.status.code() == Some(status), "{}:\n{printed}", output.status);
        let json = fs::read_to_string(self.folder.path().join("out/report.json"));
        Ok((printed.clone(), Report::from_json(&json.context(printed)?)?))
    }

    /// A run that must succeed, and leave nothing.
    async fn run(&self, scenario: &str, flags: &str) -> Result<Report> {
        let (_, report) = self.end(self.start("run", scenario, flags)?, 0).await?;
        assert_eq!(self.owned_counts().await?, (0, 0));
        assert_eq!(report.main_stage().completed, report.main_stage().arrivals);
        Ok(report)
    }

    async fn output_of(&self, line: &str) -> Result<String> {
        let output = self.command(line).output().await?;
        ensure!(output.status.success(), "{line}: {output:?}");
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The tenant's sandboxes and snapshots.
    async fn owned_counts(&self) -> Result<(usize, usize)> {
        let sandboxes = self.api.sandboxes(&SandboxFilter::default()).await?;
        Ok((sandboxes.len(), self.api.snapshots(&SnapshotFilter::default()).await?.len()))
    }

    async fn linger(&self) -> Result<Child> {
        let run = self.start("run", LINGERING, "")?;
        let is_ready = async || Ok(leftovers(&self.api).await?.iter().any(|it| it.snapshots == 2));
        until("the run's snapshots", is_ready).await?;
        Ok(run)
    }
}

fn succeeded<const N: usize>(report: &Report, operations: [&str; N]) -> [u64; N] {
    operations.map(|name| report.main_stage().operation(name).map_or(0, |it| it.succeeded))
}

async fn a_steady_run_is_checked_reported_and_planned_from(t: &TestEnv) -> Result<()> {
    let user = LoadtestUser::new(t, true).await?;
    let report = user.run("steady", "--count 2").await?;
    assert_eq!(succeeded(&report, ["create", "first_output", "delete"]), [2; 3]);
    assert_eq!(report.main_stage().checks, 2);
    let (setting, vmm) = (&report.setting, &Settings::get().vmm);
    assert_eq!(Vec::from_iter(&setting.vmms), [vmm]);
    assert_eq!(setting.figures == GuestKind::Emulated, vmm == "qemu");
    let host = &setting.fleet.as_ref().context("no fleet")?.hosts[0];
    assert_mentions(&fs::read_to_string("/proc/cpuinfo")?, &host.cpu_model);
    assert!(host.cpus > 0 && host.memory_mib > 0 && setting.generator_on_a_worker);
    assert_mentions(&fs::read_to_string(user.folder.path().join("out/report.html"))?, vmm);

    let plan =
        user.output_of("plan out --per-day 4.32M --lifetime 100 --host-cpus 64 --host-memory 256G");
    assert_mentions(&plan.await?, "100/s × 100 s");
    assert_mentions(&user.output_of("report out --compare out/report.json").await?, "same");
    Ok(())
}

async fn a_burst_runs_together(t: &TestEnv) -> Result<()> {
    let report = LoadtestUser::new(t, false).await?.run("burst", "--count 3").await?;
    assert_eq!(succeeded(&report, ["first_output"]), [3]);
    assert_eq!(report.main_stage().samples.iter().map(|it| it.in_flight).max(), Some(3));
    Ok(())
}

async fn an_agent_finds_its_state_after_a_resume(t: &TestEnv) -> Result<()> {
    let report = LoadtestUser::new(t, false).await?.run("agent", "--count 1").await?;
    assert_eq!(succeeded(&report, ["work", "suspend", "resume", "check", "read"]), [3, 1, 1, 1, 1]);
    assert!(report.main_stage().snapshot_bytes() > Some(256.0 * 1024.0));
    assert!(report.main_stage().usage.guest_memory_mib > Some(1.0));
    Ok(())
}

async fn branches_each_go_their_own_way(t: &TestEnv) -> Result<()> {
    let report = LoadtestUser::new(t, false).await?.run("branch", "--count 1").await?;
    assert_eq!(succeeded(&report, ["branch", "read", "check", "delete"]), [1, 4, 5, 5]);
    Ok(())
}

async fn a_soak_finds_each_save_again(t: &TestEnv) -> Result<()> {
    let report = LoadtestUser::new(t, false).await?.run("soak", "--count 1").await?;
    let operations = ["snapshot", "resume", "restore", "delete_snapshot", "check"];
    assert_eq!(succeeded(&report, operations), [2, 2, 2, 2, 4]);
    Ok(())
}

async fn a_sandbox_that_vanishes_is_a_loss(t: &TestEnv) -> Result<()> {
    let user = LoadtestUser::new(t, false).await?;
    let text = "arrivals = { rate = 1, count = 1 }\n\
        step = [{ do = 'snapshot' }, { do = 'command', run = 'sleep 1', repeat = 1000 }]";
    let run = user.start("run", text, "--errors-percent 100")?;
    let is_busy = async || {
        let Some(taken) = user.api.snapshots(&SnapshotFilter::default()).await?.pop() else {
            return Ok(None);
        };
        Ok((!user.api.commands(&taken.sandbox).await?.is_empty()).then_some(taken.sandbox))
    };
    let victim = eventually("the run's first command", is_busy).await?;
    user.api.delete_sandbox(&victim).await?;
    let (printed, report) = user.end(run, 1).await?;
    assert_mentions(&printed, &format!("{victim} was deleted, and not by this run"));
    assert_eq!((report.errors(cause::LOST), user.owned_counts().await?), (1, (0, 0)));
    Ok(())
}

async fn a_wrong_result_is_caught(t: &TestEnv) -> Result<()> {
    let user = LoadtestUser::new(t, false).await?;
    let write = "{ do = 'write', path = 'a', kib = 1 }";
    for (steps, expected) in [
        ("{ do = 'command', run = 'echo 41', expect = '42' }", "printed \"41\", not \"42\""),
        ("{ do = 'command', run = 'exit 3' }", "ended with status 3"),
        (
            &format!(
                "{write}, {{ do = 'command', run = 'echo >>a' }}, {{ do = 'read', path = 'a' }}"
            ),
            "a is not what was written",
        ),
        (
            "{ do = 'start', run = 'true' }, { do = 'command', run = 'sleep 2' }, { do = 'suspend' }, { do = 'resume' }",
            "has ended",
        ),
    ] {
        let text = format!("arrivals = {{ rate = 1, count = 1 }}\nstep = [{steps}]");
        let (printed, report) =
            user.end(user.start("run", &text, "--errors-percent 100")?, 1).await?;
        assert_mentions(&printed, expected);
        assert_eq!((report.errors(cause::WRONG), user.owned_counts().await?), (1, (0, 0)));
    }
    Ok(())
}

async fn ctrl_c_removes_all_that_the_run_made_and_nothing_else(t: &TestEnv) -> Result<()> {
    let user = LoadtestUser::new(t, false).await?;
    let bystander = user.api.create_sandbox(&t.small()).await?;
    let kept = user.api.create_snapshot(&bystander.id, &CreateSnapshot::default()).await?;
    let run = user.linger().await?;
    kill(Pid::from_raw(run.id().context("it has ended")?.try_into()?), Signal::SIGINT)?;
    let (_, report) = user.end(run, 130).await?;
    assert!(report.interrupted);
    assert_eq!((report.main_stage().failed, user.owned_counts().await?), (0, (1, 1)));
    user.api.delete_snapshot(&kept.id).await?;
    Ok(user.api.delete_sandbox(&bystander.id).await?)
}

async fn clean_removes_what_a_killed_run_left(t: &TestEnv) -> Result<()> {
    let user = LoadtestUser::new(t, false).await?;
    user.linger().await?.kill().await?;
    let left = user.api.sandboxes(&SandboxFilter::default()).await?;
    assert!(left.iter().all(|sandbox| sandbox.expires_at.is_some()));
    let run = leftovers(&user.api).await?.remove(0).run;
    assert_mentions(&user.output_of("clean").await?, &run);
    assert_mentions(&user.output_of("clean another").await?, "removed 0 sandboxes");
    assert_mentions(&user.output_of(&format!("clean {run}")).await?, "2 sandboxes and 2 snapshots");
    assert_eq!(user.owned_counts().await?, (0, 0));
    Ok(())
}

async fn a_ramp_names_the_quota_without_an_admin_key(t: &TestEnv) -> Result<()> {
    let user = LoadtestUser::new(t, false).await?;
    t.api().set_tenant(&user.tenant, &SetQuota::default().sandboxes(2)).await?;
    // Each sandbox outlives its stage, so the stages need one, two and four at once.
    let text =
        "arrivals = { pattern = 'even', rate = 1, count = 1 }\nstep = [{ do = 'idle', time = 3 }]";
    let (printed, report) =
        user.end(user.start("ramp", text, "--hold 1s --refine 1 --latency 1m")?, 0).await?;
    let knee = report.knee.context("no knee")?;
    assert_eq!((knee.held, knee.missed), (Some(2.0), Some(3.0)));
    assert_eq!(knee.limit.context("no limit")?.resource, Some(Resource::Quota));
    assert_mentions(&printed, "What ran out: the tenant's quota");
    assert_mentions(&printed, "which need an admin key");
    assert_eq!(user.owned_counts().await?, (0, 0));
    Ok(())
}

async fn the_page_loads_in_a_browser_and_asks_for_nothing(t: &TestEnv) -> Result<()> {
    const MARKUP: &str = "<img src=http://a.test/x>";
    let user = LoadtestUser::new(t, true).await?;
    let text = format!(
        "description = '{MARKUP}'\narrivals = {{ rate = 1, count = 1 }}\n\
         step = [{{ do = 'command', name = '{MARKUP}', run = 'true' }}, {{ do = 'suspend' }}]"
    );
    user.end(user.start("ramp", &text, "--hold 1s --to 2 --latency 1m")?, 0).await?;
    user.output_of("report out --compare out").await?;
    let page = user.folder.path().join("out/report.html");
    let seen = browse(&page).await?;
    assert_eq!((seen.console, seen.asked_for_a_test), (vec![], false));
    assert!(seen.dom.matches("<svg").count() >= 8 && !seen.dom.contains("<img"));
    for text in ["&lt;img src", "The knee", "Beside an earlier run", "emulated", "Mean uploaded"] {
        assert_mentions(&seen.dom, text);
    }

    // The same markup, unescaped, trips the page's policy; and with no policy, makes its request.
    fs::write(&page, fs::read_to_string(&page)? + MARKUP)?;
    assert_mentions(&browse(&page).await?.console.concat(), "a.test");
    fs::write(&page, MARKUP)?;
    assert!(browse(&page).await?.asked_for_a_test);
    Ok(())
}

struct RenderedPage {
    dom: String,
    /// The page's policy refuses every request, and each refusal is logged here.
    console: Vec<String>,
    asked_for_a_test: bool,
}

async fn browse(page: &Path) -> Result<RenderedPage> {
    let profile = TempDir::new()?;
    let requests = profile.path().join("requests.json");
    let mut browser = Command::new("chromium");
    browser
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update"])
        // It reaches nothing.
        .args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"])
        .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(format!("--log-net-log={}", requests.display()))
        .args(["--enable-logging=stderr", "--dump-dom"])
        .arg(page)
        .kill_on_drop(true);
    let output = within(120, "chromium", browser.output()).await?.context("starting chromium")?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "chromium: {log}");
    Ok(RenderedPage {
        dom: String::from_utf8(output.stdout)?,
        console: log.lines().filter(|line| line.contains(":CONSOLE")).map(Into::into).collect(),
        asked_for_a_test: fs::read_to_string(requests)?.contains("a.test/x"),
    })
}
