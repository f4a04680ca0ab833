//! Node.js at a pinned version, since Debian's is too old.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{host, process::Run, tools};

pub struct Node {
    bin: PathBuf,
}

impl Node {
    /// The release that builds and tests everything. It runs TypeScript directly.
    pub fn install() -> Result<Self> {
        Self::install_version("22.22.3")
    }

    /// A release of the oldest line that the SDK supports.
    pub fn install_oldest_supported() -> Result<Self> {
        Self::install_version("20.20.2")
    }

    fn install_version(version: &str) -> Result<Self> {
        let dir = tools::once(&format!("node-{version}"), |dir| match host::find("micromamba") {
            Some(micromamba) => tools::from_conda(&micromamba, &format!("nodejs={version}"), dir),
            None => download(version, dir),
        })?;
        Ok(Self { bin: dir.join("bin") })
    }

    pub fn program(&self) -> PathBuf {
        self.bin.join("node")
    }

    /// A `PATH` on which this `node` and its `npm` come first.
    pub fn path(&self) -> Result<OsString> {
        Ok(env::join_paths([self.bin.clone()].into_iter().chain(env::split_paths(&host::path())))?)
    }

    pub fn npm(&self, dir: &Path, arguments: &[&str]) -> Result<Command> {
        let mut npm = Command::new(self.bin.join("npm"));
        npm.env("PATH", self.path()?).current_dir(dir);
        npm.args(["--loglevel=error", "--no-audit", "--no-fund", "--no-update-notifier"]);
        npm.args(arguments);
        Ok(npm)
    }

    /// Installs exactly what the lock file in `dir` pins, and runs none of its scripts.
    pub fn install_locked(&self, dir: &Path) -> Result<()> {
        self.npm(dir, &["ci", "--include=dev", "--ignore-scripts"])?.read().map(drop)
    }
}

fn download(version: &str, dir: &Path) -> Result<()> {
    let release = format!("https://nodejs.org/dist/v{version}");
    let archive = format!("node-v{version}-linux-x64.tar.gz");
    let published = tools::curl(&format!("{release}/SHASUMS256.txt"))?.read()?;
    let sha256 = published.lines().find_map(|line| line.strip_suffix(&archive));
    let sha256 = sha256.with_context(|| format!("{release} has no {archive}"))?;
    tools::download(&format!("{release}/{archive}"), sha256.trim(), &dir.join(&archive))?;
    Command::new("tar").current_dir(dir).args(["-xf", &archive, "--strip-components=1"]).run()
}
