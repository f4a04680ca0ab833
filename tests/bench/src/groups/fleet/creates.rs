//! How many whole creates a second the control plane carries.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_client::api::CreateSandbox;
use coppice_mesh::Role;
use coppice_tests::fleet::{Fleet, FleetSpec};
use futures::future::try_join_all;

use super::start_workers;
use crate::{
    figure::{Figure, Measurement, Target},
    groups::consensus::{Work, cpu_time, etcd::Etcd},
    sampling::scaled,
    servers::Servers,
};

pub const CALLERS: usize = 256;
/// More than any machine makes in the time.
pub const ROOM: usize = 5_000_000;

pub async fn against_etcd(_: &Servers) -> Result<Measurement> {
    let (workers, time) = scaled((1000, Duration::from_secs(15)), (50, Duration::from_secs(2)));
    // etcd goes first and last, and never shares the machine with the workers' heartbeats.
    let (etcd, mut puts) = (Etcd::start().await?, Work::default());
    Work::default().add(&etcd, CALLERS, time / 10).await?;
    puts.add(&etcd, CALLERS, time / 2).await?;

    let fleet = Fleet::start(FleetSpec {
        namespaced: false,
        workers: 0,
        gateways: 1,
        ..FleetSpec::default()
    })
    .await?;
    let simulated = start_workers(&fleet, workers, ROOM).await?;
    create_for(&fleet, time / 10).await?;
    let (leader, term) = (fleet.leader().await?.process()?, fleet.members()?.term);
    let cpu = || -> Result<[Duration; 3]> {
        let of = |role| fleet.all(role).map(|it| cpu_time(it.process()?)).sum::<Result<_>>();
        Ok([of(Role::Scheduler)?, cpu_time(leader)?, of(Role::Gateway)?])
    };
    let (before, start) = (cpu()?, Instant::now());
    let creates = create_for(&fleet, time).await? as f64;
    let (rate, after) = (creates / start.elapsed().as_secs_f64(), cpu()?);
    let elections = (fleet.members()?.term - term) as f64;
    drop((simulated, fleet));

    puts.add(&etcd, CALLERS, time / 2).await?;
    let [schedulers, leader, gateway] =
        [0, 1, 2].map(|it| (after[it] - before[it]).as_secs_f64() * 1e6 / creates);
    Ok(Measurement {
        method: format!(
            "{CALLERS} callers create sandboxes for {time:?} through one gateway's HTTP API, with \
             an audit log, 3 schedulers and {workers} simulated workers, each with its own mutual \
             TLS. A create is two commits, an assignment and a report. Baseline: as many callers' puts \
             in etcd, for half that time before and half after."
        ),
        figures: vec![
            Figure::new("creates", "/s", rate)
                .with_baseline(puts.per_second())
                .target(Target::RatioAtLeast(0.25)),
            Figure::new("the schedulers' CPU for each", "µs", schedulers)
                .with_baseline(puts.cpu_micros_each()),
            Figure::new("of that, the leader's", "µs", leader),
            Figure::new("the gateway's CPU for each", "µs", gateway),
            Figure::new("elections under this load", "", elections).target(Target::Under(1.0)),
        ],
    })
}

/// Returns how many were made.
pub async fn create_for(fleet: &Fleet, time: Duration) -> Result<u64> {
    let (api, start) = (fleet.api(), Instant::now());
    let caller = async |_| {
        let mut creates = 0;
        while start.elapsed() < time {
            api.create_sandbox(&CreateSandbox::default()).await?;
            creates += 1;
        }
        anyhow::Ok(creates)
    };
    let counts = try_join_all((0..CALLERS).map(caller)).await;
    Ok(counts.with_context(|| fleet.log_tail())?.iter().sum())
}
