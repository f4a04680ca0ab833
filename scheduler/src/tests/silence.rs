//! Workers that fall silent, and those that overstep.

use coppice_mesh::{Node, Peer, Role};
use coppice_proto::cluster::{
    fate::Outcome,
    sandbox_report::{Health, News},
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

impl Rig {
    pub async fn with_short_leases() -> Self {
        let rig = Self::with(|it| (it.lease, it.unreachable_after) = (LEASE, LEASE / 2)).await;
        rig.worker.beat();
        rig
    }

    async fn add_beating_worker(&self) -> Arc<StandIn> {
        let other = self.add_worker("other", |_| {}).await;
        other.beat();
        other
    }

    async fn lands_on_other(&self, sandbox: &str, state: State) -> Sandbox {
        let landed = |it: &Sandbox| it.worker() == "other" && it.state() == state;
        until("failover", async || Some(self.get(sandbox).await).filter(landed)).await
    }
}

#[tokio::test]
async fn only_failover_sandboxes_leave_a_silent_worker_and_only_after_its_lease() {
    let rig = Rig::with_short_leases().await;
    let saved =
        rig.create_with("saved", LifetimeChange { ttl_s: seconds(600), ..failover() }).await;
    let checkpoint = rig.snapshot("saved").await.unwrap();
    rig.create_with("fresh", failover()).await;
    call!(rig, pause, of("fresh")).await.unwrap();
    rig.create("plain").await;
    let order = rig.worker.assignments.lock()[&saved.id].clone();
    rig.add_beating_worker().await;

    // Its stream stays open, as a frozen process's does.
    rig.worker.stop_beating();
    let asked = Instant::now();
    rig.worker.fleet().renew(rig.worker.heartbeat()).await.unwrap();
    let restored = rig.lands_on_other("saved", State::Running).await;
    assert!(asked.elapsed() > LEASE);
    assert_eq!((restored.generation, restored.expires_unix_ms), (2, saved.expires_unix_ms));
    assert_eq!(restored.parent_snapshot, Some(checkpoint.id));
    assert_eq!(rig.lands_on_other("fresh", State::Paused).await.generation, 2);
    assert_eq!(rig.get("plain").await.state(), State::Unreachable);
    assert_eq!(rig.fleet().await.sandboxes["unreachable"], 1);

    let probe = rig.worker.report(&order, News::Health(Health::default())).await;
    assert_eq!(probe.unwrap_err().code, Code::StaleEpoch);
    rig.worker.beat();
    rig.reaches("plain", State::Running).await;
}

#[tokio::test]
async fn a_new_leader_waits_out_the_longest_lease_that_any_has_granted() {
    let mut rig = Rig::with(|config| config.lease = 2 * LEASE).await;
    rig.create_with("a", failover()).await;
    let asked = Instant::now();
    rig.worker.fleet().renew(rig.worker.heartbeat()).await.unwrap();
    rig.config.lease = Duration::from_millis(100);
    rig.restart().await;
    rig.worker.leave();
    until("failover", async || (rig.get("a").await.generation == 2).then_some(())).await;
    assert!(asked.elapsed() > 2 * LEASE);
}

#[tokio::test]
async fn failover_counts_only_once_the_worker_has_shown_that_it_heard() {
    let rig = Rig::with_short_leases().await;
    let switch_on = |sandbox: &str, lifetime| {
        let (sandbox, lifetime) = (sandbox.to_owned(), Some(lifetime));
        call!(rig, update_sandbox, UpdateRequest { sandbox, lifetime, ..Default::default() })
    };
    rig.create("heard").await;
    rig.create("unheard").await;
    let alone = LifetimeChange { checkpoint_s: Some(Seconds { value: None }), ..failover() };
    assert!(switch_on("heard", alone).await.unwrap_err().message.contains("checkpoint_s"));
    switch_on("heard", failover()).await.unwrap();
    until("checkpoint", async || rig.get("heard").await.last_checkpoint_unix_ms).await;
    rig.add_beating_worker().await;

    rig.worker.leave();
    switch_on("unheard", failover()).await.unwrap();
    rig.lands_on_other("heard", State::Running).await;
    let unheard = rig.get("unheard").await;
    assert_eq!((unheard.state(), unheard.generation), (State::Unreachable, 1));
}

#[tokio::test]
async fn a_fenced_sandbox_is_restored_and_a_crashed_one_keeps_its_disk() {
    let rig = Rig::new().await;
    for (code, state, generation) in [("fenced", State::Running, 2), ("panic", State::Failed, 1)] {
        rig.worker.kill(&rig.create_with(code, failover()).await, code).await;
        let woken = view(call!(rig, wake, of(code)).await);
        assert_eq!((woken.state(), woken.generation), (state, generation));
    }
}

#[tokio::test]
async fn a_resume_in_doubt_is_not_started_a_second_time() {
    let rig = Rig::with(|config| config.unreachable_after = Duration::from_millis(100)).await;
    rig.create("a").await;
    rig.suspend("a").await.unwrap();
    rig.worker.hold();
    let resume = tokio::spawn(rig.resume("a"));
    rig.worker.holding().await;
    rig.worker.leave();
    let other = rig.add_worker("other", |_| {}).await;
    assert_eq!(resume.await.unwrap().unwrap_err().code, Code::WorkerUnreachable);
    assert_eq!(rig.resume("a").await.unwrap_err().code, Code::WorkerUnreachable);
    assert!(other.assignments.lock().is_empty());

    admin!(rig, declare_lost, worker("stand-in")).await.unwrap();
    assert_eq!(rig.lands_on_other("a", State::Running).await.generation, 1);
}

#[tokio::test]
async fn a_lost_worker_gives_up_its_sandboxes_and_its_certificate() {
    let rig = Rig::with(|config| config.unreachable_after = LEASE / 2).await;
    let (saved, unsaved) = (rig.create("saved").await, rig.create("unsaved").await);
    rig.snapshot("saved").await.unwrap();
    rig.add_worker("other", |_| {}).await;
    let declare =
        |dry_run| admin!(rig, declare_lost, WorkerRequest { dry_run, ..worker("stand-in") });
    let foreseen = declare(true).await.unwrap().sandboxes;
    let fate = |of: &Sandbox| foreseen.iter().find(|it| it.sandbox == of.id).unwrap().outcome();
    assert_eq!((fate(&saved), fate(&unsaved)), (Outcome::RolledBack, Outcome::RolledBack));
    assert_eq!(declare(false).await.unwrap_err().code, Code::Conflict);

    let old = certified("stand-in", now_ms());
    rig.worker.leave();
    let change = until("loss", async || declare(false).await.ok()).await;
    assert_eq!((change.sandboxes, change.worker.unwrap().condition()), (foreseen, Condition::Lost));
    assert_eq!(rig.lands_on_other("saved", State::Running).await.generation, 2);
    let recovery = rig.lands_on_other("unsaved", State::Running).await.last_recovery.unwrap();
    assert_eq!(recovery.reason.unwrap().code, "worker_lost");
    assert_eq!(rig.fleet().await.revocations[0].name, "stand-in");

    let (leader, hello) = (rig.scheduler.leader().await, &rig.worker.hello);
    assert_eq!(leader.sessions.register(&old, hello).await.unwrap_err().code, Code::Unauthorized);
    leader.sessions.register(&certified("stand-in", now_ms() + 1), hello).await.unwrap();
    let back = rig.fleet().await.workers.pop().unwrap();
    assert_eq!((back.condition(), back.sandboxes), (Condition::Unreachable, 0), "until it attends");
    assert_eq!(
        leader.sessions.renew(&old, rig.worker.heartbeat()).await.unwrap_err().code,
        Code::Unauthorized
    );
}

#[tokio::test]
async fn a_worker_acts_only_as_itself() {
    let rig = Rig::new().await;
    let id = rig.create("a").await.id;
    let (leader, other) = (rig.scheduler.leader().await, certified("other", 1));
    let mut outcomes = vec![
        leader.sessions.register(&other, &rig.worker.hello).await,
        leader.sessions.renew(&other, rig.worker.heartbeat()).await.map(drop),
    ];
    for news in [News::Died(Reason::default()), News::Enforced(9), News::Health(Health::default())]
    {
        let report = SandboxReport { sandbox: id.clone(), epoch: 1, news: Some(news) };
        outcomes.push(leader.sessions.report(&other, report).await);
    }
    assert!(outcomes.into_iter().all(|it| it.unwrap_err().code == Code::Forbidden));
    assert_eq!(rig.get("a").await.state(), State::Running);
}

#[tokio::test]
async fn a_worker_that_is_only_away_is_neither_given_a_sandbox_nor_declared_lost() {
    let mut rig = Rig::with(|config| config.unreachable_after = 2 * LEASE).await;
    rig.create("a").await;
    rig.add_worker("dead", |_| {}).await.leave();
    rig.restart().await;
    let change = admin!(rig, drain, worker("stand-in")).await.unwrap();
    assert_eq!(change.sandboxes[0].reason.as_ref().unwrap().code, "worker_unreachable");
    assert_eq!(rig.get("a").await.last_checkpoint_unix_ms, None, "its guest was disturbed");

    rig.worker.leave();
    let leader = rig.scheduler.leader().await;
    until("absence", async || leader.fleet.presence.is_away("stand-in").then_some(())).await;
    let request = worker("stand-in");
    let (declared, ()) =
        tokio::join!(biased; leader.liveness.declare_lost(&request), async { rig.worker.attend() });
    assert_eq!(declared.unwrap_err().code, Code::Conflict);
}

#[tokio::test]
async fn a_move_is_called_off_if_its_target_goes_during_the_upload() {
    let rig = Rig::new().await;
    rig.create("a").await;
    let target = rig.add_worker("target", |_| {}).await;
    rig.worker.hold();
    let drain = tokio::spawn(admin!(rig, drain, worker("stand-in")));
    rig.worker.holding().await;
    target.leave();
    let leader = rig.scheduler.leader().await;
    until("absence", async || leader.fleet.presence.is_away("target").then_some(())).await;
    rig.worker.release();
    assert_eq!(drain.await.unwrap().unwrap().sandboxes[0].outcome(), Outcome::Stuck);
    let sandbox = rig.get("a").await;
    assert_eq!((sandbox.worker(), sandbox.state()), ("stand-in", State::Running));
}

#[tokio::test]
async fn another_folder_takes_a_name_only_when_it_holds_nothing() {
    let rig = Rig::new().await;
    rig.create("a").await;
    let (leader, peer) = (rig.scheduler.leader().await, certified("stand-in", 1));
    let hello = Hello { folder_id: "second".into(), ..rig.worker.hello.clone() };
    let heartbeat = Heartbeat { folder_id: "second".into(), ..rig.worker.heartbeat() };
    assert!(
        leader
            .sessions
            .register(&peer, &hello)
            .await
            .unwrap_err()
            .message
            .contains("declare it lost")
    );
    assert_eq!(
        leader.sessions.renew(&peer, heartbeat.clone()).await.unwrap_err().code,
        Code::Forbidden
    );
    rig.suspend("a").await.unwrap();
    leader.sessions.register(&peer, &hello).await.unwrap();
    leader.sessions.renew(&peer, heartbeat).await.unwrap();
    assert_eq!(leader.sessions.worker_endpoints().items, [hello.endpoint]);
    assert!(leader.sessions.renew(&peer, rig.worker.heartbeat()).await.is_err());
}

#[tokio::test]
async fn a_worker_that_registers_and_never_attends_falls_silent() {
    let rig = Rig::with(|config| config.unreachable_after = Duration::from_millis(100)).await;
    let hello = Hello { name: "brief".into(), ..rig.worker.hello.clone() };
    rig.scheduler.leader().await.sessions.register(&Peer::Local, &hello).await.unwrap();
    let condition = async || rig.fleet().await.workers[0].condition();
    until("silence", async || (condition().await == Condition::Unreachable).then_some(())).await;
}

#[tokio::test]
async fn a_revocation_reaches_gateways_outlasts_a_restart_and_ends_a_workers_orders() {
    let mut rig = Rig::new().await;
    let revoke = |rig: &Rig, role: &str| {
        let (role, name) = (role.into(), "stand-in".into());
        admin!(rig, revoke_node, Revocation { role, name, until_unix_ms: 0 })
    };
    assert_eq!(revoke(&rig, "scheduler").await.unwrap_err().code, Code::InvalidRequest);
    let (old, hello) = (certified("stand-in", now_ms()), rig.worker.hello.clone());
    let mut routes = call!(rig, watch_routes, Empty {}).await.unwrap();
    let mut orders =
        Box::pin(rig.scheduler.leader().await.sessions.clone().orders(old.clone(), hello.clone()));
    assert_eq!(orders.next().await.unwrap().unwrap().revocations, Some(Revocations::default()));

    let all = Some(Revocations { items: vec![revoke(&rig, "worker").await.unwrap()] });
    while routes.message().await.unwrap().unwrap().revocations != all {}
    let refusal = until("refusal", async || orders.next().await.unwrap().err()).await;
    assert_eq!(refusal.code, Code::Unauthorized);
    drop(orders);

    rig.scheduler.leader().await.replica.dump().await;
    rig.restart().await;
    let mut routes = call!(rig, watch_routes, Empty {}).await.unwrap();
    assert_eq!(routes.message().await.unwrap().unwrap().revocations, all);
    let refusal = rig.scheduler.leader().await.sessions.register(&old, &hello).await.unwrap_err();
    assert_eq!(refusal.code, Code::Unauthorized);
}
