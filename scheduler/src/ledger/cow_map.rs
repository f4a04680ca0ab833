//! A compact copy-on-write ordered map. Clones share pages, so dumping millions of rows does not
//! block writes.
//!
//! A page is a sorted vector with little spare capacity. A B-tree's nodes would be a third empty
//! with random keys, and half empty with the ascending keys that most indexes get.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

/// The most entries that a write has to move, or to copy if its page is shared.
const PAGE_ENTRIES: usize = 128;
/// A page's capacity grows by this many entries at a time.
const GROWTH: usize = 8;

/// Each page is keyed by the smallest key that it may hold. No page is empty.
#[derive(Clone, Debug)]
pub struct CowMap<K, V> {
    pages: BTreeMap<K, Arc<Vec<(K, V)>>>,
    len: usize,
}

/// `K::default()` must be the smallest key.
impl<K: Clone + Default + Ord, V: Clone> CowMap<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        let (_, page) = self.pages.range(..=key).next_back()?;
        search(page, key).ok().map(|at| &page[at].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        self.pages.values().flat_map(|page| page.iter())
    }

    /// The entries whose keys are not less than `key`, in ascending order.
    pub fn iter_from(&self, key: K) -> impl Iterator<Item = &(K, V)> {
        let first = self.pages.range(..=&key).next_back();
        let first = first.map(|(_, page)| &page[page.partition_point(|(it, _)| *it < key)..]);
        let later = self.pages.range((Excluded(&key), Unbounded));
        first.into_iter().chain(later.map(|(_, page)| page.as_slice())).flatten()
    }

    /// The entries whose keys are less than `key`, in descending order.
    pub fn iter_before(&self, key: K) -> impl Iterator<Item = &(K, V)> {
        let pages = self.pages.range(..&key);
        pages.flat_map(move |(_, page)| &page[..page.partition_point(|(it, _)| *it < key)]).rev()
    }

    pub fn into_values(self) -> impl Iterator<Item = V> {
        let values = |page: Arc<Vec<(K, V)>>| Vec::from_iter(page.iter().map(|it| it.1.clone()));
        self.pages.into_values().flat_map(values)
    }

    /// Allocates once, where collecting [`Self::into_values`] would leave a trail of smaller vectors.
    pub fn into_vec(self) -> Vec<V> {
        let mut values = Vec::with_capacity(self.len);
        values.extend(self.into_values());
        values
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let page = match self.pages.range_mut(..=&key).next_back() {
            Some((_, page)) => page,
            None => self.pages.entry(K::default()).or_default(),
        };
        let page = Arc::make_mut(page);
        let at = match search(page, &key) {
            Ok(at) => return Some(std::mem::replace(&mut page[at].1, value)),
            Err(at) => at,
        };
        if page.len() == page.capacity() {
            page.reserve_exact(GROWTH);
        }
        page.insert(at, (key, value));
        self.len += 1;
        if page.len() > PAGE_ENTRIES {
            let upper = page.split_off(PAGE_ENTRIES / 2);
            page.shrink_to_fit();
            self.pages.insert(upper[0].0.clone(), upper.into());
        }
        None
    }

    pub fn remove(&mut self, key: &K) -> Option<(K, V)> {
        let (min, page) = self.pages.range_mut(..=key).next_back()?;
        let at = search(page, key).ok()?;
        let page = Arc::make_mut(page);
        let removed = page.remove(at);
        self.len -= 1;
        if page.is_empty() {
            let min = min.clone();
            self.pages.remove(&min);
        } else if page.capacity() > 2 * page.len() + GROWTH {
            page.shrink_to_fit();
        }
        Some(removed)
    }
}

fn search<K: Ord, V>(page: &[(K, V)], key: &K) -> Result<usize, usize> {
    page.binary_search_by(|(it, _)| it.cmp(key))
}

impl<K, V> Default for CowMap<K, V> {
    fn default() -> Self {
        Self { pages: BTreeMap::new(), len: 0 }
    }
}

/// Ignores page boundaries, which depend on the order of the writes.
impl<K: Clone + Default + Ord, V: Clone + PartialEq> PartialEq for CowMap<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn capacity<K, V>(map: &CowMap<K, V>) -> usize {
        map.pages.values().map(|page| page.capacity()).sum()
    }

    #[test]
    fn pages_act_as_one_map_and_a_clone_stays_as_it_was() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut pages, mut plain) = (CowMap::default(), BTreeMap::new());
        let mut frozen = (pages.clone(), plain.clone());
        // It fills, all but empties, and fills again.
        for (round, share_of_puts) in [0.9, 0.0, 0.6].into_iter().enumerate() {
            for step in 0..20_000 {
                let (key, value) = (random.random_range(0..2000_u32), (round, step));
                assert_eq!(pages.get(&key), plain.get(&key));
                let far = if step % 100 == 0 { usize::MAX } else { 2 };
                let up = pages.iter_from(key).map(|(key, value)| (key, value));
                assert!(up.take(far).eq(plain.range(key..).take(far)));
                let down = pages.iter_before(key).map(|(key, value)| (key, value));
                assert!(down.take(far).eq(plain.range(..key).rev().take(far)));
                if random.random_bool(share_of_puts) {
                    assert_eq!(pages.insert(key, value), plain.insert(key, value));
                } else {
                    assert_eq!(pages.remove(&key), plain.remove_entry(&key));
                }
            }
            assert_eq!(pages.len(), plain.len());
            assert!(pages.iter().copied().eq(plain.clone()));
            assert!(frozen.0.into_values().eq(frozen.1.into_values()));
            frozen = (pages.clone(), plain.clone());
        }
    }

    #[test]
    fn its_memory_follows_its_entries() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut ascending, mut scattered) = (CowMap::default(), CowMap::default());
        for key in 0..10_000_u32 {
            ascending.insert(key, ());
            scattered.insert(random.random::<u32>(), ());
        }
        assert!(capacity(&ascending).max(capacity(&scattered)) < 11_000);
        (0..10_000).filter(|key| key % 10 > 0).for_each(|key| _ = ascending.remove(&key));
        assert!(capacity(&ascending) < 4 * ascending.len());
    }
}
