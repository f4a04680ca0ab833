//! What a guest reads just after a restore, which the next restore fetches ahead.

use std::{collections::HashSet, fs::File, ops::Range, path::Path, sync::Arc, time::Duration};

use prost::Message;
use tokio::task::spawn_blocking;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::Liveness;
use crate::{
    sys::{page_cache, process::Process},
    vmm::MemoryMap,
};

/// The wait before each look at the pages that the guest has touched. The first look finds what it
/// needed to wake, and waits only so as not to compete with the report of the start.
const WAITS_MS: [u64; 4] = [25, 100, 375, 1500];
/// Fetching more memory ahead would cost a guest that does not need it again.
const MAX_BYTES: usize = 64 << 20;
const PAGE_BYTES: usize = 4096;

/// The stored form. Each list has two numbers for each range: the distance to it from the end of
/// the one before, which wraps around to go back, and its length. Both are in bytes, and the ranges
/// are in the order in which the guest needed them.
#[derive(Clone, PartialEq, Message)]
pub struct WorkingSet {
    #[prost(uint64, repeated, tag = "1")]
    memory: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    disk: Vec<u64>,
}

impl WorkingSet {
    fn new(memory: &[Range<u64>], disk: &[Range<u64>]) -> Self {
        Self { memory: to_steps(memory), disk: to_steps(disk) }
    }

    pub fn memory_ranges(&self) -> Vec<Range<u64>> {
        from_steps(&self.memory)
    }

    pub fn disk_ranges(&self) -> Vec<Range<u64>> {
        from_steps(&self.disk)
    }
}

fn to_steps(ranges: &[Range<u64>]) -> Vec<u64> {
    let mut end = 0;
    let steps = |range: &Range<u64>| {
        let gap = range.start.wrapping_sub(std::mem::replace(&mut end, range.end));
        [gap, range.end.saturating_sub(range.start)]
    };
    ranges.iter().flat_map(steps).collect()
}

fn from_steps(steps: &[u64]) -> Vec<Range<u64>> {
    let mut end = 0_u64;
    let range = |&[gap, len]: &[u64; 2]| {
        let start = end.wrapping_add(gap);
        end = start.saturating_add(len);
        start..end
    };
    steps.as_chunks().0.iter().map(range).collect()
}

/// Has the pager put what the host's page cache lacks of `memory` there, and fetch `disk` from the
/// store. Otherwise the guest would wait for the pager at each first touch.
pub fn prefetch(vm: &Liveness, file: &Path, memory: Vec<Range<u64>>, disk: Vec<Range<u64>>) {
    let (pager, name) = (vm.pager.client.clone(), vm.name.clone());
    let file = vm.pager.process.path_from_host(file);
    let prefetch = async move {
        let absent = move || page_cache::absent(&File::open(file)?, &memory);
        let memory = spawn_blocking(absent).await??;
        if !memory.is_empty() || !disk.is_empty() {
            pager.prefetch(&name, &memory, &disk).await?;
        }
        anyhow::Ok(())
    };
    tokio::spawn(async move {
        if let Err(error) = prefetch.await {
            tracing::debug!(
                "prefetching a working set, whose pages will come on demand: {error:#}"
            );
        }
    });
}

/// Records what a VM reads just after its restore.
pub struct Recording {
    cut_short: CancellationToken,
    result: AbortOnDropHandle<Option<WorkingSet>>,
}

impl Recording {
    /// The pages of an `overlay` all look touched from the start, so they are recorded last.
    pub fn start(vm: &Liveness, overlay: Arc<[Range<u64>]>) -> Self {
        let (vmm, pager, name) = (vm.vmm.clone(), vm.pager.client.clone(), vm.name.clone());
        let cut_short = CancellationToken::new();
        let is_wanted = cut_short.clone();
        let result = tokio::spawn(async move {
            let mut touched = FirstTouches::default();
            for wait in WAITS_MS.map(Duration::from_millis) {
                let is_last = tokio::time::timeout(wait, is_wanted.cancelled()).await.is_ok();
                touched.add(&touched_by(vmm.clone()).await?, &overlay);
                if is_last {
                    break;
                }
            }
            touched.add(&overlay, &[]);
            let disk = pager.first_reads(&name).await.unwrap_or_default();
            Some(WorkingSet::new(&touched.ranges, &disk))
        });
        Self { cut_short, result: AbortOnDropHandle::new(result) }
    }

    /// Ends the recording now, and not only when the future is first polled.
    pub fn finish(self) -> impl Future<Output = Option<WorkingSet>> {
        self.cut_short.cancel();
        async move { self.result.await.ok()? }
    }
}

async fn touched_by(vmm: Process) -> Option<Vec<Range<u64>>> {
    spawn_blocking(move || MemoryMap::of(&vmm)?.touched()).await.ok()?.ok()
}

/// Pages in the order in which they were first seen, as many as fit.
#[derive(Default)]
struct FirstTouches {
    seen: HashSet<u64>,
    ranges: Vec<Range<u64>>,
}

impl FirstTouches {
    /// Leaves out the pages of `except`, which is sorted.
    fn add(&mut self, touched: &[Range<u64>], except: &[Range<u64>]) {
        let is_wanted = |page: &u64| {
            let next = except.partition_point(|range| range.end <= *page);
            except.get(next).is_none_or(|range| !range.contains(page))
        };
        let pages = touched.iter().flat_map(|range| range.clone().step_by(PAGE_BYTES));
        for page in pages.filter(is_wanted) {
            if self.seen.len() == MAX_BYTES / PAGE_BYTES {
                return;
            }
            if self.seen.insert(page) {
                let end = page + PAGE_BYTES as u64;
                match self.ranges.last_mut() {
                    Some(last) if last.end == page => last.end = end,
                    _ => self.ranges.push(page..end),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_never_changes() {
        let ranges = [4096..8192, 1 << 32..(1 << 32) + 4096];
        let stored = b"\x0a\x0b\x80\x20\x80\x20\x80\xc0\xff\xff\x0f\x80\x20";
        assert_eq!(WorkingSet::new(&ranges, &[]).encode_to_vec(), stored);
        let read = WorkingSet::decode(&stored[..]).unwrap();
        assert_eq!((read.memory_ranges(), read.disk_ranges()), (ranges.to_vec(), Vec::new()));
    }

    #[test]
    fn ranges_keep_their_order() {
        let (memory, disk) = ([1 << 32..1 << 33, 0..4096, 8192..12288], [512..1024, 0..512]);
        let read = WorkingSet::decode(&*WorkingSet::new(&memory, &disk).encode_to_vec()).unwrap();
        assert_eq!((read.memory_ranges(), read.disk_ranges()), (memory.to_vec(), disk.to_vec()));
    }

    #[test]
    fn an_overlays_pages_can_be_kept_for_last() {
        let (mut touched, overlay) = (FirstTouches::default(), [0..4096, 12288..16384]);
        touched.add(&[0..8192, 12288..20480], &overlay);
        touched.add(&overlay, &[]);
        assert_eq!(touched.ranges, [4096..8192, 16384..20480, 0..4096, 12288..16384]);
    }

    #[test]
    fn the_pages_touched_first_come_first_and_survive_the_limit() {
        let (mut touched, high) = (FirstTouches::default(), 1 << 32..(1 << 32) + 4096);
        touched.add(&[8192..12288, high.clone()], &[]);
        touched.add(&[0..1 << 30, high.clone()], &[]);
        assert_eq!(touched.ranges, [8192..12288, high, 0..8192, 12288..MAX_BYTES as u64 - 4096]);
    }
}
