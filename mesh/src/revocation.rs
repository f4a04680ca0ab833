//! Revoked nodes.
//!
//! A revocation names a node and a time. It covers every join token made for that node until then,
//! and every certificate that descends from one, however often it has been renewed.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
};

use coppice_proto::{
    Code, Result,
    cluster::{Revocation, Revocations},
};
use futures::{
    FutureExt,
    future::{BoxFuture, Fuse, FusedFuture},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::watch,
};

use crate::Node;

/// The revocations that this node has heard of. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct RevocationList(watch::Sender<Vec<Revocation>>);

impl RevocationList {
    pub fn replace(&self, all: &Revocations) {
        self.0.send_replace(all.items.clone());
    }

    pub(crate) fn check(&self, node: &Node) -> Result<()> {
        node.check_unrevoked(&self.0.borrow())
    }

    /// Returns once the node is revoked.
    pub(crate) async fn covers(&self, node: &Node) {
        // This cannot fail, because `self` holds the sender.
        _ = self.0.subscribe().wait_for(|all| node.check_unrevoked(all).is_err()).await;
    }
}

impl Node {
    pub fn check_unrevoked(&self, revocations: &[Revocation]) -> Result<()> {
        let covers = |it: &Revocation| {
            it.name == self.name
                && it.role == self.role.name()
                && self.admitted_unix_ms <= it.until_unix_ms
        };
        if revocations.iter().any(covers) {
            return Err(Code::Unauthorized.because(format!(
                "{self} was revoked or declared lost; it can join again with a new token"
            )));
        }
        Ok(())
    }
}

/// A connection to another node, which breaks once that node is revoked.
pub(crate) struct RevocableStream<S> {
    stream: S,
    revoked: Fuse<BoxFuture<'static, ()>>,
}

impl<S> RevocableStream<S> {
    pub fn new(stream: S, node: Node, list: RevocationList) -> Self {
        Self { stream, revoked: async move { list.covers(&node).await }.boxed().fuse() }
    }
}

/// HTTP/2 is always reading, so only reads need to notice.
impl<S: AsyncRead + Unpin> AsyncRead for RevocableStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.revoked.is_terminated() || self.revoked.poll_unpin(cx).is_ready() {
            return Poll::Ready(Err(io::Error::other("the node was revoked")));
        }
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for RevocableStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
