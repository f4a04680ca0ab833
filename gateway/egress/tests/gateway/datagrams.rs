//! UDP to the names and ports that `allow_udp` lists, and to no others.

use std::{
    io::ErrorKind,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use coppice_egress::{Access, Sockets};
use parking_lot::Mutex;
use tokio::net::UdpSocket;

use crate::{
    guest::Guest,
    harness::{Harness, SHARED, allow_but, until},
    resolver::SILENT,
    streams::random_bytes,
};

const PORT: u16 = 123;

fn allow_udp(rules: &[&str], deny: &[&str]) -> Access {
    let mut access = allow_but(&["*.test"], deny);
    access.network.allow_udp = rules.iter().map(|&rule| rule.into()).collect();
    access
}

/// Sends back what it gets, and keeps a copy.
#[derive(Clone, Default)]
struct EchoServer(Arc<Mutex<Vec<Vec<u8>>>>);

impl EchoServer {
    async fn start() -> Self {
        let (server, socket) = (Self::default(), UdpSocket::bind((SHARED, PORT)).await.unwrap());
        let received = server.0.clone();
        tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
                received.lock().push(buffer[..length].to_vec());
                socket.send_to(&buffer[..length], peer).await.unwrap();
            }
        });
        server
    }

    fn received(&self) -> Vec<Vec<u8>> {
        mem::take(&mut self.0.lock())
    }
}

/// Does what a worker does for a new policy.
async fn apply(harness: &Harness, guest: &Guest, access: Access) {
    harness.update(guest, access).await;
    let ports = harness.egress.missing_udp_ports(&guest.name).await.unwrap();
    let sockets = guest.inside(|| Sockets::open_udp(&ports)).unwrap();
    harness.egress.add_udp_sockets(&guest.name, sockets).await.unwrap();
}

async fn guest_with(harness: &Harness, access: Access) -> Guest {
    let guest = harness.guest(Access::default()).await;
    apply(harness, &guest, access).await;
    guest
}

/// The socket is connected, so it takes replies only from the address that it sends to.
async fn socket(guest: &Guest, name: &str, port: u16) -> UdpSocket {
    let socket = guest.udp().await;
    socket.connect((guest.look_up(name).await.unwrap(), port)).await.unwrap();
    socket
}

async fn echo(socket: &UdpSocket, datagram: &[u8]) -> Result<(), ErrorKind> {
    let mut reply = vec![0; 1 << 16];
    socket.send(datagram).await.map_err(|error| error.kind())?;
    let length = socket.recv(&mut reply).await.map_err(|error| error.kind())?;
    assert!(reply[..length] == *datagram);
    Ok(())
}

/// A refused datagram gets no reply, so this waits for its line in the log.
async fn assert_dropped(harness: &Harness, guest: &Guest, socket: &UdpSocket, line: &str) {
    socket.send(b"refused").await.unwrap();
    until(async || harness.log(guest).await.concat().contains(line)).await;
}

pub async fn datagrams_reach_only_the_allowed_names_and_ports() {
    let (harness, server) = (Harness::new().await, EchoServer::start().await);
    harness.resolver.set("inner.pool.test", &["10.9.0.5"]);
    harness.resolver.set("denied.pool.test", &["203.0.113.66"]);
    let access = allow_udp(&["time.example:123", "*.pool.test:123"], &["203.0.113.66"]);
    let guest = guest_with(&harness, access).await;

    for (name, why) in [
        ("web.test", "no rule in `allow_udp`"),
        ("inner.pool.test", "its address is private"),
        ("denied.pool.test", "the rule `203.0.113.66` in `deny`"),
    ] {
        let (socket, line) = (socket(&guest, name, PORT).await, format!("udp {name}:123 {why}"));
        assert_dropped(&harness, &guest, &socket, &line).await;
    }
    assert!(!harness.resolver.asked().contains(&"web.test.".to_owned()));
    let other_port = socket(&guest, "time.example", 443).await;
    assert_eq!(echo(&other_port, b"quic").await, Err(ErrorKind::ConnectionRefused));
    assert!(!guest.reaches("time.example", PORT).await);
    assert!(server.received().is_empty());

    for name in ["time.example", "a.pool.test"] {
        let socket = socket(&guest, name, PORT).await;
        for size in [0, 48, 60_000] {
            assert_eq!(echo(&socket, &random_bytes(size)).await, Ok(()));
        }
    }
    assert_eq!(server.received().len(), 6);
    let log = harness.log(&guest).await;
    assert!(log.contains(&"allowed udp a.pool.test:123 *.pool.test:123".to_owned()), "{log:?}");
}

pub async fn a_change_ends_the_flows_and_closes_the_ports_that_it_no_longer_allows() {
    let (harness, server) = (Harness::new().await, EchoServer::start().await);
    let guest = guest_with(&harness, allow_udp(&["*.test:123"], &[])).await;
    let (kept, ended) =
        (socket(&guest, "a.test", PORT).await, socket(&guest, "b.test", PORT).await);
    assert_eq!([echo(&kept, b"1").await, echo(&ended, b"2").await], [Ok(()), Ok(())]);

    apply(&harness, &guest, allow_udp(&["a.test:123"], &[])).await;
    assert_eq!(harness.egress.count_flows().await.unwrap().udp, 1);
    ended.send(b"refused").await.unwrap();
    assert_eq!(echo(&kept, b"3").await, Ok(()));
    apply(&harness, &guest, allow_udp(&[], &[])).await;
    assert_eq!(echo(&kept, b"refused").await, Err(ErrorKind::ConnectionRefused));
    apply(&harness, &guest, allow_udp(&["a.test:123"], &[])).await;
    assert_eq!(echo(&kept, b"4").await, Ok(()));
    assert_eq!(server.received(), [b"1", b"2", b"3", b"4"]);
}

pub async fn flows_are_bounded_and_share_the_bandwidth() {
    let (harness, _server) =
        (Harness::with(&["bandwidth=1000000"]).await, EchoServer::start().await);
    let guest = guest_with(&harness, allow_udp(&["a.test:123"], &[])).await;
    let mut sockets = Vec::new();
    for _ in 0..150 {
        let socket = socket(&guest, "a.test", PORT).await;
        assert_eq!(echo(&socket, b"new").await, Ok(()));
        sockets.push(socket);
    }
    until(async || harness.egress.count_flows().await.unwrap().udp == 128).await;

    // The first flow was replaced, and starts again.
    let (start, datagram) = (Instant::now(), random_bytes(25_000));
    for _ in 0..10 {
        assert_eq!(echo(&sockets[0], &datagram).await, Ok(()));
    }
    // Half a second's worth, less the burst.
    assert!(start.elapsed() > Duration::from_millis(350), "{:?}", start.elapsed());
}

pub async fn a_slow_name_holds_up_no_other_flow() {
    let (harness, server) = (Harness::new().await, EchoServer::start().await);
    let guest = guest_with(&harness, allow_udp(&["*.test:123"], &[])).await;
    socket(&guest, SILENT, PORT).await.send(b"slow").await.unwrap();
    until(async || !harness.resolver.asked().is_empty()).await;

    // These are sent before their flow has started, and keep their order.
    let quick = socket(&guest, "a.test", PORT).await;
    for datagram in [b"1", b"2", b"3"] {
        quick.send(datagram).await.unwrap();
    }
    for _ in 0..3 {
        quick.recv(&mut [0; 8]).await.unwrap();
    }
    assert_eq!(server.received(), [b"1", b"2", b"3"]);
    assert!(!harness.log(&guest).await.concat().contains("the lookup failed"));
}

pub async fn behind_a_proxy_udp_needs_the_bypass_list() {
    let harness = Harness::with(&["proxy=http://127.0.0.1:3129", "bypass=near.test"]).await;
    let server = EchoServer::start().await;
    let guest = guest_with(&harness, allow_udp(&["*.test:123"], &[])).await;
    let far = socket(&guest, "far.test", PORT).await;
    assert_dropped(&harness, &guest, &far, "--no-proxy").await;
    assert_eq!(echo(&socket(&guest, "near.test", PORT).await, b"near").await, Ok(()));
    assert_eq!(server.received(), [b"near"]);
}
