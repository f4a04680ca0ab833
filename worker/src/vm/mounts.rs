//! A VM's volumes: their sessions in the volume server, and the guest's connections to those.
//!
//! A snapshot must pair the guest's memory with sessions that know all that the guest has been told.
//! So the sessions are frozen before the guest is paused, and are saved once it is. They thaw only
//! when the save is over and the guest runs again. A suspended guest never does, so none of its
//! unanswered requests takes effect here, and each is repeated exactly once where it resumes.
//!
//! The server keeps the sessions, the connections and the frozen state through a restart of the
//! worker. A sandbox with no volume has no [`Mounts`], and never reaches the server.

use std::{
    convert::Infallible,
    future::pending,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use coppice_proto::{
    Code, Error,
    agent::{VOLUME_PORT, VolumeMount},
    cluster::{Assignment, MountStall, SavedMount},
    volumes::{Hello, hello::Origin, put_frame},
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared, try_join_all},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{oneshot, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Agent, agent::connect};
use crate::{
    daemon::volumes::SavedMounts, error::explain, host::Host, placement::PlacementId,
    sys::network::NetworkSlot,
};

/// The first protocol whose agent mounts volumes.
const AGENT_PROTOCOL: u32 = 3;
/// It also limits how often a guest that drops its connections gets new ones.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long the end of a VM waits for what its guest had closed to be committed.
const LAST_SYNC_TIMEOUT: Duration = Duration::from_secs(5);
const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// The sessions of one capture. Their images are kept from collection while a clone exists.
pub type PendingSave = Shared<BoxFuture<'static, Result<Arc<SavedMounts>, Error>>>;

/// The mounts that a placement is assigned, over all attempts to start it.
pub struct AssignedMounts {
    assignments: watch::Receiver<Assignment>,
    /// An earlier attempt may have let the guest change its volumes.
    may_have_run: AtomicBool,
}

impl AssignedMounts {
    /// `may_have_run` says that an earlier worker process may have begun the placement's start.
    pub fn new(assignments: watch::Receiver<Assignment>, may_have_run: bool) -> Self {
        Self { assignments, may_have_run: may_have_run.into() }
    }

    /// Only the first attempt continues a suspend. A later one takes the guest back to before what
    /// it did in the first, so its open files must not overwrite that.
    fn begin_attempt(&self) -> Assignment {
        let mut assignment = self.assignments.borrow().clone();
        if self.may_have_run.swap(true, Relaxed) {
            assignment.mounts.iter_mut().for_each(|mount| mount.is_continued = false);
        }
        assignment
    }
}

pub struct Mounts {
    host: Arc<Host>,
    /// The name by which the server knows the VM.
    name: String,
    may_be_frozen: bool,
    /// The latest save or thaw. Each waits for the one before, so they reach the server in order.
    last_task: Option<JoinHandle<()>>,
    /// It is kept until the next, since the scheduler may not have committed its snapshot yet.
    last_save: Option<PendingSave>,
    _connector: AbortOnDropHandle<Infallible>,
}

impl Mounts {
    /// Gives a guest that has just begun to run the volumes of its assignment, and takes away the
    /// others that its snapshot `had`. `activate` wakes the agent, and returns its protocol.
    pub async fn start(
        host: &Arc<Host>,
        slot: &NetworkSlot,
        agent: &Agent,
        assigned: Option<&AssignedMounts>,
        had: &[SavedMount],
        activate: impl Future<Output = Result<u32>>,
    ) -> Result<Option<Self>> {
        let assignment = assigned.map(AssignedMounts::begin_attempt).unwrap_or_default();
        if assignment.mounts.is_empty() && had.is_empty() {
            return activate.await.map(|_| None);
        }
        // The agent may be waiting for a volume, so none of this can wait for the agent.
        let attach = async {
            let kept = Vec::from_iter(assignment.mounts.iter().filter_map(|it| it.saved.as_ref()));
            let ended = had.iter().filter(|old| !kept.iter().any(|it| it.path == old.path));
            try_join_all(ended.map(|old| end_mount(slot, &old.path))).await?;
            let Some(assigned) = assigned.filter(|_| !assignment.mounts.is_empty()) else {
                return Ok(None);
            };
            host.volumes.attach(&assignment, true).await.context("opening its volumes")?;
            Ok(Some(Self::follow(host, slot, &assigned.assignments, false)))
        };
        let (mounts, protocol) = tokio::try_join!(attach, activate)?;
        let too_old = "its memory was saved with an agent that cannot mount volumes; \
                       start it from a template or a snapshot that this release made";
        ensure!(protocol >= AGENT_PROTOCOL, Code::InvalidRequest.because(too_old));
        let wanted = assignment.mounts.into_iter().filter_map(|it| it.mount);
        let wanted = wanted.map(|it| VolumeMount { path: it.path, read_only: it.read_only });
        agent.set_volume_mounts(wanted.collect()).await?;
        Ok(mounts)
    }

    /// Takes over the mounts that an earlier worker process made.
    pub fn adopt(host: &Arc<Host>, slot: &NetworkSlot, assigned: &AssignedMounts) -> Option<Self> {
        let assignments = &assigned.assignments;
        let has_mounts = !assignments.borrow().mounts.is_empty();
        has_mounts.then(|| Self::follow(host, slot, assignments, true))
    }

    fn follow(
        host: &Arc<Host>,
        slot: &NetworkSlot,
        assignments: &watch::Receiver<Assignment>,
        may_be_frozen: bool,
    ) -> Self {
        let name = PlacementId::of(&assignments.borrow()).to_string();
        let connector = keep_connected(host.clone(), slot.clone(), assignments.clone());
        Self {
            host: host.clone(),
            name,
            may_be_frozen,
            last_task: None,
            last_save: None,
            _connector: AbortOnDropHandle::new(tokio::spawn(connector)),
        }
    }

    /// Waits until the server has every file that the guest has closed, so that the save commits it.
    ///
    /// It fails if the cluster's own store holds that up for `limit`. A customer's bucket or the guest
    /// itself may not block a snapshot, so in those cases the file is left in the guest's memory.
    pub async fn flush(&self, agent: &Agent, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        let mut flush = pin!(agent.flush_volumes());
        while timeout(STALL_CHECK_INTERVAL, &mut flush).await.is_err() {
            let MountStall { cause, blocks_snapshots } = self.stall().await;
            let is_late = Instant::now() >= deadline;
            if blocks_snapshots && is_late {
                return Err(overdue(&self.host, &self.name, limit).await.into());
            }
            if !blocks_snapshots && (is_late || cause.is_some()) {
                break;
            }
        }
        Ok(())
    }

    /// Holds back the guest's changes until [`Self::thaw`], which must follow even a failure.
    pub async fn freeze(&mut self, limit: Duration) -> Result<()> {
        let freeze = async {
            if let Some(task) = &mut self.last_task {
                _ = task.await;
            }
            (self.last_task, self.may_be_frozen) = (None, true);
            self.host.volumes.freeze(&self.name).await
        };
        let frozen = timeout(limit, freeze).await;
        match frozen {
            Ok(frozen) => frozen.context("freezing its volumes"),
            Err(_) => Err(overdue(&self.host, &self.name, limit).await.into()),
        }
    }

    /// Begins to commit and store the frozen sessions of a paused guest.
    pub fn save(&mut self, limit: Duration) -> PendingSave {
        let (sender, saved) = oneshot::channel();
        self.in_turn(move |host, name| async move {
            _ = sender.send(match timeout(limit, host.volumes.save(&name)).await {
                Ok(Ok(saved)) => Ok(Arc::new(saved)),
                Ok(Err(error)) => Err(explain(Code::SnapshotFailed, "saving its volumes", &error)),
                Err(_) => Err(overdue(&host, &name, limit).await),
            });
        });
        let stopped = |_| Err(Code::SnapshotFailed.because("the worker is stopping"));
        let saved = saved.map(move |saved| saved.unwrap_or_else(stopped)).boxed().shared();
        self.last_save.insert(saved).clone()
    }

    /// Lets the guest's changes go on, once any save is over. It does not wait for that.
    pub fn thaw(&mut self) {
        if std::mem::take(&mut self.may_be_frozen) {
            self.in_turn(|host, name| async move {
                while let Err(error) = host.volumes.thaw(&name).await {
                    tracing::warn!(vm = name, "thawing its volumes: {error:#}");
                    sleep(RETRY_INTERVAL).await;
                }
            });
        }
    }

    /// Why the guest's calls on a volume are waiting, if they are.
    pub async fn stall(&self) -> MountStall {
        stall(&self.host, &self.name).await
    }

    /// Ends the sessions of a suspended guest, whose snapshot holds them.
    pub async fn detach(self) -> Result<()> {
        let Self { host, name, _connector: connector, .. } = self;
        connector.abort();
        _ = connector.await;
        host.volumes.detach(&name).await
    }

    fn in_turn<F>(&mut self, task: impl FnOnce(Arc<Host>, String) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (earlier, task) = (self.last_task.take(), task(self.host.clone(), self.name.clone()));
        self.last_task = Some(tokio::spawn(async move {
            if let Some(earlier) = earlier {
                _ = earlier.await;
            }
            task.await;
        }));
    }
}

/// Commits what the guest of the placement `name` has closed, unless that takes too long.
pub async fn sync(host: &Host, name: &str) -> Result<()> {
    match timeout(LAST_SYNC_TIMEOUT, host.volumes.sync(name)).await {
        Ok(synced) => synced,
        Err(_) => Err(overdue(host, name, LAST_SYNC_TIMEOUT).await.into()),
    }
}

async fn stall(host: &Host, name: &str) -> MountStall {
    timeout(STALL_TIMEOUT, host.volumes.stall(name)).await.ok().flatten().unwrap_or_default()
}

async fn overdue(host: &Host, name: &str, limit: Duration) -> Error {
    let cause = stall(host, name).await.cause.map(|cause| format!(": {cause}")).unwrap_or_default();
    let seconds = limit.as_secs();
    Code::StoreUnavailable.because(format!("its volumes were not saved in {seconds} s{cause}"))
}

/// Returns once the guest has failed the mount's requests, so that no later mount can get them.
async fn end_mount(slot: &NetworkSlot, path: &str) -> Result<()> {
    let (mut stream, mut hello) = (connect(slot, VOLUME_PORT).await, BytesMut::new());
    put_frame(
        &mut hello,
        &Hello { path: path.into(), origin: Origin::Ended.into(), ..Hello::default() },
    );
    stream.write_all(&hello).await?;
    ensure!(stream.read(&mut [0]).await? == 0, "the guest did not end its mount at `{path}`");
    Ok(())
}

async fn connect_mount(host: &Host, slot: &NetworkSlot, name: &str, path: &str) -> Result<()> {
    let stream = connect(slot, VOLUME_PORT).await.into_std()?;
    host.volumes.connect(name, path, stream).await
}

/// Keeps the server's sessions in step with the assignment, and each connected to the guest.
async fn keep_connected(
    host: Arc<Host>,
    slot: NetworkSlot,
    mut assignments: watch::Receiver<Assignment>,
) -> Infallible {
    let mut has_warned = false;
    loop {
        let assignment = assignments.borrow().clone();
        let name = PlacementId::of(&assignment).to_string();
        let reconnect = async {
            host.volumes.attach(&assignment, false).await?;
            let paths = host.volumes.unconnected(&name).await?;
            try_join_all(paths.iter().map(|path| connect_mount(&host, &slot, &name, path))).await
        };
        let reassigned = async {
            // What only a start needs is left out of later assignments.
            let content =
                |it: &Assignment| Vec::from_iter(it.mounts.iter().map(|it| it.content.clone()));
            if assignments.wait_for(|it| content(it) != content(&assignment)).await.is_err() {
                pending().await
            }
        };
        let outcome = tokio::select! {
            outcome = reconnect => outcome,
            () = reassigned => continue,
        };
        if let (Err(error), false) = (&outcome, has_warned) {
            tracing::warn!(vm = name, "connecting its volumes: {error:#}");
        }
        has_warned = outcome.is_err();
        sleep(RETRY_INTERVAL).await;
    }
}
