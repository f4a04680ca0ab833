//! Which files a disk cache holds, and which to evict next.
//!
//! A large cache has millions of files, so an entry is 16 bytes and has no list pointers. The oldest
//! entries are found by a scan, once for many evictions.

use std::collections::HashMap;

/// File sizes are rounded up to this block size when they are counted.
const BLOCK: u64 = 4096;
/// One scan finds this fraction of the entries.
const SCAN_DIVISOR: usize = 16;

/// A file's name. Two frames that share one only evict each other, since a reader authenticates
/// what it finds.
pub(super) type FileId = u64;

pub(super) struct Index {
    entries: HashMap<FileId, Entry>,
    /// The oldest entries as of the last scan, the very oldest last, with their `used` at the time.
    oldest: Vec<(FileId, u32)>,
    /// Counts uses, and wraps. It starts at the time in seconds, so that the time at which an
    /// earlier process wrote a file can stand for its last use.
    clock: u32,
    blocks: u64,
    max_blocks: u64,
}

struct Entry {
    used: u32,
    blocks: u32,
}

impl Index {
    pub fn new(max_bytes: u64, now_s: u32) -> Self {
        let (entries, oldest) = Default::default();
        Self { entries, oldest, clock: now_s, blocks: 0, max_blocks: max_bytes / BLOCK }
    }

    /// Counts a use of the file, and says whether it is there.
    pub fn touch(&mut self, id: FileId) -> bool {
        let now = self.tick();
        self.entries.get_mut(&id).map(|entry| entry.used = now).is_some()
    }

    /// Returns the files to evict, which may include this one.
    pub fn insert(&mut self, id: FileId, len: u64) -> Vec<FileId> {
        self.remove(id);
        let now = self.tick();
        self.adopt(id, len, now)
    }

    /// Like [`Self::insert`], for a file that was last used at `used`, unless it is known already.
    pub fn adopt(&mut self, id: FileId, len: u64, used: u32) -> Vec<FileId> {
        self.entries.entry(id).or_insert_with(|| {
            let blocks = len.div_ceil(BLOCK).max(1).try_into().unwrap_or(u32::MAX);
            self.blocks += u64::from(blocks);
            Entry { used, blocks }
        });
        let mut evicted = Vec::new();
        while self.blocks > self.max_blocks {
            evicted.extend(self.remove_oldest());
        }
        evicted
    }

    pub fn remove(&mut self, id: FileId) {
        self.blocks -= self.entries.remove(&id).map_or(0, |entry| u64::from(entry.blocks));
    }

    pub fn remove_oldest(&mut self) -> Option<FileId> {
        while !self.entries.is_empty() {
            let Some((id, used)) = self.oldest.pop() else {
                self.find_oldest();
                continue;
            };
            if self.entries.get(&id).is_some_and(|entry| entry.used == used) {
                self.remove(id);
                return Some(id);
            }
        }
        None
    }

    fn find_oldest(&mut self) {
        let clock = self.clock;
        let age = |(_, used): &(FileId, u32)| clock.wrapping_sub(*used);
        let mut all = Vec::from_iter(self.entries.iter().map(|(id, entry)| (*id, entry.used)));
        let younger = all.len() - all.len().div_ceil(SCAN_DIVISOR);
        all.select_nth_unstable_by_key(younger, age);
        self.oldest = all.split_off(younger);
        self.oldest.sort_unstable_by_key(age);
    }

    fn tick(&mut self) -> u32 {
        self.clock = self.clock.wrapping_add(1);
        self.clock
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn the_least_recently_used_goes_first_even_when_the_clock_wraps() {
        let mut rng = SmallRng::seed_from_u64(0);
        let (mut index, mut order) = (Index::new(100 * BLOCK, u32::MAX - 1000), Vec::new());
        for _ in 0..3000 {
            let id = rng.random_range(0..200);
            let known = order.iter().position(|it| *it == id).map(|at| order.remove(at));
            order.push(id);
            assert_eq!(index.touch(id), known.is_some());
            if known.is_none() {
                let evicted = (order.len() > 100).then(|| order.remove(0));
                assert_eq!(index.insert(id, 1), Vec::from_iter(evicted));
            }
        }
    }
}
