//! The only code that opens a connection to the outside.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use coppice_proto::network::Host;

use super::{flow::Flow, socket::Socket};
use crate::{
    gateway::{Attempt, Gateway},
    refusal::Refusal,
    sandbox::Route,
    tcp,
};

/// Connects to `route`, and says which rule allowed it. Each address is checked just before it is
/// dialled, so it does not matter what the name resolved to at any other time. An upstream proxy is
/// asked for that same address.
pub async fn dial(flow: &Flow, route: &Route) -> Result<(Socket, Arc<str>), Refusal> {
    let (sandbox, gateway) = (&flow.sandbox, &flow.sandbox.gateway);
    // Check the policy first, so that not even a DNS query is sent for a refused name.
    route.check(&sandbox.rules().policy)?;
    let permit = sandbox.upstream_permit().await?;
    let addresses = gateway.addresses_to_dial(&route.host, route.port).await?;

    let (mut refusal, mut failure) = (None, None);
    for address in addresses {
        let permitted = match address {
            Some(address) => gateway.check_address(address, route.port).await,
            None => Ok(()),
        };
        match permitted.and_then(|()| sandbox.grant(route, address, &flow.looked_up, &flow.tasks)) {
            Ok((grant, rule)) => match connect(gateway, flow, route, address).await? {
                Ok(tcp) => return Ok((Socket::upstream(tcp, flow, permit, grant), rule)),
                Err(why) => failure = Some(why),
            },
            Err(why) => refusal = Some(why),
        }
    }
    Err(failure.or(refusal).unwrap_or_else(|| Refusal::Failed("the name has no address".into())))
}

async fn connect(
    gateway: &Gateway,
    flow: &Flow,
    route: &Route,
    address: Option<IpAddr>,
) -> Attempt {
    let address = address.map(|it| it.to_canonical());
    let target = address.map_or_else(|| route.host.clone(), Host::Address);
    let proxy = gateway.proxy_for(&route.host, route.port).filter(|proxy| {
        // Under `public`, a guest connects to the address of a name that may be on the bypass list.
        let looked_up = flow.looked_up.first().filter(|_| route.host == flow.destination);
        proxy.carries(&target, route.port)
            && looked_up.is_none_or(|name| proxy.carries(&Host::Name(name.clone()), route.port))
    });
    match (proxy, address) {
        // The future is boxed, so that direct connections do not pay for its size.
        (Some(proxy), _) => Box::pin(proxy.tunnel(&target, route.port)).await,
        (None, Some(address)) => {
            let tcp = tcp::connect(SocketAddr::new(address, route.port)).await;
            Ok(tcp.map_err(Refusal::failed("connecting")))
        }
        (None, None) => Err(Refusal::Unresolved),
    }
}
