//! A `coppice dev` of our own, in a temporary folder.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    host::Vmm,
    process::{BackgroundProcess, Run, wait_for},
    root::{self, Cache, Scratch},
    tools,
    workspace::BinDir,
};

pub const WHY_ROOT: &str = "give each VM its namespaces, cgroup, user and FUSE-mounted images";

/// How long starting or stopping may take. Stopping suspends every sandbox.
const PATIENCE: Duration = Duration::from_secs(300);
const LOG_LINES_SHOWN: usize = 30;

pub struct Dev {
    binary: PathBuf,
    vmm: Vmm,
    // Fields drop in this order, and the server must be gone before its folders are.
    server: Option<Server>,
    cache: Cache,
    scratch: Scratch,
}

struct Server {
    process: BackgroundProcess,
    /// Where clients find it, and their key.
    variables: Vec<(String, String)>,
}

impl Dev {
    pub fn launch(binary: &Path, vmm: Vmm) -> Result<Self> {
        tools::for_sandboxes(vmm)?;
        let scratch = Scratch::new("dev")?;
        // Jailed VMMs are other users.
        fs::set_permissions(scratch.path(), Permissions::from_mode(0o711))?;
        let mut dev =
            Self { binary: binary.into(), vmm, server: None, cache: Cache::open()?, scratch };
        fs::create_dir(dev.data_dir())?;
        dev.start()?;
        Ok(dev)
    }

    /// A folder for the caller's files, which goes when this does.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn start(&mut self) -> Result<()> {
        let env_file = self.data_dir().join("env");
        root::command(WHY_ROOT, &[], "rm")?.arg("-f").arg(&env_file).run()?;
        let log = File::options().create(true).append(true).open(self.log_file())?;
        let mut command = root::command(WHY_ROOT, &[], BackgroundProcess::launcher())?;
        command.arg(&self.binary).args([
            "dev",
            "--listen",
            "127.0.0.1:0",
            "--vmm",
            self.vmm.name(),
        ]);
        command.arg("--data-dir").arg(self.data_dir()).arg("--cache-dir").arg(self.cache.path());
        command.current_dir(self.scratch()).stdout(log.try_clone()?).stderr(log);
        let mut process = BackgroundProcess::start(&mut command)?;
        let ready = wait_for("`coppice dev` to start", PATIENCE, || match process.ended()? {
            Some(status) => bail!("`coppice dev` ended as it started ({status})"),
            None => Ok(fs::read_to_string(&env_file).ok().and_then(|text| exports(&text))),
        });
        self.server = Some(Server { process, variables: self.explain(ready)? });
        Ok(())
    }

    pub fn stop(&mut self) -> Result<()> {
        let server = self.server.as_mut().context("`coppice dev` is not running")?;
        let stopped = server.process.stop(PATIENCE).and_then(|status| {
            ensure!(status.success(), "`coppice dev` did not stop cleanly ({status})");
            Ok(())
        });
        self.explain(stopped)?;
        self.server = None;
        Ok(())
    }

    /// A client command aimed at this server and no other.
    pub fn client(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = self.program(&self.binary)?;
        command.args(arguments);
        Ok(command)
    }

    /// Any program, with the variables that aim a client at this server.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = Command::new(program);
        command.envs(self.variables()?.iter().cloned());
        command.current_dir(self.scratch()).stdin(Stdio::null());
        Ok(command)
    }

    pub fn url(&self) -> Result<&str> {
        let url = self.variables()?.iter().find(|(name, _)| name == "COPPICE_URL");
        Ok(url.context("`coppice dev` gave no URL")?.1.trim_end_matches('/'))
    }

    fn variables(&self) -> Result<&[(String, String)]> {
        Ok(&self.server.as_ref().context("`coppice dev` is not running")?.variables)
    }

    /// Runs one command in a sandbox, which builds the `base` template if need be.
    pub fn smoke_test(&self) -> Result<()> {
        self.expect_uname(&mut self.client(&["run", "--", "uname"])?)
    }

    /// Runs a client that must print the output of `uname` in a sandbox.
    pub fn expect_uname(&self, client: &mut Command) -> Result<()> {
        let answer = self.explain(client.read())?;
        ensure!(answer == "Linux", "`uname` in a sandbox printed {answer:?}");
        Ok(())
    }

    /// Leaves the suspended sandbox that the system tests restore on each VMM. It has their size.
    fn leave_suspended_sandbox(&self) -> Result<()> {
        let write = "echo from qemu | tee /root/seeded /dev/shm/seeded";
        let steps: [&[&str]; 3] = [
            &["create", "--name", "seeded", "--memory", "256"],
            &["exec", "seeded", "--", "sh", "-c", write],
            &["suspend", "seeded"],
        ];
        steps.iter().try_for_each(|step| self.explain(self.client(step)?.read()).map(drop))
    }

    /// Adds the end of the server's log to a failure, as the log is about to be removed.
    pub fn explain<T>(&self, result: Result<T>) -> Result<T> {
        result.or_else(|error| {
            let log = fs::read_to_string(self.log_file()).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
            bail!("{error:#}\n\nThe log of `coppice dev` ends:\n{tail}")
        })
    }

    fn data_dir(&self) -> PathBuf {
        self.scratch().join("data")
    }

    fn log_file(&self) -> PathBuf {
        self.scratch().join("dev.log")
    }
}

impl Drop for Dev {
    /// After a failure or an interrupt, deletes what still runs: it would outlive its folder.
    fn drop(&mut self) {
        let Some(server) = &mut self.server else { return };
        if matches!(server.process.ended(), Ok(Some(_))) {
            // A new server adopts the VMs of one that crashed.
            let _ = self.start();
        }
        for state in ["starting", "running", "paused"] {
            if let Ok(mut remove) = self.client(&["rm", "--state", state]) {
                let _ = remove.output();
            }
        }
    }
}

/// The variables in an `env` file, once it is complete.
fn exports(text: &str) -> Option<Vec<(String, String)>> {
    let variables: Vec<(String, String)> = text
        .lines()
        .filter_map(|line| line.strip_prefix("export ")?.split_once('='))
        .map(|(name, value)| (name.into(), value.trim_matches(['\'', '"']).into()))
        .collect();
    let has = |wanted| variables.iter().any(|(name, _)| name == wanted);
    (text.ends_with('\n') && has("COPPICE_URL") && has("COPPICE_API_KEY")).then_some(variables)
}

/// A stopped data directory that holds the `base` template and a sandbox suspended under QEMU.
/// Making one also fills the cache.
pub enum Seed {
    Given(PathBuf),
    Made(Dev),
}

impl Seed {
    pub fn prepare(bin: &BinDir) -> Result<Self> {
        if let Some(dir) = env::var_os("COPPICE_TEST_SEED_DIR") {
            return Ok(Self::Given(path::absolute(dir)?));
        }
        Self::made_by(&bin.program("coppice")?)
    }

    pub fn made_by(binary: &Path) -> Result<Self> {
        let mut dev = Dev::launch(binary, Vmm::Qemu)?;
        dev.leave_suspended_sandbox()?;
        dev.stop()?;
        Ok(Self::Made(dev))
    }

    pub fn path(&self) -> PathBuf {
        match self {
            Self::Given(dir) => dir.clone(),
            Self::Made(dev) => dev.data_dir(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_half_written_env_file_is_not_ready() {
        let text = "export COPPICE_URL='http://127.0.0.1:1'\nexport COPPICE_API_KEY=a=b\n";
        assert!((0..text.len()).all(|length| exports(&text[..length]).is_none()));
        let values: Vec<_> = exports(text).unwrap().into_iter().map(|pair| pair.1).collect();
        assert_eq!(values, ["http://127.0.0.1:1", "a=b"]);
    }
}
