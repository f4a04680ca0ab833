//! A set of page numbers whose size follows what it holds, not the size of the disk.

use std::{collections::BTreeMap, ops::Range};

const WORD: u64 = u64::BITS as u64;

/// A bitmap that leaves out its empty words.
#[derive(Clone, Default)]
pub struct PageSet(BTreeMap<u64, u64>);

impl PageSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, page: u64) -> bool {
        self.0.get(&(page / WORD)).is_some_and(|word| word >> (page % WORD) & 1 == 1)
    }

    /// Returns whether the page is new to the set.
    pub fn insert(&mut self, page: u64) -> bool {
        let (word, bit) = (self.0.entry(page / WORD).or_default(), 1 << (page % WORD));
        let new = *word & bit == 0;
        *word |= bit;
        new
    }

    pub fn subtract(&mut self, other: &Self) {
        self.0.retain(|index, word| {
            *word &= !other.0.get(index).unwrap_or(&0);
            *word != 0
        });
    }

    /// The longest runs of consecutive pages, in order.
    pub fn runs(&self) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for (index, mut word) in self.0.iter().map(|(index, word)| (*index, *word)) {
            while word != 0 {
                let first = word.trailing_zeros();
                let end = first + (word >> first).trailing_ones();
                word &= u64::MAX.unbounded_shl(end);
                let run = index * WORD + u64::from(first)..index * WORD + u64::from(end);
                match runs.last_mut() {
                    Some(last) if last.end == run.start => last.end = run.end,
                    _ => runs.push(run),
                }
            }
        }
        runs
    }
}

impl Extend<u64> for PageSet {
    fn extend<I: IntoIterator<Item = u64>>(&mut self, pages: I) {
        for page in pages {
            self.insert(page);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_join_across_words_and_split_where_pages_are_taken_out() {
        let (mut pages, mut taken) = (PageSet::default(), PageSet::default());
        pages.extend((3..200).chain([255, 1 << 28]));
        assert_eq!(pages.runs(), [3..200, 255..256, 1 << 28..(1 << 28) + 1]);
        taken.extend((64..128).chain([1 << 28]));
        pages.subtract(&taken);
        assert_eq!(pages.runs(), [3..64, 128..200, 255..256]);
    }
}
