//! Fails one node after another, and brings each back.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use anyhow::{Context, Result};
use coppice_client::api::ChangeWorker;
use coppice_mesh::Role;
use coppice_tests::{
    fleet::{Fleet, Node},
    retry_request,
};
use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{Instant, sleep};

use super::is_never_killed;
use crate::sampling::scaled;

const OUTAGE_MS: Range<u64> = 0..8000;

/// Returns how often each kind of fault came.
pub async fn inject(fleet: &Fleet, seed: u64, end: Instant) -> Result<BTreeMap<String, u64>> {
    let (mut random, mut tally) = (StdRng::seed_from_u64(seed), BTreeMap::new());
    loop {
        sleep(Duration::from_millis(random.random_range(scaled(2000..20_000, 0..2000)))).await;
        if Instant::now() > end {
            return Ok(tally);
        }
        let node = fleet.nodes().choose(&mut random).context("a fleet has nodes")?;
        let fault = if is_never_killed(node) {
            node.process()?.signal(Signal::SIGSTOP);
            "frozen"
        } else if node.role == Role::Worker && random.random_ratio(1, 3) {
            lose(fleet, node).await?;
            "lost with its disk"
        } else {
            node.kill().await?;
            "killed"
        };
        sleep(Duration::from_millis(random.random_range(OUTAGE_MS))).await;
        fleet.ensure_running().await.with_context(|| format!("after {} was {fault}", node.name))?;
        *tally.entry(format!("{} {fault}", node.role)).or_default() += 1;
    }
}

/// Destroys a worker with its VMs, and declares it lost. It comes back as a new machine of the same
/// name.
async fn lose(fleet: &Fleet, worker: &Node) -> Result<()> {
    worker.destroy().await?;
    let (api, now) = (fleet.api(), ChangeWorker::default());
    retry_request(async || api.declare_lost(&worker.name, &now).await).await?;
    fleet.give_token(worker)
}
