//! Undo and its reversal, keeping and expiry of steps, and what a delete leaves of them.

use anyhow::{Context, Result};
use coppice_client::{
    Code,
    api::{
        BranchSandbox, CreateSnapshot, SandboxState, SnapshotFilter, Step, StepState, UpdateSandbox,
    },
};
use coppice_tests::{Guest, host, until};
use nix::sys::signal::Signal;

use super::collection::collect_fully;
use crate::{
    fixtures::{MIB, assert_refused, random_bytes},
    test_env::TestEnv,
};

cases! {
    undo_takes_back_the_last_command_and_a_rollback_reverses_it,
    undo_works_on_a_paused_suspended_or_failed_sandbox.full(),
    a_named_step_outlives_its_expiry_and_its_sandbox,
    collection_leaves_kept_steps_restorable_and_frees_expired_ones.alone().full(),
    history_s_keeps_the_steps_and_the_last_disk.full(),
}

/// Writes a word to the disk and to memory.
pub async fn set(guest: &Guest, word: &str) -> Result<()> {
    guest.sh(&format!("printf {word} | tee /root/word > /dev/shm/word")).await.map(drop)
}

/// Reads the word back without a command, which would be a step.
pub async fn get(guest: &Guest) -> Result<String> {
    let on_disk = guest.read("/root/word").await?;
    assert_eq!(guest.read("/dev/shm/word").await?, on_disk);
    Ok(String::from_utf8(on_disk)?)
}

pub async fn saved_steps(guest: &Guest) -> Result<Vec<Step>> {
    let steps = async || guest.api().timeline(guest).await;
    until("every step to be saved", async || {
        Ok(steps().await?.iter().all(|step| step.state == StepState::Saved))
    })
    .await?;
    Ok(steps().await?)
}

fn after(step: &Step) -> Result<&str> {
    step.snapshot.as_deref().context("the step has no snapshot")
}

async fn undone(guest: &Guest) -> Result<Vec<bool>> {
    Ok(guest.api().timeline(guest).await?.iter().map(|step| step.undone).collect())
}

async fn undo_takes_back_the_last_command_and_a_rollback_reverses_it(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().timeline(10)).await?);
    set(&guest, "good").await?;
    let pid = guest.sh("setsid sleep 9999 > /dev/null 2>&1 & echo $!").await?;
    let is_alive = async || guest.read(&format!("/proc/{pid}/comm")).await.is_ok();
    guest.sh(&format!("kill -9 {pid}; rm /root/word /dev/shm/word")).await?;

    // The last step is unlikely to be saved yet.
    let sandbox = api.undo(&guest, 1).await?;
    assert_eq!((sandbox.state, sandbox.generation), (SandboxState::Running, 2));
    assert_eq!(get(&guest).await?, "good");
    assert!(is_alive().await);
    assert_eq!(undone(&guest).await?, [false, false, true]);

    assert_refused(api.undo(&guest, 3).await, Code::Conflict);
    assert_eq!(get(&guest).await?, "good");

    api.rollback(&guest, &sandbox.last_undo.context("no undo is on record")?.snapshot).await?;
    assert_refused(api.read_file(&guest, "/root/word").await, Code::NotFound);
    assert_eq!(undone(&guest).await?, [false; 3]);
    Ok(())
}

async fn undo_works_on_a_paused_suspended_or_failed_sandbox(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().timeline(10)).await?);
    for word in ["one", "two", "three", "four"] {
        set(&guest, word).await?;
    }
    api.pause(&guest).await?;
    api.undo(&guest, 1).await?;
    assert_eq!(get(&guest).await?, "three");

    guest.suspend().await?;
    api.undo(&guest, 1).await?;
    assert_eq!(get(&guest).await?, "two");

    guest.vm()?.vmm()?.signal(Signal::SIGKILL);
    guest.failure().await?;
    api.undo(&guest, 1).await?;
    assert_eq!(get(&guest).await?, "one");
    Ok(())
}

async fn a_named_step_outlives_its_expiry_and_its_sandbox(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().timeline(1)).await?);
    set(&guest, "kept").await?;
    let first = saved_steps(&guest).await?.remove(0);
    let name = format!("step-of-{}", guest.id());
    let kept = api.keep_snapshot(after(&first)?, &CreateSnapshot::default().name(&name)).await?;

    set(&guest, "later").await?;
    assert!(matches!(&saved_steps(&guest).await?[..], [only] if only.number > first.number));
    assert_refused(api.snapshot(&first.before.context("it is unsaved")?).await, Code::NotFound);
    api.delete_sandbox(&guest).await?;
    let listed = api.snapshots(&SnapshotFilter::default().sandbox(guest.id())).await?;
    assert_eq!(Vec::from_iter(listed.iter().map(|it| &it.id)), [&kept.id]);
    assert_eq!(get(&t.create(&t.copy_of(&name)).await?).await?, "kept");
    Ok(api.delete_snapshot(&name).await?)
}

async fn collection_leaves_kept_steps_restorable_and_frees_expired_ones(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().timeline(3)).await?);
    let stored = || host::bytes_under(&t.path("store"));
    guest.write("/root/data", &random_bytes(24 * MIB)).await?;
    guest.sh("sync").await?;
    guest.sh("dd if=/dev/zero of=/root/data bs=1M count=24 conv=notrunc,fsync").await?;
    saved_steps(&guest).await?;
    collect_fully(t).await?;
    let with_data = stored();

    let words = ["one", "two", "three"];
    for word in words {
        set(&guest, word).await?;
    }
    let steps = saved_steps(&guest).await?;
    // The file's first and last chunks hold other pages too.
    until("the expired steps' chunks to be collected", async || {
        api.collect().await?;
        Ok(stored() + (4 << 20) < with_data)
    })
    .await?;
    assert_eq!(api.verify().await?.faults, []);
    assert_eq!(steps.len(), words.len());
    for (step, word) in steps.iter().zip(words) {
        let branch = api.branch(&guest, &BranchSandbox::default().snapshot(after(step)?)).await?;
        assert_eq!(get(&t.guest(&branch.items[0].id)).await?, word);
    }
    Ok(())
}

async fn history_s_keeps_the_steps_and_the_last_disk(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().timeline(5).history_s(3600)).await?);
    set(&guest, "step").await?;
    guest.write("/root/word", b"last").await?;
    api.delete_sandbox(&guest).await?;
    guest.wait_released().await?;

    let deleted = guest.record().await?;
    assert!(deleted.state == SandboxState::Deleted && deleted.history_until.is_some());
    let last_disk = deleted.parent_snapshot.context("it has no last disk")?;
    let revived = t.create(&t.copy_of(&last_disk).disk_only(true)).await?;
    assert_eq!(revived.read("/root/word").await?, b"last");
    let step = saved_steps(&guest).await?.remove(0);
    assert_eq!(get(&t.create(&t.copy_of(after(&step)?)).await?).await?, "step");

    api.update_sandbox(&guest, &UpdateSandbox::default().history_s(None)).await?;
    assert_refused(api.timeline(&guest).await, Code::NotFound);
    Ok(())
}
