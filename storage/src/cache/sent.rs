//! Copies of the chunks that this host has just uploaded. A sandbox mostly resumes where it was
//! saved, and then needs no round trip to the bucket.
//!
//! One process writes them, and any may read them. As in the [`DiskCache`], none is trusted, and
//! every call blocks.

use object_store::PutPayload;

use super::{CacheKey, DiskCache, disk::Cached};
use crate::CacheConfig;
use crate::chunk::{FrameRef, Series};

/// Of one upload, so that a large one does not push all the others out.
const MOST_CHUNKS: u32 = 16;

pub(crate) struct Sent(DiskCache);

impl Sent {
    pub fn open(config: &CacheConfig) -> Self {
        Self(DiskCache::open(config))
    }

    pub fn keep(&self, series: &Series, chunk: u32, content: &PutPayload) {
        if chunk < MOST_CHUNKS {
            self.0.put(CacheKey::of_chunk(series, chunk), &content.as_ref().concat());
        }
    }

    /// The chunk that `frame` lies in.
    pub fn chunk_of(&self, frame: &FrameRef) -> Option<Cached> {
        self.0.get(&CacheKey::of_chunk(&frame.series, frame.chunk))
    }
}
