//! What the caches in memory and on disk have in common.

mod disk;
mod uploaded;

use lru::LruCache;

pub(crate) use disk::{CacheDir, DiskCache};
pub(crate) use uploaded::UploadCache;

use crate::DataKey;
use crate::chunk::{FrameRef, Series};

/// A frame's name in the caches.
///
/// It is keyed by the frame's secret, so that a reader who could not decrypt the frame cannot find
/// it decrypted either.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct CacheKey([u8; 32]);

impl CacheKey {
    pub fn new(key: &DataKey, frame: &FrameRef) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(key.secret());
        hasher.update(&frame.series.id).update(&frame.nonce());
        Self(hasher.finalize().into())
    }

    /// The key of a whole chunk. It needs no secret, since a whole chunk is only ever cached
    /// encrypted.
    fn of_chunk(series: &Series, chunk: u32) -> Self {
        Self(
            blake3::Hasher::new().update(&series.id).update(&chunk.to_be_bytes()).finalize().into(),
        )
    }
}

/// Keeps the most recently used values whose weights fit within a limit.
pub(crate) struct WeightedLru<V> {
    entries: LruCache<CacheKey, (V, u64)>,
    weight: u64,
    limit: u64,
}

impl<V: Clone> WeightedLru<V> {
    pub fn new(limit: u64) -> Self {
        Self { entries: LruCache::unbounded(), weight: 0, limit }
    }

    pub fn get(&mut self, key: &CacheKey) -> Option<V> {
        self.entries.get(key).map(|(value, _)| value.clone())
    }

    /// Returns the keys that were evicted, which may include `key` itself.
    pub fn insert(&mut self, key: CacheKey, value: V, weight: u64) -> Vec<CacheKey> {
        self.remove(&key);
        self.entries.put(key, (value, weight));
        self.weight += weight;
        let mut evicted = Vec::new();
        while self.weight > self.limit {
            evicted.extend(self.remove_oldest());
        }
        evicted
    }

    pub fn remove(&mut self, key: &CacheKey) {
        self.weight -= self.entries.pop(key).map_or(0, |(_, weight)| weight);
    }

    pub fn remove_oldest(&mut self) -> Option<CacheKey> {
        let (key, (_, weight)) = self.entries.pop_lru()?;
        self.weight -= weight;
        Some(key)
    }
}
