//! What all the sandboxes of one gateway share.

mod address_filter;
mod certificates;
mod pipes;
mod proxy;
mod resolver;
mod trust;

use std::{net::IpAddr, sync::Arc, time::Duration};

use coppice_proto::network::{Host, Name};
use rustls::ClientConfig;

use self::{address_filter::AddressFilter, certificates::Certificates, pipes::Pipes, proxy::Proxy};
pub use self::{
    address_filter::aliases,
    pipes::PIPE_BYTES,
    proxy::{Attempt, handshake},
    resolver::{Resolved, Resolver, names_in},
};
use crate::{
    config::{Config, Limits},
    error::Result,
    refusal::{Refusal, Reserved},
};

/// Stands for a port that is not known yet. Only bypass entries that have no port match it.
pub const ANY_PORT: u16 = 0;

pub struct Gateway {
    pub address_filter: AddressFilter,
    pub resolver: Resolver,
    pub proxy: Option<Proxy>,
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
            proxy: config.upstream_proxy.clone().map(Proxy::new),
            trust: trust::load(config.upstream_ca.as_deref())?,
            certificates: Certificates::default(),
            pipes: Pipes::default(),
            limits: config.limits,
            handshake_time: config.handshake_time,
        })
    }

    /// The upstream proxy, unless there is none or `host` is on its bypass list.
    pub fn proxy_for(&self, host: &Host, port: u16) -> Option<&Proxy> {
        self.proxy.as_ref().filter(|proxy| proxy.carries(host, port))
    }

    pub async fn resolve(&self, name: &Name, port: u16) -> Result<Resolved, Refusal> {
        match self.proxy_for(&Host::Name(name.clone()), port) {
            // The future is boxed, so that direct connections do not pay for its size.
            Some(proxy) => Box::pin(proxy.resolve(&self.resolver, name)).await,
            None => self.resolver.resolve(name).await,
        }
    }

    /// The addresses to try, which are yet to be checked. `None` asks the proxy for the name.
    pub async fn addresses_to_dial(
        &self,
        host: &Host,
        port: u16,
    ) -> Result<Vec<Option<IpAddr>>, Refusal> {
        let resolved = match host {
            Host::Address(address) => return Ok(vec![Some(*address)]),
            Host::Name(name) => self.resolve(name, port).await,
        };
        match resolved {
            Ok(Resolved::LeftToProxy) => Ok(vec![None]),
            Ok(Resolved::Addresses(found)) if !found.is_empty() => {
                Ok(found.iter().copied().map(Some).collect())
            }
            Ok(_) | Err(Refusal::Failed(_)) if self.proxy_for(host, port).is_some() => {
                Err(Refusal::Unresolved)
            }
            Ok(_) => Ok(Vec::new()),
            Err(why) => Err(why),
        }
    }

    /// Refuses what no policy may reach.
    pub async fn check_address(&self, address: IpAddr, port: u16) -> Result<(), Refusal> {
        self.address_filter.check(address)?;
        if let Some(proxy) = &self.proxy
            && proxy.is_at(address, port).await?
        {
            return Err(Refusal::ReservedAddress(Reserved::Own));
        }
        Ok(())
    }

    /// The addresses of `host` that some policy could allow, for the worker to dial by itself.
    pub async fn resolve_allowed(&self, host: &str) -> Result<Vec<IpAddr>, Refusal> {
        let addresses = match (host.parse(), Name::parse(host)) {
            (Ok(address), _) => Arc::from([address]),
            (_, Some(name)) => self.resolve(&name, ANY_PORT).await?.into_addresses(),
            _ => return Err(Refusal::Malformed("it is neither a name nor an address")),
        };
        let checked =
            addresses.iter().map(|&address| self.address_filter.check(address).map(|()| address));
        let (allowed, mut refused): (Vec<_>, Vec<_>) = checked.partition(Result::is_ok);
        let refusal = refused.pop().filter(|_| allowed.is_empty());
        allowed.into_iter().chain(refusal).collect()
    }
}
