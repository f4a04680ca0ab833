//! A `coppice dev` in a folder of its own, which can be stopped, killed and started again.

use std::{fs, path::PathBuf, process::Command, sync::Arc};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client,
    api::{CreateSandbox, SandboxFilter},
};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder};
use tempfile::TempDir;

use crate::{
    Footprint, Guest, Settings, eventually,
    guest::Cluster,
    host::{Process, Vm},
    server::{self, Server},
    within,
};

#[derive(Clone, Debug, Default)]
pub struct DevOptions {
    flags: Vec<String>,
    env: Vec<(String, String)>,
    seed: Option<PathBuf>,
    wrapper: Vec<String>,
}

impl DevOptions {
    #[must_use]
    pub fn flag(mut self, name: &str, value: impl ToString) -> Self {
        self.flags.extend([name.to_owned(), value.to_string()]);
        self
    }

    #[must_use]
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.push((name.to_owned(), value.to_string()));
        self
    }

    /// Puts words before its command line. They must end by executing it, in the same process.
    #[must_use]
    pub fn wrapper(self, wrapper: Vec<String>) -> Self {
        Self { wrapper, ..self }
    }

    /// Starts from a copy of the run's seed folder, if it has one. That brings its own store.
    #[must_use]
    pub fn seeded(self) -> Self {
        Self { seed: Settings::get().seed_dir.clone(), ..self }
    }
}

/// End it with [`Self::close`], which reports leaks. Dropping it removes whatever is left by force.
pub struct Dev {
    options: DevOptions,
    door: Mutex<Option<Door>>,
    // These three drop in this order.
    server: Server,
    footprint: Footprint,
    root: TempDir,
}

/// How to reach one start of it. The port changes each time.
#[derive(Clone)]
struct Door {
    url: String,
    key: String,
    client: Client,
    http: reqwest::Client,
}

impl Dev {
    /// Answers once it serves requests.
    pub async fn start(options: DevOptions) -> Result<Arc<Self>> {
        let dev = Self::unstarted(options)?;
        if let Some(seed) = &dev.options.seed {
            let mut copy = tokio::process::Command::new("cp");
            let copied = copy.arg("-aT").arg(seed).arg(dev.path("")).status().await?;
            ensure!(copied.success(), "cannot copy the seed folder {}", seed.display());
        }
        dev.revive().await?;
        Ok(Arc::new(dev))
    }

    /// Has no data folder until it is launched or revived.
    pub fn unstarted(options: DevOptions) -> Result<Self> {
        let root = TempDir::with_prefix("coppice-")?;
        Ok(Self {
            options,
            door: Mutex::default(),
            server: Server::new("coppice dev", root.path().join("log")),
            footprint: Footprint::new(root.path().join("data/worker")),
            root,
        })
    }

    /// Starts its process, and does not wait for it to serve.
    pub fn launch(&self) -> Result<()> {
        self.server.start(&mut self.command())
    }

    /// Starts it again on the same data, unless it runs.
    pub async fn revive(&self) -> Result<()> {
        if self.process().is_ok() {
            return Ok(());
        }
        let env_file = self.path("env");
        if env_file.exists() {
            fs::remove_file(&env_file)?;
        }
        self.launch()?;
        let door = eventually("coppice dev to be ready", async || {
            self.server.check()?;
            Door::read(&fs::read_to_string(&env_file).unwrap_or_default())
        });
        let door = door.await.with_context(|| self.log_tail())?;
        *self.door.lock() = Some(door);
        self.footprint.take_note();
        Ok(())
    }

    /// Sends SIGTERM, and insists on a clean exit.
    pub async fn stop(&self) -> Result<()> {
        self.footprint.take_note();
        self.server.stop().await
    }

    /// Sends SIGKILL to it alone, so its VMs and its daemons live on.
    pub async fn kill(&self) -> Result<()> {
        self.footprint.take_note();
        self.server.end(Signal::SIGKILL).await.map(drop)
    }

    /// Ends all that a power cut would end.
    pub async fn kill_with_vms_and_daemons(&self) -> Result<()> {
        // After a disk has failed, it may have exited by itself.
        if self.process().is_ok() {
            self.kill().await?;
        }
        self.footprint.cut_power();
        Ok(())
    }

    /// Stops it and throws the worker's data away, so that it goes on as a new worker would.
    pub async fn stop_and_wipe_worker(&self) -> Result<()> {
        self.stop().await?;
        self.footprint.check_for_leaks().await?;
        fs::remove_dir_all(self.path("worker")).context("wiping the worker's folder")
    }

    /// Deletes every sandbox, stops it, and fails if anything is left on the host.
    pub async fn close(&self) -> Result<()> {
        let orderly = async {
            self.revive().await?;
            self.delete_all(&SandboxFilter::default()).await?;
            self.stop().await?;
            self.footprint.check_for_leaks().await
        };
        let closed = within(300, "coppice dev to close", orderly).await.flatten();
        closed.with_context(|| self.log_tail())
    }

    pub async fn create(self: &Arc<Self>, request: &CreateSandbox) -> Result<Guest> {
        let sandbox = self.api().create_sandbox(request).await.context("creating a sandbox")?;
        Ok(self.guest(&sandbox.id))
    }

    pub fn guest(self: &Arc<Self>, id: &str) -> Guest {
        Guest::new(self.clone(), id)
    }

    /// Deletes the sandboxes that match, and waits until the host has nothing of theirs.
    pub async fn delete_all(&self, filter: &SandboxFilter) -> Result<()> {
        crate::guest::delete_all(self, filter).await
    }

    pub fn api(&self) -> Client {
        self.door().client
    }

    /// A request that carries no key.
    pub fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        let Door { url, http, .. } = self.door();
        http.request(method, format!("{url}{path}"))
    }

    /// A request with the key, for what [`Self::api`] would not send.
    pub fn http(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, path).bearer_auth(self.key())
    }

    /// The `coppice` binary, pointed at this cluster.
    pub fn cli(&self, args: &[&str]) -> tokio::process::Command {
        let Door { url, key, .. } = self.door();
        server::cli(&url, &key, args)
    }

    pub fn key(&self) -> String {
        self.door().key
    }

    /// A path in its data folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("data").join(name)
    }

    pub fn process(&self) -> Result<Process> {
        self.server.process()
    }

    pub fn pager(&self) -> Result<Process> {
        self.footprint.daemon("pager")
    }

    pub fn gateway(&self) -> Result<Process> {
        self.footprint.daemon("egress")
    }

    pub fn vms(&self) -> Vec<Vm> {
        self.footprint.vms()
    }

    /// The file that takes all its output.
    pub fn log(&self) -> PathBuf {
        self.server.log().to_owned()
    }

    pub fn log_tail(&self) -> String {
        self.server.log_tail()
    }

    fn command(&self) -> Command {
        let mut command = server::coppice_under(&self.options.wrapper, &Settings::get().binary);
        command
            .args(["dev", "--listen", "127.0.0.1:0", "--vmm", &Settings::get().vmm, "--data-dir"])
            .arg(self.root.path().join("data"))
            .args(&self.options.flags)
            .envs(self.options.env.iter().cloned());
        command
    }

    fn door(&self) -> Door {
        self.door.lock().clone().expect("`start` returns only once it is ready")
    }
}

impl Cluster for Dev {
    fn api(&self) -> Client {
        self.api()
    }

    fn footprints(&self) -> Vec<&Footprint> {
        vec![&self.footprint]
    }
}

impl Door {
    /// `None` until the `env` file is whole.
    fn read(env: &str) -> Result<Option<Self>> {
        let value = |name: &str| {
            let prefix = format!("export {name}=");
            let value = env.lines().find_map(|line| line.strip_prefix(&prefix))?;
            env.ends_with('\n').then(|| value.trim_matches(['\'', '"']).to_owned())
        };
        let (Some(url), Some(key)) = (value("COPPICE_URL"), value("COPPICE_API_KEY")) else {
            return Ok(None);
        };
        let client = Client::new(&url, &key)?;
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        let http = http.pool_max_idle_per_host(0).build()?;
        Ok(Some(Self { url: url.trim_end_matches('/').to_owned(), key, client, http }))
    }
}
