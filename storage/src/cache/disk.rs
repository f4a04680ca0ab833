//! A cache of encrypted frames on the local disk, one to a file.
//!
//! Nothing here is trusted or synced: the reader authenticates whatever it gets, so a torn or lost
//! file is only a miss. For the same reason no failure here is an error. Every call but
//! [`DiskCache::contains`] blocks.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io, path::PathBuf};

use parking_lot::Mutex;

use super::{CacheKey, WeightedLru};
use crate::CacheConfig;

/// File sizes are rounded up to this block size when they are counted.
const BLOCK: u64 = 4096;

pub(crate) struct DiskCache {
    dir: CacheDir,
    index: Mutex<WeightedLru<()>>,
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
        fs::File::open(self.path(key)).ok().map(Cached)
    }

    fn shard(&self, key: &CacheKey) -> PathBuf {
        self.0.join(format!("{:02x}", key.0[0]))
    }

    fn path(&self, key: &CacheKey) -> PathBuf {
        self.shard(key).join(blake3::Hash::from(key.0).to_hex().as_str())
    }
}

impl DiskCache {
    pub fn open(config: &CacheConfig) -> Self {
        let cache = Self {
            dir: CacheDir(config.dir.clone()),
            index: Mutex::new(WeightedLru::new(config.max_bytes)),
            failing: AtomicBool::new(false),
        };
        cache.adopt_files();
        cache
    }

    /// Indexes the files that an earlier process left, oldest first, and ignores any other file.
    fn adopt_files(&self) {
        let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries(self.dir.0.clone())
            .flat_map(|shard| entries(shard.path()))
            .filter_map(|file| {
                let key = CacheKey(hex::FromHex::from_hex(file.file_name().to_str()?).ok()?);
                let metadata = file.metadata().ok()?;
                Some((metadata.modified().ok()?, key, metadata.len()))
            })
            .collect();
        files.sort_by_key(|(modified, ..)| *modified);
        for (_, key, len) in files {
            self.account(key, len);
        }
    }

    pub fn contains(&self, key: &CacheKey) -> bool {
        self.index.lock().get(key).is_some()
    }

    pub fn get(&self, key: &CacheKey) -> Option<Cached> {
        self.dir.get(key)
    }

    pub fn put(&self, key: CacheKey, sealed: &[u8]) {
        match self.write(&key, sealed) {
            Ok(()) => {
                self.failing.store(false, Ordering::Relaxed);
                self.account(key, sealed.len() as u64);
            }
            Err(error) => {
                self.remove(&key);
                if !self.failing.swap(true, Ordering::Relaxed) {
                    tracing::warn!(dir = %self.dir.0.display(), %error, "cannot write to the cache");
                }
                // Evict the oldest frame, to make room for newer ones and for other users of the
                // disk.
                let oldest = self.index.lock().remove_oldest();
                oldest.inspect(|key| self.unlink(key));
            }
        }
    }

    pub fn remove(&self, key: &CacheKey) {
        self.index.lock().remove(key);
        self.unlink(key);
    }

    fn write(&self, key: &CacheKey, sealed: &[u8]) -> io::Result<()> {
        let path = self.dir.path(key);
        fs::write(&path, sealed).or_else(|_| {
            fs::create_dir_all(self.dir.shard(key))?;
            fs::write(&path, sealed)
        })
    }

    fn account(&self, key: CacheKey, len: u64) {
        let evicted = self.index.lock().insert(key, (), len.max(1).next_multiple_of(BLOCK));
        evicted.iter().for_each(|key| self.unlink(key));
    }

    fn unlink(&self, key: &CacheKey) {
        // A file that stays is adopted, and evicted again, at the next start.
        let _ = fs::remove_file(self.dir.path(key));
    }
}
