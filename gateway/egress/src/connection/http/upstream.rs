//! The connections to servers that one guest connection has. They are never shared with another.

use coppice_proto::network::Host;
use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    time::timeout,
};

use super::{HTTP_BUFFER_BYTES, MAX_HEAD, Version};
use crate::{
    connection::{
        dial::dial,
        flow::Flow,
        socket::{Socket, TLS_READ_AHEAD},
    },
    refusal::Refusal,
    sandbox::{Protocol, Route},
};

/// The windows are larger than on the guest's side, since a server is further away.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 2 << 20;

pub struct Upstreams {
    guest: Version,
    /// The connections for the route that was used last.
    pool: Mutex<Option<Pool>>,
    /// Held while a dial may yield an HTTP/2 connection, which all who wait can share.
    dialling: tokio::sync::Mutex<()>,
}

struct Pool {
    route: Route,
    /// Some may still be busy with a body.
    serial: Vec<http1::SendRequest<Incoming>>,
    shared: Option<http2::SendRequest<Incoming>>,
    http1_only: bool,
}

pub struct Upstream {
    sender: Sender,
    reused: bool,
}

enum Sender {
    One(http1::SendRequest<Incoming>),
    Two(http2::SendRequest<Incoming>),
}

impl Upstreams {
    pub fn new(guest: Version) -> Self {
        Self { guest, pool: Mutex::default(), dialling: tokio::sync::Mutex::default() }
    }

    pub async fn take(&self, flow: &Flow, route: &Route) -> Result<Upstream, Refusal> {
        if let Some(upstream) = self.reuse(route).await {
            return Ok(upstream);
        }
        let dial_lock = self.dialling.lock().await;
        if let Some(upstream) = self.reuse(route).await {
            return Ok(upstream);
        }
        let _dial_lock = self.with_pool(route, |pool| !pool.http1_only).then_some(dial_lock);
        let sender = Box::pin(connect(flow, route, self.guest)).await?;
        self.with_pool(route, |pool| match &sender {
            Sender::One(_) => pool.http1_only = true,
            Sender::Two(sender) => pool.shared = Some(sender.clone()),
        });
        Ok(Upstream { sender, reused: false })
    }

    pub fn put_back(&self, route: &Route, upstream: Upstream) {
        if let Sender::One(sender) = upstream.sender {
            self.with_pool(route, |pool| pool.serial.push(sender));
        }
    }

    async fn reuse(&self, route: &Route) -> Option<Upstream> {
        let mut sender = self.with_pool(route, |pool| {
            if let Some(shared) = pool.shared.as_ref().filter(|shared| !shared.is_closed()) {
                return Some(Sender::Two(shared.clone()));
            }
            pool.serial.retain(|sender| !sender.is_closed());
            // An HTTP/1 guest has had its last answer, so that connection is about to be free.
            let is_free = |it: &http1::SendRequest<_>| self.guest == Version::One || it.is_ready();
            let index = pool.serial.iter().position(is_free)?;
            Some(Sender::One(pool.serial.swap_remove(index)))
        })?;
        if let Sender::One(sender) = &mut sender {
            sender.ready().await.ok()?;
        }
        Some(Upstream { sender, reused: true })
    }

    fn with_pool<T>(&self, route: &Route, work: impl FnOnce(&mut Pool) -> T) -> T {
        let mut pool = self.pool.lock();
        pool.take_if(|pool| pool.route != *route);
        work(pool.get_or_insert_with(|| Pool {
            route: route.clone(),
            serial: Vec::new(),
            shared: None,
            http1_only: false,
        }))
    }
}

impl Upstream {
    pub fn version(&self) -> Version {
        match self.sender {
            Sender::One(_) => Version::One,
            Sender::Two(_) => Version::Two,
        }
    }

    pub fn is_reused(&self) -> bool {
        self.reused
    }

    pub async fn send(
        &mut self,
        request: Request<Incoming>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Incoming>>> {
        match &mut self.sender {
            Sender::One(sender) => sender.try_send_request(request).await,
            Sender::Two(sender) => sender.try_send_request(request).await,
        }
    }
}

async fn connect(flow: &Flow, route: &Route, guest: Version) -> Result<Sender, Refusal> {
    let (socket, rule) = dial(flow, route).await?;
    let sender = async {
        match route.protocol {
            Protocol::Https => secure(flow, socket, &route.host, guest).await,
            _ => handshake(flow, socket, guest).await,
        }
    };
    let sender = timeout(flow.sandbox.gateway.handshake_time, sender).await;
    let sender =
        sender.map_err(|_| Refusal::Failed("the server's handshake took too long".into()))??;
    flow.log_allowed(route, rule);
    Ok(sender)
}

/// HTTP/2 is offered only for a guest that speaks it, since it cannot carry an upgrade.
async fn secure(
    flow: &Flow,
    socket: Socket,
    host: &Host,
    guest: Version,
) -> Result<Sender, Refusal> {
    let name =
        ServerName::try_from(host.to_string()).map_err(Refusal::failed("naming it in TLS"))?;
    let protocols = match guest {
        Version::One => vec![b"http/1.1".to_vec()],
        Version::Two => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
    };
    let socket = BufReader::with_capacity(TLS_READ_AHEAD, socket);
    let tls = flow.sandbox.tls().with_alpn(protocols).connect(name, socket).await;
    let tls = tls.map_err(Refusal::failed("TLS with the server failed"))?;
    let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    handshake(flow, tls, if is_http2 { Version::Two } else { Version::One }).await
}

async fn handshake(
    flow: &Flow,
    server: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    version: Version,
) -> Result<Sender, Refusal> {
    let (server, failed) = (TokioIo::new(server), Refusal::failed("starting HTTP"));
    match version {
        Version::One => {
            let mut client = http1::Builder::new();
            client
                .preserve_header_case(true)
                .title_case_headers(true)
                .max_buf_size(HTTP_BUFFER_BYTES);
            let (sender, connection) = client.handshake(server).await.map_err(failed)?;
            flow.jobs.add(connection.with_upgrades());
            Ok(Sender::One(sender))
        }
        Version::Two => {
            let mut client = http2::Builder::new(flow.jobs.clone());
            client.initial_stream_window_size(STREAM_WINDOW).max_header_list_size(MAX_HEAD);
            client
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_send_buf_size(HTTP_BUFFER_BYTES);
            let (sender, connection) = client.handshake(server).await.map_err(failed)?;
            flow.jobs.add(connection);
            Ok(Sender::Two(sender))
        }
    }
}
