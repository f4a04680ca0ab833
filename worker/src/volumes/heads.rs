//! The latest commit of each volume that is mounted on this worker, and the commits of its mounts.
//!
//! One long poll fetches every change of those heads. The next poll acknowledges it, and the
//! scheduler waits for that before it answers another worker's commit. So a lookup that is served
//! from here sees every `fsync` that has returned, anywhere.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use coppice_mesh::Schedulers;
use coppice_proto::{
    Code, Error,
    cluster::{
        PollHeadsRequest, VolumeCommit,
        poll_heads_request::Known,
        volume_commit::{Mount, Writer},
        volume_heads_client::VolumeHeadsClient,
    },
};
use coppice_storage::ImageRef;
use coppice_telemetry::Counter;
use coppice_volume::{Commit, CommitError, Coordinator, Head, Verdict};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

/// The scheduler answers a poll within 5 s.
const POLL_TIMEOUT: Duration = Duration::from_secs(15);
/// A poll for a new mount is answered at once, so it gets this long before the next replaces it.
const NEW_MOUNT_PATIENCE: Duration = Duration::from_millis(250);
/// A commit may wait for its turn behind many others. After this long it is sent again.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

static COMMITS: Counter<1> =
    Counter::new("coppice_commits", "Attempts to commit to a volume", ["outcome"]);

pub struct HeadCache {
    schedulers: VolumeHeadsClient<Schedulers>,
    worker: String,
    state: Mutex<State>,
    /// The poll that is open no longer lists what it should.
    outdated: Notify,
}

#[derive(Default)]
struct State {
    volumes: BTreeMap<String, MountedVolume>,
    /// Mounts are numbered from 1, in the order in which they were made.
    last_mount: u64,
}

#[derive(Default)]
struct MountedVolume {
    head: watch::Sender<CachedHead>,
    /// The sandbox of each mount, by the mount's number.
    sandboxes: BTreeMap<u64, String>,
}

#[derive(Clone, Default)]
struct CachedHead {
    head: Option<Head>,
    /// The mounts up to this number were made before the head was last asked for anew.
    fresh_for: u64,
}

impl CachedHead {
    /// Answers to polls and to commits arrive in any order.
    fn advance(&mut self, head: &Head) {
        if self.head.as_ref().is_none_or(|known| known.revision <= head.revision) {
            self.head = Some(head.clone());
        }
    }
}

impl HeadCache {
    pub fn new(schedulers: Schedulers, worker: String) -> Arc<Self> {
        let (schedulers, outdated) = (VolumeHeadsClient::new(schedulers), Notify::new());
        Arc::new(Self { schedulers, worker, state: Mutex::default(), outdated })
    }

    /// The coordinator of a mount. Its first head is no older than this call.
    pub fn mount(self: &Arc<Self>, volume: &str, mount: Mount) -> Arc<dyn Coordinator> {
        let mut state = self.state.lock();
        state.last_mount += 1;
        let number = state.last_mount;
        let mounted = state.volumes.entry(volume.into()).or_default();
        mounted.sandboxes.insert(number, mount.sandbox.clone());
        self.outdated.notify_one();
        let (head, writer) = (mounted.head.clone(), Writer::Mount(mount));
        Arc::new(VolumeWriter { cache: self.clone(), volume: volume.into(), writer, head, number })
    }

    /// The coordinator of one call of the API. Only its own commits bring it a later head.
    pub fn call(self: &Arc<Self>, volume: &str, token: String, head: Head) -> Arc<dyn Coordinator> {
        let head = watch::Sender::new(CachedHead { head: Some(head), fresh_for: 0 });
        let (volume, writer) = (volume.into(), Writer::Token(token));
        Arc::new(VolumeWriter { cache: self.clone(), volume, writer, head, number: 0 })
    }

    /// The roots that a mount may yet move to.
    pub fn pins(&self) -> Vec<ImageRef> {
        let root = |volume: &MountedVolume| Some(volume.head.borrow().head.clone()?.root.tree);
        self.state.lock().volumes.values().filter_map(root).collect()
    }

    pub async fn poll_loop(&self) -> Infallible {
        let (mut sequence, mut was_empty) = (0, true);
        loop {
            let (volumes, last_mount) = self.known();
            // One poll with no volume tells the scheduler to wait for this worker no longer.
            if std::mem::replace(&mut was_empty, volumes.is_empty()) && volumes.is_empty() {
                self.outdated.notified().await;
                continue;
            }
            let has_new_mount = volumes.values().any(|known| known.revision == 0);
            let outdated = async {
                if has_new_mount {
                    sleep(NEW_MOUNT_PATIENCE).await;
                }
                self.outdated.notified().await;
            };
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
            sequence = u64::try_from(now).unwrap_or(0).max(sequence + 1);
            let request = PollHeadsRequest { worker: self.worker.clone(), sequence, volumes };
            tokio::select! {
                biased;
                polled = timeout(POLL_TIMEOUT, self.poll(request, last_mount)) => {
                    if let Ok(Err(error)) = polled {
                        tracing::debug!("polling for volumes' heads: {error:#}");
                        sleep(RETRY_INTERVAL).await;
                    }
                }
                () = outdated => {}
            }
        }
    }

    /// What to poll with, and the number of the last mount that it covers.
    fn known(&self) -> (BTreeMap<String, Known>, u64) {
        let known = |(id, volume): (&String, &MountedVolume)| {
            let ((&newest, sandbox), cached) =
                (volume.sandboxes.last_key_value()?, volume.head.borrow());
            let head = cached.head.as_ref().filter(|_| cached.fresh_for >= newest);
            let (revision, limit_bytes) = head.map_or((0, 0), |it| (it.revision, it.limit_bytes));
            Some((id.clone(), Known { sandbox: sandbox.clone(), revision, limit_bytes }))
        };
        let state = self.state.lock();
        (state.volumes.iter().filter_map(known).collect(), state.last_mount)
    }

    async fn poll(&self, request: PollHeadsRequest, last_mount: u64) -> anyhow::Result<()> {
        for (id, head) in self.schedulers.clone().poll_heads(request).await?.into_inner().items {
            let head = head.try_into()?;
            if let Some(volume) = self.state.lock().volumes.get(&id) {
                volume.head.send_modify(|cached| {
                    cached.advance(&head);
                    cached.fresh_for = last_mount;
                });
            }
        }
        Ok(())
    }

    async fn commit(&self, commit: VolumeCommit) -> coppice_proto::Result<Verdict> {
        let (volume, mut schedulers) = (commit.volume.clone(), self.schedulers.clone());
        let reply = timeout(COMMIT_TIMEOUT, schedulers.commit(commit)).await;
        let reply =
            reply.map_err(|_| Code::Unavailable.because("the scheduler does not answer"))??;
        let reply = reply.into_inner();
        let head = reply.head.and_then(|head| Head::try_from(head).ok());
        let head =
            head.ok_or_else(|| Code::Internal.because("the scheduler's answer has no head"))?;
        // The scheduler has not waited for this worker's other mounts to hear of it.
        if let Some(volume) = self.state.lock().volumes.get(&volume) {
            volume.head.send_modify(|cached| cached.advance(&head));
        }
        Ok(if reply.accepted { Verdict::Accepted(head) } else { Verdict::Conflict(head) })
    }
}

struct VolumeWriter {
    cache: Arc<HeadCache>,
    volume: String,
    writer: Writer,
    head: watch::Sender<CachedHead>,
    /// The mount's number, or 0 for a call of the API.
    number: u64,
}

#[async_trait]
impl Coordinator for VolumeWriter {
    async fn head(&self) -> Head {
        let mut heads = self.head.subscribe();
        let cached = heads.wait_for(|cached| cached.fresh_for >= self.number).await;
        cached.ok().and_then(|cached| cached.head.clone()).expect("it is fresh only with a head")
    }

    async fn commit(&self, commit: &Commit) -> Result<Verdict, CommitError> {
        let Commit { id, base, root, uploaded_bytes } = commit.clone();
        let (worker, volume) = (self.cache.worker.clone(), self.volume.clone());
        let (writer, root) = (Some(self.writer.clone()), Some(root.into()));
        let commit = VolumeCommit { worker, volume, writer, id, base, root, uploaded_bytes };
        let verdict = self.cache.commit(commit).await.map_err(commit_error);
        if let Ok(Verdict::Accepted(head) | Verdict::Conflict(head)) = &verdict {
            self.head.send_modify(|cached| cached.advance(head));
        }
        let outcome = match &verdict {
            Ok(Verdict::Accepted(_)) => "accepted",
            Ok(Verdict::Conflict(_)) => "conflict",
            Err(CommitError::Unavailable(_)) => "unavailable",
            Err(CommitError::Fenced(_)) => "fenced",
        };
        COMMITS.add([outcome], 1);
        verdict
    }
}

impl Drop for VolumeWriter {
    fn drop(&mut self) {
        let mut state = self.cache.state.lock();
        let Some(volume) = state.volumes.get_mut(&self.volume) else { return };
        let was_listed = volume.sandboxes.keys().next_back() == Some(&self.number);
        volume.sandboxes.remove(&self.number);
        if volume.sandboxes.is_empty() {
            state.volumes.remove(&self.volume);
        }
        if was_listed {
            self.cache.outdated.notify_one();
        }
    }
}

/// Giving up loses the mount's changes, so only a clear refusal does that.
fn commit_error(Error { code, message }: Error) -> CommitError {
    if code == Code::StaleEpoch || !code.retryable() && code != Code::Internal {
        CommitError::Fenced(message)
    } else {
        CommitError::Unavailable(message)
    }
}
