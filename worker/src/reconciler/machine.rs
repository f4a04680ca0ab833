//! All that the reconciler asks of the machine under it. What lies behind these traits outlives
//! the worker's process, so dropping any of them changes nothing.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use coppice_mesh::Link;
use coppice_proto::{
    Error, UploadId,
    cluster::{Assignment, Captured, Heartbeat, Orders, Reason},
};
use futures::future::BoxFuture;
use tokio::sync::watch;

use super::placement::PlacementId;

/// Stores a snapshot. Once it has ended well, the snapshot is durable.
pub type Upload = BoxFuture<'static, Result<Captured>>;

#[async_trait]
pub trait Machine: Send + Sync {
    /// Fails if the machine has ever served another cluster.
    fn belong_to(&self, cluster: &str) -> Result<()>;

    /// Takes what orders say of the machine as a whole: trust, stocks and the fleet's addresses.
    fn heed(&self, orders: &Orders);

    /// All of a heartbeat but whose it is.
    fn pulse(&self) -> Heartbeat;

    /// Returns when the pool has changed, which is worth an early heartbeat.
    async fn restocked(&self) {
        std::future::pending().await
    }

    /// Returns when the memory pressure has changed, which is worth an early heartbeat too.
    async fn pressure_changed(&self) {
        std::future::pending().await
    }

    /// Returns as soon as the machine needs sandboxes to be evicted for their memory.
    async fn memory_shortage(&self) -> Shortage {
        std::future::pending().await
    }

    /// The bytes of memory that ending a placement's VM would free.
    fn memory_used(&self, placement: &PlacementId) -> u64;

    /// Whether a placement's guest is paused, or has had no work of its own for `limit`.
    async fn is_idle(&self, placement: &PlacementId, limit: Duration) -> bool;

    /// Makes all that a placement's guest has written durable on this machine. It takes a bounded
    /// time, and works whatever operation is under way. A placement without a VM is no error.
    async fn flush(&self, placement: &PlacementId) -> Result<()>;

    /// Makes nothing yet. `orders` always holds the placement's latest.
    fn berth(self: Arc<Self>, orders: watch::Receiver<Assignment>) -> Arc<dyn Berth>;

    /// Every placement that has a VM or a disk here, or that the fence holds.
    fn placements(&self) -> Result<Vec<PlacementId>>;

    /// Whether it has the placement's changes, and they are all that has changed since `head`.
    fn vouches_for(&self, _order: &Assignment) -> bool {
        false
    }

    /// Stores the `record` of these orders durably, with the `head` and `incarnation` that it is of.
    async fn keep_record(&self, _order: &Assignment) -> Result<()> {
        Ok(())
    }

    /// What [`Self::keep_record`] last stored for a placement.
    fn record(&self, _placement: &PlacementId) -> Option<Assignment> {
        None
    }

    /// Ends a placement's VM, if it has one, and keeps its disk.
    async fn bury(&self, placement: &PlacementId);

    /// Leaves nothing of a placement.
    async fn discard(&self, placement: &PlacementId);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// How many evictions should be under way at once.
    pub evictions: usize,
    /// The kernel may soon have to kill a VM, so busy sandboxes may be evicted too.
    pub critical: bool,
}

/// The room that one placement has on a machine.
#[async_trait]
pub trait Berth: Send + Sync {
    /// Starts a VM from `order.head`, in place of whatever an earlier attempt left. Fails if the
    /// fence has killed the placement.
    async fn start(&self, order: &Assignment) -> Result<Box<dyn Guest>>;

    /// Takes over the VM that an earlier process left, running or paused.
    async fn adopt(&self, order: &Assignment) -> Result<Box<dyn Guest>>;

    /// Lays the disk that a dead VM left over `order.head`.
    fn salvage(&self, order: &Assignment, upload: &UploadId) -> Result<Upload>;

    /// Holds the way out to the latest orders, and sends each revision that comes into force.
    async fn enforce_access(&self, enforced: &watch::Sender<u64>) -> Infallible;

    /// Nothing gives the VM a way out again once this returns.
    async fn unplug(&self);
}

/// A live VM.
#[async_trait]
pub trait Guest: Send + Sync {
    /// Carries users' calls to its agent.
    fn link(&self) -> Link;

    /// Like `resume`, this succeeds if the guest is in that state already.
    async fn pause(&mut self) -> Result<()>;

    async fn resume(&mut self) -> Result<()>;

    /// Pauses the guest and sets aside all that has changed since [`Self::forget`], to be laid
    /// over `order.head`. The guest may run again at once.
    async fn freeze(&mut self, order: &Assignment, upload: &UploadId) -> Result<Upload>;

    /// Drops what was last set aside, which has become `order.head`.
    async fn forget(&mut self, order: &Assignment) -> Result<()>;

    /// Stops reading from any snapshot before `order.head`, and drops nothing.
    async fn follow(&mut self, order: &Assignment) -> Result<()>;

    async fn examine(&self) -> Condition;

    /// Takes a bounded time, and works on a paused guest too.
    async fn activity(&self) -> Activity;

    /// Whether nothing inside has been at work, or kept it awake, for `limit`.
    async fn has_rested(&self, limit: Duration) -> bool;

    /// Returns when the VM is beyond saving.
    async fn ended(&self);

    async fn cause_of_death(&self) -> Reason;
}

/// What a guest has done that no snapshot holds. Samples are only compared with one another.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    /// When it last wrote to its disk, if it has since its last committed snapshot.
    pub last_disk_write: Option<u64>,
    /// The CPU time that its programs have used since it was last paused. `None` if its agent is
    /// silent, or too old to know.
    pub cpu_us: Option<u64>,
}

impl Activity {
    pub const NONE: Self = Self { last_disk_write: None, cpu_us: Some(0) };
}

pub enum Condition {
    Well,
    /// It waits for a store that is slow, but working.
    Waiting,
    Troubled(Error),
}

/// Kills the VMs that it holds whenever its clock is past the lease, whatever has become of the
/// worker's process. A later lease brings none of them back.
#[async_trait]
pub trait Fence: Send + Sync {
    /// The time since the machine booted, sleep included.
    fn now(&self) -> Duration;

    /// Lets the lease run until that time, if it would end sooner.
    async fn extend(&self, until: Duration) -> Result<()>;

    /// The placement need not have a VM yet. Like `let_go`, this may be repeated.
    async fn hold(&self, placement: &PlacementId) -> Result<()>;

    async fn let_go(&self, placement: &PlacementId) -> Result<()>;

    /// Whether a lease has ended while it held the placement. `let_go` makes it forget.
    async fn has_killed(&self, placement: &PlacementId) -> bool;
}
