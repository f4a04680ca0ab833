//! Where the log is kept.

use std::{
    fmt::Debug,
    fs, io,
    ops::Range,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    flush::{Flusher, SyncFn, sync_path},
    reserve::Reserve,
    watermark::{Watermark, catch_damage, damaged},
};

pub const LOG_DIR: &str = "log";
pub const WATERMARK_FILE: &str = "watermark";

/// The newest entries are read from memory, and older ones hardly ever.
const CACHE_BYTES: u64 = 1 << 20;
/// How long a scheduler that has just stopped may take to release the directory's lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// Keys and their values, in order.
pub type Rows<'a> = Box<dyn DoubleEndedIterator<Item = io::Result<(Bytes, Bytes)>> + 'a>;
/// A callback that gets the result of a sync.
pub type Synced = Box<dyn FnOnce(io::Result<()>) + Send>;

/// An ordered map: sled, or the simulation's disk. A write can be read at once. A crash keeps the
/// writes up to some point, and at least those that a finished sync covers.
pub trait Disk: Debug + Send + Sync {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>>;

    fn range(&self, keys: Range<&[u8]>) -> Rows<'_>;

    fn put(&self, key: &[u8], value: Vec<u8>) -> io::Result<()>;

    /// Removes the keys atomically.
    fn remove(&self, keys: Vec<Bytes>) -> io::Result<()>;

    /// Makes everything written so far durable, and then calls `done`.
    fn sync(&self, done: Synced);
}

#[derive(Debug)]
pub struct Sled {
    db: sled::Db,
    reserve: Arc<Reserve>,
    flusher: Flusher,
}

impl Sled {
    /// Opens the log in a scheduler's data directory, unless it has lost what it acknowledged.
    pub fn open(data_dir: &Path, sync: impl SyncFn) -> io::Result<Self> {
        Self::open_with(data_dir, sync, |db| {
            Watermark::open(db, &data_dir.join(WATERMARK_FILE)).map(Some)
        })
    }

    /// Opens whatever is left of a log, for reading. A damaged one is still refused afterwards.
    pub fn open_unchecked(data_dir: &Path) -> io::Result<Self> {
        Self::open_with(data_dir, sync_path, |_| Ok(None))
    }

    fn open_with(
        data_dir: &Path,
        sync: impl SyncFn,
        watermark: impl FnOnce(&sled::Db) -> io::Result<Option<Watermark>>,
    ) -> io::Result<Self> {
        let dir = data_dir.join(LOG_DIR);
        let reserve = Arc::new(Reserve::open(&data_dir.join("reserve"), dir.join("db"))?);
        let open = || {
            let db = open_sled(&dir)?;
            Ok((watermark(&db)?, db))
        };
        let (watermark, db) = reserve.with_space(|| catch_damage(open))??;
        let flusher = Flusher::start(db.clone(), &dir, sync, watermark, reserve.clone())?;
        Ok(Self { db, reserve, flusher })
    }
}

fn open_sled(dir: &Path) -> io::Result<sled::Db> {
    let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None);
    let deadline = Instant::now() + LOCK_TIMEOUT;
    remove_half_written(dir)?;
    loop {
        match config.open() {
            // sled has no error variant for this case.
            Err(error) if error.to_string().contains("could not acquire lock") => {
                if Instant::now() > deadline {
                    return Err(io::Error::other("another scheduler is using it"));
                }
                thread::sleep(Duration::from_millis(20));
            }
            Err(error @ sled::Error::Corruption { .. }) => return Err(damaged(error)),
            opened => return Ok(opened?),
        }
    }
}

/// Removes the partial files that a kill during sled's startup leaves. sled would read them as
/// complete.
fn remove_half_written(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    // sled writes its settings once, before any data.
    let is_new = match fs::metadata(dir.join("db")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => true,
        found => found?.len() == 0,
    };
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it == "generating") || is_new && path.ends_with("conf")
        {
            fs::remove_file(path)?;
        }
    }
    Ok(())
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
        Ok(self.reserve.with_space(|| self.db.insert(key, value))?.map(drop)?)
    }

    fn remove(&self, keys: Vec<Bytes>) -> io::Result<()> {
        // A batch blocks every other writer, so a single key avoids it.
        if let [key] = keys.as_slice() {
            return Ok(self.reserve.with_space(|| self.db.remove(key))?.map(drop)?);
        }
        let mut batch = sled::Batch::default();
        keys.iter().for_each(|key| batch.remove(&**key));
        Ok(self.reserve.with_space(|| self.db.apply_batch(batch))??)
    }

    fn sync(&self, done: Synced) {
        self.flusher.flush(done);
    }
}
