//! Bytes that an agent or a disk's reader streams out. They pass through a chunk at a time.

use std::time::Duration;

use async_stream::try_stream;
use coppice_proto::{
    Result,
    agent::{Data, Extent},
};
use futures::StreamExt;
use tokio::{sync::OwnedSemaphorePermit, time::timeout};
use tonic::Streaming;

use super::{agents::untrusted::Reply, streams::ByteStream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Range {
    From { offset: u64, length: Option<u64> },
    Last(u64),
}

impl Range {
    fn within(self, file_size: u64) -> Extent {
        let (offset, length) = match self {
            Self::From { offset, length } => (offset.min(file_size), length.unwrap_or(file_size)),
            Self::Last(length) => (file_size.saturating_sub(length), length),
        };
        Extent { offset, length: length.min(file_size - offset), file_size }
    }
}

pub struct Download {
    /// The permission bits of the file or directory.
    pub mode: Option<u32>,
    /// It is empty if the range lies past the end. It is `None` if no range was asked for, or if
    /// the file reports no size and is therefore sent whole.
    pub extent: Option<Extent>,
    pub may_be_behind: bool,
    pub content: ByteStream,
}

/// A stream whose first message has been read, while a failure could still become an error response.
pub struct DataStream {
    first: Option<Data>,
    rest: Reply<Streaming<Data>>,
}

impl DataStream {
    pub async fn begin(mut rest: Reply<Streaming<Data>>) -> Result<Self> {
        Ok(Self { first: rest.peer.next_message(&mut rest.message).await?, rest })
    }

    /// `range` is the one that was asked for, and `stall` is how long each chunk may take.
    pub fn into_download(
        self,
        range: Option<Range>,
        permit: OwnedSemaphorePermit,
        stall: Duration,
    ) -> Result<Download> {
        let Self { first: mut next, rest: Reply { message: mut rest, peer, may_be_behind } } = self;
        let mode = next.as_ref().and_then(|data| data.mode).map(|mode| mode & 0o7777);
        let extent = range.and(next.as_ref().and_then(|data| data.extent));
        if extent.zip(range).is_some_and(|(extent, range)| extent != range.within(extent.file_size))
        {
            return Err(peer.protocol_violation("another range than was asked for"));
        }
        let content = try_stream! {
            let _permit = permit;
            let mut sent = 0;
            while let Some(Data { bytes, .. }) = next {
                sent += bytes.len() as u64;
                if extent.is_none() {
                    yield bytes.clone();
                }
                let read = timeout(stall, peer.next_message(&mut rest)).await;
                next = read.map_err(|_| peer.stalled(stall))??;
                // A range is read one chunk ahead, because a client that has its whole length would
                // not see an error that came after it.
                if let Some(Extent { length, .. }) = extent {
                    if sent > length || (next.is_none() && sent < length) {
                        Err(peer.protocol_violation("a range of the wrong length"))?;
                    }
                    yield bytes;
                }
            }
        };
        Ok(Download { mode, extent, may_be_behind, content: content.boxed() })
    }
}
