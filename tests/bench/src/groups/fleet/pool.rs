//! The latency of a create that is served from a pool.

use std::time::Instant;

use anyhow::Result;
use coppice_client::api::{CreateSandbox, SetPool};
use coppice_tests::{
    fleet::{Fleet, FleetSpec},
    until,
};

use crate::{
    figure::{Measurement, Target},
    groups::first_command::time_first_output_via,
    sampling::{Times, scaled},
    servers::Servers,
};

const POOLED: u32 = 2;

pub async fn first_output(_: &Servers) -> Result<Measurement> {
    let plan = FleetSpec { namespaced: false, workers: 1, gateways: 1, ..FleetSpec::default() };
    let (fleet, rounds) = (Fleet::start(plan).await?, scaled(50, 2));
    let (api, running) = (fleet.api(), fleet.create(&CreateSandbox::default()).await?);
    api.set_pool("base", &SetPool::target(POOLED)).await?;
    // So no sample shares the machine with the refill that the one before set off.
    let full = async || {
        let is_full = async || Ok(api.pools().await?.iter().any(|pool| pool.ready == POOLED));
        until("the pool to fill", is_full).await
    };
    let ours = async || {
        full().await?;
        let start = Instant::now();
        let sandbox = api.create_sandbox(&CreateSandbox::default()).await?;
        let time = time_first_output_via(&api, &sandbox.id, start).await?;
        api.delete_sandbox(&sandbox.id).await?;
        Ok(time)
    };
    let baseline = async || {
        full().await?;
        time_first_output_via(&api, &running, Instant::now()).await
    };
    let times = Times::interleave(rounds, ours, baseline).await?;
    fleet.close().await?;
    Ok(Measurement {
        method: format!(
            "From the create request to the first output of `echo`, with a full pool of {POOLED}, \
             on 3 schedulers, a gateway and a worker. Baseline: the same command in a sandbox that \
             is running. {rounds} samples each."
        ),
        figures: vec![
            times.figure("pooled create to first output", 50).target(Target::RatioAtMost(2.0)),
            times.figure("pooled create to first output", 90),
            times.overhead(50),
        ],
    })
}
