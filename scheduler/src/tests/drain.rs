//! Emptying a worker.

use coppice_proto::cluster::{fate::Outcome, worker_status::Condition};

use super::*;

fn outcomes(change: &WorkerChange) -> Vec<Outcome> {
    let mut outcomes = Vec::from_iter(change.sandboxes.iter().map(Fate::outcome));
    outcomes.sort();
    outcomes
}

#[tokio::test]
async fn a_drain_moves_each_sandbox_as_it_is() {
    let rig = Rig::new().await;
    let ttl = LifetimeChange { ttl_s: seconds(600), ..LifetimeChange::default() };
    let running = rig.create_with("running", ttl).await;
    rig.create("paused").await;
    call!(rig, pause, of("paused")).await.unwrap();
    let failed = rig.create("failed").await;
    rig.worker.kill(&failed, "panic").await;
    let other = rig.add_worker("other", |_| {}).await;
    let mut events = rig.watch(None).await.unwrap();

    let change = admin!(rig, drain, worker("stand-in")).await.unwrap();
    assert_eq!(outcomes(&change), [Outcome::Moved; 3]);
    assert_eq!(change.worker.unwrap().condition(), Condition::Cordoned);
    assert!(rig.worker.assignments.lock().is_empty());
    let moved = rig.get("running").await;
    assert_eq!((moved.worker(), moved.generation), ("other", 1));
    assert_eq!(moved.expires_unix_ms, running.expires_unix_ms);
    assert!(other.assignments.lock()[&moved.id].head.as_ref().unwrap().machine.is_some());
    let paused = rig.get("paused").await;
    assert_eq!((paused.worker(), paused.state()), ("other", State::Paused));
    assert_eq!(rig.get("failed").await.state(), State::Suspended);

    let mut seen = Vec::new();
    while seen.last() != Some(&State::Running) {
        let sandbox = next_change(&mut events).await.1;
        seen.extend((sandbox.id == running.id).then(|| sandbox.state()));
    }
    assert_eq!(seen, [State::Suspending, State::Resuming, State::Running]);
}

#[tokio::test]
async fn a_request_waits_through_a_move_that_a_restart_interrupts() {
    let mut rig = Rig::new().await;
    let no_waking = LifetimeChange { auto_resume: Some(false), ..LifetimeChange::default() };
    for n in 0..6 {
        rig.create_with(&format!("s{n}"), no_waking).await;
    }
    let other = rig.add_worker("other", |_| {}).await;
    rig.worker.hold();
    let drain = tokio::spawn(admin!(rig, drain, worker("stand-in")));
    rig.reaches("s0", State::Suspending).await;
    other.leave();
    rig.restart().await;
    other.attend();
    let leader = rig.scheduler.leader().await;
    until("return", async || (!leader.fleet.presence.is_away("other")).then_some(())).await;
    assert!(drain.await.unwrap().unwrap_err().code.retryable());

    let wake = tokio::spawn(call!(rig, wake, of("s0")));
    rig.worker.release();
    let woken = view(wake.await.unwrap());
    assert_eq!((woken.worker(), woken.state()), ("other", State::Running));
    let moved = |it: &Sandbox| it.worker() == "other" && it.state() == State::Running;
    until("end of the drain", async || rig.list().await.iter().all(moved).then_some(())).await;
}

#[tokio::test]
async fn what_has_nowhere_to_go_runs_on_until_it_has() {
    let rig = Rig::new().await;
    rig.create("a").await;
    rig.create("b").await;
    rig.add_worker("small", |hello| hello.vcpus = 1).await;
    let before = rig.entries();
    let foreseen =
        admin!(rig, drain, WorkerRequest { dry_run: true, ..worker("stand-in") }).await.unwrap();
    assert_eq!(
        (outcomes(&foreseen), rig.entries()),
        (vec![Outcome::Moved, Outcome::Stuck], before)
    );

    let change = admin!(rig, drain, worker("stand-in")).await.unwrap();
    assert_eq!(outcomes(&change), outcomes(&foreseen));
    assert_eq!(change.worker.unwrap().condition(), Condition::Draining);
    let stuck = change.sandboxes.iter().find(|it| it.outcome() == Outcome::Stuck).unwrap();
    assert_eq!(stuck.reason.as_ref().unwrap().code, "no_capacity");
    let sandbox = rig.get(&stuck.sandbox).await;
    assert_eq!((sandbox.worker(), sandbox.state()), ("stand-in", State::Running));

    rig.add_worker("late", |_| {}).await;
    until("move", async || (rig.get(&stuck.sandbox).await.worker() == "late").then_some(())).await;
}

#[tokio::test]
async fn a_sandbox_that_will_not_start_elsewhere_comes_home() {
    let rig = Rig::new().await;
    rig.create("a").await;
    let broken = rig.add_worker("broken", |_| {}).await;
    *broken.fault.lock() = Some(Code::StartFailed.because("no VMM"));
    let change = admin!(rig, drain, worker("stand-in")).await.unwrap();
    admin!(rig, uncordon, worker("stand-in")).await.unwrap();
    assert_eq!(outcomes(&change), [Outcome::Stuck]);
    assert_eq!(change.sandboxes[0].reason.as_ref().unwrap().code, "start_failed");
    assert_eq!(rig.reaches("a", State::Running).await.generation, 1);
    assert_eq!(admin!(rig, drain, worker("nobody")).await.unwrap_err().code, Code::NotFound);
}
