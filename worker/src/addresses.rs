//! The fleet's own addresses, which no sandbox may reach even where they are public.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use coppice_proto::network::IpNet;
use futures::future::join_all;
use tokio::{net::lookup_host, sync::watch, time::timeout};

/// A host name can come to mean another address.
const LOOK_UP_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Addresses {
    /// This worker's endpoint, which may be a forwarded one that is on none of its links.
    own: String,
    schedulers: watch::Sender<Vec<String>>,
    pub ranges: watch::Sender<Vec<IpNet>>,
}

impl Addresses {
    pub fn new(own: String) -> Self {
        Self { own, ..Self::default() }
    }

    pub fn set_schedulers(&self, endpoints: &[String]) {
        self.schedulers.send_replace(endpoints.to_vec());
    }

    /// Keeps `ranges` up to date.
    pub async fn follow(&self) -> Infallible {
        let (mut schedulers, mut known) = (self.schedulers.subscribe(), BTreeMap::new());
        loop {
            // Until then, a list would lack the addresses that matter most.
            _ = schedulers.wait_for(|endpoints| !endpoints.is_empty()).await;
            let mut endpoints = schedulers.borrow_and_update().clone();
            endpoints.push(self.own.clone());
            let answers = join_all(endpoints.iter().map(|endpoint| resolve(endpoint))).await;
            known.retain(|endpoint, _| endpoints.contains(endpoint));
            // One that does not resolve just now keeps the addresses that it had.
            known.extend(endpoints.into_iter().zip(answers).filter_map(|(at, it)| Some((at, it?))));
            self.ranges.send_replace(known.values().flatten().copied().collect());
            _ = timeout(LOOK_UP_EVERY, schedulers.changed()).await;
        }
    }
}

async fn resolve(endpoint: &str) -> Option<Vec<IpNet>> {
    if endpoint.starts_with("unix:") {
        return None;
    }
    Some(lookup_host(endpoint).await.ok()?.map(|address| address.ip().into()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_endpoint_with_an_address_is_listed() {
        let addresses = Addresses::new("203.0.113.9:7871".into());
        addresses.set_schedulers(&["[2001:db8::1]:7870".into(), "unix:///run/s.sock".into()]);
        let mut ranges = addresses.ranges.subscribe();
        tokio::select! {
            never = addresses.follow() => match never {},
            changed = ranges.changed() => changed.unwrap(),
        }
        let listed: Vec<_> = ranges.borrow().iter().map(IpNet::to_string).collect();
        assert_eq!(listed, ["203.0.113.9/32", "2001:db8::1/128"]);
    }
}
