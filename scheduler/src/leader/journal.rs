//! Moves a journal's records from the ledger's outbox to the bucket, and reads them from both.
//!
//! ```text
//! an entry ─appends─► outbox ─the leader writes─► segment ─it then commits─► the outbox is trimmed
//! ```
//!
//! No record is lost, because it leaves the outbox only after its segment is written. None is read
//! twice, because each has one position for ever, and a reader takes each position from one place.
//! That holds whatever a deposed leader writes late, and for a restored outbox whose records the
//! bucket already has.

use std::{
    collections::{BTreeSet, VecDeque},
    iter,
    ops::{Range, RangeInclusive},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{Code, Result, api::EVENT_RETENTION_DAYS};
use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, Semaphore},
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::context::Context;
use crate::{
    feed::stopping,
    ledger::{DAY_MS, JournalSnapshot, Outbox},
    raft::now_ms,
    segments::{self, SEGMENT_BYTES, Segment, SegmentStore},
    stored::{Command, JournalKind, JournalRecord, Position, TrimOutbox},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const FIRST_EXPIRY: Duration = Duration::from_mins(1);
const EXPIRY_INTERVAL: Duration = Duration::from_hours(1);
/// The most that one round deletes, so that a clock that jumps ahead cannot empty a journal.
const MAX_EXPIRED_DAYS: u64 = 1;
/// How many segments one scan reads at once, and how many all readers of a journal do.
pub const READS_PER_SCAN: usize = 8;
const READS: usize = 16;
/// Bulk changes wait while the backlog is larger than this, but each for no longer than `MAX_WAIT`.
const BUSY_BYTES: usize = 4 * SEGMENT_BYTES;
const MAX_WAIT: Duration = Duration::from_secs(2);
const WAIT_INTERVAL: Duration = Duration::from_millis(20);

/// What differs between the journals.
struct Policy {
    /// How long a record may wait for others to share its segment. It is already durable meanwhile.
    max_delay: Duration,
    retention_days: u64,
    /// Webhooks that are behind read the same few segments again and again.
    cached_segments: usize,
}

impl Policy {
    fn of(journal: JournalKind) -> Self {
        let (minutes, retention_days, cached_segments) = match journal {
            JournalKind::Events => (5, EVENT_RETENTION_DAYS, 4),
            // No 13 months are longer.
            JournalKind::Usage => (15, 398, 0),
        };
        Self { max_delay: Duration::from_mins(minutes), retention_days, cached_segments }
    }
}

/// Selects the records that match all of it. The default selects every record.
#[derive(Clone, Debug)]
pub struct Selection {
    pub tenant: Option<String>,
    pub time_ms: Range<u64>,
    pub positions: RangeInclusive<Position>,
}

impl Default for Selection {
    fn default() -> Self {
        Self { tenant: None, time_ms: 0..u64::MAX, positions: Position::default()..=Position::MAX }
    }
}

/// A run of records that is read at once. The parts of one plan do not overlap.
#[derive(Clone)]
pub struct JournalBatch {
    pub positions: RangeInclusive<Position>,
    segment: Segment,
    /// Set if the segment has not been written yet.
    outbox: Option<Arc<Outbox>>,
}

/// The selected records of one [`JournalBatch`], in order.
pub type Records<'a> = &'a mut dyn Iterator<Item = Result<JournalRecord>>;

pub struct Journal {
    cx: Arc<Context>,
    pub kind: JournalKind,
    policy: Policy,
    /// Set once the bucket has been listed, which a leader does when it first needs to.
    listed: OnceCell<()>,
    /// The segments that were listed, and those that this leader wrote. Whatever another leader
    /// writes after the listing is still in the outbox, or is also in one of these.
    segments: Mutex<BTreeSet<Segment>>,
    /// The contents of the segments that were fetched last, oldest first.
    cache: Mutex<VecDeque<(Segment, Bytes)>>,
    reads: Arc<Semaphore>,
    /// When the first write since the last successful one began.
    writing_since: Mutex<Option<Instant>>,
}

impl Journal {
    pub fn new(cx: &Arc<Context>, kind: JournalKind) -> Self {
        Self {
            cx: cx.clone(),
            kind,
            policy: Policy::of(kind),
            listed: OnceCell::new(),
            segments: Mutex::default(),
            cache: Mutex::default(),
            reads: Arc::new(Semaphore::new(READS)),
            writing_since: Mutex::default(),
        }
    }

    /// The time of the oldest record that is certain to be kept.
    pub fn kept_since_ms(&self) -> u64 {
        now_ms().saturating_sub(self.policy.retention_days * DAY_MS)
    }

    pub fn backlog_bytes(&self) -> usize {
        self.cx.replica.read_local(|ledger| ledger.outbox(self.kind).bytes())
    }

    /// Slows a bulk change to the bucket's pace, so that it does not overflow the outbox. It does not
    /// wait for a bucket that is away.
    pub async fn wait_for_room(&self) {
        let start = Instant::now();
        let waited = || self.writing_since.lock().map_or(start, |since| since.min(start)).elapsed();
        while self.backlog_bytes() > BUSY_BYTES && waited() < MAX_WAIT {
            sleep(WAIT_INTERVAL).await;
        }
    }

    /// Writes a segment whenever the outbox has enough for one, or has waited long enough.
    pub async fn write_loop(self: Arc<Self>) {
        let max_delay = self.cx.config.journal_delay.unwrap_or(self.policy.max_delay);
        let mut waiting_since = Instant::now();
        loop {
            let written = match self.backlog_bytes() {
                0 => {
                    waiting_since = Instant::now();
                    sleep(CHECK_INTERVAL).await;
                    continue;
                }
                SEGMENT_BYTES.. => self.write_segment(Position::MAX).await.map(drop),
                _ if waiting_since.elapsed() >= max_delay => self.flush().await,
                _ => {
                    sleep(CHECK_INTERVAL).await;
                    continue;
                }
            };
            match written {
                Ok(()) => waiting_since = Instant::now(),
                Err(error) => {
                    tracing::warn!(%error, "cannot write {} to the store", self.kind.name());
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    /// Returns once every record so far is in the bucket.
    pub async fn flush(&self) -> Result<()> {
        let end = self.cx.replica.read_local(|ledger| ledger.journal_end());
        while self.write_segment(end).await? {}
        Ok(())
    }

    /// Writes the outbox's oldest records. Returns false if it has none up to `end`.
    async fn write_segment(&self, end: Position) -> Result<bool> {
        let outbox = self.cx.replica.read_local(|ledger| ledger.outbox(self.kind).clone());
        let Some(cut) = Segment::cut(outbox.iter()).filter(|cut| cut.first <= end) else {
            return Ok(false);
        };
        let records = outbox.range(cut.first..=cut.last).cloned().collect();
        drop(outbox);
        self.writing_since.lock().get_or_insert_with(Instant::now);
        // This fails if a backup was restored elsewhere, and that cluster has taken the store over.
        self.cx.claimed_backup_store().await?;
        let segment = self.store()?.write(records).await?;
        self.segments.lock().insert(segment);
        let trim = TrimOutbox { journal: self.kind.into(), through: segment.last };
        self.cx.replica.commit(Command::TrimOutbox(trim)).await?;
        *self.writing_since.lock() = None;
        Ok(true)
    }

    pub async fn expire_loop(self: Arc<Self>) {
        sleep(FIRST_EXPIRY).await;
        loop {
            if let Err(error) = self.expire(self.kept_since_ms()).await {
                tracing::warn!(%error, "cannot delete old {}", self.kind.name());
            }
            sleep(EXPIRY_INTERVAL).await;
        }
    }

    /// Deletes the oldest of the segments whose records are all from before `kept_since_ms`.
    pub async fn expire(&self, kept_since_ms: u64) -> Result<()> {
        if self.cx.replica.read(|ledger| ledger.header.collection_held()).await? {
            return Ok(());
        }
        self.list_once().await?;
        let mut expired = Vec::from_iter(self.segments.lock().iter().copied());
        let oldest_ms = expired.iter().map(|segment| segment.latest_ms).min().unwrap_or(0);
        let before_ms = kept_since_ms.min(oldest_ms + MAX_EXPIRED_DAYS * DAY_MS);
        expired.retain(|segment| segment.latest_ms < before_ms);
        if !expired.is_empty() {
            self.cx.claimed_backup_store().await?;
        }
        let store = self.store()?;
        for segment in expired {
            store.delete(&segment).await?;
            self.segments.lock().remove(&segment);
        }
        Ok(())
    }

    /// Calls `fold` on the selected records of each part, off the runtime's threads, and yields the
    /// results in order.
    pub async fn scan<T, F>(
        &self,
        snapshot: JournalSnapshot,
        selection: Selection,
        fold: F,
    ) -> Result<impl Stream<Item = Result<T>> + Send>
    where
        T: Send + 'static,
        F: Fn(Records) -> Result<T> + Send + Sync + 'static,
    {
        let (parts, fold) = (self.plan(snapshot, &selection).await?, Arc::new(fold));
        let reads = stream::iter(parts).map(move |part| {
            let fold = fold.clone();
            self.read(part, selection.clone(), move |records: Records| fold(records))
        });
        Ok(reads.buffered(READS_PER_SCAN))
    }

    /// The parts that may hold selected records, in order.
    pub async fn plan(
        &self,
        snapshot: JournalSnapshot,
        selection: &Selection,
    ) -> Result<Vec<JournalBatch>> {
        let JournalSnapshot { outbox, end } = snapshot;
        let (mut next, end) = (*selection.positions.start(), end.min(*selection.positions.end()));
        let is_selected = |it: &Segment| {
            it.last >= next
                && it.first <= end
                && it.may_hold(selection.tenant.as_deref(), &selection.time_ms)
        };

        let mut sources = Vec::new();
        if !outbox.has_all_after(next.previous()) {
            self.list_once().await?;
            let written = self.segments.lock();
            sources.extend(written.iter().filter(|it| is_selected(it)).map(|it| (*it, None)));
        }
        let outbox = Arc::new(outbox);
        let cut_from = |from| Segment::cut(outbox.range(from..=end));
        let unwritten = iter::successors(cut_from(next), |cut| cut_from(cut.last.next()));
        sources.extend(unwritten.filter(is_selected).map(|it| (it, Some(outbox.clone()))));
        sources.sort_by_key(|(segment, outbox)| (segment.first, outbox.is_none()));

        let unseen = sources.into_iter().filter_map(|(segment, outbox)| {
            let positions = next.max(segment.first)..=end.min(segment.last);
            next = next.max(segment.last.next());
            (!positions.is_empty()).then_some(JournalBatch { positions, segment, outbox })
        });
        Ok(unseen.collect())
    }

    /// Calls `fold` on a part's selected records, off the runtime's threads.
    pub async fn read<T: Send + 'static>(
        &self,
        JournalBatch { positions, segment, outbox }: JournalBatch,
        Selection { tenant, time_ms, .. }: Selection,
        fold: impl FnOnce(Records) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.reads.clone().acquire_owned().await.map_err(|_| stopping())?;
        let content = if outbox.is_some() { Bytes::new() } else { self.fetch(&segment).await? };
        let work = move || {
            let _permit = permit;
            let unwritten = outbox.iter().flat_map(|it| it.range(positions.clone())).cloned();
            let is_selected = |record: &JournalRecord| {
                positions.contains(&record.position)
                    && time_ms.contains(&record.at_ms)
                    && tenant.as_ref().is_none_or(|tenant| record.tenant == tenant.as_bytes())
            };
            let records = unwritten.map(Ok).chain(segments::decode(content));
            fold(&mut records.filter(|record| record.as_ref().map_or(true, is_selected)))
        };
        spawn_blocking(work).await.map_err(|error| Code::Internal.because(error.to_string()))?
    }

    async fn fetch(&self, segment: &Segment) -> Result<Bytes> {
        if let Some((_, content)) = self.cache.lock().iter().find(|(it, _)| it == segment) {
            return Ok(content.clone());
        }
        let Some(content) = self.store()?.fetch(segment).await? else {
            if segment.latest_ms < self.kept_since_ms() {
                return Ok(Bytes::new());
            }
            // Webhooks must get past a segment that is gone, but a bill must not quietly shrink.
            if self.kind == JournalKind::Events {
                self.segments.lock().remove(segment);
            }
            let message = format!(
                "the object {}/{segment} is missing; restore it from a copy of the bucket",
                self.kind.name()
            );
            tracing::error!("{message}");
            return Err(Code::Internal.because(message));
        };
        let mut cache = self.cache.lock();
        cache.retain(|(it, _)| it != segment);
        cache.push_back((*segment, content.clone()));
        if cache.len() > self.policy.cached_segments {
            cache.pop_front();
        }
        Ok(content)
    }

    async fn list_once(&self) -> Result<()> {
        let list = async || {
            let listed = self.store()?.list().await?;
            self.segments.lock().extend(listed);
            Ok(())
        };
        self.listed.get_or_try_init(list).await.copied()
    }

    fn store(&self) -> Result<SegmentStore> {
        let key = self.cx.replica.read_local(|ledger| self.cx.keys.bucket_key(ledger))?;
        Ok(SegmentStore::new(&self.cx.config.store, &key, self.kind))
    }
}
