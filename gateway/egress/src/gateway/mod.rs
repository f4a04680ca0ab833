//! What all the sandboxes of one gateway share.

mod address_filter;
mod certificates;
mod pipes;
mod resolver;
mod trust;

use std::{net::IpAddr, sync::Arc, time::Duration};

use coppice_proto::network::Name;
use rustls::ClientConfig;

use self::{
    address_filter::AddressFilter, certificates::Certificates, pipes::Pipes, resolver::Resolver,
};
pub use self::{
    address_filter::aliases,
    pipes::PIPE_BYTES,
    resolver::{Resolved, names_in},
};
use crate::{
    config::{Config, Limits},
    error::Result,
    refusal::Refusal,
};

pub struct Gateway {
    pub address_filter: AddressFilter,
    pub resolver: Resolver,
    pub trust: ClientConfig,
    pub certificates: Certificates,
    pub pipes: Pipes,
    pub limits: Limits,
    pub handshake_time: Duration,
}

impl Gateway {
    /// Reads every file that the gateway will ever need.
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            address_filter: AddressFilter::new(config.open_ranges.clone(), config.fleet.clone()),
            resolver: Resolver::new(config.resolver, config.internal_zones.clone()),
            trust: trust::load(config.upstream_ca.as_deref())?,
            certificates: Certificates::default(),
            pipes: Pipes::default(),
            limits: config.limits,
            handshake_time: config.handshake_time,
        })
    }

    /// The addresses of `host` that some policy could allow, for the worker to dial by itself.
    pub async fn resolve_allowed(&self, host: &str) -> Result<Vec<IpAddr>, Refusal> {
        let addresses = match (host.parse(), Name::parse(host)) {
            (Ok(address), _) => Arc::from([address]),
            (_, Some(name)) => self.resolver.resolve(&name).await?.into_addresses(),
            _ => return Err(Refusal::Malformed("it is neither a name nor an address")),
        };
        let checked =
            addresses.iter().map(|&address| self.address_filter.check(address).map(|()| address));
        let (allowed, mut refused): (Vec<_>, Vec<_>) = checked.partition(Result::is_ok);
        let refusal = refused.pop().filter(|_| allowed.is_empty());
        allowed.into_iter().chain(refusal).collect()
    }
}
