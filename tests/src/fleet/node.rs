//! One process of a fleet, and the machine that it stands for.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use coppice_mesh::Role;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use crate::{HostResources, Namespace, Server, Settings, server, until};

/// It derefs to its process. Its files in the fleet's directory are named after it.
pub struct Node {
    pub name: String,
    pub role: Role,
    pub address: SocketAddr,
    dir: PathBuf,
    binary: Mutex<PathBuf>,
    variables: Vec<(&'static str, String)>,
    // These three drop in this order.
    server: Server,
    pub resources: HostResources,
    namespace: Option<Namespace>,
}

impl Node {
    pub(super) fn new(
        fleet_dir: &Path,
        (role, name, address): (Role, String, SocketAddr),
        namespace: Option<Namespace>,
        binary: PathBuf,
        variables: Vec<(&'static str, String)>,
    ) -> Self {
        let dir = fleet_dir.join(&name);
        let server = Server::new(&name, dir.with_extension("log"));
        let resources = HostResources::new(dir.join("worker"));
        let binary = Mutex::new(binary);
        Self { name, role, address, dir, binary, variables, server, resources, namespace }
    }

    pub fn data_dir(&self) -> &Path {
        &self.dir
    }

    /// The path of one of the node's files, such as its `toml`, `token` or `pid`.
    pub fn file(&self, extension: &str) -> PathBuf {
        self.dir.with_extension(extension)
    }

    /// Starts it on the data that it has, unless it runs, and waits until it listens.
    pub async fn ensure_running(&self) -> Result<()> {
        self.launch()?;
        let connects =
            || Ok(TcpStream::connect_timeout(&self.address, Duration::from_secs(1)).is_ok());
        let listens = async || self.check().and_then(|()| self.enter(connects));
        until(&format!("{} to listen", self.name), listens).await.with_context(|| self.log_tail())
    }

    /// Starts it, unless it runs.
    pub fn launch(&self) -> Result<()> {
        self.launch_with(&[])
    }

    /// Restarts it on the binary under test.
    pub async fn upgrade(&self) -> Result<()> {
        self.binary.lock().clone_from(&Settings::get().binary);
        self.restart_with(&[]).await
    }

    /// Stops it, starts it with more variables, and waits until it is ready.
    pub async fn restart_with(&self, variables: &[(&str, &str)]) -> Result<()> {
        self.stop().await?;
        self.launch_with(variables)?;
        self.ready().await
    }

    pub async fn ready(&self) -> Result<()> {
        let is_ready =
            async || self.check().map(|()| matches!(self.http_get("/readyz"), Ok((200, _))));
        until(&format!("{} to be ready", self.name), is_ready).await
    }

    pub fn metrics_address(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.address.port() + 2000)
    }

    /// The status and text of a page at that address.
    pub fn http_get(&self, path: &str) -> Result<(u16, String)> {
        super::on(self, async || {
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
            let page =
                client.get(format!("http://{}{path}", self.metrics_address())).send().await?;
            Ok((page.status().as_u16(), page.text().await?))
        })
    }

    fn launch_with(&self, variables: &[(&str, &str)]) -> Result<()> {
        if self.process().is_err() {
            self.enter(|| self.server.start(self.command(&[]).envs(variables.iter().copied())))?;
            fs::write(self.file("pid"), format!("{}\n", self.process()?.id()))?;
        }
        Ok(())
    }

    /// Stops it as a restart of its service would. A worker's VMs and daemons live on.
    pub async fn stop(&self) -> Result<()> {
        let is_worker = self.role == Role::Worker;
        self.stop_with(if is_worker { Signal::SIGHUP } else { Signal::SIGTERM }).await
    }

    /// Sends SIGKILL to its process alone. A worker's VMs and daemons live on.
    pub async fn kill(&self) -> Result<()> {
        self.resources.record_seen();
        self.end(Signal::SIGKILL).await.map(drop)
    }

    /// Ends all that its stopped process has left running, as the end of a host's shutdown does.
    pub fn cut_power(&self) {
        self.resources.cut_power();
    }

    /// Ends it and all that it started, and empties its disk.
    pub async fn destroy(&self) -> Result<()> {
        if self.process().is_ok() {
            self.kill().await?;
        }
        self.resources.cut_power();
        fs::remove_dir_all(&self.dir).with_context(|| format!("wiping {}", self.name))
    }

    /// Its own command line with more words, for [`Self::enter`].
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = server::coppice_under(&[], &self.binary.lock());
        command.arg(self.role.name()).arg("--config").arg(self.file("toml")).args(words);
        // Every resume is a real restore, unless a test restarts the worker with standby on.
        command.env("COPPICE_STANDBY_S", "0").envs(self.variables.iter().cloned());
        command
    }

    /// Runs one of its role's subcommands on its machine, and returns the line that it prints.
    pub fn run_subcommand(&self, words: &[&str]) -> Result<String> {
        let output = self.enter(|| Ok(self.command(words).output()?))?;
        ensure!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    /// Does `work` on its machine.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        match &self.namespace {
            Some(namespace) => namespace.enter(work),
            None => work(),
        }
    }
}

impl Deref for Node {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}
