//! Standby VMs. After a suspend is committed, the placement's task may keep its paused VM, so that
//! a resume on this worker is an unpause and not a restore.
//!
//! ```text
//! suspended ─► on standby ── a later epoch's start claims it ─► handed over
//!                  └──────── anything else ──────────────────► dropped: nothing is left
//! ```
//!
//! It is a cache, and safe for these reasons:
//!
//! - The VM is kept only if it has stayed paused since the very snapshot that was committed, so it
//!   holds nothing that the bucket lacks. Dropping it loses nothing.
//! - Nothing here can run it. Only a start can, whose assignment names its epoch, head and size,
//!   and which passes the same fence as a restore. So a standby needs no lease.
//! - The scheduler names it in a start only if it has kept the images that the VM reads.
//! - It does not outlive this process. To the next one it is a directory that no assignment names.

#[cfg(test)]
mod tests;

use std::{convert::Infallible, future::pending, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use coppice_proto::{
    Epoch,
    cluster::{Assignment, Empty, Heartbeat, Images, Size, WorkerInfo, sandbox_report::Payload},
};
use futures::{
    FutureExt,
    future::{FusedFuture, join_all},
};
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    backend::{HostBackend, RunningVm, StandbyVm},
    context::Context,
    metrics,
    sandbox::{self, RemovalProgress},
    table::SandboxTable,
};
use crate::placement::PlacementId;

const TRIM_INTERVAL: Duration = Duration::from_millis(100);
/// A resume, a delete and evictions may all be waiting for a VM that is being put on standby.
const ENTER_TIMEOUT: Duration = Duration::from_secs(10);
/// One slow removal holds up the next ones for no longer than this.
const END_TIMEOUT: Duration = Duration::from_secs(1);
/// Even the smallest worker may keep this many standby VMs.
const LOWEST_LIMIT: usize = 16;

/// Says when a standby VM has been handed over, or closes if the VM is dropped.
pub type Claim = oneshot::Receiver<()>;

/// Why a standby VM was ended unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropReason {
    Expired,
    Memory,
    /// The worker had more than its [`limit`].
    Limit,
    /// The scheduler ended it, as for a delete, a drain or a resume elsewhere.
    Released,
    Shutdown,
    /// It died, or could not be put on standby or woken.
    Failed,
}

impl DropReason {
    pub const ALL: [Self; 6] =
        [Self::Expired, Self::Memory, Self::Limit, Self::Released, Self::Shutdown, Self::Failed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::Memory => "memory",
            Self::Limit => "limit",
            Self::Released => "released",
            Self::Shutdown => "shutdown",
            Self::Failed => "failed",
        }
    }
}

/// The table's handle to a standby VM.
pub struct StandbyHandle {
    pub removal: RemovalProgress,
    pub tenant: String,
    pub epoch: Epoch,
    pub since: Instant,
    order: oneshot::Sender<StandbyOrder>,
}

/// Tells a placement's task that its suspend was committed as `head`, and that its VM may stay.
pub struct StandbyOffer {
    head: Images,
    order: oneshot::Receiver<StandbyOrder>,
}

enum StandbyOrder {
    Drop(DropReason),
    HandOver { start: Box<Assignment>, claim: oneshot::Sender<()> },
}

impl StandbyHandle {
    pub fn new(removal: RemovalProgress, of: &Assignment, head: Images) -> (Self, StandbyOffer) {
        let (sender, order) = oneshot::channel();
        let (tenant, epoch) = (of.tenant.clone(), Epoch(of.epoch));
        let handle = Self { removal, tenant, epoch, since: Instant::now(), order: sender };
        (handle, StandbyOffer { head, order })
    }

    pub fn end(self, reason: DropReason) -> RemovalProgress {
        _ = self.order.send(StandbyOrder::Drop(reason));
        self.removal
    }

    /// Hands the VM over to `start` if it fits, and otherwise ends it.
    pub fn hand_over(self, start: &Assignment) -> Claim {
        let (claim, claimed) = oneshot::channel();
        _ = self.order.send(StandbyOrder::HandOver { start: start.clone().into(), claim });
        claimed
    }
}

/// The last stage of a suspended placement's task.
pub struct StandbyTask {
    pub context: Arc<Context>,
    /// The last assignment, with the snapshot that the VM last uploaded as its head.
    pub suspended: Assignment,
    pub removal: RemovalProgress,
}

impl StandbyTask {
    /// Keeps `vm` until it is handed over or dropped. `interrupted` says that calls were open.
    pub async fn run(self, vm: Option<Box<dyn RunningVm>>, interrupted: bool, keep: StandbyOffer) {
        let StandbyOffer { head, order } = keep;
        let vm = vm.filter(|_| self.suspended.head == Some(head));
        metrics::record_standby_kept();
        let entered = timeout(ENTER_TIMEOUT, self.enter(vm, interrupted)).await;
        let vm = match entered.context("it took too long").flatten() {
            Ok(vm) => vm,
            Err(error) => {
                tracing::info!("its VM is not kept on standby: {error:#}");
                drop(order);
                return self.end(None, DropReason::Failed).await;
            }
        };
        // The suspend's caller waits for this report, even if the VM is handed over first.
        let mut ready = pin!(self.report(Payload::Cleared(Empty {})).fuse());
        let reason = match self.wait(&*vm, order, &mut ready).await {
            StandbyOrder::Drop(reason) => reason,
            StandbyOrder::HandOver { start, .. } if !self.fits(&start) => DropReason::Released,
            StandbyOrder::HandOver { start, claim } => match vm.hand_over(&PlacementId::of(&start))
            {
                Ok(()) => {
                    _ = claim.send(());
                    self.removal.cleared.cancel();
                    if !ready.is_terminated() {
                        ready.await;
                    }
                    return;
                }
                Err(error) => {
                    tracing::warn!("{error:#}");
                    return self.end(None, DropReason::Failed).await;
                }
            },
        };
        self.end(Some(vm), reason).await;
    }

    async fn enter(
        &self,
        vm: Option<Box<dyn RunningVm>>,
        interrupted: bool,
    ) -> Result<Box<dyn StandbyVm>> {
        let vm = vm.context("it may differ from the snapshot")?;
        let standby = vm.stand_by(&self.suspended, interrupted).await?;
        // Otherwise the fence could kill the VM in this placement's name, after a later one has it.
        self.context.fence.unregister(&self.removal.placement).await?;
        Ok(standby)
    }

    /// Waits until something ends the standby, and runs `meanwhile` until then.
    async fn wait(
        &self,
        vm: &dyn StandbyVm,
        order: oneshot::Receiver<StandbyOrder>,
        meanwhile: impl Future<Output = ()>,
    ) -> StandbyOrder {
        let Context { backend, standbys, standby_for, .. } = &*self.context;
        let _counted = standbys.add(backend.memory_used(&self.removal.placement));
        tokio::select! {
            biased;
            () = vm.ended() => StandbyOrder::Drop(DropReason::Failed),
            order = order => order.unwrap_or(StandbyOrder::Drop(DropReason::Shutdown)),
            () = sleep(*standby_for) => StandbyOrder::Drop(DropReason::Expired),
            never = meanwhile.then(|()| pending::<Infallible>()) => match never {},
        }
    }

    async fn end(&self, vm: Option<Box<dyn StandbyVm>>, reason: DropReason) {
        tracing::debug!(reason = reason.name(), "ending its standby VM");
        sandbox::remove(&self.context, &self.removal.placement).await;
        // Its memory counts as reclaimable until it is free.
        drop(vm);
        metrics::record_standby_drop(reason);
        self.removal.cleared.cancel();
        self.report(Payload::StandbyEnded(Empty {})).await;
    }

    /// Whether a restore for `start` would give this very VM. The class is part of the head.
    fn fits(&self, start: &Assignment) -> bool {
        let Assignment { tenant, epoch, size, head, .. } = &self.suspended;
        start.epoch > *epoch && (&start.tenant, &start.size, &start.head) == (tenant, size, head)
    }

    async fn report(&self, payload: Payload) {
        _ = self.context.reporter.report(&self.suspended, payload).await;
    }
}

/// How many standby VMs a worker keeps at most: as many as it would run of the default size. Each
/// holds a namespace, threads and descriptors, however little memory it has.
pub fn limit(worker: &WorkerInfo) -> usize {
    let fit = worker.memory_mib / u64::from(Size::DEFAULT.memory_mib);
    usize::try_from(fit).unwrap_or(usize::MAX).max(LOWEST_LIMIT)
}

/// Ends standby VMs while there are more than `limit`, or the machine has no room for them.
pub async fn trim(backend: &dyn HostBackend, table: &SandboxTable, limit: usize) -> Infallible {
    let mut at_once = 1_usize;
    loop {
        let surplus = table.wait_for_standbys().await.saturating_sub(limit);
        if surplus > 0 {
            table.end_standbys(surplus, DropReason::Limit);
        } else if backend.has_room_for_standby() {
            at_once = 1;
            sleep(TRIM_INTERVAL).await;
        } else {
            let ending = table.end_standbys(at_once, DropReason::Memory);
            _ = timeout(END_TIMEOUT, join_all(ending.iter().map(CancellationToken::cancelled)))
                .await;
            // Guests may be growing faster than single VMs can be ended.
            at_once = at_once.saturating_mul(2);
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StandbyUsage {
    pub vms: u64,
    /// The memory that ending them would free.
    pub memory_bytes: u64,
}

/// Adds up the standby VMs.
#[derive(Default)]
pub struct StandbyTally(Mutex<StandbyUsage>);

/// Counts one VM until it is dropped.
struct TallyGuard<'a> {
    tally: &'a StandbyTally,
    memory_bytes: u64,
}

impl StandbyTally {
    pub fn usage(&self) -> StandbyUsage {
        *self.0.lock()
    }

    /// Standby VMs give way to any start, so the scheduler must not count their memory as taken.
    pub fn count_as_free(&self, mut heartbeat: Heartbeat) -> Heartbeat {
        let mib = self.usage().memory_bytes >> 20;
        heartbeat.free_memory_mib += mib;
        if let Some(hardware) = &mut heartbeat.hardware {
            hardware.free_memory_mib += mib;
        }
        heartbeat
    }

    fn add(&self, memory_bytes: u64) -> TallyGuard<'_> {
        let mut usage = self.0.lock();
        usage.vms += 1;
        usage.memory_bytes += memory_bytes;
        TallyGuard { tally: self, memory_bytes }
    }
}

impl Drop for TallyGuard<'_> {
    fn drop(&mut self) {
        let mut usage = self.tally.0.lock();
        usage.vms -= 1;
        usage.memory_bytes -= self.memory_bytes;
    }
}
