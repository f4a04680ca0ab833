//! The list of past events, on both fronts and on the command line.

use anyhow::Result;
use coppice_client::api::{EventFilter, EventType, SandboxState, UpdateSandbox};
use reqwest::Method;
use serde_json::Value;

use super::cli::coppice;
use crate::{fixtures::assert_mentions, test_env::TestEnv};

cases! {
    an_expired_sandboxs_life_is_listed_with_its_reason,
}

async fn an_expired_sandboxs_life_is_listed_with_its_reason(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    t.api().pause(&guest).await?;
    guest.resume().await?;
    t.api().update_sandbox(&guest, &UpdateSandbox::default().ttl_s(1)).await?;
    guest.wait_for_state(SandboxState::Deleted).await?;

    let events = t.api().lifecycle_events(&EventFilter::default().sandbox(guest.id())).await?;
    let expected = [
        EventType::Starting,
        EventType::Running,
        EventType::Paused,
        EventType::Running,
        EventType::Updated,
        EventType::Deleted,
    ];
    assert_eq!(Vec::from_iter(events.iter().map(|event| event.kind)), expected);
    assert_eq!(events[5].reason.as_ref().map(|reason| &*reason.code), Some("ttl"));

    let listed = t.anonymous(Method::GET, &format!("/events/sandboxes/{}", guest.id()));
    let listed: Vec<Value> =
        listed.header("x-api-key", t.key()).send().await?.error_for_status()?.json().await?;
    let expected = ["killed", "updated", "resumed", "paused", "created"];
    assert_eq!(
        Vec::from_iter(listed.iter().map(|event| event["type"].clone())),
        expected.map(|name| format!("sandbox.lifecycle.{name}"))
    );
    assert_eq!(listed[0]["eventData"]["kill_reason"], "timeout");

    let args = ["events", "--since", "1h", "--sandbox", guest.id(), "--type", "sandbox.deleted"];
    let printed = coppice(t, &args).await?;
    assert_eq!(printed.lines().count(), 1, "{printed}");
    assert_mentions(&printed, "its ttl_s ran out");
    Ok(())
}
