//! Serves the worker's control calls.

use std::{
    collections::HashMap,
    fmt::Display,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use coppice_proto::network::{IpNet, ProxyLogin};
use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

use super::wire::{self, Call, Failure, Reply, Request};
use crate::{
    daemon, datagrams,
    gateway::Gateway,
    listeners::Listeners,
    sandbox::{Protocol, Rules, Sandbox},
    sockets::Sockets,
};

pub struct Service {
    gateway: Arc<Gateway>,
    sandboxes: Mutex<HashMap<String, Arc<Sandbox>>>,
    retired: AtomicBool,
    finished: CancellationToken,
}

impl Service {
    pub fn new(gateway: Gateway) -> Self {
        Self {
            gateway: Arc::new(gateway),
            sandboxes: Mutex::default(),
            retired: AtomicBool::new(false),
            finished: CancellationToken::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sandboxes.lock().is_empty()
    }

    /// Waits until it is both retired and empty.
    pub async fn finished(&self) {
        self.finished.cancelled().await;
    }

    /// Answers one client's calls until it hangs up.
    pub async fn answer(self: Arc<Self>, mut stream: UnixStream) {
        while let Some(Ok((request, descriptors))) =
            self.finished.run_until_cancelled(daemon::receive(&mut stream)).await
        {
            let reply = self.call(request, descriptors).await;
            let reply =
                reply.unwrap_or_else(|why| Reply { failure: Some(why), ..Reply::default() });
            self.finish_if_retired();
            if daemon::send(&mut stream, &reply, &[]).await.is_err() {
                return;
            }
        }
    }

    async fn call(&self, request: Request, descriptors: Vec<OwnedFd>) -> Result<Reply, Failure> {
        let call = request.call.filter(|_| request.version <= wire::VERSION);
        let mut reply = Reply::default();
        match call.ok_or_else(|| refused("it is too old for this call; retire it"))? {
            Call::Hello(()) => {}
            Call::Attach(sandbox) => self.attach(sandbox, descriptors).await?,
            Call::Update(wire::Sandbox { name, network, secrets, .. }) => {
                let rules = Rules::parse(&network, secrets).map_err(refused)?;
                self.get(name)?.update(rules).await;
            }
            Call::Detach(name) => {
                let sandbox = self.sandboxes.lock().remove(&name);
                if let Some(sandbox) = sandbox {
                    sandbox.close().await;
                }
            }
            Call::Attachments(()) => reply.names = self.sandboxes.lock().keys().cloned().collect(),
            Call::SetAuthority(it) => {
                self.gateway.certificates.set_authority(&it).map_err(refused)?
            }
            Call::SetFleet(fleet) => {
                let ranges = fleet.ranges.iter().map(|range| range.parse::<IpNet>());
                self.gateway
                    .outbound
                    .address_filter
                    .set_fleet(ranges.collect::<Result<_, _>>().map_err(refused)?);
            }
            Call::SetProxyLogin(wire::Login { username, password }) => {
                let proxy = self
                    .gateway
                    .outbound
                    .proxy
                    .as_ref()
                    .ok_or_else(|| refused("it has no proxy"))?;
                let login = ProxyLogin { username, password };
                proxy.set_login(Some(login).filter(|login| !login.username.is_empty()));
            }
            Call::MissingUdpPorts(name) => {
                let sandbox = self.get(name)?;
                let missing = sandbox.udp.missing_ports(sandbox.rules().policy.udp_ports());
                reply.ports = missing.into_iter().map(u32::from).collect();
            }
            Call::AddUdpSockets(name) => {
                let sandbox = self.get(name)?;
                for socket in descriptors {
                    datagrams::start(&sandbox, socket.into()).map_err(refused)?;
                }
            }
            Call::CountFlows(()) => {
                let sandboxes = Vec::from_iter(self.sandboxes.lock().values().cloned());
                for protocol in sandboxes.iter().flat_map(|sandbox| sandbox.open_protocols()) {
                    match protocol {
                        Protocol::Udp => reply.udp_flows += 1,
                        _ => reply.tcp_flows += 1,
                    }
                }
            }
            Call::Log(name) => reply.records = self.get(name)?.log.records(),
            Call::Lookups(name) => reply.names = self.get(name)?.lookups(),
            Call::Addresses(host) => {
                let addresses =
                    self.gateway.outbound.resolve_allowed(&host).await.map_err(refused)?;
                reply.names = addresses.iter().map(ToString::to_string).collect();
            }
            Call::Retire(()) => self.retired.store(true, Ordering::SeqCst),
        }
        Ok(reply)
    }

    async fn attach(&self, attach: wire::Sandbox, fds: Vec<OwnedFd>) -> Result<(), Failure> {
        let wire::Sandbox { name, network, secrets, lookups } = attach;
        let [tcp, dns_udp, dns_tcp] =
            fds.try_into().map_err(|_| refused("a sandbox comes with three sockets"))?;
        let sockets = Sockets { tcp: tcp.into(), dns_udp: dns_udp.into(), dns_tcp: dns_tcp.into() };
        let listeners = Listeners::new(sockets).map_err(refused)?;
        let rules = Rules::parse(&network, secrets).map_err(refused)?;
        let replaced = {
            let mut sandboxes = self.sandboxes.lock();
            if self.finished.is_cancelled() {
                return Err(refused("it is exiting"));
            }
            let sandbox = Sandbox::new(self.gateway.clone(), rules, &lookups);
            listeners.start(&sandbox);
            sandboxes.insert(name, sandbox)
        };
        if let Some(replaced) = replaced {
            replaced.close().await;
        }
        Ok(())
    }

    fn get(&self, name: String) -> Result<Arc<Sandbox>, Failure> {
        let sandbox = self.sandboxes.lock().get(&name).cloned();
        sandbox.ok_or(Failure::NotAttached(name))
    }

    fn finish_if_retired(&self) {
        let sandboxes = self.sandboxes.lock();
        if sandboxes.is_empty() && self.retired.load(Ordering::SeqCst) {
            self.finished.cancel();
        }
    }
}

fn refused(why: impl Display) -> Failure {
    Failure::Refused(why.to_string())
}
