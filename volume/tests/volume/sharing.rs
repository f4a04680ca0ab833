//! Several mounts of one volume. Time is paused, so a commit happens only when a test asks for it.

use std::time::Duration;

use coppice_proto::volumes::ROOT_INODE;
use coppice_volume::{Errno, testing::MemoryVolume};

use crate::fixture::{DIRECTORY, Mount, collect};

async fn two_mounts(volume: &MemoryVolume) -> (Mount, Mount) {
    (Mount::new(volume).await, Mount::new(volume).await)
}

#[tokio::test(start_paused = true)]
async fn a_closed_file_is_committed_unasked_and_an_open_one_is_not() {
    let (writer, reader) = two_mounts(&MemoryVolume::new()).await;
    writer.put("closed", "whole").await;
    let mut open = writer.file("open").await;
    writer.write(&mut open, 0, "half".into()).await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!((reader.get("closed").await, reader.get("open").await), ("whole".into(), "".into()));
}

#[tokio::test(start_paused = true)]
async fn the_last_writer_replaces_the_whole_file_and_readers_keep_what_they_opened() {
    let volume = MemoryVolume::new();
    let (first, second) = two_mounts(&volume).await;
    first.put("f", "....").await;
    first.sync().await.unwrap();
    let (mut ours, mut theirs) = (first.file("f").await, second.file("f").await);
    let reading = second.file("f").await;
    first.write(&mut ours, 0, "11".into()).await.unwrap();
    second.write(&mut theirs, 2, "22".into()).await.unwrap();
    second.publish(&theirs).await.unwrap();
    first.publish(&ours).await.unwrap();
    first.sync().await.unwrap();
    second.sync().await.unwrap();
    assert_eq!(first.get("f").await, "..22");
    assert_eq!(second.session().backend().stats().conflicts, 1);

    first.delete("f").await.unwrap();
    first.sync().await.unwrap();
    assert_eq!(second.stat("f").await, Err(Errno::ENOENT));
    collect(&volume, &[first.session(), second.session()], Vec::new()).await;
    // This empties the caches.
    tokio::time::sleep(Duration::from_secs(3600)).await;
    assert_eq!(second.read_all(&reading).await.unwrap(), "....");
}

#[tokio::test(start_paused = true)]
async fn two_new_directories_of_one_name_become_one_and_each_mount_keeps_its_number() {
    let (first, second) = two_mounts(&MemoryVolume::new()).await;
    let mut numbers = Vec::new();
    for (mount, file) in [(&first, "out/logs/1"), (&second, "out/logs/2")] {
        numbers.push(mount.make("out", DIRECTORY).await.unwrap());
        mount.make("out/logs", DIRECTORY).await.unwrap();
        mount.put(file, "data").await;
    }
    first.sync().await.unwrap();
    second.sync().await.unwrap();
    for (mount, number) in [&first, &second].into_iter().zip(numbers) {
        let paths = Vec::from_iter(mount.tree().await.into_keys());
        assert_eq!(paths, ["/out", "/out/logs", "/out/logs/1", "/out/logs/2"]);
        assert_eq!(mount.stat("out").await.unwrap().inode, number);
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_became_impossible_fails_the_next_sync_only() {
    let (first, second) = two_mounts(&MemoryVolume::new()).await;
    first.make("a", DIRECTORY).await.unwrap();
    first.make("b", DIRECTORY).await.unwrap();
    first.sync().await.unwrap();
    first.mv("a", "b/a").await.unwrap();
    second.mv("b", "a/b").await.unwrap();
    second.put("kept", "data").await;
    first.sync().await.unwrap();
    assert_eq!([second.sync().await, second.sync().await], [Err(Errno::ESTALE), Ok(())]);
    assert_eq!(Vec::from_iter(first.tree().await.into_keys()), ["/b", "/b/a", "/kept"]);
}

#[tokio::test(start_paused = true)]
async fn a_change_starts_from_the_latest_commit_even_with_no_lookup_before_it() {
    let (first, second) = two_mounts(&MemoryVolume::new()).await;
    first.put("f", "data").await;
    first.sync().await.unwrap();
    second.remove(ROOT_INODE, "f", false).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn files_that_another_mount_has_removed_or_shortened_do_not_evade_the_quota() {
    let volume = MemoryVolume::new();
    volume.head.set_limit(100_000);
    let (writer, holder) = two_mounts(&volume).await;
    let mut held = Vec::new();
    for _ in 0..3 {
        writer.put("f", vec![1; 90_000]).await;
        writer.sync().await.unwrap();
        held.push(holder.file("f").await);
    }
    assert_eq!(holder.open(held[0].inode).await, Err(Errno::EDQUOT));

    holder.close(held.remove(0)).await.unwrap();
    writer.put("f", "short").await;
    writer.put("g", vec![1; 90_000]).await;
    writer.sync().await.unwrap();
    holder.write(&mut held[0], 0, "x".into()).await.unwrap();
    assert_eq!(holder.publish(&held[0]).await, Err(Errno::EDQUOT));
}
