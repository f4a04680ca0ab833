//! The operator's rules for every outbound connection: how a name is resolved, which addresses are
//! refused, and which connections go through the proxy.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use coppice_proto::network::{Host, Name};

use super::{
    address_filter::AddressFilter,
    proxy::{Attempt, Proxy},
    resolver::{Resolved, Resolver},
};
use crate::{
    config::OutboundConfig,
    refusal::{Refusal, Reserved},
    tcp,
};

/// Stands for a port that is not known yet. Only bypass entries that have no port match it.
pub const ANY_PORT: u16 = 0;

pub struct Outbound {
    pub address_filter: AddressFilter,
    pub resolver: Resolver,
    pub proxy: Option<Proxy>,
}

impl Outbound {
    pub fn new(config: &OutboundConfig) -> Self {
        Self {
            address_filter: AddressFilter::new(config.open_ranges.clone(), config.fleet.clone()),
            resolver: Resolver::new(config.resolver, config.internal_zones.clone()),
            proxy: config.upstream_proxy.clone().map(Proxy::new),
        }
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

    /// Connects to one of [`Self::addresses_to_dial`], which the caller has checked. `alias` is
    /// another name of the host, which may be on the proxy's bypass list.
    pub async fn connect(
        &self,
        host: &Host,
        alias: Option<&Name>,
        address: Option<IpAddr>,
        port: u16,
    ) -> Attempt {
        let address = address.map(|it| it.to_canonical());
        let target = address.map_or_else(|| host.clone(), Host::Address);
        let proxy = self.proxy_for(host, port).filter(|proxy| {
            proxy.carries(&target, port)
                && alias.is_none_or(|name| proxy.carries(&Host::Name(name.clone()), port))
        });
        match (proxy, address) {
            // The future is boxed, so that direct connections do not pay for its size.
            (Some(proxy), _) => Box::pin(proxy.tunnel(&target, port)).await,
            (None, Some(address)) => {
                let tcp = tcp::connect(SocketAddr::new(address, port)).await;
                Ok(tcp.map_err(Refusal::failed("connecting")))
            }
            (None, None) => Err(Refusal::Unresolved),
        }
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
