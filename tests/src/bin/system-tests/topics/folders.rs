//! Looking into a sandbox: its directories, their changes, and its figures.

use anyhow::{Context, Result};
use coppice_client::{
    Code, FileChanges,
    api::{BranchSandbox, EntryKind, FileChangeKind, GuestPath, MoveFile},
};
use coppice_tests::until;
use futures::TryStreamExt;

use crate::{
    fixtures::{assert_mentions, assert_refused, assert_same, random_bytes},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    files_are_described_listed_moved_and_read_in_part,
    a_watch_misses_nothing_across_a_suspend_and_a_branch,
    metrics_follow_what_the_guest_does,
}

async fn files_are_described_listed_moved_and_read_in_part(t: &TestEnv) -> Result<()> {
    let (api, guest, content) = (t.api(), t.sandbox().await?, random_bytes(300_000));
    let made = api.make_folder(&guest, GuestPath::new("/srv/a/b").user("nobody")).await?;
    assert_eq!((made.kind, &*made.owner, &*made.mode), (EntryKind::Folder, "nobody", "755"));
    guest.write("/tmp/noise", &content).await?;
    api.move_file(&guest, &MoveFile::new("/tmp/noise", "/srv/a/c d")).await?;
    assert_refused(api.stat(&guest, "/tmp/noise").await, Code::NotFound);
    let far = api.move_file(&guest, &MoveFile::new("/srv/a", "/dev/shm/a")).await;
    assert_mentions(&assert_refused(far, Code::InvalidRequest).message, "another filesystem");

    guest.sh("ln -s a /srv/link; mkdir /tmp/many; cd /tmp/many; seq 1500 | xargs touch").await?;
    let listed = api.list_folder(&guest, "/srv", 2).await?;
    assert_eq!(listed.iter().map(|it| &it.name).collect::<Vec<_>>(), ["a", "b", "c d", "link"]);
    assert_eq!((listed[2].size_bytes, listed[3].target_kind), (300_000, Some(EntryKind::Folder)));
    assert_eq!(api.list_folder(&guest, "/tmp/many", 1).await?.len(), 1500);

    let range = async |path, offset| api.read_range(&guest, path, offset, Some(200_000)).await;
    assert_same("the range", &range("/srv/a/c d", 7).await?.bytes().await?, &content[7..200_007]);
    assert!(range("/proc/version", 6).await?.bytes().await?.starts_with(b"version"));
    assert_refused(range("/srv/a/c d", 300_000).await, Code::RangeNotSatisfiable);

    let table = t.cli(&["file", "ls", &guest, "/srv"]).output().await?.stdout;
    assert_mentions(&String::from_utf8(table)?, "/srv/link -> a");
    Ok(())
}

async fn next_created(changes: &mut FileChanges) -> Result<String> {
    loop {
        let change = changes.try_next().await?.context("the watch ended")?;
        if change.kind == FileChangeKind::Created {
            return Ok(change.path);
        }
    }
}

async fn a_watch_misses_nothing_across_a_suspend_and_a_branch(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let mut changes = api.watch(&guest, "/srv", true).await?;
    guest.write("/srv/uploaded", b"1").await?;
    assert_eq!(next_created(&mut changes).await?, "uploaded");
    let seen = changes.last_event_id().to_owned();
    drop(changes);

    guest.sh("mkdir /srv/unseen").await?;
    guest.suspend().await?;
    guest.resume().await?;
    let copy = t.guest(&api.branch(&guest, &BranchSandbox::default()).await?.items[0].id);
    for sandbox in [guest, copy] {
        sandbox.sh("touch /srv/unseen/$(hostname)").await?;
        let mut changes = api.watch_after(&sandbox, "/srv", &seen).await?;
        assert_eq!(next_created(&mut changes).await?, "unseen");
        assert_eq!(next_created(&mut changes).await?, format!("unseen/{}", sandbox.id()));
    }
    Ok(())
}

async fn metrics_follow_what_the_guest_does(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let before = api.metrics(&guest).await?;
    assert_eq!((before.vcpus, guest.record().await?.vcpus), (1, 1));
    assert!((MEMORY_MIB / 2..MEMORY_MIB).contains(&(before.memory_bytes >> 20).try_into()?));

    guest.sh("fallocate -l 64M /tmp/disk; head -c 16M /dev/zero >/dev/shm/memory").await?;
    let after = api.metrics(&guest).await?;
    assert!(after.disk_used_bytes >= before.disk_used_bytes + (64 << 20), "{before:?} {after:?}");
    assert!(
        after.memory_used_bytes >= before.memory_used_bytes + (8 << 20),
        "{before:?} {after:?}"
    );
    guest.start("while :; do :; done").await?;
    until("a busy CPU", async || Ok(api.metrics(&guest).await?.cpu_percent > 50.0)).await?;
    let is_busy = async || {
        Ok(api.metric_series(&guest, None).await?.pop().is_some_and(|it| it.cpu_percent > 10.0))
    };
    until("the host to measure it", is_busy).await?;
    Ok(())
}
