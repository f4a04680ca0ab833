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
    e2b::{frame, frames, inside, refused, start, token},
    rig::*,
};
use crate::limits::Limits;

const CAT: &str = r#"{"process": {"cmd": "cat"}}"#;

/// The sandbox's record after something has happened to it.
type Fate = fn(&Rig) -> Route;

fn rolled_back(rig: &Rig) -> Route {
    let mut route = rig.route(State::Running, 2);
    route.sandbox.as_mut().unwrap().generation = 2;
    route
}

fn crashed(rig: &Rig) -> Route {
    let mut route = rig.route(State::Failed, 2);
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
            let rig = Rig::new().await;
            let (said, ()) =
                join!(refusal(rig.request(line).body(r#"{"command": "cat"}"#)), async {
                    let (answers, _rest) = rig.worker.expect::<()>(method).await.accept();
                    if method == "WriteFile" {
                        answers.send(Done {}).await;
                    }
                    answers.0.send(Err(Error::evicted().into())).await.unwrap();
                    // The record lags behind the worker.
                    let route =
                        if deleted { rig.route(State::Deleted, 2) } else { rolled_back(&rig) };
                    rig.watch.send(routed(route.clone())).await;
                    if deleted {
                        rig.scheduler.expect::<()>("GetSandbox").await.reply(route);
                    }
                });
            match deleted {
                true => assert_says(&said, "404 not_found", "has been deleted"),
                false => assert_says(&said, "409 history_changed", "went back"),
            }
        }
    }
}

#[tokio::test]
async fn an_e2b_upload_that_a_rollback_undid_is_no_missing_file() {
    let rig = Rig::new().await;
    let upload =
        inside(&rig, "POST /files?path=a").header("content-type", "application/octet-stream");
    let (said, ()) = join!(refused(upload.body("text")), async {
        let (answers, mut parts) = rig.worker.expect::<Upload>("WriteFile").await.accept();
        answers.send(Done {}).await;
        while parts.message().await.unwrap().is_some() {}
        rig.tell(routed(rolled_back(&rig))).await;
        answers.send(Done {}).await;
        rig.worker.expect::<()>("SetAttributes").await.refuse(Code::NotFound, "no such file");
    });
    assert_says(&said, "409", "went back");
}

#[tokio::test]
async fn an_e2b_stream_ends_with_the_protocols_error_after_a_crash_or_a_rollback() {
    let crash = r#"has failed; connect to it with `on_resume="reboot"`, or kill it (guest_panicked: sysrq)"#;
    let fates: [(Fate, _, _); 3] = [
        (crashed, Code::SandboxFailed.because("sysrq"), crash),
        (crashed, Code::AgentUnresponsive.because("reset"), crash),
        (rolled_back, Error::evicted(), "went back"),
    ];
    for (fate, error, cause) in fates {
        let rig = Rig::new().await;
        let (command, agent) = join!(start(&rig, frame(CAT)).send(), rig.runs());
        let watch = inside(&rig, "POST /filesystem.Filesystem/WatchDir");
        let watch = watch.header("content-type", "application/connect+json").body(frame("{}"));
        let (watch, changes) = join!(watch.send(), async {
            rig.worker.expect::<()>("StartWatch").await.reply(Done {});
            rig.worker.expect::<()>("ReadWatch").await.accept::<Event>().0
        });
        for stream in [agent, changes] {
            stream.0.send(Err(error.clone().into())).await.unwrap();
        }
        rig.watch.send(routed(fate(&rig))).await;
        for answer in [command, watch] {
            let (flags, end) = frames(answer.unwrap()).await.pop().unwrap();
            assert_eq!((flags, &end["error"]["code"]), (2, &json!("aborted")));
            assert_says(end["error"]["message"].as_str().unwrap(), "sandbox sb1", cause);
        }
    }
}

#[tokio::test]
async fn e2bs_clients_are_told_how_to_revive_a_sandbox_in_their_own_words() {
    let rig = Rig::new().await;
    let (said, ()) = join!(refused(rig.request("POST /v2/sandboxes/sb1/connect")), async {
        rig.scheduler.expect::<()>("GetSandbox").await.reply(crashed(&rig));
        let advice = "sandbox sb1 has failed; resume it with disk_only to boot its disk afresh";
        rig.scheduler.expect::<()>("Resume").await.refuse(Code::SandboxFailed, advice);
    });
    assert_says(&said, "409", r#"connect to it with `on_resume=\"reboot\"` to boot"#);

    let (said, ()) = join!(refused(inside(&rig, "GET /files?path=a")), rig.wakes(crashed(&rig)));
    assert_says(&said, "502", "on_resume");
    assert!(!said.contains("disk_only"), "{said}");
}

#[tokio::test]
async fn a_full_quota_is_told_in_the_words_that_harbor_waits_on() {
    let rig = Rig::new().await;
    let past_quota = async |request: RequestBuilder, method| {
        let refuse =
            async { rig.scheduler.expect::<()>(method).await.refuse(Code::QuotaExceeded, "full") };
        join!(refused(request), refuse).0
    };
    let create = rig.request("POST /v2/sandboxes").json(&json!({"templateID": "base"}));
    assert_says(&past_quota(create, "CreateSandbox").await, "429", "maximum number of concurrent");
    let snapshot = rig.request("POST /sandboxes/sb1/snapshots");
    assert_eq!(past_quota(snapshot, "CreateSnapshot").await, r#"429 429: "full""#);
}

#[tokio::test]
async fn an_e2b_create_keeps_any_metadata_names_its_key_and_leaves_checkpoints_to_the_default() {
    let rig = Rig::new().await;
    let metadata = map([("long", &"a".repeat(300)), ("lines", "one\ntwo")]);
    let create = json!({"templateID": "base", "metadata": metadata});
    let (answer, (_, sent)) =
        join!(rig.request("POST /v2/sandboxes").json(&create).send(), async {
            let create = rig.scheduler.expect::<CreateRequest>("CreateSandbox").await;
            let mut route = rig.route(State::Running, 2);
            route.sandbox.as_mut().unwrap().token_keys = vec![create.request.token_key.clone()];
            create.reply(route)
        });
    assert_eq!(answer.unwrap().status(), 201);
    assert_eq!((sent.labels, &*sent.token_key), (metadata, "id-of-user"));
    assert_eq!(sent.lifetime.unwrap().checkpoint_s, None);
}

#[tokio::test]
async fn e2bs_clients_hear_of_their_metadata_and_not_of_labels() {
    let rig = Rig::new().await;
    let create = rig.request("POST /v2/sandboxes").json(&json!({"templateID": "base"}));
    let (said, ()) = join!(refused(create), async {
        let create = rig.scheduler.expect::<()>("CreateSandbox").await;
        create.refuse(Code::InvalidRequest, "labels has 65 entries");
    });
    assert_eq!(said, r#"400 400: "metadata has 65 entries""#);
}

#[tokio::test]
async fn an_e2b_sandbox_that_the_platform_suspended_can_be_extended_and_paused() {
    let rig = Rig::new().await;
    for (action, body, method) in
        [("timeout", json!({"timeout": 600}), "UpdateSandbox"), ("pause", json!({}), "Suspend")]
    {
        // A sandbox that its client paused has no expiry.
        for (expiry, status) in [(Some(1), 204), (None, 409)] {
            let mut route = rig.route(State::Suspended, 2);
            route.sandbox.as_mut().unwrap().expires_unix_ms = expiry;
            let request = rig.request(&format!("POST /sandboxes/sb1/{action}")).json(&body);
            let (answer, ()) = join!(request.send(), async {
                rig.scheduler.expect::<()>("GetSandbox").await.reply(route.clone());
                if expiry.is_some() {
                    rig.scheduler.expect::<()>(method).await.reply(route);
                }
            });
            assert_eq!(answer.unwrap().status(), status);
        }
    }
}

#[tokio::test]
async fn an_e2b_snapshot_takes_its_name_over_and_deletes_nothing() {
    let rig = Rig::new().await;
    let take = rig.request("POST /sandboxes/sb1/snapshots").json(&json!({"name": "saved"}));
    let (answer, (_, sent)) = join!(take.send(), async {
        rig.scheduler.expect::<()>("ListTemplates").await.reply(());
        rig.scheduler
            .expect::<CreateSnapshotRequest>("CreateSnapshot")
            .await
            .reply(Snapshot::default())
    });
    assert_eq!((answer.unwrap().status().as_u16(), sent.take_labels), (201, true));
    rig.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_terminal_with_no_size_gets_the_usual_one() {
    let rig = Rig::new().await;
    for (pty, cols, rows) in
        [(json!({}), 80, 24), (json!({"size": {}}), 80, 24), (json!({"size": {"cols": 7}}), 7, 24)]
    {
        let body = frame(&json!({"process": {"cmd": "sh"}, "pty": pty}).to_string());
        let (_, (_, run)) = join!(start(&rig, body).send(), async {
            let run = rig.worker.expect::<RunRequest>("Run").await;
            let begun = started(&run.request.id);
            run.reply_all(vec![begun, exited(1, 0)])
        });
        assert_eq!(run.pty, Some(TerminalSize { cols, rows }));
    }
}

#[tokio::test]
async fn no_field_of_e2bs_calls_is_required() {
    let rig = Rig::new().await;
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
        assert_says(
            &refused(inside(&rig, &format!("POST /{method}")).json(&body)).await,
            "40",
            cause,
        );
    }
    for (method, cause) in
        [("Start", "is empty"), ("Connect", "`pid` or a `tag`"), ("StreamInput", "")]
    {
        let call = inside(&rig, &format!("POST /process.Process/{method}")).body(frame("{}"));
        let answer = call.header("content-type", "application/connect+json").send().await.unwrap();
        let end: Value = frames(answer).await.pop().unwrap().1;
        let message = end["error"]["message"].as_str().unwrap_or_default();
        assert!(message.contains(cause) && message.is_empty() == cause.is_empty(), "{end}");
    }
}

#[tokio::test]
async fn a_message_that_trickles_in_is_refused() {
    let rig = Rig::within(Limits { body_stall: 5 * SHORT, ..Limits::DEFAULT }).await;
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
        let (mut reader, mut writer) = rig.raw(&head).await.into_split();
        let trickle = async {
            while writer.write_all(b" ").await.is_ok() {
                sleep(SHORT / 5).await;
            }
        };
        let mut said = Vec::new();
        tokio::select! {
            () = trickle => {}
            _ = tokio::io::copy(&mut reader, &mut said) => {}
        }
        assert_says(&String::from_utf8_lossy(&said), answer, "slower than");
    }
}
