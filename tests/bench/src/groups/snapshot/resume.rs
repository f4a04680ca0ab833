//! Resuming on the worker that suspended, whose cache is as the sandbox left it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use coppice_tests::{Dev, Guest};

use crate::{
    bare::PlainSnapshot,
    figure::{Measurement, Target},
    groups::first_command::{ECHO, discard, plain_sandbox, time_first_output},
    sampling::{Times, scaled},
    servers::Servers,
};

const TARGET: Target = Target::RatioAtMost(1.25);

pub async fn warm(servers: &Servers) -> Result<Measurement> {
    let (dev, rounds) = (servers.dev_on_s3().await?, scaled(20, 1));
    let model = first_generation(dev).await?;
    model.resume().await?;
    let mut plain = PlainSnapshot::take_from(dev, model).await?;
    let baseline = async || plain.first_output(ECHO).await;
    let times = Times::interleave(rounds, async || first_resume(dev).await, baseline).await?;
    Ok(Measurement {
        method: format!(
            "From the resume request to the first output of `echo`, each time for a sandbox that \
             was suspended once. Baseline: the bare VMM on plain files of one such snapshot. \
             {rounds} samples each."
        ),
        figures: vec![
            times.figure("resume to first output", 50).target(TARGET),
            times.overhead(50),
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
        figures: vec![times.figure("resume to first output", 50).target(TARGET)],
    })
}

async fn first_generation(dev: &Arc<Dev>) -> Result<Guest> {
    let guest = dev.create(&plain_sandbox()).await?;
    time_first_output(dev, &guest, Instant::now()).await?;
    work_and_suspend(&guest).await.map(|()| guest)
}

async fn work_and_suspend(guest: &Guest) -> Result<()> {
    guest.write(&format!("/root/{:016x}", rand::random::<u64>()), &[b'x'; 16 << 10]).await?;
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
