//! A memory image: one read-only file, so one copy in the page cache, for all VMs restored from it.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::watch;

use crate::{
    source::Source,
    stall::{Detached, Stalls},
};

pub struct Memory {
    len: u64,
    /// One for each attachment, with that attachment's keys.
    sources: watch::Sender<Vec<Arc<Source>>>,
    pub stalls: Stalls,
}

impl Memory {
    pub fn new(len: u64) -> Arc<Self> {
        Arc::new(Self { len, sources: watch::Sender::default(), stalls: Stalls::default() })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn join(&self, source: Arc<Source>) {
        self.sources.send_modify(|sources| sources.push(source));
    }

    /// Returns whether that was the last source.
    pub fn leave(&self, source: &Arc<Source>) -> bool {
        self.sources.send_modify(|sources| sources.retain(|kept| !Arc::ptr_eq(kept, source)));
        self.sources.borrow().is_empty()
    }

    /// Reads without blocking, if that is possible.
    pub fn try_read(&self, offset: u64, len: usize) -> Option<Bytes> {
        let source = self.sources.borrow().first()?.clone();
        source.try_read(offset, len)
    }

    /// A read cannot be attributed to one attachment, so it fails only when none is left.
    pub async fn read(&self, offset: u64, len: usize) -> Result<Bytes, Detached> {
        let mut sources = self.sources.subscribe();
        let all_detached = async { drop(sources.wait_for(Vec::is_empty).await) };
        // Attempts rotate through the attachments, so one with the wrong keys cannot stall the
        // others.
        let mut turn = 0usize;
        let attempt = || {
            let sources = self.sources.borrow();
            let source = turn.checked_rem(sources.len()).map(|index| sources[index].clone());
            turn += 1;
            async move { source.ok_or("the image is detached")?.read(offset, len).await }
        };
        self.stalls.retry_until(all_detached, attempt).await
    }
}
