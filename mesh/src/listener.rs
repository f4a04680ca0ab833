//! Accepting other nodes.

use std::{convert::Infallible, io, pin::pin, time::Duration};

use futures::future::{Either, ready};
use http::Request;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use crate::{
    Identity, Peer, RevocationList,
    dialer::{CONNECTION_WINDOW, STREAM_WINDOW},
    identity::Certificate,
};

const HANDSHAKE: Duration = Duration::from_secs(10);
/// A peer that is frozen or cut off closes nothing, so it is pinged.
const PING_EVERY: Duration = Duration::from_secs(5);
const PING_PATIENCE: Duration = Duration::from_secs(20);
/// How long peers have to take their last answers.
const FAREWELL: Duration = Duration::from_secs(1);
/// A caller with no certificate has one small call to make.
const STRANGERS_STAY: Duration = Duration::from_secs(30);
const STRANGERS_STREAMS: u32 = 2;
/// Lets descriptors come free, where the lack of them is why an accept failed.
const AFTER_FAILURE: Duration = Duration::from_millis(100);

pub struct Listener {
    socket: Socket,
    revoked: RevocationList,
}

enum Socket {
    Local(UnixListener),
    Secure(TcpListener, TlsAcceptor),
}

impl From<UnixListener> for Listener {
    fn from(listener: UnixListener) -> Self {
        Self { socket: Socket::Local(listener), revoked: RevocationList::default() }
    }
}

impl Listener {
    pub fn secure(listener: TcpListener, identity: &Identity) -> Self {
        let socket = Socket::Secure(listener, identity.server_config().into());
        Self { socket, revoked: identity.revoked.clone() }
    }

    /// Serves until `stop`, and then gives open calls a second to end. Each call carries its
    /// [`Peer`], and one that is not for the peer's role, or is a revoked node's, never reaches
    /// `routes`.
    pub async fn serve(self, routes: Routes, stop: CancellationToken) {
        let server =
            Server { routes: routes.prepare(), stop: stop.clone(), revoked: self.revoked.clone() };
        let mut connections = JoinSet::new();
        while let Some(accepted) =
            stop.run_until_cancelled(self.accept(server.clone(), &mut connections)).await
        {
            while connections.try_join_next().is_some() {}
            if let Err(error) = accepted {
                tracing::warn!("accepting a connection: {error}");
                sleep(AFTER_FAILURE).await;
            }
        }
        drop(self);
        _ = timeout(FAREWELL, async { while connections.join_next().await.is_some() {} }).await;
    }

    async fn accept(&self, server: Server, connections: &mut JoinSet<()>) -> io::Result<()> {
        match &self.socket {
            Socket::Local(listener) => {
                connections.spawn(server.converse(listener.accept().await?.0, Peer::Local))
            }
            Socket::Secure(listener, tls) => {
                connections.spawn(server.greet(listener.accept().await?.0, tls.clone()))
            }
        };
        Ok(())
    }
}

#[derive(Clone)]
struct Server {
    routes: Routes,
    stop: CancellationToken,
    revoked: RevocationList,
}

impl Server {
    async fn greet(self, socket: TcpStream, tls: TlsAcceptor) {
        _ = socket.set_nodelay(true);
        let from = socket.peer_addr().ok();
        let stream = match timeout(HANDSHAKE, tls.accept(socket)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return tracing::debug!(?from, "a handshake failed: {error}"),
            Err(_) => return,
        };
        let Some(Certificate { node, .. }) = Certificate::shown_by(stream.get_ref().1) else {
            _ = timeout(STRANGERS_STAY, self.converse(stream, Peer::Stranger)).await;
            return;
        };
        let revoked = self.revoked.clone();
        let served = self.converse(stream, Peer::Node(node.clone()));
        if revoked.check(&node).is_err() {
            // It stays long enough to hear why it is refused, so that a worker ends its VMs.
            _ = timeout(STRANGERS_STAY, served).await;
            return;
        }
        // Dropping the connection ends the streams that the node had open.
        tokio::select! {
            () = served => {}
            () = revoked.covers(&node) => {}
        }
    }

    async fn converse(self, stream: impl AsyncRead + AsyncWrite + Unpin + 'static, peer: Peer) {
        let Self { routes, stop, revoked } = self;
        let streams = (peer == Peer::Stranger).then_some(STRANGERS_STREAMS);
        let answer = service_fn(move |mut request: Request<Incoming>| {
            let standing = match &peer {
                Peer::Node(node) => revoked.check(node),
                Peer::Local | Peer::Stranger => Ok(()),
            };
            if let Err(refusal) = standing.and_then(|()| peer.admit(request.uri().path())) {
                return Either::Left(ready(Ok::<_, Infallible>(Status::from(refusal).into_http())));
            }
            // A gRPC handler has no other way to learn its own name.
            let uri = request.uri().clone();
            request.extensions_mut().insert(uri);
            request.extensions_mut().insert(peer.clone());
            Either::Right(routes.clone().oneshot(request.map(Body::new)))
        });
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .keep_alive_interval(PING_EVERY)
                .keep_alive_timeout(PING_PATIENCE)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_concurrent_streams(streams)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(stream), answer)
        );
        if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }
}
