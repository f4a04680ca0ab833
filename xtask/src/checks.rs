//! Everything that a change must pass, cheapest first.

use std::{
    ffi::OsStr,
    io::{self, Write},
    path::PathBuf,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::{
    demo,
    dev::Seed,
    host::Vmm,
    lab, playbooks,
    process::{Run, wait_for},
    release, root, s3_servers, sdks,
    system::{self, Depth},
    tools,
    workspace::{self, BinDir, Binaries, cargo},
};

/// The simulation's own tests. They wait for the optimised build, as a debug one takes minutes.
const SIMULATION_TESTS: &str = "whole_runs::";

pub fn all(depth: Depth) -> Result<()> {
    let mut steps = Steps::default();
    steps.run("install tools", || {
        tools::for_sandboxes(Vmm::Qemu)?;
        s3_servers::seaweedfs()?;
        s3_servers::minio()?;
        tools::lab_firecracker().map(drop)
    })?;
    // The steps before it leave cores idle, as they wait for one crate, a download or a timer.
    let mut early_build = Binaries::start_building_for_checks()?;
    lint_steps(&mut steps)?;
    let minio = s3_servers::minio()?;
    let name = if minio.is_some() { "crate tests" } else { "crate tests, without MinIO" };
    steps.run(name, || crate_tests(depth, minio))?;
    let bin = steps.run("optimised build", || {
        // If it failed, the build that follows shows why.
        wait_for("the build", Duration::MAX, || early_build.ended())?;
        Binaries::for_checks()
    })?;
    let seed = steps.run("base template", || Seed::prepare(&bin))?;
    steps.run("system tests on QEMU", || system::on_qemu(&bin, Some(&seed), depth, &[]))?;
    // The lab VM has one CPU, so the simulation has the others.
    steps.run("Firecracker and simulation", || {
        thread::scope(|scope| {
            let simulation = scope.spawn(|| simulate_in_background(&bin));
            lab::run(&bin, &seed, depth, &lab::Options::default(), &[])?;
            simulation.join().expect("running a program does not panic")
        })
    })?;
    if depth.full {
        steps.run("demo", || demo::show(&bin))?;
        steps.run("playbooks", || playbooks::test(&bin, &[]))?;
        steps.run("install tests", release::test_installs)?;
    }
    Ok(())
}

pub fn simulate(bin: &BinDir, arguments: &[String]) -> Result<()> {
    Command::new(bin.program("simulate")?).args(arguments).run()
}

/// Runs the simulation's own tests and then its seeds. Each prints its report only at its end, so
/// that it interrupts no other output.
fn simulate_in_background(bin: &BinDir) -> Result<()> {
    let program = bin.program("simulate")?;
    let mut tests = cargo(&["test", "--locked", "--workspace", "--test", "simulation"]);
    tests.env("COPPICE_TEST_SIMULATE", &program).args(["--", "--test-threads=1", SIMULATION_TESTS]);
    let mut seeds = Command::new("nice");
    seeds.arg("-n19").arg(program);
    for mut command in [tests, seeds] {
        let output = command.output()?;
        io::stdout().write_all(&output.stdout)?;
        io::stderr().write_all(&output.stderr)?;
        ensure!(output.status.success(), "the simulation failed ({})", output.status);
    }
    Ok(())
}

pub fn lint() -> Result<()> {
    lint_steps(&mut Steps::default())
}

fn lint_steps(steps: &mut Steps) -> Result<()> {
    steps.run("rustfmt", || cargo(&["fmt", "--all", "--check"]).run())?;
    steps.run("shellcheck", || {
        tools::packages(&[tools::GIT, tools::SHELLCHECK])?;
        on_files("shellcheck", &[], &["*.sh", ".ci/run"])
    })?;
    steps.run("ruff", || {
        let ruff = tools::ruff()?;
        on_files(&ruff, &["check", "--no-cache"], &["*.py"])?;
        on_files(&ruff, &["format", "--no-cache", "--check"], &["*.py"])
    })?;
    steps.run("promtool", || {
        tools::packages(&[tools::PROMETHEUS])?;
        on_files("promtool", &["check", "rules"], &["monitoring/alerts.yml"])?;
        on_files("promtool", &["test", "rules"], &["monitoring/alerts.test.yml"])
    })?;
    steps.run("biome", sdks::lint)?;
    steps.run("ansible-lint", playbooks::lint)?;
    steps.run("mypy", || tools::mypy()?.current_dir(workspace::root()).run())?;
    steps.run("clippy", || {
        cargo(&["clippy", "--locked", "--workspace", "--all-targets", "--", "-D", "warnings"]).run()
    })
}

/// Runs a linter on the project's files that match `patterns`, committed or not.
fn on_files(linter: impl AsRef<OsStr>, arguments: &[&str], patterns: &[&str]) -> Result<()> {
    let listing = Command::new("git")
        .current_dir(workspace::root())
        .args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
        .args(patterns)
        .read()?;
    let files = listing.split('\0').filter(|file| workspace::root().join(file).is_file());
    Command::new(linter).current_dir(workspace::root()).args(arguments).args(files).run()
}

fn crate_tests(depth: Depth, minio: Option<PathBuf>) -> Result<()> {
    tools::packages(&[
        tools::BUILDAH,
        tools::CURL,
        tools::GIT,
        tools::IP,
        tools::PYTHON,
        tools::RSYNC,
        tools::REGISTRY,
        tools::MICROSOCKS,
        tools::SQUID,
    ])?;
    let mut test = cargo(&["test", "--locked", "--workspace"]);
    test.env("COPPICE_TEST_SEAWEEDFS", s3_servers::seaweedfs()?).envs(depth.variable());
    if !root::is_root() {
        root::ask("run the tests that make mounts, namespaces and files of other users")?;
        let runner = workspace::script("test-runner.sh");
        test.arg("--config").arg(format!("target.'cfg(unix)'.runner = [{runner:?}]"));
    }
    test.args(["--", "--skip", SIMULATION_TESTS]);
    if let Some(minio) = minio {
        test.env("COPPICE_TEST_MINIO", minio);
    } else {
        eprintln!("The storage tests run on SeaweedFS only: {}.", s3_servers::NO_MINIO);
        test.args(["--skip", "minio"]);
    }
    test.run()
}

/// Announces each step, and lists their times at the end, however that comes.
#[derive(Default)]
struct Steps(Vec<(&'static str, Duration, &'static str)>);

impl Steps {
    fn run<T>(&mut self, name: &'static str, step: impl FnOnce() -> Result<T>) -> Result<T> {
        eprintln!("\n==> {name}");
        let start = Instant::now();
        let outcome = step();
        let (time, verdict) = (start.elapsed(), if outcome.is_ok() { "ok" } else { "FAILED" });
        eprintln!("<== {name}: {verdict} in {:.1} s", time.as_secs_f64());
        self.0.push((name, time, verdict));
        outcome.context(name)
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        eprintln!();
        for (name, time, verdict) in &self.0 {
            eprintln!("{name:<28} {:>7.1} s  {verdict}", time.as_secs_f64());
        }
        let total: Duration = self.0.iter().map(|(_, time, _)| *time).sum();
        eprintln!("{:<28} {:>7.1} s", "total", total.as_secs_f64());
    }
}
