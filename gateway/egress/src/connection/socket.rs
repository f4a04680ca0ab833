//! A TCP connection with its read-ahead buffer, rate limit and memory accounting.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::{Sleep, sleep_until, timeout},
};

use super::flow::Flow;
use crate::sandbox::{DialGrant, MemoryAccount, Permit, Sandbox, TaskGroup};

const READ_AHEAD: usize = 4096;
/// rustls reads 4 KiB at a time. Without this buffer, each read would be a system call.
pub const TLS_READ_AHEAD: usize = 64 << 10;

pub struct Socket {
    pub(super) tcp: TcpStream,
    /// Read from `tcp`, but not yet passed on.
    pub(super) unread: BytesMut,
    reading: Meter,
    writing: Meter,
    tasks: TaskGroup,
    account: Arc<MemoryAccount>,
    _permit: Permit,
    _grant: Option<DialGrant>,
}

impl Socket {
    /// The guest's side of a connection, on which bandwidth is counted.
    pub fn guest(tcp: TcpStream, flow: &Flow, permit: Permit) -> Self {
        Self::new(tcp, flow, permit, None, Some(&flow.sandbox))
    }

    pub fn upstream(tcp: TcpStream, flow: &Flow, permit: Permit, grant: DialGrant) -> Self {
        Self::new(tcp, flow, permit, Some(grant), None)
    }

    fn new(
        tcp: TcpStream,
        flow: &Flow,
        permit: Permit,
        grant: Option<DialGrant>,
        sandbox: Option<&Arc<Sandbox>>,
    ) -> Self {
        flow.account.add_socket(&tcp);
        Self {
            tcp,
            unread: BytesMut::new(),
            reading: Meter::new(sandbox.cloned()),
            writing: Meter::new(sandbox.cloned()),
            tasks: flow.tasks.clone(),
            account: flow.account.clone(),
            _permit: permit,
            _grant: grant,
        }
    }

    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    /// Adds to [`Self::unread`].
    pub async fn read_ahead(&mut self) -> io::Result<usize> {
        self.unread.reserve(READ_AHEAD);
        self.tcp.read_buf(&mut self.unread).await
    }

    /// Waits until the peer sends something or hangs up.
    pub async fn readable(&self) {
        _ = self.tcp.peek(&mut [0]).await;
    }

    pub async fn readable_within(&self, time: Duration) -> bool {
        timeout(time, self.readable()).await.is_ok()
    }

    /// Closes it so that the peer sees an error, not an orderly end.
    pub fn reset(self) {
        _ = self.tcp.set_zero_linger();
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.account.remove_socket(&self.tcp);
        // When a connection is no longer allowed, the bytes that the kernel still buffers must not
        // be sent.
        if self.tasks.is_cancelled() {
            _ = self.tcp.set_zero_linger();
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.reading.poll_ready(cx));
        let before = buffer.filled().len();
        if self.unread.is_empty() {
            ready!(Pin::new(&mut self.tcp).poll_read(cx, buffer))?;
        } else {
            let count = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..count]);
            self.unread.advance(count);
        }
        self.reading.charge(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.writing.poll_ready(cx));
        let tcp = Pin::new(&mut self.tcp);
        let count = ready!(match slices {
            // `send` goes straight to the socket, and `writev` by way of the file layer.
            [only] => tcp.poll_write(cx, only),
            _ => tcp.poll_write_vectored(cx, slices),
        })?;
        self.writing.charge(count);
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}

/// Delays one direction until the rate limit has covered its last transfer.
struct Meter {
    sandbox: Option<Arc<Sandbox>>,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Meter {
    /// A meter starts with the sandbox's current delay, or new connections would evade the limit.
    fn new(sandbox: Option<Arc<Sandbox>>) -> Self {
        let mut meter = Self { sandbox, pause: None };
        meter.charge(0);
        meter
    }

    fn charge(&mut self, bytes: usize) {
        let until = self.sandbox.as_ref().and_then(|sandbox| sandbox.bandwidth.charge(bytes));
        self.pause = until.map(|until| Box::pin(sleep_until(until)));
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.pause.as_mut().map_or(Poll::Ready(()), |pause| pause.as_mut().poll(cx))
    }
}
