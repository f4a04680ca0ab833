//! Makes sled's writes durable.
//!
//! sled's own `flush` only hands its main file to the device, without flushing the device's cache,
//! and never syncs the files that large pages spill into. A thread of ours syncs them all, once
//! for every write that is waiting.

use std::{
    collections::HashMap,
    fs::{self, File},
    io, iter,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
};

use super::{disk::Synced, reserve::Reserve, watermark::Watermark};

/// Syncs a file or a directory. Tests wrap [`sync_path`] to observe it.
pub trait SyncFn: Fn(&Path) -> io::Result<()> + Send + 'static {}
impl<F: Fn(&Path) -> io::Result<()> + Send + 'static> SyncFn for F {}

pub fn sync_path(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    // A file's timestamps are not worth a write to the filesystem's journal.
    if file.metadata()?.is_dir() { file.sync_all() } else { file.sync_data() }
}

/// A handle to the flush thread, which ends when this is dropped.
#[derive(Debug)]
pub struct Flusher(mpsc::Sender<Synced>);

impl Flusher {
    pub fn start(
        db: sled::Db,
        dir: &Path,
        sync: impl SyncFn,
        watermark: Option<Watermark>,
        reserve: Arc<Reserve>,
    ) -> io::Result<Self> {
        let mut files =
            Files { db, dir: dir.to_owned(), sync, blobs: HashMap::new(), watermark, reserve };
        files.sync_dir()?;
        let (sender, waiting) = mpsc::channel::<Synced>();
        thread::Builder::new().name("raft-flush".into()).spawn(move || {
            // After a failed sync the kernel forgets the pages, so a later success means nothing.
            let mut health = Ok(());
            while let Ok(first) = waiting.recv() {
                let batch: Vec<_> = iter::once(first).chain(waiting.try_iter()).collect();
                health = health.and_then(|()| files.flush().map_err(|error| error.to_string()));
                for then in batch {
                    then(health.clone().map_err(io::Error::other));
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// Calls back once all that has been written so far is on disk.
    pub fn flush(&self, then: Synced) {
        if let Err(mpsc::SendError(then)) = self.0.send(then) {
            then(Err(io::Error::other("the log's flushing thread has ended")));
        }
    }
}

struct Files<S> {
    db: sled::Db,
    dir: PathBuf,
    sync: S,
    /// The length at which each blob was synced. One may be caught half written.
    blobs: HashMap<PathBuf, u64>,
    watermark: Option<Watermark>,
    reserve: Arc<Reserve>,
}

impl<S: SyncFn> Files<S> {
    /// Syncs the files that sled writes only when it opens.
    fn sync_dir(&mut self) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            (self.sync)(&entry?.path())?;
        }
        self.dir.ancestors().take(2).try_for_each(&self.sync)?;
        self.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(watermark) = &mut self.watermark {
            self.reserve.with_space(|| watermark.begin_sync())??;
        }
        self.db.flush()?;
        let blobs_dir = self.dir.join("blobs");
        let mut blobs = HashMap::new();
        let mut any_new = false;
        for entry in fs::read_dir(&blobs_dir)? {
            let path = entry?.path();
            match self.sync_blob(&path) {
                Ok((len, new)) => {
                    blobs.insert(path, len);
                    any_new |= new;
                }
                // sled has just dropped it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        if any_new {
            (self.sync)(&blobs_dir)?;
        }
        self.blobs = blobs;
        (self.sync)(&self.dir.join("db"))?;
        self.watermark.as_ref().map_or(Ok(()), Watermark::end_sync)
    }

    /// Returns its length, and whether it needed the sync.
    fn sync_blob(&self, path: &Path) -> io::Result<(u64, bool)> {
        let len = fs::metadata(path)?.len();
        let new = self.blobs.get(path) != Some(&len);
        if new {
            (self.sync)(path)?;
        }
        Ok((len, new))
    }
}
