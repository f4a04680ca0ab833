//! The gRPC server, and its connections to the host.

use std::{
    collections::HashSet,
    io::{self, IoSlice},
    os::fd::{AsRawFd, BorrowedFd, RawFd},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use anyhow::{Context as _, Result};
use coppice_proto::{
    agent::{
        control_server::ControlServer, layers_server::LayersServer,
        workspace_server::WorkspaceServer,
    },
    limits::AGENT_MESSAGE_BYTES,
};
use nix::sys::socket::{Shutdown, setsockopt, shutdown, sockopt::Linger};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_stream::{StreamExt, wrappers::TcpListenerStream};
use tonic::transport::{Server, server::Connected};

use crate::{
    commands::Commands, control::ControlService, init::Listeners, layers, volumes::Volumes,
    workspace::WorkspaceService,
};

/// What the host may send on one stream ahead of its reader.
const STREAM_WINDOW: u32 = 256 << 10;
/// Well above the limit on open calls, so that a call past it is refused and not queued.
const STREAMS: u32 = 1024;

pub async fn serve(listeners: Listeners, commands: Arc<Commands>) -> Result<()> {
    let connections = Arc::<Connections>::default();
    let (listener, volumes) = (listeners.calls, Arc::new(Volumes::new(listeners.volumes)));
    let control = ControlService::new(commands.clone(), connections.clone(), volumes.clone())
        .context("cannot open the random generator or the root folder")?;
    let workspace = WorkspaceServer::new(WorkspaceService::new(commands, volumes))
        .max_decoding_message_size(AGENT_MESSAGE_BYTES)
        .max_encoding_message_size(AGENT_MESSAGE_BYTES);
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        // Room for every stream's window, so that stalled streams cannot hold up the rest.
        .initial_connection_window_size(STREAM_WINDOW * STREAMS)
        .max_concurrent_streams(STREAMS)
        .max_frame_size(STREAM_WINDOW / 2)
        // The host cancels calls in bursts, and that must not cost it the connection.
        .http2_max_pending_accept_reset_streams(Some(STREAMS as usize))
        .add_service(ControlServer::new(control))
        .add_service(workspace)
        .add_service(LayersServer::new(layers::Service))
        .serve_with_incoming(TcpListenerStream::new(listener).map(|new| connections.admit(new?)))
        .await
        .context("the agent's server failed")
}

/// The connections that are open.
#[derive(Default)]
pub struct Connections(Mutex<HashSet<ConnectionId>>);

/// A request extension that identifies the connection that the request came on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionId(RawFd);

impl Connections {
    fn admit(self: &Arc<Self>, stream: TcpStream) -> io::Result<Connection> {
        stream.set_nodelay(true)?;
        let connection = Connection { stream, all: self.clone() };
        self.0.lock().insert(connection.connect_info());
        Ok(connection)
    }

    /// Ends every other connection, and with it the calls that it carries.
    pub fn keep_only(&self, kept: ConnectionId) {
        for &ConnectionId(fd) in self.0.lock().iter().filter(|&&id| id != kept) {
            // SAFETY: a connection leaves the set, which is locked, before its socket closes.
            let socket = unsafe { BorrowedFd::borrow_raw(fd) };
            // The peer is gone, so discard what is unsent. Both calls fail only on a dead socket.
            let _ = setsockopt(&socket, Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
            let _ = shutdown(fd, Shutdown::Both);
        }
    }
}

struct Connection {
    stream: TcpStream,
    all: Arc<Connections>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.connect_info());
    }
}

impl Connected for Connection {
    type ConnectInfo = ConnectionId;

    fn connect_info(&self) -> ConnectionId {
        ConnectionId(self.stream.as_raw_fd())
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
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
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
