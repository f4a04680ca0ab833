//! The first reads of a disk, which the worker stores as part of a snapshot's working set.

use std::ops::Range;

use parking_lot::Mutex;

const MAX_RANGES: usize = 1024;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub struct FirstReads(Mutex<Log>);

#[derive(Default)]
struct Log {
    ranges: Vec<Range<u64>>,
    bytes: u64,
    is_closed: bool,
}

impl FirstReads {
    pub fn note(&self, offset: u64, len: usize) {
        let (log, end) = (&mut *self.0.lock(), offset + len as u64);
        if log.is_closed || len == 0 {
            return;
        }
        match log.ranges.last_mut() {
            Some(last) if (last.start..=last.end).contains(&offset) => {
                log.bytes += end.saturating_sub(last.end);
                last.end = last.end.max(end);
            }
            _ => {
                log.bytes += end - offset;
                log.ranges.push(offset..end);
            }
        }
        log.is_closed = log.ranges.len() >= MAX_RANGES || log.bytes >= MAX_BYTES;
    }

    /// Returns the reads so far, in their order, and notes no more.
    pub fn finish(&self) -> Vec<Range<u64>> {
        std::mem::replace(&mut *self.0.lock(), Log { is_closed: true, ..Log::default() }).ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noted(reads: impl IntoIterator<Item = (u64, usize)>) -> Vec<Range<u64>> {
        let log = FirstReads::default();
        reads.into_iter().for_each(|(offset, len)| log.note(offset, len));
        let ranges = log.finish();
        log.note(0, 512);
        assert_eq!(log.finish(), []);
        ranges
    }

    #[test]
    fn reads_keep_their_order_and_runs_are_joined() {
        assert_eq!(noted([(900, 10), (900, 10), (910, 5), (50, 0), (0, 7)]), [900..915, 0..7]);
    }

    #[test]
    fn a_busy_disk_fills_the_log_and_no_more() {
        assert_eq!(noted((0..5000).map(|n| (n << 20, 512))).len(), MAX_RANGES);
        assert_eq!(noted((0..5000).map(|n| (n << 20, 1 << 20)))[0], 0..MAX_BYTES);
    }
}
