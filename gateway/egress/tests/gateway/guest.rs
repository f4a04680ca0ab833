//! A fake guest: a namespace whose firewall redirects everything, as a slot's does.

use std::{
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use coppice_egress::{Access, Attach, DNS_PORT, Egress, Sockets, TCP_PORT};
use coppice_proto::network::EgressAuthority;
use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RecordType},
};
use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::sched::{CloneFlags, setns};
use rustls::{ClientConfig, RootCertStore};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpSocket, TcpStream, UdpSocket},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    harness::{crypto_provider, isolate, run},
    servers::{Body, full},
};

pub const H1: &str = "http/1.1";
pub const H2: &str = "h2";

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

pub struct Guest {
    pub name: String,
    /// Trusts only the gateway.
    pub trusting: ClientConfig,
    /// Trusts only the real servers.
    pub pinning: ClientConfig,
    namespace: File,
}

impl Guest {
    pub fn new(gateways: &EgressAuthority, servers: &EgressAuthority) -> Self {
        let outside = this_namespace();
        isolate();
        run("ip", &["route", "add", "local", "default", "dev", "lo", "src", "127.0.0.1"]);
        let rules = format!(
            "add table ip slot; add chain ip slot out {{ type nat hook output priority -100; }}; \
             add rule ip slot out meta l4proto {{ tcp, udp }} th dport 53 redirect to :{DNS_PORT}; \
             add rule ip slot out meta l4proto tcp redirect to :{TCP_PORT}"
        );
        run("nft", &[&rules]);
        let namespace = this_namespace();
        setns(outside, CloneFlags::CLONE_NEWNET).unwrap();
        let name = namespace.metadata().unwrap().ino().to_string();
        Self { name, trusting: trust(gateways), pinning: trust(servers), namespace }
    }

    pub async fn attach(&self, egress: &Egress, access: Access, lookups: Vec<String>) {
        let sockets = self.inside(|| Sockets::open(Ipv4Addr::LOCALHOST)).unwrap();
        egress.attach(Attach { name: self.name.clone(), sockets, access, lookups }).await.unwrap();
    }

    pub fn inside<T>(&self, work: impl FnOnce() -> T) -> T {
        let outside = this_namespace();
        setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
        let result = work();
        setns(outside, CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    pub async fn udp(&self) -> UdpSocket {
        let socket = self.inside(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.connect(("192.0.2.53", DNS_PORT)).unwrap();
        socket.try_into().unwrap()
    }

    pub async fn ask(&self, name: &str, kind: RecordType) -> Message {
        let (socket, mut reply) = (self.udp().await, [0; 512]);
        socket.send(&query(name, kind)).await.unwrap();
        let length = socket.recv(&mut reply).await.unwrap();
        Message::from_vec(&reply[..length]).unwrap()
    }

    pub async fn ask_over_tcp(&self, name: &str, kind: RecordType) -> Message {
        let (mut tcp, query) = (self.connect("192.0.2.53", DNS_PORT).await, query(name, kind));
        tcp.write_u16(query.len().try_into().unwrap()).await.unwrap();
        tcp.write_all(&query).await.unwrap();
        let mut reply = vec![0; tcp.read_u16().await.unwrap().into()];
        tcp.read_exact(&mut reply).await.unwrap();
        Message::from_vec(&reply).unwrap()
    }

    pub async fn look_up(&self, name: &str) -> Option<IpAddr> {
        self.ask(name, RecordType::A).await.answers.first()?.data.ip_addr()
    }

    /// `host` is an address, or a name that the gateway answers for.
    pub async fn try_connect(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let address = match host.parse() {
            Ok(address) => address,
            Err(_) => self.look_up(host).await.expect("the name has an address"),
        };
        let tcp = self.inside(TcpSocket::new_v4)?.connect(SocketAddr::new(address, port)).await?;
        tcp.set_nodelay(true)?;
        Ok(tcp)
    }

    pub async fn connect(&self, host: &str, port: u16) -> TcpStream {
        self.try_connect(host, port).await.unwrap()
    }

    /// Whether a line sent to `host` comes back.
    pub async fn reaches(&self, host: &str, port: u16) -> bool {
        match self.try_connect(host, port).await {
            Ok(mut tcp) => echoes(&mut tcp).await,
            Err(_) => false,
        }
    }

    /// Connects to `host`, and names `name` in the hello.
    pub async fn tls(
        &self,
        host: &str,
        port: u16,
        name: &str,
        protocol: &str,
    ) -> TlsStream<TcpStream> {
        secure(&self.trusting, self.connect(host, port).await, name, &[protocol]).await.unwrap()
    }

    pub async fn https(&self, name: &str, protocol: &str) -> Client {
        Client::new(self.tls(name, 443, name, protocol).await, protocol).await
    }

    /// One request, on a connection of its own.
    pub async fn get(&self, url: &str) -> Answer {
        self.get_at(url.parse::<Uri>().unwrap().host().unwrap(), url).await
    }

    /// The same, as if the guest's hosts file sent the URL's name to `host`.
    pub async fn get_at(&self, host: &str, url: &str) -> Answer {
        let uri: Uri = url.parse().unwrap();
        let mut client = if url.starts_with("https") {
            let tls = self.tls(host, uri.port_u16().unwrap_or(443), uri.host().unwrap(), H1);
            Client::new(tls.await, H1).await
        } else {
            Client::new(self.connect(host, uri.port_u16().unwrap_or(80)).await, H1).await
        };
        client.get(url).await
    }
}

pub enum Client {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

impl Client {
    pub async fn new(stream: impl Stream, protocol: &str) -> Self {
        let stream = TokioIo::new(stream);
        if protocol == H2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), stream).await.unwrap();
            tokio::spawn(connection);
            Self::Two(sender)
        } else {
            let (sender, connection) = http1::handshake(stream).await.unwrap();
            tokio::spawn(connection);
            Self::One(sender)
        }
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::One(sender) => sender.is_closed(),
            Self::Two(sender) => sender.is_closed(),
        }
    }

    /// Takes a request with a whole URL.
    pub async fn send(&mut self, request: Request<Body>) -> Response<Incoming> {
        self.try_send(request).await.unwrap()
    }

    pub async fn try_send(
        &mut self,
        mut request: Request<Body>,
    ) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::One(sender) => {
                let host = request.uri().authority().unwrap().as_str().parse().unwrap();
                request.headers_mut().insert("host", host);
                *request.uri_mut() = request.uri().path_and_query().unwrap().clone().into();
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Two(sender) => sender.send_request(request).await,
        }
    }

    pub async fn fetch(&mut self, request: http::request::Builder) -> Answer {
        let (head, body) = self.send(request.body(full("")).unwrap()).await.into_parts();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Answer { status: head.status.as_u16(), text }
    }

    pub async fn get(&mut self, url: &str) -> Answer {
        self.fetch(Request::get(url)).await
    }
}

#[derive(Debug)]
#[must_use]
pub struct Answer {
    pub status: u16,
    pub text: String,
}

impl Answer {
    #[track_caller]
    pub fn is_served(&self) {
        assert_eq!((self.status, self.text.as_str()), (200, "hello"));
    }

    #[track_caller]
    pub fn is(&self, status: u16, words: &str) {
        assert!(self.status == status && self.text.contains(words), "{self:?}");
    }
}

pub fn query(name: &str, kind: RecordType) -> Vec<u8> {
    let question = Query::query(Name::from_ascii(name).unwrap(), kind);
    Message::query().add_query(question).to_vec().unwrap()
}

pub async fn secure<S: Stream>(
    config: &ClientConfig,
    stream: S,
    name: &str,
    protocols: &[&str],
) -> io::Result<TlsStream<S>> {
    let mut config = config.clone();
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
    TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into().unwrap(), stream).await
}

pub async fn echoes(stream: &mut impl Stream) -> bool {
    let mut line = [0; 5];
    stream.write_all(b"ping\n").await.is_ok()
        && stream.read_exact(&mut line).await.is_ok()
        && line == *b"ping\n"
}

/// Sends `text` as it is, and reads until what came back holds `end` or the connection ends.
pub async fn send_and_read(stream: &mut impl Stream, text: &str, end: &str) -> String {
    stream.write_all(text.as_bytes()).await.unwrap();
    let mut received = String::new();
    while !received.contains(end) {
        let Ok(byte) = stream.read_u8().await else { break };
        received.push(byte.into());
    }
    received
}

pub fn trust(root: &EgressAuthority) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(root.certificate.to_vec().into()).unwrap();
    ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth()
}

fn this_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}
