//! Long-lived streams: the limit on how many are open, and how one is ended.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{Code, Result};
use futures::stream::BoxStream;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tonic::Streaming;

/// An upload or a download. One that is cut short ends with an error.
pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// Caps the event streams, waits, transfers and tunnels that are open at once.
#[derive(Clone)]
pub struct StreamLimit {
    limit: usize,
    permits: Arc<Semaphore>,
}

impl StreamLimit {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, permits: Arc::new(Semaphore::new(limit)) }
    }

    pub fn open(&self) -> usize {
        self.limit - self.permits.available_permits()
    }

    /// The stream counts as open until the permit is dropped.
    pub(super) fn acquire(&self) -> Result<OwnedSemaphorePermit> {
        Arc::clone(&self.permits).try_acquire_owned().map_err(|_| {
            Code::LimitExceeded.because(format!(
                "this gateway has {} streams open, which is its limit; close some, or try again",
                self.limit
            ))
        })
    }
}

/// Lets a finished call close by itself in the background. Dropping it would reset the stream, and
/// HTTP/2 peers treat many resets as abuse.
pub fn drain_in_background<T: Send + 'static>(mut stream: Streaming<T>) {
    tokio::spawn(async move { drop(timeout(Duration::from_secs(1), stream.message()).await) });
}
