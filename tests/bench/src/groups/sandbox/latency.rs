//! Creating a sandbox and running a command, with Coppice and without.

use anyhow::{Context, Result, ensure};
use coppice_client::api::RunCommand;

use crate::{
    bare::{Agent, Namespace, PlainSnapshot},
    figure::{Measurement, Target},
    groups::first_command::{ECHO, plain_sandbox, time_create},
    sampling::{Times, scaled, timed},
    servers::Servers,
};

const TARGET: Target = Target::RatioAtMost(1.25);

pub async fn create(servers: &Servers) -> Result<Measurement> {
    let (dev, rounds) = (servers.dev().await?, scaled(200, 2));
    let mut plain = PlainSnapshot::take_from(dev, dev.create(&plain_sandbox()).await?).await?;
    let ours = async || time_create(dev).await;
    let times = Times::interleave(rounds, ours, async || plain.first_output(ECHO).await).await?;
    Ok(Measurement {
        method: format!(
            "From the create request to the first output of `echo`, with no other sandbox running. \
             Baseline: the bare VMM restoring the same snapshot from plain files and running the \
             same command. {rounds} samples each."
        ),
        figures: vec![
            times.figure("create to first output", 50).target(TARGET),
            times.figure("create to first output", 99).target(TARGET),
            times.overhead(50),
            times.overhead(99),
        ],
    })
}

pub async fn command(servers: &Servers) -> Result<Measurement> {
    let (dev, rounds) = (servers.dev().await?, scaled(500, 5));
    let (api, guest) = (dev.api(), dev.create(&plain_sandbox()).await?);
    let agent = Agent::connect(&Namespace::of(guest.vm()?.vmm()?)?).await?;
    let mut agent = agent.context("a running guest lost a packet")?;
    let through_api = async || {
        let result = api.run(&guest, &RunCommand::argv(["true"])).await?;
        ensure!(result.exit_code == Some(0), "`true` failed: {result:?}");
        Ok(())
    };
    let times = Times::interleave(
        rounds,
        async || timed(through_api()).await,
        async || timed(agent.run(&["true"])).await,
    )
    .await?;
    Ok(Measurement {
        method: format!(
            "One `true` through the API, to its exit status. Baseline: the same call straight to \
             the same agent. Both keep their connection open. {rounds} samples each."
        ),
        figures: vec![
            times.figure("one `true`", 50).target(TARGET),
            times.figure("one `true`", 99),
            times.overhead(50),
            times.overhead(99),
        ],
    })
}
