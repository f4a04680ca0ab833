//! A temporary directory with a store and a running pager.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use coppice_pager::{Attach, Config, Pager};
use coppice_storage::{CacheConfig, DataKey, ImageRef, Keyring, Store, StoreConfig, Upload};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::until;

pub struct Host {
    pub pager: Pager,
    pub process: Child,
    key: DataKey,
    root: Root,
}

/// Unmounts all that is under it before it is deleted.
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
        let (process, pager) = start(root.0.path()).await;
        Self { pager, process, key: DataKey::generate(), root }
    }

    pub async fn restart(&mut self) {
        (self.process, self.pager) = start(self.root.0.path()).await;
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

    /// A counter from the pager's `/proc/PID/io`.
    pub fn io(&self, counter: &str) -> usize {
        let io = fs::read_to_string(format!("/proc/{}/io", self.process.id().unwrap())).unwrap();
        let line = io.lines().find_map(|line| line.strip_prefix(counter)).unwrap();
        line.trim_start_matches([':', ' ']).parse().unwrap()
    }
}

pub fn pager_command(root: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("--as-pager").arg(root).kill_on_drop(true);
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
