//! Diffs of real guests' disks, against what the guests themselves see.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_URL_SAFE};
use coppice_client::{
    Code, Paging, Source,
    api::{DiffChange, DiffEntry, DiffOptions, Snapshot},
};
use coppice_tests::Guest;

use crate::{
    fixtures::{assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    random_edits_give_the_same_diff_as_two_listings,
    many_random_edits_give_the_same_diff_as_two_listings.full(),
    a_write_to_the_device_shows_and_a_corrupt_directory_is_refused.full(),
    a_huge_directory_and_a_huge_sparse_file_are_compared.full(),
}

/// Each path under `/work`, with all that a diff compares of it.
type Listing = BTreeMap<Vec<u8>, String>;
type Changes = Vec<(Vec<u8>, DiffChange)>;

async fn random_edits_give_the_same_diff_as_two_listings(t: &TestEnv) -> Result<()> {
    check_random_edits(t, &[40]).await
}

async fn many_random_edits_give_the_same_diff_as_two_listings(t: &TestEnv) -> Result<()> {
    check_random_edits(t, &[200, 1, 3, 3, 10, 10, 30, 100]).await
}

/// Compares the snapshots around each round of edits. After one more round the guest crashes, so
/// that its last changes are only in the journal.
async fn check_random_edits(t: &TestEnv, rounds: &[u32]) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    guest.write("/dev/shm/edit.py", include_bytes!("diffs.py")).await?;
    let mut moments = vec![(edit(&guest, 0, 100).await?, guest.snapshot().await?)];
    for (seed, &edits) in (1..).zip(rounds) {
        let (listing, snapshot) = (edit(&guest, seed, edits).await?, guest.snapshot().await?);
        for (earlier, from) in &moments {
            let found = api.diff(Source::snapshot(&snapshot.id), &since(from)).await?;
            assert_eq!(changes(&found)?, compare(earlier, &listing), "seed {seed}");
        }
        moments.push((listing, snapshot));
    }

    let last = edit(&guest, 99, 30).await?;
    // The command loses its guest, so it has no result to check.
    _ = guest.run("echo c > /proc/sysrq-trigger").await;
    guest.failure().await?;
    for (earlier, from) in &moments {
        let (found, expected) = (api.diff(&guest, &since(from)).await?, compare(earlier, &last));
        assert!(!expected.is_empty());
        assert_eq!(changes(&found)?, expected, "after the crash");
    }
    let reversed = DiffOptions::default().from(guest.id()).path("/work");
    let found = api.diff(Source::snapshot(&moments[0].1.id), &reversed).await?;
    assert_eq!(changes(&found)?, compare(&last, &moments[0].0));
    Ok(())
}

async fn edit(guest: &Guest, seed: u32, edits: u32) -> Result<Listing> {
    let lines = guest.sh(&format!("python3 -BS /dev/shm/edit.py {seed} {edits}")).await?;
    let entries = lines.lines().map(|line| {
        let (path, rest) = line.split_once(' ').context("a line of the listing is cut")?;
        Ok((hex::decode(path)?, rest.to_owned()))
    });
    entries.collect()
}

fn compare(old: &Listing, new: &Listing) -> Changes {
    let mut changes = BTreeMap::from_iter(new.keys().map(|it| (it.clone(), DiffChange::Added)));
    for (path, before) in old {
        match new.get(path) {
            Some(after) if after == before => changes.remove(path),
            Some(_) => changes.insert(path.clone(), DiffChange::Modified),
            None => changes.insert(path.clone(), DiffChange::Removed),
        };
    }
    Vec::from_iter(changes)
}

fn changes(entries: &[DiffEntry]) -> Result<Changes> {
    let change = |entry: &DiffEntry| {
        let exact = entry.path_base64.as_ref().map(|it| BASE64_URL_SAFE.decode(it)).transpose()?;
        Ok((exact.unwrap_or_else(|| entry.path.clone().into()), entry.change))
    };
    entries.iter().map(change).collect()
}

fn since(snapshot: &Snapshot) -> DiffOptions {
    DiffOptions::default().from(&snapshot.id)
}

async fn a_write_to_the_device_shows_and_a_corrupt_directory_is_refused(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    guest.write("/dev/shm/raw.py", include_bytes!("diffs_raw_write.py")).await?;
    guest.sh("mkdir -p /work/broken && echo text > /work/file").await?;
    let options = since(&guest.snapshot().await?);
    let modified = [(b"/work/file".to_vec(), DiffChange::Modified)];

    guest.sh("python3 -BS /dev/shm/raw.py /work/file").await?;
    assert_eq!(changes(&api.diff(&guest, &options).await?)?, modified);

    guest.sh("python3 -BS /dev/shm/raw.py /work/broken").await?;
    let error = assert_refused(api.diff(&guest, &options).await, Code::DiskUnreadable);
    assert_mentions(&error.message, "/work/broken");
    assert_eq!(changes(&api.diff(&guest, &options.exclude("broken")).await?)?, modified);
    Ok(())
}

async fn a_huge_directory_and_a_huge_sparse_file_are_compared(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    guest.sh("mkdir -p /work/many && cd /work && touch one && truncate -s 8T sparse").await?;
    let options = since(&guest.snapshot().await?);
    // That is nearly as many links as a file can have, and as many as an emulated guest makes soon.
    let link = r#"import os; [os.link("/work/one", f"/work/many/{n:05}") for n in range(60000)]"#;
    guest.sh(&format!("python3 -BSc '{link}'")).await?;
    guest.sh("echo x | dd of=/work/sparse bs=1 seek=7T conv=notrunc").await?;

    let page = api.diff_page(&guest, &options, Paging { limit: Some(2), cursor: None }).await?;
    let paths = Vec::from_iter(page.items.iter().map(|it| it.path.as_str()));
    assert_eq!(paths, ["/work/many/00000", "/work/many/00001"]);
    assert_eq!(api.diff(&guest, &options).await?.len(), 60_001);

    let options = options.exclude("many");
    let sparse = api.diff(&guest, &options).await?;
    assert_eq!(Vec::from_iter(sparse.iter().map(|it| it.size)), [8 << 40]);
    let error = assert_refused(api.patch(&guest, &options).await.map(drop), Code::TooLarge);
    assert_mentions(&error.message, "/work/sparse");
    Ok(())
}
