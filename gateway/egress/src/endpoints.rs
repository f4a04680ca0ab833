//! Turns the endpoints of the fleet's nodes into the addresses that tenants may not reach.

use std::collections::BTreeMap;

use coppice_proto::network::IpNet;
use futures::future::join_all;
use tokio::net::lookup_host;

#[derive(Default)]
pub struct EndpointResolver {
    known: BTreeMap<String, Vec<IpNet>>,
}

impl EndpointResolver {
    /// An endpoint that fails to resolve keeps the addresses that it had at the last call.
    pub async fn resolve(&mut self, endpoints: Vec<String>) -> Vec<IpNet> {
        let answers = join_all(endpoints.iter().map(|endpoint| look_up(endpoint))).await;
        self.known.retain(|endpoint, _| endpoints.contains(endpoint));
        self.known
            .extend(endpoints.into_iter().zip(answers).filter_map(|(at, it)| Some((at, it?))));
        self.known.values().flatten().copied().collect()
    }
}

async fn look_up(endpoint: &str) -> Option<Vec<IpNet>> {
    if endpoint.starts_with("unix:") {
        return None;
    }
    Some(lookup_host(endpoint).await.ok()?.map(|address| address.ip().into()).collect())
}
