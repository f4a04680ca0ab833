//! The table of mounts, and the thread that serves them.
//!
//! That thread accepts the host's connections itself and touches no other filesystem but `/proc`.
//! So any other thread of the process can use a mount, or be blocked on one, without a deadlock.

use std::{collections::HashMap, fs, io, net, path::PathBuf, sync::Arc, thread, time::Duration};

use coppice_proto::{agent::VolumeMount, volumes::hello::Origin};
use nix::mount::{MntFlags, umount2};
use parking_lot::Mutex;
use tokio::{
    net::TcpListener,
    runtime::{Builder, Handle},
    select,
    sync::oneshot,
    task::JoinHandle,
    time::sleep,
};

use crate::{
    filesystem::Filesystem,
    kernel::Device,
    link::{Connection, Connector, Link},
    session::Session,
};

/// The pause after a failed accept, which is most likely for lack of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// By path. A connection may arrive before its mount is made.
type Connectors = Mutex<HashMap<String, Connector>>;

/// The volumes that are mounted. Dropping it unmounts them.
pub struct Mounts {
    runtime: Handle,
    connectors: Arc<Connectors>,
    mounts: Mutex<Vec<Mount>>,
    /// It is held throughout a change of the table, which may wait for the root disk.
    setting: Mutex<()>,
    _stop: oneshot::Sender<()>,
}

struct Mount {
    spec: VolumeMount,
    /// The path with its symlinks resolved.
    target: PathBuf,
    link: Arc<Link>,
    session: Arc<Session>,
    serving: JoinHandle<()>,
}

impl Mounts {
    /// Starts a thread that takes the host's connections from `listener`.
    pub fn start(listener: net::TcpListener) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, connectors) = (runtime.handle().clone(), Arc::<Connectors>::default());
        let (stop, stopped) = oneshot::channel();
        listener.set_nonblocking(true)?;
        let listener = {
            let _runtime = handle.enter();
            TcpListener::from_std(listener)?
        };
        let accept = accept(listener, connectors.clone());
        thread::Builder::new().name("volumes".into()).spawn(move || {
            runtime.block_on(async {
                select! {
                    () = accept => {}
                    _ = stopped => {}
                }
            });
        })?;
        let (mounts, setting) = Default::default();
        Ok(Self { runtime: handle, connectors, mounts, setting, _stop: stop })
    }

    pub fn is_empty(&self) -> bool {
        self.mounts.lock().is_empty()
    }

    /// Mounts these volumes and unmounts all others, without waiting for the host. It blocks.
    pub fn set(&self, wanted: &[VolumeMount]) -> io::Result<()> {
        let _setting = self.setting.lock();
        // Root may have unmounted one, which is then mounted again.
        let is_over = |mount: &mut Mount| {
            !wanted.contains(&mount.spec) || mount.is_unmounted() || mount.link.has_ended()
        };
        let over: Vec<_> = self.mounts.lock().extract_if(.., is_over).collect();
        drop(over);
        self.connectors.lock().retain(|path, _| wanted.iter().any(|spec| spec.path == *path));
        for spec in wanted {
            if !self.mounts.lock().iter().any(|mount| mount.spec == *spec) {
                let mount = self.mount(spec).map_err(|error| {
                    let cause = format!("cannot mount a volume at `{}`: {error}", spec.path);
                    io::Error::new(error.kind(), cause)
                })?;
                self.mounts.lock().push(mount);
            }
        }
        Ok(())
    }

    /// Waits until the host has every file that has been closed, and every page that the kernel has
    /// written back. The host may not have committed them yet.
    pub async fn flush(&self) {
        let flush = |mount: &Mount| self.runtime.spawn(mount.session.clone().flush());
        let flushes: Vec<_> = self.mounts.lock().iter().map(flush).collect();
        for flush in flushes {
            _ = flush.await;
        }
    }

    /// As `flush`, but it also waits for the commits.
    pub async fn sync(&self) -> io::Result<()> {
        self.flush().await;
        let sync = |mount: &Mount| {
            let link = mount.link.clone();
            self.runtime.spawn(async move { link.sync().await })
        };
        let syncs: Vec<_> = self.mounts.lock().iter().map(sync).collect();
        for sync in syncs {
            sync.await??;
        }
        Ok(())
    }

    fn mount(&self, spec: &VolumeMount) -> io::Result<Mount> {
        fs::create_dir_all(&spec.path)?;
        let target = fs::canonicalize(&spec.path)?;
        if target.parent().is_none() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is the root directory"));
        }
        let overlaps =
            |other: &&Mount| other.target.starts_with(&target) || target.starts_with(&other.target);
        if let Some(other) = self.mounts.lock().iter().find(overlaps) {
            let cause = format!("it overlaps the volume at `{}`", other.spec.path);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        let link = self.connectors.lock().entry(spec.path.clone()).or_default().link.clone();
        let _runtime = self.runtime.enter();
        let device = Device::mount(&target, spec.read_only)?;
        let session = Session::new(Filesystem::new(device, link.clone()));
        let serving = self.runtime.spawn(session.clone().serve());
        Ok(Mount { spec: spec.clone(), target, link, session, serving })
    }
}

impl Mount {
    fn is_unmounted(&self) -> bool {
        self.serving.is_finished()
    }
}

impl Drop for Mount {
    /// Files that are still open fail from now on.
    fn drop(&mut self) {
        if !self.is_unmounted() {
            // If root has moved the mount, it stays, but closing the device still disconnects it.
            _ = umount2(&self.target, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
            self.serving.abort();
        }
    }
}

async fn accept(listener: TcpListener, connectors: Arc<Connectors>) {
    for serial in 1.. {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let connectors = connectors.clone();
        tokio::spawn(async move {
            // The host opens another if this one fails.
            let Ok(connection) = Connection::accept(stream, serial).await else { return };
            let path = connection.hello.path.clone();
            if connection.hello.origin() == Origin::Ended {
                connectors.lock().remove(&path);
            } else {
                connectors.lock().entry(path).or_default().connect(connection);
            }
        });
    }
}
