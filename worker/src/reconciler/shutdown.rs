//! Saves the sandboxes of a host that is shutting down.
//!
//! ```text
//! tell the scheduler ─┐
//! flush every disk ───┴─► evict each sandbox ─► leave: flush whatever is left
//!                         (until the time is up, or the leader or the bucket is away)
//! ```

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use coppice_proto::{
    Code,
    cluster::{State, evict_request::Cause},
};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use tokio::time::{sleep, timeout};

use super::{
    backend::HostBackend,
    context::Context,
    eviction::{Candidate, evict},
    standby::DropReason,
    table::SandboxTable,
};
use crate::placement::PlacementId;

/// An election takes a few seconds, so a leader that is unreachable for longer is unlikely to
/// return soon.
const LEADER_TIMEOUT: Duration = Duration::from_secs(15);
/// A worker that holds nothing waits only this long to tell the scheduler that it is going.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(1);
const ATTEMPTS: u32 = 3;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct ShutdownLimits {
    pub timeout: Duration,
    /// How many sandboxes are evicted at once.
    pub concurrency: usize,
}

pub struct Shutdown<'a> {
    pub context: &'a Context,
    pub table: &'a SandboxTable,
}

impl Shutdown<'_> {
    pub async fn run(self, limits: ShutdownLimits) -> Result<()> {
        let lease = &self.context.lease;
        lease.announce_shutdown();
        self.table.end_standbys(usize::MAX, DropReason::Shutdown);
        let evacuate = async {
            // Disks come first, since the host may lose power long before the timeout.
            let announced = timeout(ANNOUNCE_TIMEOUT, lease.shutdown_is_known());
            _ = tokio::join!(flush_disks(&*self.context.backend), announced);
            tokio::select! {
                biased;
                outcome = self.evict_all(limits.concurrency) => outcome,
                () = lease.unanswered_for(LEADER_TIMEOUT) => bail!("no leader can be reached"),
            }
        };
        let late = |_| anyhow!("the time limit of {} s has passed", limits.timeout.as_secs());
        timeout(limits.timeout, evacuate).await.map_err(late)?
    }

    /// Loops until each sandbox has been tried, including those that were still starting.
    async fn evict_all(&self, concurrency: usize) -> Result<()> {
        let (mut tried, evicted) = (BTreeSet::new(), AtomicUsize::new(0));
        loop {
            let is_known = self.table.is_synced() || self.context.backend.placements()?.is_empty();
            let mut round = self.table.candidates();
            // A failed sandbox has only its disk, which outlasts a shutdown.
            round.retain(|it| it.state != State::Failed);
            if is_known && round.iter().all(|it| tried.contains(&it.placement)) {
                ensure!(round.is_empty(), "{} of its sandboxes could not be saved", round.len());
                return Ok(());
            }
            round.retain(|it| it.state != State::Unspecified && tried.insert(it.placement.clone()));
            if round.is_empty() {
                sleep(POLL_INTERVAL).await;
            }
            // If time runs out, the sandboxes that were used last have the most to lose.
            round.sort_by_key(|it| it.unused_for);
            let evict = |candidate| self.evict_with_retries(candidate, &evicted);
            stream::iter(round).map(Ok).try_for_each_concurrent(concurrency, evict).await?;
        }
    }

    /// Returns an error only if evicting the other sandboxes is pointless too.
    async fn evict_with_retries(&self, candidate: Candidate, evicted: &AtomicUsize) -> Result<()> {
        let mut failures = 0;
        while failures < ATTEMPTS {
            let before = evicted.load(Relaxed);
            let outcome = evict(&self.context.schedulers, &candidate, Cause::HostShutdown).await;
            let Err(error) = outcome else {
                evicted.fetch_add(1, Relaxed);
                break;
            };
            match error.code {
                // The store has retried for a long time already, and took no other snapshot either.
                Code::StoreUnavailable if evicted.load(Relaxed) == before => bail!(error),
                // These do not count as failures. The caller gives up when heartbeats go
                // unanswered.
                Code::NoLeader | Code::Unavailable => {}
                Code::SandboxFailed => break,
                _ => failures += 1,
            }
            sleep(RETRY_INTERVAL).await;
        }
        Ok(())
    }
}

/// Flushes every VM on the machine, whether or not this process has adopted it.
pub async fn flush_disks(backend: &dyn HostBackend) {
    let placements = backend.placements().unwrap_or_else(|error| {
        tracing::error!("no guest's disk can be flushed: {error:#}");
        Vec::new()
    });
    let flush = |placement: PlacementId| async move {
        if let Err(error) = backend.flush(&placement).await {
            tracing::warn!(placement = placement.as_str(), "flushing a guest's disk: {error:#}");
        }
    };
    join_all(placements.into_iter().map(flush)).await;
}
