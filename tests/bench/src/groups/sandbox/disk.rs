//! Whether a disk's default limits let it reach the bandwidth that the manual gives.

use anyhow::{Context, Result};
use coppice_tests::{DevOptions, Guest};
use coppice_worker::DiskLimits;

use crate::{
    figure::{Figure, Measurement, Target},
    groups::workload::{self, FILE, Workload},
    sampling::{samples, timed},
    servers::{Servers, start_empty},
};

const FILE_MIB: u32 = 32;
const BLOCK_MIB: u32 = 4;

pub async fn bandwidth(servers: &Servers) -> Result<Measurement> {
    let lifted = DevOptions::default().seeded().flag("--disk-mib-per-s", 0).flag("--disk-iops", 0);
    let lifted = start_empty(lifted).await?;
    let limited = servers.dev().await?.create(&workload::sandbox()).await?;
    let unlimited = lifted.create(&workload::sandbox()).await?;
    for guest in [&limited, &unlimited] {
        Workload::File.run(guest, FILE_MIB).await?;
    }

    let [limit, iops] = [DiskLimits::DEFAULT.mib_per_s, DiskLimits::DEFAULT.iops].map(f64::from);
    let (mut figures, passes) = (Vec::new(), samples(32, 2));
    let mib = f64::from(FILE_MIB) * passes as f64;
    for (name, ends) in [
        ("reads", format!("if={FILE} iflag=direct of=/dev/null")),
        ("writes", format!("if=/dev/zero of={FILE} oflag=direct conv=notrunc")),
    ] {
        let copy = format!("dd {ends} bs={BLOCK_MIB}M count={}", FILE_MIB / BLOCK_MIB);
        let script = format!("for _ in $(seq {passes}); do {copy} || exit; done");
        let speed = async |guest: &Guest| {
            timed(guest.sh(&script)).await.map(|time| mib / time.as_secs_f64())
        };
        let before = requests(&limited).await?;
        let reached = Figure::new(name, "MiB/s", speed(&limited).await?);
        let needed = (requests(&limited).await? - before) / mib * limit;
        let needed = Figure::new(format!("{name}: requests at the limit"), "/s", needed);
        let possible = speed(&unlimited).await?.min(limit);
        figures.push(reached.with_baseline(possible).target(Target::RatioAtLeast(0.9)));
        figures.push(needed.with_baseline(iops).target(Target::RatioAtMost(1.0)));
    }
    lifted.close().await?;
    Ok(Measurement {
        method: format!(
            "{mib} MiB of direct I/O in blocks of {BLOCK_MIB} MiB, under the default limits. \
             Baseline: the limit of {limit} MiB/s, or what a guest with no limits reaches if that \
             is less. The second figure is how many of the guest's requests a second that limit \
             would take, against the limit on requests. One sample."
        ),
        figures,
    })
}

/// The reads and writes that the guest's disk has completed.
async fn requests(guest: &Guest) -> Result<f64> {
    let stat = guest.sh("cat /sys/block/vda/stat").await?;
    let field = |nth| -> Result<f64> {
        Ok(stat.split_whitespace().nth(nth).context("the disk's statistics are short")?.parse()?)
    };
    Ok(field(0)? + field(4)?)
}
