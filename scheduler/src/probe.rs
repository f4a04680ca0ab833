//! A scheduler's readiness and gauges. Only the leader reports the fleet's gauges, so that a sum
//! over schedulers counts nothing twice.

use coppice_proto::cluster::{
    FleetStatus, Pool, Resources, State, WorkerStatus, worker_status::Condition,
};
use coppice_telemetry::{Probe, Scrape};

use crate::Scheduler;

const STATES: [State; 8] = [
    State::Starting,
    State::Running,
    State::Paused,
    State::Suspending,
    State::Suspended,
    State::Resuming,
    State::Failed,
    State::Unreachable,
];
const CONDITIONS: [(&str, Condition); 5] = [
    ("ready", Condition::Ready),
    ("cordoned", Condition::Cordoned),
    ("draining", Condition::Draining),
    ("unreachable", Condition::Unreachable),
    ("lost", Condition::Lost),
];

#[tonic::async_trait]
impl Probe for Scheduler {
    async fn readiness(&self) -> Result<(), String> {
        let (leadership, member) = (&self.0, &self.0.member);
        let status = member.status().await;
        let reason = if leadership.closed.is_cancelled() {
            "has stopped"
        } else if !status.votes {
            "is not a voting member"
        } else if leadership.leader().await.is_ok() {
            return Ok(());
        } else if !status.follows {
            "knows no leader"
        } else if !member.is_caught_up().await {
            "has yet to apply what its leader has committed"
        } else {
            return Ok(());
        };
        Err(format!("this scheduler {reason}"))
    }

    async fn measure(&self, scrape: &mut Scrape) {
        let leader = self.0.leader().await.ok().map(|(leader, _)| leader);
        let status = self.0.member.status().await;
        let knows = leader.is_some() || status.follows;
        scrape.gauge(
            "coppice_raft_is_leader",
            "Whether this scheduler is the Raft leader",
            leader.is_some(),
        );
        scrape.gauge(
            "coppice_raft_leader_known",
            "Whether this scheduler is the leader, or is in contact with the leader",
            knows,
        );
        scrape.gauge("coppice_raft_term", "The current Raft term", status.term);
        scrape.gauge("coppice_raft_voters", "Voting members of the Raft group", status.voters);
        scrape.gauge(
            "coppice_raft_applied_index",
            "The index of the last applied Raft entry",
            status.applied,
        );
        let Some(leader) = leader else { return };
        scrape.gauge(
            "coppice_raft_voters_answering",
            "Voters that are answering the leader",
            status.responding,
        );
        leader.measure(scrape);
        if let Ok(status) = leader.status.fleet_status().await {
            measure_fleet(&status, scrape);
        }
    }
}

fn measure_fleet(FleetStatus { workers, pools, sandboxes, .. }: &FleetStatus, scrape: &mut Scrape) {
    let states = STATES.map(|it| (it.name(), sandboxes.get(it.name()).copied().unwrap_or(0)));
    scrape.gauges("coppice_sandboxes", "The fleet's sandboxes", "state", states);

    let those = |condition| workers.iter().filter(move |it| it.condition() == condition);
    let conditions = CONDITIONS.map(|(name, condition)| (name, those(condition).count() as u64));
    scrape.gauges("coppice_workers", "The fleet's workers", "condition", conditions);

    let mut resource = |name, what, amount: fn(Resources) -> u64| {
        let sum = |side: fn(&WorkerStatus) -> Option<Resources>| {
            those(Condition::Ready).filter_map(side).map(amount).fold(0, u64::saturating_add)
        };
        let sides = [("offered", sum(|it| it.capacity)), ("reserved", sum(|it| it.reserved))];
        scrape.gauges(name, &format!("The {what} of the workers that are ready"), "kind", sides);
    };
    resource("coppice_fleet_vcpus", "vCPUs", |it| it.vcpus);
    resource("coppice_fleet_memory_bytes", "memory", |it| it.memory_mib.saturating_mul(1 << 20));
    resource("coppice_fleet_disk_bytes", "disk", |it| it.disk_mib.saturating_mul(1 << 20));

    let sum = |count: fn(&Pool) -> u32| pools.iter().map(|it| u64::from(count(it))).sum();
    let pooled = [
        ("target", sum(|it| it.target)),
        ("max_target", sum(|it| it.max_target.unwrap_or(it.target))),
        ("wanted", sum(|it| it.wanted.unwrap_or(it.target))),
        ("ready", sum(|it| it.ready)),
    ];
    scrape.gauges("coppice_pooled_vms", "The VMs of all warm pools", "kind", pooled);
}
