//! Runs of pages, and laying one list of them over another.

use std::ops::Range;

use crate::chunk::FrameRef;

/// A range of an image's pages, counted in pages.
pub(crate) type Pages = Range<u64>;

/// Consecutive pages with one source. Lists of runs are sorted and do not overlap.
pub(crate) trait Run: Sized {
    fn pages(&self) -> Pages;

    /// The part of this run that covers `pages`, which lie within it.
    fn slice(&self, pages: Pages) -> Self;

    fn page_count(&self) -> u64 {
        self.pages().end - self.pages().start
    }
}

impl Run for Pages {
    fn pages(&self) -> Pages {
        self.clone()
    }

    fn slice(&self, pages: Pages) -> Self {
        pages
    }
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Extent {
    pub pages: Pages,
    /// None if the pages are zeros.
    pub data: Option<Data>,
}

/// Consecutive pages of a frame.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Data {
    pub frame: FrameRef,
    /// How many of the frame's pages come before these.
    pub skip: u64,
}

impl Run for Extent {
    fn pages(&self) -> Pages {
        self.pages.clone()
    }

    fn slice(&self, pages: Pages) -> Self {
        let cut = pages.start - self.pages.start;
        let data = self.data.clone().map(|data| Data { skip: data.skip + cut, ..data });
        Self { pages, data }
    }
}

/// Adds one page to the end of a list of extents, as part of the last if it carries on from it.
pub(crate) fn push_page(extents: &mut Vec<Extent>, page: u64, data: Option<Data>) {
    match extents.last_mut() {
        Some(last) if last.pages.end == page && last.slice(page..page).data == data => {
            last.pages.end += 1;
        }
        _ => extents.push(Extent { pages: page..page + 1, data }),
    }
}

/// The parts of `runs` that lie within `pages`.
pub(crate) fn within<R: Run>(runs: &[R], pages: Pages) -> impl Iterator<Item = R> {
    let Range { start, end } = pages;
    runs[runs.partition_point(|run| run.pages().end <= start)..]
        .iter()
        .take_while(move |run| run.pages().start < end)
        .map(move |run| run.slice(run.pages().start.max(start)..run.pages().end.min(end)))
}

/// Where `extents` have one page, unless it is zeros.
pub(crate) fn data_at(extents: &[Extent], page: u64) -> Option<Data> {
    within(extents, page..page + 1).next()?.data
}

/// The parts of `runs` that `holes` do not cover.
pub(crate) fn without<R: Run>(runs: &[R], holes: &[impl Run]) -> Vec<R> {
    let mut left = Vec::with_capacity(runs.len());
    for run in runs {
        let Range { start: mut at, end } = run.pages();
        for hole in within(holes, at..end).map(|hole| hole.pages()).chain(Some(end..end)) {
            if at < hole.start {
                left.push(run.slice(at..hole.start));
            }
            at = hole.end;
        }
    }
    left
}

/// Returns `upper`, plus the parts of `lower` that it does not cover.
pub(crate) fn overlay<R: Run>(lower: &[R], upper: Vec<R>) -> Vec<R> {
    let mut runs = without(lower, &upper);
    runs.extend(upper);
    runs.sort_by_key(|run| run.pages().start);
    runs
}

/// Merges ranges in any order into the fewest sorted ranges that cover the same values.
pub(crate) fn union(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}
