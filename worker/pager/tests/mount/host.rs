//! A temporary directory with a store and a running pager.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::Write,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::ExitCode,
    thread,
};

use coppice_pager::{Attach, Config, Pager};
use coppice_storage::{CacheConfig, DataKey, ImageRef, Keyring, Store, StoreConfig, Upload};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::until;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Process {
    Server,
    Holder,
}

pub struct Host {
    pub pager: Pager,
    pub first_holder: Child,
    key: DataKey,
    root: Root,
}

/// Unmounts all that is under it before it is deleted, which also ends the pager.
struct Root(TempDir);

impl Drop for Root {
    fn drop(&mut self) {
        for entry in fs::read_dir(&self.0).unwrap() {
            // Most entries are not mounts.
            let _ = umount2(&entry.unwrap().path(), MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
        }
    }
}

impl Host {
    pub async fn new() -> Self {
        let able = nix::unistd::geteuid().is_root() && Path::new("/dev/fuse").exists();
        assert!(able, "these tests mount a FUSE filesystem, which takes root and /dev/fuse");
        let root = Root(TempDir::new().unwrap());
        let (first_holder, pager) = start(root.0.path()).await;
        Self { pager, first_holder, key: DataKey::generate(), root }
    }

    pub async fn restart(&mut self) {
        (self.first_holder, self.pager) = start(self.root.0.path()).await;
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.0.path().join(name)
    }

    pub fn upload(&self) -> Upload {
        let store = Store::open(store(self.root.0.path())).unwrap();
        store.upload("test", self.key.clone(), Keyring::default())
    }

    /// Stores `len` bytes that do not compress.
    pub async fn image(&self, len: usize) -> (ImageRef, Vec<u8>) {
        let mut bytes = vec![0; len];
        SmallRng::seed_from_u64(len as u64).fill_bytes(&mut bytes);
        let upload = self.upload();
        let image = upload.write_bytes(&bytes).await.unwrap();
        upload.finish().await.unwrap();
        (image, bytes)
    }

    pub fn request(&self, name: &str, memory: Option<&ImageRef>, disk: &ImageRef) -> Attach {
        Attach {
            name: name.into(),
            memory: memory.cloned(),
            disk: disk.clone(),
            layers: self.path(name),
            keys: vec![self.key.clone()],
            prefetch: Vec::new(),
        }
    }

    pub async fn memory(&self, name: &str, image: &ImageRef) -> PathBuf {
        let request = self.request(name, Some(image), &ImageRef::zeros(4096));
        self.pager.attach(request).await.unwrap().memory.unwrap()
    }

    pub async fn disk(&self, name: &str, image: &ImageRef) -> fs::File {
        let path = self.pager.attach(self.request(name, None, image)).await.unwrap().disk;
        fs::File::options().read(true).write(true).open(path).unwrap()
    }

    pub fn mount_tmpfs(&self, name: &str, options: &str) {
        fs::create_dir(self.path(name)).unwrap();
        mount(Some("tmpfs"), &self.path(name), Some("tmpfs"), MsFlags::empty(), Some(options))
            .unwrap();
    }

    pub fn hide_chunks(&self) {
        fs::rename(self.path("store"), self.path("hidden")).unwrap();
        fs::create_dir(self.path("store")).unwrap();
    }

    pub fn restore_chunks(&self) {
        fs::rename(self.path("hidden"), self.path("store")).unwrap();
    }

    pub async fn stalled_by(&self, name: &str, cause: &str) {
        until(async || self.pager.stall(name).await.unwrap().is_some_and(|c| c.contains(cause)))
            .await;
    }

    /// Waits until exactly one such process runs on this host's directory.
    pub async fn process(&self, kind: Process) -> Pid {
        let matches = |pid: &Pid| {
            let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            let words = Vec::from_iter(line.split(|byte| *byte == 0));
            let root = self.root.0.path().as_os_str().as_bytes();
            matches!(words[..], [name, b"--as-pager", dir, _] if dir.starts_with(root)
                && (name == b"coppice-pager-server") == (kind == Process::Server))
        };
        let mut found = Vec::new();
        until(async || {
            let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
            let pids = names.filter_map(|name| name.to_str()?.parse().ok().map(Pid::from_raw));
            found = pids.filter(matches).collect();
            found.len() == 1
        })
        .await;
        found[0]
    }

    /// Kills one of the pager's processes, and waits for its successor.
    pub async fn replace(&self, kind: Process) {
        let before = self.restarts().await;
        kill(self.process(kind).await, Signal::SIGKILL).unwrap();
        until(async || self.restarts().await != before).await;
    }

    /// Kills both of the pager's processes, before either can replace the other.
    pub async fn kill(&self) {
        let both = [self.process(Process::Server).await, self.process(Process::Holder).await];
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            both.iter().for_each(|pid| kill(*pid, signal).unwrap());
        }
        self.pager.released().await;
    }

    pub async fn upgrade(&self) -> coppice_pager::Result<()> {
        let arguments = [OsString::from("--as-pager"), self.root.0.path().into()];
        self.pager.upgrade(&env::current_exe().unwrap(), &arguments, &[]).await
    }

    /// The metrics' counts of crashes, upgrades and new holders.
    pub async fn restarts(&self) -> [u64; 3] {
        let metrics = self.pager.measure().await.unwrap().open_metrics;
        ["crash", "upgrade", "holder"].map(|cause| {
            let series = format!("coppice_restarts_total{{cause=\"{cause}\"}} ");
            metrics.lines().find_map(|line| line.strip_prefix(&series)).unwrap().parse().unwrap()
        })
    }

    /// A counter from the server's `/proc/PID/io`.
    pub async fn io(&self, counter: &str) -> usize {
        let server = self.process(Process::Server).await;
        let io = fs::read_to_string(format!("/proc/{server}/io")).unwrap();
        let line = io.lines().find_map(|line| line.strip_prefix(counter)).unwrap();
        line.trim_start_matches([':', ' ']).parse().unwrap()
    }
}

pub fn pager_command(root: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("--as-pager").arg(root);
    command
}

async fn start(root: &Path) -> (Child, Pager) {
    let mut process = pager_command(root).spawn().unwrap();
    let socket = root.join("socket");
    until(async || {
        assert_eq!(process.try_wait().unwrap(), None, "the pager did not start");
        Pager::connect(&socket).await.is_ok()
    })
    .await;
    (process, Pager::connect(&socket).await.unwrap())
}

fn store(root: &Path) -> StoreConfig {
    StoreConfig::new(format!("file://{}", root.join("store").display()))
}

pub async fn run_as_pager(root: &Path) -> ExitCode {
    // These two files let a test make the next server misbehave.
    if let Ok(mut refusals) = File::options().append(true).open(root.join("refuse-to-start")) {
        refusals.write_all(b".").unwrap();
        return ExitCode::FAILURE;
    }
    if let Ok(file) = fs::read_link(root.join("linger-on")) {
        // Like a notification, this waits in the kernel for an answer from the pager itself.
        thread::Builder::new().name("may-linger".into()).spawn(|| fs::read(file)).unwrap();
    }
    coppice_telemetry::start_metering();
    let cache = Some(CacheConfig { dir: root.join("cache"), max_bytes: 256 << 20 });
    let store = StoreConfig { cache, ..store(root) };
    let config = Config { socket: root.join("socket"), mount: root.join("mount"), store };
    match coppice_pager::serve(config).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
