//! Connecting to other nodes.

use std::{error::Error as _, fmt, io, iter, sync::Arc, time::Duration};

use coppice_proto::{Code, Result};
use http::uri::Authority;
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{ConnectError, Status, transport::Endpoint};
use tower::{ServiceExt, service_fn};

use crate::{
    Identity, Link, Node, RevocationList, Role,
    identity::{Certificate, host_name},
    revocation::RevocableStream,
    unsent,
};

/// The most data that one stream can buffer when its reader stalls.
pub(crate) const STREAM_WINDOW: u32 = 256 << 10;
/// The largest window that HTTP/2 allows, so that one stalled stream cannot block the others. The
/// window reserves no memory.
pub(crate) const CONNECTION_WINDOW: u32 = u32::MAX >> 1;

/// The node whose certificate the server must present.
#[derive(Clone, Copy, Debug)]
pub enum Callee<'a> {
    AnyScheduler,
    Scheduler(&'a str),
    Worker(&'a str),
}

impl Callee<'_> {
    pub(crate) fn server_name(self) -> Result<ServerName<'static>> {
        let host = match self {
            Self::AnyScheduler => host_name(Role::Scheduler, None),
            Self::Scheduler(name) => host_name(Role::Scheduler, Some(name)),
            Self::Worker(name) => host_name(Role::Worker, Some(name)),
        };
        host.try_into().map_err(|_| Code::InvalidRequest.because(format!("{self:?} names no node")))
    }

    /// The timeout for connecting and for a ping. Streams have no deadline, so only a ping ends a
    /// stream to a machine that has vanished. A scheduler's timeout is shorter, because the caller
    /// can try another scheduler.
    fn timeout(self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Worker(_)) { 15 } else { 4 })
    }
}

type Dial = dyn Fn(&str, Callee) -> Result<Link> + Send + Sync;

/// Creates links. The default dialer has no certificate, and reaches only Unix sockets.
#[derive(Clone)]
pub struct Dialer {
    dial: Arc<Dial>,
    revoked: RevocationList,
    node: Option<Node>,
}

impl Dialer {
    pub fn secure(identity: &Identity) -> Self {
        let dialer = Self::with_tls(Some(identity.client_config()), identity.revoked.clone());
        Self { node: Some(identity.node()), ..dialer }
    }

    /// Creates links with a custom transport, as the simulation does.
    pub fn new(dial: impl Fn(&str, Callee) -> Result<Link> + Send + Sync + 'static) -> Self {
        Self { dial: Arc::new(dial), revoked: RevocationList::default(), node: None }
    }

    pub(crate) fn with_tls(tls: Option<Arc<ClientConfig>>, revoked: RevocationList) -> Self {
        let refused = revoked.clone();
        let dial =
            move |endpoint: &str, callee: Callee| link(endpoint, callee, tls.clone(), &refused);
        Self { dial: Arc::new(dial), revoked, node: None }
    }

    /// The node whose certificate it shows, if it has one.
    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref()
    }

    /// The nodes that this node neither calls nor answers.
    pub fn revoked(&self) -> &RevocationList {
        &self.revoked
    }

    /// The link connects on first use, and reconnects after a failure.
    pub fn link(&self, endpoint: &str, callee: Callee) -> Result<Link> {
        (self.dial)(endpoint, callee)
    }
}

impl Default for Dialer {
    fn default() -> Self {
        Self::with_tls(None, RevocationList::default())
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Dialer(..)")
    }
}

/// Checks that `address` has the form `HOST:PORT`.
pub fn check_address(address: &str) -> Result<()> {
    let whole = |it: Authority| !it.host().is_empty() && it.port_u16().is_some_and(|it| it > 0);
    if !address.contains('@') && address.parse().is_ok_and(whole) {
        return Ok(());
    }
    Err(Code::InvalidRequest
        .because(format!("{address:.200?} is no address; write HOST:PORT, as in 10.0.0.1:7870")))
}

fn link(
    endpoint: &str,
    callee: Callee,
    tls: Option<Arc<ClientConfig>>,
    revoked: &RevocationList,
) -> Result<Link> {
    let configured = |uri: String| {
        let invalid = |error| Code::InvalidRequest.because(format!("{endpoint:?}: {error}"));
        Endpoint::from_shared(uri).map_err(invalid).map(|it| configure(it, callee.timeout()))
    };
    let channel = if endpoint.starts_with("unix:") {
        configured(endpoint.to_owned())?.connect_lazy()
    } else {
        check_address(endpoint)?;
        let tls = tls.ok_or_else(|| {
            Code::InvalidRequest.because(format!("this node has no certificate for {endpoint}"))
        })?;
        let (address, name) = (endpoint.to_owned(), callee.server_name()?);
        let revoked = revoked.clone();
        configured(format!("http://{endpoint}"))?.connect_with_connector_lazy(service_fn(
            move |_| {
                let (tls, address, name) = (tls.clone(), address.clone(), name.clone());
                let revoked = revoked.clone();
                async move {
                    let stream = connect(tls, &address, name).await?;
                    let shown = Certificate::of_peer(stream.get_ref().1);
                    let node = shown
                        .ok_or_else(|| io::Error::other("its certificate names no node"))?
                        .node;
                    revoked.check(&node).map_err(io::Error::other)?;
                    io::Result::Ok(TokioIo::new(RevocableStream::new(stream, node, revoked)))
                }
            },
        ))
    };
    let endpoint: Arc<str> = endpoint.into();
    Ok(Link::new(channel.map_err(move |error| to_status(&endpoint, error))))
}

fn configure(endpoint: Endpoint, timeout: Duration) -> Endpoint {
    endpoint
        .connect_timeout(timeout)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        // Clients often cancel calls, and frames already in flight then arrive on reset streams.
        // Those must not count towards closing the connection.
        .http2_max_local_error_reset_streams(None)
        .http2_keep_alive_interval(timeout / 2)
        .keep_alive_timeout(timeout)
}

pub(crate) async fn connect(
    tls: Arc<ClientConfig>,
    address: &str,
    name: ServerName<'static>,
) -> io::Result<TlsStream<TcpStream>> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    TlsConnector::from(tls).connect(name, socket).await
}

fn to_status(endpoint: &str, error: tonic::transport::Error) -> Status {
    let causes = || iter::successors(error.source(), |&cause| cause.source());
    let root = causes().last().map_or_else(|| error.to_string(), ToString::to_string);
    if causes().any(|cause| cause.is::<ConnectError>()) {
        unsent(format!("cannot reach {endpoint}: {root}"))
    } else {
        Status::unavailable(format!("lost the connection to {endpoint}: {root}"))
    }
}
