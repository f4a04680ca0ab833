//! The Raft log and vote, on sled.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, RangeBounds},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use openraft::{
    LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
    type_config::TypeConfigExt,
    type_config::alias::{EntryOf, LogIdOf, VoteOf},
};
use prost::Message;

use super::{
    Types,
    codec::{seal, unseal},
    flush::{Flusher, SyncFn},
};
use crate::stored::{self, LogRecord};

/// Entries have their index as key, in 8 big-endian bytes. These sort after them all.
const VOTE: &[u8] = b"\xffvote";
const PURGED: &[u8] = b"\xffpurged";
const END_OF_ENTRIES: [u8; 8] = [0xff, 0, 0, 0, 0, 0, 0, 0];

const CACHE_BYTES: u64 = 8 << 20;
/// How long a scheduler that has just stopped may take to let go of the folder.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Log {
    db: sled::Db,
    flusher: Flusher,
}

impl Log {
    pub fn open(dir: &Path, sync: impl SyncFn) -> io::Result<Self> {
        let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        let deadline = Instant::now() + LOCK_PATIENCE;
        let db = loop {
            match config.open() {
                // sled gives this case no kind of its own.
                Err(error) if error.to_string().contains("could not acquire lock") => {
                    if Instant::now() > deadline {
                        return Err(io::Error::other("another scheduler is using it"));
                    }
                    thread::sleep(Duration::from_millis(20));
                }
                opened => break opened?,
            }
        };
        let log = Self { flusher: Flusher::start(db.clone(), dir, sync)?, db };
        // Every start votes, so the vote is in the format of the last release that ran here.
        log.get::<stored::Vote>(VOTE)?;
        Ok(log)
    }

    fn get<M: Message + Default>(&self, key: &[u8]) -> io::Result<Option<M>> {
        self.db.get(key)?.map(|value| unseal(&value)).transpose()
    }

    fn entries(&self, range: impl RangeBounds<u64>) -> sled::Iter {
        let end = match range.end_bound() {
            Bound::Unbounded => Bound::Excluded(END_OF_ENTRIES),
            end => end.map(|index| index.to_be_bytes()),
        };
        self.db.range((range.start_bound().map(|index| index.to_be_bytes()), end))
    }

    fn removal(&self, range: impl RangeBounds<u64>) -> io::Result<sled::Batch> {
        let mut batch = sled::Batch::default();
        for key in self.entries(range).keys() {
            batch.remove(key?);
        }
        Ok(batch)
    }

    async fn flush(&self) -> io::Result<()> {
        let (done, flushed) = Types::oneshot();
        self.flusher.flush(IOFlushed::signal(done))?;
        flushed.await.map_err(io::Error::other)?
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        self.entries(range).values().map(|value| unseal::<LogRecord>(&value?)?.try_into()).collect()
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.get::<stored::Vote>(VOTE)?.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let purged = self.get::<stored::LogId>(PURGED)?;
        let last = self.entries(..).values().next_back().transpose()?;
        let last = last.map(|value| unseal::<LogRecord>(&value)).transpose()?;
        Ok(LogState {
            last_purged_log_id: purged.map(Into::into),
            last_log_id: last.map(|record| record.id).or(purged).map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.db.insert(VOTE, seal(&stored::Vote::from(*vote)))?;
        self.flush().await
    }

    /// sled recovers a prefix of what was written, so a crash leaves no hole.
    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        for entry in entries {
            self.db.insert(entry.log_id.index.to_be_bytes(), seal(&LogRecord::from(entry)))?;
        }
        self.flusher.flush(callback)
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.db.apply_batch(self.removal(last.map_or(0, |last| last.index + 1)..)?)?;
        self.flush().await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        let mut batch = self.removal(..=last.index)?;
        batch.insert(PURGED, seal(&stored::LogId::from(last)));
        self.db.apply_batch(batch)?;
        self.flusher.flush(IOFlushed::noop())
    }
}
