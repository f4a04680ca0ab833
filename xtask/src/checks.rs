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
    e2b_sdks,
    host::Vmm,
    install_tests, lab, playbooks,
    process::{Run, wait_for},
    projects, root, s3_servers,
    system::{self, Depth, Selection},
    tools,
    workspace::{self, BinDir, Binaries, cargo, cargo_with_console},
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
    steps.run("console", projects::console)?;
    // The steps before it leave cores idle, as they wait for one crate, a download or a timer.
    let mut early_build = Binaries::start_building_for_checks()?;
    steps.run("install packages", || projects::prepare(depth))?;
    lint_steps(&mut steps)?;
    steps.run("Python and TypeScript tests", projects::unit_tests)?;
    let minio = s3_servers::minio()?;
    let name = if minio.is_some() { "crate tests" } else { "crate tests, without MinIO" };
    steps.run(name, || crate_tests(depth, minio))?;
    let bin = steps.run("optimised build", || {
        // If it failed, the build that follows shows why.
        wait_for("the build", Duration::MAX, || early_build.ended())?;
        Binaries::for_checks()
    })?;
    let seed = steps.run("base template", || Seed::prepare(&bin))?;
    steps.run("system tests on QEMU", || {
        system::on_qemu(&bin, Some(&seed), depth, Selection::AllButSuites, Command::run)
    })?;
    // The lab VM has one CPU, so the suites and the simulation have the others.
    steps.run("Firecracker, suites, simulation", || {
        thread::scope(|scope| {
            let others = scope.spawn(|| {
                let suites =
                    system::on_qemu(&bin, Some(&seed), depth, Selection::Suites, |tests| {
                        run_in_background("the suites", tests.arg("--test-threads=1"))
                    });
                suites.and(simulate_in_background(&bin))
            });
            lab::run(&bin, &seed, depth, &lab::Options::default(), &[])?;
            others.join().expect("running a program does not panic")
        })
    })?;
    if depth.full {
        steps.run("demo", || demo::show(&bin))?;
        steps.run("playbooks", || playbooks::test(&bin, &[]))?;
        steps.run("install tests", install_tests::run)?;
    }
    Ok(())
}

pub fn simulate(bin: &BinDir, arguments: &[String]) -> Result<()> {
    Command::new(bin.program("simulate")?).args(arguments).run()
}

/// Runs the simulation's own tests and then its seeds.
fn simulate_in_background(bin: &BinDir) -> Result<()> {
    let program = bin.program("simulate")?;
    let mut tests =
        cargo_with_console(&["test", "--locked", "--workspace", "--test", "simulation"])?;
    tests.env("COPPICE_TEST_SIMULATE", &program).args(["--", "--test-threads=1", SIMULATION_TESTS]);
    let mut seeds = Command::new("nice");
    seeds.arg("-n19").arg(program);
    run_in_background("the simulation's tests", &mut tests)?;
    run_in_background("the simulation", &mut seeds)
}

/// Prints a program's output only at its end, so that it interrupts no other's.
fn run_in_background(what: &str, command: &mut Command) -> Result<()> {
    let output = command.output()?;
    io::stdout().write_all(&output.stdout)?;
    io::stderr().write_all(&output.stderr)?;
    ensure!(output.status.success(), "{what} failed ({})", output.status);
    Ok(())
}

pub fn lint() -> Result<()> {
    lint_steps(&mut Steps::default())
}

fn lint_steps(steps: &mut Steps) -> Result<()> {
    steps.run("rustfmt", || cargo(&["fmt", "--all", "--check"]).run())?;
    steps.run("shellcheck", || {
        tools::packages(&[tools::SHELLCHECK])?;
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
    steps.run("biome", || {
        e2b_sdks::biome()?.current_dir(workspace::root()).args(["ci", "--error-on-warnings"]).run()
    })?;
    steps.run("tsc", projects::check_typescript)?;
    steps.run("ansible-lint", playbooks::lint)?;
    steps.run("mypy", || {
        tools::mypy()?.current_dir(workspace::root()).run()?;
        projects::check_python()
    })?;
    steps.run("clippy", || {
        let mut clippy = cargo_with_console(&["clippy", "--locked", "--workspace"])?;
        clippy.args(["--all-targets", "--", "-D", "warnings"]).run()
    })
}

/// Runs a linter on the project's files that match `patterns`, committed or not.
fn on_files(linter: impl AsRef<OsStr>, arguments: &[&str], patterns: &[&str]) -> Result<()> {
    let files = workspace::files(patterns)?;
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
    let mut test = cargo_with_console(&["test", "--locked", "--workspace"])?;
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
            eprintln!("{name:<32} {:>7.1} s  {verdict}", time.as_secs_f64());
        }
        let total: Duration = self.0.iter().map(|(_, time, _)| *time).sum();
        eprintln!("{:<32} {:>7.1} s", "total", total.as_secs_f64());
    }
}
