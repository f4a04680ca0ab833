//! A long-lived process of ours, which can be stopped, killed and started again.

use std::{
    env,
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use crate::{
    Settings, eventually,
    host::{self, Process},
};

const LOG_LINES: usize = 40;

/// Dropping it kills the process.
pub struct Server {
    name: String,
    log: PathBuf,
    child: Mutex<Option<Child>>,
}

impl Server {
    pub fn new(name: &str, log: PathBuf) -> Self {
        Self { name: name.into(), log, child: Mutex::default() }
    }

    pub fn start(&self, command: &mut Command) -> Result<()> {
        self.exit_status()?;
        let mut log = File::options().create(true).append(true).open(&self.log)?;
        writeln!(log, "--- starting ---")?;
        let child = command.stdout(log.try_clone()?).stderr(log).process_group(0).spawn();
        *self.child.lock() = Some(child.with_context(|| format!("starting {}", self.name))?);
        Ok(())
    }

    pub fn process(&self) -> Result<Process> {
        let pid = self.child.lock().as_ref().map(Child::id);
        pid.and_then(Process::find).with_context(|| format!("{} is not running", self.name))
    }

    /// Fails if it has ended by itself.
    pub fn check(&self) -> Result<()> {
        match self.exit_status()? {
            Some(status) => bail!("{} ended, {status}", self.name),
            None => Ok(()),
        }
    }

    /// Sends SIGTERM, and requires a clean exit.
    pub async fn stop(&self) -> Result<()> {
        self.stop_with(Signal::SIGTERM).await
    }

    /// Asserts on a clean exit.
    pub async fn stop_with(&self, signal: Signal) -> Result<()> {
        let status = self.end(signal).await?;
        ensure!(status.success(), "after {signal}, {} ended with {status}", self.name);
        Ok(())
    }

    pub async fn end(&self, signal: Signal) -> Result<ExitStatus> {
        self.process()?.signal(signal);
        self.ended().await
    }

    pub async fn ended(&self) -> Result<ExitStatus> {
        eventually(&format!("{} to exit", self.name), async || self.exit_status()).await
    }

    /// The file that takes all its output.
    pub fn log(&self) -> &Path {
        &self.log
    }

    pub fn log_tail(&self) -> String {
        format!("the log of {} ends:\n{}\n", self.name, host::tail(&self.log, LOG_LINES))
    }

    /// Reaps it, if it has ended.
    fn exit_status(&self) -> Result<Option<ExitStatus>> {
        let mut child = self.child.lock();
        let status = child.as_mut().map(Child::try_wait).transpose()?.flatten();
        child.take_if(|_| status.is_some());
        Ok(status)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(child) = self.child.get_mut() {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

/// The binary under test, for a role. It may use only the store and the cluster that a test names,
/// never the caller's.
pub fn coppice() -> Command {
    coppice_under(&[], &Settings::get().binary)
}

/// The same for any build, as an argument of the program that `wrapper` names, if it is not empty.
pub(crate) fn coppice_under(wrapper: &[String], binary: &Path) -> Command {
    const KEPT: [&str; 3] = ["COPPICE_CACHE_DIR", "COPPICE_DEBIAN_MIRROR", "COPPICE_LOG"];
    let words = wrapper.iter().map(Path::new).chain([binary]);
    let words: Vec<_> = words.collect();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("AWS_") || name.starts_with("COPPICE_") && !KEPT.contains(&&*name) {
            command.env_remove(name);
        }
    }
    let direct = env::var("NO_PROXY").or_else(|_| env::var("no_proxy")).unwrap_or_default();
    command.env("NO_PROXY", format!("127.0.0.1,{direct}")).stdin(Stdio::null());
    command
}

/// The binary under test, as a client of one cluster.
pub(crate) fn cli(url: &str, key: &str, args: &[&str]) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(&Settings::get().binary);
    command.args(args).env("COPPICE_URL", url).env("COPPICE_API_KEY", key);
    // A test must not read the caller's Docker logins, or run their credential helpers.
    command.env("DOCKER_CONFIG", "/nonexistent");
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}
