//! What one small request costs on a disk file.

use std::{
    fs::File,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use coppice_storage::{DataKey, Store};
use nix::{
    fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise},
    libc::O_DIRECT,
};
use rand::seq::SliceRandom;

use super::{PREFIX, daemon::Daemon};
use crate::{
    figure::{Figure, MIB, Measurement, Target},
    groups::random_file::RandomFile,
    sampling::{percentile, scaled},
    servers::{Servers, store_config},
};

const PAGE: usize = 4096;
/// The two files take turns after this many requests, so that noise hits both.
const TURN: usize = 256;

/// Direct I/O needs an aligned buffer.
#[repr(align(4096))]
struct Page([u8; PAGE]);

pub async fn against_direct_io(servers: &Servers) -> Result<Measurement> {
    let (s3, len) = (servers.s3().await?, scaled(256, 8) * MIB);
    let (plain, key) = (RandomFile::new(len)?, DataKey::generate());
    let base = plain.store(&Store::open(store_config(s3, s3.address(), PREFIX))?, &key).await?;
    let daemon = Daemon::start(s3).await?;
    let disk = daemon.attach("disk", None, base, &key).await?.disk;
    std::io::copy(&mut File::open(&disk)?, &mut std::io::sink())?;
    let open =
        |path: &Path| File::options().read(true).write(true).custom_flags(O_DIRECT).open(path);
    let files = [open(&disk)?, open(plain.path())?];
    posix_fadvise(&files[1], 0, 0, POSIX_FADV_DONTNEED)?;

    let mut offsets = Vec::from_iter((0..len).step_by(PAGE));
    offsets.shuffle(&mut rand::rng());
    offsets.truncate(offsets.len() / 4);
    let mut figures = Vec::new();
    for (name, stamp, is_target) in [
        ("read from the chunk cache", None, false),
        ("first write", Some(1), true),
        ("rewrite", Some(2), true),
        ("read", None, true),
    ] {
        offsets.shuffle(&mut rand::rng());
        let times = time_requests(&files, &offsets, stamp)?;
        for percent in [50, 99] {
            let [ours, baseline] =
                times.each_ref().map(|times| percentile(times, percent).as_secs_f64() * 1e6);
            let figure =
                Figure::new(format!("{name}, p{percent}"), "µs", ours).with_baseline(baseline);
            figures.push(match percent {
                50 if is_target => figure.target(Target::RatioAtMost(2.0)),
                _ => figure,
            });
        }
    }
    drop(files);
    daemon.stop().await?;
    Ok(Measurement {
        method: format!(
            "{} requests of 4 KiB for each row, one at a time, at random offsets in a disk of {} \
             MiB. The first row reads the base image, and the last reads what was written, which \
             the pager keeps in the host's page cache until a flush. Baseline: a plain file on the \
             same filesystem, fully allocated and opened with O_DIRECT.",
            offsets.len(),
            len / MIB
        ),
        figures,
    })
}

/// Writes the page at each offset of both files, or without a `stamp` reads and compares it.
/// Returns each file's times, sorted.
fn time_requests(
    files: &[File; 2],
    offsets: &[u64],
    stamp: Option<u8>,
) -> Result<[Vec<Duration>; 2]> {
    let (mut times, mut page) = ([Vec::new(), Vec::new()], Page([stamp.unwrap_or(0); PAGE]));
    for turn in offsets.chunks(TURN) {
        let mut seen = [Vec::new(), Vec::new()];
        for ((file, times), seen) in files.iter().zip(&mut times).zip(&mut seen) {
            for &offset in turn {
                page.0[..8].copy_from_slice(&offset.to_le_bytes());
                let began = Instant::now();
                match stamp {
                    Some(_) => file.write_all_at(&page.0, offset)?,
                    None => file.read_exact_at(&mut page.0, offset)?,
                }
                times.push(began.elapsed());
                seen.extend_from_slice(&page.0[..16]);
            }
        }
        ensure!(seen[0] == seen[1], "a page is wrong");
    }
    times.iter_mut().for_each(|times| times.sort());
    Ok(times)
}
