//! Fetching what a guest is likely to read next. A failure here costs only the saving.

use std::{ops::Range, sync::Arc};

use coppice_storage::{Link, Tables};
use tokio::sync::Semaphore;

use super::content::Draft;
use super::error::Result;
use super::inode::Inode;

const PREFETCHES_AT_ONCE: usize = 8;
/// A read this near to the last one continues its run. The guest's kernel makes several at once, so
/// they arrive in any order.
const NEAR_BYTES: u64 = 1 << 20;
const MIN_RUN_BYTES: u64 = 128 << 10;
/// The furthest that a run is read ahead is a quarter of the cache, within these bounds. The lower
/// fits the smallest cache, and the upper keeps several whole chunks on their way.
const AHEAD_BYTES: Range<u64> = 12 << 20..32 << 20;
const NEIGHBOURS: usize = 128;
const NEIGHBOUR_BYTES: u64 = 512 << 10;

pub(super) struct Prefetcher {
    tables: Tables,
    permits: Arc<Semaphore>,
}

/// A handle's current run of reads.
#[derive(Default)]
pub(super) struct SequentialReads {
    end: u64,
    len: u64,
    prefetched_until: u64,
}

impl Prefetcher {
    pub fn new(tables: Tables) -> Self {
        Self { tables, permits: Arc::new(Semaphore::new(PREFETCHES_AT_ONCE)) }
    }

    /// Notes a read. The longer its run is, the more is fetched ahead of it.
    pub fn read_ahead(&self, run: &mut SequentialReads, draft: &Draft, read: Range<u64>) {
        if read.end >= draft.size() {
            return;
        }
        if read.start.abs_diff(run.end) > NEAR_BYTES {
            *run = SequentialReads::default();
        }
        (run.end, run.len) = (read.end, run.len + (read.end - read.start));
        let furthest = (self.tables.cache_bytes() / 4).clamp(AHEAD_BYTES.start, AHEAD_BYTES.end);
        let window = run.len.saturating_mul(8).min(furthest);
        let ahead = run.prefetched_until.max(read.end)..read.end + window;
        let is_due = ahead.start + window / 4 <= ahead.end && ahead.start < draft.size();
        if run.len >= MIN_RUN_BYTES && is_due {
            let (tables, patch, end) = (self.tables.clone(), draft.flatten(0..0), ahead.end);
            let has_started = self.spawn(async move {
                let blocks = patch.base_blocks(&tables, ahead).await?;
                Ok(tables
                    .prefetch(&Vec::from_iter(blocks.into_iter().map(|(_, blob)| blob)))
                    .await?)
            });
            if has_started {
                run.prefetched_until = end;
            }
        }
    }

    /// Fetches the small files that were made just after `inode`, whose content is `blob`, and were
    /// stored with it. They lie side by side, so that takes a request or two.
    pub fn read_neighbours(&self, table: Option<Link>, inode: u64, blob: Link) {
        let tables = self.tables.clone();
        self.spawn(async move {
            let (start, end) = (Inode::key(inode), Inode::key(u64::MAX));
            let (mut blobs, mut bytes) = (Vec::new(), 0);
            for (_, value) in tables.scan(table.as_ref(), &start[..]..&end[..], NEIGHBOURS).await? {
                let link =
                    value.link.clone().filter(|it| it.is_blob() && it.shares_chunk_with(&blob));
                if link.is_some() && bytes < NEIGHBOUR_BYTES {
                    bytes += Inode::decode(value)?.meta.size;
                    blobs.extend(link);
                }
            }
            Ok(tables.prefetch(&blobs).await?)
        });
    }

    /// Starts a prefetch unless too many are under way, and says whether it did.
    fn spawn(&self, prefetch: impl Future<Output = Result<()>> + Send + 'static) -> bool {
        let Ok(permit) = self.permits.clone().try_acquire_owned() else { return false };
        tokio::spawn(async move {
            if let Err(error) = prefetch.await {
                tracing::debug!(%error, "cannot prefetch from a volume");
            }
            drop(permit);
        });
        true
    }
}
