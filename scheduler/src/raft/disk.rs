//! Where the log is kept.

use std::{
    fmt::Debug,
    io,
    ops::Range,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::flush::{Flusher, SyncFn};

const CACHE_BYTES: u64 = 8 << 20;
/// How long a scheduler that has just stopped may take to let go of the folder.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// Keys and their values, in order.
pub type Rows<'a> = Box<dyn DoubleEndedIterator<Item = io::Result<(Bytes, Bytes)>> + 'a>;
/// Hears how a sync ended.
pub type Synced = Box<dyn FnOnce(io::Result<()>) + Send>;

/// An ordered map: sled, or the simulation's disk. A write can be read at once. A crash keeps the
/// writes up to some point, and at least those that a finished sync covers.
pub trait Disk: Debug + Send + Sync {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>>;

    fn range(&self, keys: Range<&[u8]>) -> Rows<'_>;

    fn put(&self, key: &[u8], value: Vec<u8>) -> io::Result<()>;

    /// Removes them all in one write.
    fn remove(&self, keys: Vec<Bytes>) -> io::Result<()>;

    /// Covers all that has been written so far.
    fn sync(&self, done: Synced);
}

#[derive(Debug)]
pub struct Sled {
    db: sled::Db,
    flusher: Flusher,
}

impl Sled {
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
        Ok(Self { flusher: Flusher::start(db.clone(), dir, sync)?, db })
    }
}

impl Disk for Sled {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        Ok(self.db.get(key)?.map(Bytes::from_owner))
    }

    fn range(&self, keys: Range<&[u8]>) -> Rows<'_> {
        Box::new(self.db.range(keys).map(|row| {
            let (key, value) = row?;
            Ok((Bytes::from_owner(key), Bytes::from_owner(value)))
        }))
    }

    fn put(&self, key: &[u8], value: Vec<u8>) -> io::Result<()> {
        Ok(self.db.insert(key, value).map(drop)?)
    }

    fn remove(&self, keys: Vec<Bytes>) -> io::Result<()> {
        // A batch keeps every other writer out.
        if let [key] = keys.as_slice() {
            return Ok(self.db.remove(key).map(drop)?);
        }
        let mut batch = sled::Batch::default();
        keys.iter().for_each(|key| batch.remove(&**key));
        Ok(self.db.apply_batch(batch)?)
    }

    fn sync(&self, done: Synced) {
        self.flusher.flush(done);
    }
}
