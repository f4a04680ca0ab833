//! A set of byte offsets or block numbers, held as ranges.

use std::ops::Range;

/// The ranges are sorted and not empty, and no two touch.
#[derive(Debug, PartialEq)]
pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    /// The parts of the set that lie in `window`.
    pub fn within(&self, window: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.partition_point(|range| range.end <= window.start);
        self.0[first..]
            .iter()
            .map(move |range| range.start.max(window.start)..range.end.min(window.end))
            .take_while(|range| !range.is_empty())
    }

    pub fn overlaps(&self, window: Range<u64>) -> bool {
        self.within(window).next().is_some()
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = Vec::new();
        for mut range in self.iter() {
            for removed in other.within(range.clone()) {
                rest.push(range.start..removed.start);
                range.start = removed.end;
            }
            rest.push(range);
        }
        Self::from_iter(rest)
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges.into_iter().filter(|range| !range.is_empty()));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_merged_clipped_and_subtracted() {
        let set = Ranges::from_iter([20..30, 0..4, 7..7, 4..10, 22..25]);
        assert_eq!(set.0, [0..10, 20..30]);
        assert_eq!(Vec::from_iter(set.within(5..21)), [5..10, 20..21]);
        assert!(!set.overlaps(10..20) && !set.overlaps(5..5) && set.overlaps(29..40));
        assert_eq!(set.without(&Ranges::from_iter([0..2, 5..6, 9..22])).0, [2..5, 6..9, 22..30]);
    }
}
