//! The checkout: where things are in it, and building it.

use std::{
    env,
    ffi::OsString,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};

use crate::{
    process::{BackgroundProcess, Run},
    projects, tools,
};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

pub fn script(name: &str) -> PathBuf {
    root().join("xtask/scripts").join(name)
}

/// The project's files that match git's `patterns`, committed or not, relative to the root.
pub fn files(patterns: &[&str]) -> Result<Vec<String>> {
    tools::packages(&[tools::GIT])?;
    let listing = Command::new("git")
        .current_dir(root())
        .args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
        .args(patterns)
        .read()?;
    let files = listing.split('\0').filter(|file| root().join(file).is_file());
    Ok(files.map(str::to_owned).collect())
}

/// Cargo for a command that compiles the product. They all share one build of the console.
pub fn cargo_with_console(arguments: &[&str]) -> Result<Command> {
    let mut cargo = cargo(arguments);
    cargo.env(projects::CONSOLE_DIR, projects::console()?);
    Ok(cargo)
}

pub fn cargo(arguments: &[&str]) -> Command {
    cargo_under(&[], arguments)
}

/// Runs cargo as an argument of the programs in `wrappers`.
fn cargo_under(wrappers: &[OsString], arguments: &[&str]) -> Command {
    let program = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let words = [wrappers, &[program]].concat();
    let mut cargo = Command::new(&words[0]);
    cargo.current_dir(root()).args(&words[1..]).args(arguments);
    // `cargo run` describes xtask in these. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Where the programs under test come from.
#[derive(clap::Args, Default)]
pub struct Binaries {
    /// Use the binaries that are already in the target folder
    #[arg(long)]
    no_build: bool,
    /// Use the binaries in this folder, and build nothing
    #[arg(long, value_name = "DIR", env = "XTASK_BIN_DIR")]
    bin_dir: Option<PathBuf>,
}

impl Binaries {
    /// The product and the system tests, built incrementally.
    pub fn for_tests(&self) -> Result<BinDir> {
        self.build("system", &test_programs(&["coppice", "system-tests"]))
    }

    pub fn simulation(&self) -> Result<BinDir> {
        self.build("system", &test_programs(&["simulate"]))
    }

    /// All that `cargo xtask test` runs.
    pub fn for_checks() -> Result<BinDir> {
        Self::default().build("system", &checked_programs())
    }

    /// Starts the build of [`Self::for_checks`] silently and at the lowest priority.
    pub fn start_building_for_checks() -> Result<BackgroundProcess> {
        let wrappers = [BackgroundProcess::launcher().into(), "nice".into(), "-n19".into()];
        let mut build = cargo_under(&wrappers, &["build", "--locked", "--profile", "system"]);
        build.env(projects::CONSOLE_DIR, projects::console()?);
        BackgroundProcess::start(build.args(checked_programs()).stderr(Stdio::null()))
    }

    pub fn product(&self) -> Result<BinDir> {
        self.build("release", &["--package", "coppice"])
    }

    /// The product exactly as users run it, and a program that drives it. They are built in turn,
    /// so that a feature which only the second needs cannot reach the first.
    pub fn product_with(&self, package: &str, program: &str) -> Result<BinDir> {
        self.product()?;
        self.build("release", &["-p", "coppice", "-p", package, "--bin", program])
    }

    fn build(&self, profile: &str, arguments: &[&str]) -> Result<BinDir> {
        if let Some(dir) = &self.bin_dir {
            return Ok(BinDir(path::absolute(dir)?));
        }
        if !self.no_build {
            cargo_with_console(&["build", "--locked", "--profile", profile])?
                .args(arguments)
                .run()?;
        }
        Ok(BinDir(target().join(profile)))
    }
}

/// Cargo's arguments for these programs. The packages are always the same, so that their
/// dependencies have the same features and are built once.
fn test_programs<'a>(programs: &[&'a str]) -> Vec<&'a str> {
    let mut arguments = vec!["-p", "coppice", "-p", "coppice-tests", "-p", "coppice-simulation"];
    arguments.extend(programs.iter().flat_map(|name| ["--bin", *name]));
    arguments
}

/// A full check often builds from nothing, which is quickest with one codegen unit for each crate.
fn checked_programs() -> Vec<&'static str> {
    let mut arguments = test_programs(&["coppice", "system-tests", "simulate"]);
    arguments.extend(["--config", "profile.system.incremental=false"]);
    arguments.extend(["--config", "profile.system.codegen-units=1"]);
    arguments
}

/// A folder of built programs.
pub struct BinDir(pub PathBuf);

impl BinDir {
    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        ensure!(path.is_file(), "there is no {}: build it first", path.display());
        Ok(path)
    }
}
