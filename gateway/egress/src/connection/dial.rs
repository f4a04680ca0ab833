//! The only code that opens a connection to the outside.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use coppice_proto::network::Host;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::{net::TcpStream, time::timeout};

use super::{flow::Flow, socket::Socket};
use crate::{refusal::Refusal, sandbox::Route, tcp::limit_unsent};

/// The timeout applies to each of a name's addresses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// TCP keepalive finds dead peers, and keeps a NAT from forgetting a quiet connection.
const KEEPALIVE_S: u32 = 60;

/// Connects to `route`, and says which rule allowed it. Each address is checked just before it is
/// dialled, so it does not matter what the name resolved to at any other time.
pub async fn dial(flow: &Flow, route: &Route) -> Result<(Socket, Arc<str>), Refusal> {
    let (sandbox, gateway) = (&flow.sandbox, &flow.sandbox.gateway);
    // Check the policy first, so that not even a DNS query is sent for a refused name.
    route.check(&sandbox.rules().policy)?;
    let permit = sandbox.upstream_permit().await?;
    let addresses = match &route.host {
        Host::Name(name) => gateway.resolver.resolve(name).await?.into_addresses(),
        Host::Address(address) => Arc::from([*address]),
    };

    let (mut refusal, mut failure) = (None, None);
    for &address in addresses.iter() {
        let permitted = gateway.address_filter.check(address);
        match permitted.and_then(|()| sandbox.grant(route, address, &flow.looked_up, &flow.tasks)) {
            Ok((grant, rule)) => match connect(address, route.port).await {
                Ok(tcp) => return Ok((Socket::upstream(tcp, flow, permit, grant), rule)),
                Err(error) => failure = Some(Refusal::failed("connecting")(error)),
            },
            Err(why) => refusal = Some(why),
        }
    }
    Err(failure.or(refusal).unwrap_or_else(|| Refusal::Failed("the name has no address".into())))
}

async fn connect(address: IpAddr, port: u16) -> io::Result<TcpStream> {
    let address = SocketAddr::new(address.to_canonical(), port);
    let tcp = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    tcp.set_nodelay(true)?;
    limit_unsent(&tcp)?;
    setsockopt(&tcp, sockopt::KeepAlive, &true)?;
    setsockopt(&tcp, sockopt::TcpKeepIdle, &KEEPALIVE_S)?;
    Ok(tcp)
}
