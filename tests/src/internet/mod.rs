//! A fake internet, in a network namespace with no link to any other. An egress gateway in there
//! can reach only these servers, which record everything that they receive.

mod resolver;
mod web;

use std::{
    collections::HashMap,
    fs,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream, UdpSocket},
    process::Command,
    task::JoinSet,
};

use crate::DevOptions;

/// Where every name leads, unless a test [moves](Internet::point) it.
pub const PUBLIC: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
/// In a private range that the operator has opened.
pub const OPENED: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 10);
/// In a private range that the operator has not opened.
pub const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 2, 0, 10);
/// The public address of the worker's own host.
pub const HOST: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
/// The TCP echo server, which first sends the line `hello`. UDP datagrams to this port are recorded
/// too, and sent back.
pub const ECHO_PORT: u16 = 7000;
/// How many connections each sandbox may have open.
pub const CONNECTIONS: u32 = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NetEvent {
    Lookup(String),
    /// A connection or a datagram, by where it came to.
    Connection(IpAddr, u16),
    Request(Request),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub url: String,
    pub authorization: Option<String>,
}

struct ServerState {
    events: Mutex<Vec<NetEvent>>,
    zone: Mutex<HashMap<String, Ipv4Addr>>,
    dir: TempDir,
}

impl ServerState {
    fn record(&self, event: NetEvent) {
        self.events.lock().push(event);
    }

    async fn accept(&self, listener: &TcpListener) -> Result<TcpStream> {
        let (stream, _) = listener.accept().await?;
        let here = stream.local_addr()?;
        self.record(NetEvent::Connection(here.ip(), here.port()));
        Ok(stream)
    }
}

/// The servers. Each answers at every address above, and at loopback.
pub struct Internet {
    state: Arc<ServerState>,
    _servers: JoinSet<Result<()>>,
}

impl Internet {
    /// Starts the servers. Call it inside a new [`Namespace`](crate::Namespace), whose addresses
    /// and routes it sets up.
    pub async fn start() -> Result<Self> {
        let has_loopback = fs::read_to_string("/proc/thread-self/net/fib_trie")?.contains("127.0");
        ensure!(
            !has_loopback,
            "this is not a new namespace, and its routes are not ours to change"
        );
        let state =
            ServerState { events: Mutex::default(), zone: Mutex::default(), dir: TempDir::new()? };
        let state = Arc::new(state);
        // With a route and no address, they are not the host's own to the gateway.
        let routes = [PUBLIC, OPENED, PRIVATE].map(|it| format!("ip route add local {it} dev lo"));
        let routes = routes.join("; ");
        shell(&state, &format!("ip link set lo up; ip address add {HOST} dev lo; {routes}"))
            .await?;

        let tcp = |port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
        let udp = |port| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port));
        let tls = web::certify(state.dir.path())?;
        let mut servers = JoinSet::new();
        servers.spawn(resolver::serve(state.clone(), udp(53).await?));
        servers.spawn(web::serve(state.clone(), tcp(80).await?, None));
        servers.spawn(web::serve(state.clone(), tcp(443).await?, Some(tls)));
        servers.spawn(echo(state.clone(), tcp(ECHO_PORT).await?));
        // A reply must come from the address that was asked, so each has its own socket.
        for address in [PUBLIC, OPENED, PRIVATE, HOST, Ipv4Addr::LOCALHOST] {
            let socket = UdpSocket::bind((address, ECHO_PORT)).await?;
            servers.spawn(echo_datagrams(state.clone(), socket));
        }
        Ok(Self { state, _servers: servers })
    }

    /// Options for a `coppice dev` in the same network namespace.
    pub fn dev_options(&self) -> DevOptions {
        DevOptions::default()
            .flag("--resolver", Ipv4Addr::LOCALHOST)
            .flag("--open-range", format!("{OPENED}/32"))
            .flag("--upstream-ca", self.authority().display())
            .flag("--egress-connections", CONNECTIONS)
    }

    /// The PEM file of the CA behind the servers' certificate, for `*.example.test`.
    pub fn authority(&self) -> PathBuf {
        self.state.dir.path().join("authority.pem")
    }

    /// The PEM files of that certificate and its key, for a further server.
    pub fn site_identity(&self) -> (PathBuf, PathBuf) {
        (self.state.dir.path().join("site.pem"), self.state.dir.path().join("site.key"))
    }

    pub fn point(&self, name: &str, address: Ipv4Addr) {
        self.state.zone.lock().insert(name.to_owned(), address);
    }

    /// Runs a script in the directory that is served as `/files`.
    pub async fn publish(&self, script: &str) -> Result<()> {
        shell(&self.state, script).await
    }

    /// Returns and clears everything that the servers have received.
    pub fn take_events(&self) -> Vec<NetEvent> {
        std::mem::take(&mut self.state.events.lock())
    }

    /// The HTTP requests among the [events](Self::take_events).
    pub fn requests(&self) -> Vec<Request> {
        let request = |event| if let NetEvent::Request(it) = event { Some(it) } else { None };
        self.take_events().into_iter().filter_map(request).collect()
    }

    pub fn reset(&self) {
        self.state.zone.lock().clear();
        self.take_events();
    }
}

async fn shell(state: &ServerState, script: &str) -> Result<()> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(&state.dir).output().await?;
    ensure!(output.status.success(), "`{script}`: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

async fn echo(state: Arc<ServerState>, listener: TcpListener) -> Result<()> {
    loop {
        let mut stream = state.accept(&listener).await?;
        tokio::spawn(async move {
            let (mut from, mut to) = stream.split();
            to.write_all(b"hello\n").await?;
            tokio::io::copy(&mut from, &mut to).await
        });
    }
}

async fn echo_datagrams(state: Arc<ServerState>, socket: UdpSocket) -> Result<()> {
    let mut datagram = vec![0; 1 << 16];
    loop {
        let (length, peer) = socket.recv_from(&mut datagram).await?;
        state.record(NetEvent::Connection(socket.local_addr()?.ip(), ECHO_PORT));
        socket.send_to(&datagram[..length], peer).await?;
    }
}
