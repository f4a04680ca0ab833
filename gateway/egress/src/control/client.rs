//! The client with which a worker controls a gateway.

use std::{
    io,
    net::{IpAddr, UdpSocket},
    os::fd::{AsRawFd, RawFd},
    path::Path,
    sync::Arc,
    time::Duration,
};

use coppice_proto::network::{
    EgressAuthority, IpNet, Network, NetworkRecord, ProxyLogin, SecretValue,
};
use tokio::{net::UnixStream, time::timeout};

use super::wire::{self, Call, Failure, Reply, Request};
use crate::{
    daemon,
    error::{Error, Result},
    sockets::Sockets,
};

/// No call waits for more than a lookup, so a gateway that takes this long is stuck.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// A sandbox's network policy and secrets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    pub network: Network,
    /// The secrets that `network` uses. A request that needs one that is not here is refused.
    pub secrets: Vec<SecretValue>,
}

#[derive(Debug)]
pub struct Attach {
    pub name: String,
    pub sockets: Sockets,
    pub access: Access,
    /// What [`Egress::lookups`] gave when the guest's memory was saved, or nothing for a new guest.
    pub lookups: Vec<String>,
}

/// How many connections and flows all sandboxes have open to servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowCounts {
    pub tcp: u64,
    pub udp: u64,
}

/// A client of one gateway. Calls may run concurrently, and all are idempotent.
#[derive(Clone, Debug)]
pub struct Egress {
    socket: Arc<Path>,
    /// This connection is held open, so that the gateway knows that it has a worker.
    _keepalive: Arc<UnixStream>,
}

impl Egress {
    pub async fn connect(socket: &Path) -> Result<Self> {
        let mut stream = UnixStream::connect(socket).await.map_err(Error::Gone)?;
        exchange(&mut stream, Call::Hello(()), &[]).await?;
        Ok(Self { socket: socket.into(), _keepalive: Arc::new(stream) })
    }

    /// Starts to serve a sandbox, in place of any other of that name.
    pub async fn attach(&self, attach: Attach) -> Result<()> {
        let Attach { name, sockets, access: Access { network, secrets }, lookups } = attach;
        let Sockets { tcp, dns_udp, dns_tcp } = &sockets;
        let descriptors = [tcp.as_raw_fd(), dns_udp.as_raw_fd(), dns_tcp.as_raw_fd()];
        let sandbox = wire::Sandbox { name, network, secrets, lookups };
        self.call_with(Call::Attach(sandbox), &descriptors).await.map(drop)
    }

    /// Replaces a sandbox's policy and secrets. On return they are in force, and the connections
    /// that they do not allow have ended.
    pub async fn update(&self, name: &str, access: Access) -> Result<()> {
        let Access { network, secrets } = access;
        let sandbox = wire::Sandbox { name: name.into(), network, secrets, lookups: Vec::new() };
        self.call(Call::Update(sandbox)).await.map(drop)
    }

    /// The UDP ports in a sandbox's policy for which the gateway has no socket. It cannot enter the
    /// sandbox's namespace to open them itself.
    pub async fn missing_udp_ports(&self, name: &str) -> Result<Vec<u16>> {
        let ports = self.call(Call::MissingUdpPorts(name.into())).await?.ports;
        Ok(ports.into_iter().filter_map(|port| port.try_into().ok()).collect())
    }

    /// Hands over sockets from [`Sockets::open_udp`]. The gateway closes each when its port leaves
    /// the policy.
    pub async fn add_udp_sockets(&self, name: &str, sockets: Vec<UdpSocket>) -> Result<()> {
        let descriptors: Vec<_> = sockets.iter().map(AsRawFd::as_raw_fd).collect();
        self.call_with(Call::AddUdpSockets(name.into()), &descriptors).await.map(drop)
    }

    pub async fn count_flows(&self) -> Result<FlowCounts> {
        let reply = self.call(Call::CountFlows(())).await?;
        Ok(FlowCounts { tcp: reply.tcp_flows, udp: reply.udp_flows })
    }

    /// Ends a sandbox's connections, closes its sockets and forgets it, if it is attached.
    pub async fn detach(&self, name: &str) -> Result<()> {
        self.call(Call::Detach(name.into())).await.map(drop)
    }

    pub async fn attachments(&self) -> Result<Vec<String>> {
        Ok(self.call(Call::Attachments(())).await?.names)
    }

    /// Sets the intermediate CA that sites' certificates are issued under. No TLS can be terminated
    /// before the first call, or once the last intermediate has expired.
    pub async fn set_authority(&self, intermediate: EgressAuthority) -> Result<()> {
        self.call(Call::SetAuthority(intermediate)).await.map(drop)
    }

    /// Sets the fleet's addresses beyond those in the gateway's configuration, for new connections.
    pub async fn set_fleet(&self, ranges: &[IpNet]) -> Result<()> {
        let ranges = ranges.iter().map(IpNet::to_string).collect();
        self.call(Call::SetFleet(wire::Fleet { ranges })).await.map(drop)
    }

    /// Sets the login for the upstream proxy. It is sent here because any user of the host can read
    /// the gateway's command line.
    pub async fn set_proxy_login(&self, login: Option<ProxyLogin>) -> Result<()> {
        let login = login.map(|it| wire::Login { username: it.username, password: it.password });
        self.call(Call::SetProxyLogin(login.unwrap_or_default())).await.map(drop)
    }

    /// What a sandbox reached and was refused since it was attached, the latest last.
    pub async fn log(&self, name: &str) -> Result<Vec<NetworkRecord>> {
        Ok(self.call(Call::Log(name.into())).await?.records)
    }

    /// The latest names that a sandbox looked up, to be kept with a snapshot of its memory.
    ///
    /// A name's synthetic address is the same everywhere. But if only `*.name` allows the name, and
    /// the protocol is neither HTTP nor TLS, this list is the only way to map the address back to
    /// the name. The same holds for the real addresses that a guest is given under `public`.
    pub async fn lookups(&self, name: &str) -> Result<Vec<String>> {
        Ok(self.call(Call::Lookups(name.into())).await?.names)
    }

    /// Resolves a name or an address, and leaves out the addresses that no sandbox may reach. The
    /// result is empty if the name has no address, or is left to the upstream proxy.
    pub async fn addresses(&self, host: &str) -> Result<Vec<IpAddr>> {
        let addresses = self.call(Call::Addresses(host.into())).await?.names;
        Ok(addresses.iter().filter_map(|address| address.parse().ok()).collect())
    }

    /// Tells the gateway to exit as soon as nothing is attached.
    pub async fn retire(&self) -> Result<()> {
        self.call(Call::Retire(())).await.map(drop)
    }

    async fn call(&self, call: Call) -> Result<Reply> {
        self.call_with(call, &[]).await
    }

    async fn call_with(&self, call: Call, descriptors: &[RawFd]) -> Result<Reply> {
        let mut stream = UnixStream::connect(&self.socket).await.map_err(Error::Gone)?;
        exchange(&mut stream, call, descriptors).await
    }
}

async fn exchange(stream: &mut UnixStream, call: Call, descriptors: &[RawFd]) -> Result<Reply> {
    let request = Request { version: wire::VERSION, call: Some(call) };
    let reply = timeout(CALL_TIMEOUT, async {
        daemon::send(stream, &request, descriptors).await?;
        io::Result::Ok(daemon::receive::<Reply>(stream).await?.0)
    });
    let reply = reply.await.map_err(|_| Error::Stuck)?.map_err(Error::Gone)?;
    match reply.failure {
        None => Ok(reply),
        Some(Failure::Refused(why)) => Err(Error::Refused(why)),
        Some(Failure::NotAttached(name)) => Err(Error::NotAttached(name)),
    }
}
