use coppice_proto::cluster::Empty;

use super::*;
use crate::stored::{Compacted, Deliver, Piece, deliver::Part, open_upload::Parent, piece};

const FOREVER: Lifetime = Lifetime {
    ttl_s: None,
    suspend_on_ttl: false,
    idle_suspend_s: None,
    auto_resume: true,
    retain_s: None,
    checkpoint_s: None,
    failover: false,
    drop_memory_on_ttl: false,
};

fn named(name: &str) -> Settings {
    Settings { name: Some(name.into()), ..Settings::default() }
}

fn with_one(lifetime: Lifetime) -> Bench {
    let mut bench = Bench::new();
    bench.running("a", lifetime);
    bench
}

fn snapshot_ids(bench: &Bench) -> Vec<String> {
    bench.ledger.snapshots.find(Index::Tenant(TENANT)).map(|it| it.about.id).collect()
}

#[test]
fn a_failed_start_gives_back_name_room_and_key() {
    let mut bench = Bench::new();
    let first = bench.keyed("k", "d").create("a", named("web"));
    let rival = bench.create("b", named("web"));
    assert_eq!(bench.answer(&rival), Some(Err(Code::NameTaken)));

    bench.fail("a", Code::StartFailed);
    assert_eq!(bench.answer(&first), Some(Err(Code::StartFailed)));
    assert_eq!(bench.get("a").reason.unwrap().code, "start_failed");
    assert_eq!(bench.ledger.hosts[WORKERS[0]].load, Load::default());
    bench.keyed("k", "d").create("c", named("web")).unwrap();
    assert_eq!(bench.state("c"), State::Starting);
}

#[test]
fn a_key_joins_then_repeats_then_expires() {
    let mut bench = Bench::new();
    let first = bench.keyed("k", "d").create("a", Settings::default());
    assert_eq!(bench.keyed("k", "d").create("b", Settings::default()), first);
    let other = bench.keyed("k", "other").create("b", Settings::default());
    assert_eq!(bench.answer(&other), Some(Err(Code::IdempotencyMismatch)));

    bench.succeed("a");
    bench.delete("a").unwrap();
    bench.pass(24 * 3600 - 1);
    let repeat = bench.keyed("k", "d").create("b", Settings::default());
    assert_eq!(bench.answer(&repeat), bench.answer(&first));
    assert_eq!(bench.ledger.sandboxes.all().count(), 0);

    bench.pass(1);
    bench.keyed("k", "d").create("b", Settings::default()).unwrap();
    assert_eq!(bench.state("b"), State::Starting);
}

#[test]
fn a_placement_without_room_is_refused() {
    let mut bench = Bench::new();
    (0..ROOM).for_each(|n| bench.running(&format!("s{n}"), FOREVER));
    assert_eq!(bench.create("extra", Settings::default()), Err(Refusal::Outdated));
    bench.kill("s0");
    assert!(bench.create("extra", Settings::default()).is_ok(), "a dead VM holds no memory");
}

#[test]
fn a_report_from_an_earlier_placement_is_refused() {
    let mut bench = with_one(FOREVER);
    let epoch = bench.get("a").epoch;
    bench.suspend("a").unwrap();
    bench.succeed("a");
    bench.resume("a", None).unwrap();
    let news = Some(News::Died(Reason::default()));
    let stale = bench.apply(Command::Report(SandboxReport { sandbox: "a".into(), epoch, news }));
    assert_eq!(bench.answer(&stale), Some(Err(Code::StaleEpoch)));
    assert_eq!(bench.state("a"), State::Resuming);
}

#[test]
fn a_failed_capture_leaves_the_sandbox_as_it_was() {
    let mut bench = with_one(FOREVER);
    let before = bench.get("a");
    let call = bench.suspend("a");
    bench.fail("a", Code::StoreUnavailable);
    assert_eq!(bench.answer(&call), Some(Err(Code::StoreUnavailable)));
    assert_eq!(bench.get("a").assignment(), before.assignment());
    assert_eq!(bench.state("a"), State::Running);
}

#[test]
fn a_failed_sandbox_revives_only_from_its_disk() {
    let mut bench = with_one(FOREVER);
    bench.kill("a");
    let plain = bench.resume("a", None);
    assert_eq!(bench.answer(&plain), Some(Err(Code::SandboxFailed)));

    let larger = Size { disk_mib: 8192, ..SIZE };
    let call = bench.resume("a", Some(larger));
    bench.kill("a");
    assert_eq!(bench.state("a"), State::Suspending, "a repeated report is harmless");
    bench.succeed("a");
    let order = bench.get("a").assignment().unwrap();
    assert_eq!((order.epoch, order.size, order.head.unwrap().machine), (2, Some(larger), None));
    assert_eq!(bench.answer(&call), None);
    bench.succeed("a");
    let sandbox = bench.get("a");
    assert_eq!((sandbox.state(), sandbox.generation, sandbox.size), (State::Running, 2, larger));
}

#[test]
fn a_failed_disk_only_resume_keeps_the_saved_memory() {
    let mut bench = with_one(FOREVER);
    bench.suspend("a").unwrap();
    bench.succeed("a");
    let before = bench.get("a");
    bench.resume("a", Some(Size { disk_mib: 8192, ..SIZE })).unwrap();
    bench.fail("a", Code::StartFailed);
    let after = bench.get("a");
    assert_eq!(after.state(), State::Suspended);
    assert_eq!((after.head, after.size, after.generation), (before.head, SIZE, 1));
}

#[test]
fn a_failed_rollback_leaves_the_sandbox_suspended_at_the_snapshot() {
    let mut bench = with_one(FOREVER);
    for name in ["early", "late"] {
        bench.snapshot("a", Some(name)).unwrap();
        bench.succeed("a");
    }
    bench.rollback("a", "early").unwrap();
    bench.fail("a", Code::StartFailed);
    let (sandbox, early) = (bench.get("a"), bench.ledger.snapshot(TENANT, "early").unwrap());
    assert_eq!((sandbox.state(), sandbox.generation, sandbox.epoch), (State::Suspended, 2, 2));
    assert_eq!((sandbox.head, sandbox.parent), (early.images, Some(early.about.id)));
}

#[test]
fn a_branch_makes_all_its_copies_or_none() {
    let mut bench = with_one(FOREVER);
    let call = bench.branch("a", &["x", "y", "z"]);
    bench.succeed("a");
    bench.succeed("x");
    assert_eq!(bench.answer(&call), None);
    bench.fail("y", Code::StartFailed);
    assert_eq!(bench.answer(&call), Some(Err(Code::StartFailed)));
    assert_eq!(["x", "y", "z"].map(|id| bench.state(id)), [State::Deleted; 3]);
    assert_eq!(bench.state("a"), State::Running);
}

#[test]
fn automatic_snapshots_live_only_while_a_sandbox_holds_them() {
    let mut bench = with_one(FOREVER);
    bench.snapshot("a", Some("kept")).unwrap();
    bench.succeed("a");
    bench.branch("a", &["x"]).unwrap();
    bench.succeed("a");
    bench.succeed("x");
    for id in ["a", "x", "a", "x"] {
        bench.suspend(id).unwrap();
        bench.succeed(id);
        bench.resume(id, None).unwrap();
        bench.succeed(id);
    }
    let [kept, fork, of_a, _of_x] = &snapshot_ids(&bench)[..] else { panic!("not four") };
    let parent = |bench: &Bench| bench.ledger.snapshots.get(of_a).unwrap().about.parent.unwrap();
    assert_eq!(parent(&bench), *fork);

    bench.delete("x").unwrap();
    assert_eq!(parent(&bench), *kept);
    bench.delete("a").unwrap();
    assert_eq!(snapshot_ids(&bench), std::slice::from_ref(kept));
}

#[test]
fn a_name_taken_during_the_upload_fails_the_call_but_moves_the_head() {
    let mut bench = with_one(FOREVER);
    bench.running("b", FOREVER);
    let (before, late) = (bench.get("a").head, bench.snapshot("a", Some("v1")));
    bench.snapshot("b", Some("v1")).unwrap();
    bench.succeed("b");
    bench.succeed("a");
    assert_eq!(bench.answer(&late), Some(Err(Code::NameTaken)));
    assert_ne!(bench.get("a").head, before);
}

#[test]
fn ttl_stops_while_suspended_and_starts_over_at_resume() {
    let mut bench = with_one(Lifetime { ttl_s: Some(10), ..FOREVER });
    bench.pass(9);
    bench.suspend("a").unwrap();
    bench.succeed("a");
    bench.pass(100);
    bench.resume("a", None).unwrap();
    bench.succeed("a");
    bench.pass(9);
    assert_eq!(bench.state("a"), State::Running);
    bench.pass(1);
    assert_eq!(bench.get("a").reason.unwrap().code, "ttl");
    bench.pass(3599);
    assert_eq!(bench.state("a"), State::Deleted);
    bench.pass(1);
    assert_eq!((bench.ledger.sandboxes.get("a"), bench.ledger.next_due()), (None, None));
}

#[test]
fn only_a_running_sandbox_that_a_timer_suspended_wakes() {
    let lifetime = Lifetime { ttl_s: Some(1), suspend_on_ttl: true, retain_s: Some(60), ..FOREVER };
    let mut bench = with_one(lifetime);
    bench.running("paused", lifetime);
    bench.running("manual", Lifetime { auto_resume: false, ..lifetime });
    bench.apply(Command::Pause("paused".into())).unwrap();
    bench.succeed("paused");
    bench.pass(1);
    let all = ["a", "paused", "manual"];
    all.iter().for_each(|id| bench.succeed(id));
    assert_eq!(all.map(|id| bench.get(id).wakes()), [true, false, false]);

    bench.suspend("a").unwrap();
    assert!(!bench.get("a").wakes(), "it is now suspended on purpose");
    bench.pass(60);
    assert_eq!(all.map(|id| bench.state(id)), [State::Deleted; 3]);
}

#[test]
fn failed_checkpoints_back_off_until_one_succeeds() {
    let mut bench = with_one(Lifetime { checkpoint_s: Some(1), ..FOREVER });
    let wait = |bench: &mut Bench| {
        let seconds = (bench.ledger.next_due().unwrap() - bench.now_ms) / 1000;
        bench.pass(seconds);
        seconds
    };
    let waits = [(); 10].map(|()| {
        let waited = wait(&mut bench);
        bench.fail("a", Code::StoreUnavailable);
        waited
    });
    assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300]);
    wait(&mut bench);
    bench.succeed("a");
    assert_eq!(bench.get("a").last_checkpoint_ms, Some(bench.now_ms));
    assert_eq!(wait(&mut bench), 1);
}

#[test]
fn idleness_waits_for_the_operation_under_way_and_yields_to_use() {
    let mut bench = with_one(Lifetime { idle_suspend_s: Some(5), ..FOREVER });
    bench.snapshot("a", None).unwrap();
    bench.tell("a", News::Idle(Empty {})).unwrap();
    assert_eq!(bench.ledger.next_due(), None);
    bench.succeed("a");
    bench.pass(0);
    assert_eq!(bench.state("a"), State::Suspending);
    bench.fail("a", Code::NotIdle);
    assert_eq!((bench.state("a"), bench.ledger.next_due()), (State::Running, None));
}

#[test]
fn the_least_recently_used_warm_machine_goes_first() {
    let mut bench = Bench::new();
    let size = |vcpus| Size { vcpus, ..SIZE };
    for vcpus in 2..=33 {
        bench.pass(60);
        if vcpus == 20 {
            bench.running("a", FOREVER);
        }
        bench.warm(size(vcpus));
    }
    assert_eq!(bench.ledger.warm.all().count(), 32);
    let kept = [1, 2, 3].map(|vcpus| bench.ledger.warm.contains(&flavor(size(vcpus)).key()));
    assert_eq!(kept, [true, false, true]);
}

#[test]
fn a_compaction_lands_only_from_an_open_upload_on_unchanged_images() {
    let mut bench = with_one(FOREVER);
    bench.suspend("a").unwrap();
    bench.succeed("a");
    let snapshot = bench.get("a").parent.unwrap();
    for (id, expires_ms) in [("expired", 1000), ("first", u64::MAX), ("second", u64::MAX)] {
        let parent = Some(Parent::Snapshot(snapshot.clone()));
        bench.apply(Command::OpenUpload(OpenUpload { id: id.into(), expires_ms, parent })).unwrap();
    }
    bench.pass(1);
    let landed = ["expired", "first", "second"].map(|id| {
        let compacted = Compacted { snapshot: snapshot.clone(), images: images(id) };
        let close = CloseUpload { id: id.into(), product: Some(Product::Compacted(compacted)) };
        bench.apply(Command::CloseUpload(close)).is_ok()
    });
    assert_eq!(landed, [false, true, true]);
    assert_eq!(bench.ledger.snapshots.get(&snapshot).unwrap().images, images("first"));
    assert_eq!(bench.get("a").head, images("first"));
}

#[test]
fn a_tenant_cannot_name_what_is_anothers() {
    let mut bench = Bench::new();
    bench.create("a", named("web")).unwrap();
    bench.succeed("a");
    bench.snapshot("a", Some("v1")).unwrap();
    bench.succeed("a");
    for handle in ["a", "web", "v1", &snapshot_ids(&bench)[0]] {
        let found = |tenant| {
            let ledger = &bench.ledger;
            ledger.sandbox(tenant, handle).is_ok() || ledger.snapshot(tenant, handle).is_ok()
        };
        assert!(found(TENANT) && !found("rival"), "{handle}");
    }
}

#[test]
fn a_request_can_suspend_a_sandbox_and_leave_it_to_be_woken() {
    let mut bench = with_one(FOREVER);
    let suspension = Suspension { wakeable: Some(true), ..Suspension::default() };
    let mint = bench.mint();
    bench.apply(Command::Suspend(Suspend { sandbox: "a".into(), mint, suspension })).unwrap();
    bench.succeed("a");
    assert!(bench.get("a").wakes());
}

#[test]
fn a_sandbox_that_drops_its_memory_at_its_ttl_is_not_woken() {
    let lifetime = Lifetime { suspend_on_ttl: true, drop_memory_on_ttl: true, ..FOREVER };
    let mut bench = with_one(Lifetime { ttl_s: Some(1), ..lifetime });
    bench.pass(1);
    bench.succeed("a");
    let sandbox = bench.get("a");
    assert_eq!((sandbox.state(), sandbox.wakes()), (State::Suspended, false));
    assert_eq!(sandbox.head.machine, None);
}

#[test]
fn a_snapshot_of_the_disk_alone_leaves_its_sandbox_the_memory_to_build_on() {
    let mut bench = with_one(FOREVER);
    let (mint, keep) = (bench.mint(), Keep { drop_memory: Some(true), ..Keep::default() });
    let id = mint.snapshot.clone();
    bench.apply(Command::TakeSnapshot(TakeSnapshot { sandbox: "a".into(), mint, keep })).unwrap();
    bench.succeed("a");
    let snapshot = bench.ledger.snapshots.get(&id).unwrap();
    assert_eq!((snapshot.images.machine, snapshot.about.class), (None, None));
    assert!(bench.get("a").head.machine.is_some());
}

#[test]
fn a_full_cache_of_steps_drops_its_oldest_and_never_a_build_file() {
    let mut bench = Bench::new();
    let open = OpenUpload { id: "up".into(), expires_ms: u64::MAX, parent: None };
    bench.apply(Command::OpenUpload(open)).unwrap();
    let mut deliver = |kind, name: &str| {
        bench.now_ms += 1;
        let part = Some(Part::Piece(Piece::new(TENANT, kind, name, Default::default())));
        bench.apply(Command::Deliver(Deliver { upload: "up".into(), part })).unwrap();
    };
    deliver(piece::Kind::File, "0");
    (0..=4096).chain([4096]).for_each(|number| deliver(piece::Kind::Step, &number.to_string()));
    let has = |kind, name| bench.ledger.piece(TENANT, kind, name).is_some();
    assert!(
        has(piece::Kind::File, "0") && !has(piece::Kind::Step, "0") && has(piece::Kind::Step, "1")
    );
}
