//! The timers that suspend, checkpoint and delete sandboxes.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use coppice_client::{
    Code,
    api::{OnTtl, RunCommand, SandboxState, SnapshotFilter, SnapshotKind, UpdateSandbox},
};
use coppice_tests::{Guest, until};

use crate::{
    fixtures::{Adder, Marks, assert_refused},
    test_env::TestEnv,
};

cases! {
    a_ttl_deletes_a_sandbox_unless_it_is_lifted,
    a_ttl_can_suspend_and_a_request_then_wakes,
    only_an_idle_sandbox_is_suspended_for_idleness,
    retention_deletes_a_sandbox_that_stays_suspended,
    checkpoints_recur_and_replace_each_other,
}

/// Timers are set once a test is ready for them, so that a slow machine cannot lose the race.
async fn set(t: &TestEnv, guest: &Guest, timers: UpdateSandbox) -> Result<()> {
    t.api().update_sandbox(guest, &timers).await.map(drop).context("setting timers")
}

async fn a_ttl_deletes_a_sandbox_unless_it_is_lifted(t: &TestEnv) -> Result<()> {
    let (doomed, spared) = (t.create(&t.small().ttl_s(3600)).await?, t.sandbox().await?);
    assert!(doomed.record().await?.expires_at.is_some());
    set(t, &spared, UpdateSandbox::default().ttl_s(3)).await?;
    set(t, &spared, UpdateSandbox::default().ttl_s(None)).await?;
    // One second less than the TTL, since timestamps are rounded.
    let earliest = SystemTime::now() + Duration::from_secs(3);
    let record = t.api().update_sandbox(&doomed, &UpdateSandbox::default().ttl_s(4)).await?;

    assert!(doomed.wait_for_state(SandboxState::Deleted).await?.reason.is_some());
    let expiry = SystemTime::from(record.expires_at.context("it never expires")?);
    assert!((earliest..=SystemTime::now()).contains(&expiry), "{expiry:?}");
    doomed.wait_released().await?;
    let spared = spared.record().await?;
    assert_eq!((spared.state, spared.expires_at), (SandboxState::Running, None));
    Ok(())
}

async fn a_ttl_can_suspend_and_a_request_then_wakes(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let adder = Adder::start(&guest, 3).await?;
    set(t, &guest, UpdateSandbox::default().ttl_s(1).on_ttl(OnTtl::Suspend)).await?;
    assert_eq!(guest.wait_for_state(SandboxState::Suspended).await?.expires_at, None);
    set(t, &guest, UpdateSandbox::default().ttl_s(3600)).await?;
    assert_eq!(adder.total(&guest).await?, 3);
    assert!(guest.record().await?.expires_at.is_some());
    Ok(())
}

async fn only_an_idle_sandbox_is_suspended_for_idleness(t: &TestEnv) -> Result<()> {
    let (busy, idle) = (t.sandbox().await?, t.sandbox().await?);
    let work = busy.start("cat").await?;
    t.api().start(&idle, &RunCommand::argv(["sleep", "30000"]).keep_awake(false)).await?;
    set(t, &busy, UpdateSandbox::default().idle_suspend_s(1).auto_resume(false)).await?;
    set(t, &idle, UpdateSandbox::default().idle_suspend_s(3)).await?;

    idle.wait_for_state(SandboxState::Suspended).await?;
    assert_eq!(busy.record().await?.state, SandboxState::Running);
    idle.sh("pgrep -x sleep").await?;

    t.api().close_stdin(&busy, &work).await?;
    busy.wait_for_state(SandboxState::Suspended).await?;
    assert_refused(busy.run("true").await, Code::SandboxSuspended);
    Ok(())
}

async fn retention_deletes_a_sandbox_that_stays_suspended(t: &TestEnv) -> Result<()> {
    let guest = t.create(&t.small().retain_s(2)).await?;
    guest.suspend().await?;
    assert!(guest.wait_for_state(SandboxState::Deleted).await?.reason.is_some());
    Ok(())
}

async fn checkpoints_recur_and_replace_each_other(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let mut marks = Marks::default();
    set(t, &guest, UpdateSandbox::default().checkpoint_s(2)).await?;
    for _ in 0..3 {
        let last = guest.record().await?.last_checkpoint_at;
        marks.add(&guest).await?;
        until("a checkpoint", async || Ok(guest.record().await?.last_checkpoint_at > last)).await?;
    }
    let kept = api.snapshots(&SnapshotFilter::default().sandbox(guest.id())).await?;
    assert_eq!(kept.iter().map(|it| it.kind).collect::<Vec<_>>(), [SnapshotKind::Checkpoint]);

    set(t, &guest, UpdateSandbox::default().checkpoint_s(None)).await?;
    guest.suspend().await?;
    guest.resume().await?;
    marks.check(&guest).await
}
