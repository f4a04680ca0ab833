//! Reading and writing chunks by way of another process.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use crate::{ObjectName, Result, bucket::Bucket};

/// All that a reader or a writer needs of the bucket. Only encrypted bytes pass through it.
#[async_trait]
pub trait ChunkRelay: Send + Sync {
    /// Reads exactly the bytes of `range`.
    async fn read_chunk(&self, name: &ObjectName, range: Range<u64>) -> Result<Bytes>;

    /// Writes the chunk that is `pieces`, end to end.
    async fn write_chunk(&self, name: &ObjectName, pieces: Vec<Bytes>) -> Result<()>;
}

#[async_trait]
impl ChunkRelay for Bucket {
    async fn read_chunk(&self, name: &ObjectName, range: Range<u64>) -> Result<Bytes> {
        self.read(name, range).await
    }

    async fn write_chunk(&self, name: &ObjectName, pieces: Vec<Bytes>) -> Result<()> {
        self.write(name, pieces.into_iter().collect()).await
    }
}
