use coppice_proto::cluster::Empty;

use super::*;
use crate::stored::{
    AddOutput, Artifact, Compacted, add_output::Part, artifact, open_upload::Parent,
};

const FOREVER: Lifetime = Lifetime {
    ttl_s: None,
    suspend_on_ttl: false,
    idle_suspend_s: None,
    auto_resume: true,
    retain_s: None,
    checkpoint_s: None,
    failover: false,
    timeline: None,
    history_s: None,
    drop_memory_on_ttl: false,
};

fn named(name: &str) -> Settings {
    Settings { name: Some(name.into()), ..Settings::default() }
}

fn with_one(lifetime: Lifetime) -> Harness {
    let mut harness = Harness::new();
    harness.running("a", lifetime);
    harness
}

fn snapshot_ids(harness: &Harness) -> Vec<String> {
    harness.ledger.snapshots.find(Index::Tenant(TENANT)).map(|it| it.info.id).collect()
}

#[test]
fn a_failed_start_gives_back_name_capacity_and_key() {
    let mut harness = Harness::new();
    let first = harness.keyed("k", "d").create("a", named("web"));
    let rival = harness.create("b", named("web"));
    assert_eq!(harness.answer(&rival), Some(Err(Code::NameTaken)));

    harness.fail("a", Code::StartFailed);
    assert_eq!(harness.answer(&first), Some(Err(Code::StartFailed)));
    assert_eq!(harness.get("a").reason.unwrap().code, "start_failed");
    assert_eq!(harness.ledger.hosts[WORKERS[0]].load, Load::default());
    harness.keyed("k", "d").create("c", named("web")).unwrap();
    assert_eq!(harness.state("c"), State::Starting);
}

#[test]
fn a_key_joins_then_repeats_then_expires() {
    let mut harness = Harness::new();
    let first = harness.keyed("k", "d").create("a", Settings::default());
    assert_eq!(harness.keyed("k", "d").create("b", Settings::default()), first);
    let other = harness.keyed("k", "other").create("b", Settings::default());
    assert_eq!(harness.answer(&other), Some(Err(Code::IdempotencyMismatch)));

    harness.succeed("a");
    harness.delete("a").unwrap();
    harness.advance(24 * 3600 - 1);
    let repeat = harness.keyed("k", "d").create("b", Settings::default());
    assert_eq!(harness.answer(&repeat), harness.answer(&first));
    assert_eq!(harness.ledger.sandboxes.all().count(), 0);

    harness.advance(1);
    harness.keyed("k", "d").create("b", Settings::default()).unwrap();
    assert_eq!(harness.state("b"), State::Starting);
}

#[test]
fn a_placement_without_capacity_is_refused() {
    let mut harness = Harness::new();
    (0..CAPACITY).for_each(|n| harness.running(&format!("s{n}"), FOREVER));
    assert_eq!(harness.create("extra", Settings::default()), Err(Refusal::Outdated));
    harness.kill("s0");
    assert!(harness.create("extra", Settings::default()).is_ok(), "a dead VM holds no memory");
}

#[test]
fn a_report_from_an_earlier_placement_is_refused() {
    let mut harness = with_one(FOREVER);
    let epoch = harness.get("a").epoch;
    harness.suspend("a").unwrap();
    harness.succeed("a");
    harness.resume("a", None).unwrap();
    let payload = Some(Payload::Died(Reason::default()));
    let stale =
        harness.apply(Command::Report(SandboxReport { sandbox: "a".into(), epoch, payload }));
    assert_eq!(harness.answer(&stale), Some(Err(Code::StaleEpoch)));
    assert_eq!(harness.state("a"), State::Resuming);
}

#[test]
fn a_failed_capture_leaves_the_sandbox_as_it_was() {
    let mut harness = with_one(FOREVER);
    let before = harness.get("a");
    let call = harness.suspend("a");
    harness.fail("a", Code::StoreUnavailable);
    assert_eq!(harness.answer(&call), Some(Err(Code::StoreUnavailable)));
    assert_eq!(harness.get("a").assignment(), before.assignment());
    assert_eq!(harness.state("a"), State::Running);
}

#[test]
fn a_failed_sandbox_revives_only_from_its_disk() {
    let mut harness = with_one(FOREVER);
    harness.kill("a");
    let plain = harness.resume("a", None);
    assert_eq!(harness.answer(&plain), Some(Err(Code::SandboxFailed)));

    let larger = Size { disk_mib: 8192, ..SIZE };
    let call = harness.resume("a", Some(larger));
    harness.kill("a");
    assert_eq!(harness.state("a"), State::Suspending, "a repeated report is harmless");
    harness.succeed("a");
    let assignment = harness.get("a").assignment().unwrap();
    assert_eq!(
        (assignment.epoch, assignment.size, assignment.head.unwrap().machine),
        (2, Some(larger), None)
    );
    assert_eq!(harness.answer(&call), None);
    harness.succeed("a");
    let sandbox = harness.get("a");
    assert_eq!((sandbox.state(), sandbox.generation, sandbox.size), (State::Running, 2, larger));
}

#[test]
fn a_failed_disk_only_resume_keeps_the_saved_memory() {
    let mut harness = with_one(FOREVER);
    harness.suspend("a").unwrap();
    harness.succeed("a");
    let before = harness.get("a");
    harness.resume("a", Some(Size { disk_mib: 8192, ..SIZE })).unwrap();
    harness.fail("a", Code::StartFailed);
    let after = harness.get("a");
    assert_eq!(after.state(), State::Suspended);
    assert_eq!((after.head, after.size, after.generation), (before.head, SIZE, 1));
}

#[test]
fn a_failed_rollback_leaves_the_sandbox_suspended_at_the_snapshot() {
    let mut harness = with_one(FOREVER);
    for name in ["early", "late"] {
        harness.snapshot("a", Some(name)).unwrap();
        harness.succeed("a");
    }
    harness.rollback("a", "early").unwrap();
    harness.fail("a", Code::StartFailed);
    let (sandbox, early) = (harness.get("a"), harness.ledger.snapshot(TENANT, "early").unwrap());
    assert_eq!((sandbox.state(), sandbox.generation, sandbox.epoch), (State::Suspended, 2, 2));
    assert_eq!((sandbox.head, sandbox.parent), (early.images, Some(early.info.id)));
}

#[test]
fn a_branch_makes_all_its_copies_or_none() {
    let mut harness = with_one(FOREVER);
    let call = harness.branch("a", &["x", "y", "z"]);
    harness.succeed("a");
    harness.succeed("x");
    assert_eq!(harness.answer(&call), None);
    harness.fail("y", Code::StartFailed);
    assert_eq!(harness.answer(&call), Some(Err(Code::StartFailed)));
    assert_eq!(["x", "y", "z"].map(|id| harness.state(id)), [State::Deleted; 3]);
    assert_eq!(harness.state("a"), State::Running);
}

#[test]
fn automatic_snapshots_live_only_while_a_sandbox_holds_them() {
    let mut harness = with_one(FOREVER);
    harness.snapshot("a", Some("kept")).unwrap();
    harness.succeed("a");
    harness.branch("a", &["x"]).unwrap();
    harness.succeed("a");
    harness.succeed("x");
    for id in ["a", "x", "a", "x"] {
        harness.suspend(id).unwrap();
        harness.succeed(id);
        harness.resume(id, None).unwrap();
        harness.succeed(id);
    }
    let [kept, fork, of_a, _of_x] = &snapshot_ids(&harness)[..] else { panic!("not four") };
    let parent =
        |harness: &Harness| harness.ledger.snapshots.get(of_a).unwrap().info.parent.unwrap();
    assert_eq!(parent(&harness), *fork);

    harness.delete("x").unwrap();
    assert_eq!(parent(&harness), *kept);
    harness.delete("a").unwrap();
    assert_eq!(snapshot_ids(&harness), std::slice::from_ref(kept));
}

#[test]
fn a_name_taken_during_the_upload_fails_the_call_but_moves_the_head() {
    let mut harness = with_one(FOREVER);
    harness.running("b", FOREVER);
    let (before, late) = (harness.get("a").head, harness.snapshot("a", Some("v1")));
    harness.snapshot("b", Some("v1")).unwrap();
    harness.succeed("b");
    harness.succeed("a");
    assert_eq!(harness.answer(&late), Some(Err(Code::NameTaken)));
    assert_ne!(harness.get("a").head, before);
}

#[test]
fn ttl_stops_while_suspended_and_starts_over_at_resume() {
    let mut harness = with_one(Lifetime { ttl_s: Some(10), ..FOREVER });
    harness.advance(9);
    harness.suspend("a").unwrap();
    harness.succeed("a");
    harness.advance(100);
    harness.resume("a", None).unwrap();
    harness.succeed("a");
    harness.advance(9);
    assert_eq!(harness.state("a"), State::Running);
    harness.advance(1);
    assert_eq!(harness.get("a").reason.unwrap().code, "ttl");
    harness.advance(3599);
    assert_eq!(harness.state("a"), State::Deleted);
    harness.advance(1);
    assert_eq!((harness.ledger.sandboxes.get("a"), harness.ledger.next_due()), (None, None));
}

#[test]
fn only_a_running_sandbox_that_a_timer_suspended_wakes() {
    let lifetime = Lifetime { ttl_s: Some(1), suspend_on_ttl: true, retain_s: Some(60), ..FOREVER };
    let mut harness = with_one(lifetime);
    harness.running("paused", lifetime);
    harness.running("manual", Lifetime { auto_resume: false, ..lifetime });
    harness.apply(Command::Pause("paused".into())).unwrap();
    harness.succeed("paused");
    harness.advance(1);
    let all = ["a", "paused", "manual"];
    all.iter().for_each(|id| harness.succeed(id));
    assert_eq!(all.map(|id| harness.get(id).should_wake()), [true, false, false]);

    harness.suspend("a").unwrap();
    assert!(!harness.get("a").should_wake(), "it is now suspended on purpose");
    harness.advance(60);
    assert_eq!(all.map(|id| harness.state(id)), [State::Deleted; 3]);
}

#[test]
fn failed_checkpoints_back_off_until_one_succeeds() {
    let mut harness = with_one(Lifetime { checkpoint_s: Some(1), ..FOREVER });
    let wait = |harness: &mut Harness| {
        let seconds = (harness.ledger.next_due().unwrap() - harness.now_ms) / 1000;
        harness.advance(seconds);
        seconds
    };
    let waits = [(); 10].map(|()| {
        let waited = wait(&mut harness);
        harness.fail("a", Code::StoreUnavailable);
        waited
    });
    assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300]);
    wait(&mut harness);
    harness.succeed("a");
    assert_eq!(harness.get("a").last_checkpoint_ms, Some(harness.now_ms));
    assert_eq!(wait(&mut harness), 1);
}

#[test]
fn idleness_waits_for_the_operation_under_way_and_yields_to_use() {
    let mut harness = with_one(Lifetime { idle_suspend_s: Some(5), ..FOREVER });
    harness.snapshot("a", None).unwrap();
    harness.report("a", Payload::Idle(Empty {})).unwrap();
    assert_eq!(harness.ledger.next_due(), None);
    harness.succeed("a");
    harness.advance(0);
    assert_eq!(harness.state("a"), State::Suspending);
    harness.fail("a", Code::NotIdle);
    assert_eq!((harness.state("a"), harness.ledger.next_due()), (State::Running, None));
}

#[test]
fn the_least_recently_used_warm_machine_goes_first() {
    let mut harness = Harness::new();
    let size = |vcpus| Size { vcpus, ..SIZE };
    for vcpus in 2..=33 {
        harness.advance(60);
        if vcpus == 20 {
            harness.running("a", FOREVER);
        }
        harness.warm(size(vcpus));
    }
    assert_eq!(harness.ledger.warm.all().count(), 32);
    let kept = [1, 2, 3].map(|vcpus| harness.ledger.warm.contains(&flavor(size(vcpus)).key()));
    assert_eq!(kept, [true, false, true]);
}

#[test]
fn a_compaction_lands_only_from_an_open_upload_on_unchanged_images() {
    let mut harness = with_one(FOREVER);
    harness.suspend("a").unwrap();
    harness.succeed("a");
    let snapshot = harness.get("a").parent.unwrap();
    for (id, expires_ms) in [("expired", 1000), ("first", u64::MAX), ("second", u64::MAX)] {
        let parent = Some(Parent::Snapshot(snapshot.clone()));
        harness
            .apply(Command::OpenUpload(OpenUpload { id: id.into(), expires_ms, parent }))
            .unwrap();
    }
    harness.advance(1);
    let landed = ["expired", "first", "second"].map(|id| {
        let compacted = Compacted { snapshot: snapshot.clone(), images: images(id) };
        let close = CloseUpload { id: id.into(), product: Some(Product::Compacted(compacted)) };
        harness.apply(Command::CloseUpload(close)).is_ok()
    });
    assert_eq!(landed, [false, true, true]);
    assert_eq!(harness.ledger.snapshots.get(&snapshot).unwrap().images, images("first"));
    assert_eq!(harness.get("a").head, images("first"));
}

#[test]
fn a_tenant_cannot_name_what_is_anothers() {
    let mut harness = Harness::new();
    harness.create("a", named("web")).unwrap();
    harness.succeed("a");
    harness.snapshot("a", Some("v1")).unwrap();
    harness.succeed("a");
    for id_or_name in ["a", "web", "v1", &snapshot_ids(&harness)[0]] {
        let found = |tenant| {
            let ledger = &harness.ledger;
            ledger.sandbox(tenant, id_or_name).is_ok()
                || ledger.snapshot(tenant, id_or_name).is_ok()
        };
        assert!(found(TENANT) && !found("rival"), "{id_or_name}");
    }
}

#[test]
fn a_request_can_suspend_a_sandbox_and_leave_it_to_be_woken() {
    let mut harness = with_one(FOREVER);
    let suspension = Suspension { wakeable: Some(true), ..Suspension::default() };
    let capture_ids = harness.capture_ids();
    harness
        .apply(Command::Suspend(Suspend { sandbox: "a".into(), capture_ids, suspension }))
        .unwrap();
    harness.succeed("a");
    assert!(harness.get("a").should_wake());
}

#[test]
fn a_sandbox_that_drops_its_memory_at_its_ttl_is_not_woken() {
    let lifetime = Lifetime { suspend_on_ttl: true, drop_memory_on_ttl: true, ..FOREVER };
    let mut harness = with_one(Lifetime { ttl_s: Some(1), ..lifetime });
    harness.advance(1);
    harness.succeed("a");
    let sandbox = harness.get("a");
    assert_eq!((sandbox.state(), sandbox.should_wake()), (State::Suspended, false));
    assert_eq!(sandbox.head.machine, None);
}

#[test]
fn a_snapshot_of_the_disk_alone_leaves_its_sandbox_the_memory_to_build_on() {
    let mut harness = with_one(FOREVER);
    let (capture_ids, options) = (
        harness.capture_ids(),
        SnapshotOptions { drop_memory: Some(true), ..SnapshotOptions::default() },
    );
    let id = capture_ids.snapshot.clone();
    harness
        .apply(Command::TakeSnapshot(TakeSnapshot { sandbox: "a".into(), capture_ids, options }))
        .unwrap();
    harness.succeed("a");
    let snapshot = harness.ledger.snapshots.get(&id).unwrap();
    assert_eq!((snapshot.images.machine, snapshot.info.class), (None, None));
    assert!(harness.get("a").head.machine.is_some());
}

#[test]
fn a_full_cache_of_steps_drops_its_oldest_and_never_a_build_file() {
    let mut harness = Harness::new();
    let open = OpenUpload { id: "up".into(), expires_ms: u64::MAX, parent: None };
    harness.apply(Command::OpenUpload(open)).unwrap();
    let mut add_output = |kind, name: &str| {
        harness.now_ms += 1;
        let part = Some(Part::Artifact(Artifact::new(TENANT, kind, name, Default::default())));
        harness.apply(Command::AddOutput(AddOutput { upload: "up".into(), part })).unwrap();
    };
    add_output(artifact::Kind::File, "0");
    (0..=4096)
        .chain([4096])
        .for_each(|number| add_output(artifact::Kind::Step, &number.to_string()));
    let has = |kind, name| harness.ledger.artifact(TENANT, kind, name).is_some();
    assert!(
        has(artifact::Kind::File, "0")
            && !has(artifact::Kind::Step, "0")
            && has(artifact::Kind::Step, "1")
    );
}
