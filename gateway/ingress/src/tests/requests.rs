//! What holds for every request: its key, its form, its trace and its idempotency.

use coppice_proto::{
    Code,
    cluster::{Collection, CreateRequest, Empty, SandboxRequest, State},
};
use serde_json::json;
use tokio::join;

use super::harness::*;
use crate::limits::{ARGUMENT_BYTES, HEAD_BYTES, JSON_BYTES};

#[tokio::test]
async fn a_key_must_be_known_and_sent_as_a_bearer_token() {
    let harness = Harness::new().await;
    for value in ["Bearer cop_wrong", "Bearer ", "Basic cop_user", "cop_user"] {
        let request = harness.anonymous("GET /v1/sandboxes").header("authorization", value);
        assert_contains(&error_of(request).await, "401 unauthorized", "key");
    }
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn only_an_admin_key_acts_on_the_cluster() {
    let harness = Harness::new().await;
    assert_eq!(harness.client.verify().await.unwrap_err().code(), Some(Code::Forbidden));
    assert_eq!(harness.client.collect().await.unwrap_err().code(), Some(Code::Forbidden));
    let (report, _) = join!(harness.admin.collect(), async {
        let report = Collection { deleted_bytes: 9, ..Collection::default() };
        harness.scheduler.expect::<Empty>("Collect").await.reply(report)
    });
    assert_eq!(report.unwrap().deleted_bytes, 9);
}

#[tokio::test]
async fn unknown_routes_and_methods_get_the_usual_error() {
    let harness = Harness::new().await;
    assert_contains(&error_of(harness.request("GET /v1/gpus")).await, "404 not_found", "/v1/gpus");
    assert_contains(&error_of(harness.request("PUT /v1/sandboxes")).await, "405 method_not", "PUT");
    assert_contains(&error_of(harness.request("POST /healthz")).await, "405 method_not", "POST");
    let response = harness.request("GET /v1/sandboxes/web/pause").send().await.unwrap();
    assert_eq!(response.headers()["allow"], "POST");
}

#[tokio::test]
async fn a_bad_body_is_refused_with_its_cause_and_goes_no_further() {
    let harness = Harness::new().await;
    let (create, run) = ("POST /v1/sandboxes", "POST /v1/sandboxes/web/commands");
    let signal = "POST /v1/sandboxes/web/commands/cm1/signal";
    let deep = format!(r#"{{"signal":{}"#, "[".repeat(100_000));
    let long = json!({"argv": ["echo", "x".repeat(ARGUMENT_BYTES + 1)]}).to_string();
    let big_env = json!({"command": "a", "env": {"A": "x".repeat(65_536)}}).to_string();
    let cases = [
        (create, "{", "not JSON"),
        (create, "{} {}", "not JSON"),
        (create, "[]", "JSON object"),
        (create, "name=web", "JSON object"),
        (create, r#"{"gpus":1}"#, "unknown field `gpus`"),
        (create, r#"{"public_ports":[0]}"#, "`public_ports`"),
        (create, r#"{"public_ports":[65536]}"#, "`public_ports[0]`"),
        (create, r#"{"name":"a","name":"b"}"#, "duplicate field `name`"),
        (create, r#"{"vcpus":-1}"#, "`vcpus`"),
        (create, r#"{"memory_mib":1e99}"#, "`memory_mib`"),
        (create, r#"{"ttl_s":"soon"}"#, "`ttl_s`"),
        (create, r#"{"on_ttl":"explode"}"#, "`on_ttl`"),
        (create, r#"{"labels":{"a":1}}"#, "`labels.a`"),
        (create, r#"{"template":"base","snapshot":"s"}"#, "not both"),
        (run, r#"{"command":"a","env":{"A=B":""}}"#, "A=B"),
        (run, &big_env, "`env`"),
        ("PATCH /v1/sandboxes/web", r#"{"vcpus":2}"#, "unknown field `vcpus`"),
        (run, r#"{"command":"a","env":{"A":"\u0000"}}"#, "NUL"),
        ("POST /v1/sandboxes/web/pause", r#"{"force":true}"#, "unknown field `force`"),
        ("POST /v1/sandboxes/web/rollback", "", "missing field `snapshot`"),
        ("POST /v1/sandboxes/web/branch", r#"{"count":0.5}"#, "`count`"),
        ("POST /v1/sandboxes/web/branch", r#"{"name":"a"}"#, "unknown field `name`"),
        (run, "", "`command` and `argv`"),
        (run, r#"{"command":"a","argv":["a"]}"#, "`command` and `argv`"),
        (run, r#"{"command":""}"#, "`command` is empty"),
        (run, r#"{"command":"a\u0000"}"#, "NUL"),
        (run, r#"{"argv":[]}"#, "`argv`"),
        (run, &long, "`argv[1]`"),
        (run, r#"{"command":"a","cwd":"\u0000"}"#, "`cwd`"),
        (run, r#"{"command":"a","user":"\u0000"}"#, "`user`"),
        (run, r#"{"command":"a","timeout_s":0}"#, "`timeout_s`"),
        (run, r#"{"command":"a","wait_s":3601}"#, "`wait_s`"),
        (run, r#"{"command":"a","pty":{"cols":0,"rows":1}}"#, "`cols`"),
        (run, r#"{"command":"a","pty":{"cols":1,"rows":1,"x":1}}"#, "unknown field `x`"),
        (signal, r#"{"signal":"SIGNOPE"}"#, "SIGNOPE"),
        (signal, r#"{"signal":65}"#, "`signal`"),
        (signal, r#"{"signal":true}"#, "`signal`"),
        (signal, &deep, "recursion limit"),
    ];
    for (line, body, cause) in cases {
        let answer = error_of(harness.request(line).body(body.to_owned())).await;
        assert_contains(&answer, "400 invalid_request", cause);
    }
    harness.scheduler.assert_not_called().await;
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_bad_url_is_refused_with_its_cause_and_goes_no_further() {
    let harness = Harness::new().await;
    let cases = [
        ("GET /v1/sandboxes?stat=running", "`stat`"),
        ("GET /v1/sandboxes?state=asleep", "asleep"),
        ("GET /v1/sandboxes?state=running&state=paused", "more than once"),
        ("GET /v1/sandboxes?label=a", "NAME=VALUE"),
        ("GET /v1/sandboxes?limit=0", "`limit`"),
        ("GET /v1/snapshots?limit=many", "`limit`"),
        ("GET /v1/sandboxes/%ff", "UTF-8"),
        ("DELETE /v1/sandboxes", "which sandboxes"),
        ("DELETE /v1/sandboxes?label=a=1&label=a=2", "two values"),
        ("DELETE /v1/sandboxes?state=running&limit=1", "`limit`"),
        ("POST /v1/sandboxes/web/commands?wait_s=1", "`wait_s`"),
        ("GET /v1/sandboxes/web/commands/cm1?wait_s=3601", "`wait_s`"),
        ("POST /v1/sandboxes/web/commands/cm1/stdin?close=yes", "`close`"),
        ("GET /v1/sandboxes/web/files", "`path`"),
        ("GET /v1/sandboxes/web/files?path=", "`path` is empty"),
        ("GET /v1/sandboxes/web/files?path=a%00", "NUL"),
        ("GET /v1/sandboxes/web/files?path=%ff", "UTF-8"),
        ("PUT /v1/sandboxes/web/files?path=a&mode=999", "`mode`"),
        ("PUT /v1/sandboxes/web/archive?path=a&mode=644", "`mode`"),
    ];
    for (line, cause) in cases {
        assert_contains(&error_of(harness.request(line)).await, "400 invalid_request", cause);
    }
    harness.scheduler.assert_not_called().await;
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn oversized_bodies_and_heads_are_refused() {
    let harness = Harness::new().await;
    let big = || vec![b' '; JSON_BYTES + 1];
    let chunked = reqwest::Body::wrap_stream(tokio_stream::once(std::io::Result::Ok(big())));
    for request in [
        harness.request("POST /v1/sandboxes").body(big()),
        harness.request("POST /v1/sandboxes").body(chunked),
        harness.request("POST /v1/sandboxes/web/commands/cm1/stdin").body(big()),
    ] {
        assert_contains(&error_of(request).await, "413 too_large", "1048576");
    }
    let padded = harness.request("GET /v1/sandboxes").header("x-pad", "x".repeat(HEAD_BYTES));
    assert_contains(&error_of(padded).await, "431 too_large", "16384");
}

#[tokio::test]
async fn an_empty_body_a_byte_order_mark_and_any_content_type_are_fine() {
    let harness = Harness::new().await;
    for body in ["", " \n", "\u{feff}{}"] {
        let request = harness.request("POST /v1/sandboxes").body(body);
        let request = request.header("content-type", "application/x-www-form-urlencoded");
        let (response, _) = join!(request.send(), async {
            let create = harness.scheduler.expect::<CreateRequest>("CreateSandbox").await;
            create.reply(harness.route(State::Running, 1))
        });
        assert_eq!(response.unwrap().status(), 201);
    }
}

#[tokio::test]
async fn a_valid_trace_is_passed_on_and_any_other_is_replaced() {
    let harness = Harness::new().await;
    let passed_on = async |given: &str| {
        let request = harness.request("GET /v1/sandboxes/web").header("traceparent", given);
        let (_, (call, _)) = join!(request.send(), async {
            let get = harness.scheduler.expect::<SandboxRequest>("GetSandbox").await;
            get.reply(harness.route(State::Running, 1))
        });
        call.traceparent
    };
    let minted = passed_on("nonsense").await;
    assert_eq!(passed_on(&minted).await, minted);
    let zeros = format!("00-{:032}-{:016}-01", 0, 0);
    let replaced = passed_on(&zeros).await;
    assert!(replaced != zeros && replaced != minted && replaced.len() == zeros.len());
}

#[tokio::test]
async fn the_idempotency_digest_ignores_json_formatting() {
    let harness = Harness::new().await;
    let digest = async |line, method, body: &'static str| {
        let request = harness.request(line).header("idempotency-key", "k-1").body(body);
        let (_, (call, ())) = join!(request.send(), async {
            harness.scheduler.expect(method).await.reply(harness.route(State::Running, 1))
        });
        let idempotency = call.idempotency.unwrap();
        assert_eq!(idempotency.key, "k-1");
        idempotency.digest
    };
    let create = async |body| digest("POST /v1/sandboxes", "CreateSandbox", body).await;
    let first = create(r#"{"name":"a","vcpus":2}"#).await;
    assert_eq!(create(r#" { "vcpus": 2, "name": "\u0061" } "#).await, first);
    assert_ne!(create(r#"{"name":"a","vcpus":3}"#).await, first);
    assert_ne!(
        digest("POST /v1/sandboxes/a/pause", "Pause", "").await,
        digest("POST /v1/sandboxes/b/pause", "Pause", "").await
    );
    for key in ["", "a b", &"k".repeat(256)] {
        let request = harness.request("POST /v1/sandboxes").header("idempotency-key", key);
        assert_contains(&error_of(request).await, "400 invalid_request", "Idempotency-Key");
    }
}

#[tokio::test]
async fn the_schedulers_error_reaches_the_client_whole() {
    let harness = Harness::new().await;
    let (result, ()) = join!(harness.client.resume("web"), async {
        harness.scheduler.expect::<()>("Resume").await.refuse(Code::NoCapacity, "no room");
    });
    let error = result.unwrap_err().api().unwrap().clone();
    assert_eq!((error.status, &*error.code, &*error.message), (503, "no_capacity", "no room"));
    assert!(error.retryable && error.retry_after.is_some() && !error.request_id.is_empty());
}
