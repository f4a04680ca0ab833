//! What E2B's SDKs would never send. The system tests run the SDKs themselves.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use coppice_proto::{
    Code,
    agent::{Data, PathRequest, RunRequest, Segment},
    cluster::{Exposure, ListSandboxesRequest, RouteUpdate, SandboxPage, State},
};
use reqwest::{RequestBuilder, Response};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tokio::join;

use super::harness::*;
use crate::{
    limits::{Limits, SIGNATURE_SEARCH_SANDBOXES},
    service::Signer,
};

const START: &str = "POST /process.Process/Start";

/// Its sandbox was made through the front, with E2B's defaults.
pub async fn exposed() -> Harness {
    let harness = Harness::new().await;
    let mut route = harness.route(State::Running, 2);
    route.sandbox.as_mut().unwrap().exposure =
        Some(Exposure { public: true, ..Default::default() });
    harness.apply_update(route_update(route)).await;
    harness
}

/// In the form of the first release, which names no key.
pub fn token(purpose: &str, sandbox: &str) -> String {
    Signer::new(PORT_KEY).unwrap().derive(purpose, sandbox).to_string()
}

pub fn to_port(harness: &Harness, port: u16, line: &str) -> RequestBuilder {
    harness.anonymous(line).header("e2b-sandbox-id", ID).header("e2b-sandbox-port", port)
}

pub fn envd_request(harness: &Harness, line: &str) -> RequestBuilder {
    to_port(harness, 49983, line).header("x-access-token", token("access", ID))
}

pub fn frame(body: &str) -> Vec<u8> {
    [&[0][..], &u32::try_from(body.len()).unwrap().to_be_bytes(), body.as_bytes()].concat()
}

pub fn start(harness: &Harness, body: Vec<u8>) -> RequestBuilder {
    envd_request(harness, START).header("content-type", "application/connect+json").body(body)
}

/// `STATUS code: message`.
pub async fn e2b_error_of(request: RequestBuilder) -> String {
    let response = request.send().await.unwrap();
    let (status, body) = (response.status().as_u16(), response.json::<Value>().await.unwrap());
    format!("{status} {}: {}", body["code"], body["message"])
}

/// Each frame's flags and message.
pub async fn frames(answer: Response) -> Vec<(u8, Value)> {
    let body = answer.error_for_status().unwrap().bytes().await.unwrap();
    let (mut rest, mut frames) = (&body[..], Vec::new());
    while let Some((&[flags, ref length @ ..], after)) = rest.split_first_chunk::<5>() {
        let message;
        (message, rest) = after.split_at(u32::from_be_bytes(*length) as usize);
        frames.push((flags, serde_json::from_slice(message).unwrap()));
    }
    frames
}

#[tokio::test]
async fn a_key_works_in_either_form_and_errors_have_a_number_for_a_code() {
    let harness = Harness::new().await;
    let list = |key| harness.anonymous("GET /v2/sandboxes").header("x-api-key", key);
    for key in [KEY, "e2b_user"] {
        let (answer, (call, _)) = join!(list(key).send(), async {
            let list = harness.scheduler.expect::<ListSandboxesRequest>("ListSandboxes").await;
            list.reply(SandboxPage::default())
        });
        assert_eq!((&*answer.unwrap().text().await.unwrap(), &*call.tenant), ("[]", "acme"));
    }
    assert_contains(&e2b_error_of(list("e2b_nobody")).await, "401 401:", "not valid");
    let create = harness.request("POST /v2/sandboxes").json(&json!({"templateID": "a", "gpu": 1}));
    assert_contains(&e2b_error_of(create).await, "400 400:", "gpu");
    let audited = std::fs::read_to_string(harness.audit_log()).unwrap();
    assert!(audited.contains("e2b POST /v2/sandboxes"), "{audited}");
}

#[tokio::test]
async fn only_the_sandboxs_own_access_token_lets_a_call_in() {
    let harness = exposed().await;
    for wrong in ["", KEY, &token("access", "sb2"), &token("traffic", ID)] {
        let with = |line| to_port(&harness, 49983, line).header("x-access-token", wrong);
        assert_contains(
            &e2b_error_of(with(START)).await,
            r#"401 "unauthenticated""#,
            "X-Access-Token",
        );
        assert_contains(
            &e2b_error_of(with("GET /files?path=a")).await,
            "401 401",
            "X-Access-Token",
        );
        assert_eq!(with("GET /health").send().await.unwrap().status(), 204);
    }
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_client_with_no_token_learns_nothing_of_a_native_sandbox() {
    let harness = Harness::new().await;
    for (port, line) in [(49983, "GET /health"), (80, "GET /"), (49999, "GET /contexts")] {
        assert_contains(
            &e2b_error_of(to_port(&harness, port, line)).await,
            "502 502",
            "was not found",
        );
    }
}

#[tokio::test]
async fn the_interpreter_runs_code_only_for_the_access_token() {
    let harness = exposed().await;
    for line in ["POST /execute", "POST /contexts/..%2fexecute", "POST //execute", "GET /"] {
        let request =
            to_port(&harness, 49999, line).header("e2b-traffic-access-token", token("traffic", ID));
        assert_contains(&e2b_error_of(request).await, "401 401", "X-Access-Token");
    }
    for line in
        ["GET /contexts", "POST /contexts", "POST /contexts/a/restart", "DELETE /contexts/a"]
    {
        assert_contains(
            &e2b_error_of(to_port(&harness, 49999, line)).await,
            "401 401",
            "Traffic-Access-Token",
        );
    }
    let native = harness.anonymous("POST /execute").header("coppice-sandbox-id", ID);
    assert_contains(&error_of(native.header("coppice-port", 49999)).await, "403", "token");
    harness.worker.assert_not_called().await;

    let execute =
        to_port(&harness, 49999, "POST /execute").header("x-access-token", token("access", ID));
    let restart = to_port(&harness, 49999, "POST /contexts/a-1/restart")
        .header("e2b-traffic-access-token", token("traffic", ID));
    for admitted in [execute, restart, to_port(&harness, 49999, "GET /health")] {
        let (answer, ()) = join!(e2b_error_of(admitted), async {
            harness
                .worker
                .expect::<Segment>("Tunnel")
                .await
                .refuse(Code::PortClosed, "nothing listens");
        });
        assert_contains(&answer, "502 502", "port is not open");
    }
}

#[tokio::test]
async fn a_malformed_or_oversized_stream_ends_with_the_protocols_error() {
    let harness = exposed().await;
    let good = frame(r#"{"process": {"cmd": "true"}}"#);
    for (body, code, cause) in [
        (Vec::new(), "invalid_argument", "exactly one"),
        (good.repeat(2), "invalid_argument", "exactly one"),
        (good[..9].to_vec(), "invalid_argument", "inside a frame"),
        (vec![1, 0, 0, 0, 0], "invalid_argument", "compressed"),
        (vec![2, 0, 0, 0, 0], "invalid_argument", "flags"),
        (frame("{"), "invalid_argument", "not JSON"),
        (frame(r#"{"process": {"cmd": 7}}"#), "invalid_argument", "process.cmd"),
        (vec![0, 0xff, 0xff, 0xff, 0xff], "resource_exhausted", "limit"),
    ] {
        let [(2, end)] = &frames(start(&harness, body).send().await.unwrap()).await[..] else {
            panic!("{cause}: no lone end")
        };
        assert_contains(
            &format!("{} {}", end["error"]["code"].as_str().unwrap(), end["error"]),
            code,
            cause,
        );
    }
    let unary = || envd_request(&harness, "POST /filesystem.Filesystem/Stat");
    let huge = unary().json(&json!({"path": "a".repeat(4 << 20)}));
    assert_contains(&e2b_error_of(huge).await, r#"413 "resource_exhausted""#, "limit");
    assert_contains(
        &e2b_error_of(unary().body("{}")).await,
        r#"400 "invalid_argument""#,
        "content type",
    );
    let unknown = envd_request(&harness, "POST /process.Process/Fly");
    assert_contains(&e2b_error_of(unknown).await, r#"501 "unimplemented""#, "Fly");
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn a_quiet_stream_is_kept_alive_until_its_deadline() {
    let harness = Harness::with_limits(Limits { keep_alive: SHORT, ..Limits::DEFAULT }).await;
    let request = start(&harness, frame(r#"{"process": {"cmd": "cat"}}"#));
    let (answer, _events) = join!(request.header("connect-timeout-ms", 2500).send(), async {
        let run = harness.worker.expect::<RunRequest>("Run").await;
        assert_eq!((run.request.timeout_ms, run.request.stdin_open), (Some(3000), true));
        let begun = started(&run.request.id);
        let (events, _) = run.accept();
        events.send(begun).await;
        events
    });
    let frames = frames(answer.unwrap()).await;
    assert_eq!(frames[0], (0, json!({"event": {"start": {"pid": 42}}})));
    assert_eq!(frames[1], (0, json!({"event": {"keepalive": {}}})));
    assert_eq!(frames.last().unwrap().1["error"]["code"], "deadline_exceeded");
}

#[tokio::test]
async fn a_bad_upload_is_refused_before_it_is_kept() {
    let harness = exposed().await;
    let upload = |content_type, body: String| {
        envd_request(&harness, "POST /files").header("content-type", content_type).body(body)
    };
    let form = "multipart/form-data; boundary=b";
    let endless_head = format!("--b\r\nA: {}", "a".repeat(2 << 20));
    assert_contains(&e2b_error_of(upload(form, endless_head)).await, "413", "hold no file");
    assert_contains(&e2b_error_of(upload(form, "--b\r\n".into())).await, "400", "malformed");
    assert_contains(&e2b_error_of(upload("text/plain", "a".into())).await, "400", "multipart");
    assert_contains(
        &e2b_error_of(upload("application/octet-stream", "a".into())).await,
        "400",
        "`path`",
    );
    harness.worker.assert_not_called().await;
}

#[tokio::test]
async fn the_search_for_a_signatures_sandbox_is_bounded() {
    let harness = exposed().await;
    let download =
        || harness.anonymous(&format!("GET /files?path=a&signature=v1_{}", "A".repeat(43)));
    assert_contains(&e2b_error_of(download()).await, "401", "invalid signature");
    let routes = (0..SIGNATURE_SEARCH_SANDBOXES).map(|n| {
        let mut route = harness.route(State::Running, 1);
        route.sandbox.as_mut().unwrap().id = format!("other{n}");
        route
    });
    let routes = routes.collect();
    harness.apply_update(RouteUpdate { routes, ..Default::default() }).await;
    assert_contains(&e2b_error_of(download()).await, "400", "unset E2B_SANDBOX_URL");
}

#[tokio::test]
async fn a_host_name_says_which_sandbox_a_signature_is_for() {
    let harness = exposed().await;
    let signed = format!("a:read::{}", token("access", ID));
    let digest = BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, signed.as_bytes()));
    let query = [("path", "a"), ("signature", &format!("v1_{digest}"))];
    let at = |host| harness.anonymous("GET /files").query(&query).header("host", host);
    let mut other = harness.route(State::Running, 1);
    other.sandbox.as_mut().unwrap().id = "sb2".into();
    harness.apply_update(route_update(other)).await;
    assert_contains(&e2b_error_of(at("49983-sb2.localhost")).await, "401", "invalid signature");

    let (answer, (_, asked)) = join!(at("49983-sb1.localhost").send(), async {
        let read = harness.worker.expect::<PathRequest>("ReadFile").await;
        read.reply(Data { bytes: "<script>".into(), ..Data::default() })
    });
    let answer = answer.unwrap();
    assert_eq!((&*asked.path, answer.status().as_u16()), ("a", 200));
    assert_eq!(answer.headers()["content-type"], "application/octet-stream");
}
