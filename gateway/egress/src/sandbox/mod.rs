//! One attached sandbox: its rules, its limits and its open connections.

mod log;
mod memory;
mod names;
mod real_addresses;
mod route;
mod tasks;
mod throttle;
mod udp;

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddrV4},
    num::NonZeroU64,
    sync::{Arc, OnceLock},
    time::Duration,
};

use coppice_proto::network::{Host, Name, Network, Policy, SecretValue, Secrets};
pub use log::Protocol;
pub use memory::{MemoryAccount, poll_socket_memory};
pub use names::SyntheticDns;
use parking_lot::Mutex;
pub use real_addresses::{LookedUp, logged_host};
pub use route::{HostCheck, Route};
use rustls::client::Resumption;
pub use tasks::TaskGroup;
pub use throttle::Throttle;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_rustls::TlsConnector;
pub use udp::{FlowKey, UdpFlow};

use self::{
    log::Log,
    memory::Memory,
    real_addresses::{RealAddresses, stands_for},
    udp::UdpTable,
};
use crate::{gateway::Gateway, refusal::Refusal};

const LOOKUPS_PER_SECOND: Option<NonZeroU64> = NonZeroU64::new(2000);
/// Each lookup that leaves the host holds a socket until it is answered.
const LOOKUPS_AT_ONCE: u32 = 64;
/// How long a dial waits for a connection that may be closing just now.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(1);
const TLS_SESSIONS: usize = 64;

/// One of the connections or requests that a sandbox may have at once.
pub type Permit = OwnedSemaphorePermit;

pub struct Rules {
    pub policy: Policy,
    pub secrets: Secrets,
}

impl Rules {
    pub fn parse(network: &Network, secrets: Vec<SecretValue>) -> coppice_proto::Result<Self> {
        Ok(Self { policy: Policy::parse(network)?, secrets: Secrets::parse(secrets)? })
    }
}

pub struct Sandbox {
    pub gateway: Arc<Gateway>,
    pub names: SyntheticDns,
    pub real_addresses: RealAddresses,
    pub udp: UdpTable,
    pub log: Log,
    pub bandwidth: Throttle,
    pub tasks: TaskGroup,
    pub lookup_rate: Throttle,
    open_lookups: Arc<Semaphore>,
    memory: Memory,
    state: Mutex<State>,
    guest_connections: Arc<Semaphore>,
    upstream_connections: Arc<Semaphore>,
    requests: Arc<Semaphore>,
    tls: OnceLock<TlsConnector>,
}

/// These are under one lock, so that a dial is either refused by new rules or ended by them.
struct State {
    rules: Arc<Rules>,
    dialled: HashMap<u64, Dialled>,
    next_id: u64,
}

struct Dialled {
    route: Route,
    /// `None` if the upstream proxy was asked for a name.
    address: Option<IpAddr>,
    /// The names for which the guest was given the address that it connected to.
    looked_up: LookedUp,
    tasks: TaskGroup,
}

/// Permission to connect to one address. While it is held, new rules can end the connection.
pub struct DialGrant {
    sandbox: Arc<Sandbox>,
    id: u64,
}

impl Sandbox {
    pub fn new(gateway: Arc<Gateway>, rules: Rules, lookups: &[String]) -> Arc<Self> {
        let permits = |count: u32| Arc::new(Semaphore::new(count as usize));
        Arc::new(Self {
            names: SyntheticDns::new(lookups),
            real_addresses: RealAddresses::new(lookups),
            udp: UdpTable::default(),
            log: Log::default(),
            bandwidth: Throttle::new(gateway.limits.bytes_per_second),
            lookup_rate: Throttle::new(LOOKUPS_PER_SECOND),
            open_lookups: permits(LOOKUPS_AT_ONCE),
            memory: Memory::default(),
            state: Mutex::new(State {
                rules: Arc::new(rules),
                dialled: HashMap::new(),
                next_id: 0,
            }),
            guest_connections: permits(gateway.limits.connections),
            upstream_connections: permits(gateway.limits.connections),
            requests: permits(max_requests(&gateway)),
            tls: OnceLock::new(),
            tasks: TaskGroup::default(),
            gateway,
        })
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.state.lock().rules.clone()
    }

    /// What the guest has looked up, to store with a snapshot and give to [`Self::new`].
    pub fn lookups(&self) -> Vec<String> {
        [self.names.latest(), self.real_addresses.latest()].concat()
    }

    /// What a guest means by connecting to `target`, and the names that led it to a real address.
    pub fn destination(&self, target: SocketAddrV4) -> (Host, LookedUp) {
        let (rules, address) = (self.rules(), *target.ip());
        if let Some(name) = self.names.reverse_lookup(address, &rules.policy) {
            return (Host::Name(name), LookedUp::default());
        }
        let looked_up = self.real_addresses.names(address);
        match stands_for(&looked_up, address.into(), target.port(), &rules.policy) {
            Some(name) => (Host::Name(name), LookedUp::default()),
            None => {
                // A name that is denied already must not end this connection at the next change.
                let is_open = |name: &&Name| {
                    rules
                        .policy
                        .check_not_denied(&Host::Name((*name).clone()), target.port())
                        .is_ok()
                };
                (Host::Address(address.into()), looked_up.iter().filter(is_open).cloned().collect())
            }
        }
    }

    /// Returns once the connections that `rules` do not allow have ended.
    pub async fn update(&self, rules: Rules) {
        let mut ending = self.udp.close_other_ports(&rules.policy.udp_ports());
        {
            let mut state = self.state.lock();
            for Dialled { route, address, looked_up, tasks } in state.dialled.values() {
                if let Err(refusal) = route.check_again(&rules.policy, *address, looked_up) {
                    let host = logged_host(route.refused_host(), looked_up);
                    self.log.refused(route.protocol, &host, route.port, &refusal);
                    tasks.cancel();
                    ending.push(tasks.clone());
                }
            }
            state.rules = Arc::new(rules);
        }
        for tasks in ending {
            tasks.ended().await;
        }
    }

    /// The protocol of each connection and flow that it has open to a server.
    pub fn open_protocols(&self) -> Vec<Protocol> {
        self.state.lock().dialled.values().map(|it| it.route.protocol).collect()
    }

    /// Returns once all its sockets are closed.
    pub async fn close(&self) {
        self.tasks.cancel();
        self.tasks.ended().await;
    }

    /// Permits `tasks` to connect to `address`. Also returns the rule that allows it.
    pub fn grant(
        self: &Arc<Self>,
        route: &Route,
        address: Option<IpAddr>,
        looked_up: &LookedUp,
        tasks: &TaskGroup,
    ) -> Result<(DialGrant, Arc<str>), Refusal> {
        let mut state = self.state.lock();
        let rule = route.check_at(&state.rules.policy, address)?;
        let id = state.next_id;
        state.next_id += 1;
        let (route, looked_up, tasks) = (route.clone(), looked_up.clone(), tasks.clone());
        state.dialled.insert(id, Dialled { route, address, looked_up, tasks });
        Ok((DialGrant { sandbox: self.clone(), id }, rule))
    }

    /// Waits until the sandbox is within its limits on lookups.
    pub async fn lookup_permit(&self) -> Option<Permit> {
        self.lookup_rate.acquire(1).await;
        self.open_lookups.clone().acquire_owned().await.ok()
    }

    /// As [`Self::lookup_permit`], for a caller that cannot wait. It must apply the rate itself.
    pub fn try_lookup_permit(&self) -> Option<Permit> {
        self.open_lookups.clone().try_acquire_owned().ok()
    }

    pub fn guest_permit(&self) -> Result<Permit, Refusal> {
        self.guest_connections.clone().try_acquire_owned().map_err(|_| self.too_many_connections())
    }

    pub async fn upstream_permit(&self) -> Result<Permit, Refusal> {
        let permit =
            timeout(PERMIT_TIMEOUT, self.upstream_connections.clone().acquire_owned()).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| self.too_many_connections())
    }

    pub fn request_permit(&self) -> Result<Permit, Refusal> {
        let permit = self.requests.clone().try_acquire_owned();
        permit.map_err(|_| Refusal::TooManyRequests(max_requests(&self.gateway)))
    }

    fn too_many_connections(&self) -> Refusal {
        Refusal::TooManyConnections(self.gateway.limits.connections)
    }

    /// Each sandbox has its own TLS session cache, so that a server cannot link one sandbox to
    /// another by them.
    pub fn tls(&self) -> &TlsConnector {
        self.tls.get_or_init(|| {
            let mut config = self.gateway.trust.clone();
            config.resumption = Resumption::in_memory_sessions(TLS_SESSIONS);
            Arc::new(config).into()
        })
    }
}

/// HTTP/2 carries many requests on a connection, and each of them holds buffers.
fn max_requests(gateway: &Gateway) -> u32 {
    gateway.limits.connections.saturating_mul(2)
}

impl Drop for DialGrant {
    fn drop(&mut self) {
        self.sandbox.state.lock().dialled.remove(&self.id);
    }
}
