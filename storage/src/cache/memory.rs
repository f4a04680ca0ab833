//! A cache of decoded values in memory. It is split into shards so that cores seldom wait for each
//! other, and it drops what is no longer used, so that an idle host leaves its memory to guests.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use super::CacheKey;

/// Smaller shards would fill too unevenly.
const MIN_SHARD_BYTES: u64 = 4 << 20;
const MAX_SHARDS: u64 = 256;

pub(crate) struct MemoryCache<V> {
    shards: Vec<Mutex<Shard<V>>>,
    shard_limit: u64,
    /// A value is dropped when it has not been used for between one and two of these.
    idle: Duration,
    /// Whether a task is sweeping. One runs only while the cache holds something.
    sweeping: AtomicBool,
}

struct Shard<V> {
    entries: LruCache<CacheKey, Entry<V>>,
    weight: u64,
}

struct Entry<V> {
    value: V,
    weight: u64,
    used_since_sweep: bool,
}

impl<V: Clone + Send + 'static> MemoryCache<V> {
    pub fn new(limit: u64, idle: Duration) -> Arc<Self> {
        let count = (limit / MIN_SHARD_BYTES).clamp(1, MAX_SHARDS);
        let shards = (0..count).map(|_| Mutex::new(Shard::empty())).collect();
        Arc::new(Self { shards, shard_limit: limit / count, idle, sweeping: false.into() })
    }

    /// The most that it holds.
    pub fn limit(&self) -> u64 {
        self.shard_limit * self.shards.len() as u64
    }

    pub fn get(&self, key: &CacheKey) -> Option<V> {
        let mut shard = self.shard(key).lock();
        let entry = shard.entries.get_mut(key)?;
        entry.used_since_sweep = true;
        Some(entry.value.clone())
    }

    /// Outside a runtime this starts no sweep, and leaves that to a later call.
    pub fn insert(self: &Arc<Self>, key: CacheKey, value: V, weight: u64) {
        if weight > self.shard_limit {
            return;
        }
        let mut shard = self.shard(&key).lock();
        let replaced = shard.entries.put(key, Entry { value, weight, used_since_sweep: true });
        shard.weight = shard.weight + weight - replaced.map_or(0, |entry| entry.weight);
        while shard.weight > self.shard_limit {
            shard.remove_oldest();
        }
        drop(shard);
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !self.sweeping.swap(true, Ordering::SeqCst)
        {
            runtime.spawn(Self::sweep_until_empty(Arc::downgrade(self), self.idle));
        }
    }

    async fn sweep_until_empty(cache: Weak<Self>, idle: Duration) {
        loop {
            tokio::time::sleep(idle).await;
            let Some(cache) = cache.upgrade() else { return };
            // From here on, an insert that this sweep misses starts a task of its own.
            cache.sweeping.store(false, Ordering::SeqCst);
            let left: usize = cache.shards.iter().map(|shard| shard.lock().sweep()).sum();
            if left == 0 || cache.sweeping.swap(true, Ordering::SeqCst) {
                return;
            }
        }
    }

    fn shard(&self, key: &CacheKey) -> &Mutex<Shard<V>> {
        let [.., high, low] = key.0;
        &self.shards[usize::from(u16::from_be_bytes([high, low])) % self.shards.len()]
    }
}

impl<V> Shard<V> {
    fn empty() -> Self {
        Self { entries: LruCache::unbounded(), weight: 0 }
    }

    fn remove_oldest(&mut self) {
        self.weight -= self.entries.pop_lru().map_or(0, |(_, entry)| entry.weight);
    }

    /// Drops what has not been used since the last sweep, and returns how many entries are left.
    fn sweep(&mut self) -> usize {
        while self.entries.peek_lru().is_some_and(|(_, entry)| !entry.used_since_sweep) {
            self.remove_oldest();
        }
        self.entries.iter_mut().for_each(|(_, entry)| entry.used_since_sweep = false);
        if self.entries.is_empty() {
            // This frees the table too.
            *self = Self::empty();
        }
        self.entries.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u32) -> CacheKey {
        CacheKey(blake3::hash(&number.to_le_bytes()).into())
    }

    #[tokio::test]
    async fn it_keeps_to_its_limit_and_a_sweep_keeps_only_what_is_in_use() {
        let cache = MemoryCache::new(32 << 20, Duration::from_secs(3600));
        (0..2000).for_each(|number| cache.insert(key(number), number, 64 << 10));
        let sweep = || cache.shards.iter().map(|shard| shard.lock().sweep()).sum::<usize>();
        assert_eq!(sweep(), 512);
        assert_eq!((cache.get(&key(0)), cache.get(&key(1999))), (None, Some(1999)));
        assert_eq!([sweep(), sweep()], [1, 0]);
    }

    #[tokio::test]
    async fn an_unused_value_is_dropped_each_time_the_cache_falls_idle() {
        let cache = MemoryCache::new(1 << 20, Duration::from_millis(1));
        for number in 0..2 {
            let (value, dropped) = tokio::sync::oneshot::channel::<()>();
            cache.insert(key(number), Arc::new(value), 1);
            dropped.await.unwrap_err();
        }
    }
}
