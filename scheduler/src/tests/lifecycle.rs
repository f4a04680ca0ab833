use coppice_proto::cluster::sandbox_report::{Finished, News};
use futures::future::join_all;

use super::{stand_in::ROOM, *};

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

#[tokio::test]
async fn first_creates_share_one_build_and_later_ones_take_two_entries() {
    let rig = Rig::new().await;
    rig.worker.hold();
    let creates = ["a", "b", "c"].map(|name| tokio::spawn(call!(rig, create_sandbox, named(name))));
    let template = async || call!(rig, list_templates, Empty {}).await.unwrap().items.remove(0);
    until("progress", async || template().await.progress.filter(|it| it == "unpacking")).await;
    rig.worker.release();
    for create in creates {
        assert_eq!(view(create.await.unwrap()).state(), State::Running);
    }
    let had_disk: Vec<_> = rig.worker.builds.lock().iter().map(|it| it.disk.is_some()).collect();
    assert_eq!(had_disk, [false, true]);
    assert!(matches!(template().await, Template { built: true, progress: None, .. }));

    let before = rig.entries();
    rig.create("d").await;
    assert_eq!(rig.entries() - before, 2);
}

#[tokio::test]
async fn a_failed_build_leaves_no_sandbox_and_is_tried_again() {
    let rig = Rig::new().await;
    *rig.worker.fault.lock() = Some(Code::BuildFailed.because("no packages"));
    let error = call!(rig, create_sandbox, named("a"), "key").await.unwrap_err();
    assert_eq!((error, rig.list().await), (Code::BuildFailed.because("no packages"), vec![]));
    assert_eq!(view(call!(rig, create_sandbox, named("a"), "key").await).state(), State::Running);
}

#[tokio::test]
async fn concurrent_repeats_have_one_effect() {
    let rig = Rig::new().await;
    let routes = join_all([(); 8].map(|()| call!(rig, create_sandbox, named("a"), "one"))).await;
    assert!(routes.iter().all(|route| route.is_ok() && *route == routes[0]), "{routes:?}");

    let branch = BranchRequest { sandbox: "a".into(), count: 7, ..BranchRequest::default() };
    let replies = join_all([(); 4].map(|()| call!(rig, branch, branch.clone(), "two"))).await;
    assert!(replies.iter().all(|reply| reply.is_ok() && *reply == replies[0]), "{replies:?}");
    assert_eq!(rig.list().await.len(), 8);

    for _ in 0..2 {
        assert_eq!(
            view(call!(rig, delete_sandbox, of("a"), "three").await).state(),
            State::Deleted
        );
    }
}

#[tokio::test]
async fn concurrent_calls_take_some_serial_order() {
    let rig = Rig::new().await;
    let id = rig.create("a").await.id;
    let mut calls = Vec::new();
    for _ in 0..5 {
        calls.push((State::Paused, tokio::spawn(call!(rig, pause, of(&id)))));
        calls.push((State::Suspended, tokio::spawn(rig.suspend(&id))));
        calls.push((State::Running, tokio::spawn(rig.resume(&id))));
    }
    let mut answers = Vec::new();
    for (wanted, call) in calls {
        match call.await.unwrap() {
            Err(error) => assert_eq!((wanted, error.code), (State::Paused, Code::SandboxSuspended)),
            Ok(Route { version, sandbox, .. }) => {
                assert_eq!(sandbox.unwrap().state(), wanted);
                answers.push((version, wanted));
            }
        }
    }
    assert_eq!(rig.get(&id).await.state(), answers.iter().max().unwrap().1);
}

#[tokio::test]
async fn delete_overtakes_an_operation_and_the_calls_behind_it() {
    let rig = Rig::new().await;
    let id = rig.create("a").await.id;
    rig.worker.hold();
    let suspend = tokio::spawn(rig.suspend(&id));
    rig.worker.holding().await;
    let resume = tokio::spawn(rig.resume(&id));

    assert_eq!(view(call!(rig, delete_sandbox, of("a")).await).state(), State::Deleted);
    assert!(rig.worker.assignments.lock().is_empty(), "the answer came before the clearing");
    for call in [suspend, resume] {
        assert_eq!(call.await.unwrap().unwrap_err().code, Code::NotFound);
    }
    assert_eq!((rig.get(&id).await.state(), rig.list().await), (State::Deleted, vec![]));
}

#[tokio::test]
async fn a_call_takes_effect_after_its_caller_hangs_up() {
    let rig = Rig::new().await;
    rig.worker.hold();
    let create = tokio::spawn(call!(rig, create_sandbox, named("a")));
    rig.worker.holding().await;
    create.abort();
    assert!(create.await.unwrap_err().is_cancelled());
    rig.worker.release();
    until("sandbox", async || rig.list().await.pop().filter(|it| it.state() == State::Running))
        .await;
}

#[tokio::test]
async fn timers_delete_suspend_and_checkpoint() {
    let rig = Rig::new().await;
    let ttl = LifetimeChange { ttl_s: seconds(1), ..LifetimeChange::default() };
    let doomed = rig.create_with("doomed", ttl).await;
    rig.create_with("sleepy", LifetimeChange { suspend_on_ttl: Some(true), ..ttl }).await;
    rig.create_with("saved", LifetimeChange { checkpoint_s: seconds(1), ..Default::default() })
        .await;

    assert_eq!(rig.reaches(&doomed.id, State::Deleted).await.reason.unwrap().code, "ttl");
    assert!(crate::raft::now_ms() >= doomed.expires_unix_ms.unwrap());
    until("checkpoint", async || rig.get("saved").await.last_checkpoint_unix_ms).await;
    rig.reaches("sleepy", State::Suspended).await;
    assert_eq!(view(call!(rig, wake, of("sleepy")).await).state(), State::Running);
}

#[tokio::test]
async fn a_wake_waits_out_an_idle_suspend_but_respects_a_deliberate_one() {
    let rig = Rig::new().await;
    let lifetime = LifetimeChange { idle_suspend_s: seconds(60), ..LifetimeChange::default() };
    let id = rig.create_with("a", lifetime).await.id;
    let order = rig.worker.assignments.lock()[&id].clone();
    rig.worker.hold();
    rig.worker.report(&order, News::Idle(Empty {})).await.unwrap();
    rig.worker.holding().await;
    let wakes = [(); 3].map(|()| tokio::spawn(call!(rig, wake, of("a"))));
    rig.worker.release();
    for wake in wakes {
        let route = wake.await.unwrap().unwrap();
        assert_eq!((route.epoch, route.sandbox.unwrap().state()), (2, State::Running));
    }

    rig.suspend("a").await.unwrap();
    assert_eq!(view(call!(rig, wake, of("a")).await).state(), State::Suspended);
}

#[tokio::test]
async fn calls_on_a_lost_worker_fail_and_its_return_needs_no_entry() {
    let rig = Rig::with(|config| config.unreachable_after = Duration::from_millis(200)).await;
    rig.create("steady").await;
    rig.create("busy").await;
    rig.worker.hold();
    let pause = tokio::spawn(call!(rig, pause, of("busy")));
    rig.worker.holding().await;
    let queued = tokio::spawn(rig.suspend("busy"));
    let create = tokio::spawn(call!(rig, create_sandbox, named("new")));
    until("start", async || rig.list().await.get(2).cloned()).await;
    rig.worker.leave();

    for call in [pause, queued, create] {
        assert_eq!(call.await.unwrap().unwrap_err().code, Code::WorkerUnreachable);
    }
    assert_eq!(rig.suspend("steady").await.unwrap_err().code, Code::WorkerUnreachable);
    let states: Vec<_> = rig.list().await.iter().map(Sandbox::state).collect();
    assert_eq!(states, [State::Unreachable; 2]);

    let before = rig.entries();
    rig.worker.attend();
    rig.reaches("steady", State::Running).await;
    assert_eq!(rig.entries(), before);
    rig.worker.release();
    rig.reaches("busy", State::Paused).await;
}

#[tokio::test]
async fn unsound_images_fail_the_capture() {
    let rig = Rig::new().await;
    let id = rig.create("a").await.id;
    rig.worker.hold();
    let suspend = tokio::spawn(rig.suspend("a"));
    rig.worker.holding().await;
    let order = rig.worker.assignments.lock()[&id].clone();
    let images = Some(Images { disk: "nonsense".into(), machine: None });
    let captured = Some(Captured { images, ..Captured::default() });
    let finished = Finished {
        operation: order.operation.as_ref().unwrap().id,
        captured,
        ..Finished::default()
    };

    let refusal = rig.worker.report(&order, News::Finished(finished)).await.unwrap_err();
    assert_eq!(refusal.code, Code::InvalidRequest);
    assert_eq!(suspend.await.unwrap().unwrap_err().code, Code::SnapshotFailed);
    assert_eq!(rig.get("a").await.state(), State::Running);
}

#[tokio::test]
async fn bad_requests_name_the_field_and_write_nothing() {
    let rig = Rig::new().await;
    let sized = |vcpus, memory_mib| CreateRequest {
        size: Some(SizeChoice { vcpus, memory_mib, disk_mib: None }),
        ..named("a")
    };
    let no_time = LifetimeChange { retain_s: seconds(0), ..LifetimeChange::default() };
    let long = "x".repeat(70_000);
    let cases = [
        (named("no spaces"), "name must be 1 to 63"),
        (named(coppice_proto::SandboxId::random().as_str()), "taken for an id"),
        (sized(Some(0), None), "vcpus is 0, and must be from 1 to 32"),
        (sized(None, Some(513)), "memory_mib is 513, and must be even"),
        (sized(Some(3), None), "the limits of stand-in are vcpus 2"),
        (CreateRequest { labels: map(&[("a=b", "")]), ..named("a") }, "labels has the key"),
        (CreateRequest { labels: map(&[("k", &long)]), ..named("a") }, "at most 32768"),
        (CreateRequest { env: map(&[("K", &long)]), ..named("a") }, "at most 65536"),
        (CreateRequest { env: map(&[("K", "\0")]), ..named("a") }, "env.K"),
        (CreateRequest { lifetime: Some(no_time), ..named("a") }, "retain_s must be at least 1"),
    ];
    let before = rig.entries();
    for (request, complaint) in cases {
        let error = call!(rig, create_sandbox, request).await.unwrap_err();
        assert!(error.message.contains(complaint) && error.code.http_status() < 500, "{error}");
    }
    assert_eq!(rig.entries(), before);
}

#[tokio::test]
async fn a_burst_never_overfills_a_worker() {
    let rig = Rig::new().await;
    let creates = (0..ROOM + 4).map(|_| call!(rig, create_sandbox, CreateRequest::default()));
    let refusals = join_all(creates).await.into_iter().filter_map(|it| Some(it.err()?.code));
    assert_eq!(Vec::from_iter(refusals), [Code::NoCapacity; 4]);
}

#[tokio::test]
async fn sizes_change_only_with_disk_only_and_disks_only_grow() {
    let rig = Rig::new().await;
    rig.create("a").await;
    let resume = |disk_only, disk_mib| {
        let size = Some(SizeChoice { disk_mib: Some(disk_mib), ..SizeChoice::default() });
        call!(rig, resume, ResumeRequest { sandbox: "a".into(), disk_only, size, as_needed: false })
    };
    assert!(resume(false, 8192).await.unwrap_err().message.contains("only with disk_only"));
    assert!(resume(true, 2048).await.unwrap_err().message.contains("cannot shrink"));
    let grown = view(resume(true, 8192).await);
    assert_eq!((grown.generation, grown.size.unwrap().disk_mib), (2, 8192));
}

#[tokio::test]
async fn resumes_as_needed_boot_a_disk_once_however_many_come() {
    let rig = Rig::new().await;
    rig.create("a").await;
    let suspend = SuspendRequest { sandbox: "a".into(), drop_memory: true, wakeable: true };
    assert_eq!(view(call!(rig, suspend, suspend).await).vmm, None);
    let resume = |disk_only| {
        call!(
            rig,
            resume,
            ResumeRequest { sandbox: "a".into(), disk_only, size: None, as_needed: true }
        )
    };
    let (first, second) = tokio::join!(resume(false), resume(false));
    let generations = [first, second, resume(true).await].map(|route| view(route).generation);
    assert_eq!(generations, [2; 3]);
}

#[tokio::test]
async fn public_ports_end_with_a_patch_and_pass_to_no_copy_unasked() {
    let rig = Rig::new().await;
    let exposure = Some(Exposure { public: true, ..Exposure::default() });
    call!(rig, create_sandbox, CreateRequest { exposure, ..named("a") }).await.unwrap();
    let branch = BranchRequest { sandbox: "a".into(), count: 1, ..BranchRequest::default() };
    let copy = call!(rig, branch, branch).await.unwrap().items.remove(0);
    assert_eq!(view(Ok(copy)).exposure, None);
    let public_ports = Some(Default::default());
    let patch = UpdateRequest { sandbox: "a".into(), public_ports, ..UpdateRequest::default() };
    assert_eq!(view(call!(rig, update_sandbox, patch).await).exposure, Some(Exposure::default()));
}

#[tokio::test]
async fn copies_inherit_what_the_manual_says() {
    let rig = Rig::new().await;
    let (labels, env) = (map(&[("team", "x")]), map(&[("A", "1"), ("B", "1")]));
    call!(rig, create_sandbox, CreateRequest { labels: labels.clone(), env, ..named("a") })
        .await
        .unwrap();
    rig.suspend("a").await.unwrap();
    let (env, merged) = (map(&[("B", "2")]), map(&[("A", "1"), ("B", "2")]));

    let branch =
        BranchRequest { sandbox: "a".into(), count: 1, env: env.clone(), ..Default::default() };
    let mut reply = call!(rig, branch, branch).await.unwrap();
    let copy = view(Ok(reply.items.remove(0)));
    assert_eq!((copy.name, copy.labels, &copy.env), (None, labels, &merged));
    assert_eq!(copy.parent_snapshot, Some(reply.snapshot.unwrap().id));

    let snapshot = rig.snapshot("a").await.unwrap();
    assert_eq!((snapshot.uploaded_bytes, rig.get("a").await.state()), (0, State::Suspended));
    call!(rig, delete_sandbox, of("a")).await.unwrap();
    let source = Some(create_request::Source::Snapshot(snapshot.id));
    let child = view(call!(rig, create_sandbox, CreateRequest { source, env, ..named("b") }).await);
    assert_eq!((child.labels, child.env), (map(&[]), merged));
}

#[tokio::test]
async fn filters_all_apply_and_pages_survive_deletes() {
    let rig = Rig::new().await;
    for (name, tier) in [("a", "1"), ("b", "2"), ("c", "1"), ("d", "1"), ("e", "1")] {
        rig.create(name).await;
        let labels =
            Some(MapChange { set: map(&[("app", "x"), ("tier", tier)]), ..Default::default() });
        let update = UpdateRequest { sandbox: name.into(), labels, ..UpdateRequest::default() };
        call!(rig, update_sandbox, update).await.unwrap();
    }
    call!(rig, pause, of("d")).await.unwrap();
    let labels = map(&[("app", "x"), ("tier", "1")]);
    let filter = SandboxFilter { state: Some(State::Running.into()), labels };
    let page = async |cursor| {
        let request = ListSandboxesRequest {
            filter: Some(filter.clone()),
            limit: 2,
            cursor,
            ..Default::default()
        };
        call!(rig, list_sandboxes, request).await.unwrap()
    };
    let names = |items: Vec<Sandbox>| items.into_iter().flat_map(|it| it.name).collect::<String>();

    let first = page(None).await;
    call!(rig, delete_sandbox, of("a")).await.unwrap();
    let second = page(first.next_cursor).await;
    assert_eq!((names(first.items), names(second.items)), ("ac".into(), "e".into()));
    assert_eq!(second.next_cursor, None);

    assert!(call!(rig, delete_sandboxes, SandboxFilter::default()).await.is_err());
    assert_eq!(call!(rig, delete_sandboxes, filter).await.unwrap().items.len(), 2);
    assert_eq!(names(rig.list().await), "bd");
}

#[tokio::test]
async fn a_watcher_gets_keys_and_placed_sandboxes_then_changes() {
    let rig = Rig::new().await;
    let placed = rig.create("placed").await;
    rig.create("suspended").await;
    rig.suspend("suspended").await.unwrap();
    let mut watch = call!(rig, watch_routes, Empty {}).await.unwrap();
    let mut next = async || watch.message().await.unwrap().unwrap();

    let first = next().await;
    assert!(first.reset && first.caught_up);
    assert_eq!(first.keys[0].digest[..], ApiKey::new("secret").digest());
    assert_eq!(Vec::from_iter(first.routes.into_iter().flat_map(|it| it.sandbox)), [placed]);

    let deleted = call!(rig, delete_sandbox, of("suspended")).await.unwrap();
    assert_eq!(next().await.routes, [deleted]);
    rig.scheduler.add_api_key("other", &ApiKey::random(), false).await.unwrap();
    assert_eq!(next().await.keys[0].tenant, "other");
}

#[tokio::test]
async fn deleted_sandboxes_are_listed_only_when_that_state_is_asked_for() {
    let rig = Rig::new().await;
    let labels = BTreeMap::from([("note".to_owned(), format!("two\nlines{}", "x".repeat(300)))]);
    let create = CreateRequest { labels: labels.clone(), ..named("gone") };
    let id = view(call!(rig, create_sandbox, create).await).id;
    call!(rig, delete_sandbox, of("gone")).await.unwrap();
    assert_eq!(rig.list().await, []);
    for labels in [BTreeMap::new(), labels] {
        let filter = Some(SandboxFilter { state: Some(State::Deleted.into()), labels });
        let request = ListSandboxesRequest { filter, ..Default::default() };
        let page = call!(rig, list_sandboxes, request).await.unwrap();
        assert_eq!(Vec::from_iter(page.items.iter().map(|it| &it.id)), [&id]);
    }
}

#[tokio::test]
async fn a_snapshot_that_takes_labels_leaves_their_last_holder_whole() {
    let rig = Rig::new().await;
    rig.create("a").await;
    let take = |tag: &str| {
        let labels = [("name".into(), "app".into()), ("tag".into(), tag.into())].into();
        let request = CreateSnapshotRequest { labels, take_labels: true, ..Default::default() };
        call!(rig, create_snapshot, CreateSnapshotRequest { sandbox: "a".into(), ..request })
    };
    for tag in ["v1", "v2", "v1"] {
        take(tag).await.unwrap();
    }
    let all = call!(rig, list_snapshots, ListSnapshotsRequest::default()).await.unwrap().items;
    assert_eq!(Vec::from_iter(all.iter().map(|it| it.labels.len())), [0, 2, 2]);
}
