//! Collection frees only what is unused, and verification finds what is damaged.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use coppice_client::api::{BranchSandbox, SandboxFilter};
use coppice_tests::{Dev, host, until};

use crate::{
    fixtures::{DROP_CACHES, MIB, Marks, random_bytes},
    test_env::{PREFIX, TestEnv},
};

cases! {
    branches_restore_whole_after_their_parent_is_collected.alone(),
    what_is_deleted_leaves_the_store.alone(),
    a_running_sandbox_lets_go_of_its_snapshot_before_last.alone(),
    verify_finds_a_missing_short_or_altered_chunk.alone(),
    a_new_data_folder_is_refused_a_bucket_in_use.breakable(),
}

/// Collects until nothing that is unused now is left.
pub async fn collect_fully(t: &TestEnv) -> Result<()> {
    until("the store to hold only live chunks", async || {
        let live = t.api().collect().await?.live_objects;
        Ok(chunks(t).len() as u64 == live)
    })
    .await
}

fn chunks(t: &TestEnv) -> Vec<PathBuf> {
    host::files_under(&t.path("store/chunks"))
}

async fn branches_restore_whole_after_their_parent_is_collected(t: &TestEnv) -> Result<()> {
    let (api, parent) = (t.api(), t.sandbox().await?);
    let mut marks = Marks::new(&parent).await?;
    let snapshot = parent.snapshot().await?;
    marks.add(&parent).await?;
    let branches = api.branch(&parent, &BranchSandbox::default().count(2)).await?.items;
    let (running, suspended) = (t.guest(&branches[0].id), t.guest(&branches[1].id));
    suspended.suspend().await?;

    api.delete_sandbox(&parent).await?;
    api.delete_snapshot(&snapshot.id).await?;
    collect_fully(t).await?;
    // Caches could hide a lost chunk from the guests, but not from this.
    assert_eq!(api.verify().await?.faults, []);
    running.suspend().await?;
    for branch in [running, suspended] {
        branch.resume().await?;
        marks.check(&branch).await?;
    }
    Ok(())
}

async fn what_is_deleted_leaves_the_store(t: &TestEnv) -> Result<()> {
    t.delete_snapshots().await?;
    collect_fully(t).await?;
    let before = host::bytes_under(&t.path("store"));
    let guest = t.sandbox().await?;
    guest.write("/root/data", &random_bytes(4 * MIB)).await?;
    guest.snapshot().await?;
    guest.suspend().await?;
    assert!(host::bytes_under(&t.path("store")) > before + (4 << 20));

    t.delete_all(&SandboxFilter::default()).await?;
    t.delete_snapshots().await?;
    until("the store to shrink back", async || {
        t.api().collect().await?;
        Ok(host::bytes_under(&t.path("store")) < before + (1 << 20))
    })
    .await
}

async fn a_running_sandbox_lets_go_of_its_snapshot_before_last(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let (marks, earlier) = (Marks::new(&guest).await?, chunks(t));
    guest.write("/root/data", &random_bytes(24 * MIB)).await?;
    guest.sh(DROP_CACHES).await?;
    let full = guest.snapshot().await?;
    let mut added = chunks(t);
    added.retain(|chunk| !earlier.contains(chunk));
    let stored = || added.iter().map(|chunk| host::bytes_under(chunk)).sum::<u64>();
    let before = stored();

    guest.sh("dd if=/dev/zero of=/root/data bs=1M count=24 conv=notrunc,fsync").await?;
    guest.snapshot().await?;
    t.api().delete_snapshot(&full.id).await?;
    // The file's first and last chunks hold other pages too.
    until("the file's chunks to be collected", async || {
        t.api().collect().await?;
        Ok(stored() + (7 << 20) < before)
    })
    .await?;
    assert_eq!(t.api().verify().await?.faults, []);
    marks.check(&guest).await
}

async fn verify_finds_a_missing_short_or_altered_chunk(t: &TestEnv) -> Result<()> {
    let (guest, old) = (t.sandbox().await?, chunks(t));
    guest.write("/root/data", &random_bytes(2 * MIB)).await?;
    let snapshot = guest.snapshot().await?;
    t.api().delete_sandbox(&guest).await?;
    let new = chunks(t).into_iter().filter(|chunk| !old.contains(chunk));
    let chunk = new.max_by_key(|chunk| host::bytes_under(chunk)).context("no new chunk")?;
    let whole = fs::read(&chunk)?;
    let mut altered = whole.clone();
    altered[whole.len() / 2] ^= 1;

    for damaged in [None, Some(&whole[..whole.len() / 2]), Some(&altered[..])] {
        match damaged {
            Some(content) => fs::write(&chunk, content)?,
            None => fs::remove_file(&chunk)?,
        }
        let faults = t.api().verify().await?.faults;
        assert!(faults.iter().any(|fault| fault.subject == snapshot.id), "{faults:?}");
    }
    assert!(!t.cli(&["cluster", "verify"]).output().await?.status.success());
    fs::write(&chunk, whole)?;
    assert_eq!(t.api().verify().await?.faults, []);
    Ok(())
}

async fn a_new_data_folder_is_refused_a_bucket_in_use(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let marks = Marks::new(&guest).await?;
    guest.suspend().await?;

    let intruder = Dev::start(t.s3().dev_options(PREFIX).flag("--collect-grace-s", 1)).await;
    let refusal = format!("{:#}", intruder.err().context("a second cluster took the bucket")?);
    assert!(refusal.contains("dev ended") && refusal.contains("belongs to cluster"), "{refusal}");
    assert_eq!(t.api().verify().await?.faults, []);
    guest.resume().await?;
    marks.check(&guest).await
}
