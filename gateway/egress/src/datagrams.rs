//! Relays UDP to the names and ports that a policy allows.
//!
//! A slot treats every synthetic address as its own, and the worker opens a socket there for each
//! allowed port. So a datagram arrives with the address that the guest sent it to, and the slot's
//! kernel answers "port unreachable" for all other ports.

use std::{
    collections::HashMap,
    io::{self, IoSlice, IoSliceMut},
    net::{self, IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4},
    os::fd::AsRawFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use coppice_proto::network::Host;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, send, sendmsg, setsockopt,
    sockopt,
};
use parking_lot::Mutex;
use tokio::{io::Interest, net::UdpSocket, task::coop::consume_budget, time::timeout};

use crate::{
    refusal::Refusal,
    sandbox::{
        DialGrant, FlowKey, HostCheck, LookedUp, Permit, Protocol, Route, Sandbox, TaskGroup,
        UdpFlow,
    },
    sockets::connect_udp,
};

const MAX_DATAGRAM: usize = 64 << 10;
/// The IP and UDP headers count toward the bandwidth, so that empty datagrams are limited too.
const HEADER_BYTES: usize = 28;
/// How many datagrams may wait while their flow starts.
const MAX_WAITING: usize = 8;
/// A flow ends once a whole period of this length has passed with no traffic.
const IDLE: Duration = Duration::from_secs(60);

/// Serves `socket` until the policy no longer has its port.
pub fn start(sandbox: &Arc<Sandbox>, socket: net::UdpSocket) -> io::Result<()> {
    setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
    socket.set_nonblocking(true)?;
    let (port, tasks) = (socket.local_addr()?.port(), sandbox.tasks.subgroup());
    let listener = Listener {
        sandbox: sandbox.clone(),
        socket: socket.try_into()?,
        port,
        tasks: tasks.clone(),
        starting: Mutex::default(),
    };
    tasks.spawn(Arc::new(listener).serve());
    sandbox.udp.add_port(port, tasks);
    Ok(())
}

struct Listener {
    sandbox: Arc<Sandbox>,
    socket: UdpSocket,
    port: u16,
    tasks: TaskGroup,
    /// The datagrams of the flows that are waiting for a lookup.
    starting: Mutex<HashMap<FlowKey, Vec<Vec<u8>>>>,
}

impl Listener {
    /// While this waits for bandwidth, datagrams queue in the socket's own buffer, and the kernel
    /// drops those that do not fit.
    async fn serve(self: Arc<Self>) {
        let mut buffer = vec![0; MAX_DATAGRAM];
        loop {
            consume_budget().await;
            let received = self.socket.async_io(Interest::READABLE, || self.receive(&mut buffer));
            let Ok((length, key)) = received.await else { continue };
            self.sandbox.bandwidth.acquire(length + HEADER_BYTES).await;
            self.dispatch(key, &buffer[..length]);
        }
    }

    /// A new flow starts in a task of its own, so that a slow name holds up no other flow.
    fn dispatch(self: &Arc<Self>, key: FlowKey, datagram: &[u8]) {
        let mut starting = self.starting.lock();
        if let Some(waiting) = starting.get_mut(&key) {
            if waiting.len() < MAX_WAITING {
                waiting.push(datagram.to_vec());
            }
        } else if let Some(flow) = self.sandbox.udp.flow(&key) {
            forward(&flow, datagram);
        } else if let Some(permit) = self.sandbox.try_lookup_permit() {
            starting.insert(key, vec![datagram.to_vec()]);
            self.tasks.spawn(self.clone().open(key, permit));
        }
    }

    /// Starts a flow and sends the datagrams that waited for it, or logs why there can be none.
    async fn open(self: Arc<Self>, key: FlowKey, _permit: Permit) {
        let (sandbox, address) = (&self.sandbox, *key.target.ip());
        sandbox.lookup_rate.acquire(1).await;
        let name = sandbox.names.reverse_lookup(address, &sandbox.rules().policy);
        let host = name.map_or(Host::Address(address.into()), Host::Name);
        let route =
            Route { host, port: self.port, protocol: Protocol::Udp, host_check: HostCheck::None };
        match self.connect(key, &route).await {
            Ok(rule) => sandbox.log.allowed(Protocol::Udp, &route.host, self.port, rule),
            Err(why) => sandbox.log.refused(Protocol::Udp, &route.host, self.port, &why),
        }
        // The lock is held until they are sent, so that no later datagram overtakes them.
        let mut starting = self.starting.lock();
        if let (Some(waiting), Some(flow)) = (starting.remove(&key), sandbox.udp.flow(&key)) {
            for datagram in waiting {
                forward(&flow, &datagram);
            }
        }
    }

    /// UDP cannot tell whether a server is there, so this takes the first address that is allowed.
    async fn connect(self: &Arc<Self>, key: FlowKey, route: &Route) -> Result<Arc<str>, Refusal> {
        let sandbox = &self.sandbox;
        if matches!(route.host, Host::Address(_)) {
            return Err(Refusal::UnknownSyntheticAddress);
        }
        // Check the policy first, so that not even a DNS query is sent for a refused name.
        route.check(&sandbox.rules().policy)?;
        let addresses = sandbox.gateway.outbound.addresses_to_dial(&route.host, self.port).await?;
        let mut refusal = Refusal::Failed("the name has no address".into());
        for address in addresses {
            match self.connect_to(key, route, address.ok_or(Refusal::UdpBehindProxy)?) {
                Ok(rule) => return Ok(rule),
                Err(why) => refusal = why,
            }
        }
        Err(refusal)
    }

    fn connect_to(
        self: &Arc<Self>,
        key: FlowKey,
        route: &Route,
        address: IpAddr,
    ) -> Result<Arc<str>, Refusal> {
        let (sandbox, address) = (&self.sandbox, address.to_canonical());
        sandbox.gateway.outbound.address_filter.check(address)?;
        let proxy = sandbox.gateway.outbound.proxy_for(&route.host, self.port);
        if proxy.is_some_and(|proxy| proxy.carries(&Host::Address(address), self.port)) {
            return Err(Refusal::UdpBehindProxy);
        }
        let tasks = sandbox.tasks.subgroup();
        let (grant, rule) = sandbox.grant(route, Some(address), &LookedUp::default(), &tasks)?;
        let server = connect_udp(SocketAddr::new(address, self.port));
        let server = server.map_err(Refusal::failed("connecting"))?;
        let flow = Arc::new(UdpFlow { server, is_used: false.into() });
        sandbox.udp.add_flow(key, &flow, tasks.clone());
        tasks.spawn(self.clone().relay_replies(key, route.host.clone(), flow, grant));
        Ok(rule)
    }

    /// The flow's socket is connected, so it receives from its server alone.
    async fn relay_replies(
        self: Arc<Self>,
        key: FlowKey,
        host: Host,
        flow: Arc<UdpFlow>,
        _grant: DialGrant,
    ) {
        let mut reply: Vec<u8> = Vec::with_capacity(MAX_DATAGRAM);
        loop {
            reply.clear();
            match timeout(IDLE, flow.server.recv_buf(&mut reply)).await {
                Ok(Ok(length)) => self.sandbox.bandwidth.acquire(length + HEADER_BYTES).await,
                Ok(Err(error)) => {
                    let why = Refusal::failed("the server did not take the datagram")(error);
                    return self.sandbox.log.refused(Protocol::Udp, &host, self.port, &why);
                }
                Err(_) if flow.is_used.swap(false, Relaxed) => continue,
                Err(_) => return,
            }
            _ = self.socket.async_io(Interest::WRITABLE, || self.send(&reply, key)).await;
            consume_budget().await;
        }
    }

    fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, FlowKey)> {
        let (mut data, mut space) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(libc::in_pktinfo));
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
        let message = recvmsg::<SockaddrIn>(socket, &mut data, Some(&mut space), flags)?;
        let target = message.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::Ipv4PacketInfo(info) => Some(info.ipi_addr.s_addr.to_ne_bytes()),
            _ => None,
        });
        let (guest, target) = message.address.zip(target).ok_or(io::ErrorKind::InvalidData)?;
        let target = SocketAddrV4::new(Ipv4Addr::from(target), self.port);
        Ok((message.bytes, FlowKey { guest: guest.into(), target }))
    }

    /// Sends from the address that the guest sent to.
    fn send(&self, datagram: &[u8], key: FlowKey) -> io::Result<usize> {
        let source = libc::in_pktinfo {
            ipi_ifindex: 0,
            ipi_spec_dst: libc::in_addr { s_addr: u32::from_ne_bytes(key.target.ip().octets()) },
            ipi_addr: libc::in_addr { s_addr: 0 },
        };
        let (data, control) = ([IoSlice::new(datagram)], [ControlMessage::Ipv4PacketInfo(&source)]);
        let (socket, guest) = (self.socket.as_raw_fd(), SockaddrIn::from(key.guest));
        Ok(sendmsg(socket, &data, &control, MsgFlags::empty(), Some(&guest))?)
    }
}

/// As on any network, a datagram that cannot be sent now is lost.
fn forward(flow: &UdpFlow, datagram: &[u8]) {
    flow.is_used.store(true, Relaxed);
    _ = send(flow.server.as_raw_fd(), datagram, MsgFlags::empty());
}
