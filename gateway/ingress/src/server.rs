//! Connections: how many there are, how long they may dawdle, and how they end.

use std::{pin::pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{limits::Limits, native};

/// The most that a connection buffers each way, and so the largest head that gets a JSON answer.
const BUFFER_BYTES: usize = 128 << 10;
/// Connections past the limit that are told so at once. Any more are closed without a word.
const REFUSALS: usize = 64;
const LINGER: Duration = Duration::from_secs(5);
/// For requests under way at shutdown. Streams that outlast it are cut, and their clients reconnect.
const GRACE: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub async fn run(listener: TcpListener, api: Router, limits: Limits, shutdown: CancellationToken) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits.head_time).max_buf_size(BUFFER_BYTES);
    let tiers = [
        (Arc::new(Semaphore::new(limits.connections)), api),
        (Arc::new(Semaphore::new(REFUSALS)), native::overloaded(limits.connections)),
    ];

    let mut connections = JoinSet::new();
    while let Some(socket) = shutdown.run_until_cancelled(accept(&listener)).await {
        while connections.try_join_next().is_some() {}
        let admitted = tiers.iter().find_map(|(places, router)| {
            Some((Arc::clone(places).try_acquire_owned().ok()?, router.clone()))
        });
        if let Some((place, router)) = admitted {
            let served = serve(socket, http.clone(), router, shutdown.clone());
            connections.spawn(async move {
                served.await;
                drop(place);
            });
        }
    }
    drop(listener);
    let _ = timeout(GRACE, connections.join_all()).await;
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            // Most often the process is out of file descriptors, which passes.
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        sleep(ACCEPT_RETRY).await;
    }
}

async fn serve(
    mut socket: TcpStream,
    http: http1::Builder,
    router: Router,
    shutdown: CancellationToken,
) {
    // This fails only on a connection that is already dead, as the first read will find.
    let _ = socket.set_nodelay(true);
    let outcome = {
        let service = TowerToHyperService::new(router);
        let mut connection = pin!(http.serve_connection(TokioIo::new(&mut socket), service));
        match shutdown.run_until_cancelled(connection.as_mut()).await {
            Some(outcome) => outcome,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    match outcome {
        // A response's body failed. To an HTTP/1.0 client, only a reset differs from its end.
        Err(error) if error.is_user() => drop(socket.set_zero_linger()),
        Err(error) if error.is_timeout() => {}
        _ => drop(shutdown.run_until_cancelled(timeout(LINGER, drain(&mut socket))).await),
    }
}

/// Closing a socket that has unread data resets it, and a client that is still uploading would
/// then see the reset in place of our refusal.
async fn drain(socket: &mut TcpStream) -> std::io::Result<u64> {
    socket.shutdown().await?;
    tokio::io::copy(socket, &mut tokio::io::sink()).await
}
