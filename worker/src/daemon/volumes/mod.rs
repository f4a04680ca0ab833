//! Supervises the volume server, and is the worker's client of it. [`crate::volumes`] is the server.
//!
//! The server starts with the first mount or file call, and outlives the worker. It has no
//! credentials, so it reaches the store and the schedulers through the worker's [`relay`]. While no
//! worker runs, whatever needs either waits.
//!
//! A worker that finds a server of another program or with other settings replaces it. It freezes
//! and saves every session as for a snapshot, and a new server carries on from those. If that
//! fails, the old server stays.

mod forward;
mod relay;

use std::{
    collections::HashSet,
    convert::Infallible,
    net::TcpStream,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use coppice_egress::daemon::{receive, send};
use coppice_mesh::{Callee, Dialer, Link, Schedulers};
use coppice_proto::{
    Code, Error,
    cluster::{
        Assignment, AttachedMounts, Empty, MountConnection, MountStall, PinnedObjects,
        PlacementName, SavedMount, VolumeServerMeasures, VolumeServerSettings,
        volume_pins_client::VolumePinsClient, volume_server_client::VolumeServerClient,
    },
    network::{IpNet, ProxyLogin},
};
use coppice_storage::Store;
use coppice_telemetry::Counter;
use futures::{
    TryStreamExt,
    future::{join_all, try_join_all},
};
use parking_lot::Mutex;
use tokio::{
    net::UnixStream,
    sync::{RwLock, RwLockWriteGuard, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Response, Status};

pub use self::forward::routes;
use super::supervisor::{Daemon, DaemonCommand, RunningDaemon, Supervisor};
use crate::{placement::PlacementId, sys::process::Process};

/// The server's user and group, just below the disk readers'.
pub const UID: u32 = 0x6FFF_FFFD;
/// The worker's socket, in the server's working directory.
pub const RELAY_SOCKET: &str = "relay.sock";
/// The longest message, which holds a whole chunk.
pub const MESSAGE_BYTES: usize = 8 << 20;

/// For the calls that the server answers from its memory.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// Guests' changes wait for up to this long while an upgrade is tried.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// A worker's first attempt often finds a mount that is still stalled by the last worker's absence,
/// so the next comes soon. The delay then doubles.
const FIRST_UPGRADE_DELAY: Duration = Duration::from_secs(1);
const LONGEST_UPGRADE_DELAY: Duration = Duration::from_secs(120);

static RESTARTS: Counter<1> = Counter::new(
    "coppice_worker_volume_server_restarts",
    "Times that the volume server was started again",
    ["cause"],
);

/// The socket over which a server that listens on `socket` is given its guests' connections.
pub fn connection_socket(socket: &Path) -> PathBuf {
    socket.with_extension("fds")
}

pub struct VolumeServerConfig {
    pub command: DaemonCommand,
    /// The server's working directory, as its command names it.
    pub dir: PathBuf,
    pub worker: String,
    pub schedulers: Schedulers,
    pub store: Store,
    pub fleet: watch::Receiver<Vec<IpNet>>,
    pub proxy_login: Option<ProxyLogin>,
}

#[derive(Clone)]
struct ServerLink(Link);

impl ServerLink {
    fn control(&self) -> VolumeServerClient<Link> {
        VolumeServerClient::new(self.0.clone())
    }
}

impl Daemon for ServerLink {
    const NAME: &str = "volumes";
    /// The server parses what guests send, so it must not hold the bucket's credentials.
    const ENVIRONMENT: Option<&[&str]> = Some(&["COPPICE_LOG", "SSL_CERT_FILE", "SSL_CERT_DIR"]);
    /// Killing it would lose what its mounts have not committed.
    const REPLACEABLE: bool = false;

    async fn connect(socket: &Path) -> Result<Self> {
        let endpoint = format!("unix://{}", socket.display());
        Ok(Self(Dialer::default().link(&endpoint, Callee::Worker(Self::NAME))?))
    }

    async fn retire_if_unused(&self) -> Result<bool> {
        Ok(promptly(self.control().retire(Empty {})).await.is_ok())
    }
}

/// A placement's sessions as of one snapshot. Their images are pinned while this exists.
pub struct SavedMounts {
    pub mounts: Arc<[SavedMount]>,
}

/// Every call is safe to repeat and to cancel. Those that wait for a store have no time limit.
pub struct VolumeServer {
    supervisor: Supervisor<ServerLink>,
    socket: PathBuf,
    fleet: watch::Receiver<Vec<IpNet>>,
    proxy_login: Option<ProxyLogin>,
    /// The process that was last configured, and the settings that it was given.
    configured: tokio::sync::Mutex<Option<(Process, VolumeServerSettings)>>,
    /// Shared by the calls that read or change sessions, and taken whole by an upgrade.
    gate: RwLock<()>,
    /// The placements that may be attached, unless an adopted server has not said. No other
    /// sandbox ever waits for the server.
    attached: Mutex<Option<HashSet<String>>>,
    saves: Mutex<Vec<Weak<[SavedMount]>>>,
    _relay: AbortOnDropHandle<()>,
}

impl VolumeServer {
    /// Adopts the server of an earlier worker process, if there is one. Starts none.
    pub async fn find(config: VolumeServerConfig, data_dir: &Path) -> Result<Arc<Self>> {
        let VolumeServerConfig { command, dir, worker, schedulers, store, fleet, proxy_login } =
            config;
        let relay = relay::start(&dir, worker, schedulers, store);
        let relay = relay.with_context(|| format!("listening in {}", dir.display()))?;
        let socket = command.socket.clone();
        let supervisor = Supervisor::new(command, data_dir);
        let attached = match supervisor.find().await {
            Some(server) => list_attached(&server.client).await.ok(),
            None => Some(Vec::new()),
        };
        for cause in ["crash", "upgrade"] {
            RESTARTS.add([cause], 0);
        }
        Ok(Arc::new(Self {
            supervisor,
            socket,
            fleet,
            proxy_login,
            configured: Default::default(),
            gate: RwLock::default(),
            attached: attached.map(|all| all.iter().map(name_of).collect()).into(),
            saves: Mutex::default(),
            _relay: relay,
        }))
    }

    /// Upgrades an adopted server, and sends a running one each change of the fleet's addresses.
    pub async fn supervise(&self) -> Infallible {
        let (mut fleet, mut delay) = (self.fleet.clone(), FIRST_UPGRADE_DELAY);
        loop {
            if let Some(server) = self.running().await {
                let outcome = match self.supervisor.is_outdated(&server.process) {
                    true => self.upgrade(&server).await,
                    false => self.get().await.map(drop),
                };
                if let Err(error) = outcome {
                    tracing::warn!("updating the volume server: {error:#}");
                }
            }
            _ = timeout(delay, fleet.changed()).await;
            delay = LONGEST_UPGRADE_DELAY.min(delay * 2);
        }
    }

    /// Ends the server, unless a VM still needs it.
    pub async fn release(&self) -> Result<()> {
        self.supervisor.release().await?;
        // One that died before this worker started has left its files too.
        if UnixStream::connect(&self.socket).await.is_err() {
            let lock = self.socket.with_added_extension("lock");
            for file in [&self.socket, &connection_socket(&self.socket), &lock] {
                _ = std::fs::remove_file(file);
            }
        }
        Ok(())
    }

    /// Makes the sessions of an assignment's mounts, which open in the background. At a start they
    /// carry on from its snapshot. Otherwise the server's are kept, and missing ones count as lost.
    pub async fn attach(&self, assignment: &Assignment, is_start: bool) -> Result<()> {
        let Assignment { sandbox, epoch, keys, mut mounts, .. } = assignment.clone();
        for mount in mounts.iter_mut().filter(|_| !is_start) {
            mount.saved = None;
        }
        let request = AttachedMounts { sandbox, epoch, keys, mounts, is_start, is_frozen: false };
        let _gate = self.gate.read().await;
        if let Some(attached) = &mut *self.attached.lock() {
            attached.insert(name_of(&request));
        }
        promptly(self.get().await?.control().attach(request)).await.map(drop)
    }

    /// Ends a placement's sessions and connections, if it has any.
    pub async fn detach(&self, name: &str) -> Result<()> {
        if self.may_be_attached(name) {
            let _gate = self.gate.read().await;
            if let Some(server) = self.running().await {
                promptly(server.client.control().detach(placement(name))).await?;
            }
            self.attached.lock().as_mut().map(|attached| attached.remove(name));
        }
        Ok(())
    }

    /// Waits until a mount has no connection to its guest, and returns the paths of all such.
    pub async fn unconnected(&self, name: &str) -> Result<Vec<String>> {
        Ok(answer(self.control().await?.await_unconnected(placement(name))).await?.items)
    }

    pub async fn connect(&self, name: &str, path: &str, stream: TcpStream) -> Result<()> {
        let _gate = self.gate.read().await;
        let mut server = UnixStream::connect(connection_socket(&self.socket)).await?;
        let connection = MountConnection { placement: name.into(), path: path.into() };
        send(&mut server, &connection, &[stream.as_raw_fd()]).await?;
        timeout(ANSWER_TIMEOUT, receive::<Empty>(&mut server)).await??;
        Ok(())
    }

    /// Holds back the guest's changes until [`Self::thaw`], even if this process ends.
    pub async fn freeze(&self, name: &str) -> Result<()> {
        let _gate = self.gate.read().await;
        answer(self.control().await?.freeze(placement(name))).await.map(drop)
    }

    /// Commits and stores frozen sessions.
    pub async fn save(&self, name: &str) -> Result<SavedMounts> {
        let _gate = self.gate.read().await;
        let mounts = Arc::from(answer(self.control().await?.save(placement(name))).await?.items);
        let mut saves = self.saves.lock();
        saves.retain(|save| save.strong_count() > 0);
        saves.push(Arc::downgrade(&mounts));
        Ok(SavedMounts { mounts })
    }

    pub async fn thaw(&self, name: &str) -> Result<()> {
        let _gate = self.gate.read().await;
        let Ok(mut control) = self.control().await else { return Ok(()) };
        promptly(control.thaw(placement(name))).await.map(drop)
    }

    /// Waits until a placement's changes are committed, if it has any.
    pub async fn sync(&self, name: &str) -> Result<()> {
        if self.may_be_attached(name) {
            let _gate = self.gate.read().await;
            if let Ok(mut control) = self.control().await {
                answer(control.sync(placement(name))).await?;
            }
        }
        Ok(())
    }

    /// Why the calls on one of a placement's mounts are waiting, if they are.
    pub async fn stall(&self, name: &str) -> Option<MountStall> {
        promptly(self.control().await.ok()?.get_stall(placement(name))).await.ok()
    }

    /// Returns `None` if a server runs and does not answer.
    pub async fn measure(&self) -> Option<VolumeServerMeasures> {
        let Ok(mut control) = self.control().await else { return Some(Default::default()) };
        timeout(Duration::from_secs(1), answer(control.measure(Empty {}))).await.ok()?.ok()
    }

    /// What collection must keep for this worker's volumes.
    async fn pins(&self) -> Result<Vec<PinnedObjects>> {
        let _gate = self.gate.read().await;
        let mut pages = Vec::new();
        if let Some(server) = self.running().await {
            let mut client = VolumePinsClient::new(server.client.0);
            pages = answer(client.list_volume_pins(Empty {})).await?.try_collect().await?;
        }
        // The server pins a save until the next, by when it is here. So these are read second.
        for save in self.saves.lock().iter().filter_map(Weak::upgrade) {
            let roots = save.iter().filter_map(|mount| Some(mount.root.as_ref()?.tree.clone()));
            let images = save.iter().map(|mount| mount.handles.clone()).chain(roots).collect();
            pages.push(PinnedObjects { images, uploads: Vec::new() });
        }
        Ok(pages)
    }

    fn may_be_attached(&self, name: &str) -> bool {
        self.attached.lock().as_ref().is_none_or(|attached| attached.contains(name))
    }

    async fn running(&self) -> Option<RunningDaemon<ServerLink>> {
        self.supervisor.current().await.filter(|server| !server.has_ended())
    }

    /// A client of the server, if that runs.
    async fn control(&self) -> Result<VolumeServerClient<Link>> {
        let stopped = || Code::Unavailable.because("the volume server has stopped");
        Ok(self.running().await.ok_or_else(stopped)?.client.control())
    }

    /// Returns a server that has the latest settings. Starts one if necessary.
    async fn get(&self) -> Result<ServerLink> {
        let mut configured = self.configured.lock().await;
        if configured.take_if(|(process, _)| process.has_exited()).is_some() {
            tracing::warn!("the volume server ended, and what it had not committed is lost");
            RESTARTS.add(["crash"], 1);
        }
        let server = self.supervisor.get().await?;
        let fleet = self.fleet.borrow().iter().map(IpNet::to_string).collect();
        let login = self.proxy_login.clone().map(|login| (login.username, login.password));
        let (proxy_username, proxy_password) = login.unwrap_or_default();
        let latest = VolumeServerSettings { fleet, proxy_username, proxy_password };
        if configured.as_ref().is_none_or(|(_, applied)| *applied != latest) {
            promptly(server.client.control().configure(latest.clone())).await?;
            *configured = Some((server.process, latest));
        }
        Ok(server.client)
    }

    async fn upgrade(&self, old: &RunningDaemon<ServerLink>) -> Result<()> {
        // A stalled session could not be saved, and trying would hold up all the others.
        let measures = promptly(old.client.control().measure(Empty {})).await?;
        ensure!(measures.stalled_mounts == 0, "a mount is waiting for the store or a scheduler");
        let _gate = timeout(HANDOVER_TIMEOUT, self.close_gate()).await.context("it is busy")?;
        let attached = list_attached(&old.client).await?;
        let saves = attached.iter().map(|mounts| hand_over(&old.client, mounts.clone()));
        let saved = timeout(HANDOVER_TIMEOUT, try_join_all(saves)).await;
        let saved = saved.context("its sessions were not saved in time").flatten();
        if saved.is_err() {
            for mounts in attached.iter().filter(|mounts| !mounts.is_frozen) {
                promptly(old.client.control().thaw(placement(&name_of(mounts)))).await?;
            }
        }
        let saved = saved?;
        {
            let mut configured = self.configured.lock().await;
            old.process.kill();
            old.process.exited().await;
            *configured = None;
        }
        RESTARTS.add(["upgrade"], 1);
        let attached = join_all(saved.iter().map(|mounts| self.reattach(mounts)));
        timeout(HANDOVER_TIMEOUT, attached)
            .await
            .context("the new one did not take every session")?;
        Ok(())
    }

    /// Takes the gate between other calls. Waiting in its queue would hold up every call behind a
    /// slow one.
    async fn close_gate(&self) -> RwLockWriteGuard<'_, ()> {
        loop {
            match self.gate.try_write() {
                Ok(gate) => return gate,
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    async fn reattach(&self, mounts: &AttachedMounts) {
        let attempt =
            || async { promptly(self.get().await?.control().attach(mounts.clone())).await };
        while let Err(error) = attempt().await {
            tracing::warn!("handing sessions to the new volume server: {error:#}");
            sleep(RETRY_INTERVAL).await;
        }
    }
}

/// Freezes and saves a placement's sessions, and returns what makes them again.
async fn hand_over(server: &ServerLink, mut attached: AttachedMounts) -> Result<AttachedMounts> {
    let (mut control, name) = (server.control(), placement(&name_of(&attached)));
    answer(control.freeze(name.clone())).await?;
    for (mount, saved) in attached.mounts.iter_mut().zip(answer(control.save(name)).await?.items) {
        (mount.saved, mount.is_continued) = (Some(saved), true);
    }
    Ok(AttachedMounts { is_start: true, ..attached })
}

async fn list_attached(server: &ServerLink) -> Result<Vec<AttachedMounts>> {
    let all = promptly(server.control().list_attached(Empty {})).await?.try_collect();
    Ok(timeout(ANSWER_TIMEOUT, all).await??)
}

/// The name by which the server knows a placement.
pub fn name_of(mounts: &AttachedMounts) -> String {
    PlacementId::new(&mounts.sandbox, coppice_proto::Epoch(mounts.epoch)).to_string()
}

fn placement(name: &str) -> PlacementName {
    PlacementName { name: name.into() }
}

async fn answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    Ok(call.await.map_err(Error::from)?.into_inner())
}

async fn promptly<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    timeout(ANSWER_TIMEOUT, answer(call)).await.context("the volume server does not answer")?
}
