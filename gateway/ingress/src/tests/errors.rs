//! Requests that meet a rollback, a crash or a limit get an answer that names the cause.

use coppice_proto::{
    Code, Error,
    agent::{Done, Event, RunRequest, TerminalSize, Upload},
    cluster::{CreateRequest, CreateSnapshotRequest, Reason, Route, Snapshot, State},
};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, join, time::sleep};

use super::{
    e2b::{e2b_error_of, envd_request, frame, frames, start, token},
    harness::*,
};
use crate::limits::Limits;

const CAT: &str = r#"{"process": {"cmd": "cat"}}"#;

/// The sandbox's record after something has happened to it.
type FinalRoute = fn(&Harness) -> Route;

fn rolled_back(harness: &Harness) -> Route {
    let mut route = harness.route(State::Running, 2);
    route.sandbox.as_mut().unwrap().generation = 2;
    route
}

fn crashed(harness: &Harness) -> Route {
    let mut route = harness.route(State::Failed, 2);
    route.sandbox.as_mut().unwrap().reason = Some(Reason::new("guest_panicked", "sysrq"));
    route
}

#[tokio::test]
async fn a_request_that_is_evicted_says_whether_by_a_rollback_or_a_delete() {
    let requests = [
        ("POST /v1/sandboxes/web/commands", "Run"),
        ("GET /v1/sandboxes/web/files?path=a", "ReadFile"),
        ("DELETE /v1/sandboxes/web/files?path=a", "RemoveFile"),
        ("PUT /v1/sandboxes/web/files?path=a", "WriteFile"),
    ];
    for (line, method) in requests {
        for deleted in [false, true] {
            let harness = Harness::new().await;
            let (error, ()) =
                join!(error_of(harness.request(line).body(r#"{"command": "cat"}"#)), async {
                    let (answers, _rest) = harness.worker.expect::<()>(method).await.accept();
                    if method == "WriteFile" {
                        answers.send(Done {}).await;
                    }
                    answers.0.send(Err(Error::evicted().into())).await.unwrap();
                    // The record lags behind the worker.
                    let route = if deleted {
                        harness.route(State::Deleted, 2)
                    } else {
                        rolled_back(&harness)
                    };
                    harness.watch.send(route_update(route.clone())).await;
                    if deleted {
                        harness.scheduler.expect::<()>("GetSandbox").await.reply(route);
                    }
                });
            match deleted {
                true => assert_contains(&error, "404 not_found", "has been deleted"),
                false => assert_contains(&error, "409 history_changed", "went back"),
            }
        }
    }
}

#[tokio::test]
async fn an_upload_that_a_capture_cuts_says_whether_by_an_undo_or_a_suspend() {
    for code in [Code::SandboxSuspended, Code::Conflict] {
        for undone in [false, true] {
            let harness = Harness::new().await;
            let (written, _rest) = join!(harness.client.write_file(ID, "a", "text"), async {
                let (answers, rest) = harness.worker.expect::<Upload>("WriteFile").await.accept();
                answers.send(Done {}).await;
                harness.apply_update(route_update(harness.route(State::Suspending, 2))).await;
                answers.fail(code).await;
                let state = if undone { State::Resuming } else { State::Suspended };
                let mut route = harness.route(state, 3);
                route.sandbox.as_mut().unwrap().generation += u32::from(undone);
                harness.watch.send(route_update(route)).await;
                rest
            });
            let expected = if undone { Code::HistoryChanged } else { code };
            assert_eq!(written.unwrap_err().code(), Some(expected));
        }
    }
}

#[tokio::test]
async fn an_e2b_upload_undone_by_a_rollback_is_not_reported_as_a_missing_file() {
    let harness = Harness::new().await;
    let upload = envd_request(&harness, "POST /files?path=a")
        .header("content-type", "application/octet-stream");
    let (error, ()) = join!(e2b_error_of(upload.body("text")), async {
        let (answers, mut parts) = harness.worker.expect::<Upload>("WriteFile").await.accept();
        answers.send(Done {}).await;
        while parts.message().await.unwrap().is_some() {}
        harness.apply_update(route_update(rolled_back(&harness))).await;
        answers.send(Done {}).await;
        harness.worker.expect::<()>("SetAttributes").await.refuse(Code::NotFound, "no such file");
    });
    assert_contains(&error, "409", "went back");
}

#[tokio::test]
async fn an_e2b_stream_ends_with_the_protocols_error_after_a_crash_or_a_rollback() {
    let crash = r#"has failed; connect to it with `on_resume="reboot"`, or kill it (guest_panicked: sysrq)"#;
    let fates: [(FinalRoute, _, _); 3] = [
        (crashed, Code::SandboxFailed.because("sysrq"), crash),
        (crashed, Code::AgentUnresponsive.because("reset"), crash),
        (rolled_back, Error::evicted(), "went back"),
    ];
    for (fate, error, cause) in fates {
        let harness = Harness::new().await;
        let (command, agent) = join!(start(&harness, frame(CAT)).send(), harness.expect_run());
        let watch = envd_request(&harness, "POST /filesystem.Filesystem/WatchDir");
        let watch = watch.header("content-type", "application/connect+json").body(frame("{}"));
        let (watch, changes) = join!(watch.send(), async {
            harness.worker.expect::<()>("StartWatch").await.reply(Done {});
            harness.worker.expect::<()>("ReadWatch").await.accept::<Event>().0
        });
        for stream in [agent, changes] {
            stream.0.send(Err(error.clone().into())).await.unwrap();
        }
        harness.watch.send(route_update(fate(&harness))).await;
        for answer in [command, watch] {
            let (flags, end) = frames(answer.unwrap()).await.pop().unwrap();
            assert_eq!((flags, &end["error"]["code"]), (2, &json!("aborted")));
            assert_contains(end["error"]["message"].as_str().unwrap(), "sandbox sb1", cause);
        }
    }
}

#[tokio::test]
async fn e2b_errors_give_recovery_advice_in_the_sdks_terms() {
    let harness = Harness::new().await;
    let (error, ()) =
        join!(e2b_error_of(harness.request("POST /v2/sandboxes/sb1/connect")), async {
            harness.scheduler.expect::<()>("GetSandbox").await.reply(crashed(&harness));
            let advice = "sandbox sb1 has failed; resume it with disk_only to boot its disk afresh";
            harness.scheduler.expect::<()>("Resume").await.refuse(Code::SandboxFailed, advice);
        });
    assert_contains(&error, "409", r#"connect to it with `on_resume=\"reboot\"` to boot"#);

    let (error, ()) = join!(
        e2b_error_of(envd_request(&harness, "GET /files?path=a")),
        harness.expect_wake(crashed(&harness))
    );
    assert_contains(&error, "502", "on_resume");
    assert!(!error.contains("disk_only"), "{error}");
}

#[tokio::test]
async fn a_full_quota_uses_the_message_that_harbor_retries_on() {
    let harness = Harness::new().await;
    let past_quota = async |request: RequestBuilder, method| {
        let refuse = async {
            harness.scheduler.expect::<()>(method).await.refuse(Code::QuotaExceeded, "full")
        };
        join!(e2b_error_of(request), refuse).0
    };
    let create = harness.request("POST /v2/sandboxes").json(&json!({"templateID": "base"}));
    assert_contains(
        &past_quota(create, "CreateSandbox").await,
        "429",
        "maximum number of concurrent",
    );
    let snapshot = harness.request("POST /sandboxes/sb1/snapshots");
    assert_eq!(past_quota(snapshot, "CreateSnapshot").await, r#"429 429: "full""#);
}

#[tokio::test]
async fn an_e2b_create_keeps_any_metadata_names_its_key_and_leaves_checkpoints_to_the_default() {
    let harness = Harness::new().await;
    let metadata = map([("long", &"a".repeat(300)), ("lines", "one\ntwo")]);
    let create = json!({"templateID": "base", "metadata": metadata});
    let (answer, (_, sent)) =
        join!(harness.request("POST /v2/sandboxes").json(&create).send(), async {
            let create = harness.scheduler.expect::<CreateRequest>("CreateSandbox").await;
            let mut route = harness.route(State::Running, 2);
            route.sandbox.as_mut().unwrap().token_keys = vec![create.request.token_key.clone()];
            create.reply(route)
        });
    assert_eq!(answer.unwrap().status(), 201);
    assert_eq!((sent.labels, &*sent.token_key), (metadata, "id-of-user"));
    assert_eq!(sent.lifetime.unwrap().checkpoint_s, None);
}

#[tokio::test]
async fn e2b_errors_say_metadata_instead_of_labels() {
    let harness = Harness::new().await;
    let create = harness.request("POST /v2/sandboxes").json(&json!({"templateID": "base"}));
    let (error, ()) = join!(e2b_error_of(create), async {
        let create = harness.scheduler.expect::<()>("CreateSandbox").await;
        create.refuse(Code::InvalidRequest, "labels has 65 entries");
    });
    assert_eq!(error, r#"400 400: "metadata has 65 entries""#);
}

#[tokio::test]
async fn an_e2b_sandbox_that_the_platform_suspended_can_be_extended_and_paused() {
    let harness = Harness::new().await;
    for (action, body, method) in
        [("timeout", json!({"timeout": 600}), "UpdateSandbox"), ("pause", json!({}), "Suspend")]
    {
        // A sandbox that its client paused has no expiry.
        for (expiry, status) in [(Some(1), 204), (None, 409)] {
            let mut route = harness.route(State::Suspended, 2);
            route.sandbox.as_mut().unwrap().expires_unix_ms = expiry;
            let request = harness.request(&format!("POST /sandboxes/sb1/{action}")).json(&body);
            let (answer, ()) = join!(request.send(), async {
                harness.scheduler.expect::<()>("GetSandbox").await.reply(route.clone());
                if expiry.is_some() {
                    harness.scheduler.expect::<()>(method).await.reply(route);
                }
            });
            assert_eq!(answer.unwrap().status(), status);
        }
    }
}

#[tokio::test]
async fn an_e2b_snapshot_takes_its_name_over_and_deletes_nothing() {
    let harness = Harness::new().await;
    let take = harness.request("POST /sandboxes/sb1/snapshots").json(&json!({"name": "saved"}));
    let (answer, (_, sent)) = join!(take.send(), async {
        harness.scheduler.expect::<()>("ListTemplates").await.reply(());
        harness
            .scheduler
            .expect::<CreateSnapshotRequest>("CreateSnapshot")
            .await
            .reply(Snapshot::default())
    });
    assert_eq!((answer.unwrap().status().as_u16(), sent.take_labels), (201, true));
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_terminal_with_no_size_gets_the_usual_one() {
    let harness = Harness::new().await;
    for (pty, cols, rows) in
        [(json!({}), 80, 24), (json!({"size": {}}), 80, 24), (json!({"size": {"cols": 7}}), 7, 24)]
    {
        let body = frame(&json!({"process": {"cmd": "sh"}, "pty": pty}).to_string());
        let (_, (_, run)) = join!(start(&harness, body).send(), async {
            let run = harness.worker.expect::<RunRequest>("Run").await;
            let begun = started(&run.request.id);
            run.reply_all(vec![begun, exited(1, 0)])
        });
        assert_eq!(run.pty, Some(TerminalSize { cols, rows }));
    }
}

#[tokio::test]
async fn no_field_of_e2bs_calls_is_required() {
    let harness = Harness::new().await;
    for (method, body, cause) in [
        ("process.Process/SendInput", json!({}), "`pid` or a `tag`"),
        ("process.Process/SendInput", json!({"process": {}, "input": {}}), "`pid` or a `tag`"),
        ("process.Process/CloseStdin", json!({}), "`pid` or a `tag`"),
        ("process.Process/Update", json!({"pty": {"size": {}}}), "`pid` or a `tag`"),
        ("process.Process/SendSignal", json!({}), "must name a signal"),
        ("filesystem.Filesystem/Move", json!({}), "`source` is empty"),
        ("filesystem.Filesystem/GetWatcherEvents", json!({}), "no watcher"),
        ("filesystem.Filesystem/RemoveWatcher", json!({}), "no watcher"),
    ] {
        assert_contains(
            &e2b_error_of(envd_request(&harness, &format!("POST /{method}")).json(&body)).await,
            "40",
            cause,
        );
    }
    for (method, cause) in
        [("Start", "is empty"), ("Connect", "`pid` or a `tag`"), ("StreamInput", "")]
    {
        let call =
            envd_request(&harness, &format!("POST /process.Process/{method}")).body(frame("{}"));
        let answer = call.header("content-type", "application/connect+json").send().await.unwrap();
        let end: Value = frames(answer).await.pop().unwrap().1;
        let message = end["error"]["message"].as_str().unwrap_or_default();
        assert!(message.contains(cause) && message.is_empty() == cause.is_empty(), "{end}");
    }
}

#[tokio::test]
async fn a_message_that_trickles_in_is_refused() {
    let harness =
        Harness::with_limits(Limits { body_idle_timeout: 5 * SHORT, ..Limits::DEFAULT }).await;
    let envd =
        format!("E2b-Sandbox-Id: {ID}\r\nX-Access-Token: {}\r\nContent-Type", token("access", ID));
    for (path, headers, answer) in [
        ("/v1/sandboxes", format!("Authorization: Bearer {KEY}"), "HTTP/1.1 408"),
        ("/process.Process/List", format!("{envd}: application/json"), "HTTP/1.1 408"),
        ("/process.Process/Start", format!("{envd}: application/connect+json"), "HTTP/1.1 200"),
    ] {
        let head = format!(
            "POST {path} HTTP/1.1\r\n{headers}\r\nContent-Length: 99999\r\n\r\n\0\0\x01\0\0"
        );
        let (mut reader, mut writer) = harness.raw(&head).await.into_split();
        let trickle = async {
            while writer.write_all(b" ").await.is_ok() {
                sleep(SHORT / 5).await;
            }
        };
        let mut error = Vec::new();
        tokio::select! {
            () = trickle => {}
            _ = tokio::io::copy(&mut reader, &mut error) => {}
        }
        assert_contains(&String::from_utf8_lossy(&error), answer, "slower than");
    }
}
