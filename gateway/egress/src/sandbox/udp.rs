//! A sandbox's open UDP ports and flows. A flow is the traffic between one of the guest's sockets
//! and one server.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddrV4,
    sync::{Arc, Weak, atomic::AtomicBool},
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::net::UdpSocket;

use super::TaskGroup;

/// A guest never says that it has finished with a flow. So at the limit, a new flow replaces the
/// one on which the guest sent least recently.
const MAX_FLOWS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub guest: SocketAddrV4,
    /// The synthetic address and the port that the guest sent to.
    pub target: SocketAddrV4,
}

pub struct UdpFlow {
    pub server: UdpSocket,
    /// Whether the guest has sent anything since the flow's task last looked.
    pub is_used: AtomicBool,
}

pub struct UdpTable {
    /// The tasks that serve each port.
    ports: Mutex<HashMap<u16, TaskGroup>>,
    /// Only its task owns a flow, so the socket closes when that task ends.
    flows: Mutex<LruCache<FlowKey, (Weak<UdpFlow>, TaskGroup)>>,
}

impl Default for UdpTable {
    fn default() -> Self {
        Self { ports: Mutex::default(), flows: Mutex::new(LruCache::unbounded()) }
    }
}

impl UdpTable {
    pub fn missing_ports(&self, wanted: BTreeSet<u16>) -> Vec<u16> {
        let ports = self.ports.lock();
        wanted.into_iter().filter(|port| !ports.contains_key(port)).collect()
    }

    pub fn add_port(&self, port: u16, tasks: TaskGroup) {
        if let Some(replaced) = self.ports.lock().insert(port, tasks) {
            replaced.cancel();
        }
    }

    /// Cancels the tasks of the ports that are not `wanted`, and returns them.
    pub fn close_other_ports(&self, wanted: &BTreeSet<u16>) -> Vec<TaskGroup> {
        let mut ports = self.ports.lock();
        let closed = ports.extract_if(|port, _| !wanted.contains(port));
        let closed: Vec<_> = closed.map(|(_, tasks)| tasks).collect();
        closed.iter().for_each(TaskGroup::cancel);
        closed
    }

    pub fn flow(&self, key: &FlowKey) -> Option<Arc<UdpFlow>> {
        let mut flows = self.flows.lock();
        let (flow, tasks) = flows.get(key)?;
        flow.upgrade().filter(|_| !tasks.is_cancelled())
    }

    pub fn add_flow(&self, key: FlowKey, flow: &Arc<UdpFlow>, tasks: TaskGroup) {
        let mut flows = self.flows.lock();
        flows.put(key, (Arc::downgrade(flow), tasks));
        if flows.len() > MAX_FLOWS
            && let Some((_, (_, oldest))) = flows.pop_lru()
        {
            oldest.cancel();
        }
    }
}
