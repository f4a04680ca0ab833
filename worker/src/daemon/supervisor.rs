//! Starts, adopts and restarts a daemon. Daemons are separate processes so that VMs can outlive the
//! worker.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::Write,
    os::unix::{ffi::OsStrExt, fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use coppice_telemetry::LogFormat;
use tokio::{net::UnixStream, sync::Mutex};

use crate::sys::{oom, process::Process, systemd};

/// A killed worker may have left a daemon that holds the socket's lock but does not listen yet. The
/// one that we start then exits, and we wait this long for the other.
const OTHER_INSTANCE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a daemon may take to replace the process that listens on its socket.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// How to start a daemon.
#[derive(Clone, Debug)]
pub struct DaemonCommand {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    /// Where those arguments make it listen.
    pub socket: PathBuf,
}

/// A daemon's client.
pub trait Daemon: Clone {
    /// The daemon's name, which is also that of its log and pid files.
    const NAME: &str;
    /// The environment variables that the daemon inherits. `None` means all.
    const ENVIRONMENT: Option<&[&str]>;
    /// Whether VMs survive the end of the whole daemon. If so, one that runs with other arguments is
    /// killed and started again.
    const REPLACEABLE: bool;

    async fn connect(socket: &Path) -> Result<Self>;

    /// Tells the daemon to exit, unless a VM still needs it. Returns whether it will.
    async fn retire_if_unused(&self) -> Result<bool>;

    /// Has a daemon that an earlier worker process started run this worker's program, if it can.
    async fn upgrade(&self, _command: &DaemonCommand) {}

    /// Whether the daemon is alive and can replace the process that listens on its socket.
    fn replaces_its_process(&self) -> bool {
        false
    }

    fn environment() -> Vec<(OsString, OsString)> {
        let inherited = |name: &OsString| {
            Self::ENVIRONMENT.is_none_or(|names| names.iter().any(|kept| name == kept))
        };
        let format = (LogFormat::VARIABLE.into(), LogFormat::of_this_process().name().into());
        std::env::vars_os().filter(|(name, _)| inherited(name)).chain([format]).collect()
    }
}

#[derive(Clone)]
pub struct RunningDaemon<D> {
    pub client: D,
    /// The process that listened on the socket when [`Supervisor::get`] returned this.
    pub process: Process,
}

impl<D: Daemon> RunningDaemon<D> {
    pub fn has_ended(&self) -> bool {
        self.process.has_exited() && !self.client.replaces_its_process()
    }
}

pub struct Supervisor<D> {
    command: DaemonCommand,
    data_dir: PathBuf,
    current: Mutex<Option<RunningDaemon<D>>>,
}

impl<D: Daemon> Supervisor<D> {
    pub fn new(command: DaemonCommand, data_dir: &Path) -> Self {
        Self { command, data_dir: data_dir.to_owned(), current: Mutex::default() }
    }

    /// Returns the running daemon. Adopts or starts one if necessary.
    pub async fn get(&self) -> Result<RunningDaemon<D>> {
        let mut current = self.current.lock().await;
        if let Some(daemon) = current.as_ref() {
            if !daemon.process.has_exited() {
                return Ok(daemon.clone());
            }
            self.wait_for_successor(daemon).await?;
        }
        let daemon = match self.adopt().await {
            Some(daemon) if current.is_none() => {
                daemon.client.upgrade(&self.command).await;
                daemon
            }
            Some(daemon) => daemon,
            None => self.spawn().await.with_context(|| format!("starting the {}", D::NAME))?,
        };
        // Only operators read the pid file, so a full disk need not stop the worker here.
        _ = fs::write(self.file("pid"), format!("{}\n", daemon.process.pid()));
        Ok(current.insert(daemon).clone())
    }

    /// Returns the last known daemon, which may have exited. Starts none.
    pub async fn current(&self) -> Option<RunningDaemon<D>> {
        self.current.lock().await.clone()
    }

    /// Adopts the daemon of an earlier worker process, if there is one. Starts none.
    pub async fn find(&self) -> Option<RunningDaemon<D>> {
        let mut current = self.current.lock().await;
        *current = self.adopt().await;
        current.clone()
    }

    /// Ends the daemon, unless a VM still needs it.
    pub async fn release(&self) -> Result<()> {
        let Some(daemon) = self.current.lock().await.take() else { return Ok(()) };
        if daemon.has_ended() || daemon.client.retire_if_unused().await? {
            daemon.process.exited().await;
            while !daemon.has_ended() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            // A daemon that has dropped root cannot remove its own files.
            let socket = &self.command.socket;
            for file in [socket, &socket.with_added_extension("lock"), &self.file("pid")] {
                _ = fs::remove_file(file);
            }
        }
        Ok(())
    }

    /// Whether a daemon has other arguments than this worker would give it, or another program file.
    pub fn is_outdated(&self, process: &Process) -> bool {
        let identity = |file: &Path| fs::metadata(file).map(|it| (it.dev(), it.ino())).ok();
        let (ours, theirs) = (identity(&self.command.program), identity(&process.proc("exe")));
        !self.has_our_arguments(process) || ours.is_some() && theirs.is_some() && ours != theirs
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.data_dir.join(D::NAME).with_extension(extension)
    }

    /// Waits until a daemon whose process has exited either listens in a new one, or has ended.
    async fn wait_for_successor(&self, daemon: &RunningDaemon<D>) -> Result<()> {
        let deadline = Instant::now() + SUCCESSOR_TIMEOUT;
        while !daemon.has_ended() && !self.listener().await.is_ok_and(|it| !it.has_exited()) {
            ensure!(Instant::now() < deadline, "the {} has neither exited nor recovered", D::NAME);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Connects to the daemon of an earlier worker process. A replaceable one is killed if it has
    /// other arguments or does not answer.
    async fn adopt(&self) -> Option<RunningDaemon<D>> {
        let process = self.listener().await.ok()?;
        let fit = !D::REPLACEABLE || self.has_our_arguments(&process);
        if fit && let Ok(client) = D::connect(&self.command.socket).await {
            oom::protect(&process);
            return Some(RunningDaemon { client, process });
        }
        if D::REPLACEABLE {
            process.kill();
            process.exited().await;
        }
        None
    }

    fn has_our_arguments(&self, process: &Process) -> bool {
        let line = fs::read(process.proc("cmdline")).unwrap_or_default();
        let words = line.strip_suffix(&[0]).unwrap_or_default().split(|&byte| byte == 0);
        words.skip(1).eq(self.command.arguments.iter().map(|word| word.as_bytes()))
    }

    async fn listener(&self) -> Result<Process> {
        let peer = UnixStream::connect(&self.command.socket).await?.peer_cred()?;
        Ok(Process::open(peer.pid().context("it has no pid")?)?)
    }

    async fn spawn(&self) -> Result<RunningDaemon<D>> {
        let log = self.file("log");
        let mut command = Command::new(&self.command.program);
        command.args(&self.command.arguments).current_dir("/").env_clear().envs(D::environment());
        // A full filesystem may refuse the log file, and the daemon must start even then.
        let stderr = File::create(&log).map_or_else(|_| Stdio::null(), Stdio::from);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr);
        let survivor_cgroup_files = systemd::survivor_cgroup_files()?;
        let detach = move || {
            nix::unistd::setsid()?;
            survivor_cgroup_files.iter().try_for_each(|mut file| file.write_all(b"0"))
        };
        // SAFETY: The closure makes system calls only. It neither allocates nor takes a lock.
        unsafe { command.pre_exec(detach) };
        let child = Process::open(command.spawn()?.id().try_into()?)?;
        child.reap_later();
        let mut exited_at = None;
        loop {
            if let Ok(process) = self.listener().await
                && let Ok(client) = D::connect(&self.command.socket).await
            {
                return Ok(RunningDaemon { client, process });
            }
            if child.has_exited()
                && exited_at.get_or_insert_with(Instant::now).elapsed() > OTHER_INSTANCE_TIMEOUT
            {
                bail!("it exited: {}", fs::read_to_string(&log).unwrap_or_default().trim());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
