//! The Raft log, the vote and the member's id, on a [`Disk`].

use std::{
    collections::VecDeque,
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{Arc, Weak},
};

use futures::Stream;
use openraft::{
    EntryPayload, LogIdOptionExt, LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
    type_config::alias::{EntryOf, LogIdOf, VoteOf},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::oneshot, task::spawn_blocking};

use super::{
    Disk, Rows, Types,
    codec::{decode_versioned, encode_versioned},
    watermark::{catch_damage, damaged},
};
use crate::stored::{self, LogRecord, MemberId};

/// Entries have their index as key, in 8 big-endian bytes. These sort after them all.
const VOTE: &[u8] = b"\xffvote";
const PURGED: &[u8] = b"\xffpurged";
const ID: &[u8] = b"\xffid";
const END_OF_ENTRIES: u64 = 0xff << 56;

const TAIL_BYTES: usize = 1 << 20;
/// A read for replication or replay stops once it has this much.
const PAGE_BYTES: usize = 1 << 20;
const SWEEP_KEYS: usize = 1024;

#[derive(Clone)]
pub struct Log {
    disk: Arc<dyn Disk>,
    tail: Arc<Mutex<Tail>>,
}

/// The newest entries, which are about to be read for each follower and for the machine.
#[derive(Default)]
struct Tail {
    entries: VecDeque<EntryOf<Types>>,
    bytes: usize,
    /// The disk may still hold entries up to here, which no longer count.
    purged: Option<LogIdOf<Types>>,
}

impl Log {
    pub fn open(disk: Arc<dyn Disk>) -> io::Result<Self> {
        let log = Self { disk, tail: Arc::default() };
        log.get::<stored::Vote>(VOTE)?;
        log.tail.lock().purged = log.get::<stored::LogId>(PURGED)?.map(Into::into);
        Ok(log)
    }

    /// Opens a log that a member may vote from.
    pub fn open_verified(disk: Arc<dyn Disk>) -> io::Result<Self> {
        catch_damage(|| Self::open(disk).and_then(|log| log.verify().map(|()| log)))
    }

    /// Fails if entries or the vote are missing from the middle of the log. After damage in an
    /// early segment, sled goes on with the next, and so still finds the watermark.
    fn verify(&self) -> io::Result<()> {
        let (mut next, mut term) = (self.tail.lock().purged.next_index(), 0);
        for row in self.rows(0..END_OF_ENTRIES) {
            let id = decode_versioned::<LogRecord>(&row.map_err(damaged)?.1)?.id;
            if id.index != next {
                return Err(damaged(format_args!("entry {next} is missing")));
            }
            (next, term) = (next + 1, id.term);
        }
        if self.get::<stored::Vote>(VOTE)?.map_or(0, |vote| vote.term) < term {
            return Err(damaged(format_args!("its vote in term {term} is missing")));
        }
        Ok(())
    }

    /// This member's id. It is written at every start, so that it bears the format of the last
    /// release that ran here.
    pub async fn load_or_create_id(&self) -> io::Result<u64> {
        let id = match (self.get::<MemberId>(ID)?, self.disk.get(VOTE)?) {
            (Some(MemberId { id }), _) => id,
            // Id zero is reserved for the leader of a restored dump.
            (None, None) if self.rows(0..END_OF_ENTRIES).next().is_none() => {
                rand::random_range(1..u64::MAX)
            }
            // The id is synced before the first vote or entry is written.
            (None, _) => return Err(damaged("its member's id is missing")),
        };
        self.disk.put(ID, encode_versioned(&MemberId { id }))?;
        self.sync().await.map(|()| id)
    }

    fn get<M: Message + Default>(&self, key: &[u8]) -> io::Result<Option<M>> {
        self.disk.get(key)?.map(|value| decode_versioned(&value)).transpose()
    }

    fn rows(&self, indexes: Range<u64>) -> Rows<'_> {
        let start = indexes.start.max(self.tail.lock().purged.next_index());
        rows(&*self.disk, start..indexes.end)
    }

    /// Stops after the entry that uses up `budget` bytes.
    fn read(&self, indexes: Range<u64>, budget: usize) -> io::Result<Vec<EntryOf<Types>>> {
        if let Some(recent) = self.tail.lock().since(indexes.start) {
            let wanted = recent.take_while(|entry| entry.log_id.index < indexes.end);
            return page(wanted.cloned().map(Ok), budget);
        }
        page(
            self.rows(indexes).map(|row| decode_versioned::<LogRecord>(&row?.1)?.try_into()),
            budget,
        )
    }

    async fn sync(&self) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.disk.sync(Box::new(|result| _ = done.send(result)));
        synced.await.map_err(io::Error::other)?
    }
}

impl Tail {
    fn since(&self, index: u64) -> Option<impl Iterator<Item = &EntryOf<Types>>> {
        let skipped =
            usize::try_from(index.checked_sub(self.entries.front()?.log_id.index)?).ok()?;
        Some(self.entries.range(skipped.min(self.entries.len())..))
    }

    fn push(&mut self, entry: EntryOf<Types>) {
        if self.entries.back().is_some_and(|last| last.log_id.index + 1 != entry.log_id.index) {
            self.forget_while(|_, _| true);
        }
        self.bytes += weight(&entry);
        self.entries.push_back(entry);
        self.forget_while(|_, bytes| bytes > TAIL_BYTES);
    }

    /// Drops the oldest entries while `stale` holds for their index and the tail's size.
    fn forget_while(&mut self, stale: impl Fn(u64, usize) -> bool) {
        while let Some(entry) = self.entries.pop_front_if(|it| stale(it.log_id.index, self.bytes)) {
            self.bytes -= weight(&entry);
        }
    }
}

fn weight(entry: &EntryOf<Types>) -> usize {
    match &entry.payload {
        EntryPayload::Normal(proposal) => size_of_val(entry) + proposal.len(),
        _ => size_of_val(entry),
    }
}

fn page(
    mut entries: impl Iterator<Item = io::Result<EntryOf<Types>>>,
    budget: usize,
) -> io::Result<Vec<EntryOf<Types>>> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    while bytes < budget
        && let Some(entry) = entries.next().transpose()?
    {
        bytes += weight(&entry);
        page.push(entry);
    }
    Ok(page)
}

fn rows(disk: &dyn Disk, indexes: Range<u64>) -> Rows<'_> {
    let end = indexes.end.min(END_OF_ENTRIES);
    disk.range(&indexes.start.min(end).to_be_bytes()..&end.to_be_bytes())
}

fn indexes(range: &impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(index) => *index,
        Bound::Excluded(index) => index.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match range.end_bound() {
        Bound::Included(index) => start..index.saturating_add(1),
        Bound::Excluded(index) => start..*index,
        Bound::Unbounded => start..END_OF_ENTRIES,
    }
}

/// Removes the entries before `end`, unless the log is closed first. The next purge finds any that
/// are left.
fn sweep(disk: &Weak<dyn Disk>, end: u64) -> io::Result<()> {
    while let Some(disk) = disk.upgrade() {
        let keys = rows(&*disk, 0..end).take(SWEEP_KEYS).map(|row| Ok(row?.0));
        let keys = keys.collect::<io::Result<Vec<_>>>()?;
        if keys.is_empty() {
            break;
        }
        keys.into_iter().try_for_each(|key| disk.remove(vec![key]))?;
    }
    Ok(())
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(indexes(&range), usize::MAX)
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(start..end, PAGE_BYTES)
    }

    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<EntryOf<Types>>> + Send {
        let mut left = indexes(&range);
        async_stream::try_stream! {
            while !left.is_empty() {
                let page = self.read(left.clone(), PAGE_BYTES)?;
                left.start = page.last().map_or(left.end, |last| last.log_id.index + 1);
                for entry in page {
                    yield entry;
                }
            }
        }
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.get::<stored::Vote>(VOTE)?.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let purged = self.tail.lock().purged;
        let last = self.rows(0..END_OF_ENTRIES).next_back().transpose()?;
        let last = last.map(|(_, value)| decode_versioned::<LogRecord>(&value)).transpose()?;
        let last_log_id = last.map(|record| record.id.into()).or(purged);
        Ok(LogState { last_purged_log_id: purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.disk.put(VOTE, encode_versioned(&stored::Vote::from(*vote)))?;
        self.sync().await
    }

    /// A crash keeps a prefix of what was written, so it leaves no hole.
    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        for entry in entries {
            let key = entry.log_id.index.to_be_bytes();
            self.disk.put(&key, encode_versioned(&LogRecord::from(entry.clone())))?;
            self.tail.lock().push(entry);
        }
        self.disk.sync(Box::new(|result| callback.io_completed(result)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.tail.lock().forget_while(|_, _| true);
        let keys = self.rows(last.next_index()..END_OF_ENTRIES).map(|row| Ok(row?.0));
        self.disk.remove(keys.collect::<io::Result<_>>()?)?;
        self.sync().await
    }

    /// Raft sends no heartbeat until this returns, so the entries are removed afterwards.
    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.disk.put(PURGED, encode_versioned(&stored::LogId::from(last)))?;
        let mut tail = self.tail.lock();
        tail.purged = Some(last);
        tail.forget_while(|index, _| index <= last.index);
        let disk = Arc::downgrade(&self.disk);
        spawn_blocking(move || {
            if let Err(error) = sweep(&disk, last.index + 1) {
                tracing::error!("cannot remove old entries from the log: {error}");
            }
        });
        Ok(())
    }
}
