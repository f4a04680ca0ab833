//! Any gateway can stand in for any other.

use std::fs;

use anyhow::{Context, Result};
use coppice_client::{
    Client, Code,
    api::{CreateKey, SandboxFilter, SandboxState, SnapshotFilter},
};
use coppice_mesh::Role;
use coppice_tests::until;
use futures::TryStreamExt;
use serde_json::Value;

use super::{T, retry_request};
use crate::{
    fixtures::{assert_refused, read_until},
    fleet_env::small,
};

cases! {
    on Fleet:
    streams_go_on_through_the_death_of_each_gateway_and_of_the_leader,
    tenants_are_kept_apart_and_their_calls_are_audited,
}

async fn streams_go_on_through_the_death_of_each_gateway_and_of_the_leader(t: &T) -> Result<()> {
    let api = t.api();
    let request = small().label("watched", "yes");
    let mut changes = api.changes(&request.labels).await?;
    let (guest, _unwatched) = (t.create(&request).await?, t.create(&small()).await?);
    let echo = guest.start("cat").await?;
    let mut echoes = api.events(&guest, &echo).await?;

    for node in t.all(Role::Gateway).chain([t.leader().await?]) {
        node.kill().await?;
        let keyed = api.idempotent(&node.name);
        retry_request(async || keyed.write_stdin(&guest, &echo, node.name.clone()).await).await?;
        assert_eq!(read_until(&mut echoes, &node.name).await?, node.name);
        t.ensure_running().await?;
    }

    api.pause(&guest).await?;
    api.delete_sandbox(&guest).await?;
    for state in
        [SandboxState::Starting, SandboxState::Running, SandboxState::Paused, SandboxState::Deleted]
    {
        let sandbox = changes.try_next().await?.context("the events ended")?.sandbox;
        assert_eq!((&*sandbox.id, sandbox.state), (guest.id(), state));
    }
    Ok(())
}

async fn tenants_are_kept_apart_and_their_calls_are_audited(t: &T) -> Result<()> {
    let api = t.api();
    let guest = t.create(&small().name("mine")).await?;
    let snapshot = guest.snapshot().await?;
    let key = api.create_key(&CreateKey::default().tenant("other")).await?;
    let other = Client::new(t.url(), &key.secret)?;

    for name in [guest.id(), "mine"] {
        assert_refused(other.sandbox(name).await, Code::NotFound);
        assert_refused(other.read_file(name, "/etc/hostname").await, Code::NotFound);
        assert_refused(other.delete_sandbox(name).await, Code::NotFound);
    }
    assert_refused(other.create_sandbox(&small().snapshot(&snapshot.id)).await, Code::NotFound);
    assert_eq!(other.sandboxes(&SandboxFilter::default()).await?, []);
    assert_eq!(other.snapshots(&SnapshotFilter::default()).await?, []);
    assert_refused(other.cluster().await, Code::Forbidden);
    let namesake = other.create_sandbox(&small().name("mine")).await?;
    other.delete_sandbox("mine").await?;
    guest.sh("true").await?;

    let logs = t.all(Role::Gateway).map(|it| fs::read_to_string(it.file("audit")));
    let audit = logs.collect::<Result<String, _>>()?;
    assert!(!audit.contains(&key.secret));
    let records: Vec<Value> = audit.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let has = |action: &str, target: &str, outcome: &str| {
        let theirs = records.iter().filter(|it| it["tenant"] == "other" && it["key"] == key.key.id);
        theirs
            .into_iter()
            .any(|it| it["action"] == action && it["target"] == target && it["outcome"] == outcome)
    };
    assert!(has("create_sandbox", &namesake.id, "ok"), "{audit}");
    assert!(has("delete_sandbox", guest.id(), "not_found"), "{audit}");

    api.revoke_key(&key.key.id).await?;
    let is_refused = async || {
        other.templates().await.is_err_and(|error| error.code() == Some(Code::Unauthorized))
    };
    until("both gateways to refuse it", async || Ok(is_refused().await && is_refused().await))
        .await?;
    Ok(api.delete_snapshot(&snapshot.id).await?)
}
