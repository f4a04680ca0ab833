//! Filling chunks with frames, and sending each when it is full.

use std::sync::Arc;

use bytes::Bytes;
use object_store::PutPayload;
use tokio::{sync::Mutex, task::JoinSet};
use tracing::Instrument;

use crate::chunk::{Cipher, FrameRef, HEADER, Packed, Series, TAG_LEN};
use crate::fetch::Fetcher;
use crate::{DataKey, Error, Result, compute, join_result, keys};

/// The maximum chunk size. It is small enough to resend within the timeout, and lets collection
/// free space in small steps.
pub(crate) const CHUNK_LEN: u32 = 4 << 20;
const CHUNKS_IN_FLIGHT: usize = 4;
/// Encrypting this many bytes is quicker than handing them to another thread.
const SHORT_CHUNK_LEN: u64 = 512 << 10;

pub(crate) struct Packer {
    pub series: Arc<Series>,
    cipher: Arc<Cipher>,
    fetcher: Arc<Fetcher>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The number of the chunk being filled. It only rises, so no place is ever sealed twice.
    chunk: u32,
    frames: Vec<(FrameRef, Vec<u8>)>,
    /// The running uploads. Each returns the length of its chunk.
    sending: JoinSet<Result<u64>>,
    sent_bytes: u64,
    /// The first failed upload. Any image of this series may depend on that chunk, so all later
    /// calls fail too.
    failure: Option<Error>,
}

impl Packer {
    pub fn new(upload_id: &str, key: &DataKey, fetcher: Arc<Fetcher>) -> Self {
        let series = Series { upload_id: upload_id.into(), id: keys::random(), key: key.id() };
        let cipher = Arc::new(Cipher::new(key, &series));
        Self { series: Arc::new(series), cipher, fetcher, state: Mutex::default() }
    }

    /// Adds a frame to the current chunk, and returns its position. It waits while too many chunks
    /// are uploading.
    pub async fn append(&self, packed: Packed) -> Result<FrameRef> {
        let len = u32::try_from(packed.bytes.len() + TAG_LEN).expect("a frame is short");
        let mut state = self.state.lock().await;
        if state.end() + len > CHUNK_LEN {
            self.send(&mut state).await?;
        }
        let frame = FrameRef {
            series: self.series.clone(),
            chunk: state.chunk,
            offset: state.end(),
            len,
            content: packed.content,
        };
        state.frames.push((frame.clone(), packed.bytes));
        Ok(frame)
    }

    /// Makes every frame so far durable, and returns the bytes sent in all.
    pub async fn flush(&self) -> Result<u64> {
        let mut state = self.state.lock().await;
        if !state.frames.is_empty() {
            self.send(&mut state).await?;
        }
        state.wait_for_uploads(0).await?;
        Ok(state.sent_bytes)
    }

    async fn send(&self, state: &mut State) -> Result<()> {
        state.wait_for_uploads(CHUNKS_IN_FLIGHT - 1).await?;
        let (series, chunk) = (self.series.clone(), state.chunk);
        state.chunk = state.chunk.checked_add(1).expect("an upload is under 16 PiB");
        let len = u64::from(state.end());
        let frames = std::mem::take(&mut state.frames);
        let (cipher, fetcher) = (self.cipher.clone(), self.fetcher.clone());
        let send = async move {
            let payload: PutPayload = compute(len <= SHORT_CHUNK_LEN, move || {
                let sealed = frames.into_iter().map(|(frame, bytes)| cipher.seal(&frame, bytes));
                Ok([Bytes::from_static(HEADER)]
                    .into_iter()
                    .chain(sealed.map(Bytes::from))
                    .collect())
            })
            .await?;
            fetcher.send(series, chunk, payload).await.map(|()| len)
        };
        state.sending.spawn(send.in_current_span());
        Ok(())
    }
}

impl State {
    /// The length of the chunk being filled.
    fn end(&self) -> u32 {
        let header = u32::try_from(HEADER.len()).expect("the header is short");
        self.frames.last().map_or(header, |(frame, _)| frame.offset + frame.len)
    }

    /// Waits until at most `in_flight` chunks are uploading.
    async fn wait_for_uploads(&mut self, in_flight: usize) -> Result<()> {
        while self.failure.is_none()
            && self.sending.len() > in_flight
            && let Some(outcome) = self.sending.join_next().await
        {
            match join_result(outcome) {
                Ok(len) => self.sent_bytes += len,
                Err(error) => self.failure = Some(error),
            }
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}
