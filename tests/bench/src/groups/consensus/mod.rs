//! Three schedulers beside three members of etcd, all on loopback and syncing to the same disk.

pub mod commits;
pub mod etcd;
pub mod failover;
mod schedulers;

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use coppice_tests::{Server, host::Process};
use futures::future::try_join_all;
use tokio::time::Instant;

pub const MEMBERS: usize = 3;
/// etcd's defaults, and ours.
const HEARTBEAT_MS: u64 = 100;
const ELECTION_TIMEOUT_MS: u64 = 1000;
const VALUE_BYTES: usize = 256;
const KEYS: usize = 16;

/// A Raft group, whose members are numbered from zero.
pub trait Group {
    fn server(&self, member: usize) -> &Server;

    /// Starts a member again, on the data that it has.
    fn launch(&self, member: usize) -> Result<()>;

    /// Waits until every member follows one leader and lacks nothing.
    async fn settle(&self) -> Result<ElectedLeader>;

    /// Has a member commit one small value.
    fn write(&self, member: usize, key: usize)
    -> impl Future<Output = Result<()>> + Send + 'static;
}

pub struct ElectedLeader {
    pub member: usize,
    pub term: u64,
}

/// What a group did under load. Runs add up.
#[derive(Clone, Copy, Default)]
pub struct Work {
    writes: u64,
    time: Duration,
    /// The CPU time of all the group's members.
    cpu: Duration,
    pub elections: u64,
}

impl Work {
    /// Has callers write to the leader, each one value after another.
    pub async fn add(&mut self, group: &impl Group, callers: usize, time: Duration) -> Result<()> {
        let lead = group.settle().await?;
        let cpu = || -> Result<Duration> {
            (0..MEMBERS).map(|member| cpu_time(group.server(member).process()?)).sum()
        };
        let (cpu_before, start) = (cpu()?, Instant::now());
        let caller = async |caller: usize| {
            let mut writes = 0;
            while start.elapsed() < time {
                group.write(lead.member, caller % KEYS).await?;
                writes += 1;
            }
            anyhow::Ok(writes)
        };
        self.writes += try_join_all((0..callers).map(caller)).await?.iter().sum::<u64>();
        self.time += start.elapsed();
        self.cpu += cpu()? - cpu_before;
        self.elections += group.settle().await?.term - lead.term;
        Ok(())
    }

    pub fn per_second(&self) -> f64 {
        self.writes as f64 / self.time.as_secs_f64()
    }

    pub fn cpu_micros_each(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / self.writes as f64
    }
}

/// A process's user and system CPU time, to a hundredth of a second.
pub fn cpu_time(process: Process) -> Result<Duration> {
    let stat = fs::read_to_string(process.path("stat"))?;
    let (_, after_name) = stat.rsplit_once(") ").context("a process has a name")?;
    let ticks = after_name.split(' ').skip(11).take(2).map(str::parse::<u64>);
    Ok(Duration::from_millis(10 * ticks.sum::<Result<u64, _>>()?))
}
