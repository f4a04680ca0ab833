//! The only code that opens a guest's connection to the outside.

use std::sync::Arc;

use super::{flow::Flow, socket::Socket};
use crate::{refusal::Refusal, sandbox::Route};

/// Connects to `route`, and says which rule allowed it. Each address is checked just before it is
/// dialled, so it does not matter what the name resolved to at any other time. An upstream proxy is
/// asked for that same address.
pub async fn dial(flow: &Flow, route: &Route) -> Result<(Socket, Arc<str>), Refusal> {
    let (sandbox, outbound) = (&flow.sandbox, &flow.sandbox.gateway.outbound);
    // Check the policy first, so that not even a DNS query is sent for a refused name.
    route.check(&sandbox.rules().policy)?;
    let permit = sandbox.upstream_permit().await?;
    let addresses = outbound.addresses_to_dial(&route.host, route.port).await?;
    // Under `public`, a guest connects to the address of a name that may be on the bypass list.
    let alias = flow.looked_up.first().filter(|_| route.host == flow.destination);

    let (mut refusal, mut failure) = (None, None);
    for address in addresses {
        let permitted = match address {
            Some(address) => outbound.check_address(address, route.port).await,
            None => Ok(()),
        };
        match permitted.and_then(|()| sandbox.grant(route, address, &flow.looked_up, &flow.tasks)) {
            Ok((grant, rule)) => {
                match outbound.connect(&route.host, alias, address, route.port).await? {
                    Ok(tcp) => return Ok((Socket::upstream(tcp, flow, permit, grant), rule)),
                    Err(why) => failure = Some(why),
                }
            }
            Err(why) => refusal = Some(why),
        }
    }
    Err(failure.or(refusal).unwrap_or_else(|| Refusal::Failed("the name has no address".into())))
}
