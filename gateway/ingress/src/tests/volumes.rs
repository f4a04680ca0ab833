//! Volumes on both fronts: their records, tickets for their files, and E2B's tokens.

use bytes::Bytes;
use coppice_proto::{
    Code,
    agent::{Data, Done, Entry, Folder, PathRequest, Upload, upload::Part},
    cluster::{
        CreateRequest, CreateVolumeRequest, Grant, MakeFolderRequest, Mount, OpenVolumeRequest,
        RouteUpdate, State, Volume, VolumeTicket, create_volume_request::Source, mount::OnBranch,
    },
};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::join;

use super::{harness::*, mock_server::PendingCall};
use crate::limits::Limits;

/// Every route of E2B's content API.
const CONTENT_ROUTES: [(&str, &str); 7] = [
    ("GET", "path"),
    ("PATCH", "path"),
    ("DELETE", "path"),
    ("GET", "dir"),
    ("POST", "dir"),
    ("GET", "file"),
    ("PUT", "file"),
];

fn volume() -> Volume {
    Volume { id: "vo1".into(), name: Some("data".into()), ..Volume::default() }
}

/// Gives a ticket, and returns what it was for with the worker's call that then uses it.
async fn expect_call<T: prost::Message + Default + 'static>(
    harness: &Harness,
    method: &str,
) -> (OpenVolumeRequest, PendingCall<T>) {
    let (worker, endpoint) = ("w1".into(), harness.worker.endpoint.clone());
    let ticket = VolumeTicket { worker, endpoint, ticket: TICKET.into(), volume: "vo1".into() };
    let (_, opened) = harness.scheduler.expect("OpenVolume").await.reply(ticket);
    let call = harness.worker.expect(method).await;
    assert_eq!((&*call.call.ticket, &*call.call.tenant), (TICKET, "acme"));
    (opened, call)
}

/// Takes a whole upload, and returns its parts.
async fn take_upload(harness: &Harness) -> Vec<Part> {
    let (opened, call) = expect_call::<Upload>(harness, "WriteFile").await;
    assert!(opened.write);
    let mut parts = Vec::from_iter(call.request.part.clone());
    let (answers, mut rest) = call.accept();
    answers.send(Done {}).await;
    while !matches!(parts.last(), Some(Part::End(_))) {
        parts.extend(rest.message().await.unwrap().unwrap().part);
    }
    answers.send(Done {}).await;
    parts
}

async fn token(harness: &Harness, key: &str) -> String {
    let (answer, _) =
        join!(harness.anonymous("GET /volumes/data").bearer_auth(key).send(), async {
            harness.scheduler.expect::<()>("GetVolume").await.reply(volume())
        });
    let view: Value = answer.unwrap().json().await.unwrap();
    assert!(view["volumeID"] == "vo1" && view["domain"].is_string());
    view["token"].as_str().unwrap().into()
}

fn content(harness: &Harness, token: &str, method: &str, target: &str) -> RequestBuilder {
    harness.anonymous(&format!("{method} /volumecontent/{target}")).bearer_auth(token)
}

#[tokio::test]
async fn a_create_passes_on_its_source_and_refuses_two() {
    let harness = Harness::new().await;
    let create = |body| harness.request("POST /v1/volumes").json(&body);
    let (answer, (call, asked)) =
        join!(create(json!({"name": "b", "from": "a@v1"})).send(), async {
            harness.scheduler.expect::<CreateVolumeRequest>("CreateVolume").await.reply(volume())
        });
    assert_eq!(answer.unwrap().status(), 201);
    assert_eq!(asked.source, Some(Source::From("a@v1".into())));
    // A retry after an election must not find its own volume in the way.
    assert!(call.idempotency.is_some());

    let both = json!({"name": "b", "from": "a", "bucket": {"url": "s3://own"}});
    assert_contains(&error_of(create(both)).await, "400", "not both");
    let keys = json!({"name": "b", "bucket": {"url": "s3://own", "access_key": "a"}});
    assert_contains(&error_of(create(keys)).await, "400", "access_key");
}

#[tokio::test]
async fn mounts_go_to_the_scheduler_and_come_back_on_both_fronts() {
    let harness = Harness::new().await;
    let asked = Mount { volume: "data".into(), path: "/mnt".into(), ..Mount::default() };
    let mut route = harness.route(State::Running, 2);
    let sandbox = route.sandbox.as_mut().unwrap();
    sandbox.token_keys = vec!["id-of-user".into()];
    sandbox.volumes =
        vec![Mount { volume: "vo1".into(), name: Some("data".into()), ..asked.clone() }];

    let copied = Mount { read_only: true, on_branch: OnBranch::Copy.into(), ..asked.clone() };
    let native = json!({"volume": "data", "path": "/mnt", "read_only": true, "on_branch": "copy"});
    let e2b = json!([{"name": "data", "path": "/mnt"}]);
    for (line, body, expected) in [
        ("POST /v1/sandboxes", json!({"volumes": [native]}), copied),
        ("POST /v2/sandboxes", json!({"templateID": "base", "volumeMounts": e2b}), asked),
    ] {
        let (answer, (_, sent)) = join!(harness.request(line).json(&body).send(), async {
            harness.scheduler.expect::<CreateRequest>("CreateSandbox").await.reply(route.clone())
        });
        assert_eq!((answer.unwrap().status().as_u16(), sent.volumes), (201, vec![expected]));
    }
    for (line, field, expected) in [
        ("GET /v1/sandboxes/web", "/volumes/0/volume", json!("vo1")),
        ("GET /sandboxes/web", "/volumeMounts", e2b),
    ] {
        let (answer, _) = join!(harness.request(line).send(), async {
            harness.scheduler.expect::<()>("GetSandbox").await.reply(route.clone())
        });
        assert_eq!(answer.unwrap().json::<Value>().await.unwrap().pointer(field), Some(&expected));
    }

    for (mount, cause) in [
        (json!({"volume": "data", "path": "/a", "on_branch": "clone"}), "on_branch"),
        (json!({"volume": "data@v1", "path": "/a", "read_only": false}), "read_only"),
    ] {
        let create = harness.request("POST /v1/sandboxes").json(&json!({"volumes": [mount]}));
        assert_contains(&error_of(create).await, "400", cause);
    }
}

#[tokio::test]
async fn a_sandbox_that_an_old_leader_made_without_its_mounts_is_deleted() {
    let harness = Harness::new().await;
    let mounts = json!({"volumes": [{"volume": "data", "path": "/mnt"}]});
    let (error, ()) = join!(error_of(harness.request("POST /v1/sandboxes").json(&mounts)), async {
        for (method, state) in
            [("CreateSandbox", State::Running), ("DeleteSandbox", State::Deleted)]
        {
            harness.scheduler.expect::<()>(method).await.reply(harness.route(state, 2));
        }
    });
    assert_contains(&error, "503 unavailable", "too old");
}

#[tokio::test]
async fn a_read_asks_for_no_right_to_write_and_is_tried_again() {
    let harness = Harness::new().await;
    let (answer, ()) =
        join!(harness.request("GET /v1/volumes/data@v1/files?path=a").send(), async {
            expect_call::<()>(&harness, "ReadFile").await.1.refuse(Code::StaleEpoch, "it expired");
            expect_call::<()>(&harness, "ReadFile").await.1.cut();
            let (opened, read) = expect_call::<()>(&harness, "ReadFile").await;
            assert_eq!(opened, OpenVolumeRequest { volume: "data@v1".into(), write: false });
            read.reply(Data { bytes: Bytes::from_static(b"text"), ..Data::default() });
        });
    assert_eq!(answer.unwrap().text().await.unwrap(), "text");
}

#[tokio::test]
async fn a_change_is_tried_again_only_if_it_had_no_effect() {
    let harness = Harness::new().await;
    let (error, ()) =
        join!(error_of(harness.request("DELETE /v1/volumes/data/files?path=a")), async {
            expect_call::<()>(&harness, "RemoveFile")
                .await
                .1
                .refuse(Code::StaleEpoch, "it expired");
            expect_call::<()>(&harness, "RemoveFile").await.1.cut();
        });
    assert_contains(&error, "503 worker_unreachable", "volume");
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn an_upload_says_why_it_failed_and_a_server_cannot_blame_the_key() {
    let harness = Harness::new().await;
    for (code, expected) in [
        (Code::QuotaExceeded, "429 quota_exceeded"),
        (Code::StoreUnavailable, "503 store_unavailable"),
        (Code::Unauthorized, "500 internal"),
    ] {
        let upload = harness.request("PUT /v1/volumes/data/files?path=a").body("text");
        let (error, _rest) = join!(error_of(upload), async {
            let (answers, rest) = expect_call::<Upload>(&harness, "WriteFile").await.1.accept();
            answers.send(Done {}).await;
            answers.fail(code).await;
            rest
        });
        assert_contains(&error, expected, "broken");
    }
}

#[tokio::test]
async fn a_token_opens_only_its_volume_and_only_while_its_key_lasts() {
    let harness = Harness::with_limits(Limits { watch_lag: SHORT / 10, ..Limits::DEFAULT }).await;
    harness.add_key("cop_reader", Grant::default()).await;
    assert_eq!(token(&harness, "cop_reader").await, "");
    let token = token(&harness, KEY).await;
    let assert_refused = async |token: &str, volume: &str| {
        for (method, route) in CONTENT_ROUTES {
            let request = content(&harness, token, method, &format!("{volume}/{route}?path=a"));
            assert_contains(&error_of(request).await, "401 unauthorized", "token");
        }
    };
    assert_refused(&token, "vo2").await;
    assert_refused(&token, "vo1@v1").await;
    let (unbound, _) = token.split_once('.').unwrap();
    for other in [KEY, unbound, &token.replace("acme", "x"), &token.replace("user", "admin")] {
        assert_refused(other, "vo1").await;
    }

    // The scheduler is told the key, and holds the token to its grant.
    let (error, ()) =
        join!(error_of(content(&harness, &token, "DELETE", "vo1/path?path=a")), async {
            let open = harness.scheduler.expect::<OpenVolumeRequest>("OpenVolume").await;
            assert!(open.call.key == "id-of-user" && open.request.write);
            open.refuse(Code::Forbidden, "read-only");
        });
    assert_contains(&error, "403 forbidden", "read-only");

    let (download, _file) =
        join!(content(&harness, &token, "GET", "vo1/file?path=a").send(), async {
            let (file, _) = expect_call::<()>(&harness, "ReadFile").await.1.accept();
            file.send(Data { bytes: Bytes::from_static(b"part"), ..Data::default() }).await;
            file
        });
    let revoked = vec![key(KEY, "acme").digest];
    harness.apply_update(RouteUpdate { revoked, ..RouteUpdate::default() }).await;
    assert!(!download.unwrap().bytes().await.unwrap_err().is_timeout());
    assert_refused(&token, "vo1").await;
}

#[tokio::test]
async fn e2bs_write_replaces_a_file_or_makes_its_folder_only_with_force() {
    let harness = Harness::new().await;
    let token = token(&harness, KEY).await;
    let write =
        |query| content(&harness, &token, "PUT", &format!("vo1/file?path=/a/b{query}")).body("x");
    let old = || Entry { path: "/a/b".into(), uid: 7, gid: 8, ..Entry::default() };
    let stat = async |path: &str, entry: Option<Entry>| {
        let (_, call) = expect_call::<PathRequest>(&harness, "Stat").await;
        assert_eq!(call.request.path, path);
        match entry {
            Some(entry) => drop(call.reply(entry)),
            None => call.refuse(Code::NotFound, "no such path"),
        }
    };
    let (error, ()) = join!(error_of(write("")), stat("/a/b", Some(old())));
    assert_contains(&error, "409 conflict", "force");
    let (error, ()) = join!(error_of(write("")), async {
        stat("/a/b", None).await;
        stat("/a", None).await;
    });
    assert_contains(&error, "404 not_found", "no such path");

    for (query, replaced, expected) in [
        ("&force=true", None, ("0:0", Some(0o666))),
        ("&force=true&uid=9", Some(old()), ("9:8", None)),
    ] {
        let (answer, parts) = join!(write(query).send(), async {
            stat("/a/b", replaced.clone()).await;
            if replaced.is_none() {
                let (_, call) = expect_call::<MakeFolderRequest>(&harness, "MakeFolder").await;
                assert_eq!((&*call.request.path, call.request.mode), ("/a", Some(0o777)));
                call.reply(Folder { entry: Some(Entry::default()), made: true });
            }
            let parts = take_upload(&harness).await;
            stat("/a/b", Some(old())).await;
            parts
        });
        assert_eq!(answer.unwrap().status(), 201);
        let Part::Target(target) = &parts[0] else { panic!("{parts:?}") };
        assert_eq!((&*target.user, target.mode), expected);
    }
}
