//! The sockets through which one sandbox reaches the gateway.

use std::{
    io,
    net::{Ipv4Addr, TcpListener, UdpSocket},
};

/// Where a slot's firewall must redirect every TCP connection that is not for [`DNS_PORT`].
pub const TCP_PORT: u16 = 3128;
/// Where it must redirect UDP and TCP for this same port, whatever the address.
pub const DNS_PORT: u16 = 53;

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
}
