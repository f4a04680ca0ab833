//! The mounts of one placement.
//!
//! A task for each mount opens its session, and then freezes and thaws it as the placement asks. So
//! no call of the worker owns a session's state, and any may be cancelled or repeated.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use coppice_proto::{
    Code, Result,
    cluster::{
        AssignedMount, AttachedMounts, Mount, SavedMount, assigned_mount::Content, mount::OnBranch,
        volume_commit,
    },
};
use coppice_storage::ImageRef;
use coppice_volume::{Errno, Frozen, LocalCoordinator, Origin, Root, SavedSession};
use futures::future::{join_all, select_all, try_join_all};
use parking_lot::Mutex;
use tokio::{net::TcpStream, sync::watch, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::sessions::{OpenSession, SessionConfig, Sessions, Source};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub struct Placement {
    attached: watch::Sender<AttachedMounts>,
    /// Counts freezes and thaws, so it is odd while the sessions are to be frozen.
    phase: watch::Sender<u64>,
    mounts: Vec<ServedMount>,
    /// Ends the connections, and the calls that wait.
    pub detached: CancellationToken,
}

struct ServedMount {
    mount: Mount,
    state: watch::Receiver<MountState>,
    connections: watch::Sender<usize>,
    /// The images of the session that it was restored from or last saved.
    pins: Mutex<Vec<ImageRef>>,
    _task: AbortOnDropHandle<Infallible>,
}

#[derive(Default)]
struct MountState {
    open: Option<OpenSession>,
    /// Why the session is not open yet.
    failure: Option<String>,
    /// The phase for which the session is frozen, and what keeps it so.
    frozen: Option<(u64, Arc<Frozen>)>,
}

impl Placement {
    pub fn start(sessions: &Arc<Sessions>, attached: AttachedMounts) -> Self {
        let (phase, assigned) =
            (watch::Sender::new(attached.is_frozen.into()), attached.mounts.clone());
        let attached = watch::Sender::new(attached);
        let mounts =
            assigned.into_iter().enumerate().map(|(index, AssignedMount { mount, saved, .. })| {
                let (sender, state) = watch::channel(MountState::default());
                let task = MountTask { index, attached: attached.subscribe(), state: sender };
                let task = tokio::spawn(task.run(sessions.clone(), phase.subscribe()));
                let handles = saved.and_then(|saved| ImageRef::from_bytes(&saved.handles).ok());
                ServedMount {
                    mount: mount.unwrap_or_default(),
                    state,
                    connections: watch::Sender::new(0),
                    pins: Vec::from_iter(handles).into(),
                    _task: AbortOnDropHandle::new(task),
                }
            });
        Self { mounts: mounts.collect(), attached, phase, detached: CancellationToken::new() }
    }

    /// Takes the `content` of each mount, which changes with a bucket's secret.
    pub fn update(&self, mounts: Vec<AssignedMount>) {
        self.attached.send_modify(|attached| {
            for (mount, latest) in attached.mounts.iter_mut().zip(mounts) {
                mount.content = latest.content;
            }
        });
    }

    pub fn attached(&self) -> AttachedMounts {
        AttachedMounts {
            is_frozen: is_frozen(*self.phase.borrow()),
            ..self.attached.borrow().clone()
        }
    }

    /// Serves a guest's connection in the background, in place of any earlier one of its mount.
    pub fn connect(self: Arc<Self>, path: &str, stream: TcpStream) -> Option<()> {
        let index = self.mounts.iter().position(|served| served.mount.path == path)?;
        self.mounts[index].connections.send_modify(|count| *count += 1);
        tokio::spawn(async move {
            let served = &self.mounts[index];
            let serve =
                async { served.open().await.session.serve(stream, &served.mount.path).await };
            if let Some(Err(error)) = self.detached.run_until_cancelled(serve).await {
                tracing::debug!(%error, path = served.mount.path, "a guest's connection ended");
            }
            served.connections.send_modify(|count| *count -= 1);
        });
        Some(())
    }

    /// Waits until a mount has no connection, and returns the paths of all such.
    pub async fn unconnected(&self) -> Vec<String> {
        let ends = self.mounts.iter().map(|served| {
            let mut connections = served.connections.subscribe();
            Box::pin(async move { connections.wait_for(|count| *count == 0).await.is_ok() })
        });
        select_all(ends).await;
        let unconnected = self.mounts.iter().filter(|served| *served.connections.borrow() == 0);
        unconnected.map(|served| served.mount.path.clone()).collect()
    }

    pub async fn freeze(&self) -> Result<()> {
        self.set_frozen(true);
        self.frozen().await.map(drop)
    }

    pub fn thaw(&self) {
        self.set_frozen(false);
    }

    /// Returns the mounts in their order.
    pub async fn save(&self) -> Result<Vec<SavedMount>> {
        let mut saves = Vec::new();
        for (index, frozen) in self.frozen().await?.into_iter().enumerate() {
            saves.push(self.save_mount(index, frozen));
        }
        try_join_all(saves).await
    }

    /// A session that cannot open is saved as it was given, so that it never keeps the sandbox's own
    /// memory and disk from being saved.
    async fn save_mount(&self, index: usize, frozen: Option<Arc<Frozen>>) -> Result<SavedMount> {
        let served = &self.mounts[index];
        let Some(frozen) = frozen else {
            let start = starting_point(&self.attached.borrow(), index);
            let (saved, origin) =
                start.map_err(|error| Code::Internal.because(error.to_string()))?;
            return Ok(served.record(SavedSession::unopened(saved.as_ref(), origin), false));
        };
        let saved = frozen.save().await.map_err(|errno| served.failure(errno))?;
        Ok(served.record(saved, served.mount.on_branch() == OnBranch::Copy))
    }

    pub async fn sync(&self) -> Result<()> {
        let syncs = self.mounts.iter().filter_map(|served| {
            let open = served.state.borrow().open.clone()?;
            Some(async move { open.session.sync().await.map_err(|errno| served.failure(errno)) })
        });
        join_all(syncs).await.into_iter().collect()
    }

    pub fn stall(&self) -> Option<String> {
        let stall = |served: &ServedMount| {
            Some(format!("the volume at `{}` waits: {}", served.mount.path, served.stall()?))
        };
        self.mounts.iter().find_map(stall)
    }

    pub fn mount_count(&self) -> usize {
        self.mounts.len()
    }

    /// Leaves out customers' buckets, whose outages are not the operator's to fix, and sessions that
    /// are not open, which hold no changes.
    pub fn stalled_count(&self) -> usize {
        let is_ours = |it: &&ServedMount| {
            it.state.borrow().open.as_ref().is_some_and(|it| it.bucket.is_none())
        };
        self.mounts.iter().filter(is_ours).filter_map(ServedMount::stall).count()
    }

    pub fn pins(&self) -> Vec<ImageRef> {
        self.mounts.iter().flat_map(|served| served.pins.lock().clone()).collect()
    }

    fn set_frozen(&self, frozen: bool) {
        self.phase.send_if_modified(|phase| {
            let changes = is_frozen(*phase) != frozen;
            *phase += u64::from(changes);
            changes
        });
    }

    /// Waits until every session is frozen. It fails unless they are meant to be all the while.
    ///
    /// One that has failed to open gives `None`. It has answered nothing, and would open frozen.
    async fn frozen(&self) -> Result<Vec<Option<Arc<Frozen>>>> {
        let mut phases = self.phase.subscribe();
        let phase = *phases.borrow_and_update();
        let frozen = self.mounts.iter().map(|served| {
            served.wait_for(move |state| match &state.frozen {
                Some((of, frozen)) if *of == phase => Some(Some(frozen.clone())),
                _ => state.failure.is_some().then_some(None),
            })
        });
        tokio::select! {
            frozen = join_all(frozen) => Ok(frozen),
            _ = phases.wait_for(|&now| now != phase || !is_frozen(now)) => {
                Err(Code::Conflict.because("the sessions are not frozen; the volume server may have restarted"))
            }
        }
    }
}

fn is_frozen(phase: u64) -> bool {
    phase % 2 == 1
}

impl ServedMount {
    async fn open(&self) -> OpenSession {
        self.wait_for(|state| state.open.clone()).await
    }

    async fn wait_for<T>(&self, find: impl Fn(&MountState) -> Option<T>) -> T {
        let mut states = self.state.clone();
        loop {
            if let Some(found) = find(&states.borrow_and_update()) {
                return found;
            }
            states.changed().await.expect("its task lasts as long as it does");
        }
    }

    /// Pins a saved session, and gives it the form that a snapshot holds.
    fn record(&self, saved: SavedSession, with_root: bool) -> SavedMount {
        let SavedSession { root, handles, state } = saved;
        let root = with_root.then_some(root);
        *self.pins.lock() =
            root.iter().map(|root| root.tree.clone()).chain([handles.clone()]).collect();
        let (path, volume) = (self.mount.path.clone(), self.mount.volume.clone());
        let (root, handles) = (root.map(Into::into), handles.to_bytes().into());
        SavedMount { path, volume, root, handles, state }
    }

    fn stall(&self) -> Option<String> {
        let state = self.state.borrow();
        state
            .open
            .as_ref()
            .map_or_else(|| state.failure.clone(), |open| open.session.backend().stall())
    }

    fn failure(&self, errno: Errno) -> coppice_proto::Error {
        let cause = self.stall().unwrap_or_else(|| errno.desc().into());
        Code::SnapshotFailed.because(format!("the volume at `{}` failed: {cause}", self.mount.path))
    }
}

/// The saved session that a mount starts from, and what has happened to its guest since.
fn starting_point(
    attached: &AttachedMounts,
    index: usize,
) -> coppice_storage::Result<(Option<SavedSession>, Origin)> {
    let AssignedMount { saved, is_continued, .. } = &attached.mounts[index];
    let origin = match (attached.is_start, *is_continued) {
        (false, _) => Origin::Lost,
        (true, false) => Origin::Restored,
        (true, true) => Origin::Continued,
    };
    let Some(saved) = saved else { return Ok((None, origin)) };
    let (handles, state) = (ImageRef::from_bytes(&saved.handles)?, saved.state.clone());
    Ok((Some(SavedSession { root: Root::empty(), handles, state }), origin))
}

struct MountTask {
    /// The mount's place among the placement's.
    index: usize,
    attached: watch::Receiver<AttachedMounts>,
    state: watch::Sender<MountState>,
}

impl MountTask {
    async fn run(self, sessions: Arc<Sessions>, phases: watch::Receiver<u64>) -> Infallible {
        let open = loop {
            let opening = async {
                let silent = "no scheduler has sent its latest commit";
                sleep(RETRY_INTERVAL * 10).await;
                self.state.send_modify(|state| _ = state.failure.get_or_insert(silent.into()));
                pending().await
            };
            tokio::select! {
                opened = self.open(&sessions) => match opened {
                    Ok(open) => break open,
                    Err(error) => self.state.send_modify(|it| it.failure = Some(format!("{error:#}"))),
                },
                () = opening => {}
            }
            sleep(RETRY_INTERVAL).await;
        };
        tokio::select! {
            never = self.follow_phase(&open, phases) => never,
            never = self.follow_secret(&open) => never,
        }
    }

    async fn open(&self, sessions: &Sessions) -> anyhow::Result<OpenSession> {
        let attached = self.attached.borrow().clone();
        let (saved, origin) = starting_point(&attached, self.index)?;
        let AttachedMounts { sandbox, epoch, keys, mut mounts, .. } = attached;
        let AssignedMount { mount, content, .. } = mounts.swap_remove(self.index);
        let Mount { volume, path, read_only, .. } =
            mount.context("the assignment names no mount")?;
        let is_read_only = read_only || matches!(content, Some(Content::Pinned(_)));
        let source = match content {
            Some(Content::Latest(_)) => Source::Tree(
                sessions.heads.mount(&volume, volume_commit::Mount { sandbox, epoch, path }),
            ),
            Some(Content::Pinned(root)) => {
                Source::Tree(Arc::new(LocalCoordinator::new(root.try_into()?, 0)))
            }
            Some(Content::Bucket(access)) => Source::Bucket(access),
            None => bail!("the scheduler has no record of it"),
        };
        sessions
            .open(SessionConfig {
                source,
                keys: &keys,
                is_read_only,
                origin,
                saved: saved.as_ref(),
            })
            .await
    }

    /// A session that starts frozen is frozen before any connection can have it.
    async fn follow_phase(
        &self,
        open: &OpenSession,
        mut phases: watch::Receiver<u64>,
    ) -> Infallible {
        loop {
            let phase = *phases.borrow_and_update();
            self.state.send_modify(|state| state.frozen = None);
            let apply = async {
                let frozen = match is_frozen(phase) {
                    true => Some((phase, Arc::new(open.session.freeze().await))),
                    false => None,
                };
                self.state.send_replace(MountState {
                    open: Some(open.clone()),
                    failure: None,
                    frozen,
                });
                pending().await
            };
            tokio::select! {
                () = apply => {}
                Ok(()) = phases.changed() => {}
            }
        }
    }

    async fn follow_secret(&self, open: &OpenSession) -> Infallible {
        let mut attached = self.attached.clone();
        loop {
            if let Some(Content::Bucket(access)) =
                &attached.borrow_and_update().mounts[self.index].content
                && let Some(bucket) = &open.bucket
            {
                bucket.set_secret(access.secret.as_ref());
            }
            if attached.changed().await.is_err() {
                return pending().await;
            }
        }
    }
}
