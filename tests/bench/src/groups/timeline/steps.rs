//! What it costs to make each command a step.

use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_client::api::{CreateSandbox, StepState};
use coppice_tests::{Guest, until};
use tokio::time::sleep;

use crate::{
    figure::{Figure, Measurement, Target},
    sampling::{Times, samples, timed},
    servers::Servers,
};

/// After this long, the worker asks a guest whether it has changed before it begins a step.
const THINKING_TIME: Duration = Duration::from_millis(1200);
const BURSTS: usize = 3;

pub async fn idle_commands(servers: &Servers) -> Result<Measurement> {
    let (dev, proxy) = (servers.dev_on_s3().await?, servers.s3().await?.proxy());
    let request = CreateSandbox::default().checkpoint_s(None);
    let (plain, recorded) =
        (dev.create(&request).await?, dev.create(&request.timeline(1000)).await?);
    let (rounds, burst) = (samples(40, 10), samples(60, 15));
    // A new guest's first commands fault their pages in.
    run(&plain, 5).await?;
    run_and_save(&recorded, 5).await?;

    let latencies = async |rounds, pause| {
        let ours = async || {
            sleep(pause).await;
            let took = timed(run(&recorded, 1)).await;
            wait_until_saved(&recorded).await.and(took)
        };
        let baseline = async || {
            sleep(pause).await;
            timed(run(&plain, 1)).await
        };
        Times::interleave(rounds, ours, baseline).await
    };
    let before = proxy.traffic().uploaded;
    let prompt = latencies(rounds, Duration::ZERO).await?;
    let step_kib = (proxy.traffic().uploaded - before) as f64 / 1024.0 / (rounds + 1) as f64;
    let after_thinking = latencies(samples(11, 5), THINKING_TIME).await?;

    let ours = async || timed(run_and_save(&recorded, burst)).await;
    let bursts =
        Times::interleave(samples(BURSTS, 1), ours, async || timed(run(&plain, burst)).await);
    let [rate, plain_rate] = bursts.await?.percentile(50).map(|it| burst as f64 / it.as_secs_f64());

    Ok(Measurement {
        method: format!(
            "`true` through the API, in a sandbox with a timeline, with the bucket on S3. Baseline: \
             the same in a sandbox without one. A command follows at once on the saving of the last \
             step ({rounds} samples), or {} ms later. A burst is {burst} commands in a row, timed \
             until all their steps are saved. The bytes are all that was sent to the bucket for one \
             step, with its history and HTTP headers.",
            THINKING_TIME.as_millis()
        ),
        figures: vec![
            prompt.figure("answer", 50).target(Target::RatioAtMost(1.2)),
            after_thinking.figure("answer after a pause", 50).target(Target::RatioAtMost(1.2)),
            Figure::new("commands in a row", "per s", rate)
                .with_baseline(plain_rate)
                .target(Target::RatioAtLeast(0.5)),
            Figure::new("stored for an idle step", "KiB", step_kib).target(Target::Under(512.0)),
        ],
    })
}

async fn run(guest: &Guest, count: usize) -> Result<()> {
    for _ in 0..count {
        guest.sh("true").await?;
    }
    Ok(())
}

async fn run_and_save(guest: &Guest, count: usize) -> Result<()> {
    let earlier = guest.api().timeline(guest).await?.len();
    run(guest, count).await?;
    wait_until_saved(guest).await?;
    let made = guest.api().timeline(guest).await?.len() - earlier;
    ensure!(made == count, "{count} commands made {made} steps");
    Ok(())
}

async fn wait_until_saved(guest: &Guest) -> Result<()> {
    until("every step to be saved", async || {
        let steps = guest.api().timeline(guest).await?;
        Ok(steps.iter().all(|step| step.state == StepState::Saved))
    })
    .await
}
