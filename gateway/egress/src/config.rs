//! The gateway's settings.

use std::{net::SocketAddr, num::NonZeroU64, path::PathBuf, time::Duration};

use coppice_proto::network::{IpNet, Name, UpstreamProxy};

/// This uid is just below the range that VMMs use, and above those of accounts and containers.
const UID: u32 = 0x6FFF_FFFF;

#[derive(Clone, Debug)]
pub struct Config {
    /// Where the worker finds the gateway. A lock file is kept beside it.
    pub socket: PathBuf,
    /// The user and group that a gateway started as root becomes. With `None` it stays as it is.
    pub uid: Option<u32>,
    pub outbound: OutboundConfig,
    pub limits: Limits,
    /// How long a guest or a server may take over a handshake.
    pub handshake_time: Duration,
}

impl Config {
    /// The defaults.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self {
            socket: socket.into(),
            uid: Some(UID),
            outbound: OutboundConfig::default(),
            limits: Limits::default(),
            handshake_time: Duration::from_secs(30),
        }
    }
}

/// The operator's rules for connections to the addresses that tenants choose.
#[derive(Clone, Debug, Default)]
pub struct OutboundConfig {
    /// Ranges that policies may allow although they are private, or the host's or the fleet's own.
    pub open_ranges: Vec<IpNet>,
    /// The fleet's own addresses. The host's are found by the gateway, and those that change are
    /// given with [`Egress::set_fleet`](crate::Egress::set_fleet).
    pub fleet: Vec<IpNet>,
    /// The DNS server to ask. The default is those in `/etc/resolv.conf`.
    pub resolver: Option<SocketAddr>,
    /// Zones whose names are never resolved for a sandbox, whatever its policy says.
    pub internal_zones: Vec<Name>,
    /// A PEM file of CAs to trust for upstream servers, besides the host's.
    pub upstream_ca: Option<PathBuf>,
    /// The proxy to connect through. Its login can also be given later, with
    /// [`Egress::set_proxy_login`](crate::Egress::set_proxy_login).
    pub upstream_proxy: Option<UpstreamProxy>,
}

/// What each sandbox may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many connections it may have open to the gateway, and the gateway on its behalf.
    pub connections: u32,
    /// The bandwidth of both directions together. `None` is no limit.
    pub bytes_per_second: Option<NonZeroU64>,
    /// The memory that its connections may hold together, in the gateway and in their sockets.
    pub memory_mib: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 512, bytes_per_second: NonZeroU64::new(125_000_000), memory_mib: 256 }
    }
}
