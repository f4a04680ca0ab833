//! A small internet in a network namespace that has no link to any other. Whatever a gateway in
//! there dials, it can reach only the servers here, which note all that arrives.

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
/// In one that they have not.
pub const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 2, 0, 10);
/// The public address of the worker's own host.
pub const HOST: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
/// Speaks first, with the line `hello`, and then echoes. UDP is heard here too.
pub const ECHO_PORT: u16 = 7000;
/// What each sandbox may have open.
pub const CONNECTIONS: u32 = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Arrival {
    Lookup(String),
    /// A connection or a datagram, by where it came to.
    Contact(IpAddr, u16),
    Request(Request),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub url: String,
    pub authorization: Option<String>,
}

struct World {
    arrivals: Mutex<Vec<Arrival>>,
    zone: Mutex<HashMap<String, Ipv4Addr>>,
    dir: TempDir,
}

impl World {
    fn note(&self, arrival: Arrival) {
        self.arrivals.lock().push(arrival);
    }

    async fn accept(&self, listener: &TcpListener) -> Result<TcpStream> {
        let (stream, _) = listener.accept().await?;
        let here = stream.local_addr()?;
        self.note(Arrival::Contact(here.ip(), here.port()));
        Ok(stream)
    }
}

/// The servers. Each answers at every address above, and at loopback.
pub struct Internet {
    world: Arc<World>,
    _servers: JoinSet<Result<()>>,
}

impl Internet {
    /// Call it inside a new [`Namespace`](crate::Namespace), which becomes the island.
    pub async fn start() -> Result<Self> {
        let has_loopback = fs::read_to_string("/proc/thread-self/net/fib_trie")?.contains("127.0");
        ensure!(!has_loopback, "this is not a new island, and its routes are not ours to change");
        let world =
            World { arrivals: Mutex::default(), zone: Mutex::default(), dir: TempDir::new()? };
        let world = Arc::new(world);
        // With a route and no address, they are not the host's own to the gateway.
        let routes = [PUBLIC, OPENED, PRIVATE].map(|it| format!("ip route add local {it} dev lo"));
        let routes = routes.join("; ");
        shell(&world, &format!("ip link set lo up; ip address add {HOST} dev lo; {routes}"))
            .await?;

        let tcp = |port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
        let udp = |port| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port));
        let tls = web::certify(world.dir.path())?;
        let mut servers = JoinSet::new();
        servers.spawn(resolver::serve(world.clone(), udp(53).await?));
        servers.spawn(web::serve(world.clone(), tcp(80).await?, None));
        servers.spawn(web::serve(world.clone(), tcp(443).await?, Some(tls)));
        servers.spawn(echo(world.clone(), tcp(ECHO_PORT).await?));
        servers.spawn(hear(world.clone(), udp(ECHO_PORT).await?));
        Ok(Self { world, _servers: servers })
    }

    /// For a `coppice dev` on the same island.
    pub fn dev_options(&self) -> DevOptions {
        DevOptions::default()
            .flag("--resolver", Ipv4Addr::LOCALHOST)
            .flag("--open-range", format!("{OPENED}/32"))
            .flag("--upstream-ca", self.authority().display())
            .flag("--egress-connections", CONNECTIONS)
    }

    /// The PEM file of the authority behind the servers' certificate, for `*.example.test`.
    pub fn authority(&self) -> PathBuf {
        self.world.dir.path().join("authority.pem")
    }

    /// The PEM files of that certificate and its key, for a further server.
    pub fn site_identity(&self) -> (PathBuf, PathBuf) {
        (self.world.dir.path().join("site.pem"), self.world.dir.path().join("site.key"))
    }

    pub fn point(&self, name: &str, address: Ipv4Addr) {
        self.world.zone.lock().insert(name.to_owned(), address);
    }

    /// Runs a script in the folder that is served as `/files`.
    pub async fn publish(&self, script: &str) -> Result<()> {
        shell(&self.world, script).await
    }

    /// All that has arrived since this was last asked.
    pub fn arrivals(&self) -> Vec<Arrival> {
        std::mem::take(&mut self.world.arrivals.lock())
    }

    /// The HTTP requests among the [arrivals](Self::arrivals).
    pub fn requests(&self) -> Vec<Request> {
        let request = |arrival| if let Arrival::Request(it) = arrival { Some(it) } else { None };
        self.arrivals().into_iter().filter_map(request).collect()
    }

    pub fn reset(&self) {
        self.world.zone.lock().clear();
        self.arrivals();
    }
}

async fn shell(world: &World, script: &str) -> Result<()> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(&world.dir).output().await?;
    ensure!(output.status.success(), "`{script}`: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

async fn echo(world: Arc<World>, listener: TcpListener) -> Result<()> {
    loop {
        let mut stream = world.accept(&listener).await?;
        tokio::spawn(async move {
            let (mut from, mut to) = stream.split();
            to.write_all(b"hello\n").await?;
            tokio::io::copy(&mut from, &mut to).await
        });
    }
}

async fn hear(world: Arc<World>, socket: UdpSocket) -> Result<()> {
    loop {
        socket.recv(&mut [0; 64]).await?;
        world.note(Arrival::Contact(socket.local_addr()?.ip(), ECHO_PORT));
    }
}
