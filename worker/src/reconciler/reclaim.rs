//! Hands sandboxes back to a cluster that was restored from a backup.
//!
//! The backup may know an older state of a sandbox, or nothing of it, and orders that come from it
//! would end the VM. So the worker first offers the scheduler's own signed record of each placement.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use coppice_proto::cluster::Assignment;
use futures::{StreamExt, stream};

use super::{context::Means, placement::PlacementId, roster::Roster};

const OFFERS_AT_ONCE: usize = 32;

/// Offers each placement whose orders date from before this incarnation of the cluster, once.
/// Returns whether there was any, in which case the orders at hand may be out of date.
pub async fn offer_placements(means: &Means, roster: &Roster, incarnation: u32) -> Result<bool> {
    let Means { machine, lease, .. } = means;
    if incarnation <= lease.offered_to.load(Relaxed) {
        return Ok(false);
    }
    // A sandbox's task may be about to act on orders that are newer than those on disk.
    let stored =
        |placement: &PlacementId| machine.record(placement).filter(|it| machine.vouches_for(it));
    let mut live = roster.latest_orders();
    let latest = |placement: PlacementId| live.remove(&placement).or_else(|| stored(&placement));
    let mut offers = Vec::from_iter(machine.placements()?.into_iter().filter_map(latest));
    offers.retain(|order| order.incarnation < incarnation && !order.record.is_empty());

    let any = !offers.is_empty();
    stream::iter(offers).for_each_concurrent(OFFERS_AT_ONCE, |it| offer(means, it)).await;
    lease.offered_to.store(incarnation, Relaxed);
    Ok(any)
}

async fn offer(means: &Means, order: Assignment) {
    match means.reporter.reclaim(&order).await {
        Ok(()) => tracing::info!(order.sandbox, "the restored cluster has reclaimed it"),
        Err(refusal) => tracing::info!(order.sandbox, "{refusal}"),
    }
}
