//! Fails one node after another, and brings each back. Meanwhile it kills pagers' processes.

use std::{collections::BTreeMap, fs, ops::Range, time::Duration};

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
const PAGER_KILL_INTERVAL_MS: Range<u64> = 500..5000;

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

/// Kills the server or the holder of a pager, again and again, and returns how often. It spares the
/// worker whose memory is watched.
pub async fn kill_pagers(fleet: &Fleet, seed: u64, end: Instant) -> Result<u64> {
    let (mut random, mut kills) = (StdRng::seed_from_u64(seed), 0);
    let workers = Vec::from_iter(fleet.all(Role::Worker).filter(|node| !is_never_killed(node)));
    while Instant::now() < end {
        sleep(Duration::from_millis(random.random_range(PAGER_KILL_INTERVAL_MS))).await;
        let worker = workers.choose(&mut random).context("a fleet has workers")?;
        // A worker that is down or starting may have no pager, or be replacing its server.
        let Ok((200, _)) = worker.http_get("/readyz") else { continue };
        let (server, holder) = (worker.resources.pager_server(), worker.resources.pager_holder());
        if let (Ok(server), Ok(holder)) = (server, holder) {
            let victim = if random.random_ratio(1, 5) { holder } else { server };
            victim.signal(Signal::SIGKILL);
            kills += 1;
        }
    }
    Ok(kills)
}

/// How many sandboxes have failed with their pager, as the workers' logs tell.
pub fn count_pager_deaths(fleet: &Fleet) -> Result<usize> {
    let count =
        |worker: &Node| Ok(fs::read_to_string(worker.file("log"))?.matches("pager_died").count());
    fleet.all(Role::Worker).map(count).sum()
}

/// Destroys a worker with its VMs, and declares it lost. It comes back as a new machine of the same
/// name.
async fn lose(fleet: &Fleet, worker: &Node) -> Result<()> {
    worker.destroy().await?;
    let (api, now) = (fleet.api(), ChangeWorker::default());
    retry_request(async || api.declare_lost(&worker.name, &now).await).await?;
    fleet.give_token(worker)
}
