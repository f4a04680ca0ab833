//! Serving a guest's connection.
//!
//! One task runs all of a connection's requests, and goes on running them while the guest reads no
//! reply. So a guest can keep no lock held. A request is read only while those before it, and their
//! replies, hold less than [`BYTES_IN_FLIGHT`].

use std::io;

use bytes::BytesMut;
use coppice_proto::volumes::{
    Hello, LISTING_ENTRIES, NAME_BYTES, REQUESTS_IN_FLIGHT, Request, put_frame, request::Operation,
    take_frame,
};
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use crate::Session;

const BYTES_IN_FLIGHT: usize = 4 << 20;

/// Lets a new connection end the one before, and wait until it has.
#[derive(Default)]
pub(crate) struct ConnectionSlot {
    latest: Mutex<CancellationToken>,
    serving: tokio::sync::Mutex<()>,
}

impl Session {
    /// Serves the guest's mount at `path`, until the stream ends or a later call takes over. Set
    /// `TCP_NODELAY` on a socket first.
    pub async fn serve(&self, stream: impl AsyncRead + AsyncWrite, path: &str) -> io::Result<()> {
        let replaced = CancellationToken::new();
        std::mem::replace(&mut *self.connection.latest.lock(), replaced.clone()).cancel();
        let _serving = self.connection.serving.lock().await;
        replaced.run_until_cancelled(self.exchange(stream, path)).await.unwrap_or(Ok(()))
    }

    async fn exchange(&self, stream: impl AsyncRead + AsyncWrite, path: &str) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let (mut received, mut unsent) = (BytesMut::new(), BytesMut::new());
        let (origin, publishes_slowly) = (self.origin().into(), self.backend().publishes_slowly());
        put_frame(&mut unsent, &Hello { path: path.into(), origin, publishes_slowly });
        let (mut running, mut running_bytes) = (FuturesUnordered::new(), 0);
        loop {
            if running.is_empty() && received.is_empty() {
                // An idle mount keeps no buffer of the size that its last burst needed.
                received = BytesMut::new();
            }
            let mut wants_input = false;
            while !wants_input
                && running.len() < REQUESTS_IN_FLIGHT
                && running_bytes + unsent.len() < BYTES_IN_FLIGHT
            {
                if let Some(request) = take_frame(&mut received)? {
                    let bytes = memory_for(&request);
                    running_bytes += bytes;
                    running.push(self.answer(request).map(move |reply| (reply, bytes)));
                } else {
                    wants_input = true;
                }
            }
            tokio::select! {
                biased;
                written = writer.write_buf(&mut unsent), if !unsent.is_empty() => {
                    if written? == 0 {
                        return Err(io::ErrorKind::WriteZero.into());
                    }
                    if unsent.is_empty() {
                        unsent = BytesMut::new();
                    }
                }
                Some((reply, bytes)) = running.next() => {
                    running_bytes -= bytes;
                    put_frame(&mut unsent, &reply);
                }
                read = reader.read_buf(&mut received), if wants_input => {
                    if read? == 0 {
                        return Ok(());
                    }
                }
            }
        }
    }
}

/// Roughly what a request and its reply hold.
fn memory_for(request: &Request) -> usize {
    let reply = match &request.operation {
        Some(Operation::Read(read)) => read.length as usize,
        Some(Operation::ReadDirectory(_)) => LISTING_ENTRIES * NAME_BYTES,
        _ => 0,
    };
    request.encoded_len() + reply
}
