//! The `coppice dev` that a check runs as its child.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::Args;
use coppice_client::{Client, api::SandboxFilter};
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

use crate::{connection, host::dev};

const POLL: Duration = Duration::from_millis(50);
/// How long a start, or each step of a close, may take.
const STEP_TIMEOUT: Duration = Duration::from_secs(120);
const SHOWN_LOG_LINES: usize = 15;

pub struct Cluster {
    dir: PathBuf,
    flags: Vec<OsString>,
    child: Option<Child>,
}

impl Cluster {
    pub fn new(dir: &Path, flags: Vec<OsString>) -> Self {
        Self { dir: dir.to_owned(), flags, child: None }
    }

    /// Starts it unless it runs, and waits until it serves.
    pub async fn start(&mut self) -> Result<Client> {
        if !self.is_running() {
            _ = fs::remove_file(self.dir.join("env"));
            self.child = Some(self.command()?.spawn().context("starting `coppice dev`")?);
        }
        let ready = async {
            loop {
                ensure!(self.is_running(), "a worker does not start with these settings");
                match connection::read_env_file(&self.dir) {
                    Ok((url, key)) => return Ok(Client::new(url, key)?),
                    Err(_) => sleep(POLL).await,
                }
            }
        };
        let client = timeout(STEP_TIMEOUT, ready).await.context("the worker did not become ready");
        client.flatten().map_err(|error| self.with_log(&error))
    }

    /// Deletes every sandbox, and stops it.
    pub async fn close(mut self) -> Result<()> {
        // One that has crashed is started again, to adopt the VMs that it left.
        let client = self.start().await?;
        let delete = async {
            for sandbox in client.sandboxes(&SandboxFilter::default()).await? {
                client.delete_sandbox(&sandbox.id).await?;
            }
            while has_vms(&self.dir) {
                sleep(POLL).await;
            }
            anyhow::Ok(())
        };
        let deleted = timeout(STEP_TIMEOUT, delete).await.context("its VMs did not end").flatten();
        let stopped = self.stop().await;
        deleted.and(stopped).map_err(|error| self.with_log(&error))
    }

    /// Adds the end of its log to an error, since the log is about to be removed.
    pub fn with_log(&self, error: &Error) -> Error {
        let log = fs::read_to_string(self.log()).unwrap_or_default();
        let lines = Vec::from_iter(log.lines());
        let tail = lines[lines.len().saturating_sub(SHOWN_LOG_LINES)..].join("\n");
        anyhow!("{error:#}\nthe worker's log ends:\n{tail}")
    }

    async fn stop(&mut self) -> Result<()> {
        let Some(mut child) = self.child.take() else { return Ok(()) };
        if let Some(pid) = child.id() {
            kill(Pid::from_raw(pid.try_into()?), Signal::SIGTERM)?;
        }
        let status =
            timeout(STEP_TIMEOUT, child.wait()).await.context("the worker did not stop")??;
        ensure!(status.success(), "the worker did not stop cleanly ({status})");
        Ok(())
    }

    fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    fn log(&self) -> PathBuf {
        self.dir.with_extension("log")
    }

    fn command(&self) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["dev", "--listen=127.0.0.1:0", "--data-dir"]).arg(&self.dir);
        command.args(&self.flags);
        // The worker's environment would point the child at the fleet's bucket, and at ports that
        // are in use.
        let settings = dev::Args::augment_args(clap::Command::new(""));
        for variable in settings.get_arguments().filter_map(clap::Arg::get_env) {
            command.env_remove(variable);
        }
        let log = File::options().create(true).append(true).open(self.log())?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        // Ctrl-C must not reach it before its sandboxes are deleted, and it must not outlive us.
        command.process_group(0);
        // SAFETY: The closure makes one system call. It neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        Ok(command)
    }
}

/// Whether the `coppice dev` with this data directory has any VM left.
pub fn has_vms(dir: &Path) -> bool {
    fs::read_dir(dir.join("worker/vms")).is_ok_and(|mut entries| entries.next().is_some())
}
