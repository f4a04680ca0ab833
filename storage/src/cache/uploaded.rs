//! Copies of the chunks that this host has just uploaded. A sandbox mostly resumes where it was
//! saved, and then needs no round trip to the bucket.
//!
//! One process writes them, and any may read them. As in the [`DiskCache`], none is trusted, and
//! every call blocks.

use std::sync::Arc;

use object_store::PutPayload;

use super::{CacheKey, DiskCache, disk::Cached};
use crate::CacheConfig;
use crate::chunk::{FrameRef, Series};

/// The limit keeps one large upload from evicting all the others.
const MAX_CHUNKS_PER_UPLOAD: u32 = 16;

pub(crate) struct UploadCache(Arc<DiskCache>);

impl UploadCache {
    pub fn open(config: &CacheConfig) -> Self {
        Self(DiskCache::open(config))
    }

    pub fn keep(&self, series: &Series, chunk: u32, content: &PutPayload) {
        if chunk < MAX_CHUNKS_PER_UPLOAD {
            self.0.put(CacheKey::of_chunk(series, chunk), &content.as_ref().concat());
        }
    }

    /// The chunk that `frame` lies in.
    pub fn chunk_of(&self, frame: &FrameRef) -> Option<Cached> {
        self.0.get(&CacheKey::of_chunk(&frame.series, frame.chunk))
    }
}
