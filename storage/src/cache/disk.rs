//! A cache of encrypted frames on the local disk, one to a file.
//!
//! Nothing here is trusted or synced: the reader authenticates whatever it gets, so a torn or lost
//! file is only a miss. For the same reason no failure here is an error. Every call but
//! [`DiskCache::contains`] and [`DiskCache::may_contain`] blocks.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io, sync::Arc, thread};

use parking_lot::Mutex;

use super::CacheKey;
use super::index::{FileId, Index};
use crate::CacheConfig;

/// The hex digits of a file's name.
const NAME_LEN: usize = 16;

pub(crate) struct DiskCache {
    dir: CacheDir,
    index: Mutex<Index>,
    /// Whether the index may still lack files that an earlier process left.
    adopting: AtomicBool,
    /// Whether the last write failed. A full disk is then logged once, and not for each frame.
    failing: AtomicBool,
}

pub(crate) struct Cached(fs::File);

impl Cached {
    pub fn read(&self, offset: u32, len: u32) -> Option<Vec<u8>> {
        let mut sealed = vec![0; len as usize];
        self.0.read_exact_at(&mut sealed, offset.into()).ok().map(|()| sealed)
    }
}

/// The files of a cache. Reading them needs no index, so any process may.
pub(crate) struct CacheDir(pub PathBuf);

impl CacheDir {
    pub fn get(&self, key: &CacheKey) -> Option<Cached> {
        fs::File::open(self.path(file_id(key))).ok().map(Cached)
    }

    fn shard(&self, id: FileId) -> PathBuf {
        self.0.join(format!("{:02x}", id.to_be_bytes()[0]))
    }

    fn path(&self, id: FileId) -> PathBuf {
        self.shard(id).join(format!("{id:0NAME_LEN$x}"))
    }
}

impl DiskCache {
    /// The cache can be used at once. A thread indexes the files that an earlier process left.
    pub fn open(config: &CacheConfig) -> Arc<Self> {
        let shards = Vec::from_iter(entries(&config.dir).map(|shard| shard.path()));
        let cache = Arc::new(Self {
            dir: CacheDir(config.dir.clone()),
            index: Mutex::new(Index::new(config.max_bytes, seconds(SystemTime::now()))),
            adopting: AtomicBool::new(!shards.is_empty()),
            failing: AtomicBool::new(false),
        });
        if !shards.is_empty() {
            let cache = cache.clone();
            thread::spawn(move || {
                for file in shards.iter().flat_map(|shard| entries(shard)) {
                    cache.adopt(&file);
                }
                cache.adopting.store(false, Ordering::Release);
            });
        }
        cache
    }

    /// Indexes a file, unless it is not one of the cache's.
    fn adopt(&self, file: &fs::DirEntry) -> Option<()> {
        let name = file.file_name().into_string().ok()?;
        let id = FileId::from_be_bytes(hex::FromHex::from_hex(name.get(..NAME_LEN)?).ok()?);
        let metadata = file.metadata().ok()?;
        match name.len() {
            NAME_LEN => {}
            // An earlier release named the file by its whole key.
            len if len == 2 * size_of::<CacheKey>() => {
                fs::rename(file.path(), self.dir.path(id)).ok()?;
            }
            _ => return None,
        }
        let written = seconds(metadata.modified().ok()?);
        let evicted = self.index.lock().adopt(id, metadata.len(), written);
        self.unlink(evicted);
        Some(())
    }

    pub fn contains(&self, key: &CacheKey) -> bool {
        self.index.lock().touch(file_id(key))
    }

    /// Whether [`Self::get`] is worth trying.
    pub fn may_contain(&self, key: &CacheKey) -> bool {
        let adopting = self.adopting.load(Ordering::Acquire);
        self.contains(key) || adopting
    }

    pub fn get(&self, key: &CacheKey) -> Option<Cached> {
        self.dir.get(key)
    }

    pub fn put(&self, key: CacheKey, sealed: &[u8]) {
        let id = file_id(&key);
        match self.write(id, sealed) {
            Ok(()) => {
                self.failing.store(false, Ordering::Relaxed);
                let evicted = self.index.lock().insert(id, sealed.len() as u64);
                self.unlink(evicted);
            }
            Err(error) => {
                self.remove(&key);
                if !self.failing.swap(true, Ordering::Relaxed) {
                    tracing::warn!(dir = %self.dir.0.display(), %error, "cannot write to the cache");
                }
                // Evict the oldest frame, to make room for newer ones and for other users of the
                // disk.
                let oldest = self.index.lock().remove_oldest();
                self.unlink(oldest);
            }
        }
    }

    pub fn remove(&self, key: &CacheKey) {
        self.index.lock().remove(file_id(key));
        self.unlink([file_id(key)]);
    }

    fn write(&self, id: FileId, sealed: &[u8]) -> io::Result<()> {
        let path = self.dir.path(id);
        fs::write(&path, sealed).or_else(|_| {
            fs::create_dir_all(self.dir.shard(id))?;
            fs::write(&path, sealed)
        })
    }

    fn unlink(&self, ids: impl IntoIterator<Item = FileId>) {
        for id in ids {
            // A file that stays is adopted, and evicted again, at the next start.
            let _ = fs::remove_file(self.dir.path(id));
        }
    }
}

fn file_id(key: &CacheKey) -> FileId {
    FileId::from_be_bytes(*key.0.first_chunk().expect("a key is longer than an id"))
}

fn entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

fn seconds(time: SystemTime) -> u32 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().try_into().unwrap_or(u32::MAX)
}
