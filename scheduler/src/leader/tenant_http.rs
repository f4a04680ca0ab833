//! The leader's HTTP client for the URLs that tenants choose, which knows the fleet's addresses.

use std::{sync::Arc, time::Duration};

use coppice_egress::{EndpointResolver, HttpClient};
use coppice_proto::Result;
use http::Uri;
use tokio::time::timeout;

use super::{context::Context, validate::invalid};

/// How long a call waits to learn whether a new URL is refused.
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// Workers join, and a node's name can move to another address.
const FLEET_LOOKUP_INTERVAL: Duration = Duration::from_secs(60);

/// Refuses a URL that the address rules forbid. A name that does not resolve yet passes, since every
/// connection is checked anyway.
pub async fn check_url(cx: &Arc<Context>, field: &str, url: &Uri) -> Result<()> {
    match timeout(CHECK_TIMEOUT, async { client(cx).await.check(url).await }).await {
        Ok(Err(why)) if why.is_refusal() => Err(invalid(format!("`{field}` is refused: {why}"))),
        _ => Ok(()),
    }
}

/// The first call looks up the fleet's addresses, so a leader that makes no request never does.
pub async fn client(cx: &Arc<Context>) -> &HttpClient {
    let start = || async {
        let (own, mut resolver) = (cx.clone(), EndpointResolver::default());
        look_up_fleet(cx, &mut resolver).await;
        cx.spawn(async move {
            loop {
                _ = timeout(FLEET_LOOKUP_INTERVAL, own.replica.endpoints().changed()).await;
                look_up_fleet(&own, &mut resolver).await;
            }
        });
    };
    cx.http_knows_fleet.get_or_init(start).await;
    &cx.config.http_client
}

async fn look_up_fleet(cx: &Context, resolver: &mut EndpointResolver) {
    let mut endpoints = cx.replica.endpoints().borrow().clone();
    cx.replica.read_local(|ledger| {
        endpoints.extend(ledger.hosts.values().map(|host| host.worker.info.endpoint.clone()));
    });
    cx.config.http_client.set_fleet(resolver.resolve(endpoints).await);
}
