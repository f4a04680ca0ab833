//! Three schedulers, two workers and two gateways behind HAProxy, each of which can fail.

mod backups;
mod console;
mod events;
mod gateways;
mod history;
mod loadtest;
mod mcp;
mod metrics;
mod mounts;
mod placement;
mod python_sdk;
mod runbook;
mod schedulers;
mod shutdown;
mod standby;
mod starts;
mod steps;
mod stored_files;
mod templates;
mod traces;
mod trust;
mod typescript_sdk;
mod undo;
mod volume_recovery;
mod webhooks;
mod workers;

use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_mesh::Role;
use coppice_tests::{
    Guest,
    fleet::{Fleet, Node},
    retry_request,
};

use crate::case::Case;

type T = Arc<Fleet>;

pub fn cases() -> Vec<Case> {
    let topics = [
        placement::cases(),
        backups::cases(),
        volume_recovery::cases(),
        undo::cases(),
        runbook::cases(),
        gateways::cases(),
        loadtest::cases(),
        templates::cases(),
        mcp::cases(),
        python_sdk::cases(),
        typescript_sdk::cases(),
        metrics::cases(),
        traces::cases(),
        trust::cases(),
        console::cases(),
        workers::cases(),
        events::cases(),
        shutdown::cases(),
        standby::cases(),
        history::cases(),
        starts::cases(),
        stored_files::cases(),
        steps::cases(),
        mounts::cases(),
        webhooks::cases(),
        schedulers::cases(),
    ];
    let in_fleet = |mut case: Case| {
        case.name.insert_str(0, "fleet::");
        case
    };
    topics.into_iter().flatten().map(in_fleet).collect()
}

/// The worker that has the sandbox, and the other one.
async fn hosts<'a>(t: &'a Fleet, guest: &Guest) -> Result<(&'a Node, &'a Node)> {
    let own = t.node(&guest.record().await?.worker.context("it has no worker")?)?;
    let other = t.all(Role::Worker).find(|worker| worker.name != own.name);
    Ok((own, other.context("there is one worker")?))
}

fn running(t: &Fleet) -> Vec<&Node> {
    t.nodes().iter().filter(|node| node.process().is_ok()).collect()
}

/// The VMs on all workers that have a process.
fn live_vms(t: &Fleet) -> Vec<coppice_tests::host::Vm> {
    let all = t.all(Role::Worker).flat_map(|worker| worker.resources.vms());
    all.filter(|vm| !vm.processes().is_empty()).collect()
}
