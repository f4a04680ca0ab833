//! Tells workers of the commits to the volumes that they mount.
//!
//! Each worker keeps one long poll open, which lists the heads that it serves. The next poll is
//! therefore its acknowledgement, and a commit is answered once every other worker has made one. So
//! whoever opens a file after a sync sees that sync's data, unless their worker is cut off. None of
//! this is stored, since a stale head costs a writer only a conflict.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use coppice_mesh::{Peer, Role};
use coppice_proto::{
    Result,
    cluster::{Heads, PollHeadsRequest, poll_heads_request::Known},
};
use futures::future::{join_all, select_all};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout_at},
};

use crate::{
    feed::Topic,
    leader::{context::Context, workers::authorize::check_unrevoked},
    ledger::Ledger,
};

/// A poll is answered this often at least, which is also how a worker hears of a changed quota.
const POLL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a commit waits for a worker that does not acknowledge it.
const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct HeadPolls {
    cx: Arc<Context>,
    /// Each worker's latest poll.
    workers: Mutex<HashMap<String, watch::Sender<Poll>>>,
    /// Until then, workers that polled the last leader may not yet have found this one.
    settled: Instant,
}

#[derive(Default)]
struct Poll {
    sequence: u64,
    /// The revision that the worker serves, by volume.
    revisions: BTreeMap<String, u64>,
}

impl Poll {
    fn is_behind(&self, volume: &str, revision: u64) -> bool {
        self.revisions.get(volume).is_some_and(|known| *known < revision)
    }
}

impl HeadPolls {
    pub(super) fn new(cx: &Arc<Context>) -> Self {
        let has_volumes = cx.replica.read_local(|ledger| ledger.volumes.len() > 0);
        let settled =
            Instant::now() + if has_volumes { ACKNOWLEDGE_TIMEOUT } else { Duration::ZERO };
        Self { cx: cx.clone(), workers: Mutex::default(), settled }
    }

    pub async fn poll(&self, peer: &Peer, request: &PollHeadsRequest) -> Result<Heads> {
        let (replica, PollHeadsRequest { worker, volumes, .. }) = (&self.cx.replica, request);
        peer.must_be(Role::Worker, worker)?;
        replica.read_local(|ledger| check_unrevoked(ledger, peer))?;
        self.note(request);
        let subscribe = |id: &String| replica.feed.subscribe(Topic::Volume(id.clone()));
        let changes = Vec::from_iter(volumes.keys().map(subscribe));
        // A new mount must not start from what a deposed leader knows.
        if volumes.values().any(|known| known.revision == 0) {
            replica.read_barrier().await?;
        }
        let deadline = Instant::now() + POLL_TIMEOUT;
        loop {
            let heads = replica.read_local(|ledger| changed_heads(ledger, worker, volumes));
            if !heads.items.is_empty() || Instant::now() >= deadline {
                return Ok(heads);
            }
            if changes.is_empty() {
                sleep_until(deadline).await;
            } else {
                _ = timeout_at(deadline, select_all(changes.iter().map(|it| Box::pin(it.next()))))
                    .await;
            }
        }
    }

    fn note(&self, PollHeadsRequest { worker, sequence, volumes }: &PollHeadsRequest) {
        let revisions = volumes.iter().map(|(id, known)| (id.clone(), known.revision)).collect();
        let mut workers = self.workers.lock();
        let latest = workers.entry(worker.clone()).or_default();
        // A poll that the worker has replaced may still arrive.
        if latest.borrow().sequence <= *sequence {
            latest.send_replace(Poll { sequence: *sequence, revisions });
        }
    }

    /// Waits until each worker that mounts the volume serves its present head. `except` is told by
    /// the answer to its commit.
    pub(super) async fn wait_until_known(&self, volume: &str, except: Option<&str>) {
        sleep_until(self.settled).await;
        let revision = self.cx.replica.read_local(|ledger| ledger.volumes.get(volume));
        let revision = revision.map_or(0, |volume| volume.revision);
        let behind = Vec::from_iter(self.workers.lock().iter().filter_map(|(worker, poll)| {
            let is_awaited = except != Some(worker) && poll.borrow().is_behind(volume, revision);
            is_awaited.then(|| poll.clone())
        }));
        let deadline = Instant::now() + ACKNOWLEDGE_TIMEOUT;
        let wait = async |poll: watch::Sender<Poll>| {
            let mut polls = poll.subscribe();
            let known = polls.wait_for(|poll| !poll.is_behind(volume, revision));
            if timeout_at(deadline, known).await.is_err() {
                // A worker that is gone delays only one commit. Its next poll brings it back.
                poll.send_replace(Poll::default());
            }
        };
        join_all(behind.into_iter().map(wait)).await;
    }
}

/// The heads that differ from what a worker knows, of the volumes that its sandboxes mount.
fn changed_heads(ledger: &Ledger, worker: &str, volumes: &BTreeMap<String, Known>) -> Heads {
    let changed = |(id, known): (&String, &Known)| {
        let head = ledger.volume_head(&ledger.volumes.get(id)?);
        let is_news = head.revision > known.revision
            || (head.revision == known.revision && head.limit_bytes != known.limit_bytes);
        let sandbox = is_news.then(|| ledger.sandboxes.get(&known.sandbox))??;
        let mounts_it = sandbox.settings.mounts.iter().any(|mount| mount.volume == *id);
        (mounts_it && sandbox.has_mounts_on(worker)).then(|| (id.clone(), head))
    };
    Heads { items: volumes.iter().filter_map(changed).collect() }
}
