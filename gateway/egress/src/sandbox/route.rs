//! Where a connection goes, and whether a policy allows it to.

use std::{net::IpAddr, sync::Arc};

use coppice_proto::network::{Host, InspectionMode, Name, Policy};

use super::Protocol;
use crate::{gateway::aliases, refusal::Refusal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// What the gateway dials.
    pub host: Host,
    pub port: u16,
    pub protocol: Protocol,
    pub host_check: HostCheck,
}

/// What is known about the site that the server is asked for. Several may share an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostCheck {
    None,
    /// The guest named this site, which may differ from the host that is dialled.
    Claimed(Host),
    /// The TLS hello names the host.
    Sni,
    /// Each request names the host.
    PerRequest,
}

impl Route {
    /// Returns the rule that allows the route.
    pub fn check(&self, policy: &Policy) -> Result<Arc<str>, Refusal> {
        if self.protocol == Protocol::Udp {
            return policy.decide_udp(&self.host, self.port)?.ok_or(Refusal::NoUdpRule);
        }
        let allowed = policy.decide(&self.host, self.port)?;
        if let HostCheck::Claimed(claim) = &self.host_check {
            policy.check_not_denied(claim, self.port)?;
        }
        match (allowed.inspection_mode, &self.host_check) {
            (InspectionMode::Relay | InspectionMode::DenyListOnly | InspectionMode::Detect, _)
            | (InspectionMode::Passthrough, HostCheck::Sni)
            | (_, HostCheck::PerRequest) => Ok(allowed.rule),
            (InspectionMode::Passthrough | InspectionMode::Inspect, _) => {
                Err(Refusal::Unchecked(allowed.rule))
            }
        }
    }

    /// As [`Self::check`], once the host has resolved to `address`, or has been left to the
    /// upstream proxy to resolve.
    pub fn check_at(&self, policy: &Policy, address: Option<IpAddr>) -> Result<Arc<str>, Refusal> {
        if let Some(address) = address {
            aliases(address).try_for_each(|address| policy.check_resolved(address, self.port))?;
        } else if let Some(rule) = policy.denied_range(self.port) {
            return Err(Refusal::UncheckedRange(rule));
        }
        self.check(policy)
    }

    /// Whether an open connection may stay under a new policy. `looked_up` has the names for which
    /// the guest was given the address that it connected to.
    pub fn check_again(
        &self,
        policy: &Policy,
        address: Option<IpAddr>,
        looked_up: &[Name],
    ) -> Result<(), Refusal> {
        let names =
            if address.is_some_and(|it| self.host == Host::Address(it)) { looked_up } else { &[] };
        if self.host_check == HostCheck::None {
            // The connection was not read, so it may be for any of the names.
            for name in names {
                policy.check_not_denied(&Host::Name(name.clone()), self.port)?;
            }
        }
        let checked = self.check_at(policy, address).or_else(|why| {
            let Some(name) = names.first() else { return Err(why) };
            Self { host: Host::Name(name.clone()), ..self.clone() }.check_at(policy, address)
        });
        checked.map(drop)
    }

    /// The host to name in a refusal.
    pub fn refused_host(&self) -> &Host {
        match &self.host_check {
            HostCheck::Claimed(claim) => claim,
            _ => &self.host,
        }
    }
}
