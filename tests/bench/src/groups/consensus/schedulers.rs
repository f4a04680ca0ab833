//! Our side: a fleet with no workers, written to as a gateway would.

use std::sync::Arc;

use anyhow::Result;
use coppice_mesh::{Callee, Dialer, Link, Role};
use coppice_proto::{
    Call,
    cluster::{SecretValue, scheduler_client::SchedulerClient},
};
use coppice_tests::{
    Server, eventually,
    fleet::{Fleet, FleetSpec},
};

use super::{ELECTION_TIMEOUT_MS, ElectedLeader, Group, HEARTBEAT_MS, VALUE_BYTES};

pub struct Schedulers {
    /// The schedulers are its first nodes.
    fleet: Arc<Fleet>,
    links: Vec<Link>,
}

impl Schedulers {
    pub async fn start() -> Result<Self> {
        let scheduler_settings =
            format!("heartbeat_ms = {HEARTBEAT_MS}\nelection_timeout_ms = {ELECTION_TIMEOUT_MS}\n");
        let plan = FleetSpec {
            namespaced: false,
            workers: 0,
            gateways: 1,
            scheduler_settings,
            ..FleetSpec::default()
        };
        let fleet = Fleet::start(plan).await?;
        let dialer = Dialer::secure(&fleet.authority().identity(Role::Gateway, "bench")?);
        let endpoints = fleet.scheduler_endpoints();
        let links = endpoints.iter().map(|endpoint| dialer.link(endpoint, Callee::AnyScheduler));
        Ok(Self { links: links.collect::<Result<_, _>>()?, fleet })
    }
}

impl Group for Schedulers {
    fn server(&self, member: usize) -> &Server {
        &self.fleet.nodes()[member]
    }

    fn launch(&self, member: usize) -> Result<()> {
        self.fleet.nodes()[member].launch()
    }

    async fn settle(&self) -> Result<ElectedLeader> {
        eventually("the schedulers to settle", async || {
            let Ok(list) = self.fleet.members() else { return Ok(None) };
            let whole = list.items.iter().all(|member| member.reachable && member.behind == 0);
            let member = self.fleet.nodes().iter().position(|node| node.name == list.leader);
            Ok(member.filter(|_| whole).map(|member| ElectedLeader { member, term: list.term }))
        })
        .await
    }

    fn write(
        &self,
        member: usize,
        key: usize,
    ) -> impl Future<Output = Result<()>> + Send + 'static {
        let secret = SecretValue {
            name: format!("KEY_{key}"),
            value: "x".repeat(VALUE_BYTES),
            hosts: vec!["example.test".into()],
        };
        let request = Call { tenant: "default".into(), ..Call::default() }.request(secret);
        let mut client = SchedulerClient::new(self.links[member].clone());
        async move { Ok(client.set_secret(request).await.map(drop)?) }
    }
}
