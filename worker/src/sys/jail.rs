//! Confines a VMM: its own network and mount namespaces, cgroup and session, and a small private
//! filesystem that holds only its own files. No mount is ever visible on the host.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::mpsc,
};

use anyhow::{Context, Result};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, setns, unshare},
    unistd::{chdir, pivot_root},
};
use tokio::task::JoinHandle;

use super::{
    network::NetworkSlot,
    process::Process,
    spawn::{CgroupTarget, Program},
};

const NONE: Option<&str> = None;

/// A file or directory of the host, and its name in the jail.
#[derive(Clone, Debug)]
pub struct Bind {
    name: PathBuf,
    source: PathBuf,
    writable: bool,
}

impl Bind {
    pub fn read_only(name: impl Into<PathBuf>, source: impl Into<PathBuf>) -> Self {
        Self { name: name.into(), source: source.into(), writable: false }
    }

    pub fn writable(name: impl Into<PathBuf>, source: impl Into<PathBuf>) -> Self {
        Self { writable: true, ..Self::read_only(name, source) }
    }

    fn mount(&self, root: &Path) -> Result<()> {
        let target = root.join(&self.name);
        if self.source.is_dir() {
            fs::create_dir_all(&target)?;
        } else {
            File::create(&target)?;
        }
        mount(Some(&self.source), &target, NONE, MsFlags::MS_BIND, NONE)?;
        if !self.writable {
            let flags = MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY | MsFlags::MS_NOSUID;
            mount(NONE, &target, NONE, MsFlags::MS_BIND | flags, NONE)?;
        }
        Ok(())
    }
}

type Spawn = Box<dyn FnOnce() -> Result<Process> + Send>;

/// A thread that makes a jail's mount namespace and filesystem, and then waits there to start the
/// VMM. That part needs none of the VM's files, so it runs while they are prepared. Dropping this
/// ends the thread, and with it the namespace.
pub struct Namespaces {
    spawn: mpsc::Sender<Spawn>,
    spawned: JoinHandle<Result<Process>>,
}

impl Namespaces {
    /// `mounts` is the mount namespace in which the pager's files are, if that is not the worker's.
    /// The private filesystem covers the empty directory `mount_point`.
    pub fn make(slot: NetworkSlot, mounts: Option<File>, mount_point: PathBuf) -> Self {
        let options = format!("size=32m,nr_inodes=256,mode=0700,uid={0},gid={0}", slot.uid());
        let (spawn, asked) = mpsc::channel::<Spawn>();
        let work = move || {
            if let Some(mounts) = mounts {
                unshare(CloneFlags::CLONE_FS)?;
                setns(mounts, CloneFlags::CLONE_NEWNS).context("joining the pager's mounts")?;
            }
            unshare(CloneFlags::CLONE_NEWNS).context("making a mount namespace")?;
            mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
            mount(Some("jail"), &mount_point, Some("tmpfs"), MsFlags::MS_NOSUID, Some(&*options))
                .context("mounting the jail's filesystem")?;
            asked.recv()?()
        };
        Self { spawn, spawned: tokio::spawn(async move { slot.enter(work).await }) }
    }
}

/// Everything around a VMM that does not depend on which VMM it is.
pub struct Jail {
    pub slot: NetworkSlot,
    /// Made for `slot` and `mount_point`.
    pub namespaces: Namespaces,
    pub mount_point: PathBuf,
    /// From [`Hierarchy::create`](super::cgroup::Hierarchy::create).
    pub cgroup: CgroupTarget,
    /// Receives the VMM's stdout and stderr, and the guest's console.
    pub output: File,
}

impl Jail {
    /// Starts a process that sees `binds` in the directory `root`, which is at or below the mount
    /// point. `prepare` runs inside the namespaces and returns what to run.
    pub async fn spawn(
        self,
        root: PathBuf,
        binds: Vec<Bind>,
        prepare: impl FnOnce(&Path) -> Result<Program> + Send + 'static,
    ) -> Result<Process> {
        let Self { namespaces, cgroup, output, .. } = self;
        // If the thread has already failed, its outcome says why.
        _ = namespaces.spawn.send(Box::new(move || {
            fs::create_dir_all(&root)?;
            for bind in &binds {
                bind.mount(&root).with_context(|| format!("jailing {}", bind.source.display()))?;
            }

            let program = prepare(&root)?;
            let pid = program.spawn(&cgroup, &output);
            let pid = pid.with_context(|| format!("starting {}", program.path()))?;
            let process = Process::open(pid.as_raw())?;
            process.reap_later();
            Ok(process)
        }));
        namespaces.spawned.await?
    }
}

/// Changes the root of this thread and its children to `root`. Call it only within [`Jail::spawn`].
pub fn pivot_into(root: &Path) -> Result<()> {
    chdir(root)?;
    pivot_root(".", ".").context("changing to the jail's root")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    Ok(chdir("/")?)
}
