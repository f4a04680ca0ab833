use coppice_proto::cluster::sandbox_report::{Finished, Payload};
use futures::future::join_all;

use super::{fake_worker::CAPACITY, *};

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

#[tokio::test]
async fn first_creates_share_one_build_and_later_ones_take_two_entries() {
    let cluster = TestCluster::new().await;
    cluster.worker.hold();
    let creates =
        ["a", "b", "c"].map(|name| tokio::spawn(call!(cluster, create_sandbox, named(name))));
    let template = async || call!(cluster, list_templates, Empty {}).await.unwrap().items.remove(0);
    until("progress", async || template().await.progress.filter(|it| it == "unpacking")).await;
    cluster.worker.release();
    for create in creates {
        assert_eq!(view(create.await.unwrap()).state(), State::Running);
    }
    let had_disk: Vec<_> =
        cluster.worker.builds.lock().iter().map(|it| it.disk.is_some()).collect();
    assert_eq!(had_disk, [false, true]);
    assert!(matches!(template().await, Template { built: true, progress: None, .. }));

    let before = cluster.entries();
    cluster.create("d").await;
    assert_eq!(cluster.entries() - before, 2);
}

#[tokio::test]
async fn a_failed_build_leaves_no_sandbox_and_is_tried_again() {
    let cluster = TestCluster::new().await;
    *cluster.worker.fault.lock() = Some(Code::BuildFailed.because("no packages"));
    let error = call!(cluster, create_sandbox, named("a"), "key").await.unwrap_err();
    assert_eq!((error, cluster.list().await), (Code::BuildFailed.because("no packages"), vec![]));
    assert_eq!(
        view(call!(cluster, create_sandbox, named("a"), "key").await).state(),
        State::Running
    );
}

#[tokio::test]
async fn concurrent_repeats_have_one_effect() {
    let cluster = TestCluster::new().await;
    let routes =
        join_all([(); 8].map(|()| call!(cluster, create_sandbox, named("a"), "one"))).await;
    assert!(routes.iter().all(|route| route.is_ok() && *route == routes[0]), "{routes:?}");

    let branch = BranchRequest { sandbox: "a".into(), count: 7, ..BranchRequest::default() };
    let replies = join_all([(); 4].map(|()| call!(cluster, branch, branch.clone(), "two"))).await;
    assert!(replies.iter().all(|reply| reply.is_ok() && *reply == replies[0]), "{replies:?}");
    assert_eq!(cluster.list().await.len(), 8);

    for _ in 0..2 {
        assert_eq!(
            view(call!(cluster, delete_sandbox, of("a"), "three").await).state(),
            State::Deleted
        );
    }
}

#[tokio::test]
async fn concurrent_calls_take_some_serial_order() {
    let cluster = TestCluster::new().await;
    let id = cluster.create("a").await.id;
    let mut calls = Vec::new();
    for _ in 0..5 {
        calls.push((State::Paused, tokio::spawn(call!(cluster, pause, of(&id)))));
        calls.push((State::Suspended, tokio::spawn(cluster.suspend(&id))));
        calls.push((State::Running, tokio::spawn(cluster.resume(&id))));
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
    assert_eq!(cluster.get(&id).await.state(), answers.iter().max().unwrap().1);
}

#[tokio::test]
async fn delete_overtakes_an_operation_and_the_calls_behind_it() {
    let cluster = TestCluster::new().await;
    let id = cluster.create("a").await.id;
    cluster.worker.hold();
    let suspend = tokio::spawn(cluster.suspend(&id));
    cluster.worker.holding().await;
    let resume = tokio::spawn(cluster.resume(&id));

    assert_eq!(view(call!(cluster, delete_sandbox, of("a")).await).state(), State::Deleted);
    assert!(cluster.worker.assignments.lock().is_empty(), "the answer came before the clearing");
    for call in [suspend, resume] {
        assert_eq!(call.await.unwrap().unwrap_err().code, Code::NotFound);
    }
    assert_eq!((cluster.get(&id).await.state(), cluster.list().await), (State::Deleted, vec![]));
}

#[tokio::test]
async fn a_call_takes_effect_after_its_caller_hangs_up() {
    let cluster = TestCluster::new().await;
    cluster.worker.hold();
    let create = tokio::spawn(call!(cluster, create_sandbox, named("a")));
    cluster.worker.holding().await;
    create.abort();
    assert!(create.await.unwrap_err().is_cancelled());
    cluster.worker.release();
    until("sandbox", async || cluster.list().await.pop().filter(|it| it.state() == State::Running))
        .await;
}

#[tokio::test]
async fn timers_delete_suspend_and_checkpoint() {
    let cluster = TestCluster::new().await;
    let ttl = LifetimeChange { ttl_s: seconds(1), ..LifetimeChange::default() };
    let doomed = cluster.create_with("doomed", ttl).await;
    cluster.create_with("sleepy", LifetimeChange { suspend_on_ttl: Some(true), ..ttl }).await;
    cluster
        .create_with("saved", LifetimeChange { checkpoint_s: seconds(1), ..Default::default() })
        .await;

    assert_eq!(cluster.reaches(&doomed.id, State::Deleted).await.reason.unwrap().code, "ttl");
    assert!(crate::raft::now_ms() >= doomed.expires_unix_ms.unwrap());
    until("checkpoint", async || cluster.get("saved").await.last_checkpoint_unix_ms).await;
    cluster.reaches("sleepy", State::Suspended).await;
    assert_eq!(view(call!(cluster, wake, of("sleepy")).await).state(), State::Running);
}

#[tokio::test]
async fn a_wake_waits_out_an_idle_suspend_but_respects_a_deliberate_one() {
    let cluster = TestCluster::new().await;
    let lifetime = LifetimeChange { idle_suspend_s: seconds(60), ..LifetimeChange::default() };
    let id = cluster.create_with("a", lifetime).await.id;
    let assignment = cluster.worker.assignments.lock()[&id].clone();
    cluster.worker.hold();
    cluster.worker.report(&assignment, Payload::Idle(Empty {})).await.unwrap();
    cluster.worker.holding().await;
    let wakes = [(); 3].map(|()| tokio::spawn(call!(cluster, wake, of("a"))));
    cluster.worker.release();
    for wake in wakes {
        let route = wake.await.unwrap().unwrap();
        assert_eq!((route.epoch, route.sandbox.unwrap().state()), (2, State::Running));
    }

    cluster.suspend("a").await.unwrap();
    assert_eq!(view(call!(cluster, wake, of("a")).await).state(), State::Suspended);
}

#[tokio::test]
async fn calls_on_a_lost_worker_fail_and_its_return_needs_no_entry() {
    let cluster =
        TestCluster::with(|config| config.unreachable_after = Duration::from_millis(200)).await;
    cluster.create("steady").await;
    cluster.create("busy").await;
    cluster.worker.hold();
    let pause = tokio::spawn(call!(cluster, pause, of("busy")));
    cluster.worker.holding().await;
    let queued = tokio::spawn(cluster.suspend("busy"));
    let create = tokio::spawn(call!(cluster, create_sandbox, named("new")));
    until("start", async || cluster.list().await.get(2).cloned()).await;
    cluster.worker.disconnect();

    for call in [pause, queued, create] {
        assert_eq!(call.await.unwrap().unwrap_err().code, Code::WorkerUnreachable);
    }
    assert_eq!(cluster.suspend("steady").await.unwrap_err().code, Code::WorkerUnreachable);
    let states: Vec<_> = cluster.list().await.iter().map(Sandbox::state).collect();
    assert_eq!(states, [State::Unreachable; 2]);

    let before = cluster.entries();
    cluster.worker.connect();
    cluster.reaches("steady", State::Running).await;
    assert_eq!(cluster.entries(), before);
    cluster.worker.release();
    cluster.reaches("busy", State::Paused).await;
}

#[tokio::test]
async fn invalid_images_fail_the_capture() {
    let cluster = TestCluster::new().await;
    let id = cluster.create("a").await.id;
    cluster.worker.hold();
    let suspend = tokio::spawn(cluster.suspend("a"));
    cluster.worker.holding().await;
    let assignment = cluster.worker.assignments.lock()[&id].clone();
    let images = Some(Images { disk: "nonsense".into(), machine: None });
    let captured = Some(Captured { images, ..Captured::default() });
    let finished = Finished {
        operation: assignment.operation.as_ref().unwrap().id,
        captured,
        ..Finished::default()
    };

    let refusal =
        cluster.worker.report(&assignment, Payload::Finished(finished)).await.unwrap_err();
    assert_eq!(refusal.code, Code::InvalidRequest);
    assert_eq!(suspend.await.unwrap().unwrap_err().code, Code::SnapshotFailed);
    assert_eq!(cluster.get("a").await.state(), State::Running);
}

#[tokio::test]
async fn bad_requests_name_the_field_and_write_nothing() {
    let cluster = TestCluster::new().await;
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
    let before = cluster.entries();
    for (request, complaint) in cases {
        let error = call!(cluster, create_sandbox, request).await.unwrap_err();
        assert!(error.message.contains(complaint) && error.code.http_status() < 500, "{error}");
    }
    assert_eq!(cluster.entries(), before);
}

#[tokio::test]
async fn a_burst_never_overfills_a_worker() {
    let cluster = TestCluster::new().await;
    let creates =
        (0..CAPACITY + 4).map(|_| call!(cluster, create_sandbox, CreateRequest::default()));
    let refusals = join_all(creates).await.into_iter().filter_map(|it| Some(it.err()?.code));
    assert_eq!(Vec::from_iter(refusals), [Code::NoCapacity; 4]);
}

#[tokio::test]
async fn sizes_change_only_with_disk_only_and_disks_only_grow() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let resume = |disk_only, disk_mib| {
        let size = Some(SizeChoice { disk_mib: Some(disk_mib), ..SizeChoice::default() });
        call!(
            cluster,
            resume,
            ResumeRequest { sandbox: "a".into(), disk_only, size, as_needed: false }
        )
    };
    assert!(resume(false, 8192).await.unwrap_err().message.contains("only with disk_only"));
    assert!(resume(true, 2048).await.unwrap_err().message.contains("cannot shrink"));
    let grown = view(resume(true, 8192).await);
    assert_eq!((grown.generation, grown.size.unwrap().disk_mib), (2, 8192));
}

#[tokio::test]
async fn resumes_as_needed_boot_a_disk_once_however_many_come() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let suspend = SuspendRequest { sandbox: "a".into(), drop_memory: true, wakeable: true };
    assert_eq!(view(call!(cluster, suspend, suspend).await).vmm, None);
    let resume = |disk_only| {
        call!(
            cluster,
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
    let cluster = TestCluster::new().await;
    let exposure = Some(Exposure { public: true, ..Exposure::default() });
    call!(cluster, create_sandbox, CreateRequest { exposure, ..named("a") }).await.unwrap();
    let branch = BranchRequest { sandbox: "a".into(), count: 1, ..BranchRequest::default() };
    let copy = call!(cluster, branch, branch).await.unwrap().items.remove(0);
    assert_eq!(view(Ok(copy)).exposure, None);
    let public_ports = Some(Default::default());
    let patch = UpdateRequest { sandbox: "a".into(), public_ports, ..UpdateRequest::default() };
    assert_eq!(
        view(call!(cluster, update_sandbox, patch).await).exposure,
        Some(Exposure::default())
    );
}

#[tokio::test]
async fn rewrite_host_passes_to_a_branch_and_lasts_until_a_patch_names_it() {
    let cluster = TestCluster::new().await;
    let create = CreateRequest { rewrite_host: true, ..named("a") };
    assert!(view(call!(cluster, create_sandbox, create).await).rewrite_host);
    let branch = BranchRequest { sandbox: "a".into(), count: 1, ..BranchRequest::default() };
    let copy = call!(cluster, branch, branch).await.unwrap().items.remove(0);
    assert!(view(Ok(copy)).rewrite_host);
    for (rewrite_host, expected) in [(None, true), (Some(false), false), (Some(true), true)] {
        let patch = UpdateRequest { sandbox: "a".into(), rewrite_host, ..UpdateRequest::default() };
        assert_eq!(view(call!(cluster, update_sandbox, patch).await).rewrite_host, expected);
    }
}

#[tokio::test]
async fn copies_inherit_what_the_manual_says() {
    let cluster = TestCluster::new().await;
    let (labels, env) = (map(&[("team", "x")]), map(&[("A", "1"), ("B", "1")]));
    call!(cluster, create_sandbox, CreateRequest { labels: labels.clone(), env, ..named("a") })
        .await
        .unwrap();
    cluster.suspend("a").await.unwrap();
    let (env, merged) = (map(&[("B", "2")]), map(&[("A", "1"), ("B", "2")]));

    let branch =
        BranchRequest { sandbox: "a".into(), count: 1, env: env.clone(), ..Default::default() };
    let mut reply = call!(cluster, branch, branch).await.unwrap();
    let copy = view(Ok(reply.items.remove(0)));
    assert_eq!((copy.name, copy.labels, &copy.env), (None, labels, &merged));
    assert_eq!(copy.parent_snapshot, Some(reply.snapshot.unwrap().id));

    let snapshot = cluster.snapshot("a").await.unwrap();
    assert_eq!((snapshot.uploaded_bytes, cluster.get("a").await.state()), (0, State::Suspended));
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    let source = Some(create_request::Source::Snapshot(snapshot.id));
    let child =
        view(call!(cluster, create_sandbox, CreateRequest { source, env, ..named("b") }).await);
    assert_eq!((child.labels, child.env), (map(&[]), merged));
}

#[tokio::test]
async fn filters_all_apply_and_pages_survive_deletes() {
    let cluster = TestCluster::new().await;
    for (name, tier) in [("a", "1"), ("b", "2"), ("c", "1"), ("d", "1"), ("e", "1")] {
        cluster.create(name).await;
        let labels =
            Some(MapChange { set: map(&[("app", "x"), ("tier", tier)]), ..Default::default() });
        let update = UpdateRequest { sandbox: name.into(), labels, ..UpdateRequest::default() };
        call!(cluster, update_sandbox, update).await.unwrap();
    }
    call!(cluster, pause, of("d")).await.unwrap();
    let labels = map(&[("app", "x"), ("tier", "1")]);
    let filter = SandboxFilter { state: Some(State::Running.into()), labels };
    let page = async |cursor| {
        let request = ListSandboxesRequest {
            filter: Some(filter.clone()),
            limit: 2,
            cursor,
            ..Default::default()
        };
        call!(cluster, list_sandboxes, request).await.unwrap()
    };
    let names = |items: Vec<Sandbox>| items.into_iter().flat_map(|it| it.name).collect::<String>();

    let first = page(None).await;
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    let second = page(first.next_cursor).await;
    assert_eq!((names(first.items), names(second.items)), ("ac".into(), "e".into()));
    assert_eq!(second.next_cursor, None);

    assert!(call!(cluster, delete_sandboxes, SandboxFilter::default()).await.is_err());
    assert_eq!(call!(cluster, delete_sandboxes, filter).await.unwrap().items.len(), 2);
    assert_eq!(names(cluster.list().await), "bd");
}

#[tokio::test]
async fn a_watcher_gets_keys_and_placed_sandboxes_then_changes() {
    let cluster = TestCluster::new().await;
    let placed = cluster.create("placed").await;
    cluster.create("suspended").await;
    cluster.suspend("suspended").await.unwrap();
    let mut watch = call!(cluster, watch_routes, WatchRoutesRequest::default()).await.unwrap();
    let mut next = async || watch.message().await.unwrap().unwrap();

    let first = next().await;
    assert!(first.reset && first.caught_up);
    assert_eq!(first.keys[0].digest[..], ApiKey::new("secret").digest());
    assert_eq!(Vec::from_iter(first.routes.into_iter().flat_map(|it| it.sandbox)), [placed]);

    let deleted = call!(cluster, delete_sandbox, of("suspended")).await.unwrap();
    assert_eq!(next().await.routes, [deleted]);
    cluster.scheduler.add_api_key("other", &ApiKey::random(), false).await.unwrap();
    assert_eq!(next().await.keys[0].tenant, "other");
}

#[tokio::test]
async fn a_search_finds_part_of_an_id_a_name_a_template_or_a_label() {
    let cluster = TestCluster::new().await;
    let id = cluster.create("Web-1").await.id;
    let labels = BTreeMap::from([("team".to_owned(), "Équipe".to_owned())]);
    call!(cluster, create_sandbox, CreateRequest { labels, ..named("db") }).await.unwrap();
    for (search, found) in
        [("wEB-", "Web-1"), (&id[3..], "Web-1"), ("m=éq", "db"), ("BASE", "Web-1db"), ("1=", "")]
    {
        let request = ListSandboxesRequest { search: search.into(), ..Default::default() };
        let page = call!(cluster, list_sandboxes, request).await.unwrap();
        assert_eq!(String::from_iter(page.items.iter().map(Sandbox::name)), found, "{search}");
    }
}

#[tokio::test]
async fn deleted_sandboxes_are_listed_only_when_that_state_is_asked_for() {
    let cluster = TestCluster::new().await;
    let labels = BTreeMap::from([("note".to_owned(), format!("two\nlines{}", "x".repeat(300)))]);
    let create = CreateRequest { labels: labels.clone(), ..named("gone") };
    let id = view(call!(cluster, create_sandbox, create).await).id;
    call!(cluster, delete_sandbox, of("gone")).await.unwrap();
    assert_eq!(cluster.list().await, []);
    for labels in [BTreeMap::new(), labels] {
        let filter = Some(SandboxFilter { state: Some(State::Deleted.into()), labels });
        let request = ListSandboxesRequest { filter, ..Default::default() };
        let page = call!(cluster, list_sandboxes, request).await.unwrap();
        assert_eq!(Vec::from_iter(page.items.iter().map(|it| &it.id)), [&id]);
    }
}

#[tokio::test]
async fn a_snapshot_that_takes_labels_leaves_their_last_holder_whole() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    let take = |tag: &str| {
        let labels = [("name".into(), "app".into()), ("tag".into(), tag.into())].into();
        let request = CreateSnapshotRequest { labels, take_labels: true, ..Default::default() };
        call!(cluster, create_snapshot, CreateSnapshotRequest { sandbox: "a".into(), ..request })
    };
    for tag in ["v1", "v2", "v1"] {
        take(tag).await.unwrap();
    }
    let all = call!(cluster, list_snapshots, ListSnapshotsRequest::default()).await.unwrap().items;
    assert_eq!(Vec::from_iter(all.iter().map(|it| it.labels.len())), [0, 2, 2]);
}
