//! Whether a suspend's time follows the sandbox's size.

use anyhow::Result;
use coppice_client::api::CreateSandbox;
use coppice_tests::Guest;

use crate::{
    figure::{Measurement, Target},
    sampling::{Times, scaled, timed},
    servers::Servers,
};

const MEMORY_MIB: u32 = 256;
const DISK_MIB: u32 = 1024;

pub async fn ten_times_the_size(servers: &Servers) -> Result<Measurement> {
    let (dev, rounds) = (servers.dev_on_s3().await?, scaled(20, 1));
    let suspended = async |factor: u32| {
        let size = CreateSandbox::default().memory_mib(MEMORY_MIB * factor);
        let guest = dev.create(&size.disk_mib(DISK_MIB * factor)).await?;
        guest.suspend().await.map(|_| guest)
    };
    let (large, small) = (suspended(10).await?, suspended(1).await?);
    let sample = async |guest: &Guest| {
        guest.resume().await?;
        guest.sh("true").await?;
        let time = timed(guest.suspend()).await?;
        guest.wait_released().await.map(|()| time)
    };
    let times =
        Times::interleave(rounds, async || sample(&large).await, async || sample(&small).await);
    Ok(Measurement {
        method: format!(
            "Suspending a sandbox that has run one `true` since it resumed, with ten times the \
             baseline's {MEMORY_MIB} MiB of memory and {DISK_MIB} MiB of disk. \
             {rounds} samples each."
        ),
        figures: vec![times.await?.figure("suspend", 50).target(Target::RatioAtMost(1.5))],
    })
}
