//! Saving a session, and carrying on from it.

use coppice_proto::volumes::{ROOT_INODE, Request};
use coppice_volume::{Coordinator, Errno, Origin, SavedSession, testing::MemoryVolume};
use futures::FutureExt;

use crate::fixture::{FILE, Mount, collect};

#[tokio::test(start_paused = true)]
async fn half_written_and_unlinked_files_carry_on_after_a_suspend() {
    let volume = MemoryVolume::new();
    let mount = Mount::new(&volume).await;
    mount.put("gone", "unlinked").await;
    let (gone, mut half) = (mount.file("gone").await, mount.file("half").await);
    mount.delete("gone").await.unwrap();
    mount.write(&mut half, 0, "before".into()).await.unwrap();
    let saved = mount.save().await;
    drop(mount);
    collect(&volume, &[], vec![saved.handles.clone()]).await;

    let mount = Mount::restored(&volume, &saved, Origin::Continued).await;
    assert_eq!(mount.read_all(&gone).await.unwrap(), "unlinked");
    assert_eq!(mount.get("half").await, "");
    mount.write(&mut half, 6, " and after".into()).await.unwrap();
    mount.publish(&half).await.unwrap();
    assert_eq!(mount.get("half").await, "before and after");
}

#[tokio::test(start_paused = true)]
async fn a_restored_guest_cannot_replace_what_was_written_after_its_snapshot() {
    let volume = MemoryVolume::new();
    let source = Mount::new(&volume).await;
    let mut file = source.file("f").await;
    source.write(&mut file, 0, "old".into()).await.unwrap();
    let (saved, mut inherited) = (source.save().await, file);

    // This branch publishes first, but commits second.
    let early = Mount::restored(&volume, &saved, Origin::Restored).await;
    early.publish(&inherited).await.unwrap();
    source.write(&mut file, 0, "new".into()).await.unwrap();
    source.publish(&file).await.unwrap();
    source.sync().await.unwrap();
    assert_eq!(early.sync().await, Err(Errno::ESTALE));

    let late = Mount::restored(&volume, &saved, Origin::Restored).await;
    assert_eq!(late.write(&mut inherited, 3, "er".into()).await, Err(Errno::ESTALE));
    assert_eq!(late.publish(&inherited).await, Err(Errno::ESTALE));
    assert_eq!(late.read_all(&inherited).await.unwrap(), "old");
    assert_eq!(late.get("f").await, "new");

    // A copy of the volume as of the snapshot has nothing newer, so there the file carries on.
    let copy = MemoryVolume { head: MemoryVolume::new().head, ..volume };
    copy.head.set_root(saved.root.clone());
    let branch = Mount::restored(&copy, &saved, Origin::Restored).await;
    branch.write(&mut inherited, 3, "er".into()).await.unwrap();
    branch.publish(&inherited).await.unwrap();
    branch.sync().await.unwrap();
    assert_eq!((branch.get("f").await, source.get("f").await), ("older".into(), "new".into()));
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_only_handles_that_lost_nothing_work() {
    let volume = MemoryVolume::new();
    let mount = Mount::new(&volume).await;
    mount.put("clean", "data").await;
    let (clean, mut dirty) = (mount.file("clean").await, mount.file("dirty").await);
    mount.sync().await.unwrap();
    mount.write(&mut dirty, 0, "lost".into()).await.unwrap();
    drop(mount);

    let mount = Mount::from(volume.restore(None, Origin::Lost).await);
    assert_eq!(mount.read_all(&clean).await.unwrap(), "data");
    assert_eq!(mount.publish(&dirty).await, Err(Errno::ESTALE));
}

#[tokio::test(start_paused = true)]
async fn a_frozen_session_serves_reads_and_holds_changes_and_a_clean_one_saves_for_free() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    mount.put("f", "data").await;
    let file = mount.file("f").await;
    let frozen = mount.session().freeze().await;
    let saved = frozen.save().await.unwrap();
    assert_eq!(mount.read_all(&file).await.unwrap(), "data");
    assert!(mount.make("g", FILE).now_or_never().is_none());
    assert!(mount.close(file).now_or_never().is_none());
    drop(frozen);

    let stats = mount.session().backend().stats();
    assert_eq!(mount.save().await, saved);
    assert_eq!(mount.session().backend().stats(), stats);
    assert_eq!(mount.names(ROOT_INODE).await, ["f"]);
}

#[tokio::test(start_paused = true)]
async fn an_idle_mount_saves_the_volumes_latest_commit() {
    let volume = MemoryVolume::new();
    let (idle, writer) = (Mount::new(&volume).await, Mount::new(&volume).await);
    writer.put("f", "data").await;
    writer.sync().await.unwrap();
    assert_eq!(idle.save().await.root, volume.head.head().await.root);
}

#[tokio::test(start_paused = true)]
async fn a_restore_still_counts_after_a_suspend_of_a_session_that_never_opened() {
    let mount = Mount::new(&MemoryVolume::new()).await;
    mount.session().answer(Request::default()).await;
    mount.file("open").await;
    let saved = mount.save().await;
    assert_eq!(saved.origin(Origin::Continued), Origin::Continued);
    let again = SavedSession::unopened(Some(&saved), Origin::Restored);
    assert_eq!((again.origin(Origin::Continued), again.handles), (Origin::Restored, saved.handles));
    assert_eq!(SavedSession::unopened(None, Origin::Lost).origin(Origin::Continued), Origin::Lost);
}
