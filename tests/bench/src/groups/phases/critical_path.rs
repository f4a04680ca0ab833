//! Attributes a request's time to the spans on its critical path, counting each moment once.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range, time::Duration};

use coppice_tests::fleet::Span;

/// The time attributed to each span, by its name.
pub type Shares = BTreeMap<String, Duration>;

/// Going back from a span's end, it was waiting for whichever child ended last, or else was itself
/// at work. So of two steps that overlap, only the one that held things up counts.
pub fn shares(root: &Span, spans: &[Span]) -> Shares {
    let trace = Vec::from_iter(spans.iter().filter(|span| span.trace == root.trace));
    let mut shares = Shares::new();
    share_out(root, root.time.clone(), &trace, &mut shares);
    shares
}

fn share_out(span: &Span, mut left: Range<Duration>, trace: &[&Span], shares: &mut Shares) {
    let mut children = Vec::from_iter(trace.iter().filter(|child| child.parent == span.id));
    children.sort_by_key(|child| Reverse(child.time.end));
    let mut own = Duration::ZERO;
    for child in children {
        let waited = child.time.start.max(left.start)..child.time.end.min(left.end);
        if !waited.is_empty() {
            own += left.end - waited.end;
            left.end = waited.start;
            share_out(child, waited, trace, shares);
        }
    }
    *shares.entry(span.name.clone()).or_default() += own + (left.end - left.start);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(name: &str, parent: &str, ms: Range<u64>) -> Span {
        let time = Duration::from_millis(ms.start)..Duration::from_millis(ms.end);
        Span { id: name.into(), name: name.into(), parent: parent.into(), time, ..Span::default() }
    }

    #[test]
    fn each_moment_counts_once_and_only_for_what_was_waited_on() {
        let spans = [
            span("worker", "request", 10..120),
            span("upload", "worker", 20..80),
            span("beside the upload", "worker", 30..60),
            span("put", "upload", 50..75),
            span("report", "worker", 90..120),
            span("afterwards", "worker", 105..110),
        ];
        let shares = shares(&span("request", "", 0..100), &spans);
        let found = Vec::from_iter(shares.iter().map(|(name, it)| (&**name, it.as_millis())));
        let right = [("put", 25), ("report", 10), ("request", 10), ("upload", 35), ("worker", 20)];
        assert_eq!(found, right);
    }
}
