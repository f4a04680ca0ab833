//! The store's chunks, by way of the worker.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_mesh::Link;
use coppice_proto::{
    Code,
    cluster::{
        ReadChunkRequest, WriteChunkRequest, read_chunk_reply::Outcome,
        volume_chunks_client::VolumeChunksClient,
    },
};
use coppice_storage::{ChunkRelay, Damage, Error, ObjectName, Result};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::daemon::volumes::MESSAGE_BYTES;

pub struct RelayedChunks {
    worker: VolumeChunksClient<Link>,
    /// Mounts take turns, since each asks for only a few at a time.
    writes: Semaphore,
}

impl RelayedChunks {
    pub fn new(worker: Link, writes_at_once: usize) -> Self {
        let worker = VolumeChunksClient::new(worker).max_decoding_message_size(MESSAGE_BYTES);
        Self { worker, writes: Semaphore::new(writes_at_once) }
    }
}

#[async_trait]
impl ChunkRelay for RelayedChunks {
    async fn read_chunk(&self, name: &ObjectName, range: Range<u64>) -> Result<Bytes> {
        let request =
            ReadChunkRequest { chunk: name.to_string(), start: range.start, end: range.end };
        let reply = self.worker.clone().read_chunk(request).await.map_err(outage)?;
        let damage = match reply.into_inner().outcome {
            Some(Outcome::Data(data)) if data.len() as u64 == range.end - range.start => {
                return Ok(data);
            }
            Some(Outcome::Missing(_)) => Damage::Missing,
            _ => Damage::Short,
        };
        Err(Error::Damaged { object: name.clone(), damage })
    }

    async fn write_chunk(&self, name: &ObjectName, pieces: Vec<Bytes>) -> Result<()> {
        let _turn = self.writes.acquire().await;
        let request = WriteChunkRequest { chunk: name.to_string(), pieces };
        self.worker.clone().write_chunk(request).await.map(drop).map_err(outage)
    }
}

fn outage(status: Status) -> Error {
    let error = coppice_proto::Error::from(status);
    Error::Relay(match error.code {
        Code::StoreUnavailable => error.message,
        _ => format!("the worker does not answer: {}", error.message),
    })
}
