//! Caches what is built from Debian's packages: the guest kernel, and the disks of the built-in
//! templates. Several workers on a host can share the directory.

mod kernel;
mod proxy;
mod recipe;

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use coppice_proto::network::UpstreamProxy;
use nix::sys::{prctl, signal::Signal};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::unix::pipe,
    process::Command,
    task::spawn_blocking,
};

use self::recipe::Recipe;
use super::preflight;
use crate::{
    sys::{oom, programs},
    vmm::BootFiles,
};

const SHOWN_LOG_LINES: usize = 12;

/// Is called with the title of each step of a slow build.
pub type OnStep<'a> = &'a (dyn Fn(&str) + Sync);

/// An [`OnStep`] for builds that no user is watching.
pub fn log_step(step: &str) {
    tracing::info!(step);
}

pub struct Cache {
    dir: PathBuf,
    /// Where the initrd goes. It differs with every build of the agent, so it is not shared.
    initrd_dir: PathBuf,
    agent: &'static [u8],
    proxy: Option<UpstreamProxy>,
    boot_files: tokio::sync::OnceCell<BootFiles>,
}

impl Cache {
    pub fn new(
        dir: PathBuf,
        initrd_dir: PathBuf,
        agent: &'static [u8],
        proxy: Option<UpstreamProxy>,
    ) -> Self {
        Self { dir, initrd_dir, agent, proxy, boot_files: Default::default() }
    }

    /// A digest of the kernel and the agent. It changes whenever a guest would boot differently.
    pub fn guest_version(&self) -> String {
        format!("{}{}", recipe::KERNEL.version(), &blake3::hash(self.agent).to_hex()[..12])
    }

    /// The root filesystem of a built-in template.
    pub async fn disk(&self, template: &str, on_step: OnStep<'_>) -> Result<PathBuf> {
        let (recipe, proxy) = (Recipe::of(template)?, self.proxy.as_ref());
        Ok(build_once(&self.dir, recipe, proxy, on_step, |_| Ok(())).await?.join("disk"))
    }

    pub async fn boot_files(&self, on_step: OnStep<'_>) -> Result<BootFiles> {
        let make = || async {
            let proxy = self.proxy.as_ref();
            let dir =
                build_once(&self.dir, &recipe::KERNEL, proxy, on_step, kernel::unpack).await?;
            let files =
                BootFiles { kernel: dir.join(kernel::ELF), initrd: self.initrd_dir.join("initrd") };
            let (agent, initrd_dir, path) =
                (self.agent, self.initrd_dir.clone(), files.initrd.clone());
            spawn_blocking(move || {
                // Replace the file by a rename, so that a booting VMM keeps reading the old one.
                let mut file = tempfile::NamedTempFile::new_in(initrd_dir)?;
                file.write_all(&kernel::initrd(&dir, agent)?)?;
                file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
                anyhow::Ok(file.persist(path)?)
            })
            .await??;
            Ok(files)
        };
        self.boot_files.get_or_try_init(make).await.cloned()
    }
}

/// Builds the kernel and these templates' disks, unless they are cached.
pub async fn fill_cache(
    dir: PathBuf,
    templates: &[String],
    proxy: Option<&UpstreamProxy>,
) -> Result<()> {
    let recipes: Vec<_> = templates.iter().map(|name| Recipe::of(name)).collect::<Result<_>>()?;
    build_once(&dir, &recipe::KERNEL, proxy, &log_step, kernel::unpack).await?;
    for recipe in recipes {
        build_once(&dir, recipe, proxy, &log_step, |_| Ok(())).await?;
    }
    Ok(())
}

/// Runs the recipe and then `finish`, unless the result is cached. The returned directory appears
/// atomically.
async fn build_once(
    cache: &Path,
    recipe: &Recipe,
    proxy: Option<&UpstreamProxy>,
    on_step: OnStep<'_>,
    finish: fn(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let done = cache.join(format!("{}-{}", recipe.name, recipe.version()));
    if done.exists() {
        return Ok(done);
    }
    preflight::require([preflight::build_tools()])?;
    fs::create_dir_all(cache).with_context(|| format!("making {}", cache.display()))?;
    let lock = File::create(cache.join(format!("{}.lock", recipe.name)))?;
    let _lock = spawn_blocking(move || lock.lock().map(|()| lock)).await??;
    if done.exists() {
        return Ok(done);
    }

    let work = cache.join(format!("{}.unfinished", recipe.name));
    if work.exists() {
        fs::remove_dir_all(&work)?;
    }
    fs::create_dir(&work)?;
    let built = run_recipe(recipe, &work, proxy, on_step).await;
    spawn_blocking(move || {
        if let Err(error) = built.and_then(|()| finish(&work)) {
            _ = fs::remove_dir_all(&work);
            return Err(error);
        }
        nix::unistd::syncfs(File::open(&work)?)?;
        fs::rename(work, &done)?;
        Ok(done)
    })
    .await?
}

async fn run_recipe(
    recipe: &Recipe,
    dir: &Path,
    proxy: Option<&UpstreamProxy>,
    on_step: OnStep<'_>,
) -> Result<()> {
    let files = tempfile::tempdir_in(dir)?;
    recipe.write_to(files.path())?;
    let (writer, reader) = pipe::pipe()?;
    let output = writer.into_blocking_fd()?;
    // In namespaces of its own, no mount or process of the build can outlast it.
    let mut command = Command::new(programs::find("unshare")?);
    command.args(["--mount", "--pid", "--mount-proc", "--kill-child"]);
    command.arg("sh").arg(std::path::absolute(files.path())?.join(recipe.script()));
    if let Some(proxy) = proxy {
        let mirror = std::env::var("COPPICE_DEBIAN_MIRROR").ok();
        command.envs(proxy::variables(proxy, mirror.as_deref()).await);
    }
    command.current_dir(dir).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    // SAFETY: The closure makes one system call. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    oom::with_raised_oom_score(command.as_std_mut());
    let mut child = command.spawn().context("starting the build")?;
    drop(command);

    let (mut lines, mut last) = (BufReader::new(reader).split(b'\n'), VecDeque::new());
    while let Some(line) = lines.next_segment().await? {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        if let Some(step) = step(&line) {
            on_step(step);
        }
        if last.len() == SHOWN_LOG_LINES {
            last.pop_front();
        }
        last.push_back(line);
    }
    ensure!(
        child.wait().await?.success(),
        "making `{}` from Debian's packages failed; is their archive within reach{}?\n{}",
        recipe.name,
        proxy.map(|proxy| format!(" of the proxy {}", proxy.url)).unwrap_or_default(),
        Vec::from(last).join("\n")
    );
    Ok(())
}

/// Returns the title of a step, if this line of the build's log starts one that is worth showing.
fn step(line: &str) -> Option<&str> {
    let step = line.strip_prefix("I: ")?;
    let wanted = ["running apt-get", "downloading", "extracting", "installing", "making"];
    wanted.iter().any(|start| step.starts_with(start)).then(|| step.trim_end_matches('.'))
}
