//! Sandboxes are saved by default, and only when they have changed.

use anyhow::{Context, Result};
use coppice_client::api::{SandboxState, Timestamp, UpdateSandbox};
use coppice_tests::{Guest, ProxyMode, eventually, within};
use futures::TryStreamExt;
use nix::sys::signal::Signal;

use crate::{
    fixtures::{Adder, Marks},
    test_env::{TEST_S, TestEnv},
};

cases! {
    by_default_a_sandbox_is_saved_soon_after_it_falls_idle.full(),
    only_a_sandbox_that_has_worked_is_checkpointed,
    checkpoints_that_keep_failing_show_in_the_record_and_in_events.breakable().full(),
}

async fn checkpoint_after(guest: &Guest, last: Option<Timestamp>) -> Result<Option<Timestamp>> {
    let later = async || Ok(Some(guest.record().await?.last_checkpoint_at).filter(|it| *it > last));
    eventually("a checkpoint", later).await
}

async fn by_default_a_sandbox_is_saved_soon_after_it_falls_idle(t: &TestEnv) -> Result<()> {
    let mut request = t.small();
    request.checkpoint_s = None;
    let guest = t.create(&request).await?;
    assert_eq!(guest.record().await?.checkpoint_s, Some(300));
    let (adder, marks) = (Adder::start(&guest, 7).await?, Marks::new(&guest).await?);
    checkpoint_after(&guest, None).await?;

    guest.vm()?.vmm()?.signal(Signal::SIGKILL);
    let checkpoint = guest.wait_for_state(SandboxState::Failed).await?.parent_snapshot;
    t.api().rollback(&guest, &checkpoint.context("no checkpoint")?).await?;
    marks.check(&guest).await?;
    assert_eq!(adder.total(&guest).await?, 7);
    Ok(())
}

async fn only_a_sandbox_that_has_worked_is_checkpointed(t: &TestEnv) -> Result<()> {
    let often = t.small().checkpoint_s(1);
    let (busy, still) = tokio::try_join!(t.create(&often), t.create(&often))?;
    // It makes no request and writes no file, so only its CPU time shows that it works.
    busy.start("while :; do read -rt 0.2; done").await?;
    // The busy sandbox is the clock: the other has had as many chances of a checkpoint.
    let two_intervals = async || {
        let first = checkpoint_after(&busy, busy.record().await?.last_checkpoint_at).await?;
        checkpoint_after(&busy, first).await
    };
    two_intervals().await?;
    assert_eq!(still.record().await?.last_checkpoint_at, None);

    Adder::start(&still, 1).await?;
    let mut last = checkpoint_after(&still, None).await?;
    // Starting the adder may have spanned a checkpoint. After that it only waits for input.
    eventually("its checkpoints to stop", async || {
        two_intervals().await?;
        let before = std::mem::replace(&mut last, still.record().await?.last_checkpoint_at);
        Ok((before == last).then_some(()))
    })
    .await
}

async fn checkpoints_that_keep_failing_show_in_the_record_and_in_events(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let marks = Marks::new(&guest).await?;
    let mut changes = api.changes(&t.mine().labels).await?;
    let mut next_error = async || {
        let change = within(TEST_S, "an event", changes.try_next()).await??;
        anyhow::Ok(change.context("the events ended")?.sandbox.checkpoint_error)
    };

    t.proxy().set(ProxyMode::Refuse);
    api.update_sandbox(&guest, &UpdateSandbox::default().checkpoint_s(1)).await?;
    assert_eq!(next_error().await?.context("no error")?.code, "store_unavailable");
    let record = guest.record().await?;
    assert_eq!((record.state, record.checkpoint_error.is_some()), (SandboxState::Running, true));

    t.proxy().set(ProxyMode::Forward);
    assert_eq!(next_error().await?, None);
    api.update_sandbox(&guest, &UpdateSandbox::default().checkpoint_s(None)).await?;
    marks.check(&t.restore(&guest.snapshot().await?).await?).await
}
