//! The system tests and the fleet, run on this host.

use std::{ffi::OsString, fs, path::Path, process::Command, time::Duration};

use anyhow::{Result, ensure};

use crate::{
    dev::{Seed, WHY_ROOT},
    e2b_sdks,
    host::Vmm,
    process::{self, BackgroundProcess, Run},
    projects, release,
    root::{self, Cache},
    s3_servers, test_images, tools,
    workspace::{self, BinDir},
};

const INTERPRETER: &str = "code-interpreter-v1";
const E2B_BASE: &str = "e2bdev-base";

#[derive(clap::Args, Clone, Copy)]
pub struct Depth {
    /// Include the slowest tests
    #[arg(long)]
    pub full: bool,
}

impl Depth {
    pub fn variable(self) -> Option<(&'static str, OsString)> {
        self.full.then(|| ("COPPICE_TEST_FULL", "1".into()))
    }
}

/// Which system tests to run. The suites are those in Python and TypeScript that need no fleet.
#[derive(Clone, Copy)]
pub enum Selection {
    All,
    Suites,
    AllButSuites,
}

impl Selection {
    fn variable(self) -> Option<(&'static str, OsString)> {
        let flag = match self {
            Self::All => return None,
            Self::Suites => "1",
            Self::AllButSuites => "0",
        };
        Some(("COPPICE_TEST_SUITES", flag.into()))
    }
}

/// Prepares the system tests, and gives their command to `run`, which may add arguments.
pub fn on_qemu(
    bin: &BinDir,
    seed: Option<&Seed>,
    depth: Depth,
    selection: Selection,
    run: impl FnOnce(&mut Command) -> Result<()>,
) -> Result<()> {
    // The network tests make what they serve with these.
    tools::packages(&[tools::GIT, tools::IP, tools::PYTHON, tools::SQUID])?;
    tools::packages(&[tools::BUILDAH, tools::BUSYBOX, tools::HAPROXY, tools::REGISTRY])?;
    if depth.full {
        tools::packages(&[tools::NODE, tools::PROMETHEUS, tools::SSH])?;
    }
    let cache = Cache::open()?;
    let mut variables = prepare(bin, Vmm::Qemu, &cache)?;
    if depth.full {
        fill(&cache, &bin.program("coppice")?, INTERPRETER)?;
        fill(&cache, &bin.program("coppice")?, E2B_BASE)?;
        variables.push(("COPPICE_TEST_VITE", e2b_sdks::install_vite()?.into()));
        let released = release::build_last()?.program("coppice")?;
        fill_for_earlier_build(&cache, &released)?;
        variables.push(("COPPICE_TEST_RELEASED_BINARY", released.into()));
        variables.push(("COPPICE_TEST_IMAGES", test_images::install()?.into()));
    }
    variables.extend(depth.variable());
    variables.extend(selection.variable());
    variables.push(("COPPICE_TEST_SDKS", e2b_sdks::install()?.into()));
    variables.extend(seed.map(|seed| ("COPPICE_TEST_SEED_DIR", seed.path().into())));
    variables.extend(projects::prepare(depth)?);
    let output = workspace::target().join("test-output");
    fs::create_dir_all(&output)?;
    variables.push(("COPPICE_TEST_OUTPUT", output.clone().into()));
    let outcome = run(&mut root::command(WHY_ROOT, &variables, bin.program("system-tests")?)?);
    root::chown_to_user(&output);
    outcome
}

/// The user's arguments, and a number of threads unless they chose one.
pub fn harness_arguments(threads: u8, given: &[String]) -> Vec<String> {
    let chosen = given.iter().any(|argument| argument.starts_with("--test-threads"));
    given.iter().cloned().chain((!chosen).then(|| format!("--test-threads={threads}"))).collect()
}

pub fn fleet(bin: &BinDir, dir: &Path) -> Result<()> {
    tools::packages(&[tools::HAPROXY, tools::IP])?;
    let (cache, vmm) = (Cache::open()?, Vmm::best());
    let variables = prepare(bin, vmm, &cache)?;
    let mut fleet = root::command(WHY_ROOT, &variables, BackgroundProcess::launcher())?;
    let mut fleet =
        BackgroundProcess::start(fleet.arg(bin.program("fleet")?).arg("--dir").arg(dir))?;
    let ended = process::wait_for("Ctrl-C", Duration::MAX, || fleet.ended());
    let status = ended.or_else(|_| fleet.stop(Duration::from_secs(60)))?;
    root::chown_to_user(dir);
    ensure!(status.success(), "the fleet failed ({status}); its logs are in {}", dir.display());
    Ok(())
}

/// Installs what the tests need, and returns the variables that tell them where it is.
pub fn prepare(bin: &BinDir, vmm: Vmm, cache: &Cache) -> Result<Vec<(&'static str, OsString)>> {
    tools::for_sandboxes(vmm)?;
    fill(cache, &bin.program("coppice")?, "base")?;
    Ok(vec![
        ("COPPICE_TEST_BINARY", bin.program("coppice")?.into()),
        ("COPPICE_TEST_VMM", vmm.name().into()),
        ("COPPICE_TEST_SEAWEEDFS", s3_servers::seaweedfs()?.into()),
        ("COPPICE_CACHE_DIR", cache.path().into()),
    ])
}

/// Fleets and network tests cannot download anything, so their templates must be cached first.
fn fill(cache: &Cache, binary: &Path, template: &str) -> Result<()> {
    let mut prepare = root::command(WHY_ROOT, &[], binary)?;
    prepare.args(["prepare", template, "--cache-dir"]).arg(cache.path()).run()
}

/// Caches `base` as an earlier build makes it. The lab VM boots from the newest kernel and disk in
/// the cache, so those that this adds are dated back.
pub fn fill_for_earlier_build(cache: &Cache, binary: &Path) -> Result<()> {
    let entries = || -> Result<Vec<_>> {
        fs::read_dir(cache.path())?.map(|entry| Ok(entry?.path())).collect()
    };
    let before = entries()?;
    fill(cache, binary, "base")?;
    for added in entries()?.iter().filter(|it| it.is_dir() && !before.contains(it)) {
        let mut touch = root::command(WHY_ROOT, &[], "touch")?;
        touch.args(["--no-create", "--date=@0", "vmlinuz", "disk"]).current_dir(added).run()?;
    }
    Ok(())
}
