//! The mock servers behind every address in the harness. They record all that reaches them.

use std::{convert::Infallible, mem, net::IpAddr, sync::Arc, time::SystemTime};

use bytes::Bytes;
use coppice_proto::network::{EgressAuthority, Host, authority};
use futures::{StreamExt, stream};
use http::{HeaderMap, Request, Response, request::Parts};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer, server::Acceptor};
use tokio::{
    io::{self, AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::LazyConfigAcceptor;

use crate::harness::{DAY, crypto_provider};

/// Sends back what it gets.
pub const ECHO: u16 = 5432;
/// The same, after sending [`BANNER`].
pub const SPEAKS_FIRST: u16 = 22;
pub const BANNER: &[u8] = b"SSH-2.0-test\r\n";

pub type Body = BoxBody<Bytes, hyper::Error>;

#[derive(Clone)]
pub struct Servers {
    pub root: EgressAuthority,
    connections: Arc<Mutex<Vec<IpAddr>>>,
    requests: Arc<Mutex<Vec<Parts>>>,
}

impl Servers {
    pub async fn start() -> Self {
        let root = authority::new_root(SystemTime::now()).unwrap();
        let servers = Self { root, connections: Arc::default(), requests: Arc::default() };
        for port in [80, 8080, 443, 8443, ECHO, SPEAKS_FIRST] {
            let (listener, servers) =
                (TcpListener::bind(("0.0.0.0", port)).await.unwrap(), servers.clone());
            tokio::spawn(async move {
                while let Ok((tcp, _)) = listener.accept().await {
                    servers.connections.lock().push(tcp.local_addr().unwrap().ip());
                    tcp.set_nodelay(true).unwrap();
                    tokio::spawn(servers.clone().serve(tcp, port));
                }
            });
        }
        servers
    }

    /// The addresses that were connected to since the last call.
    pub fn connections(&self) -> Vec<String> {
        mem::take(&mut *self.connections.lock()).iter().map(IpAddr::to_string).collect()
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Parts> {
        mem::take(&mut self.requests.lock())
    }

    #[track_caller]
    pub fn only_request(&self) -> Parts {
        let [request] = self.requests().try_into().expect("one request");
        request
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(self.connections(), [""; 0]);
    }

    async fn serve(self, mut tcp: TcpStream, port: u16) -> io::Result<()> {
        match port {
            80 | 8080 => self.serve_http(tcp).await,
            443 | 8443 => {
                let start = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
                let config =
                    self.tls(start.client_hello().server_name().unwrap_or("nameless.test"));
                self.serve_http(start.into_stream(config).await?).await
            }
            SPEAKS_FIRST => {
                tcp.write_all(BANNER).await?;
                echo(tcp).await
            }
            _ => echo(tcp).await,
        }
    }

    /// `old.test` has no HTTP/2, `misnamed.test` another's certificate, and `untrusted.test` one
    /// from an unknown CA.
    fn tls(&self, name: &str) -> Arc<ServerConfig> {
        let now = SystemTime::now();
        let root = if name == "untrusted.test" {
            authority::new_root(now).unwrap()
        } else {
            self.root.clone()
        };
        let intermediate = authority::issue(&root, now, DAY).unwrap();
        let signer = authority::Signer::new(&intermediate).unwrap();
        let (host, _) = Host::parse_with_port(&name.replace("misnamed", "another")).unwrap();
        let chain = vec![
            signer.certify(&host, now).unwrap().into(),
            intermediate.certificate.to_vec().into(),
        ];
        let key = PrivatePkcs8KeyDer::from(signer.site_key()).into();
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"imap".to_vec()];
        config.alpn_protocols.retain(|protocol| name != "old.test" || protocol != b"h2");
        Arc::new(config)
    }

    async fn serve_http(
        self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<()> {
        let service = service_fn(|request| {
            let response = self.answer(request);
            async { Ok::<_, Infallible>(response) }
        });
        let server = auto::Builder::new(TokioExecutor::new());
        server
            .serve_connection_with_upgrades(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    }

    fn answer(&self, mut request: Request<Incoming>) -> Response<Body> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        self.requests.lock().push(head.clone());
        let response = Response::builder();
        let response = match head.uri.path() {
            "/echo" => response.body(body.boxed()),
            "/events" => {
                let first = stream::iter([Ok(Frame::data("data: first\n\n".into()))]);
                response.body(BodyExt::boxed(StreamBody::new(first.chain(stream::pending()))))
            }
            "/endless" => {
                let pieces = stream::repeat(Bytes::from_static(&[0; 64 << 10]));
                response.body(BodyExt::boxed(StreamBody::new(pieces.map(Frame::data).map(Ok))))
            }
            "/grpc" => {
                let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 7.into())]);
                response.body(body.with_trailers(async { Some(Ok(trailers)) }).boxed())
            }
            "/switch" => {
                tokio::spawn(async {
                    echo(TokioIo::new(upgrade.await.map_err(io::Error::other)?)).await
                });
                response
                    .status(101)
                    .header("connection", "upgrade")
                    .header("upgrade", "websocket")
                    .body(full(""))
            }
            "/redirect" => {
                response.status(302).header("location", "https://other.test/").body(full(""))
            }
            "/close" => response.header("connection", "close").body(full("hello")),
            _ => response.body(full("hello")),
        };
        response.unwrap()
    }
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

async fn echo(stream: impl AsyncRead + AsyncWrite) -> io::Result<()> {
    let (mut from, mut to) = io::split(stream);
    io::copy(&mut from, &mut to).await?;
    to.shutdown().await
}
