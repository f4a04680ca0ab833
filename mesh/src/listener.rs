//! Accepting other nodes.

use std::{convert::Infallible, io, pin::pin, time::Duration};

use futures::future::{BoxFuture, Either, ready};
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

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A frozen or partitioned peer never closes its connection, so the server pings it.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// How long open calls may take to finish at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);
/// A caller without a certificate only needs to make one small call, so its connection is short.
const ANONYMOUS_TIMEOUT: Duration = Duration::from_secs(30);
const ANONYMOUS_MAX_STREAMS: u32 = 2;
/// An accept usually fails for lack of file descriptors, so the listener waits for some to close.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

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

    /// Serves until `stop` is cancelled, then gives open calls a second to finish. Each request
    /// carries its [`Peer`]. A call from a revoked node, or one that the peer's role may not make,
    /// is refused before it reaches `routes`.
    pub fn serve(self, routes: Routes, stop: CancellationToken) -> BoxFuture<'static, ()> {
        // Boxed, the HTTP/2 and TLS servers are compiled here and not in each role's crate.
        Box::pin(self.accept_loop(routes, stop))
    }

    async fn accept_loop(self, routes: Routes, stop: CancellationToken) {
        let server =
            Server { routes: routes.prepare(), stop: stop.clone(), revoked: self.revoked.clone() };
        let mut connections = JoinSet::new();
        while let Some(accepted) =
            stop.run_until_cancelled(self.accept(server.clone(), &mut connections)).await
        {
            while connections.try_join_next().is_some() {}
            if let Err(error) = accepted {
                tracing::warn!("accepting a connection: {error}");
                sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
        drop(self);
        _ = timeout(SHUTDOWN_GRACE, async { while connections.join_next().await.is_some() {} })
            .await;
    }

    async fn accept(&self, server: Server, connections: &mut JoinSet<()>) -> io::Result<()> {
        match &self.socket {
            Socket::Local(listener) => {
                connections.spawn(server.serve_http2(listener.accept().await?.0, Peer::Local))
            }
            Socket::Secure(listener, tls) => {
                connections.spawn(server.serve_tls(listener.accept().await?.0, tls.clone()))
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
    async fn serve_tls(self, socket: TcpStream, tls: TlsAcceptor) {
        _ = socket.set_nodelay(true);
        let from = socket.peer_addr().ok();
        let stream = match timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return tracing::debug!(?from, "a handshake failed: {error}"),
            Err(_) => return,
        };
        let Some(Certificate { node, .. }) = Certificate::of_peer(stream.get_ref().1) else {
            _ = timeout(ANONYMOUS_TIMEOUT, self.serve_http2(stream, Peer::Anonymous)).await;
            return;
        };
        let revoked = self.revoked.clone();
        let served = self.serve_http2(stream, Peer::Node(node.clone()));
        if revoked.check(&node).is_err() {
            // A revoked node stays connected long enough to learn why it is refused, so that a
            // worker stops its VMs.
            _ = timeout(ANONYMOUS_TIMEOUT, served).await;
            return;
        }
        // Dropping the connection ends the streams that the node had open.
        tokio::select! {
            () = served => {}
            () = revoked.covers(&node) => {}
        }
    }

    async fn serve_http2(self, stream: impl AsyncRead + AsyncWrite + Unpin + 'static, peer: Peer) {
        let Self { routes, stop, revoked } = self;
        let streams = (peer == Peer::Anonymous).then_some(ANONYMOUS_MAX_STREAMS);
        let answer = service_fn(move |mut request: Request<Incoming>| {
            let unrevoked = match &peer {
                Peer::Node(node) => revoked.check(node),
                Peer::Local | Peer::Anonymous => Ok(()),
            };
            if let Err(refusal) = unrevoked.and_then(|()| peer.admit(request.uri().path())) {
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
                .keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(PING_TIMEOUT)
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
