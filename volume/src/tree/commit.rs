//! The task that stores a mount's changes and commits them, and the calls that wait for it.
//!
//! It works in rounds. A round uploads the log's new contents and the table's new nodes together,
//! so a small commit costs one write to the store. Calls carry on meanwhile, and what they log goes
//! into the next round. Only this task commits, so no caller can abandon a commit half-way.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{sync::Arc, time::Duration};

use coppice_storage::{Link, TableWriter};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{RwLockReadGuard, RwLockWriteGuard, watch};

use super::Mount;
use super::content::Content;
use super::error::{Error, RETRY_DELAY, Result};
use super::inode::{Entry, Inode};
use super::log::Log;
use super::view::View;
use crate::memory::GUARANTEED_BYTES;
use crate::{Commit, CommitError, Errno, Head, Root, Verdict};

pub use coppice_proto::volumes::UPLOAD_PREFIX;

/// How long changes gather before a round starts unasked.
const COMMIT_DELAY: Duration = Duration::from_millis(500);
/// With this much in memory a round starts at once, so that it runs while the guest writes more.
const FULL_ROUND_BYTES: u64 = 16 << 20;
const READS_DELAY: Duration = Duration::from_millis(10);
const CONTENTS_AT_ONCE: usize = 8;
/// What every change gets once the coordinator has fenced the mount.
const FENCED: Errno = Errno::ESTALE;

pub(super) struct CommitState {
    demand: watch::Sender<Demand>,
    progress: watch::Sender<Progress>,
    /// Held to move the view to another commit, and while the outcome of a commit is unknown.
    rebasing: tokio::sync::Mutex<()>,
    losses: Mutex<DroppedChanges>,
    /// What has been uploaded since the last commit.
    uncommitted_bytes: AtomicU64,
}

/// What the next round is asked to do.
#[derive(Clone, Copy, Default)]
struct Demand {
    has_changes: bool,
    wants_drafts: bool,
    /// Rises with each request for a round.
    ticket: u64,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    /// The latest ticket that was issued before a round which has since finished.
    ticket: u64,
    /// Set while rounds fail for a reason that waiting will not cure.
    failure: Option<Errno>,
    is_coordinator_away: bool,
}

/// How many commits have dropped a change, and how many of those a `Sync` has reported.
struct DroppedChanges {
    count: u64,
    reported: u64,
}

impl CommitState {
    pub fn new(has_unreported_loss: bool) -> Self {
        Self {
            demand: watch::Sender::default(),
            progress: watch::Sender::default(),
            rebasing: Default::default(),
            losses: DroppedChanges { count: has_unreported_loss.into(), reported: 0 }.into(),
            uncommitted_bytes: AtomicU64::new(0),
        }
    }

    pub fn has_unreported_loss(&self) -> bool {
        let losses = self.losses.lock();
        losses.count > losses.reported
    }

    /// Waits for a whole round that starts after this call. If it `wants_drafts`, that round also
    /// stores the content of every handle.
    pub async fn flush(&self, wants_drafts: bool) -> Result<(), Errno> {
        let ticket = self.request_round(wants_drafts);
        let progress = self.wait_for(|it| it.ticket >= ticket || it.failure.is_some()).await;
        progress.failure.filter(|_| progress.ticket < ticket).map_or(Ok(()), Err)
    }

    fn request_round(&self, wants_drafts: bool) -> u64 {
        let mut ticket = 0;
        self.demand.send_modify(|demand| {
            demand.ticket += 1;
            demand.wants_drafts |= wants_drafts;
            ticket = demand.ticket;
        });
        ticket
    }

    /// Waits until a round is due, and takes the demand for it. `served` is the last round's ticket.
    async fn next_demand(&self, served: u64) -> Demand {
        let mut demands = self.demand.subscribe();
        drop(demands.wait_for(|it| it.has_changes || it.ticket > served).await);
        drop(tokio::time::timeout(COMMIT_DELAY, demands.wait_for(|it| it.ticket > served)).await);
        let mut taken = Demand::default();
        self.demand.send_modify(|demand| {
            taken =
                std::mem::replace(demand, Demand { ticket: demand.ticket, ..Demand::default() });
        });
        taken
    }

    async fn wait_for(&self, condition: impl FnMut(&Progress) -> bool) -> Progress {
        *self.progress.subscribe().wait_for(condition).await.expect("this has the sender")
    }
}

/// Keeps an upload's chunks from collection until it is dropped.
pub(super) struct PinnedUpload<'a> {
    id: String,
    uploads: &'a Mutex<HashSet<String>>,
}

impl Drop for PinnedUpload<'_> {
    fn drop(&mut self) {
        self.uploads.lock().remove(&self.id);
    }
}

impl Mount {
    /// The view, on a commit no older than any that has been answered.
    pub(super) async fn fresh_view(&self) -> Result<RwLockReadGuard<'_, View>> {
        let head = self.coordinator.head().await;
        let mut log = self.log.read().await;
        if log.revision < head.revision {
            drop(log);
            tokio::select! {
                biased;
                _rebasing = self.commits.rebasing.lock() => self.advance(&head).await?,
                // That commit may not be answered for a long time, and reads go on without it.
                _ = self.commits.wait_for(|it| it.is_coordinator_away) => {}
            }
            log = self.log.read().await;
        }
        Ok(RwLockReadGuard::map(log, |log| &log.view))
    }

    /// The log to append a change to, with a view as [`Self::fresh_view`] gives.
    pub(super) async fn fresh_log(&self) -> Result<RwLockWriteGuard<'_, Log>> {
        drop(self.fresh_view().await?);
        Ok(self.log.write().await)
    }

    pub(super) async fn sync(&self) -> Result<()> {
        // Syncs that wait together all report a loss, since it may be of any of their files.
        let reported = self.commits.losses.lock().reported;
        if !self.log.read().await.is_empty() {
            self.commits.flush(false).await?;
        }
        let mut losses = self.commits.losses.lock();
        losses.reported = losses.count;
        if losses.count > reported { Err(Errno::ESTALE.into()) } else { Ok(()) }
    }

    /// Waits until the mount may make a change.
    pub(super) async fn wait_for_room(&self) -> Result<(), Errno> {
        while !self.memory.has_room() {
            self.commits.flush(false).await?;
            if !self.memory.has_room() {
                // Reads that wait for the store hold the rest, which no round can free.
                tokio::time::sleep(READS_DELAY).await;
            }
        }
        self.commits.progress.borrow().failure.filter(|&it| it == FENCED).map_or(Ok(()), Err)
    }

    pub(super) fn schedule_commit(&self) {
        self.commits.demand.send_if_modified(|it| !std::mem::replace(&mut it.has_changes, true));
        if self.memory.used() >= FULL_ROUND_BYTES {
            self.commits.request_round(false);
        }
    }

    pub(super) fn begin_upload(&self) -> Result<(TableWriter, PinnedUpload<'_>)> {
        let id = format!("{UPLOAD_PREFIX}{:016x}", rand::random::<u64>());
        let writer = self.tables.writer(&id)?;
        self.uploads.lock().insert(id.clone());
        Ok((writer, PinnedUpload { id, uploads: &self.uploads }))
    }

    pub(super) async fn finish_upload(&self, writer: TableWriter) -> Result<()> {
        let bytes = writer.finish().await?;
        self.stats.lock().uploaded_bytes += bytes;
        self.commits.uncommitted_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// Runs rounds until the mount is fenced.
    pub(super) async fn commit_loop(self: Arc<Self>) {
        let mut served = 0;
        loop {
            let Demand { wants_drafts, ticket, .. } = self.commits.next_demand(served).await;
            if let Err(errno) = self.retry_failures(|| self.round(wants_drafts)).await {
                return self.commits.progress.send_modify(|it| it.failure = Some(errno));
            }
            served = ticket;
            self.commits.progress.send_replace(Progress { ticket, ..Progress::default() });
        }
    }

    /// Commits every change that is in the log.
    async fn round(&self, wants_drafts: bool) -> Result<()> {
        let mut drafts = Vec::new();
        if wants_drafts || self.memory.used() >= GUARANTEED_BYTES {
            let handles = self.handles.lock().seal(&self.memory).into_iter();
            drafts.extend(handles.map(|(.., content)| content).filter(|it| !it.is_stored()));
        }
        loop {
            let log = self.log.read().await;
            let (base, count, losses, view) =
                (log.revision, log.len(), log.losses(), log.view.clone());
            drop(log);
            if count == 0 && drafts.is_empty() {
                return Ok(());
            }
            let (writer, _pinned) = self.begin_upload()?;
            let root = self.store(writer, view, std::mem::take(&mut drafts)).await?;
            if count == 0 {
                return Ok(());
            }
            let _rebasing = self.commits.rebasing.lock().await;
            let uploaded_bytes = self.commits.uncommitted_bytes.load(Relaxed);
            match self.propose(&Commit { id: rand::random(), base, root, uploaded_bytes }).await? {
                Verdict::Conflict(head) => {
                    self.stats.lock().conflicts += 1;
                    self.advance(&head).await?;
                }
                Verdict::Accepted(head) => {
                    self.commits.uncommitted_bytes.fetch_sub(uploaded_bytes, Relaxed);
                    self.note_commit(losses);
                    let rebase = || async {
                        self.log.write().await.rebase(&self.tables, &head, count).await
                    };
                    return Ok(self.retry_failures(rebase).await?);
                }
            }
        }
    }

    /// Stores `view` and `drafts`, and returns the view's root.
    async fn store(&self, writer: TableWriter, view: View, drafts: Vec<Content>) -> Result<Root> {
        let changed = view.rows.inodes.values().flatten().map(|inode| &inode.content);
        let mut seen = HashSet::new();
        let contents = Vec::from_iter(changed.chain(&drafts).filter(|it| seen.insert(it.id())));
        let writes = Vec::from_iter(contents.iter().map(|it| it.write(&self.tables, &writer)));
        let links: Vec<_> = stream::iter(writes).buffered(CONTENTS_AT_ONCE).try_collect().await?;
        let links: HashMap<usize, Option<Link>> =
            contents.iter().map(|it| it.id()).zip(links).collect();

        let mut edits = BTreeMap::new();
        for (&number, inode) in &view.rows.inodes {
            let row = inode.as_ref().map(|inode| inode.encode(links[&inode.content.id()].clone()));
            edits.insert(Inode::key(number), row);
        }
        for (key, entry) in &view.rows.entries {
            edits.insert(key.clone(), entry.map(Entry::to_value));
        }
        let table = writer.update(view.table.as_ref(), edits, None).await?;
        self.finish_upload(writer).await?;
        for content in contents {
            content.set_stored(links[&content.id()].clone());
        }
        Ok(view.rows.root(table.as_ref()))
    }

    /// Repeats a commit until its outcome is known.
    async fn propose(&self, commit: &Commit) -> Result<Verdict, Errno> {
        let mut _stall;
        loop {
            let answer = self.coordinator.commit(commit).await;
            let is_away = matches!(answer, Err(CommitError::Unavailable(_)));
            self.commits.progress.send_modify(|it| it.is_coordinator_away = is_away);
            match answer {
                Ok(verdict) => return Ok(verdict),
                Err(error @ CommitError::Unavailable(_)) => _stall = self.report_stall(error),
                Err(error @ CommitError::Fenced(_)) => {
                    tracing::warn!(%error, "a volume's mount has lost its uncommitted changes");
                    return Err(FENCED);
                }
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    fn note_commit(&self, losses: u64) {
        self.commits.losses.lock().count += u64::from(losses > 0);
        let mut stats = self.stats.lock();
        stats.commits += 1;
        stats.dropped_changes += losses;
    }

    /// Moves the view to another writer's commit. The caller holds `rebasing`.
    async fn advance(&self, head: &Head) -> Result<()> {
        let mut log = self.log.write().await;
        if log.revision < head.revision {
            log.rebase(&self.tables, head, 0).await?;
        }
        Ok(())
    }

    /// Makes attempts until one succeeds or is refused. Unlike a call, it waits out damage in the
    /// store too, since the changes have been answered. Calls that wait for it then get `EIO`.
    async fn retry_failures<F>(&self, attempt: impl Fn() -> F) -> Result<(), Errno>
    where
        F: Future<Output = Result<()>>,
    {
        let mut _stall;
        loop {
            match attempt().await {
                Ok(()) => return Ok(()),
                Err(Error::Refused(errno)) => return Err(errno),
                Err(error) => {
                    let failure = (!error.is_transient()).then_some(Errno::EIO);
                    _stall = self.report_stall(error);
                    self.commits.progress.send_modify(|it| it.failure = failure);
                }
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}
