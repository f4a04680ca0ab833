//! A copy-on-write ordered map. Clones share pages, so dumping millions of rows does not block
//! writes.

use std::{
    collections::BTreeMap,
    ops::Bound::{Included, Unbounded},
    sync::Arc,
};

use bytes::Bytes;

use super::key::Key;

/// The most rows that a write to a shared page has to copy.
const PAGE_ROWS: usize = 1024;

type Page = BTreeMap<Key, Bytes>;

/// Each page is keyed by the smallest key that it may hold. No page is empty.
#[derive(Clone, Debug, Default)]
pub struct CowMap {
    pages: BTreeMap<Key, Arc<Page>>,
    len: usize,
}

impl CowMap {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.pages.range::<[u8], _>((Unbounded, Included(key))).next_back()?.1.get(key)
    }

    /// The first row whose key is not less than this.
    pub fn first_from(&self, key: &Key) -> Option<(&Key, &Bytes)> {
        let start = self.pages.range::<Key, _>(..=key).next_back().map_or(key, |(min, _)| min);
        self.pages.range::<Key, _>(start..).find_map(|(_, page)| page.range::<Key, _>(key..).next())
    }

    pub fn values(&self) -> impl Iterator<Item = &Bytes> {
        self.pages.values().flat_map(|page| page.values())
    }

    pub fn into_values(self) -> impl Iterator<Item = Bytes> {
        self.pages.into_values().flat_map(|page| Vec::from_iter(page.values().cloned()))
    }

    pub fn insert(&mut self, key: Key, row: Bytes) -> Option<Bytes> {
        let page = match self.pages.range_mut::<Key, _>(..=&key).next_back() {
            Some((_, page)) => page,
            None => self.pages.entry(Key::from("")).or_default(),
        };
        let page = Arc::make_mut(page);
        let old = page.insert(key, row);
        self.len += usize::from(old.is_none());
        if page.len() > PAGE_ROWS
            && let Some(middle) = page.keys().nth(PAGE_ROWS / 2).cloned()
        {
            let upper = page.split_off::<Key>(&middle);
            self.pages.insert(middle, upper.into());
        }
        old
    }

    pub fn remove_entry(&mut self, key: &[u8]) -> Option<(Key, Bytes)> {
        let (min, page) =
            self.pages.range_mut::<[u8], _>((Unbounded, Included(key))).next_back()?;
        let removed = Arc::make_mut(page).remove_entry(key)?;
        self.len -= 1;
        if page.is_empty() {
            let min = min.clone();
            self.pages.remove::<Key>(&min);
        }
        Some(removed)
    }
}

/// Ignores page boundaries, which depend on the order of the writes.
impl PartialEq for CowMap {
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| it.pages.values().flat_map(|page| page.iter()));
        ours.eq(theirs)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn pages_act_as_one_map_and_a_clone_stays_as_it_was() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut pages, mut plain) = (CowMap::default(), Page::new());
        let mut frozen = (pages.clone(), plain.clone());
        // It fills, all but empties, and fills again.
        for (round, share_of_puts) in [0.9, 0.0, 0.6].into_iter().enumerate() {
            for step in 0..40_000 {
                let text = random.random_range(0..4000).to_string();
                let (key, row) = (Key::from(&*text), Bytes::from(format!("{round} {step}")));
                assert_eq!(pages.get(text.as_bytes()), plain.get(text.as_bytes()));
                assert_eq!(pages.first_from(&key), plain.range::<Key, _>(&key..).next());
                if random.random_bool(share_of_puts) {
                    assert_eq!(pages.insert(key.clone(), row.clone()), plain.insert(key, row));
                } else {
                    assert_eq!(pages.remove_entry(text.as_bytes()), plain.remove_entry(&key));
                }
            }
            assert_eq!(pages.len(), plain.len());
            assert!(pages.values().eq(plain.values()));
            assert!(frozen.0.into_values().eq(frozen.1.into_values()));
            frozen = (pages.clone(), plain.clone());
        }
    }
}
