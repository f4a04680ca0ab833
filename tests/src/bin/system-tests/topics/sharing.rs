//! A page that is both on the disk and in memory is stored once.

use anyhow::Result;

use super::collection::collect_fully;
use crate::{
    fixtures::{DROP_CACHES, MIB, MOUNT_RAM, assert_same, random_bytes},
    test_env::TestEnv,
};

cases! {
    a_file_is_uploaded_once_and_its_copy_in_memory_outlives_it.alone(),
}

async fn a_file_is_uploaded_once_and_its_copy_in_memory_outlives_it(t: &TestEnv) -> Result<()> {
    const SIZE: u64 = 20 << 20;
    let (api, guest, content) = (t.api(), t.sandbox().await?, random_bytes(20 * MIB));
    guest.sh(MOUNT_RAM).await?;
    let started = guest.snapshot().await?;
    guest.write("/root/data", &content).await?;
    let written = guest.snapshot().await?;
    assert!(written.changed_bytes > 2 * SIZE, "the guest did not cache the file: {written:?}");
    assert!((SIZE..SIZE * 7 / 4).contains(&written.uploaded_bytes), "{written:?}");

    // The new VM knows of the file only what its pager serves.
    guest.sh(DROP_CACHES).await?;
    guest.suspend().await?;
    guest.resume().await?;
    guest.sh("cp /root/data /ram/copy").await?;
    let read = guest.snapshot().await?;
    assert!(read.changed_bytes > SIZE && read.uploaded_bytes < SIZE / 2, "{read:?}");

    guest.sh("dd if=/dev/zero of=/root/data bs=1M count=20 conv=notrunc,fsync").await?;
    guest.suspend().await?;
    for snapshot in [started, written, read] {
        api.delete_snapshot(&snapshot.id).await?;
    }
    collect_fully(t).await?;
    // Caches could hide a lost chunk from the guest, but not from this.
    assert_eq!(api.verify().await?.faults, []);
    guest.resume().await?;
    assert_same("the copy in memory", &guest.read("/ram/copy").await?, &content);
    guest.sh(&format!("{DROP_CACHES}; cmp -n {SIZE} /root/data /dev/zero")).await.map(drop)
}
