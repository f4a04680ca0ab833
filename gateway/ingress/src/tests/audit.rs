//! What the audit log records, and what it never does.

use std::{fs, os::unix::fs::PermissionsExt};

use coppice_proto::{
    ApiKey,
    agent::CommandList,
    api::{ChangeWorker, CreateKey, CreateSandbox, SetSecret},
    cluster::{self, Empty, State, WorkerChange},
};
use serde_json::{Value, json};
use tokio::join;

use super::harness::*;

fn records(harness: &Harness) -> Vec<Value> {
    let text = fs::read_to_string(harness.audit_log()).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn fields<const N: usize>(harness: &Harness, names: [&str; N]) -> Value {
    records(harness).iter().map(|record| json!(names.map(|name| &record[name])[..])).collect()
}

#[tokio::test]
async fn a_record_says_who_did_what_to_what_from_where() {
    let harness = Harness::new().await;
    let request = harness.request("POST /v1/sandboxes").header("x-forwarded-for", "192.0.2.7");
    let (response, _) = join!(request.send(), async {
        harness
            .scheduler
            .expect::<()>("CreateSandbox")
            .await
            .reply(harness.route(State::Running, 1))
    });
    let names = ["tenant", "key", "action", "target", "status", "outcome", "forwarded_for"];
    let expected = json!([["acme", "id-of-user", "create_sandbox", ID, 201, "ok", "192.0.2.7"]]);
    assert_eq!(fields(&harness, names), expected);
    let record = &records(&harness)[0];
    assert_eq!(record["request_id"], response.unwrap().headers()["x-request-id"].to_str().unwrap());
    assert_contains(record["client"].as_str().unwrap(), "127.0.0.1", ":");
    assert_contains(record["time"].as_str().unwrap(), "2", "Z");
}

#[tokio::test]
async fn refusals_and_dry_runs_are_recorded_and_work_inside_a_sandbox_is_not() {
    let harness = Harness::new().await;
    error_of(harness.anonymous("DELETE /v1/sandboxes/web")).await;
    error_of(harness.request("GET /v1/cluster/keys")).await;
    error_of(harness.request("POST /v1/sandboxes/web/pause").body("{")).await;
    error_of(harness.request("POST /v1/sandboxes/web/commands").body("{")).await;
    let _ = join!(harness.client.commands(ID), async {
        harness.worker.expect::<()>("ListCommands").await.reply(CommandList::default())
    });
    let how = ChangeWorker::default().dry_run(true);
    let _ = join!(harness.admin.drain("w1", &how), async {
        harness.scheduler.expect::<()>("Drain").await.reply(WorkerChange::default())
    });
    let expected = json!([
        [null, "delete_sandbox", "web", "unauthorized", null],
        ["id-of-user", "list_keys", null, "forbidden", null],
        ["id-of-user", "pause", "web", "invalid_request", null],
        ["id-of-admin", "drain", "w1", "ok", true],
    ]);
    assert_eq!(fields(&harness, ["key", "action", "target", "outcome", "dry_run"]), expected);
}

#[tokio::test]
async fn a_call_whose_client_hangs_up_is_recorded() {
    let harness = Harness::new().await;
    let head = format!("DELETE /v1/sandboxes/web HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n\r\n");
    let socket = harness.raw(&head).await;
    let _call = harness.scheduler.expect::<()>("DeleteSandbox").await;
    drop(socket);
    eventually(async || fields(&harness, ["target", "outcome"]) == json!([["web", "abandoned"]]))
        .await;
}

#[tokio::test]
async fn no_secret_or_variable_is_ever_recorded() {
    let harness = Harness::new().await;
    let (sandbox, secret) =
        (CreateSandbox::default().env("A", "hunter2"), SetSecret::new("hunter2", ["a.test"]));
    let _ = join!(harness.client.create_sandbox(&sandbox), async {
        harness
            .scheduler
            .expect::<()>("CreateSandbox")
            .await
            .reply(harness.route(State::Running, 1))
    });
    let _ = join!(harness.client.set_secret("T", &secret), async {
        harness.scheduler.expect::<()>("SetSecret").await.reply(Empty {})
    });
    let asked = CreateKey::default();
    let (new, _) = join!(harness.admin.create_key(&asked), async {
        let add = harness.scheduler.expect::<cluster::ApiKey>("AddKey").await;
        let stored = add.request.clone();
        add.reply(stored)
    });
    let mistaken = ApiKey::random();
    let error = harness.admin.revoke_key(mistaken.expose()).await.unwrap_err();
    assert_contains(&error.to_string(), "give the key's id", "not its secret");

    let text = fs::read_to_string(harness.audit_log()).unwrap();
    assert_eq!(text.lines().count(), 4);
    for secret in ["hunter2", KEY, ADMIN_KEY, &new.unwrap().secret, mistaken.expose()] {
        assert!(!text.contains(secret), "{secret} is in {text}");
    }
}

#[tokio::test]
async fn the_file_is_private_and_can_be_rotated_by_renaming_or_by_truncating() {
    let harness = Harness::new().await;
    let (path, old) = (harness.audit_log(), harness.dir.path().join("audit.1"));
    let rotations: [&dyn Fn() -> _; 3] =
        [&|| Ok(()), &|| fs::rename(&path, &old), &|| fs::write(&path, "")];
    for rotate in rotations {
        rotate().unwrap();
        error_of(harness.request("GET /v1/cluster")).await;
        assert_eq!(records(&harness).len(), 1);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert_eq!(fs::read_to_string(old).unwrap().lines().count(), 1);
}
