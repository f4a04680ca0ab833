//! Runs Python or TypeScript from the checkout against a cluster: a test suite, or an example.
//!
//! The program learns of the cluster from its environment alone, so it also runs by hand against
//! any other. `docs/development.md` lists the variables.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use coppice_tests::{Settings, fleet::Fleet, within};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tempfile::TempDir;
use tokio::{net::TcpListener, process::Command};

use crate::{
    fleet_control,
    test_env::{TEST_S, TestEnv},
};

/// Less than a test has, so that a suite which hangs is reported with its output.
const SUITE_S: u32 = TEST_S - 20;

pub struct Suite {
    command: Command,
    /// The program's home and temporary directory, which also takes its output.
    home: TempDir,
}

impl Suite {
    /// Runs the Python of `dir/.venv`. As below, `dir` is a directory of the checkout.
    pub fn python(dir: &str, arguments: &[&str]) -> Result<Self> {
        let python = Settings::get().checkout()?.join(dir).join(".venv/bin/python");
        Self::new(&python, dir, arguments)
    }

    pub fn pytest(dir: &str, arguments: &[&str]) -> Result<Self> {
        let pytest = ["-m", "pytest", "--tb=short", "-p", "no:cacheprovider"];
        Self::python(dir, &[&pytest, arguments].concat())
    }

    pub fn node(dir: &str, arguments: &[&str]) -> Result<Self> {
        Self::new(Settings::get().node()?, dir, arguments)
    }

    pub fn node_test(dir: &str, arguments: &[&str]) -> Result<Self> {
        Self::node(dir, &[&["--test", "--test-reporter=spec"], arguments].concat())
    }

    pub fn playwright(dir: &str, arguments: &[&str]) -> Result<Self> {
        Self::node(dir, &[&["node_modules/.bin/playwright", "test"], arguments].concat())
    }

    fn new(program: &Path, dir: &str, arguments: &[&str]) -> Result<Self> {
        let (settings, home) = (Settings::get(), TempDir::new()?);
        let checkout = settings.checkout()?;
        let ours = [&settings.binary, settings.node()?].into_iter().filter_map(Path::parent);
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(ours.map(PathBuf::from).chain(env::split_paths(&inherited)))?;

        let mut command = Command::new(program);
        command.args(arguments).current_dir(checkout.join(dir)).env_clear();
        command.env("PATH", path).env("HOME", home.path()).env("TMPDIR", home.path());
        command.env("NO_PROXY", "*").env("LANG", "C.UTF-8");
        command.env("PYTHONPATH", checkout.join("sdk/python/src"));
        // The program runs as root, and must leave none of root's files in the checkout.
        command.env("PYTHONDONTWRITEBYTECODE", "1").env("PYTHONUNBUFFERED", "1");
        let outputs = settings.output.as_deref().unwrap_or(home.path());
        command.env("COPPICE_TEST_OUTPUT", output_dir(outputs, dir, arguments)?);
        command.env("COPPICE_TEST_BINARY", &settings.binary);
        command.env("COPPICE_TEST_PATIENCE", settings.patience.to_string());
        command.envs(settings.full.then_some(("COPPICE_TEST_FULL", "1")));
        Ok(Self { command, home })
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub async fn run(self, t: &TestEnv) -> Result<()> {
        self.output(t).await.map(drop)
    }

    /// Runs it to a successful end, and returns its stdout.
    pub async fn output(mut self, t: &TestEnv) -> Result<String> {
        self.command.envs(t.variables()?).env("COPPICE_TEST_LABEL", t.owner());
        self.finish().await
    }

    /// Runs it while serving the requests of [`fleet_control`].
    pub async fn run_on_fleet(mut self, fleet: &Fleet) -> Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        self.command
            .env("COPPICE_URL", fleet.url())
            .env("COPPICE_API_KEY", fleet.key())
            .env("COPPICE_TEST_LABEL", "fleet")
            .env("COPPICE_TEST_CONTROL_URL", format!("http://{}", listener.local_addr()?));
        tokio::select! {
            finished = self.finish() => finished.map(drop),
            failed = fleet_control::serve(listener, fleet) => failed,
        }
    }

    async fn finish(mut self) -> Result<String> {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| self.home.path().join(name));
        self.command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
        let started = self.command.stdin(Stdio::null()).process_group(0).spawn();
        let program = self.command.as_std().get_program().display();
        let mut child = started.with_context(|| format!("cannot start {program}"))?;
        let _group = ProcessGroup(child.id().context("the suite has no process")?);

        let ended = within(SUITE_S, "the suite", child.wait()).await;
        let read = |file| fs::read(file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let (stdout, stderr) = (read(stdout)?, read(stderr)?);
        let status = ended.with_context(|| format!("the suite hung:\n{stdout}{stderr}"))??;
        ensure!(status.success(), "the suite failed ({status}):\n{stdout}{stderr}");
        Ok(stdout)
    }
}

/// Each suite has its own, since Playwright empties it, and the same one in every run.
fn output_dir(outputs: &Path, dir: &str, arguments: &[&str]) -> Result<PathBuf> {
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(arguments);
    let own = outputs.join(dir).join(format!("{digest:016x}"));
    fs::create_dir_all(&own)?;
    Ok(own)
}

/// Dropping it kills whatever a suite has left running, such as its worker processes.
struct ProcessGroup(u32);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // The group is usually empty by now.
        _ = killpg(Pid::from_raw(self.0.cast_signed()), Signal::SIGKILL);
    }
}
