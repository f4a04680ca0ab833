//! Every benchmark. A new one is a function, and a line in [`ALL`].

mod consensus;
mod egress;
mod first_command;
mod fleet;
mod loadtest;
mod pager;
mod phases;
mod random_file;
mod sandbox;
mod snapshot;
mod soak;

use anyhow::{Result, ensure};
use futures::future::LocalBoxFuture;

use crate::{figure::Measurement, servers::Servers};

pub struct Bench {
    /// `group/bench`.
    pub name: &'static str,
    pub subject: Subject,
    pub run: fn(&Servers) -> LocalBoxFuture<'_, Result<Measurement>>,
}

/// What a benchmark measures, which decides whether emulation colours its figures.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Guests,
    Host,
}

macro_rules! bench {
    ($name:literal, $subject:ident, $run:path) => {
        Bench { name: $name, subject: Subject::$subject, run: |servers| Box::pin($run(servers)) }
    };
}

/// A group's benchmarks stand together, since they share a [`Servers`].
const ALL: &[Bench] = &[
    bench!("sandbox/create", Guests, sandbox::latency::create),
    bench!("sandbox/command", Guests, sandbox::latency::command),
    bench!("sandbox/streaming", Guests, sandbox::streaming::host_memory),
    bench!("sandbox/uploads", Guests, sandbox::uploads::synced),
    bench!("sandbox/rebuild", Guests, sandbox::templates::rebuild),
    bench!("sandbox/template", Guests, sandbox::templates::create_from_large),
    bench!("snapshot/upload", Guests, snapshot::upload::tenth_snapshot),
    bench!("snapshot/extents", Host, snapshot::store::one_page),
    bench!("snapshot/suspend", Guests, snapshot::suspend::ten_times_the_size),
    bench!("snapshot/resume", Guests, snapshot::resume::warm),
    bench!("snapshot/generations", Guests, snapshot::resume::aged),
    bench!("snapshot/cold", Guests, snapshot::cold::scattered_read),
    bench!("snapshot/branch", Guests, snapshot::branch::eight_ways),
    bench!("snapshot/store", Host, snapshot::store::against_restic),
    bench!("snapshot/working-sets", Host, snapshot::working_sets::sixteen_at_once),
    bench!("phases/breakdown", Guests, phases::breakdown),
    bench!("pager/faults", Host, pager::faults),
    bench!("egress/relay", Host, egress::speed::relay),
    bench!("egress/tls", Host, egress::speed::tls),
    bench!("egress/idle", Host, egress::idle::slots),
    bench!("fleet/pool", Guests, fleet::pool::first_output),
    bench!("fleet/commits", Host, consensus::commits::against_etcd),
    bench!("fleet/creates", Host, fleet::creates::against_etcd),
    bench!("fleet/failover", Host, consensus::failover::against_etcd),
    bench!("fleet/records", Host, fleet::records::ten_times_as_many),
    bench!("loadtest/plan", Guests, loadtest::prediction),
    bench!("soak/faults", Guests, soak::with_faults),
];

impl Bench {
    pub fn group(&self) -> &str {
        self.name.split_once('/').map_or(self.name, |(group, _)| group)
    }
}

pub fn select(name: Option<&str>) -> Result<Vec<&'static Bench>> {
    let is_meant = |bench: &&Bench| name.is_none_or(|it| it == bench.name || it == bench.group());
    let chosen: Vec<_> = ALL.iter().filter(is_meant).collect();
    ensure!(
        !chosen.is_empty(),
        "no benchmark or group is called {:?}; there are {}",
        name.unwrap_or_default(),
        Vec::from_iter(ALL.iter().map(|bench| bench.name)).join(", ")
    );
    Ok(chosen)
}
