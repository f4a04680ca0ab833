//! A `coppice dev` in a folder of its own, which can be stopped, killed and started again.

use std::{
    env,
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::{
    Client,
    api::{CreateSandbox, SandboxFilter},
};
use nix::{
    mount::{MntFlags, umount2},
    sys::signal::Signal,
};
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder};
use tempfile::TempDir;

use crate::{
    Guest, Settings, eventually,
    host::{self, Process, Vm},
    patient, until, within,
};

const LOG_LINES: usize = 40;

#[derive(Clone, Debug, Default)]
pub struct DevOptions {
    flags: Vec<String>,
    env: Vec<(String, String)>,
    seed: Option<PathBuf>,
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

    /// Starts from a copy of the run's seed folder, if it has one. That brings its own store.
    #[must_use]
    pub fn seeded(self) -> Self {
        Self { seed: Settings::get().seed_dir.clone(), ..self }
    }
}

/// End it with [`Self::close`], which reports leaks. Dropping it removes whatever is left by force.
pub struct Dev {
    options: DevOptions,
    child: Mutex<Option<Child>>,
    door: Mutex<Option<Door>>,
    /// Every VM and daemon ever seen, as their records may go while they stay.
    seen_vms: Mutex<Vec<Vm>>,
    seen_daemons: Mutex<Vec<Process>>,
    /// Its sockets and the pager's mount, which are outside the data folder.
    runtime_dirs: Mutex<Vec<PathBuf>>,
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
        let dev = Self {
            options,
            child: Mutex::default(),
            door: Mutex::default(),
            seen_vms: Mutex::default(),
            seen_daemons: Mutex::default(),
            runtime_dirs: Mutex::default(),
            root: TempDir::with_prefix("coppice-")?,
        };
        if let Some(seed) = &dev.options.seed {
            let mut copy = tokio::process::Command::new("cp");
            let copied = copy.arg("-aT").arg(seed).arg(dev.path("")).status().await?;
            ensure!(copied.success(), "cannot copy the seed folder {}", seed.display());
        }
        dev.revive().await?;
        Ok(Arc::new(dev))
    }

    /// Starts it again on the same data, unless it runs.
    pub async fn revive(&self) -> Result<()> {
        if self.process().is_ok() {
            return Ok(());
        }
        self.exit_status()?;
        let env_file = self.path("env");
        if env_file.exists() {
            fs::remove_file(&env_file)?;
        }
        *self.child.lock() = Some(self.spawn()?);
        let door = eventually("coppice dev to be ready", async || {
            if let Some(status) = self.exit_status()? {
                bail!("it ended, {status}");
            }
            Door::read(&fs::read_to_string(&env_file).unwrap_or_default())
        });
        let door = door.await.with_context(|| self.log_tail())?;
        *self.door.lock() = Some(door);
        self.take_note();
        Ok(())
    }

    /// Sends SIGTERM, and insists on a clean exit.
    pub async fn stop(&self) -> Result<()> {
        let status = self.end(Signal::SIGTERM).await?;
        ensure!(status.success(), "after SIGTERM, coppice dev ended with {status}");
        Ok(())
    }

    /// Sends SIGKILL to it alone, so its VMs and its daemons live on.
    pub async fn kill(&self) -> Result<()> {
        self.end(Signal::SIGKILL).await.map(drop)
    }

    /// Stops it and throws the worker's data away, so that it goes on as a new worker would.
    pub async fn stop_and_wipe_worker(&self) -> Result<()> {
        self.stop().await?;
        self.check_for_leaks().await?;
        fs::remove_dir_all(self.path("worker")).context("wiping the worker's folder")
    }

    /// Deletes every sandbox, stops it, and fails if anything is left on the host.
    pub async fn close(&self) -> Result<()> {
        let orderly = async {
            self.revive().await?;
            self.delete_all(&SandboxFilter::default()).await?;
            self.stop().await?;
            self.check_for_leaks().await
        };
        let closed = within(300, "coppice dev to close", orderly).await.flatten();
        closed.with_context(|| self.log_tail())
    }

    pub async fn create(self: &Arc<Self>, request: &CreateSandbox) -> Result<Guest> {
        let sandbox = self.api().create_sandbox(request).await.context("creating a sandbox")?;
        Ok(self.guest(&sandbox.id))
    }

    pub fn guest(self: &Arc<Self>, id: &str) -> Guest {
        self.take_note();
        Guest::new(self.clone(), id)
    }

    /// Deletes the sandboxes that match, and waits until the host has nothing of theirs.
    pub async fn delete_all(&self, filter: &SandboxFilter) -> Result<()> {
        let sandboxes = self.api().sandboxes(filter).await?;
        for sandbox in &sandboxes {
            self.take_note();
            match self.api().delete_sandbox(&sandbox.id).await {
                Err(error) if error.status() != Some(404) => return Err(error.into()),
                _ => self.released(&sandbox.id).await?,
            }
        }
        Ok(())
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
        let mut command = tokio::process::Command::new(&Settings::get().binary);
        command.args(args).env("COPPICE_URL", url).env("COPPICE_API_KEY", key);
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub fn key(&self) -> String {
        self.door().key
    }

    /// A path in its data folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("data").join(name)
    }

    pub fn process(&self) -> Result<Process> {
        let pid = self.child.lock().as_ref().map(Child::id);
        pid.and_then(Process::find).context("coppice dev is not running")
    }

    pub fn pager(&self) -> Result<Process> {
        self.daemon("pager")
    }

    pub fn gateway(&self) -> Result<Process> {
        self.daemon("egress")
    }

    fn daemon(&self, name: &str) -> Result<Process> {
        let pid = fs::read_to_string(self.path(&format!("worker/{name}.pid")))?.trim().parse()?;
        // The file outlives a killed daemon, whose pid may be another's by now.
        let binary = fs::canonicalize(&Settings::get().binary)?;
        let is_ours = |it: &Process| fs::read_link(it.path("exe")).is_ok_and(|exe| exe == binary);
        let seen = |it: &Process| self.seen_daemons.lock().contains(it);
        let found = Process::find(pid).filter(|it| seen(it) || is_ours(it));
        found.with_context(|| format!("`coppice {name}` is not running"))
    }

    pub fn vms(&self) -> Vec<Vm> {
        host::entries(&self.path("worker/vms")).into_iter().map(Vm::at).collect()
    }

    pub fn log_tail(&self) -> String {
        format!("the log of coppice dev ends:\n{}\n", host::tail(&self.log(), LOG_LINES))
    }

    /// Waits until no VM that the sandbox ever had has a folder or a cgroup.
    pub(crate) async fn released(&self, sandbox: &str) -> Result<()> {
        let remains = || -> Vec<PathBuf> {
            self.take_note();
            let vms = self.seen_vms.lock();
            vms.iter().filter(|vm| vm.belongs_to(sandbox)).flat_map(Vm::remains).cloned().collect()
        };
        let gone = until("a VM to be cleared away", async || Ok(remains().is_empty())).await;
        gone.with_context(|| format!("left behind: {:?}", remains()))
    }

    fn spawn(&self) -> Result<Child> {
        let settings = Settings::get();
        let mut log = File::options().create(true).append(true).open(self.log())?;
        writeln!(log, "--- starting ---")?;
        let mut command = Command::new(&settings.binary);
        // Only the store and the keys that a test names may be used, never the caller's.
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        for name in names.filter(|name| name.starts_with("AWS_") || name.starts_with("COPPICE_S3_"))
        {
            command.env_remove(name);
        }
        let direct = env::var("NO_PROXY").or_else(|_| env::var("no_proxy")).unwrap_or_default();
        command
            .args(["dev", "--listen", "127.0.0.1:0", "--vmm", &settings.vmm, "--data-dir"])
            .arg(self.root.path().join("data"))
            .args(&self.options.flags)
            .env_remove("COPPICE_STORE")
            .env("NO_PROXY", format!("127.0.0.1,{direct}"))
            .envs(self.options.env.iter().cloned())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0);
        command.spawn().with_context(|| format!("starting {}", settings.binary.display()))
    }

    async fn end(&self, signal: Signal) -> Result<ExitStatus> {
        self.take_note();
        self.process()?.signal(signal);
        eventually("coppice dev to exit", async || self.exit_status()).await
    }

    /// Reaps it, if it has ended.
    fn exit_status(&self) -> Result<Option<ExitStatus>> {
        let mut child = self.child.lock();
        let status = child.as_mut().map(Child::try_wait).transpose()?.flatten();
        child.take_if(|_| status.is_some());
        Ok(status)
    }

    fn door(&self) -> Door {
        self.door.lock().clone().expect("`start` returns only once it is ready")
    }

    /// The file that takes all its output.
    pub fn log(&self) -> PathBuf {
        self.root.path().join("log")
    }

    fn take_note(&self) {
        add_new(&self.seen_vms, self.vms());
        add_new(&self.seen_daemons, self.gateway().ok());
        if let Ok(pager) = self.pager() {
            add_new(&self.seen_daemons, [pager]);
            add_new(&self.runtime_dirs, pager.argument("--runtime-dir").map(PathBuf::from));
        }
    }

    fn mounts(&self) -> Vec<PathBuf> {
        let dirs = self.runtime_dirs.lock();
        let dirs = dirs.iter().map(PathBuf::as_path).chain([self.root.path()]);
        dirs.flat_map(host::mounts_under).collect()
    }

    fn survivors(&self) -> Vec<Process> {
        self.take_note();
        let mut all: Vec<_> = self.seen_vms.lock().iter().flat_map(Vm::processes).collect();
        all.extend(self.seen_daemons.lock().iter().filter(|daemon| daemon.is_alive()));
        all
    }

    fn leaks(&self) -> Vec<String> {
        let mut leaks: Vec<_> = self.survivors().iter().map(|it| format!("{it:?}")).collect();
        leaks.extend(self.mounts().iter().map(|point| format!("the mount {}", point.display())));
        let runtime_dirs = self.runtime_dirs.lock();
        leaks.extend(
            runtime_dirs.iter().filter(|it| it.exists()).map(|it| it.display().to_string()),
        );
        let vms = self.seen_vms.lock();
        leaks.extend(vms.iter().flat_map(Vm::remains).map(|dir| dir.display().to_string()));
        leaks
    }

    async fn check_for_leaks(&self) -> Result<()> {
        let clean = until("the host to be clean", async || Ok(self.leaks().is_empty())).await;
        clean.with_context(|| format!("coppice dev left behind: {}", self.leaks().join(", ")))
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        self.take_note();
        if let Some(mut child) = self.child.get_mut().take() {
            _ = child.kill();
            _ = child.wait();
        }
        let deadline = Instant::now() + patient(10);
        loop {
            let survivors = self.survivors();
            if survivors.is_empty() || Instant::now() > deadline {
                break;
            }
            survivors.iter().for_each(|process| process.signal(Signal::SIGKILL));
            thread::sleep(Duration::from_millis(20));
        }
        for point in self.mounts().iter().rev() {
            _ = umount2(point, MntFlags::MNT_DETACH);
        }
        for cgroup in self.seen_vms.get_mut().iter().flat_map(|vm| &vm.cgroups) {
            _ = fs::remove_dir(cgroup);
        }
        for dir in self.runtime_dirs.get_mut() {
            _ = fs::remove_dir_all(dir);
        }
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

fn add_new<T: PartialEq>(seen: &Mutex<Vec<T>>, found: impl IntoIterator<Item = T>) {
    let mut seen = seen.lock();
    for item in found {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
}
