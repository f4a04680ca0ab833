//! The checkout: where things are in it, and building it.

use std::{
    env,
    ffi::OsString,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};

use crate::process::{Run, Tethered};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

pub fn script(name: &str) -> PathBuf {
    root().join("xtask/scripts").join(name)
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
    pub fn for_tests(&self) -> Result<Bin> {
        self.build("system", &selection(&TEST_PROGRAMS))
    }

    /// Starts the build of [`Self::for_tests`] silently and at the lowest priority.
    pub fn start_building_for_tests() -> Result<Tethered> {
        let wrappers = [Tethered::launcher().into(), "nice".into(), "-n19".into()];
        let mut build = cargo_under(&wrappers, &["build", "--locked", "--profile", "system"]);
        Tethered::start(build.args(selection(&TEST_PROGRAMS)).stderr(Stdio::null()))
    }

    /// As users run it.
    pub fn released_with(&self, program: &str) -> Result<Bin> {
        self.build("release", &selection(&[program]))
    }

    pub fn product(&self) -> Result<Bin> {
        self.build("release", &["--package", "coppice"])
    }

    fn build(&self, profile: &str, selection: &[&str]) -> Result<Bin> {
        if let Some(dir) = &self.bin_dir {
            return Ok(Bin(path::absolute(dir)?));
        }
        if !self.no_build {
            cargo(&["build", "--locked", "--profile", profile]).args(selection).run()?;
        }
        Ok(Bin(target().join(profile)))
    }
}

const TEST_PROGRAMS: [&str; 2] = ["system-tests", "simulate"];

/// The product and some of the programs that drive it. The packages are always the same, so that
/// their dependencies have the same features and are built once.
fn selection<'a>(programs: &[&'a str]) -> Vec<&'a str> {
    let mut selection = vec!["-p", "coppice", "-p", "coppice-tests", "-p", "coppice-simulation"];
    selection.extend(["coppice"].iter().chain(programs).flat_map(|name| ["--bin", *name]));
    selection
}

/// A folder of built programs.
pub struct Bin(pub PathBuf);

impl Bin {
    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        ensure!(path.is_file(), "there is no {}: build it first", path.display());
        Ok(path)
    }
}
