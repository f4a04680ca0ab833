//! The fleet's own addresses, which no sandbox may reach even where they are public.

use std::{convert::Infallible, time::Duration};

use coppice_egress::EndpointResolver;
use coppice_mesh::Schedulers;
use coppice_proto::{
    cluster::{Empty, fleet_client::FleetClient},
    network::IpNet,
};
use tokio::{sync::watch, time::timeout};

/// The list is refreshed because workers join, and a host name can move to another address.
const LOOK_UP_EVERY: Duration = Duration::from_secs(60);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct FleetAddresses {
    /// This worker's endpoint. It may be forwarded, and so on none of the host's interfaces.
    own: String,
    leader: Schedulers,
    schedulers: watch::Sender<Vec<String>>,
    pub ranges: watch::Sender<Vec<IpNet>>,
}

impl FleetAddresses {
    pub fn new(own: String, leader: Schedulers) -> Self {
        Self { own, leader, schedulers: watch::Sender::default(), ranges: watch::Sender::default() }
    }

    pub fn set_schedulers(&self, endpoints: &[String]) {
        self.schedulers.send_replace(endpoints.to_vec());
    }

    /// Keeps `ranges` up to date.
    pub async fn refresh_loop(&self) -> Infallible {
        let (mut schedulers, mut resolver) =
            (self.schedulers.subscribe(), EndpointResolver::default());
        let (mut fleet, mut workers) = (FleetClient::new(self.leader.clone()), Vec::new());
        loop {
            // Publish nothing before the schedulers are known, since their addresses matter most.
            _ = schedulers.wait_for(|endpoints| !endpoints.is_empty()).await;
            let mut endpoints = schedulers.borrow_and_update().clone();
            if let Ok(Ok(listed)) = timeout(RESPONSE_TIMEOUT, fleet.list_workers(Empty {})).await {
                workers = listed.into_inner().items;
            }
            endpoints.extend(workers.iter().chain([&self.own]).cloned());
            self.ranges.send_replace(resolver.resolve(endpoints).await);
            _ = timeout(LOOK_UP_EVERY, schedulers.changed()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use coppice_mesh::{Dialer, Link};
    use coppice_proto::cluster::Endpoints;
    use tonic::server::Grpc;
    use tonic_prost::ProstCodec;
    use tower::service_fn;

    use super::*;

    #[tokio::test]
    async fn each_endpoint_with_an_address_is_listed() {
        let leader = service_fn(|request| async {
            let items = vec!["203.0.113.10:7871".to_owned()];
            let answer = service_fn(move |_: tonic::Request<Empty>| {
                ready(Ok(tonic::Response::new(Endpoints { items: items.clone() })))
            });
            Ok(Grpc::new(ProstCodec::default()).unary(answer, request).await)
        });
        let dialer = Dialer::new(move |_, _| Ok(Link::new(leader)));
        let leader = Schedulers::new(&dialer, &["leader"]).unwrap();
        let addresses = FleetAddresses::new("203.0.113.9:7871".into(), leader);
        addresses.set_schedulers(&["[2001:db8::1]:7870".into(), "unix:///run/s.sock".into()]);
        let mut ranges = addresses.ranges.subscribe();
        tokio::select! {
            never = addresses.refresh_loop() => match never {},
            changed = ranges.changed() => changed.unwrap(),
        }
        let listed: Vec<_> = ranges.borrow().iter().map(IpNet::to_string).collect();
        assert_eq!(listed, ["203.0.113.10/32", "203.0.113.9/32", "2001:db8::1/128"]);
    }
}
