//! Large and small files, against `rclone mount`. Both are mounted on the host, so nothing is
//! emulated.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use coppice_volume::testing::MemoryVolume;
use rand::RngExt;
use tempfile::NamedTempFile;
use tokio::process::Command;

use super::{
    STORE_DELAY, distant_store,
    host_mount::WorkerView,
    rclone::{CACHING, Rclone, STREAMING},
};
use crate::{
    figure::{Figure, MIB, Measurement, Target, mib},
    groups::random_file::RandomFile,
    sampling::{scaled, timed},
    servers::Servers,
};

const WRITE: &str = r#"dd if="$2" of="$1/large" bs=1M conv=fsync status=none"#;
const READ: &str = r#"dd if="$1/large" of=/dev/null bs=1M status=none"#;
const COMPARE: &str = r#"cmp "$1/large" "$2""#;
const CHANGE_A_PAGE: &str =
    r#"dd if="$2" of="$1/large" bs=4K count=1 seek=1001 conv=notrunc,fsync status=none"#;
const UNPACK: &str = r#"tar --no-same-owner -xf "$2" -C "$1""#;

pub async fn large(servers: &Servers) -> Result<Measurement> {
    let (s3, len) = (distant_store(servers).await?, scaled(1024, 32) * MIB);
    let (file, volume, traffic) =
        (RandomFile::new(len)?, MemoryVolume::new(), || s3.proxy().traffic());
    let run = async |script, mount: &Path| timed(shell(script, mount, file.path())).await;

    let writer = WorkerView::new(s3, &volume)?;
    let our_write = run(WRITE, writer.mount().await?.path()).await?;
    let their_write =
        run(WRITE, Rclone::mount(s3, "rclone-large", STREAMING).await?.path()).await?;
    let their_read = run(READ, Rclone::mount(s3, "rclone-large", STREAMING).await?.path()).await?;
    let reader = WorkerView::new(s3, &volume)?;
    let our_read = run(READ, reader.mount().await?.path()).await?;

    let before = traffic();
    run(COMPARE, reader.mount().await?.path()).await?;
    let fetched_again = traffic().downloaded - before.downloaded;

    let (editor, before) = (WorkerView::new(s3, &volume)?, traffic());
    run(CHANGE_A_PAGE, editor.mount().await?.path()).await?;
    let uploaded = traffic().uploaded - before.uploaded;

    let speed = |name, ours: Duration, theirs: Duration| {
        Figure::new(name, "MiB/s", mib(len) / ours.as_secs_f64())
            .with_baseline(mib(len) / theirs.as_secs_f64())
            .target(Target::RatioAtLeast(1.0))
    };
    Ok(Measurement {
        method: format!(
            "dd writes and syncs {} MiB of random bytes, and reads them with nothing cached, on \
             SeaweedFS with {STORE_DELAY:?} added to each request. A second mount with the reader's \
             caches then compares the file, and a third with none changes 4 KiB of it. Baseline: \
             rclone mount, streaming, with 8 parts at once.",
            len / MIB
        ),
        figures: vec![
            speed("write", our_write, their_write),
            speed("read", our_read, their_read),
            Figure::new("fetched for a second reader", "B", fetched_again as f64)
                .target(Target::Under(1.0)),
            Figure::new("uploaded for one page", "KiB", uploaded as f64 / 1024.0)
                .target(Target::Under(256.0)),
        ],
    })
}

pub async fn small(servers: &Servers) -> Result<Measurement> {
    let (s3, count) = (distant_store(servers).await?, scaled(10_000, 200));
    let (archive, volume) = (source_tree(count)?, MemoryVolume::new());
    let worker = WorkerView::new(s3, &volume)?;
    let (mount, rclone) =
        (worker.mount().await?, Rclone::mount(s3, "rclone-small", CACHING).await?);
    let unpack = async |mount: &Path| shell(UNPACK, mount, archive.path()).await;
    let ours = timed(async { unpack(mount.path()).await.and(mount.sync().await) }).await?;
    let theirs = timed(async { unpack(rclone.path()).await.and(rclone.sync().await) }).await?;

    let check = format!(r#"test "$(find "$1" -type f -size +0 | wc -l)" = {count}"#);
    let (worker, rclone) =
        (WorkerView::new(s3, &volume)?, Rclone::mount(s3, "rclone-small", STREAMING).await?);
    for stored in [worker.mount().await?.path(), rclone.path()] {
        shell(&check, stored, archive.path()).await?;
    }
    let rate = |time: Duration| f64::from(count) / time.as_secs_f64();
    Ok(Measurement {
        method: format!(
            "tar unpacks {count} files of 1 to 8 KiB, 100 to a directory, until all are on SeaweedFS \
             with {STORE_DELAY:?} added to each request. Baseline: rclone mount with its write \
             cache and 32 uploads at once, until that cache has nothing left to upload."
        ),
        figures: vec![
            Figure::new("files", "/s", rate(ours))
                .with_baseline(rate(theirs))
                .target(Target::RatioAtLeast(5.0)),
        ],
    })
}

fn source_tree(count: u32) -> Result<NamedTempFile> {
    let (file, mut rng) = (NamedTempFile::with_prefix("coppice-tar-")?, rand::rng());
    let mut archive = tar::Builder::new(file);
    for number in 0..count {
        let mut data = vec![0_u8; rng.random_range(1 << 10..=8 << 10)];
        rng.fill(&mut data[..]);
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_mtime(1 << 30);
        header.set_size(data.len() as u64);
        archive.append_data(&mut header, format!("{}/{number}", number / 100), &data[..])?;
    }
    Ok(archive.into_inner()?)
}

/// Runs a script with a mount as `$1`, and a file outside it as `$2`.
async fn shell(script: &str, mount: &Path, file: &Path) -> Result<()> {
    let mut shell = Command::new("sh");
    let output =
        shell.args(["-ec", script, "sh"]).args([mount, file]).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "`{script}`: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
