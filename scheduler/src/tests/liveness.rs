//! Workers that become unreachable, and workers that act for others.

use coppice_mesh::{Node, Peer, Role};
use coppice_proto::cluster::{
    fate::Outcome,
    sandbox_report::{Health, Payload},
    worker_status::Condition,
};
use futures::StreamExt;
use tokio::time::Instant;

use super::*;
use crate::raft::now_ms;

const LEASE: Duration = Duration::from_secs(1);

pub fn failover() -> LifetimeChange {
    LifetimeChange { checkpoint_s: seconds(3600), failover: Some(true), ..Default::default() }
}

fn certified(name: &str, admitted_unix_ms: u64) -> Peer {
    Peer::Node(Node { role: Role::Worker, name: name.into(), admitted_unix_ms })
}

impl TestCluster {
    pub async fn with_short_leases() -> Self {
        let cluster = Self::with(|it| (it.lease, it.unreachable_after) = (LEASE, LEASE / 2)).await;
        cluster.worker.start_heartbeats();
        cluster
    }

    async fn add_worker_with_heartbeats(&self) -> Arc<FakeWorker> {
        let other = self.add_worker("other", |_| {}).await;
        other.start_heartbeats();
        other
    }

    async fn lands_on_other(&self, sandbox: &str, state: State) -> Sandbox {
        let landed = |it: &Sandbox| it.worker() == "other" && it.state() == state;
        until("failover", async || Some(self.get(sandbox).await).filter(landed)).await
    }
}

#[tokio::test]
async fn only_failover_sandboxes_leave_an_unreachable_worker_and_only_after_its_lease() {
    let cluster = TestCluster::with_short_leases().await;
    let saved =
        cluster.create_with("saved", LifetimeChange { ttl_s: seconds(600), ..failover() }).await;
    let checkpoint = cluster.snapshot("saved").await.unwrap();
    cluster.create_with("fresh", failover()).await;
    call!(cluster, pause, of("fresh")).await.unwrap();
    cluster.create("plain").await;
    let assignment = cluster.worker.assignments.lock()[&saved.id].clone();
    cluster.add_worker_with_heartbeats().await;

    // Its stream stays open, as a frozen process's does.
    cluster.worker.stop_heartbeats();
    let asked = Instant::now();
    cluster.worker.fleet().renew(cluster.worker.heartbeat()).await.unwrap();
    let restored = cluster.lands_on_other("saved", State::Running).await;
    assert!(asked.elapsed() > LEASE);
    assert!(saved.expires_unix_ms.is_some());
    assert_eq!((restored.generation, restored.expires_unix_ms), (2, saved.expires_unix_ms));
    assert_eq!(restored.parent_snapshot, Some(checkpoint.id));
    assert_eq!(cluster.lands_on_other("fresh", State::Paused).await.generation, 2);
    assert_eq!(cluster.get("plain").await.state(), State::Unreachable);
    assert_eq!(cluster.fleet().await.sandboxes["unreachable"], 1);

    let probe = cluster.worker.report(&assignment, Payload::Health(Health::default())).await;
    assert_eq!(probe.unwrap_err().code, Code::StaleEpoch);
    cluster.worker.start_heartbeats();
    cluster.reaches("plain", State::Running).await;
}

#[tokio::test]
async fn a_new_leader_waits_out_the_longest_lease_that_any_has_granted() {
    let mut cluster = TestCluster::with(|config| config.lease = 2 * LEASE).await;
    cluster.create_with("a", failover()).await;
    let asked = Instant::now();
    cluster.worker.fleet().renew(cluster.worker.heartbeat()).await.unwrap();
    cluster.config.lease = Duration::from_millis(100);
    cluster.restart().await;
    cluster.worker.disconnect();
    until("failover", async || (cluster.get("a").await.generation == 2).then_some(())).await;
    assert!(asked.elapsed() > 2 * LEASE);
}

#[tokio::test]
async fn failover_counts_only_once_the_worker_has_shown_that_it_heard() {
    let cluster = TestCluster::with_short_leases().await;
    let switch_on = |sandbox: &str, lifetime| {
        let (sandbox, lifetime) = (sandbox.to_owned(), Some(lifetime));
        call!(cluster, update_sandbox, UpdateRequest { sandbox, lifetime, ..Default::default() })
    };
    cluster.create("heard").await;
    cluster.create("unheard").await;
    let alone = LifetimeChange { checkpoint_s: Some(Seconds { value: None }), ..failover() };
    assert!(switch_on("heard", alone).await.unwrap_err().message.contains("checkpoint_s"));
    switch_on("heard", failover()).await.unwrap();
    until("checkpoint", async || cluster.get("heard").await.last_checkpoint_unix_ms).await;
    cluster.add_worker_with_heartbeats().await;

    cluster.worker.disconnect();
    switch_on("unheard", failover()).await.unwrap();
    cluster.lands_on_other("heard", State::Running).await;
    let unheard = cluster.get("unheard").await;
    assert_eq!((unheard.state(), unheard.generation), (State::Unreachable, 1));
}

#[tokio::test]
async fn a_fenced_sandbox_is_restored_and_a_crashed_one_keeps_its_disk() {
    let cluster = TestCluster::new().await;
    for (code, state, generation) in [("fenced", State::Running, 2), ("panic", State::Failed, 1)] {
        cluster.worker.kill(&cluster.create_with(code, failover()).await, code).await;
        let woken = view(call!(cluster, wake, of(code)).await);
        assert_eq!((woken.state(), woken.generation), (state, generation));
    }
}

#[tokio::test]
async fn a_resume_in_doubt_is_not_started_a_second_time() {
    let cluster =
        TestCluster::with(|config| config.unreachable_after = Duration::from_millis(100)).await;
    cluster.create("a").await;
    cluster.suspend("a").await.unwrap();
    cluster.worker.hold();
    let resume = tokio::spawn(cluster.resume("a"));
    cluster.worker.holding().await;
    cluster.worker.disconnect();
    let other = cluster.add_worker("other", |_| {}).await;
    assert_eq!(resume.await.unwrap().unwrap_err().code, Code::WorkerUnreachable);
    assert_eq!(cluster.resume("a").await.unwrap_err().code, Code::WorkerUnreachable);
    assert!(other.assignments.lock().is_empty());

    admin!(cluster, declare_lost, worker("stand-in")).await.unwrap();
    assert_eq!(cluster.lands_on_other("a", State::Running).await.generation, 1);
}

#[tokio::test]
async fn a_lost_worker_gives_up_its_sandboxes_and_its_certificate() {
    let cluster = TestCluster::with(|config| config.unreachable_after = LEASE / 2).await;
    let (saved, unsaved) = (cluster.create("saved").await, cluster.create("unsaved").await);
    cluster.snapshot("saved").await.unwrap();
    cluster.add_worker("other", |_| {}).await;
    let declare =
        |dry_run| admin!(cluster, declare_lost, WorkerRequest { dry_run, ..worker("stand-in") });
    let foreseen = declare(true).await.unwrap().sandboxes;
    let fate = |of: &Sandbox| foreseen.iter().find(|it| it.sandbox == of.id).unwrap().outcome();
    assert_eq!((fate(&saved), fate(&unsaved)), (Outcome::RolledBack, Outcome::RolledBack));
    assert_eq!(declare(false).await.unwrap_err().code, Code::Conflict);

    let old = certified("stand-in", now_ms());
    cluster.worker.disconnect();
    let change = until("loss", async || declare(false).await.ok()).await;
    assert_eq!((change.sandboxes, change.worker.unwrap().condition()), (foreseen, Condition::Lost));
    assert_eq!(cluster.lands_on_other("saved", State::Running).await.generation, 2);
    let recovery = cluster.lands_on_other("unsaved", State::Running).await.last_recovery.unwrap();
    assert_eq!(recovery.reason.unwrap().code, "worker_lost");
    assert_eq!(cluster.fleet().await.revocations[0].name, "stand-in");

    let (leader, info) = (cluster.scheduler.leader().await, &cluster.worker.info);
    assert_eq!(leader.sessions.register(&old, info).await.unwrap_err().code, Code::Unauthorized);
    leader.sessions.register(&certified("stand-in", now_ms() + 1), info).await.unwrap();
    let back = cluster.fleet().await.workers.pop().unwrap();
    assert_eq!(
        (back.condition(), back.sandboxes),
        (Condition::Unreachable, 0),
        "until it connects"
    );
    assert_eq!(
        leader.sessions.renew(&old, cluster.worker.heartbeat()).await.unwrap_err().code,
        Code::Unauthorized
    );
}

#[tokio::test]
async fn a_worker_acts_only_as_itself() {
    let cluster = TestCluster::new().await;
    let id = cluster.create("a").await.id;
    let (leader, other) = (cluster.scheduler.leader().await, certified("other", 1));
    let mut outcomes = vec![
        leader.sessions.register(&other, &cluster.worker.info).await,
        leader.sessions.renew(&other, cluster.worker.heartbeat()).await.map(drop),
    ];
    for payload in
        [Payload::Died(Reason::default()), Payload::Enforced(9), Payload::Health(Health::default())]
    {
        let report = SandboxReport { sandbox: id.clone(), epoch: 1, payload: Some(payload) };
        outcomes.push(leader.sessions.report(&other, report).await);
    }
    assert!(outcomes.into_iter().all(|it| it.unwrap_err().code == Code::Forbidden));
    assert_eq!(cluster.get("a").await.state(), State::Running);
}

#[tokio::test]
async fn a_worker_that_is_only_disconnected_is_neither_given_a_sandbox_nor_declared_lost() {
    let mut cluster = TestCluster::with(|config| config.unreachable_after = 2 * LEASE).await;
    cluster.create("a").await;
    cluster.add_worker("dead", |_| {}).await.disconnect();
    cluster.restart().await;
    let change = admin!(cluster, drain, worker("stand-in")).await.unwrap();
    assert_eq!(change.sandboxes[0].reason.as_ref().unwrap().code, "worker_unreachable");
    assert_eq!(cluster.get("a").await.last_checkpoint_unix_ms, None, "its guest was disturbed");

    cluster.worker.disconnect();
    let leader = cluster.scheduler.leader().await;
    until("absence", async || leader.fleet.presence.is_disconnected("stand-in").then_some(()))
        .await;
    let request = worker("stand-in");
    let (declared, ()) = tokio::join!(biased; leader.liveness.declare_lost(&request), async { cluster.worker.connect() });
    assert_eq!(declared.unwrap_err().code, Code::Conflict);
}

#[tokio::test]
async fn a_move_is_called_off_if_its_target_goes_during_the_upload() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let target = cluster.add_worker("target", |_| {}).await;
    cluster.worker.hold();
    let drain = tokio::spawn(admin!(cluster, drain, worker("stand-in")));
    cluster.worker.holding().await;
    target.disconnect();
    let leader = cluster.scheduler.leader().await;
    until("absence", async || leader.fleet.presence.is_disconnected("target").then_some(())).await;
    cluster.worker.release();
    assert_eq!(drain.await.unwrap().unwrap().sandboxes[0].outcome(), Outcome::Stuck);
    let sandbox = cluster.get("a").await;
    assert_eq!((sandbox.worker(), sandbox.state()), ("stand-in", State::Running));
}

#[tokio::test]
async fn another_directory_takes_a_name_only_when_it_holds_nothing() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let (leader, peer) = (cluster.scheduler.leader().await, certified("stand-in", 1));
    let info = WorkerInfo { folder_id: "second".into(), ..cluster.worker.info.clone() };
    let heartbeat = Heartbeat { folder_id: "second".into(), ..cluster.worker.heartbeat() };
    assert!(
        leader
            .sessions
            .register(&peer, &info)
            .await
            .unwrap_err()
            .message
            .contains("declare it lost")
    );
    assert_eq!(
        leader.sessions.renew(&peer, heartbeat.clone()).await.unwrap_err().code,
        Code::Forbidden
    );
    cluster.suspend("a").await.unwrap();
    leader.sessions.register(&peer, &info).await.unwrap();
    leader.sessions.renew(&peer, heartbeat).await.unwrap();
    assert_eq!(leader.sessions.worker_endpoints().items, [info.endpoint]);
    assert!(leader.sessions.renew(&peer, cluster.worker.heartbeat()).await.is_err());
}

#[tokio::test]
async fn a_worker_that_registers_and_never_connects_becomes_unreachable() {
    let cluster =
        TestCluster::with(|config| config.unreachable_after = Duration::from_millis(100)).await;
    let info = WorkerInfo { name: "brief".into(), ..cluster.worker.info.clone() };
    cluster.scheduler.leader().await.sessions.register(&Peer::Local, &info).await.unwrap();
    let condition = async || cluster.fleet().await.workers[0].condition();
    until("silence", async || (condition().await == Condition::Unreachable).then_some(())).await;
}

#[tokio::test]
async fn a_revocation_reaches_gateways_outlasts_a_restart_and_ends_a_workers_stream() {
    let mut cluster = TestCluster::new().await;
    let revoke = |cluster: &TestCluster, role: &str| {
        let (role, name) = (role.into(), "stand-in".into());
        admin!(cluster, revoke_node, Revocation { role, name, until_unix_ms: 0 })
    };
    assert_eq!(revoke(&cluster, "scheduler").await.unwrap_err().code, Code::InvalidRequest);
    let (old, info) = (certified("stand-in", now_ms()), cluster.worker.info.clone());
    let mut routes = call!(cluster, watch_routes, WatchRoutesRequest::default()).await.unwrap();
    let mut updates = Box::pin(
        cluster
            .scheduler
            .leader()
            .await
            .sessions
            .clone()
            .stream_assignments(old.clone(), info.clone()),
    );
    assert_eq!(updates.next().await.unwrap().unwrap().revocations, Some(Revocations::default()));

    let all = Some(Revocations { items: vec![revoke(&cluster, "worker").await.unwrap()] });
    while routes.message().await.unwrap().unwrap().revocations != all {}
    let refusal = until("refusal", async || updates.next().await.unwrap().err()).await;
    assert_eq!(refusal.code, Code::Unauthorized);
    drop(updates);

    cluster.scheduler.leader().await.replica.dump().await;
    cluster.restart().await;
    let mut routes = call!(cluster, watch_routes, WatchRoutesRequest::default()).await.unwrap();
    assert_eq!(routes.message().await.unwrap().unwrap().revocations, all);
    let refusal =
        cluster.scheduler.leader().await.sessions.register(&old, &info).await.unwrap_err();
    assert_eq!(refusal.code, Code::Unauthorized);
}
