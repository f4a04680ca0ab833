//! What the scheduler is asked, and how its answers are shown.

use coppice_proto::{
    Code,
    api::{BranchSandbox, CreateSandbox, OnTtl, ResumeSandbox, SandboxFilter, SandboxState},
    cluster::{
        self, BranchReply, BranchRequest, CreateRequest, LifetimeChange, ListSandboxesRequest,
        MapChange, ResumeRequest, SandboxPage, SizeChoice, State, Template, Templates,
        UpdateRequest,
        create_request::Source,
        lifetime_change::Seconds,
        update_request::{Name, Ports},
    },
};
use serde_json::{Value, json};
use tokio::join;

use super::harness::*;

#[tokio::test]
async fn create_passes_on_what_was_asked_and_leaves_the_rest_to_the_scheduler() {
    let harness = Harness::new().await;
    let asked = CreateSandbox::default().name("web").vcpus(2).label("a", "b").env("C", "d");
    let asked = asked.ttl_s(60).on_ttl(OnTtl::Suspend).failover(true);
    let asked = asked.worker_label("zone", "a").public_ports([80]).rewrite_host(true);
    let (sandbox, (call, request)) = join!(harness.client.create_sandbox(&asked), async {
        let create = harness.scheduler.expect::<CreateRequest>("CreateSandbox").await;
        create.reply(harness.route(State::Running, 1))
    });
    assert_eq!((sandbox.unwrap().state, &*call.tenant), (SandboxState::Running, "acme"));
    let expected = CreateRequest {
        source: Some(Source::Template("base".into())),
        name: Some("web".into()),
        size: Some(SizeChoice { vcpus: Some(2), ..SizeChoice::default() }),
        env: map([("C", "d")]),
        labels: map([("a", "b")]),
        lifetime: Some(LifetimeChange {
            ttl_s: Some(Seconds { value: Some(60) }),
            suspend_on_ttl: Some(true),
            failover: Some(true),
            ..LifetimeChange::default()
        }),
        disk_only: false,
        network: None,
        worker_labels: map([("zone", "a")]),
        public_ports: vec![80],
        rewrite_host: true,
        volumes: Vec::new(),
        id: request.id.clone(),
        exposure: None,
        token_key: String::new(),
        network_is_implied: false,
    };
    assert_eq!(request, expected);
}

#[tokio::test]
async fn a_create_distinguishes_no_checkpoints_from_the_default() {
    let harness = Harness::new().await;
    let plain = CreateSandbox::default();
    for (asked, sent) in
        [(plain.clone(), None), (plain.checkpoint_s(None), Some(Seconds { value: None }))]
    {
        let (_, (_, request)) = join!(harness.client.create_sandbox(&asked), async {
            let create = harness.scheduler.expect::<CreateRequest>("CreateSandbox").await;
            create.reply(harness.route(State::Running, 1))
        });
        assert_eq!(request.lifetime.unwrap().checkpoint_s, sent);
    }
}

#[tokio::test]
async fn a_sandbox_shows_failing_checkpoints_and_how_far_back_it_went() {
    let harness = Harness::new().await;
    let mut route = harness.route(State::Running, 2);
    let record = route.sandbox.as_mut().unwrap();
    record.checkpoint_error = Some(cluster::Reason::new("store_unavailable", "away"));
    let reason = Some(cluster::Reason::new("worker_lost", "gone"));
    record.last_recovery =
        Some(cluster::Recovery { reason, at_unix_ms: 9000, saved_unix_ms: 2000 });
    let (answer, _) = join!(harness.request("GET /v1/sandboxes/web").send(), async {
        harness.scheduler.expect::<()>("GetSandbox").await.reply(route)
    });
    let shown: Value = answer.unwrap().json().await.unwrap();
    assert_eq!(shown["checkpoint_error"], json!({"code": "store_unavailable", "message": "away"}));
    let recovery = json!({
        "reason": {"code": "worker_lost", "message": "gone"},
        "at": "1970-01-01T00:00:09.000Z", "saved_at": "1970-01-01T00:00:02.000Z",
    });
    assert_eq!(shown["last_recovery"], recovery);
}

#[tokio::test]
async fn a_patch_distinguishes_null_from_absent() {
    let harness = Harness::new().await;
    let patch = json!({
        "name": null, "labels": {"a": null, "b": "c"}, "env": null, "ttl_s": null,
        "public_ports": null, "rewrite_host": false,
    });
    let (_, (_, request)) =
        join!(harness.request("PATCH /v1/sandboxes/web").json(&patch).send(), async {
            let update = harness.scheduler.expect::<UpdateRequest>("UpdateSandbox").await;
            update.reply(harness.route(State::Running, 2))
        });
    let expected = UpdateRequest {
        sandbox: "web".into(),
        name: Some(Name { value: None }),
        labels: Some(MapChange { clear: false, remove: vec!["a".into()], set: map([("b", "c")]) }),
        env: Some(MapChange { clear: true, ..MapChange::default() }),
        lifetime: Some(LifetimeChange {
            ttl_s: Some(Seconds { value: None }),
            ..LifetimeChange::default()
        }),
        public_ports: Some(Ports::default()),
        rewrite_host: Some(false),
        token_key: String::new(),
    };
    assert_eq!(request, expected);
}

#[tokio::test]
async fn a_list_keeps_its_filter_over_every_page() {
    let harness = Harness::new().await;
    let filter = SandboxFilter::default().state(SandboxState::Paused).label("a", "b=c &d");
    let (all, ()) = join!(harness.client.sandboxes(&filter), async {
        for (cursor, next) in [(None, Some("p2")), (Some("p2"), None)] {
            let items = Vec::from_iter(harness.route(State::Paused, 1).sandbox);
            let page = SandboxPage { items, next_cursor: next.map(Into::into) };
            let list = harness.scheduler.expect::<ListSandboxesRequest>("ListSandboxes").await;
            let (_, request) = list.reply(page);
            let (state, labels) = (Some(State::Paused.into()), map([("a", "b=c &d")]));
            assert_eq!(request.filter, Some(cluster::SandboxFilter { state, labels }));
            assert_eq!(request.cursor.as_deref(), cursor);
        }
    });
    assert_eq!(all.unwrap().len(), 2);
}

#[tokio::test]
async fn a_disk_only_resume_carries_its_sizes() {
    let harness = Harness::new().await;
    let asked = ResumeSandbox::default().disk_only(true).memory_mib(2048);
    let (_, (_, request)) = join!(harness.client.resume_with("web", &asked), async {
        harness
            .scheduler
            .expect::<ResumeRequest>("Resume")
            .await
            .reply(harness.route(State::Running, 2))
    });
    assert_eq!((request.disk_only, request.size.unwrap().memory_mib), (true, Some(2048)));
}

#[tokio::test]
async fn a_branch_is_reachable_before_the_watch_reports_it() {
    let harness = Harness::new().await;
    let mut copy = harness.route(State::Running, 1);
    copy.sandbox.as_mut().unwrap().id = "sb2".into();
    let asked = BranchSandbox::default();
    let (branches, (_, request)) = join!(harness.client.branch(ID, &asked), async {
        let reply = BranchReply { snapshot: None, items: vec![copy] };
        harness.scheduler.expect::<BranchRequest>("Branch").await.reply(reply)
    });
    assert_eq!((request.count, &*branches.unwrap().items[0].id), (1, "sb2"));
    let (removed, (call, ())) = join!(harness.client.remove_file("sb2", "a"), async {
        harness.worker.expect("RemoveFile").await.reply(())
    });
    assert!(removed.is_ok() && call.sandbox == "sb2");
}

#[tokio::test]
async fn times_are_rfc_3339_however_large() {
    let harness = Harness::new().await;
    let record = cluster::Snapshot {
        created_unix_ms: 1_000_000_000_123,
        expires_unix_ms: Some(u64::MAX),
        ..cluster::Snapshot::default()
    };
    let (response, _) = join!(harness.request("GET /v1/snapshots/a").send(), async {
        harness.scheduler.expect::<()>("GetSnapshot").await.reply(record)
    });
    let snapshot: Value = response.unwrap().json().await.unwrap();
    assert_eq!(snapshot["created_at"], "2001-09-09T01:46:40.123Z");
    assert_eq!(snapshot["expires_at"], "9999-12-31T23:59:59.999Z");
}

#[tokio::test]
async fn a_template_shows_the_progress_of_its_build() {
    let harness = Harness::new().await;
    let get = async |name| {
        let progress = Some("installing".into());
        let items = vec![Template { name: "base".into(), progress, ..Template::default() }];
        let list = async {
            harness.scheduler.expect::<()>("ListTemplates").await.reply(Templates { items })
        };
        join!(harness.client.template(name), list).0
    };
    assert_eq!(get("base").await.unwrap().progress.unwrap(), "installing");
    assert_eq!(get("other").await.unwrap_err().code(), Some(Code::NotFound));
}

#[tokio::test]
async fn a_search_holds_even_under_a_leader_that_ignores_it_and_never_widens_a_delete() {
    let harness = Harness::new().await;
    let filter = SandboxFilter::default().search("WE").template("base").newest_first(true);
    let (found, (_, asked)) = tokio::join!(harness.client.sandboxes(&filter), async {
        let named = |name: &str| cluster::Sandbox { name: Some(name.into()), ..Default::default() };
        let page =
            cluster::SandboxPage { items: vec![named("web"), named("db")], next_cursor: None };
        harness.scheduler.expect::<cluster::ListSandboxesRequest>("ListSandboxes").await.reply(page)
    });
    assert_eq!((&*asked.search, asked.template(), asked.newest_first), ("WE", "base", true));
    assert_eq!(Vec::from_iter(found.unwrap().into_iter().flat_map(|it| it.name)), ["web"]);

    let refused = harness.client.delete_sandboxes(&filter.label("a", "b")).await.unwrap_err();
    assert_eq!(refused.status(), Some(400));
    harness.scheduler.assert_not_called().await;
}
