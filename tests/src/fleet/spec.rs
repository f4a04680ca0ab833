//! What a fleet is to consist of, and the files that an operator would write for it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use coppice_mesh::Role;

use super::node::Node;
use crate::Settings;

#[derive(Clone, Debug)]
pub struct FleetSpec {
    pub schedulers: u8,
    /// Schedulers that are not founders. They are configured, but not started.
    pub spares: u8,
    pub workers: u8,
    pub gateways: u8,
    /// Each node has a network namespace, behind HAProxy and with S3 for a store. Without this
    /// all are on loopback, where this process can call them, and the store is a directory.
    pub namespaced: bool,
    /// More lines for each scheduler's and each worker's file.
    pub scheduler_settings: String,
    pub worker_settings: String,
    /// The directory for the fleet's files, in place of a temporary one.
    pub dir: Option<PathBuf>,
    /// The build that every node runs until it is upgraded.
    pub binary: PathBuf,
}

impl Default for FleetSpec {
    fn default() -> Self {
        Self {
            schedulers: 3,
            spares: 0,
            workers: 2,
            gateways: 2,
            namespaced: true,
            scheduler_settings: String::new(),
            worker_settings: String::new(),
            dir: None,
            binary: Settings::get().binary.clone(),
        }
    }
}

impl FleetSpec {
    /// Each node's role, name and address, given the address of each host number.
    pub(super) fn node_addresses(
        &self,
        host: impl Fn(u8) -> Ipv4Addr,
    ) -> Vec<(Role, String, SocketAddr)> {
        let roles = [
            (Role::Scheduler, self.schedulers + self.spares, 10, 7870),
            (Role::Gateway, self.gateways, 20, 7878),
            (Role::Worker, self.workers, 100, 7871),
        ];
        let mut node_addresses = Vec::new();
        for (role, count, first_host, port) in roles {
            for number in 1..=count {
                let address = SocketAddr::from((host(first_host + number), port));
                node_addresses.push((role, format!("{role}-{number}"), address));
            }
        }
        node_addresses
    }

    pub(super) fn config(&self, node: &Node, founders: &[Node], store: &str, front: u16) -> String {
        let Node { name, address, .. } = node;
        let list = |item: fn(&Node) -> String| Vec::from_iter(founders.iter().map(item)).join(", ");
        let joining = format!(
            "schedulers = [{}]\njoin_token_file = \"{name}.token\"\n",
            list(|it| format!("\"{}\"", it.address))
        );
        let own = match node.role {
            Role::Scheduler => format!(
                "store = {store:?}\ncluster_key_file = \"cluster.key\"\nfounders = {{ {} }}\n{}",
                list(|it| format!("{} = \"{}\"", it.name, it.address)),
                self.scheduler_settings
            ),
            Role::Worker => format!(
                "{joining}store = {store:?}\nvmm = {:?}\nlabels = {{ host = {name:?} }}\n{}",
                Settings::get().vmm,
                self.worker_settings
            ),
            Role::Gateway => format!(
                "{joining}audit_log = \"{name}.audit\"\nport_domain = \"http://localhost:{front}\"\n"
            ),
        };
        let metrics = node.metrics_address();
        format!(
            "name = {name:?}\nlisten = \"{address}\"\nmetrics_listen = \"{metrics}\"\ndata_dir = {name:?}\n{own}"
        )
    }
}
