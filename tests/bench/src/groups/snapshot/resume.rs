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

/// What a sandbox has done before its suspend. The more memory that changes, the slower a restore.
const NEARLY_IDLE: &str = "echo hello";
const RAN_PYTHON: &str = "python3 -c 'import asyncio, json'";
const HOLDS_96_MIB: &str = "yes | head -c 96M > /dev/shm/held";

pub async fn restore(servers: &Servers) -> Result<Measurement> {
    // In the lab an S3 server is emulated too, and an empty store takes minutes to fill.
    let (dev, source) = if Settings::get().in_lab {
        (servers.dev().await?, "a store in a local directory")
    } else {
        (servers.dev_on_s3().await?, "the worker's chunk cache")
    };
    let on_qemu = Settings::get().vmm == "qemu";
    let (baseline, limit) = if on_qemu {
        ("the bare VMM on plain files of one such snapshot", 1.1)
    } else {
        ("the same from a create request", 1.25)
    };
    let (many, few, mut figures) = (samples(20, 5), samples(7, 3), Vec::new());
    for (name, script, rounds) in [
        ("nearly idle", NEARLY_IDLE, many),
        ("after Python", RAN_PYTHON, few),
        ("holding 96 MiB", HOLDS_96_MIB, few),
    ] {
        let ours = async || first_resume(dev, script).await;
        let times = if on_qemu {
            let mut plain = plain_first_generation(dev, script).await?;
            Times::interleave(rounds, ours, async || plain.first_output(ECHO).await).await?
        } else {
            Times::interleave(rounds, ours, async || time_create(dev).await).await?
        };
        figures.push(times.figure(name, 50).target(Target::RatioAtMost(limit)));
    }
    Ok(Measurement {
        method: format!(
            "From the resume request to the first output of `echo`, with standby off, each time \
             for a sandbox that was suspended once. Its chunks come from {source}. The first two \
             are small enough for an overlay, and the third gets a memory file of its own. \
             Baseline: {baseline}. {many} samples each for the first, and {few} for the others."
        ),
        figures,
    })
}

pub async fn aged(servers: &Servers) -> Result<Measurement> {
    let (dev, (generations, rounds)) = (servers.dev_on_s3().await?, scaled((200, 15), (2, 1)));
    let old = first_generation(dev, NEARLY_IDLE).await?;
    for _ in 1..generations {
        old.resume().await?;
        work_and_suspend(&old).await?;
    }
    let ours = async || {
        let time = resume(dev, &old).await?;
        work_and_suspend(&old).await.map(|()| time)
    };
    let times =
        Times::interleave(rounds, ours, async || first_resume(dev, NEARLY_IDLE).await).await?;
    Ok(Measurement {
        method: format!(
            "From the resume request to the first output of `echo`, after {generations} and more \
             generations that each wrote a file. Baseline: the same for sandboxes in their first. \
             {rounds} samples each."
        ),
        figures: vec![times.figure("resume to first output", 50).target(Target::RatioAtMost(1.25))],
    })
}

async fn first_generation(dev: &Arc<Dev>, script: &str) -> Result<Guest> {
    let guest = dev.create(&plain_sandbox()).await?;
    time_first_output(dev, &guest, Instant::now()).await?;
    guest.sh(script).await?;
    work_and_suspend(&guest).await.map(|()| guest)
}

/// A resumed sandbox may map its template's memory, so this copies one that was created from the
/// snapshot.
async fn plain_first_generation(dev: &Arc<Dev>, script: &str) -> Result<PlainSnapshot> {
    let source = dev.create(&plain_sandbox()).await?;
    time_first_output(dev, &source, Instant::now()).await?;
    source.sh(script).await?;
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

async fn first_resume(dev: &Arc<Dev>, script: &str) -> Result<Duration> {
    let guest = first_generation(dev, script).await?;
    let time = resume(dev, &guest).await?;
    discard(dev, &guest).await.map(|()| time)
}

async fn resume(dev: &Dev, guest: &Guest) -> Result<Duration> {
    let start = Instant::now();
    guest.resume().await?;
    time_first_output(dev, guest, start).await
}
