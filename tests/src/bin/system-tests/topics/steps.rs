//! What a step holds, and that neither an outage nor a worker's death loses a page of one.

use std::{convert::Infallible, future::pending};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Code, Source,
    api::{RunCommand, Step, StepState},
};
use coppice_tests::{Guest, ProxyMode, eventually, host, retry_request, until};
use nix::sys::signal::Signal;

use super::undo::saved_steps;
use crate::{
    fixtures::{Adder, Marks, assert_refused},
    test_env::{TestEnv, catch_panic_and_hang},
};

cases! {
    an_undo_keeps_earlier_uploads_and_brings_back_a_background_command.brief(),
    overlapping_repeated_and_refused_commands,
    what_a_process_writes_between_steps_belongs_to_neither.full(),
    steps_go_on_across_a_pause_a_snapshot_and_a_suspend.full(),
    steps_go_on_in_a_standby_vm.isolated().full(),
    commands_run_without_a_bucket_and_the_queue_stays_bounded.breakable().full(),
    a_worker_killed_during_steps_loses_no_page.breakable().full(),
}

/// How many captures a worker queues for one sandbox.
const QUEUED_CAPTURES: usize = 32;

async fn recorded(t: &TestEnv) -> Result<Guest> {
    t.create(&t.small().timeline(100)).await
}

/// Waits until the steps are in these states.
async fn steps_in(guest: &Guest, states: &[StepState]) -> Result<Vec<Step>> {
    eventually(&format!("the steps to be {states:?}"), async || {
        let steps = guest.api().timeline(guest).await?;
        let is_settled = |step: &Step| step.state != StepState::Running || step.before.is_some();
        let found = steps.iter().map(|step| &step.state).eq(states) && steps.iter().all(is_settled);
        Ok(found.then_some(steps))
    })
    .await
}

/// Which of these files in `/root` the snapshot has.
async fn files(guest: &Guest, snapshot: &Option<String>, names: &str) -> Result<String> {
    let snapshot = Source::snapshot(snapshot.clone().context("a snapshot is missing")?);
    let mut found = Vec::new();
    for name in names.split(' ') {
        match guest.api().read_file(&snapshot, format!("/root/{name}").as_str()).await {
            Err(error) if error.code() == Some(Code::NotFound) => {}
            outcome => found.push(outcome.map(|_| name)?),
        }
    }
    Ok(found.join(" "))
}

async fn an_undo_keeps_earlier_uploads_and_brings_back_a_background_command(
    t: &TestEnv,
) -> Result<()> {
    use StepState::{Running, Saved};
    let guest = recorded(t).await?;
    let adder = Adder::start(&guest, 1).await?;
    guest.sh("touch /root/first").await?;
    guest.write("/root/upload", b"kept").await?;
    guest.write("/dev/shm/upload", b"kept too").await?;
    adder.add(&guest, 2).await?;
    guest.sh("rm /root/upload /dev/shm/upload").await?;

    let steps = steps_in(&guest, &[Running, Saved, Saved]).await?;
    assert_eq!(steps[1].text, "touch /root/first");
    assert_eq!(files(&guest, &steps[1].snapshot, "first upload").await?, "first");
    assert_eq!(files(&guest, &steps[2].before, "first upload").await?, "first upload");

    adder.add(&guest, 100).await?;
    t.api().undo(&guest, 1).await?;
    assert_eq!(guest.read("/root/upload").await?, b"kept");
    assert_eq!(guest.read("/dev/shm/upload").await?, b"kept too");
    assert_eq!(adder.total(&guest).await?, 3);
    // The new VM's worker sees the end of a command that the old one began.
    assert_eq!(steps_in(&guest, &[Saved; 3]).await?[0].exit_code, Some(0));
    Ok(())
}

async fn overlapping_repeated_and_refused_commands(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), recorded(t).await?);
    let outer = guest.start("touch /root/a; read -r; touch /root/c; exit 3").await?;
    until("its first file", async || Ok(guest.read("/root/a").await.is_ok())).await?;
    let (keyed, inner) = (api.idempotent("once"), RunCommand::shell("touch /root/b"));
    for _ in 0..2 {
        keyed.run(&guest, &inner).await?;
    }
    assert!(api.run(&guest, &RunCommand::shell("true").user("nobody-at-all")).await.is_err());
    api.close_stdin(&guest, &outer).await?;

    let steps = steps_in(&guest, &[StepState::Saved; 2]).await?;
    assert_eq!((&steps[0].command, steps[0].exit_code), (&outer, Some(3)));
    let moments = [&steps[0].before, &steps[1].before, &steps[1].snapshot, &steps[0].snapshot];
    for (moment, expected) in moments.into_iter().zip(["", "a", "a b", "a b c"]) {
        assert_eq!(files(&guest, moment, "a b c").await?, expected);
    }
    Ok(())
}

async fn what_a_process_writes_between_steps_belongs_to_neither(t: &TestEnv) -> Result<()> {
    let guest = recorded(t).await?;
    // The worker trusts a capture for a second, so the process must write later than that. It
    // counts its own time, which a slow capture cannot use up.
    let write_later = "for _ in {1..30}; do sleep 0.1; done; touch /root/late";
    guest.sh(&format!("setsid bash -c '{write_later}' > /dev/null 2>&1 &")).await?;
    until("the process to write", async || Ok(guest.read("/root/late").await.is_ok())).await?;
    guest.sh("true").await?;

    let steps = saved_steps(&guest).await?;
    assert_eq!(files(&guest, &steps[0].snapshot, "late").await?, "");
    assert_eq!(files(&guest, &steps[1].before, "late").await?, "late");
    Ok(())
}

async fn steps_go_on_across_a_pause_a_snapshot_and_a_suspend(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), recorded(t).await?);
    let (adder, mut marks) = (Adder::start(&guest, 5).await?, Marks::new(&guest).await?);
    // The pause lists this file's blocks as free, and the next mark may take them.
    guest.sh("head -c 16M /dev/urandom > /root/big; sync; rm /root/big").await?;
    api.pause(&guest).await?;
    guest.resume().await?;
    marks.add(&guest).await?;
    let (snapshot, at_snapshot) = (guest.snapshot().await?, marks.clone());
    marks.add(&guest).await?;
    guest.suspend().await?;
    let steps = api.timeline(&guest).await?;
    assert!(steps[1..].iter().all(|step| step.state == StepState::Saved), "{steps:#?}");

    guest.resume().await?;
    marks.check(&guest).await?;
    assert_eq!(adder.total(&guest).await?, 5);
    saved_steps(&guest).await?;
    at_snapshot.check(&t.restore(&snapshot).await?).await
}

async fn steps_go_on_in_a_standby_vm(t: &TestEnv) -> Result<()> {
    t.restart_with_standby(3600).await?;
    let test = async {
        let guest = recorded(t).await?;
        let (mut marks, vmm) = (Marks::new(&guest).await?, guest.vm()?.vmm()?);
        for _ in 0..2 {
            guest.suspend().await?;
            guest.resume().await?;
            ensure!(guest.vm()?.vmm()? == vmm, "its VM was not kept on standby");
            marks.add(&guest).await?;
        }
        marks.check(&copy_of_last_step(t, &guest).await?).await
    };
    let outcome = catch_panic_and_hang(test).await;
    outcome.and(t.restart_with_standby(0).await)
}

/// Only a restore shows that a step's snapshot is whole.
async fn copy_of_last_step(t: &TestEnv, guest: &Guest) -> Result<Guest> {
    let last_snapshot =
        async || Ok(t.api().timeline(guest).await?.pop().and_then(|it| it.snapshot));
    let snapshot = eventually("the last step's snapshot", last_snapshot).await?;
    t.create(&t.copy_of(&snapshot)).await
}

async fn commands_run_without_a_bucket_and_the_queue_stays_bounded(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), recorded(t).await?);
    let mut marks = Marks::new(&guest).await?;
    let earlier = saved_steps(&guest).await?.len();

    t.proxy().set(ProxyMode::StallWrites);
    marks.add(&guest).await?;
    for number in 0..QUEUED_CAPTURES + 2 {
        guest.sh(&format!("echo {number} > /root/count")).await?;
    }
    let steps = api.timeline(&guest).await?;
    assert_eq!(steps.len(), earlier + QUEUED_CAPTURES + 3);
    assert!(steps[earlier..].iter().all(|step| step.state == StepState::Unsaved), "{steps:#?}");
    let layers = || Ok::<_, anyhow::Error>(host::entries(&guest.vm()?.dir.join("memory")).len());
    assert_eq!(layers()?, QUEUED_CAPTURES);

    t.proxy().set(ProxyMode::Forward);
    marks.check(&copy_of_last_step(t, &guest).await?).await?;
    until("the local copies to go", async || Ok(layers()? == 0)).await?;
    let steps = api.timeline(&guest).await?;
    let saved = steps[earlier..].iter().take_while(|step| step.state == StepState::Saved).count();
    // The mark's upload took one of the captures.
    assert_eq!(saved, QUEUED_CAPTURES - 1);

    assert_refused(api.undo(&guest, 1).await, Code::StepUnsaved);
    assert_eq!(guest.read("/root/count").await?, format!("{}\n", QUEUED_CAPTURES + 1).as_bytes());
    api.undo(&guest, u32::try_from(steps.len() - earlier - 2)?).await?;
    assert_eq!(guest.read("/root/count").await?, b"0\n");
    marks.check(&guest).await
}

async fn a_worker_killed_during_steps_loses_no_page(t: &TestEnv) -> Result<()> {
    let guest = recorded(t).await?;
    let (mut marks, dir) = (Marks::default(), guest.vm()?.dir);
    // `paused` and `saving` exist during a capture. `memory` is always there, so that kill comes
    // while the last capture is moved, uploaded or committed.
    for (marker, bucket) in [
        ("paused", ProxyMode::Forward),
        ("saving", ProxyMode::Forward),
        ("saving", ProxyMode::StallWriteResponses),
        ("memory", ProxyMode::StallWriteResponses),
        ("memory", ProxyMode::Forward),
    ] {
        t.proxy().set(bucket);
        marks.add(&guest).await?;
        marks.add(&guest).await?;
        let (worker, marker) = (t.process()?, dir.join(marker));
        let commands = async {
            while guest.run("true").await.is_ok() {}
            pending::<Infallible>().await
        };
        let kill = async {
            while !marker.exists() {
                tokio::task::yield_now().await;
            }
            // A capture is shorter than the preparations for a kill.
            worker.signal(Signal::SIGSTOP);
            t.kill().await
        };
        tokio::select! {
            killed = kill => killed?,
            never = commands => match never {},
        }
        t.proxy().set(ProxyMode::Forward);
        t.ensure_running().await?;

        retry_request(async || guest.run("echo after the kill").await).await?;
        let copy = copy_of_last_step(t, &guest).await?;
        marks.check(&copy).await.with_context(|| format!("{marker:?}, {bucket:?}"))?;
        t.api().delete_sandbox(&copy).await?;
    }
    assert_eq!(t.api().verify().await?.faults, []);
    let steps = t.api().timeline(&guest).await?;
    assert!(steps.iter().any(|step| step.state == StepState::Unsaved), "{steps:#?}");
    Ok(())
}
