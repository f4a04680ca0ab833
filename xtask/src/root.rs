//! Borrowing root, and leaving nothing behind that only root could remove.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use anyhow::{Context, Result};
use nix::unistd::{getegid, geteuid, mkdtemp};

use crate::{host, process::Run, workspace};

pub fn is_root() -> bool {
    geteuid().is_root()
}

/// Makes sure that sudo will not prompt for a while. Each reason is given once.
pub fn ask(reason: &'static str) -> Result<()> {
    static GIVEN: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    if is_root() {
        return Ok(());
    }
    let mut given = GIVEN.lock().expect("nothing panics with it held");
    if !given.contains(&reason) {
        eprintln!("Using sudo to {reason}.");
        given.push(reason);
    }
    Command::new("sudo").arg("true").run().with_context(|| format!("it takes root to {reason}"))
}

/// A command that runs as root, with our tools, Coppice's settings and `variables`.
pub fn command(
    reason: &'static str,
    variables: &[(&str, OsString)],
    program: impl AsRef<OsStr>,
) -> Result<Command> {
    ask(reason)?;
    let mut command = elevated("env");
    let inherited = settings();
    let inherited = inherited.iter().map(|(name, value)| (name.as_str(), value.clone()));
    for (name, value) in inherited.chain([("PATH", host::path())]).chain(variables.iter().cloned())
    {
        if is_root() {
            command.env(name, value);
        } else {
            // sudo empties the environment.
            command.arg([OsStr::new(name), &value].join(OsStr::new("=")));
        }
    }
    command.arg(program);
    Ok(command)
}

/// The variables of ours that are meant for Coppice or its tests. Those that point a client at a
/// cluster stay behind: tasks only ever talk to one that they started.
pub fn settings() -> Vec<(String, OsString)> {
    const PASSED: [&str; 6] = [
        "COPPICE_TEST_",
        "COPPICE_BENCH_",
        "COPPICE_LOG",
        "COPPICE_DEBIAN_MIRROR",
        "RUST_LOG",
        "RUST_BACKTRACE",
    ];
    env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
        .filter(|(name, _)| PASSED.iter().any(|prefix| name.starts_with(prefix)))
        .collect()
}

fn elevated(program: &str) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

/// Runs a step of cleanup, which goes ahead even after an interrupt.
fn run_cleanup(command: &mut Command, path: &Path) {
    if !command.arg(path).status().is_ok_and(|status| status.success()) {
        eprintln!("warning: could not clean up {}", path.display());
    }
}

/// Gives the user a file or folder that root wrote.
pub fn chown_to_user(path: &Path) {
    if !is_root() && path.exists() {
        run_cleanup(elevated("chown").arg("-hR").arg(format!("{}:{}", geteuid(), getegid())), path);
    }
}

/// Where Coppice keeps the guest kernel and base disk that it builds as root.
pub struct Cache(PathBuf);

impl Cache {
    pub fn open() -> Result<Self> {
        let chosen = env::var_os("COPPICE_CACHE_DIR").map(PathBuf::from);
        let dir = chosen.unwrap_or_else(|| workspace::target().join("cache"));
        fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        Ok(Self(std::path::absolute(dir)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        // Otherwise `cargo clean` would fail.
        if self.0.starts_with(workspace::target()) {
            chown_to_user(&self.0);
        }
    }
}

/// A temporary folder outside the checkout, removed even if root has written to it.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(purpose: &str) -> Result<Self> {
        // /tmp is often kept in memory, and these hold disk images.
        let template = format!("/var/tmp/coppice-{purpose}-XXXXXX");
        mkdtemp(template.as_str()).map(Self).context("cannot make a folder in /var/tmp")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        run_cleanup(elevated("rm").args(["-rf", "--one-file-system"]), &self.0);
    }
}
