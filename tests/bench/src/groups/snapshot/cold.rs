//! Resuming with nothing cached, from a store with added latency.

use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_client::api::CreateSandbox;
use coppice_storage::{CacheConfig, DataKey, Keyring, Store, StoreConfig};
use coppice_tests::{ProxyMode, S3Server};

use super::uploaded_by;
use crate::{
    figure::{Figure, MIB, Measurement, Target, mib},
    groups::random_file::RandomFile,
    sampling::{scaled, timed},
    servers::{Servers, store_config},
};

const DELAY: Duration = Duration::from_millis(20);
const PIECE_BYTES: u64 = 256 << 10;

pub async fn scattered_read(servers: &Servers) -> Result<Measurement> {
    let (dev, s3, data_mib) = (servers.dev_on_s3().await?, servers.s3().await?, scaled(1024, 32));
    let guest = dev.create(&CreateSandbox::default().disk_mib(3072)).await?;
    guest.sh(&fill_script(data_mib)).await?;
    let stored = uploaded_by(s3, guest.suspend()).await?;
    ensure!(stored >= data_mib * MIB, "{data_mib} MiB of random data took only {stored} bytes");
    dev.stop_and_wipe_worker().await?;
    dev.ensure_running().await?;

    let pieces = usize::try_from(data_mib * MIB / PIECE_BYTES)?;
    let chosen = rand::seq::index::sample(&mut rand::rng(), pieces, pieces.div_ceil(50));
    let script = read_script(&chosen.into_vec());
    let (time, fetched) = with_store_latency(s3, async {
        guest.resume().await?;
        guest.sh(&script).await.map(drop)
    })
    .await?;
    guest.suspend().await?;
    let time_for_all = fetch_all(s3, stored).await?;

    let fetched = Figure::new("fetched", "MiB", mib(fetched)).with_baseline(mib(stored));
    let time = Figure::new("resume to the command's end", "s", time.as_secs_f64());
    Ok(Measurement {
        method: format!(
            "Resuming with an empty cache and {DELAY:?} added to each request, then reading a \
             scattered 2% of a {data_mib} MiB random file in 256 KiB pieces. What is fetched \
             includes the template's pages. Baselines: the sandbox's own stored bytes, without the \
             template's; and the time only to fetch an image of that size, at the concurrency of a \
             resume's prefetch. One sample."
        ),
        figures: vec![
            fetched.target(Target::RatioUnder(0.15)),
            time.with_baseline(time_for_all.as_secs_f64()),
        ],
    })
}

/// One random block will do, since frames are compressed alone and never deduplicated. It bypasses
/// the guest's page cache, so the data is stored once.
fn fill_script(data_mib: u64) -> String {
    format!(
        "python3 -c 'import mmap, os
block = mmap.mmap(-1, {MIB})
block.write(os.urandom({MIB}))
file = os.open(\"data\", os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
for _ in range({data_mib}): assert os.write(file, block) == {MIB}'"
    )
}

fn read_script(pieces: &[usize]) -> String {
    format!(
        "python3 -c 'import os
file = os.open(\"data\", os.O_RDONLY)
for piece in {pieces:?}:
    assert len(os.pread(file, {PIECE_BYTES}, piece * {PIECE_BYTES})) == {PIECE_BYTES}'"
    )
}

/// The sandbox's own image needs its tenant's key, so this fetches another as large.
async fn fetch_all(s3: &S3Server, bytes: u64) -> Result<Duration> {
    let (config, key) = (store_config(s3, s3.proxy().address(), "all"), DataKey::generate());
    let image = RandomFile::new(bytes)?.store(&Store::open(config.clone())?, &key).await?;
    let dir = tempfile::tempdir()?;
    let cache = Some(CacheConfig { dir: dir.path().into(), max_bytes: 2 * bytes });
    let image =
        Store::open(StoreConfig { cache, ..config })?.image(image, Keyring::from_iter([key]));
    let fetch = async { Ok(image.prefetch(&image.data_ranges().await?).await?) };
    let (time, fetched) = with_store_latency(s3, fetch).await?;
    ensure!(fetched >= bytes, "fetching all brought only {fetched} of {bytes} bytes");
    Ok(time)
}

/// The time that `work` takes with the store delayed, and the bytes that it fetches.
async fn with_store_latency(
    s3: &S3Server,
    work: impl Future<Output = Result<()>>,
) -> Result<(Duration, u64)> {
    let (proxy, before) = (s3.proxy(), s3.proxy().traffic().downloaded);
    proxy.set(ProxyMode::Delay(DELAY));
    let time = timed(work).await;
    proxy.set(ProxyMode::Forward);
    Ok((time?, proxy.traffic().downloaded - before))
}
