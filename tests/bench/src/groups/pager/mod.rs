//! What the pager's files cost. The host uses them directly, so nothing is emulated.

mod daemon;
pub mod disk;
pub mod idle;
mod mapping;

use std::{fs::File, path::Path};

use anyhow::{Context, Result, ensure};
use coppice_storage::{DataKey, ImageRef, Store};
use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};
use rand::seq::SliceRandom;
use tempfile::NamedTempFile;

use self::{
    daemon::Daemon,
    mapping::{Mapping, PageReads},
};
use crate::{
    figure::{Figure, MIB, Measurement},
    groups::random_file::RandomFile,
    sampling::{percentile, scaled},
    servers::{Servers, store_config},
};

/// So far apart that neither the kernel nor the pager brings one in along with another.
const STRIDE: usize = 512 << 10;
const THREADS: usize = 8;
const PREFIX: &str = "pager";

pub async fn faults(servers: &Servers) -> Result<Measurement> {
    let (s3, len) = (servers.s3().await?, scaled(2048, 32) * MIB);
    let (plain, key) = (RandomFile::new(len)?, DataKey::generate());
    let store = Store::open(store_config(s3, s3.address(), PREFIX))?;
    let memory = plain.store(&store, &key).await?;
    let daemon = Daemon::start(s3).await?;
    let serve = async |name, memory| {
        let files = daemon.attach(name, Some(memory), ImageRef::zeros(MIB), &key).await?;
        files.memory.context("the pager serves no memory")
    };
    let (served, zeros) =
        (serve("data", memory).await?, serve("zeros", ImageRef::zeros(len)).await?);
    let sparse = NamedTempFile::with_prefix("coppice-zeros-")?;
    sparse.as_file().set_len(len)?;

    let mut offsets = Vec::from_iter((0..usize::try_from(len)?).step_by(STRIDE));
    offsets.shuffle(&mut rand::rng());
    let (alone, together) = offsets.split_at(offsets.len() / 2);
    let mut figures = Vec::new();
    for (source, evict, ours, baseline) in [
        ("bucket", true, &served, plain.path()),
        ("chunk cache", true, &served, plain.path()),
        ("page cache", false, &served, plain.path()),
        ("zeros", true, &zeros, sparse.path()),
    ] {
        let touch = |path: &Path| -> Result<[PageReads; 2]> {
            let file = File::open(path)?;
            if evict {
                posix_fadvise(&file, 0, 0, POSIX_FADV_DONTNEED)?;
            }
            let mapping = Mapping::of(&file)?;
            Ok([mapping.touch(alone, 1), mapping.touch(together, THREADS)])
        };
        let (ours, baseline) = (touch(ours)?, touch(baseline)?);
        ensure!(ours.iter().zip(&baseline).all(|(a, b)| a.words == b.words), "a page is wrong");
        let mut compare = |name: String, unit, of: &dyn Fn(&[PageReads; 2]) -> f64| {
            figures.push(Figure::new(name, unit, of(&ours)).with_baseline(of(&baseline)));
        };
        for percent in [50, 99] {
            let micros =
                |it: &[PageReads; 2]| percentile(&it[0].times, percent).as_secs_f64() * 1e6;
            compare(format!("{source}, p{percent}"), "µs", &micros);
        }
        compare(format!("{source}, {THREADS} threads"), "/s", &|it| it[1].per_second);
    }
    daemon.stop().await?;
    Ok(Measurement {
        method: format!(
            "Reading {} pages of a private mapping in random order, {} KiB apart: half by one \
             thread, for the latency, and half by {THREADS}. The image is random bytes on SeaweedFS \
             on loopback, with no syncing. Baseline: a plain file, read from the disk for the \
             first two and from the page cache for the third, and a sparse file for the zeros.",
            offsets.len(),
            STRIDE >> 10
        ),
        figures,
    })
}
