//! An HTTP client for URLs that tenants choose, which reaches only what a guest could.
//!
//! The client resolves a name itself, checks each address just before it dials it, and asks the
//! proxy for that same address. So a name that changes its answer gains nothing. It follows no
//! redirect, and reads no proxy from the environment.

use std::{
    error::Error,
    fmt, io, iter,
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::network::{Host, IpNet, ProxyLogin};
use futures::future::BoxFuture;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper::body::{Body, Incoming};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::OnceCell,
    task::spawn_blocking,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;

use crate::{
    config::OutboundConfig,
    gateway::{Outbound, trust},
    refusal::Refusal,
    tcp::CONNECT_TIMEOUT,
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const IDLE_CONNECTIONS_PER_HOST: usize = 64;

type BoxError = Box<dyn Error + Send + Sync>;

/// Speaks HTTP/1.1, with or without TLS. Clones share their rules and their idle connections.
#[derive(Clone)]
pub struct HttpClient {
    connector: Connector,
    pool: Client<Connector, UnsyncBoxBody<Bytes, BoxError>>,
}

/// A tenant may read the message, which holds no address that the client looked up.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct HttpError(Refusal);

impl HttpError {
    /// Whether the rules forbid the URL. Otherwise it was allowed and failed, or could not be
    /// checked.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self.0,
            Refusal::ReservedAddress(_) | Refusal::InternalZone | Refusal::Malformed(_)
        )
    }
}

impl HttpClient {
    /// Fails if the file of CAs cannot be used.
    pub fn new(config: &OutboundConfig) -> crate::Result<Self> {
        let trust = config.upstream_ca.as_deref().map(|file| trust::load(Some(file)));
        Ok(Self::with_tls(config, trust.transpose()?.map(|trust| Arc::new(trust).into())))
    }

    fn with_tls(config: &OutboundConfig, tls: Option<TlsConnector>) -> Self {
        let (outbound, tls) = (Arc::new(Outbound::new(config)), Arc::new(OnceCell::new_with(tls)));
        let connector = Connector { outbound, tls };
        let pool = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(IDLE_CONNECTIONS_PER_HOST)
            .build(connector.clone());
        Self { connector, pool }
    }

    /// Replaces the addresses of the fleet's nodes, which are refused even where they are public.
    pub fn set_fleet(&self, ranges: Vec<IpNet>) {
        self.connector.outbound.address_filter.set_fleet(ranges);
    }

    /// Replaces the login for the upstream proxy, if there is one.
    pub fn set_proxy_login(&self, login: Option<ProxyLogin>) {
        if let Some(proxy) = &self.connector.outbound.proxy {
            proxy.set_login(login);
        }
    }

    /// Tells whether a request to this URL would be allowed now, and connects to nothing.
    pub async fn check(&self, uri: &Uri) -> Result<(), HttpError> {
        let target = Target::of(uri).map_err(HttpError)?;
        self.connector.allowed_addresses(&target).await.map(drop).map_err(HttpError)
    }

    /// Takes a request with an absolute URL, and returns once the response's head has come. The
    /// caller limits the time of both.
    pub async fn send<B>(&self, request: Request<B>) -> Result<Response<Incoming>, HttpError>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
        self.pool.request(request).await.map_err(|error| {
            let error: &(dyn Error + 'static) = &error;
            let cause = iter::successors(Some(error), |&it| it.source()).last().unwrap_or(error);
            let refusal = cause.downcast_ref::<Refusal>().cloned();
            HttpError(refusal.unwrap_or_else(|| Refusal::Failed(cause.to_string())))
        })
    }
}

/// Reaches only public addresses, with no proxy.
impl Default for HttpClient {
    fn default() -> Self {
        Self::with_tls(&OutboundConfig::default(), None)
    }
}

impl fmt::Debug for HttpClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpClient").finish_non_exhaustive()
    }
}

struct Target {
    host: Host,
    port: u16,
    uses_tls: bool,
}

impl Target {
    fn of(uri: &Uri) -> Result<Self, Refusal> {
        let (uses_tls, default_port) = match uri.scheme_str() {
            Some("https") => (true, 443),
            Some("http") => (false, 80),
            _ => return Err(Refusal::Malformed("it must begin with https:// or http://")),
        };
        let authority = uri.authority().map_or("", |it| it.as_str());
        if authority.contains('@') {
            return Err(Refusal::Malformed("it may not hold a user name or a password"));
        }
        let (host, port) = Host::parse_with_port(authority)
            .ok_or(Refusal::Malformed("its host or its port is not valid"))?;
        Ok(Self { host, port: port.unwrap_or(default_port), uses_tls })
    }
}

#[derive(Clone)]
struct Connector {
    outbound: Arc<Outbound>,
    /// Reading the host's CAs is slow, so a node that makes no request does not read them.
    tls: Arc<OnceCell<TlsConnector>>,
}

impl Connector {
    /// Never returns an empty list. `None` in it asks the proxy for the name.
    async fn allowed_addresses(&self, target: &Target) -> Result<Vec<Option<IpAddr>>, Refusal> {
        let (mut allowed, mut refusal) = (Vec::new(), None);
        for address in self.outbound.addresses_to_dial(&target.host, target.port).await? {
            if let Some(address) = address
                && let Err(why) = self.outbound.check_address(address, target.port).await
            {
                refusal = Some(why);
            } else {
                allowed.push(address);
            }
        }
        if allowed.is_empty() { Err(refusal.unwrap_or_else(no_address)) } else { Ok(allowed) }
    }

    async fn dial(&self, target: &Target) -> Result<TcpStream, Refusal> {
        let mut failure = None;
        for address in self.allowed_addresses(target).await? {
            match self.outbound.connect(&target.host, None, address, target.port).await? {
                Ok(tcp) => return Ok(tcp),
                Err(why) => failure = Some(why),
            }
        }
        Err(failure.unwrap_or_else(no_address))
    }

    async fn start_tls(&self, host: &Host, tcp: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let load = || async {
            let trust = spawn_blocking(|| trust::load(None)).await?.map_err(io::Error::other)?;
            io::Result::Ok(TlsConnector::from(Arc::new(trust)))
        };
        let name = match host {
            Host::Name(name) => ServerName::try_from(name.to_string()).map_err(io::Error::other)?,
            Host::Address(address) => ServerName::from(*address),
        };
        timeout(CONNECT_TIMEOUT, self.tls.get_or_try_init(load).await?.connect(name, tcp)).await?
    }

    async fn connect(self, uri: Uri) -> Result<TokioIo<Stream>, Refusal> {
        let target = Target::of(&uri)?;
        let tcp = self.dial(&target).await?;
        let stream = if target.uses_tls {
            Either::Right(self.start_tls(&target.host, tcp).await.map_err(Refusal::failed("TLS"))?)
        } else {
            Either::Left(tcp)
        };
        Ok(TokioIo::new(Stream(stream)))
    }
}

fn no_address() -> Refusal {
    Refusal::Failed("the name has no address".into())
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = Refusal;
    type Future = BoxFuture<'static, Result<Self::Response, Refusal>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().connect(uri))
    }
}

/// The pool needs a type that implements its [`Connection`].
struct Stream(Either<TcpStream, TlsStream<TcpStream>>);

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
