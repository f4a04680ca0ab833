//! A TCP connection to a port in a sandbox, carried by one call to its agent.
//!
//! Tunnels are never pooled. An open one therefore always has a user, for whom the sandbox should
//! stay awake, and each new one goes to wherever the sandbox now runs. Each direction ends when the
//! caller's key or token does, even if the other direction is not being read.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use async_stream::try_stream;
use bytes::Bytes;
use coppice_proto::{
    Error, Result,
    agent::{
        Done, Segment,
        segment::{Connect, Part},
    },
    limits::CHUNK_BYTES,
};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::{OwnedSemaphorePermit, mpsc},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::PollSender;
use tonic::Streaming;

use crate::service::{
    agents::{AgentConnection, untrusted},
    caller::Caller,
};

const LINGER: Duration = Duration::from_secs(1);

/// Dropping it before it is shut down resets the guest's connection.
pub struct Tunnel {
    outbound: Outbound,
    inbound: Inbound,
    /// What has arrived and is not yet read.
    unread: Option<TunnelEvent>,
}

/// The sending half. Writes after the connection has broken are dropped: [`Inbound`] reports the
/// break, after the guest's remaining data.
pub struct Outbound(PollSender<Segment>);

/// The receiving half. It ends once both sides have closed, and all that was sent has been
/// delivered to the guest.
pub type Inbound = BoxStream<'static, Result<TunnelEvent>>;

pub enum TunnelEvent {
    Data(Bytes),
    /// The guest sends no more, but still receives.
    End,
}

/// The two directions of a call whose agent has connected to the port.
pub(super) type Connected = (mpsc::Sender<Segment>, Streaming<Segment>);

/// Starts the call, and waits for the agent to connect.
pub(super) async fn connect(
    agent: &AgentConnection,
    caller: &Caller,
    connect: Connect,
) -> Result<Connected> {
    let (sender, queued) = mpsc::channel(2);
    let first = tokio_stream::once(Segment { part: Some(Part::Connect(connect)) });
    let segments = first.chain(ReceiverStream::new(queued)).take_until(caller.ended());
    let request = agent.request(segments);
    let mut client = agent.client().max_decoding_message_size(2 * CHUNK_BYTES);
    let mut replies = untrusted::reply(client.tunnel(request).await)?;
    match untrusted::next_message(&mut replies).await?.and_then(|reply| reply.part) {
        Some(Part::Connected(_)) => Ok((sender, replies)),
        _ => Err(untrusted::protocol_violation("a tunnel does not begin by connecting")),
    }
}

impl Tunnel {
    pub(super) fn new(
        (sender, stream): Connected,
        caller: &Caller,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let mut replies = Replies { stream: Some(stream), ended: caller.ended().boxed() };
        let inbound = try_stream! {
            let _permit = permit;
            loop {
                match replies.next().await? {
                    Some(Part::Data(bytes)) if !bytes.is_empty() => yield TunnelEvent::Data(bytes),
                    Some(Part::End(_)) => break,
                    _ => Err(untrusted::protocol_violation("a tunnel stops short"))?,
                }
            }
            yield TunnelEvent::End;
            if replies.next().await?.is_some() {
                Err(untrusted::protocol_violation("a tunnel goes on after its end"))?;
            }
        };
        let outbound = Outbound(PollSender::new(sender));
        Self { outbound, inbound: inbound.boxed(), unread: None }
    }

    /// Call this only before the first read, as buffered data would be lost.
    pub fn split(self) -> (Outbound, Inbound) {
        (self.outbound, self.inbound)
    }
}

/// Lets the call end by itself when dropped, as HTTP/2 peers take a run of resets for abuse.
struct Replies {
    stream: Option<Streaming<Segment>>,
    ended: BoxFuture<'static, Error>,
}

impl Replies {
    /// Not to be called again after an error.
    async fn next(&mut self) -> Result<Option<Part>> {
        let Some(stream) = &mut self.stream else { return Ok(None) };
        tokio::select! {
            biased;
            error = &mut self.ended => Err(error),
            next = untrusted::next_message(stream) => Ok(next?.and_then(|segment| segment.part)),
        }
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if let Some(mut stream) = self.stream.take() {
            let drain = async move { while let Ok(Some(_)) = stream.message().await {} };
            tokio::spawn(timeout(LINGER, drain));
        }
    }
}

impl Outbound {
    fn poll_send(&mut self, cx: &mut Context<'_>, part: impl FnOnce() -> Part) -> Poll<()> {
        if ready!(self.0.poll_reserve(cx)).is_ok() {
            let _ = self.0.send_item(Segment { part: Some(part()) });
        }
        Poll::Ready(())
    }
}

impl AsyncWrite for Outbound {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.poll_send(cx, || Part::Data(Bytes::copy_from_slice(chunk))).map(|()| Ok(chunk.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx, || Part::End(Done {})));
        self.0.close();
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_none() {
            let arrival = ready!(self.inbound.poll_next_unpin(cx));
            let arrival = arrival.ok_or(io::ErrorKind::ConnectionAborted)?;
            self.unread = Some(arrival.map_err(io::Error::other)?);
        }
        if let Some(TunnelEvent::Data(bytes)) = &mut self.unread {
            buffer.put_slice(&bytes.split_to(bytes.len().min(buffer.remaining())));
            if bytes.is_empty() {
                self.unread = None;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.outbound).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outbound).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outbound).poll_shutdown(cx)
    }
}
