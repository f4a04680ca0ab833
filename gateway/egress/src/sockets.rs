//! The sockets through which one sandbox reaches the gateway, and the gateway a UDP server.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
};

/// Where a slot's firewall must redirect every TCP connection that is not for [`DNS_PORT`].
pub const TCP_PORT: u16 = 3128;
/// Where it must redirect UDP and TCP for this same port, whatever the address.
pub const DNS_PORT: u16 = 53;
/// The range of synthetic addresses. No network routes it, and it is large enough that names rarely
/// collide. A slot must deliver UDP for it to its own sockets.
pub const SYNTHETIC_NETWORK: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 0);
pub const SYNTHETIC_PREFIX_LEN: u8 = 5;

/// They belong to the sandbox's namespace, so whatever arrives on them is from that sandbox.
#[derive(Debug)]
pub struct Sockets {
    pub tcp: TcpListener,
    pub dns_udp: UdpSocket,
    pub dns_tcp: TcpListener,
}

impl Sockets {
    /// Opens them in the calling thread's namespace, at the host's end of the guest's link.
    ///
    /// Once attached, only the gateway holds the sockets. So they close if it dies, and can be
    /// opened again.
    pub fn open(address: Ipv4Addr) -> io::Result<Self> {
        Ok(Self {
            tcp: TcpListener::bind((address, TCP_PORT))?,
            dns_udp: UdpSocket::bind((address, DNS_PORT))?,
            dns_tcp: TcpListener::bind((address, DNS_PORT))?,
        })
    }

    /// Opens a socket for each of a policy's UDP ports, in the calling thread's namespace.
    pub fn open_udp(ports: &[u16]) -> io::Result<Vec<UdpSocket>> {
        ports.iter().map(|&port| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))).collect()
    }
}

/// A socket with a random port that exchanges datagrams with `server` alone.
pub fn connect_udp(server: SocketAddr) -> io::Result<tokio::net::UdpSocket> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(server)?;
    socket.set_nonblocking(true)?;
    socket.try_into()
}
