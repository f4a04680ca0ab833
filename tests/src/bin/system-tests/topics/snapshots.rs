//! Snapshots of a running sandbox, and going back to them.

use anyhow::Result;
use coppice_client::{
    Code,
    api::{CreateSnapshot, SandboxState, SnapshotFilter},
};
use coppice_tests::{Guest, until};

use crate::{
    fixtures::{
        Adder, DROP_CACHES, MIB, MOUNT_RAM, Marks, assert_refused, assert_same, random_bytes,
    },
    test_env::TestEnv,
};

cases! {
    each_snapshot_holds_its_own_moment_while_the_source_runs_on.brief(),
    a_named_snapshot_outlives_its_sandbox_and_passes_on_its_environment,
    a_snapshot_expires,
    a_snapshot_stores_only_what_changed,
    pages_overwritten_with_zeros_come_back_as_zeros.brief(),
    a_rollback_replaces_the_history_and_says_so,
    a_rollback_revives_a_failed_sandbox,
}

async fn each_snapshot_holds_its_own_moment_while_the_source_runs_on(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    check_three_moments(t, &guest, &Adder::start(&guest, 0).await?).await
}

/// Snapshots `guest` three times as it works, and restores each. `adder` must stand at 0.
pub(super) async fn check_three_moments(t: &TestEnv, guest: &Guest, adder: &Adder) -> Result<()> {
    let mut marks = Marks::default();
    let mut moments = Vec::new();
    for count in 1..=3 {
        marks.add(guest).await?;
        adder.add(guest, 1).await?;
        moments.push((guest.snapshot().await?, marks.clone(), count));
    }
    assert_eq!(moments[2].0.parent.as_ref(), Some(&moments[1].0.id));
    assert_eq!(adder.total(guest).await?, 3);

    for (snapshot, marks, count) in &moments {
        assert!(snapshot.disk_synced && snapshot.sandbox == guest.id(), "{snapshot:?}");
        let copy = t.restore(snapshot).await?;
        assert_eq!(copy.record().await?.parent_snapshot.as_ref(), Some(&snapshot.id));
        marks.check(&copy).await?;
        assert_eq!(adder.total(&copy).await?, *count);
        t.api().delete_sandbox(&copy).await?;
    }
    Ok(())
}

async fn a_named_snapshot_outlives_its_sandbox_and_passes_on_its_environment(
    t: &TestEnv,
) -> Result<()> {
    let (api, guest) = (t.api(), t.create(&t.small().env("KEPT", "yes")).await?);
    let request = CreateSnapshot::default().name("cedar").label("stage", "cedar");
    let once = api.idempotent("one-snapshot");
    let snapshot = once.create_snapshot(&guest, &request).await?;
    assert_eq!(once.create_snapshot(&guest, &request).await?.id, snapshot.id);
    assert_refused(api.create_snapshot(&guest, &request).await, Code::NameTaken);
    api.delete_sandbox(&guest).await?;

    let listed = api.snapshots(&SnapshotFilter::default().label("stage", "cedar")).await?;
    assert_eq!(listed.iter().map(|it| &it.id).collect::<Vec<_>>(), [&snapshot.id]);
    assert_eq!(t.create(&t.copy_of("cedar")).await?.sh("echo $KEPT").await?, "yes");
    api.delete_snapshot("cedar").await?;
    assert_refused(api.snapshot(&snapshot.id).await, Code::NotFound);
    Ok(())
}

async fn a_snapshot_expires(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let snapshot = t.api().create_snapshot(&guest, &CreateSnapshot::default().ttl_s(2)).await?;
    assert!(snapshot.expires_at > Some(snapshot.created_at));
    until("it to go", async || {
        Ok(t.api().snapshot(&snapshot.id).await.is_err_and(|it| it.code() == Some(Code::NotFound)))
    })
    .await
}

async fn a_snapshot_stores_only_what_changed(t: &TestEnv) -> Result<()> {
    const WRITTEN: u64 = 12 << 20;
    let guest = t.sandbox().await?;
    guest.write("/root/data", &random_bytes(12 * MIB)).await?;
    let (busy, idle) = (guest.snapshot().await?, guest.snapshot().await?);
    // The file is on the disk and in the guest's page cache.
    assert!((WRITTEN..5 * WRITTEN).contains(&busy.uploaded_bytes), "{busy:?}");
    assert!(idle.changed_bytes < WRITTEN && idle.uploaded_bytes < WRITTEN / 2, "{idle:?}");
    Ok(())
}

async fn pages_overwritten_with_zeros_come_back_as_zeros(t: &TestEnv) -> Result<()> {
    let (guest, paths) = (t.sandbox().await?, ["/ram/data", "/root/data"]);
    let mut content = random_bytes(MIB);
    guest.sh(MOUNT_RAM).await?;
    for path in paths {
        guest.write(path, &content).await?;
    }
    // So the zeros lie over pages that are in the store.
    guest.suspend().await?;
    guest.resume().await?;
    for path in paths {
        guest.sh(&format!("dd if=/dev/zero of={path} bs=4K seek=3 count=99 conv=notrunc")).await?;
    }
    content[3 * 4096..102 * 4096].fill(0);

    let copy = t.restore(&guest.snapshot().await?).await?;
    copy.sh(DROP_CACHES).await?;
    for path in paths {
        assert_same(path, &copy.read(path).await?, &content);
    }
    Ok(())
}

async fn a_rollback_replaces_the_history_and_says_so(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let (adder, marks) = (Adder::start(&guest, 1).await?, Marks::new(&guest).await?);
    let command = guest.start("cat").await?;
    let (snapshot, old) = (guest.snapshot().await?, guest.record().await?);
    marks.clone().add(&guest).await?;
    adder.add(&guest, 10).await?;
    let old_event = api.events(&guest, &command).await?.last_event_id().to_owned();

    let new = api.rollback(&guest, &snapshot.id).await?;
    assert_eq!((&new.id, new.state), (&old.id, SandboxState::Running));
    assert_eq!((old.generation, new.generation), (1, 2));
    marks.check(&guest).await?;
    assert_eq!(adder.total(&guest).await?, 1);
    assert_refused(api.events_after(&guest, &command, &old_event).await, Code::HistoryChanged);
    Ok(())
}

async fn a_rollback_revives_a_failed_sandbox(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let marks = Marks::new(&guest).await?;
    let snapshot = guest.snapshot().await?;
    guest.vm()?.vmm()?.signal(nix::sys::signal::Signal::SIGKILL);
    guest.failure().await?;
    t.api().rollback(&guest, &snapshot.id).await?;
    marks.check(&guest).await
}
