//! What a narrow key reaches and sees, where the gateway decides that without the leader.

use coppice_proto::{
    Code,
    agent::{Entry, PathRequest, RunRequest, entry::Link},
    api::CreatePortUrl,
    cluster::{Grant, Route, SandboxPage, Scope, State, UpdateRequest},
    network::{Credential, Network},
};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::{join, select};

use super::{
    e2b::to_port,
    harness::*,
    ports::{GuestServer, port_request},
};
use crate::limits::Limits;

const NARROW: &str = "cop_narrow";
const NARROW_ID: &str = "id-of-narrow";

async fn harness_with(grant: Grant) -> Harness {
    let harness = Harness::with_limits(Limits { watch_lag: SHORT / 10, ..Limits::DEFAULT }).await;
    harness.add_key(NARROW, grant).await;
    harness
}

fn of_scope(scope: Scope) -> Grant {
    Grant { scope: scope.into(), ..Grant::default() }
}

fn for_team(team: &str) -> Grant {
    Grant { labels: map([("team", team)]), ..of_scope(Scope::Use) }
}

fn in_team(harness: &Harness, team: &str, version: u64) -> Route {
    let mut route = harness.route(State::Running, version);
    route.sandbox.as_mut().unwrap().labels = map([("team", team)]);
    route
}

fn narrow(harness: &Harness, line: &str) -> RequestBuilder {
    harness.anonymous(line).bearer_auth(NARROW)
}

async fn json_of(request: RequestBuilder) -> Value {
    request.send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
}

/// Answers the scheduler's next call, which must be a `GetSandbox`.
async fn expect_get(harness: &Harness, route: Route) {
    harness.scheduler.expect::<()>("GetSandbox").await.reply(route);
}

#[tokio::test]
async fn a_cached_route_is_hidden_from_a_key_that_does_not_reach_it() {
    let elsewhere = Grant { sandbox: Some("sb2".into()), ..of_scope(Scope::Use) };
    for grant in [elsewhere, for_team("a")] {
        let harness = harness_with(grant).await;
        for (line, method) in [
            ("GET /v1/sandboxes/web/files?path=a", "Wake"),
            ("GET /v1/sandboxes/sb1/commands", "Wake"),
            ("GET /v1/sandboxes/sb1/timeline", "GetSandbox"),
            ("GET /v1/sandboxes/sb1/network/log", "GetSandbox"),
            ("POST /v1/sandboxes/web/ports/80/url", "GetSandbox"),
            ("GET /sandboxes/sb1/metrics", "GetSandbox"),
        ] {
            let (answer, ()) = join!(narrow(&harness, line).send(), async {
                let lookup = harness.scheduler.expect::<()>(method).await;
                assert_eq!(lookup.call.key, NARROW_ID);
                lookup.refuse(Code::NotFound, "there is no sandbox");
            });
            assert_eq!(answer.unwrap().status(), 404, "{line}");
        }
        // The gateway checks for itself whatever route the leader gives it.
        let read = error_of(narrow(&harness, "GET /v1/sandboxes/web/files?path=a"));
        let (error, ()) = join!(read, harness.expect_wake(harness.route(State::Running, 1)));
        assert_contains(&error, "404 not_found", "no sandbox");
        harness.worker.assert_not_called().await;
    }
}

#[tokio::test]
async fn a_stream_ends_when_its_sandbox_loses_the_keys_label_and_not_before() {
    let harness = harness_with(for_team("a")).await;
    harness.apply_update(route_update(in_team(&harness, "a", 3))).await;
    let run = narrow(&harness, "POST /v1/sandboxes/web/commands").json(&json!({"command": "cat"}));
    let (answer, agent) =
        join!(run.header("accept", "text/event-stream").send(), harness.expect_run());
    let mut answer = answer.unwrap();

    // Neither a record that is older than the stream nor a newer one with the label ends it.
    for route in [in_team(&harness, "b", 2), in_team(&harness, "a", 4)] {
        harness.apply_update(route_update(route)).await;
    }
    agent.send(stdout(5, "still")).await;
    while !String::from_utf8_lossy(&answer.chunk().await.unwrap().unwrap()).contains("still") {}

    harness.watch.send(route_update(in_team(&harness, "b", 5))).await;
    assert!(!answer.bytes().await.unwrap_err().is_timeout());
    agent.0.closed().await;
}

#[tokio::test]
async fn a_token_works_only_while_its_key_reaches_the_sandbox() {
    let harness = harness_with(for_team("a")).await;
    let mut route = in_team(&harness, "a", 2);
    route.sandbox.as_mut().unwrap().token_keys = vec![NARROW_ID.into()];
    let (detail, ()) =
        join!(json_of(narrow(&harness, "GET /sandboxes/sb1")), expect_get(&harness, route));
    let url = harness.client_with(NARROW).port_url(ID, 80, &CreatePortUrl::default()).await;
    let (access, port) = (detail["envdAccessToken"].as_str().unwrap(), url.unwrap().token);
    let variables = || to_port(&harness, 49983, "GET /envs").header("x-access-token", access);
    let visit = || port_request(&harness, "/").header("coppice-port-token", &port);

    assert_eq!(json_of(variables()).await["A"], "sandbox");
    let events = GuestServer::answer(&harness, "HTTP/1.0 200 OK\r\n\r\ndata: 1\n\n");
    let (stream, _server) = join!(visit().send(), events);
    harness.apply_update(route_update(in_team(&harness, "b", 3))).await;
    assert!(!stream.unwrap().bytes().await.unwrap_err().is_timeout());
    for request in [variables(), visit()] {
        assert_eq!(request.send().await.unwrap().status(), 401);
    }
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn each_scope_sees_only_its_share_of_a_record() {
    for (scope, variable, header) in
        [(Scope::Read, "", ""), (Scope::Use, "sandbox", ""), (Scope::Manage, "sandbox", "hunter2")]
    {
        let harness = harness_with(of_scope(scope)).await;
        let mut route = harness.route(State::Running, 2);
        let credential = |value: &str| Credential {
            host: "a.test".into(),
            header: "x-key".into(),
            value: value.into(),
            ..Credential::default()
        };
        let sandbox = route.sandbox.as_mut().unwrap();
        sandbox.token_keys = vec![NARROW_ID.into()];
        sandbox.network = Some(Network {
            credentials: vec![credential("hunter2"), credential("${secret.a}")],
            source:
                json!({"rules": {"a.test": [{"transform": {"headers": {"x-key": "hunter2"}}}]}})
                    .to_string(),
            ..Network::default()
        });
        let page = SandboxPage { items: vec![sandbox.clone()], ..SandboxPage::default() };

        let get = |line| json_of(narrow(&harness, line));
        let (record, ()) = join!(get("GET /v1/sandboxes/web"), expect_get(&harness, route.clone()));
        assert_eq!(record["env"], json!({"A": variable, "B": variable}));
        let credentials = &record["network"]["credentials"];
        assert_eq!(credentials[0]["value"].as_str().unwrap_or_default(), header);
        assert_eq!(credentials[1]["value"], "${secret.a}");
        let (list, _) = join!(get("GET /v1/sandboxes"), async {
            harness.scheduler.expect::<()>("ListSandboxes").await.reply(page)
        });
        assert_eq!(list["items"][0], record);

        let (detail, ()) = join!(get("GET /sandboxes/sb1"), expect_get(&harness, route));
        assert_eq!(detail.get("envdAccessToken").is_some(), scope != Scope::Read);
        assert_eq!(detail.to_string().contains("hunter2"), scope == Scope::Manage);
    }
}

#[tokio::test]
async fn a_key_that_only_reads_gets_the_stored_disk_and_wakes_nothing() {
    let harness = harness_with(of_scope(Scope::Read)).await;
    harness.apply_update(route_update(harness.route(State::Suspended, 2))).await;
    let stat = json_of(narrow(&harness, "GET /v1/sandboxes/web/files/stat?path=/a"));
    let (entry, ()) = join!(stat, async {
        expect_get(&harness, harness.route(State::Suspended, 2)).await;
        harness.expect_open().await;
        let entry = Entry { path: "/a".into(), ..Entry::default() };
        harness.worker.expect::<()>("Stat").await.reply(entry);
    });
    assert_eq!(entry["path"], "/a");

    let watch = error_of(narrow(&harness, "GET /v1/sandboxes/web/files/watch?path=/"));
    let (error, ()) = join!(watch, expect_get(&harness, harness.route(State::Suspended, 2)));
    assert_contains(&error, "409 sandbox_suspended", "resume");
}

/// Answers every `Stat` as the agent of a guest with a few symlinks would.
async fn serve_stats(harness: &Harness) {
    loop {
        let call = harness.worker.expect::<PathRequest>("Stat").await;
        let path = std::path::Path::new("/root").join(&call.request.path);
        let path = path.to_str().unwrap().to_owned();
        let to = |end: &str| Some(Box::new(Entry { path: end.into(), ..Entry::default() }));
        let resolved = match &*path {
            "/dev/fd" => Some(to("/proc/1/fd")),
            "/root/memory" => Some(to("/proc/kcore")),
            "/root/top" => Some(to("/")),
            "/root/etc" => Some(to("/etc")),
            "/root/unnamed" => Some(None),
            _ => None,
        };
        let link = resolved.map(|resolved| Box::new(Link { resolved, ..Link::default() }));
        call.reply(Entry { path, link, ..Entry::default() });
    }
}

#[tokio::test]
async fn a_key_that_only_reads_finds_no_way_into_proc() {
    let harness = harness_with(of_scope(Scope::Read)).await;
    let long = format!("files?path={}", "a/../".repeat(40));
    for (target, status) in [
        ("files?path=/proc/1/environ", 403),
        ("files?path=//proc/./1/environ", 403),
        ("files?path=../proc/1/environ", 403),
        ("files?path=/dev/fd/../environ", 403),
        ("files?path=memory", 403),
        ("files?path=top/proc/kcore", 403),
        ("files?path=etc/../proc/kcore", 403),
        ("files?path=unnamed", 404),
        ("archive?path=/proc", 403),
        ("archive?path=/", 403),
        ("archive?path=top", 403),
        (&*long, 400),
    ] {
        for range in ["", "bytes=0-9"] {
            let read = narrow(&harness, &format!("GET /v1/sandboxes/web/{target}"));
            select! {
                answer = read.header("range", range).send() => {
                    assert_eq!(answer.unwrap().status(), status, "{target}");
                }
                () = serve_stats(&harness) => {}
            }
        }
    }
}

#[tokio::test]
async fn connecting_with_the_scope_use_changes_no_setting() {
    let harness = harness_with(of_scope(Scope::Use)).await;
    let connect = |body| narrow(&harness, "POST /v2/sandboxes/sb1/connect").json(&body).send();
    let mut route = harness.route(State::Running, 2);
    let sandbox = route.sandbox.as_mut().unwrap();
    sandbox.lifetime.get_or_insert_default().ttl_s = Some(1);

    let (answer, (_, update)) = join!(connect(json!({"timeout": 3600})), async {
        expect_get(&harness, route.clone()).await;
        harness.scheduler.expect::<UpdateRequest>("UpdateSandbox").await.reply(route.clone())
    });
    assert_eq!(answer.unwrap().status(), 200);
    let (sandbox, token_key) = (ID.into(), NARROW_ID.into());
    assert_eq!(update, UpdateRequest { sandbox, token_key, ..Default::default() });

    let (answer, ()) = join!(connect(json!({"cpuCount": 8})), expect_get(&harness, route));
    assert_eq!(answer.unwrap().status(), 403);
    let (answer, ()) = join!(connect(json!({})), async {
        expect_get(&harness, harness.route(State::Suspended, 3)).await;
        harness.expect_wake(harness.route(State::Suspended, 3)).await;
    });
    assert_eq!(answer.unwrap().status(), 403);
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_narrow_key_shares_no_idempotency_key() {
    let harness = harness_with(of_scope(Scope::Use)).await;
    harness.add_key("cop_second", of_scope(Scope::Use)).await;
    let mut sent = Vec::new();
    for secret in [KEY, NARROW, "cop_second", NARROW] {
        let run = harness.anonymous("POST /v1/sandboxes/web/commands").bearer_auth(secret);
        let run = run.header("idempotency-key", "once").json(&json!({"command": "true"}));
        let (_, ()) = join!(run.send(), async {
            let run = harness.worker.expect::<RunRequest>("Run").await;
            sent.push(run.call.idempotency.clone().unwrap().key);
            run.refuse(Code::LimitExceeded, "it got in");
        });
    }
    assert!(sent[0] == "once" && sent[1] == sent[3], "{sent:?}");
    assert!(sent[1] != sent[0] && sent[1] != sent[2], "{sent:?}");
}
