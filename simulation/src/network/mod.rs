//! The network: who can reach whom, and how well.

mod call;
mod pipe;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use coppice_mesh::{Callee, Dialer, Link, Node, Peer};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::watch,
    time::{sleep, timeout},
};
use tower::service_fn;

use crate::{
    history::{CoveragePoint, cover, note},
    random::{chance, millis},
};

/// How long the real dialer lets a scheduler and a worker leave a ping unanswered, and how long
/// the real listener lets a caller.
const SCHEDULER_TIMEOUT: Duration = Duration::from_secs(5);
const WORKER_TIMEOUT: Duration = Duration::from_secs(18);
const CALLER_TIMEOUT: Duration = Duration::from_secs(22);

/// The percentage of calls that suffer each fault.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallFaults {
    pub lost: u32,
    pub answers_lost: u32,
    pub repeated: u32,
    pub delayed: u32,
}

#[derive(Default)]
pub struct Network {
    servers: Mutex<BTreeMap<String, (Handle, Link)>>,
    outages: watch::Sender<Outages>,
    call_faults: Mutex<CallFaults>,
    /// The scheduler that last granted a lease.
    leader: Mutex<Option<String>>,
}

#[derive(Default)]
struct Outages {
    /// Nothing passes from the first to the second.
    paths: BTreeSet<(String, String)>,
    /// These nodes are frozen or have no power, so they do not even refuse a connection.
    silent: BTreeSet<String>,
}

impl Outages {
    fn block(&self, from: &str, to: &str) -> bool {
        self.silent.contains(from)
            || self.silent.contains(to)
            || self.paths.iter().any(|path| path.0 == from && path.1 == to)
    }
}

pub fn endpoint(name: &str) -> String {
    format!("{name}:7870")
}

impl Network {
    /// Has calls to `name` served on the current runtime.
    pub fn listen(&self, name: &str, service: Link) {
        self.servers.lock().insert(name.into(), (Handle::current(), service));
    }

    pub fn close(&self, name: &str) {
        self.servers.lock().remove(name);
    }

    /// Its links carry `node`'s certificate.
    pub fn dialer(self: &Arc<Self>, node: Node) -> Dialer {
        let network = self.clone();
        Dialer::new(move |endpoint, callee| {
            let to = endpoint.split(':').next().unwrap_or_default();
            let timeout = match callee {
                Callee::Worker(_) => WORKER_TIMEOUT,
                _ => SCHEDULER_TIMEOUT,
            };
            let (from, peer) = (node.name.as_str().into(), Peer::Node(node.clone()));
            let path = Path { network: network.clone(), from, to: to.into(), timeout };
            Ok(Link::new(service_fn(move |request| {
                call::make(path.clone(), peer.clone(), request)
            })))
        })
    }

    pub fn cut(&self, from: &str, to: &str) {
        self.outages.send_modify(|outages| _ = outages.paths.insert((from.into(), to.into())));
    }

    pub fn heal(&self, from: &str, to: &str) {
        self.outages.send_modify(|outages| _ = outages.paths.remove(&(from.into(), to.into())));
    }

    pub fn set_silent(&self, name: &str, silent: bool) {
        self.outages.send_if_modified(|outages| match silent {
            true => outages.silent.insert(name.into()),
            false => outages.silent.remove(name),
        });
    }

    pub fn set_call_faults(&self, call_faults: CallFaults) {
        *self.call_faults.lock() = call_faults;
    }

    pub fn leader(&self) -> Option<String> {
        self.leader.lock().clone()
    }

    /// Infers the leader, and transfers of the ledger, from a call that `server` has accepted.
    fn observe(&self, server: &str, method: &str) {
        if method.ends_with(".Fleet/Renew") {
            let before = self.leader.lock().replace(server.into());
            if before.as_deref() != Some(server) {
                note!("leads");
                before.inspect(|_| cover(CoveragePoint::LeaderChanged));
            }
        } else if method.ends_with(".Raft/Install") {
            note!("was sent the whole ledger");
            cover(CoveragePoint::LedgerTransferred);
        }
    }
}

/// One direction between two nodes, as one of them sees it.
#[derive(Clone)]
struct Path {
    network: Arc<Network>,
    from: Arc<str>,
    to: Arc<str>,
    timeout: Duration,
}

impl Path {
    fn reversed(&self) -> Self {
        Self { from: self.to.clone(), to: self.from.clone(), ..self.clone() }
    }

    fn call_faults(&self) -> CallFaults {
        *self.network.call_faults.lock()
    }

    /// The time that one message takes. As with TCP, a cut holds it back and does not lose it.
    async fn transmit(&self) {
        if chance(self.call_faults().delayed) {
            sleep(millis(1..=700)).await;
        }
        self.until(|outages| !outages.block(&self.from, &self.to)).await;
    }

    fn is_cut(&self, outages: &Outages) -> bool {
        outages.block(&self.from, &self.to) || outages.block(&self.to, &self.from)
    }

    /// Returns once a partition in either direction has outlasted this end's timeout.
    async fn timed_out(&self) {
        loop {
            self.until(|outages| self.is_cut(outages)).await;
            if timeout(self.timeout, self.until(|outages| !self.is_cut(outages))).await.is_err() {
                return;
            }
        }
    }

    async fn until(&self, holds: impl FnMut(&Outages) -> bool) {
        _ = self.network.outages.subscribe().wait_for(holds).await;
    }
}
