//! Keeps a pager running. It is a process of its own, so that VMs outlive the worker.

use std::{
    ffi::OsString,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use coppice_pager::Pager;
use tokio::{net::UnixStream, sync::Mutex};

use crate::jail::Process;

/// How to start a pager.
#[derive(Clone, Debug)]
pub struct PagerCommand {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    /// Where those arguments make it listen.
    pub socket: PathBuf,
}

#[derive(Clone)]
pub struct RunningPager {
    pub client: Pager,
    pub process: Process,
}

pub struct PagerKeeper {
    command: PagerCommand,
    data_dir: PathBuf,
    current: Mutex<Option<RunningPager>>,
}

impl PagerKeeper {
    pub fn new(command: PagerCommand, data_dir: &Path) -> Self {
        Self { command, data_dir: data_dir.to_owned(), current: Mutex::default() }
    }

    /// The pager, which is started if there is none.
    pub async fn get(&self) -> Result<RunningPager> {
        let mut current = self.current.lock().await;
        if let Some(pager) = current.as_ref().filter(|pager| !pager.process.has_exited()) {
            return Ok(pager.clone());
        }
        let pager = match self.connect().await {
            Ok(pager) => pager,
            Err(_) => self.spawn().await.context("starting the pager")?,
        };
        // For operators only, so a full disk need not stop the worker here.
        _ = fs::write(self.pid_file(), format!("{}\n", pager.process.pid()));
        Ok(current.insert(pager).clone())
    }

    pub async fn detach(&self, name: &str) -> Result<()> {
        match self.get().await?.client.detach(name).await {
            // Its attachments went with it.
            Err(error) if error.is_gone() => Ok(()),
            result => Ok(result?),
        }
    }

    /// Ends the pager, unless a VM still needs it.
    pub async fn release(&self) -> Result<()> {
        let current = self.current.lock().await.take();
        let Some(pager) = current.filter(|pager| !pager.process.has_exited()) else {
            return Ok(());
        };
        if pager.client.attachments().await?.is_empty() {
            pager.client.retire().await?;
            pager.process.exited().await;
            fs::remove_file(self.pid_file())?;
        }
        Ok(())
    }

    fn pid_file(&self) -> PathBuf {
        self.data_dir.join("pager.pid")
    }

    async fn connect(&self) -> Result<RunningPager> {
        let peer = UnixStream::connect(&self.command.socket).await?.peer_cred()?;
        let process = Process::open(peer.pid().context("the pager has no pid")?)?;
        Ok(RunningPager { client: Pager::connect(&self.command.socket).await?, process })
    }

    async fn spawn(&self) -> Result<RunningPager> {
        let log = self.data_dir.join("pager.log");
        let mut command = Command::new(&self.command.program);
        command.args(&self.command.arguments).current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?);
        // SAFETY: The closure makes one system call. It neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
        let process = Process::open(command.spawn()?.id().try_into()?)?;
        process.reap_later();
        loop {
            if let Ok(pager) = self.connect().await {
                return Ok(pager);
            }
            tokio::select! {
                () = process.exited() => bail!("it exited: {}", fs::read_to_string(&log)?.trim()),
                () = tokio::time::sleep(Duration::from_millis(5)) => {}
            }
        }
    }
}
