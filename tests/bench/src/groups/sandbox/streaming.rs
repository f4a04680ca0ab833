//! The memory that the host's processes take while data streams through them.

use std::{future, pin::pin, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use coppice_client::{EventKind, Upload, api::RunCommand};
use coppice_tests::{
    Dev, Guest,
    host::{Process, status_field},
};
use futures::TryStreamExt;
use tokio::{io::AsyncReadExt, time::sleep};

use crate::{
    figure::{Figure, MIB, Measurement, Target, mib},
    groups::first_command::{discard, plain_sandbox},
    sampling::scaled,
    servers::Servers,
};

const FILE: &str = "/root/data";
const SAMPLE_INTERVAL: Duration = Duration::from_millis(5);

pub async fn host_memory(servers: &Servers) -> Result<Measurement> {
    let (dev, bytes) = (servers.dev().await?, scaled(200, 4) * MIB);
    let print = format!("yes $(printf %01023d 0) | head -c {bytes}");

    let guest = restart_with_new_guest(dev).await?;
    let output = growth(dev, "streaming output", follow(dev, &guest, &print, bytes)).await?;
    discard(dev, &guest).await?;

    let guest = restart_with_new_guest(dev).await?;
    let file_in = growth(dev, "a file in", upload(dev, &guest, bytes)).await?;
    ensure!(guest.sh(&format!("stat -c %s {FILE}")).await? == bytes.to_string(), "it was cut");
    discard(dev, &guest).await?;

    let guest = restart_with_new_guest(dev).await?;
    guest.sh(&format!("{print} > {FILE}; sync")).await?;
    let file_out = growth(dev, "a file out", download(dev, &guest, bytes)).await?;

    Ok(Measurement {
        method: format!(
            "The peak of anonymous and shared resident memory in `coppice dev` and the pager \
             together, both newly started, while {} MiB pass; sampled every {SAMPLE_INTERVAL:?}. \
             Baseline: their level just before.",
            bytes / MIB
        ),
        figures: vec![output, file_in, file_out],
    })
}

/// Memory that an allocator has kept from earlier work would hide growth.
async fn restart_with_new_guest(dev: &Arc<Dev>) -> Result<Guest> {
    // If the template has yet to be built, that is earlier work too.
    discard(dev, &dev.create(&plain_sandbox()).await?).await?;
    dev.stop().await?;
    dev.ensure_running().await?;
    let guest = dev.create(&plain_sandbox()).await?;
    guest.sh("true").await?;
    Ok(guest)
}

async fn growth(dev: &Dev, name: &str, work: impl Future<Output = Result<()>>) -> Result<Figure> {
    let processes = [dev.process()?, dev.pager_server()?];
    let level = || processes.into_iter().map(resident_bytes).sum::<Result<u64>>();
    let before = level()?;
    let (mut peak, mut work, mut done) = (before, pin!(work), false);
    while !done {
        done = tokio::select! {
            biased;
            outcome = &mut work => outcome.map(|()| true)?,
            () = sleep(SAMPLE_INTERVAL) => false,
        };
        peak = peak.max(level()?);
    }
    Ok(Figure::new(name, "MiB", mib(peak))
        .with_baseline(mib(before))
        .target(Target::ExcessUnder(32.0)))
}

fn resident_bytes(process: Process) -> Result<u64> {
    let shared_kib: u64 = status_field(&process.path("status"), "RssShmem")?.parse()?;
    Ok(process.private_bytes()? + (shared_kib << 10))
}

async fn follow(dev: &Dev, guest: &Guest, script: &str, bytes: u64) -> Result<()> {
    let mut events = dev.api().stream(guest, &RunCommand::shell(script)).await?;
    let mut received = 0;
    while let Some(event) = events.try_next().await? {
        if let EventKind::Stdout(piece) = event.kind {
            received += piece.len() as u64;
        }
    }
    ensure!(received == bytes, "{received} of {bytes} bytes of output arrived");
    Ok(())
}

async fn upload(dev: &Dev, guest: &Guest, bytes: u64) -> Result<()> {
    let content = Upload::from_reader(tokio::io::repeat(b'x').take(bytes));
    Ok(dev.api().write_file(guest, FILE, content).await?)
}

async fn download(dev: &Dev, guest: &Guest, bytes: u64) -> Result<()> {
    let pieces = dev.api().read_file(guest, FILE).await?;
    let received = pieces.try_fold(0, |sum, it| future::ready(Ok(sum + it.len() as u64))).await?;
    ensure!(received == bytes, "{received} of the file's {bytes} bytes arrived");
    Ok(())
}
