//! The listener: accepts connections, limits their number, times out slow ones and shuts them down.

use std::{net::SocketAddr, pin::Pin, sync::Arc, time::Duration};

use axum::{Router, middleware};
use coppice_proto::Code;
use http::{Request, header::CONNECTION};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{Notify, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{either::Either, sync::CancellationToken};

use crate::{
    limits::{HTTP2_STREAMS, Limits},
    web::{ApiError, PeerInfo, wrap_request},
};

/// The most that a connection buffers in each direction. Only headers that fit in it can get a JSON
/// error.
const BUFFER_BYTES: u32 = 128 << 10;
/// The flow-control window of one HTTP/2 stream. The connection's window has room for every
/// stream's, so that a stalled upload blocks no other.
const STREAM_WINDOW: u32 = 256 << 10;
/// How many connections over the limit are served an error at once. Any more are simply closed.
const OVERLOAD_CONNECTIONS: usize = 64;
const LINGER: Duration = Duration::from_secs(5);
/// How long requests in flight get at shutdown. Streams that outlast it are cut, and their clients
/// reconnect.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// One type for both, so that hyper's HTTP/1 server is compiled once.
type Transport = Either<TcpStream, Box<TlsStream<TcpStream>>>;

struct Connection {
    router: Router,
    peer: PeerInfo,
    limits: Limits,
    shutdown: CancellationToken,
}

pub async fn run(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    api: Router,
    limits: Limits,
    shutdown: CancellationToken,
) {
    let tiers = [
        (Arc::new(Semaphore::new(limits.connections)), api),
        (Arc::new(Semaphore::new(OVERLOAD_CONNECTIONS)), overloaded(limits.connections)),
    ];

    let mut connections = JoinSet::new();
    while let Some((socket, address)) = shutdown.run_until_cancelled(accept(&listener)).await {
        while connections.try_join_next().is_some() {}
        let admitted = tiers.iter().find_map(|(permits, router)| {
            Some((Arc::clone(permits).try_acquire_owned().ok()?, router.clone()))
        });
        if let Some((permit, router)) = admitted {
            let peer = PeerInfo { address, secure: tls.is_some() };
            let connection = Connection { router, peer, limits, shutdown: shutdown.clone() };
            let served = connection.serve(socket, tls.clone());
            connections.spawn(async move {
                served.await;
                drop(permit);
            });
        }
    }
    drop(listener);
    let _ = timeout(SHUTDOWN_GRACE, connections.join_all()).await;
}

/// The router for connections over the limit, which refuses every request.
fn overloaded(limit: usize) -> Router {
    let error = Code::Unavailable
        .because(format!("this gateway has {limit} connections, which is its limit; try again"));
    Router::new()
        .fallback(|| async { ([(CONNECTION, "close")], ApiError::from(error)) })
        .layer(middleware::from_fn(wrap_request))
}

async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            // The usual cause is running out of file descriptors, which is temporary.
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        sleep(ACCEPT_RETRY).await;
    }
}

impl Connection {
    async fn serve(self, socket: TcpStream, tls: Option<TlsAcceptor>) {
        // This fails only on a connection that is already dead, as the first read will find.
        let _ = socket.set_nodelay(true);
        let Some(tls) = tls else { return self.http1(Either::Left(socket)).await };
        let handshake = timeout(self.limits.handshake_timeout, tls.accept(socket));
        match self.shutdown.run_until_cancelled(handshake).await {
            Some(Ok(Ok(stream))) if stream.get_ref().1.alpn_protocol() == Some(b"h2") => {
                Box::pin(self.http2(stream)).await;
            }
            Some(Ok(Ok(stream))) => Box::pin(self.http1(Either::Right(Box::new(stream)))).await,
            Some(Ok(Err(error))) => tracing::debug!(?self.peer, %error, "a handshake failed"),
            Some(Err(_)) | None => {}
        }
    }

    async fn http1(self, stream: Transport) {
        let Self { router, peer, limits, shutdown } = self;
        let router = TowerToHyperService::new(router);
        let service = service_fn(move |request| router.call(with_peer(peer, request)));
        let mut connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits.header_timeout)
            .max_buf_size(BUFFER_BYTES as usize)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        let outcome = match shutdown.run_until_cancelled(&mut connection).await {
            Some(outcome) => outcome,
            None => {
                Pin::new(&mut connection).graceful_shutdown();
                (&mut connection).await
            }
        };
        // After an upgrade, the handler owns the stream.
        let Some(stream) = connection.into_parts().map(|it| it.io.into_inner()) else { return };
        match outcome {
            // A response's body failed. An HTTP/1.0 client would take a clean close for the body's
            // end, so the connection is reset.
            Err(error) if error.is_user() => drop(socket_of(&stream).set_zero_linger()),
            Err(error) if error.is_timeout() => {}
            _ => drop(shutdown.run_until_cancelled(timeout(LINGER, drain(stream))).await),
        }
    }

    async fn http2(self, stream: TlsStream<TcpStream>) {
        let Self { router, peer, limits, shutdown } = self;
        let (router, request_seen) = (TowerToHyperService::new(router), Notify::new());
        let service = service_fn(|request| {
            request_seen.notify_one();
            router.call(with_peer(peer, request))
        });
        let mut connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(limits.header_timeout)
            .max_concurrent_streams(HTTP2_STREAMS)
            .max_header_list_size(BUFFER_BYTES)
            .max_send_buf_size(BUFFER_BYTES as usize)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(HTTP2_STREAMS * STREAM_WINDOW)
            .serve_connection(TokioIo::new(stream), service);
        let mut used = false;
        loop {
            tokio::select! {
                _ = &mut connection => return,
                () = request_seen.notified() => used = true,
                () = sleep(limits.header_timeout) => break,
                () = shutdown.cancelled() => break,
            }
        }
        // Open streams are allowed to finish. A client that never sent a request may never
        // acknowledge a shutdown either, so it is just dropped.
        if used {
            Pin::new(&mut connection).graceful_shutdown();
            let _ = connection.await;
        }
    }
}

fn socket_of(stream: &Transport) -> &TcpStream {
    match stream {
        Either::Left(socket) => socket,
        Either::Right(tls) => tls.get_ref().0,
    }
}

fn with_peer(peer: PeerInfo, mut request: Request<Incoming>) -> Request<Incoming> {
    request.extensions_mut().insert(peer);
    request
}

/// Closing a socket that has unread data resets it, and a client that is still uploading would
/// then see the reset in place of our refusal.
async fn drain(mut stream: Transport) -> std::io::Result<u64> {
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}
