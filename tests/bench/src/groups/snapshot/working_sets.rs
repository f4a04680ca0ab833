//! Many restores at once on one host, with no VM.

use std::{num::NonZero, ops::Range, thread::available_parallelism, time::Duration};

use anyhow::{Result, ensure};
use coppice_storage::{CacheConfig, DataKey, ImageRef, Keyring, Store, StoreConfig};
use coppice_tests::{ProxyMode, S3Server};
use futures::future::try_join_all;
use nix::sys::{
    resource::{UsageWho, getrusage},
    sysinfo::sysinfo,
    time::TimeValLike,
};

use crate::{
    figure::{Figure, MIB, Measurement, Target},
    groups::random_file::RandomFile,
    sampling::{Times, millis, percentile, scaled, timed},
    servers::{Servers, store_config},
};

const DELAY: Duration = Duration::from_millis(20);
const RESTORES: usize = 16;
/// A working set is every other piece of this size, so each piece takes a request.
const PIECE_BYTES: u64 = 64 << 10;

pub async fn sixteen_at_once(servers: &Servers) -> Result<Measurement> {
    let (s3, set_bytes, rounds) = (servers.s3().await?, scaled(16, 1) * MIB, scaled(5, 1));
    let sets = WorkingSets::store(s3, set_bytes).await?;
    let mut cpu = Vec::new();
    let all = async || {
        let (time, ours, host) = sets.fetch(RESTORES).await?;
        cpu.push([ours, host]);
        Ok(time)
    };
    s3.proxy().set(ProxyMode::Delay(DELAY));
    let times = Times::interleave(rounds, all, async || Ok(sets.fetch(1).await?.0)).await;
    s3.proxy().set(ProxyMode::Forward);

    let (times, cores) = (times?, cores());
    let cpu_figure = |name: &str, which: usize| {
        let mut samples = Vec::from_iter(cpu[1..].iter().map(|sample| sample[which]));
        samples.sort();
        Figure::new(name, "ms", millis(percentile(&samples, 50)) / cores as f64)
            .with_baseline(millis(times.percentile(50)[0]))
    };
    Ok(Measurement {
        method: format!(
            "Prefetching {RESTORES} working sets at once into an empty chunk cache, each {} MiB of \
             random bytes in scattered 64 KiB pieces, with {DELAY:?} added to each request. \
             Baseline: one of them alone. The CPU time is that of the {RESTORES}, divided by the \
             {cores} cores, against their elapsed time: near 1, the cores are the limit. The \
             host's includes the S3 server's. {rounds} samples each.",
            set_bytes / MIB
        ),
        figures: vec![
            times.figure("all fetched", 50).target(Target::RatioAtMost(3.0)),
            cpu_figure("CPU time a core, the store and the delaying proxy, p50", 0),
            cpu_figure("CPU time a core, the whole host, p50", 1),
        ],
    })
}

struct WorkingSets<'a> {
    s3: &'a S3Server,
    key: DataKey,
    images: Vec<ImageRef>,
    pieces: Vec<Range<u64>>,
}

impl<'a> WorkingSets<'a> {
    async fn store(s3: &'a S3Server, set_bytes: u64) -> Result<Self> {
        let (file, key) = (RandomFile::new(2 * set_bytes)?, DataKey::generate());
        let store = Store::open(store_config(s3, s3.address(), "sets"))?;
        let mut images = Vec::new();
        for _ in 0..RESTORES {
            images.push(file.store(&store, &key).await?);
        }
        let starts = (0..set_bytes / PIECE_BYTES).map(|nth| 2 * nth * PIECE_BYTES);
        Ok(Self { s3, key, images, pieces: starts.map(|at| at..at + PIECE_BYTES).collect() })
    }

    /// The elapsed time, this process's CPU time and the host's, for `count` working sets.
    async fn fetch(&self, count: usize) -> Result<(Duration, Duration, Duration)> {
        let (proxy, dir) = (self.s3.proxy(), tempfile::tempdir()?);
        let cache = Some(CacheConfig { dir: dir.path().into(), max_bytes: 1 << 30 });
        let config = StoreConfig { cache, ..store_config(self.s3, proxy.address(), "sets") };
        let store = Store::open(config.sized_for(cores(), sysinfo()?.ram_total()))?;
        let prefetch = |image: &ImageRef| {
            let image = store.image(image.clone(), Keyring::from_iter([self.key.clone()]));
            let pieces = self.pieces.clone();
            let task = tokio::spawn(async move { image.prefetch(&pieces).await });
            async move { anyhow::Ok(task.await??) }
        };

        let (ours, host, downloaded) =
            (own_cpu_time()?, host_cpu_time()?, proxy.traffic().downloaded);
        let time =
            timed(async { try_join_all(self.images[..count].iter().map(prefetch)).await }).await?;
        let wanted = (count * self.pieces.len()) as u64 * PIECE_BYTES;
        ensure!(proxy.traffic().downloaded - downloaded >= wanted, "some pieces were not fetched");
        Ok((time, own_cpu_time()? - ours, host_cpu_time()? - host))
    }
}

fn cores() -> usize {
    available_parallelism().map_or(1, NonZero::get)
}

fn own_cpu_time() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    let micros = (usage.user_time() + usage.system_time()).num_microseconds();
    Ok(Duration::from_micros(micros.try_into()?))
}

/// The time that all cores have been busy, to a hundredth of a second.
fn host_cpu_time() -> Result<Duration> {
    const IDLE_AND_IOWAIT: [usize; 2] = [3, 4];
    let stat = std::fs::read_to_string("/proc/stat")?;
    let columns = stat.split_whitespace().skip(1).take(8).enumerate();
    let busy = columns.filter(|(column, _)| !IDLE_AND_IOWAIT.contains(column));
    let ticks = busy.map(|(_, ticks)| ticks.parse::<u64>()).sum::<Result<u64, _>>()?;
    Ok(Duration::from_millis(10 * ticks))
}
