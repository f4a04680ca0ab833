//! What the caches in memory and on disk have in common.

mod disk;
mod index;
mod memory;
mod uploaded;

pub(crate) use disk::{CacheDir, DiskCache};
pub(crate) use memory::MemoryCache;
pub(crate) use uploaded::UploadCache;

use crate::DataKey;
use crate::chunk::{FrameRef, Series};

/// A frame's name in the caches.
///
/// It is keyed by the frame's secret, so that a reader who could not decrypt the frame cannot find
/// it decrypted either.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct CacheKey([u8; 32]);

impl CacheKey {
    pub fn new(key: &DataKey, frame: &FrameRef) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(key.secret());
        hasher.update(&frame.series.id).update(&frame.nonce());
        Self(hasher.finalize().into())
    }

    /// The key of a whole chunk. It needs no secret, since a whole chunk is only ever cached
    /// encrypted.
    fn of_chunk(series: &Series, chunk: u32) -> Self {
        Self(
            blake3::Hasher::new().update(&series.id).update(&chunk.to_be_bytes()).finalize().into(),
        )
    }
}
