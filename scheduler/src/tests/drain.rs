//! Emptying a worker.

use coppice_proto::cluster::{fate::Outcome, worker_sandbox::Drain, worker_status::Condition};

use super::*;

fn outcomes(change: &WorkerChange) -> Vec<Outcome> {
    let mut outcomes = Vec::from_iter(change.sandboxes.iter().map(Fate::outcome));
    outcomes.sort();
    outcomes
}

#[tokio::test]
async fn a_drain_moves_each_sandbox_as_it_is() {
    let cluster = TestCluster::new().await;
    let ttl = LifetimeChange { ttl_s: seconds(600), ..LifetimeChange::default() };
    let running = cluster.create_with("running", ttl).await;
    cluster.create("paused").await;
    call!(cluster, pause, of("paused")).await.unwrap();
    let failed = cluster.create("failed").await;
    cluster.worker.kill(&failed, "panic").await;
    let other = cluster.add_worker("other", |_| {}).await;
    let mut events = cluster.watch(None).await.unwrap();

    let change = admin!(cluster, drain, worker("stand-in")).await.unwrap();
    assert_eq!(outcomes(&change), [Outcome::Moved; 3]);
    assert_eq!(change.worker.unwrap().condition(), Condition::Cordoned);
    assert!(cluster.worker.assignments.lock().is_empty());
    let moved = cluster.get("running").await;
    assert_eq!((moved.worker(), moved.generation), ("other", 1));
    assert!(running.expires_unix_ms.is_some());
    assert_eq!(moved.expires_unix_ms, running.expires_unix_ms);
    assert!(other.assignments.lock()[&moved.id].head.as_ref().unwrap().machine.is_some());
    let paused = cluster.get("paused").await;
    assert_eq!((paused.worker(), paused.state()), ("other", State::Paused));
    assert_eq!(cluster.get("failed").await.state(), State::Suspended);

    let mut seen = Vec::new();
    while seen.last() != Some(&State::Running) {
        let sandbox = next_change(&mut events).await.1;
        seen.extend((sandbox.id == running.id).then(|| sandbox.state()));
    }
    assert_eq!(seen, [State::Suspending, State::Resuming, State::Running]);
}

#[tokio::test]
async fn a_request_waits_through_a_move_that_a_restart_interrupts() {
    let mut cluster = TestCluster::new().await;
    let no_waking = LifetimeChange { auto_resume: Some(false), ..LifetimeChange::default() };
    for n in 0..6 {
        cluster.create_with(&format!("s{n}"), no_waking).await;
    }
    let other = cluster.add_worker("other", |_| {}).await;
    cluster.worker.hold();
    let drain = tokio::spawn(admin!(cluster, drain, worker("stand-in")));
    cluster.reaches("s0", State::Suspending).await;
    other.disconnect();
    cluster.restart().await;
    other.connect();
    let leader = cluster.scheduler.leader().await;
    until("return", async || (!leader.fleet.presence.is_disconnected("other")).then_some(())).await;
    assert!(drain.await.unwrap().unwrap_err().code.retryable());

    let wake = tokio::spawn(call!(cluster, wake, of("s0")));
    cluster.worker.release();
    let woken = view(wake.await.unwrap());
    assert_eq!((woken.worker(), woken.state()), ("other", State::Running));
    let moved = |it: &Sandbox| it.worker() == "other" && it.state() == State::Running;
    until("end of the drain", async || cluster.list().await.iter().all(moved).then_some(())).await;
}

#[tokio::test]
async fn what_has_nowhere_to_go_runs_on_until_it_has() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.create("b").await;
    cluster.add_worker("small", |info| info.vcpus = 1).await;
    let before = cluster.entries();
    let foreseen = admin!(cluster, drain, WorkerRequest { dry_run: true, ..worker("stand-in") })
        .await
        .unwrap();
    assert_eq!(
        (outcomes(&foreseen), cluster.entries()),
        (vec![Outcome::Moved, Outcome::Stuck], before)
    );

    let change = admin!(cluster, drain, worker("stand-in")).await.unwrap();
    assert_eq!(outcomes(&change), outcomes(&foreseen));
    assert_eq!(change.worker.unwrap().condition(), Condition::Draining);
    let stuck = change.sandboxes.iter().find(|it| it.outcome() == Outcome::Stuck).unwrap();
    assert_eq!(stuck.reason.as_ref().unwrap().code, "no_capacity");
    let sandbox = cluster.get(&stuck.sandbox).await;
    assert_eq!((sandbox.worker(), sandbox.state()), ("stand-in", State::Running));

    cluster.add_worker("late", |_| {}).await;
    until("move", async || (cluster.get(&stuck.sandbox).await.worker() == "late").then_some(()))
        .await;
}

#[tokio::test]
async fn a_sandbox_that_will_not_start_elsewhere_returns_to_its_worker() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let broken = cluster.add_worker("broken", |_| {}).await;
    *broken.fault.lock() = Some(Code::StartFailed.because("no VMM"));
    let change = admin!(cluster, drain, worker("stand-in")).await.unwrap();
    admin!(cluster, uncordon, worker("stand-in")).await.unwrap();
    assert_eq!(outcomes(&change), [Outcome::Stuck]);
    assert_eq!(change.sandboxes[0].reason.as_ref().unwrap().code, "start_failed");
    assert_eq!(cluster.reaches("a", State::Running).await.generation, 1);
    assert_eq!(admin!(cluster, drain, worker("nobody")).await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn a_workers_sandboxes_show_how_far_its_drain_has_got() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let only = async || {
        let mut listed = admin!(cluster, list_worker_sandboxes, worker("stand-in")).await.unwrap();
        listed.items.pop()
    };
    let before = only().await.unwrap();
    assert_eq!((before.name(), before.drain), ("a", None));

    admin!(cluster, drain, worker("stand-in")).await.unwrap();
    let stuck = only().await.unwrap();
    assert!(stuck.drain() == Drain::Stuck && stuck.reason.is_some(), "{stuck:?}");

    cluster.worker.hold();
    cluster.add_worker("other", |_| {}).await;
    let moving = until("move", async || only().await.filter(|it| it.drain() == Drain::Moving));
    let moving = moving.await;
    assert_eq!((moving.target(), &moving.reason), ("other", &None));
    cluster.worker.release();
    until("empty worker", async || only().await.is_none().then_some(())).await;
}
