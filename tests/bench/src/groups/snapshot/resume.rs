//! Resuming on the worker that suspended, whose cache is as the sandbox left it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use coppice_client::api::CreateSandbox;
use coppice_tests::{Dev, DevOptions, Guest, Settings, scaled_timeout};
use tokio::time::sleep;

use crate::{
    bare::PlainSnapshot,
    figure::{Measurement, Target},
    groups::first_command::{ECHO, discard, plain_sandbox, time_create, time_first_output},
    sampling::{Times, samples, scaled},
    servers::{Servers, start_empty},
};

pub async fn standby(_: &Servers) -> Result<Measurement> {
    let dev = start_empty(DevOptions::default().seeded().standby()).await?;
    let (guest, rounds) = (dev.create(&plain_sandbox()).await?, samples(20, 7));
    let vmm = guest.vm()?.vmm()?;
    // Neither sample should pay for what the step before it left running.
    let settle = async || sleep(scaled_timeout(1) / 10).await;
    let ours = async || {
        work(&guest).await?;
        guest.suspend().await?;
        settle().await;
        let time = resume(&dev, &guest).await?;
        ensure!(vmm.is_alive(), "the sandbox was restored, and not resumed from standby");
        Ok(time)
    };
    let baseline = async || {
        settle().await;
        time_first_output(&dev, &guest, Instant::now()).await
    };
    let times = Times::interleave(rounds, ours, baseline).await.with_context(|| dev.log_tail())?;
    dev.close().await?;
    Ok(Measurement {
        method: format!(
            "From the resume request to the first output of `echo`, on the worker that suspended \
             the sandbox and kept its VM on standby. Baseline: `echo` in the same sandbox while it \
             runs. {rounds} samples each."
        ),
        figures: vec![times.figure("resume to first output", 50).target(Target::RatioAtMost(2.0))],
    })
}

pub async fn restore(servers: &Servers) -> Result<Measurement> {
    let (dev, rounds) = (servers.dev().await?, samples(20, 5));
    let ours = async || first_resume(dev).await;
    let (times, baseline, limit) = if Settings::get().vmm == "qemu" {
        let mut plain = plain_first_generation(dev).await?;
        let bare = async || plain.first_output(ECHO).await;
        let baseline = "the bare VMM on plain files of one such snapshot";
        (Times::interleave(rounds, ours, bare).await?, baseline, 1.1)
    } else {
        let create = async || time_create(dev).await;
        (Times::interleave(rounds, ours, create).await?, "the same from a create request", 1.25)
    };
    Ok(Measurement {
        method: format!(
            "From the resume request to the first output of `echo`, with standby off, each time \
             for a sandbox that was suspended once. Its chunks are in the worker's cache. \
             Baseline: {baseline}. {rounds} samples each."
        ),
        figures: vec![
            times.figure("resume to first output", 50).target(Target::RatioAtMost(limit)),
        ],
    })
}

pub async fn aged(servers: &Servers) -> Result<Measurement> {
    let (dev, (generations, rounds)) = (servers.dev_on_s3().await?, scaled((200, 15), (2, 1)));
    let old = first_generation(dev).await?;
    for _ in 1..generations {
        old.resume().await?;
        work_and_suspend(&old).await?;
    }
    let ours = async || {
        let time = resume(dev, &old).await?;
        work_and_suspend(&old).await.map(|()| time)
    };
    let times = Times::interleave(rounds, ours, async || first_resume(dev).await).await?;
    Ok(Measurement {
        method: format!(
            "From the resume request to the first output of `echo`, after {generations} and more \
             generations that each wrote a file. Baseline: the same for sandboxes in their first. \
             {rounds} samples each."
        ),
        figures: vec![times.figure("resume to first output", 50).target(Target::RatioAtMost(1.25))],
    })
}

async fn first_generation(dev: &Arc<Dev>) -> Result<Guest> {
    let guest = dev.create(&plain_sandbox()).await?;
    time_first_output(dev, &guest, Instant::now()).await?;
    work_and_suspend(&guest).await.map(|()| guest)
}

/// A resumed sandbox may map its template's memory, so this copies one that was created from the
/// snapshot.
async fn plain_first_generation(dev: &Arc<Dev>) -> Result<PlainSnapshot> {
    let source = dev.create(&plain_sandbox()).await?;
    time_first_output(dev, &source, Instant::now()).await?;
    work(&source).await?;
    let request = CreateSandbox::default().snapshot(source.snapshot().await?.id);
    discard(dev, &source).await?;
    PlainSnapshot::take_from(dev, dev.create(&request).await?).await
}

async fn work(guest: &Guest) -> Result<()> {
    guest.write(&format!("/root/{:016x}", rand::random::<u64>()), &[b'x'; 16 << 10]).await
}

async fn work_and_suspend(guest: &Guest) -> Result<()> {
    work(guest).await?;
    guest.suspend().await?;
    guest.wait_released().await
}

async fn first_resume(dev: &Arc<Dev>) -> Result<Duration> {
    let guest = first_generation(dev).await?;
    let time = resume(dev, &guest).await?;
    discard(dev, &guest).await.map(|()| time)
}

async fn resume(dev: &Dev, guest: &Guest) -> Result<Duration> {
    let start = Instant::now();
    guest.resume().await?;
    time_first_output(dev, guest, start).await
}
