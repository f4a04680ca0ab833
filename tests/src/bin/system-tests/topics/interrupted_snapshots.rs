//! A worker that is killed during a snapshot loses no block that was freed and used again, and no
//! page of memory that it had stored as a page of the disk.

use anyhow::Result;
use coppice_tests::{Guest, ProxyMode, retry_request, until};
use nix::sys::signal::Signal;

use crate::{fixtures::MOUNT_RAM, test_env::TestEnv};

cases! {
    reused_blocks_and_shared_pages_outlast_a_kill_at_each_step.breakable().full(),
}

/// Puts a new file in the blocks of the last one. It is large enough for a snapshot to list free
/// blocks, and to search for equal pages.
const REPLACE_FILE: &str =
    "rm -f /root/data; sync; dd if=/dev/urandom of=/root/data bs=1M count=8 conv=fsync status=none";
const DIGESTS: &str =
    "dd if=/root/data bs=1M iflag=direct status=none | md5sum; md5sum < /ram/copy";

#[derive(Clone, Copy, Debug)]
enum Step {
    /// The free blocks are listed, and the guest is paused.
    Paused,
    /// The VMM is writing its changed pages.
    Saving,
    /// The bucket has some of the chunks.
    Uploading,
    /// The snapshot is committed, and the worker may still have its layers.
    Answered,
}

async fn reused_blocks_and_shared_pages_outlast_a_kill_at_each_step(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.sh(&format!("{MOUNT_RAM}; {REPLACE_FILE}")).await?;
    for step in [Step::Paused, Step::Saving, Step::Uploading, Step::Answered] {
        guest.sh(&format!("{REPLACE_FILE}; cp /root/data /ram/copy")).await?;
        kill_during_snapshot(t, &guest, step).await?;
        t.ensure_running().await?;
        guest.until("true").await?;

        // The memory's copy now has no twin on the disk, and the file's blocks hold other data.
        let expected = guest.sh(&format!("{REPLACE_FILE}; {DIGESTS}")).await?;
        let snapshot =
            retry_request(async || t.api().create_snapshot(&guest, &Default::default()).await);
        let snapshot = snapshot.await?;
        assert_eq!(t.api().verify().await?.faults, [], "{step:?}");
        let copy = t.restore(&snapshot).await?;
        assert_eq!(copy.sh(DIGESTS).await?, expected, "{step:?}");
        t.api().delete_sandbox(&copy).await?;
        t.api().delete_snapshot(&snapshot.id).await?;
    }
    Ok(())
}

async fn kill_during_snapshot(t: &TestEnv, guest: &Guest, step: Step) -> Result<()> {
    let (dir, worker) = (guest.vm()?.dir, t.process()?);
    let marker = match step {
        Step::Answered => {
            guest.snapshot().await?;
            return t.kill().await;
        }
        Step::Paused => Some(dir.join("paused")),
        Step::Saving => Some(dir.join("saving")),
        Step::Uploading => None,
    };
    // The snapshot cannot finish, so the kill interrupts it even if a short step is missed.
    t.proxy().set(ProxyMode::StallWriteResponses);
    let before = t.proxy().traffic().uploaded;
    let is_uploading = || t.proxy().traffic().uploaded > before + (64 << 10);
    let kill = async {
        match marker {
            Some(marker) => {
                while !marker.exists() && !is_uploading() {
                    tokio::task::yield_now().await;
                }
            }
            None => until("the upload", async || Ok(is_uploading())).await?,
        }
        // Some steps are shorter than the preparations for a kill.
        worker.signal(Signal::SIGSTOP);
        t.kill().await
    };
    let (snapshot, killed) = tokio::join!(guest.snapshot(), kill);
    t.proxy().set(ProxyMode::Forward);
    assert!(snapshot.is_err(), "{step:?}");
    killed
}
