//! A `coppice dev` in a directory of its own, which can be stopped, killed and started again.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
    path::PathBuf,
    process::Command,
    sync::Arc,
};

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
    Guest, HostResources, Settings, eventually,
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
    binary: Option<PathBuf>,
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

    /// Keeps standby VMs for longer than any test. Without this, every resume is a real restore.
    #[must_use]
    pub fn standby(self) -> Self {
        self.env("COPPICE_STANDBY_S", 3600)
    }

    /// Puts words before its command line. They must end by executing it, in the same process.
    #[must_use]
    pub fn wrapper(self, wrapper: Vec<String>) -> Self {
        Self { wrapper, ..self }
    }

    /// Runs another build than the one under test, from a copy of `seed` if there is one.
    #[must_use]
    pub fn other_build(self, binary: PathBuf, seed: Option<PathBuf>) -> Self {
        Self { binary: Some(binary), seed, ..self }
    }

    /// Starts from a copy of the run's seed directory, if it has one. That brings its own store.
    #[must_use]
    pub fn seeded(self) -> Self {
        Self { seed: Settings::get().seed_dir.clone(), ..self }
    }
}

/// End it with [`Self::close`], which reports leaks. Dropping it removes whatever is left by force.
pub struct Dev {
    options: DevOptions,
    endpoint: Mutex<Option<Endpoint>>,
    no_resolver: ClosedPort,
    standby_s: Mutex<u32>,
    // These three drop in this order.
    server: Server,
    resources: HostResources,
    root: TempDir,
}

/// A loopback UDP port that refuses every datagram. It is the default resolver, so that a guest's
/// lookups under `public` fail at once, and never reach the host's resolver.
struct ClosedPort {
    address: SocketAddr,
    _socket: UdpSocket,
}

impl ClosedPort {
    fn reserve() -> Result<Self> {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        let address = socket.local_addr()?;
        // The kernel tells all but a connected socket's peer that the port is closed.
        socket.connect(address)?;
        Ok(Self { address, _socket: socket })
    }
}

/// How to reach the running process. The port changes at each start.
#[derive(Clone)]
struct Endpoint {
    url: String,
    key: String,
    client: Client,
    http: reqwest::Client,
}

impl Dev {
    /// Returns once it serves requests.
    pub async fn start(options: DevOptions) -> Result<Arc<Self>> {
        let dev = Self::unstarted(options)?;
        if let Some(seed) = &dev.options.seed {
            let mut copy = tokio::process::Command::new("cp");
            let copied = copy.arg("-aT").arg(seed).arg(dev.path("")).status().await?;
            ensure!(copied.success(), "cannot copy the seed folder {}", seed.display());
        }
        dev.ensure_running().await?;
        Ok(Arc::new(dev))
    }

    /// Its data directory is not created until it is started.
    pub fn unstarted(options: DevOptions) -> Result<Self> {
        let root = TempDir::with_prefix("coppice-")?;
        Ok(Self {
            options,
            endpoint: Mutex::default(),
            no_resolver: ClosedPort::reserve()?,
            standby_s: Mutex::default(),
            server: Server::new("coppice dev", root.path().join("log")),
            resources: HostResources::new(root.path().join("data/worker")),
            root,
        })
    }

    /// Starts its process, and does not wait for it to serve.
    pub fn launch(&self) -> Result<()> {
        self.server.start(&mut self.command())
    }

    /// Starts it again on the same data, unless it runs.
    pub async fn ensure_running(&self) -> Result<()> {
        if self.process().is_ok() {
            return Ok(());
        }
        let env_file = self.path("env");
        if env_file.exists() {
            fs::remove_file(&env_file)?;
        }
        self.launch()?;
        let endpoint = eventually("coppice dev to be ready", async || {
            self.server.check()?;
            Endpoint::read(&fs::read_to_string(&env_file).unwrap_or_default())
        });
        let endpoint = endpoint.await.with_context(|| self.log_tail())?;
        *self.endpoint.lock() = Some(endpoint);
        self.resources.record_seen();
        Ok(())
    }

    /// Sends SIGTERM, and requires a clean exit.
    pub async fn stop(&self) -> Result<()> {
        self.resources.record_seen();
        self.server.stop().await
    }

    /// Stops it, and from then on starts it with this `standby_s`, unless its options name one.
    pub async fn restart_with_standby(&self, seconds: u32) -> Result<()> {
        *self.standby_s.lock() = seconds;
        self.stop().await?;
        self.ensure_running().await
    }

    /// Sends SIGKILL to it alone, so its VMs and its daemons live on.
    pub async fn kill(&self) -> Result<()> {
        self.resources.record_seen();
        self.server.end(Signal::SIGKILL).await.map(drop)
    }

    /// Ends all that a power cut would end.
    pub async fn kill_with_vms_and_daemons(&self) -> Result<()> {
        // After a disk has failed, it may have exited by itself.
        if self.process().is_ok() {
            self.kill().await?;
        }
        self.resources.cut_power();
        Ok(())
    }

    /// Stops it and throws the worker's data away, so that it goes on as a new worker would.
    pub async fn stop_and_wipe_worker(&self) -> Result<()> {
        self.stop().await?;
        self.resources.check_for_leaks().await?;
        fs::remove_dir_all(self.path("worker")).context("wiping the worker's folder")
    }

    /// Deletes every sandbox, stops it, and fails if anything is left on the host.
    pub async fn close(&self) -> Result<()> {
        let orderly = async {
            self.ensure_running().await?;
            self.delete_all(&SandboxFilter::default()).await?;
            self.stop().await?;
            self.resources.check_for_leaks().await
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
        self.endpoint().client
    }

    /// A request that carries no key.
    pub fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        let Endpoint { url, http, .. } = self.endpoint();
        http.request(method, format!("{url}{path}"))
    }

    /// A request with the key, for what [`Self::api`] would not send.
    pub fn http(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, path).bearer_auth(self.key())
    }

    /// The `coppice` binary, pointed at this cluster.
    pub fn cli(&self, args: &[&str]) -> tokio::process::Command {
        let Endpoint { url, key, .. } = self.endpoint();
        server::cli(&url, &key, args)
    }

    pub fn key(&self) -> String {
        self.endpoint().key
    }

    /// The variables of its `env` file, which point any client at it.
    pub fn variables(&self) -> Result<Vec<(String, String)>> {
        let text = fs::read_to_string(self.path("env"))?;
        Ok(exports(&text).map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// A path in its data directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("data").join(name)
    }

    pub fn process(&self) -> Result<Process> {
        self.server.process()
    }

    pub fn pager(&self) -> Result<Process> {
        self.resources.daemon("pager")
    }

    pub fn pager_server(&self) -> Result<Process> {
        self.resources.pager_server()
    }

    pub fn pager_holder(&self) -> Result<Process> {
        self.resources.pager_holder()
    }

    pub fn gateway(&self) -> Result<Process> {
        self.resources.daemon("egress")
    }

    pub fn volume_server(&self) -> Result<Process> {
        self.resources.daemon("volumes")
    }

    pub fn vms(&self) -> Vec<Vm> {
        self.resources.vms()
    }

    /// The file that takes all its output.
    pub fn log(&self) -> PathBuf {
        self.server.log().to_owned()
    }

    pub fn log_tail(&self) -> String {
        self.server.log_tail()
    }

    fn command(&self) -> Command {
        let binary = self.options.binary.as_ref().unwrap_or(&Settings::get().binary);
        let mut command = server::coppice_under(&self.options.wrapper, binary);
        command
            .args(["dev", "--listen", "127.0.0.1:0", "--vmm", &Settings::get().vmm, "--data-dir"])
            .arg(self.root.path().join("data"))
            .env("COPPICE_RESOLVER", self.no_resolver.address.to_string())
            .env("COPPICE_STANDBY_S", self.standby_s.lock().to_string())
            .args(&self.options.flags)
            .envs(self.options.env.iter().cloned());
        command
    }

    fn endpoint(&self) -> Endpoint {
        self.endpoint.lock().clone().expect("`start` returns only once it is ready")
    }
}

impl Cluster for Dev {
    fn api(&self) -> Client {
        self.api()
    }

    fn worker_resources(&self) -> Vec<&HostResources> {
        vec![&self.resources]
    }
}

fn exports(env: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = env.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('='));
    pairs.map(|(name, value)| (name, value.trim_matches(['\'', '"'])))
}

impl Endpoint {
    /// `None` until the `env` file is whole.
    fn read(env: &str) -> Result<Option<Self>> {
        let value = |name: &str| {
            let (_, value) = exports(env).find(|(exported, _)| *exported == name)?;
            env.ends_with('\n').then(|| value.to_owned())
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
