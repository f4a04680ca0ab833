//! Every benchmark. A new one is a function, and a line in [`ALL`].

mod consensus;
mod density;
mod egress;
mod first_command;
mod fleet;
mod loadtest;
mod memory;
mod pager;
mod phases;
mod random_file;
mod sandbox;
mod sdks;
mod snapshot;
mod soak;
mod timeline;
mod uploads;
mod volumes;
mod workload;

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
    bench!("sandbox/disk", Guests, sandbox::disk::bandwidth),
    bench!("sandbox/rebuild", Guests, sandbox::templates::rebuild),
    bench!("sandbox/template", Guests, sandbox::templates::create_from_large),
    bench!("snapshot/upload", Guests, snapshot::upload::tenth_snapshot),
    bench!("snapshot/extents", Host, snapshot::store::one_page),
    bench!("snapshot/suspend", Guests, snapshot::suspend::ten_times_the_size),
    bench!("snapshot/generations", Guests, snapshot::resume::aged),
    bench!("snapshot/cold", Guests, snapshot::cold::scattered_read),
    bench!("snapshot/branch", Guests, snapshot::branch::eight_ways),
    bench!("snapshot/store", Host, snapshot::store::against_restic),
    bench!("snapshot/working-sets", Host, snapshot::working_sets::sixteen_at_once),
    bench!("uploads/memory", Guests, uploads::memory),
    bench!("uploads/disk", Guests, uploads::disk),
    bench!("uploads/template", Guests, uploads::template),
    bench!("memory/freed", Guests, memory::returned::freed),
    bench!("memory/cache", Guests, memory::returned::page_cache),
    bench!("memory/resumed", Guests, memory::resumed::against_running),
    bench!("memory/heaps", Guests, memory::heaps::after_churn),
    bench!("resume/standby", Guests, snapshot::resume::standby),
    bench!("resume/restore", Guests, snapshot::resume::restore),
    bench!("timeline/read", Guests, timeline::read::small_file),
    bench!("timeline/diff", Guests, timeline::diff::ten_times_the_tree),
    bench!("timeline/steps", Guests, timeline::steps::idle_commands),
    bench!("phases/breakdown", Guests, phases::breakdown),
    bench!("pager/faults", Host, pager::faults),
    bench!("pager/disk", Host, pager::disk::against_direct_io),
    bench!("pager/idle", Host, pager::idle::hundred_vms),
    bench!("volumes/large", Host, volumes::files::large),
    bench!("volumes/small", Host, volumes::files::small),
    bench!("volumes/mount", Host, volumes::sizes::mount),
    bench!("volumes/copy", Guests, volumes::sizes::copy_and_create),
    bench!("egress/relay", Host, egress::speed::relay),
    bench!("egress/tls", Host, egress::speed::tls),
    bench!("egress/idle", Host, egress::idle::slots),
    bench!("fleet/pool", Guests, fleet::pool::first_output),
    bench!("fleet/commits", Host, consensus::commits::against_etcd),
    bench!("fleet/creates", Host, fleet::creates::against_etcd),
    bench!("fleet/webhook", Host, fleet::webhook::creates_with_one),
    bench!("fleet/failover", Host, consensus::failover::against_etcd),
    bench!("fleet/keys", Host, fleet::keys::one_for_each_visitor),
    bench!("fleet/records", Host, fleet::records::ten_times_as_many),
    bench!("fleet/console", Host, fleet::console::first_page),
    bench!("fleet/usage", Host, fleet::usage::month_by_label),
    bench!("sdks/python", Host, sdks::python),
    bench!("sdks/python-async", Host, sdks::python_async),
    bench!("sdks/typescript", Host, sdks::typescript),
    bench!("density/bursts", Guests, density::against_last_release),
    bench!("loadtest/plan", Guests, loadtest::prediction),
    bench!("soak/faults", Guests, soak::with_faults),
];

impl Bench {
    pub fn group(&self) -> &str {
        self.name.split_once('/').map_or(self.name, |(group, _)| group)
    }
}

/// The benchmarks that a list of names and groups, separated by commas, selects.
pub fn select(names: Option<&str>) -> Result<Vec<&'static Bench>> {
    let Some(names) = names else { return Ok(ALL.iter().collect()) };
    let selects = |name: &str, bench: &Bench| name == bench.name || name == bench.group();
    for name in names.split(',') {
        ensure!(
            ALL.iter().any(|bench| selects(name, bench)),
            "no benchmark or group is called {name:?}; there are {}",
            Vec::from_iter(ALL.iter().map(|bench| bench.name)).join(", ")
        );
    }
    Ok(ALL.iter().filter(|bench| names.split(',').any(|name| selects(name, bench))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_names_select_each_benchmark_once_and_a_wrong_one_is_refused() {
        let chosen = select(Some("resume,uploads/disk,resume/standby")).unwrap();
        let names = Vec::from_iter(chosen.iter().map(|bench| bench.name));
        assert_eq!(names, ["uploads/disk", "resume/standby", "resume/restore"]);
        assert!(select(Some("resume,uplods")).is_err_and(|it| it.to_string().contains("uplods")));
    }
}
