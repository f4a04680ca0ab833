//! The state that all the work on one guest connection shares.

use std::sync::Arc;

use coppice_proto::network::{Host, InspectionMode, Policy};

use super::jobs::Jobs;
use crate::{
    refusal::Refusal,
    sandbox::{
        HostCheck, LookedUp, MemoryAccount, Protocol, Route, Sandbox, SyntheticDns, TaskGroup,
        logged_host,
    },
};

/// One connection from a guest.
#[derive(Clone)]
pub struct Flow {
    pub sandbox: Arc<Sandbox>,
    pub tasks: TaskGroup,
    pub jobs: Jobs,
    pub account: Arc<MemoryAccount>,
    /// The address that the guest connected to, or the name that it stands for.
    pub destination: Host,
    /// If the destination is a real address, the names for which the guest was given it.
    pub looked_up: LookedUp,
    pub port: u16,
}

impl Flow {
    /// How the policy treats the address that the guest connected to.
    pub fn inspection_mode(&self, policy: &Policy) -> Result<InspectionMode, Refusal> {
        if SyntheticDns::is_unknown(&self.destination) {
            return Err(Refusal::UnknownSyntheticAddress);
        }
        Ok(policy.decide(&self.destination, self.port)?.inspection_mode)
    }

    pub fn log_allowed(&self, route: &Route, rule: Arc<str>) {
        self.sandbox.log.allowed(route.protocol, &self.logged(&route.host), self.port, rule);
    }

    pub fn log_refused(&self, protocol: Protocol, host: &Host, why: &Refusal) {
        self.sandbox.log.refused(protocol, &self.logged(host), self.port, why);
    }

    fn logged(&self, host: &Host) -> Host {
        if *host == self.destination { logged_host(host, &self.looked_up) } else { host.clone() }
    }

    pub fn route(&self, host: Host, protocol: Protocol, host_check: HostCheck) -> Route {
        Route { host, port: self.port, protocol, host_check }
    }
}
