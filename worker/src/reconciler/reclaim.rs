//! Hands sandboxes back to a cluster that was restored from a backup.
//!
//! The backup may know an older state of a sandbox, or nothing of it, and assignments that come
//! from it would end the VM. So the worker first offers the scheduler's own signed record of each
//! placement.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use coppice_proto::cluster::Assignment;
use futures::{StreamExt, stream};

use super::{context::Context, table::SandboxTable};
use crate::placement::PlacementId;

const CONCURRENT_OFFERS: usize = 32;

/// Offers each placement whose assignment dates from before this incarnation of the cluster, once.
/// Returns whether there were any, in which case the update just received may be out of date.
pub async fn offer_placements(
    context: &Context,
    table: &SandboxTable,
    incarnation: u32,
) -> Result<bool> {
    let Context { backend, lease, .. } = context;
    if incarnation <= lease.offered_to.load(Relaxed) {
        return Ok(false);
    }
    // A sandbox's task may be about to act on an assignment that is newer than the one on disk.
    let stored =
        |placement: &PlacementId| backend.record(placement).filter(|it| backend.confirms(it));
    let mut live = table.latest_assignments();
    let latest = |placement: PlacementId| live.remove(&placement).or_else(|| stored(&placement));
    let mut offers = Vec::from_iter(backend.placements()?.into_iter().filter_map(latest));
    offers
        .retain(|assignment| assignment.incarnation < incarnation && !assignment.record.is_empty());

    let any = !offers.is_empty();
    stream::iter(offers).for_each_concurrent(CONCURRENT_OFFERS, |it| offer(context, it)).await;
    lease.offered_to.store(incarnation, Relaxed);
    Ok(any)
}

async fn offer(context: &Context, assignment: Assignment) {
    match context.reporter.reclaim(&assignment).await {
        Ok(()) => {
            tracing::info!(sandbox = assignment.sandbox, "the restored cluster has reclaimed it")
        }
        Err(refusal) => tracing::info!(sandbox = assignment.sandbox, "{refusal}"),
    }
}
