//! Where a connection goes, and whether a policy allows it to.

use std::{net::IpAddr, sync::Arc};

use coppice_proto::network::{Host, InspectionMode, Policy};

use super::Protocol;
use crate::{gateway::aliases, refusal::Refusal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// What the gateway dials.
    pub host: Host,
    pub port: u16,
    pub protocol: Protocol,
    pub checked: Checked,
}

/// What is known about the site that the server is asked for. Several may share an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Checked {
    Nothing,
    /// The guest named this site, which may differ from the host that is dialled.
    Claim(Host),
    /// The TLS hello names the host.
    TlsName,
    /// Each request names the host.
    Requests,
}

impl Route {
    /// Returns the rule that allows the route.
    pub fn check(&self, policy: &Policy) -> Result<Arc<str>, Refusal> {
        let allowed = policy.decide(&self.host, self.port)?;
        if let Checked::Claim(claim) = &self.checked {
            policy.check_not_denied(claim, self.port)?;
        }
        match (allowed.inspection_mode, &self.checked) {
            (InspectionMode::Relay | InspectionMode::Screen | InspectionMode::Detect, _)
            | (InspectionMode::Passthrough, Checked::TlsName)
            | (_, Checked::Requests) => Ok(allowed.rule),
            (InspectionMode::Passthrough | InspectionMode::Inspect, _) => {
                Err(Refusal::Unchecked(allowed.rule))
            }
        }
    }

    /// As [`Self::check`], once the host has resolved to `address`.
    pub fn check_at(&self, policy: &Policy, address: IpAddr) -> Result<Arc<str>, Refusal> {
        aliases(address).try_for_each(|address| policy.check_resolved(address, self.port))?;
        self.check(policy)
    }

    /// The host to name in a refusal.
    pub fn subject(&self) -> &Host {
        match &self.checked {
            Checked::Claim(claim) => claim,
            _ => &self.host,
        }
    }
}
