//! How long a group takes no writes after its leader dies.

use std::time::Duration;

use anyhow::Result;
use coppice_tests::within;
use nix::sys::signal::Signal;
use tokio::{
    task::JoinSet,
    time::{Instant, interval, sleep},
};

use super::{
    ELECTION_TIMEOUT_MS, Group, HEARTBEAT_MS, MEMBERS, etcd::Etcd, schedulers::Schedulers,
};
use crate::{
    figure::{Measurement, Target},
    sampling::{Times, scaled},
    servers::Servers,
};

/// No attempt waits for the last, since etcd holds a write that it has sent to a dead leader.
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(5);

pub async fn against_etcd(_: &Servers) -> Result<Measurement> {
    let kills = scaled(20, 2);
    let (schedulers, etcd) = (Schedulers::start().await?, Etcd::start().await?);
    let times =
        Times::interleave(kills, async || outage(&schedulers).await, async || outage(&etcd).await)
            .await?;
    let method = format!(
        "{kills} times on each side, the leader gets SIGKILL just after a write, and the other \
         two are asked in turn for a write every {BETWEEN_ATTEMPTS:?} until one succeeds. Both \
         have a heartbeat of {HEARTBEAT_MS} ms, an election timeout of {ELECTION_TIMEOUT_MS} ms \
         and pre-vote. Baseline: etcd."
    );
    let figures = vec![
        times.figure("without writes", 50).target(Target::RatioAtMost(1.0)),
        times.figure("without writes", 100),
    ];
    Ok(Measurement { method, figures })
}

async fn outage(group: &impl Group) -> Result<Duration> {
    let leader = group.settle().await?.member;
    // The kill is to fall anywhere between two heartbeats.
    sleep(Duration::from_millis(rand::random_range(0..HEARTBEAT_MS))).await;
    group.write(leader, 0).await?;
    let killed = Instant::now();
    group.server(leader).end(Signal::SIGKILL).await?;

    let first_write = async {
        let (mut attempts, mut pace) = (JoinSet::new(), interval(BETWEEN_ATTEMPTS));
        let mut survivors = (0..MEMBERS).filter(|member| *member != leader).cycle();
        loop {
            tokio::select! {
                _ = pace.tick() => attempts.extend(survivors.next().map(|it| group.write(it, 0))),
                Some(attempt) = attempts.join_next() => if let Ok(Ok(())) = attempt {
                    break killed.elapsed();
                },
            }
        }
    };
    let outage = within(30, "a write after the leader's death", first_write).await?;
    group.launch(leader)?;
    group.settle().await?;
    Ok(outage)
}
