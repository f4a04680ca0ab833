//! The blocks of deleted files leave snapshots, and a block that is used again never does.

use anyhow::Result;
use coppice_tests::Guest;

use crate::test_env::TestEnv;

cases! {
    a_deleted_file_leaves_the_stored_disk.brief(),
    a_listed_block_that_is_used_again_keeps_its_new_data,
    blocks_that_are_freed_and_reused_during_snapshots_keep_their_data,
}

/// Direct I/O keeps the file out of the guest's memory, so only the disk has it.
const WRITE_FILE: &str = "dd if=/dev/urandom of=/root/big bs=1M count=8 oflag=direct conv=fsync";

/// Replaces files without end, so that blocks are freed and reused at every moment of a snapshot.
/// Each file's name is the digest of its content. It gets that name once it is on the disk.
const CHURN: &str = r#"
import hashlib, os, pathlib
folder = pathlib.Path("/root/churn")
folder.mkdir()
kept = []
while True:
    data = os.urandom(4096) * 64
    with open("/root/next", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    kept.append(pathlib.Path("/root/next").rename(folder / hashlib.md5(data).hexdigest()))
    if len(kept) > 8:
        kept.pop(0).unlink()
        pathlib.Path("/root/churning").touch()
"#;

/// Reads each file from the disk itself, and prints how many have the digest that they are named by.
const COUNT_WHOLE_FILES: &str = "cd /root/churn; for name in *; do \
     dd if=$name bs=256K iflag=direct status=none | md5sum | grep -q $name || exit 1; done; ls | wc -l";

async fn a_deleted_file_leaves_the_stored_disk(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.sh(&format!("{WRITE_FILE} && rm /root/big")).await?;
    let uploaded = guest.snapshot().await?.uploaded_bytes;
    assert!(uploaded < 6 << 20, "{uploaded} bytes were uploaded");

    // This time a snapshot holds the file before it is deleted, and the guest is paused first.
    guest.sh(WRITE_FILE).await?;
    let block = first_block_of(&guest, "/root/big").await?;
    let count_data = format!(
        "dd if=/dev/vda bs=4096 skip={block} count=1 iflag=direct status=none | tr -d '\\0' | wc -c"
    );
    guest.snapshot().await?;
    assert_ne!(guest.sh(&count_data).await?, "0");
    guest.sh("rm /root/big").await?;
    t.api().pause(&guest).await?;
    guest.suspend().await?;
    guest.resume().await?;
    assert_eq!(guest.sh(&count_data).await?, "0");
    Ok(())
}

/// The pause lists the free blocks. Nothing is freed afterwards, so the snapshot uses that list,
/// although the new file lies in blocks that it names.
async fn a_listed_block_that_is_used_again_keeps_its_new_data(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.sh(&format!("{WRITE_FILE} && rm /root/big")).await?;
    t.api().pause(&guest).await?;
    guest.resume().await?;
    let digest = "dd if=/root/big bs=1M iflag=direct status=none | md5sum";
    let written = guest.sh(&format!("{WRITE_FILE} && {digest}")).await?;
    let copy = t.restore(&guest.snapshot().await?).await?;
    assert_eq!(copy.sh(digest).await?, written);
    assert_eq!(guest.sh(digest).await?, written);
    Ok(())
}

async fn first_block_of(guest: &Guest, path: &str) -> Result<u64> {
    let fibmap = "import fcntl, sys; \
                  print(int.from_bytes(fcntl.ioctl(sys.stdin, 1, bytes(4)), sys.byteorder))";
    Ok(guest.sh(&format!("python3 -c '{fibmap}' < {path}")).await?.parse()?)
}

async fn blocks_that_are_freed_and_reused_during_snapshots_keep_their_data(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.write("/root/churn.py", CHURN.as_bytes()).await?;
    guest.start("exec python3 /root/churn.py").await?;
    let mut snapshots = Vec::new();
    for _ in 0..2 {
        guest.until("rm /root/churning").await?;
        snapshots.push(guest.snapshot().await?);
    }
    t.api().delete_sandbox(&guest).await?;

    for snapshot in snapshots {
        let copy = t.restore(&snapshot).await?;
        copy.sh("kill -STOP $(grep -l 'churn[.]py' /proc/[0-9]*/cmdline | cut -d/ -f3)").await?;
        assert!(copy.sh(COUNT_WHOLE_FILES).await?.parse::<u32>()? >= 8);
    }
    Ok(())
}
