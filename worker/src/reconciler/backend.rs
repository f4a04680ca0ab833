//! The traits through which the reconciler acts. The VMs and files behind them outlive the worker's
//! process, so dropping a trait object changes nothing.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use coppice_mesh::Link;
use coppice_proto::{
    Error, UploadId,
    agent::Exit,
    cluster::{Assignment, AssignmentUpdate, Captured, Heartbeat, Images, Reason, Step},
};
use futures::future::BoxFuture;
use tokio::sync::watch;

use crate::placement::PlacementId;

/// Uploads a snapshot. When the future succeeds, the snapshot is durable.
pub type Upload = BoxFuture<'static, Result<Captured>>;

/// Finishes a local capture, while the guest may run. The VM's next capture must wait for it.
pub type PendingCapture = BoxFuture<'static, Result<Arc<dyn LocalCapture>>>;

#[async_trait]
pub trait HostBackend: Send + Sync {
    /// Records the machine's cluster. Fails if it has ever served another.
    fn bind_to_cluster(&self, cluster: &str) -> Result<()>;

    /// Applies the parts of an update that concern the whole machine: the egress root CA, the
    /// pool's targets and the schedulers' addresses.
    fn apply_update(&self, update: &AssignmentUpdate);

    /// A heartbeat's payload. The caller adds the worker's name.
    fn heartbeat(&self) -> Heartbeat;

    /// Returns when the pool has changed, which is worth an early heartbeat.
    async fn pool_changed(&self) {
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

    /// Whether the machine has memory to spare for standby VMs.
    fn has_room_for_standby(&self) -> bool;

    /// The bytes of memory that ending a placement's VM would free.
    fn memory_used(&self, placement: &PlacementId) -> u64;

    /// Whether a placement's guest is paused, or has had no work of its own for `limit`.
    async fn is_idle(&self, placement: &PlacementId, limit: Duration) -> bool;

    /// Makes all that a placement's guest has written durable on this machine. It takes a bounded
    /// time, and works whatever operation is under way. A placement without a VM is no error.
    async fn flush(&self, placement: &PlacementId) -> Result<()>;

    /// Returns a placement's slot, and allocates nothing yet. `assignments` always holds the latest
    /// assignment.
    fn vm_slot(self: Arc<Self>, assignments: watch::Receiver<Assignment>) -> Arc<dyn VmSlot>;

    /// Every placement that has a VM or a disk here, or that the fence holds. One whose VM was
    /// [handed over](StandbyVm::hand_over) is left out.
    fn placements(&self) -> Result<Vec<PlacementId>>;

    /// Whether the machine holds every change that the placement has made since the assignment's
    /// `head`.
    fn confirms(&self, _assignment: &Assignment) -> bool {
        false
    }

    /// Durably stores the assignment's signed `record`, with its `head` and `incarnation`.
    async fn store_record(&self, _assignment: &Assignment) -> Result<()> {
        Ok(())
    }

    /// What [`Self::store_record`] last stored for a placement.
    fn record(&self, _placement: &PlacementId) -> Option<Assignment> {
        None
    }

    /// Ends a placement's VM, if it has one, and keeps its disk.
    async fn stop_vm(&self, placement: &PlacementId);

    /// Ends a placement's VM and deletes its disk.
    async fn discard(&self, placement: &PlacementId);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// How many evictions should be under way at once.
    pub evictions: usize,
    /// The kernel may soon have to kill a VM, so busy sandboxes may be evicted too.
    pub critical: bool,
}

/// The resources that one placement has on a machine.
#[async_trait]
pub trait VmSlot: Send + Sync {
    /// Starts a VM from `assignment.head`, replacing whatever an earlier attempt left. Fails if the
    /// fence has killed the placement.
    async fn start(&self, assignment: &Assignment) -> Result<Box<dyn RunningVm>>;

    /// Runs the standby VM that was handed over to this placement, so that its guest sees a restore.
    /// Fails if the fence has killed the placement. After a failure, [`Self::start`] still works.
    async fn claim(&self) -> Result<Box<dyn RunningVm>>;

    /// Takes over the VM that an earlier process left, running or paused.
    async fn adopt(&self, assignment: &Assignment) -> Result<Box<dyn RunningVm>>;

    /// Snapshots the disk that a dead VM left, as a diff on `assignment.head`.
    fn capture_disk(&self, assignment: &Assignment, upload: &UploadId) -> Result<Upload>;

    /// Has the VM's disk read from `assignment.head`, and from no earlier snapshot. If that head is
    /// the upload of a [`LocalCapture`], `holds` is its position, and the local copies of it and of
    /// all earlier ones are dropped. A VM that has ended is no error.
    async fn follow_head(&self, assignment: &Assignment, holds: Option<u64>) -> Result<()>;

    /// Keeps uncommitted steps for the worker's next process. They need not survive a power cut.
    async fn store_steps(&self, steps: Vec<Step>) -> Result<()>;

    /// Adds to those steps. It is quick enough to be on a command's path.
    fn append_step(&self, step: Step) -> Result<()>;

    /// What was last stored, and then what was appended.
    fn stored_steps(&self) -> Vec<Step>;

    /// Waits for a command that an earlier placement or process began.
    async fn wait_for_command(&self, command: &str) -> Exit;

    /// Applies each change of network policy and secrets, and sends its revision once it is in
    /// force.
    async fn enforce_access(&self, enforced: &watch::Sender<u64>) -> Infallible;

    /// What the placement's VM has used so far, or had when it ended or was disconnected. An
    /// adopted VM's total includes its time under earlier processes.
    fn usage(&self) -> VmUsage {
        VmUsage::default()
    }

    /// Once this returns, the VM is never attached to the egress gateway again.
    async fn disconnect(&self);
}

/// What a VM has used, as its host measures it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VmUsage {
    pub cpu_us: u64,
    pub egress_bytes: u64,
}

/// A live VM.
#[async_trait]
pub trait RunningVm: Send + Sync {
    /// A connection that carries users' calls to the guest's agent.
    fn link(&self) -> Link;

    /// Like `resume`, this succeeds if the guest is in that state already.
    async fn pause(&mut self) -> Result<()>;

    async fn resume(&mut self) -> Result<()>;

    /// Pauses the guest and copies out all that has changed since [`Self::commit_capture`]. The
    /// upload stores that as a diff on `assignment.head`. The guest may be resumed at once.
    async fn capture(&mut self, assignment: &Assignment, upload: &UploadId) -> Result<Upload>;

    /// Pauses the guest and copies out what has changed, apart from earlier copies. The guest may
    /// be resumed at once. Whether or not this succeeds, a later capture lacks nothing.
    async fn capture_locally(&mut self, kind: CaptureKind) -> Result<PendingCapture>;

    /// Drops the local copy of the last capture, which has been committed as `assignment.head`.
    async fn commit_capture(&mut self, assignment: &Assignment) -> Result<()>;

    /// Stops reading from snapshots older than `assignment.head`. Keeps all local changes.
    async fn rebase(&mut self, assignment: &Assignment) -> Result<()>;

    /// Cuts a paused VM off from the network, and drops the local copy of its last capture, which
    /// has been committed as `suspended.head`. `interrupted` says that calls were open in it.
    async fn stand_by(
        self: Box<Self>,
        suspended: &Assignment,
        interrupted: bool,
    ) -> Result<Box<dyn StandbyVm>>;

    /// Has the guest hand over what it closed on its volumes, which the VM's end then commits. It
    /// takes a bounded time.
    async fn flush_volumes(&self) {}

    async fn check_health(&self) -> GuestHealth;

    /// Samples the guest's activity. It takes a bounded time, and works on a paused guest too.
    async fn activity(&self) -> Activity;

    /// Whether no command has kept the guest awake for `limit`.
    async fn is_idle_for(&self, limit: Duration) -> bool;

    /// Returns when the VM has ended, or can no longer be snapshotted.
    async fn ended(&self);

    async fn exit_reason(&self) -> Reason;
}

/// What a local capture is for, which decides how long it may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureKind {
    /// It spends no time on keeping freed memory and deleted files out of the snapshot.
    ShortStep,
    /// It follows a command that ran long enough to have freed a lot.
    LongStep,
    /// Unlike a step's, it goes ahead even if the guest does not respond.
    Operation,
}

/// A VM as it was at one moment, kept on its machine until [`VmSlot::follow_head`] drops it. It
/// outlasts the VM.
#[async_trait]
pub trait LocalCapture: Send + Sync {
    /// It is higher than that of any earlier capture of the VM, by this process or another.
    fn position(&self) -> u64;

    /// How much it adds to the machine's disk.
    fn bytes(&self) -> u64;

    /// Stores it as a snapshot, which is durable when this succeeds. It may be repeated.
    async fn upload(&self, request: UploadRequest<'_>) -> Result<Captured>;
}

#[derive(Clone, Copy)]
pub struct UploadRequest<'a> {
    /// Its head must be no later than the capture.
    pub assignment: &'a Assignment,
    pub id: &'a UploadId,
    /// The position and the upload of an earlier capture, on which this one is stored as a diff.
    /// Without it, all local changes up to this capture are laid over the head.
    pub previous: Option<(u64, &'a Images)>,
    /// Whether to store the sandbox's history too.
    pub with_history: bool,
}

/// A paused VM that is exactly its last snapshot. Only its own backend's [`VmSlot::claim`] runs it.
#[async_trait]
pub trait StandbyVm: Send + Sync {
    /// Makes the VM that of a later placement, in one step that no crash can leave half done. The
    /// earlier placement then no longer exists, and must not be discarded.
    fn hand_over(self: Box<Self>, to: &PlacementId) -> Result<()>;

    async fn ended(&self);
}

/// A sample of the work that a guest has done since its last snapshot. Samples are only compared
/// with one another.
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

pub enum GuestHealth {
    Healthy,
    /// The guest is blocked on a store that is slow, but working.
    WaitingForStore,
    Unhealthy(Error),
}

/// Kills the registered VMs when the lease ends, even if the worker's process is stuck or dead. A
/// later lease does not undo that.
#[async_trait]
pub trait Fence: Send + Sync {
    /// The time since the machine booted, sleep included.
    fn now(&self) -> Duration;

    /// Extends the lease to that time. It is never shortened.
    async fn extend(&self, until: Duration) -> Result<()>;

    /// The placement need not have a VM yet. Like `unregister`, this is idempotent.
    async fn register(&self, placement: &PlacementId) -> Result<()>;

    async fn unregister(&self, placement: &PlacementId) -> Result<()>;

    /// Whether a lease ended while the placement was registered. `unregister` resets this.
    async fn has_killed(&self, placement: &PlacementId) -> bool;
}
