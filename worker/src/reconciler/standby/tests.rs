//! The orderings around a standby VM that the simulation may never hit. Time is paused, so a sleep
//! lets every task run until it has nothing to do.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{bail, ensure};
use async_trait::async_trait;
use coppice_mesh::Link;
use coppice_proto::{
    Code, UploadId,
    agent::Exit,
    cluster::{
        self, AssignmentUpdate, Captured, Operation, Reason, Size, State, Step,
        operation::{Capture, Kind},
    },
};
use tokio::sync::watch;
use tonic::Status;

use super::*;
use crate::reconciler::{
    Activity, CaptureKind, GuestHealth, PendingCapture, Reconciler, Upload, VmSlot, fakes,
};

const STANDBY_FOR: Duration = Duration::from_secs(300);
const LIMIT: usize = 3;
const VM_BYTES: u64 = 50 << 20;

#[derive(Default)]
struct Machine {
    steps: Mutex<Vec<String>>,
    placements: Mutex<Vec<PlacementId>>,
    is_full: AtomicBool,
    claims_fail: AtomicBool,
    is_pager_stuck: AtomicBool,
}

/// The machine, one of its slots or one of its VMs.
#[derive(Clone)]
struct Fake(Arc<Machine>, PlacementId);

impl Fake {
    fn note(&self, step: &str) {
        self.0.steps.lock().push(format!("{step} {}", self.1));
    }
}

#[async_trait]
impl HostBackend for Fake {
    fn bind_to_cluster(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn apply_update(&self, _: &AssignmentUpdate) {}

    fn heartbeat(&self) -> Heartbeat {
        Heartbeat::default()
    }

    fn has_room_for_standby(&self) -> bool {
        !self.0.is_full.load(Relaxed)
    }

    fn memory_used(&self, _: &PlacementId) -> u64 {
        VM_BYTES
    }

    async fn is_idle(&self, _: &PlacementId, _: Duration) -> bool {
        true
    }

    async fn flush(&self, _: &PlacementId) -> Result<()> {
        Ok(())
    }

    fn vm_slot(self: Arc<Self>, assignments: watch::Receiver<Assignment>) -> Arc<dyn VmSlot> {
        Arc::new(Self(self.0.clone(), PlacementId::of(&assignments.borrow())))
    }

    fn placements(&self) -> Result<Vec<PlacementId>> {
        Ok(self.0.placements.lock().clone())
    }

    async fn stop_vm(&self, _: &PlacementId) {}

    async fn discard(&self, placement: &PlacementId) {
        sleep(Duration::from_millis(20)).await;
        self.0.placements.lock().retain(|it| it != placement);
        Self(self.0.clone(), placement.clone()).note("discard");
    }
}

#[async_trait]
impl VmSlot for Fake {
    async fn start(&self, _: &Assignment) -> Result<Box<dyn RunningVm>> {
        self.note("restore");
        self.0.placements.lock().push(self.1.clone());
        Ok(Box::new(self.clone()))
    }

    async fn claim(&self) -> Result<Box<dyn RunningVm>> {
        ensure!(!self.0.claims_fail.load(Relaxed), "its guest is silent");
        self.note("wake");
        Ok(Box::new(self.clone()))
    }

    async fn adopt(&self, _: &Assignment) -> Result<Box<dyn RunningVm>> {
        Ok(Box::new(self.clone()))
    }

    fn capture_disk(&self, _: &Assignment, _: &UploadId) -> Result<Upload> {
        bail!("it has a VM")
    }

    async fn follow_head(&self, _: &Assignment, _: Option<u64>) -> Result<()> {
        bail!("it has no timeline")
    }

    async fn store_steps(&self, _: Vec<Step>) -> Result<()> {
        bail!("it has no timeline")
    }

    fn append_step(&self, _: Step) -> Result<()> {
        bail!("it has no timeline")
    }

    fn stored_steps(&self) -> Vec<Step> {
        Vec::new()
    }

    async fn wait_for_command(&self, _: &str) -> Exit {
        pending().await
    }

    async fn enforce_access(&self, _: &watch::Sender<u64>) -> Infallible {
        pending().await
    }

    async fn disconnect(&self) {}
}

#[async_trait]
impl RunningVm for Fake {
    fn link(&self) -> Link {
        fakes::silent_link()
    }

    async fn pause(&mut self) -> Result<()> {
        Ok(())
    }

    async fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    async fn capture(&mut self, _: &Assignment, _: &UploadId) -> Result<Upload> {
        Ok(Box::pin(async { Ok(Captured { images: head("saved"), ..Captured::default() }) }))
    }

    async fn capture_locally(&mut self, _: CaptureKind) -> Result<PendingCapture> {
        bail!("it has no timeline")
    }

    async fn commit_capture(&mut self, _: &Assignment) -> Result<()> {
        Ok(())
    }

    async fn rebase(&mut self, _: &Assignment) -> Result<()> {
        Ok(())
    }

    async fn stand_by(self: Box<Self>, _: &Assignment, _: bool) -> Result<Box<dyn StandbyVm>> {
        sleep(Duration::from_millis(20)).await;
        if self.0.is_pager_stuck.load(Relaxed) {
            pending::<()>().await;
        }
        self.note("keep");
        Ok(self)
    }

    async fn check_health(&self) -> GuestHealth {
        GuestHealth::Healthy
    }

    async fn activity(&self) -> Activity {
        Activity::NONE
    }

    async fn is_idle_for(&self, _: Duration) -> bool {
        false
    }

    async fn ended(&self) {
        pending().await
    }

    async fn exit_reason(&self) -> Reason {
        Reason::default()
    }
}

#[async_trait]
impl StandbyVm for Fake {
    fn hand_over(self: Box<Self>, to: &PlacementId) -> Result<()> {
        let mut placements = self.0.placements.lock();
        placements.retain(|it| *it != self.1);
        placements.push(to.clone());
        Ok(())
    }

    async fn ended(&self) {
        pending().await
    }
}

fn head(name: &'static str) -> Option<Images> {
    Some(Images { disk: name.into(), machine: None })
}

fn assignment(sandbox: &str, epoch: u64, settled: State, kind: Option<Kind>) -> Assignment {
    let id = epoch * 2 + u64::from(settled != State::Unspecified);
    let operation = kind.map(|kind| Operation { id, kind: Some(kind), ..Operation::default() });
    let (sandbox, settled) = (sandbox.into(), settled.into());
    Assignment { sandbox, epoch, settled, operation, head: head("saved"), ..Assignment::default() }
}

fn start(sandbox: &str, epoch: u64, claimed_standby: Option<u64>) -> Assignment {
    let start = assignment(sandbox, epoch, State::Unspecified, Some(Kind::Start(Empty {})));
    Assignment { claimed_standby, ..start }
}

fn suspend(sandbox: &str) -> Assignment {
    let capture = Capture { upload: "up1".into(), suspend: true, ..Capture::default() };
    assignment(sandbox, 1, State::Running, Some(Kind::Capture(capture)))
}

fn assign(assignment: Assignment) -> AssignmentUpdate {
    AssignmentUpdate { assignments: vec![assignment], ..AssignmentUpdate::default() }
}

fn release(sandbox: &str) -> AssignmentUpdate {
    AssignmentUpdate { released: vec![sandbox.into()], ..AssignmentUpdate::default() }
}

fn keep(sandbox: &str, committed: &'static str) -> AssignmentUpdate {
    let standby = cluster::Standby { sandbox: sandbox.into(), epoch: 1, head: head(committed) };
    AssignmentUpdate { standbys: vec![standby], ..release(sandbox) }
}

struct Worker {
    reconciler: Reconciler,
    machine: Arc<Machine>,
}

impl Worker {
    /// Its scheduler refuses every report, which a placement's task takes as an answer.
    fn new() -> Self {
        let refuse = |_| async { Ok(Status::from(Code::NotFound.because("no")).into_http()) };
        let machine = Arc::<Machine>::default();
        let fake = Arc::new(Fake(machine.clone(), PlacementId::from_name("")));
        let reconciler = fakes::reconciler(fake, Link::new(tower::service_fn(refuse)), STANDBY_FOR);
        Self { reconciler, machine }
    }

    /// Has `sb1` uploaded for a suspend, in epoch 1.
    async fn suspending() -> Self {
        let worker = Self::new();
        worker.apply([assign(start("sb1", 1, None))]).await;
        worker.apply([assign(suspend("sb1"))]).await;
        worker
    }

    async fn with_standby() -> Self {
        let worker = Self::suspending().await;
        assert_eq!(worker.apply([keep("sb1", "saved")]).await, ["keep sb1-1"]);
        worker
    }

    /// Applies updates with no pause between them, and returns the steps that follow.
    async fn apply(&self, updates: impl IntoIterator<Item = AssignmentUpdate>) -> Vec<String> {
        updates.into_iter().for_each(|update| self.reconciler.table.apply(update).unwrap());
        self.steps_in(Duration::from_secs(1)).await
    }

    async fn steps_in(&self, time: Duration) -> Vec<String> {
        let Reconciler { context, table, .. } = &self.reconciler;
        _ = tokio::time::timeout(time, trim(&*context.backend, table, LIMIT)).await;
        std::mem::take(&mut self.machine.steps.lock())
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_that_names_the_standby_wakes_it() {
    let worker = Worker::with_standby().await;
    let usage = || worker.reconciler.standby_usage();
    assert_eq!(usage(), StandbyUsage { vms: 1, memory_bytes: VM_BYTES });
    let heartbeat = worker.reconciler.context.standbys.count_as_free(Heartbeat::default());
    assert_eq!(heartbeat.free_memory_mib, VM_BYTES >> 20);
    assert_eq!(worker.apply([assign(start("sb1", 2, Some(1)))]).await, ["wake sb1-2"]);
    assert_eq!(usage(), StandbyUsage::default());
    assert!(worker.steps_in(STANDBY_FOR * 2).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_start_that_differs_in_anything_restores() {
    let claim = || start("sb1", 3, Some(1));
    for start in [
        Assignment { claimed_standby: None, ..claim() },
        Assignment { claimed_standby: Some(2), ..claim() },
        Assignment { head: head("compacted"), ..claim() },
        Assignment { size: Some(Size::DEFAULT), ..claim() },
        Assignment { tenant: "another".into(), ..claim() },
    ] {
        let steps = Worker::with_standby().await.apply([assign(start)]).await;
        assert_eq!(steps, ["restore sb1-3", "discard sb1-1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_resume_may_be_the_first_news_of_the_suspend() {
    let steps = Worker::suspending().await.apply([assign(start("sb1", 2, Some(1)))]).await;
    assert_eq!(steps, ["keep sb1-1", "wake sb1-2"]);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_may_differ_from_the_committed_snapshot_is_not_kept() {
    let another_upload = Worker::suspending().await;
    assert_eq!(another_upload.apply([keep("sb1", "another")]).await, ["discard sb1-1"]);

    let ran_again = Worker::suspending().await;
    ran_again.apply([assign(assignment("sb1", 1, State::Running, None))]).await;
    let steps = ran_again.apply([assign(start("sb1", 2, Some(1)))]).await;
    assert_eq!(steps, ["discard sb1-1", "restore sb1-2"]);

    let adopted = Worker::new();
    adopted.apply([assign(suspend("sb1"))]).await;
    assert_eq!(adopted.apply([keep("sb1", "saved")]).await, ["discard sb1-1"]);
}

#[tokio::test(start_paused = true)]
async fn a_standby_that_fails_to_wake_costs_only_a_restore() {
    let worker = Worker::with_standby().await;
    worker.machine.claims_fail.store(true, Relaxed);
    assert_eq!(worker.apply([assign(start("sb1", 2, Some(1)))]).await, ["restore sb1-2"]);
}

#[tokio::test(start_paused = true)]
async fn a_failover_standby_does_not_wake_without_a_lease() {
    let worker = Worker::with_standby().await;
    let start = Assignment { failover: true, ..start("sb1", 2, Some(1)) };
    assert!(worker.apply([assign(start)]).await.is_empty());
    assert_eq!(worker.apply([release("sb1")]).await, ["discard sb1-2"]);
    assert_eq!(*worker.machine.placements.lock(), []);
}

#[tokio::test(start_paused = true)]
async fn a_delete_during_the_hand_over_leaks_nothing() {
    let worker = Worker::suspending().await;
    worker.apply([assign(start("sb1", 2, Some(1))), release("sb1")]).await;
    assert_eq!(*worker.machine.placements.lock(), []);
}

#[tokio::test(start_paused = true)]
async fn a_new_leaders_list_keeps_only_the_standbys_on_it() {
    let complete = |update| AssignmentUpdate { complete: true, ..update };
    let worker = Worker::with_standby().await;
    assert!(worker.apply([complete(keep("sb1", "saved"))]).await.is_empty());
    assert_eq!(worker.apply([complete(AssignmentUpdate::default())]).await, ["discard sb1-1"]);

    let resume = || complete(assign(start("sb1", 2, Some(1))));
    let steps = Worker::with_standby().await.apply([resume(), resume()]).await;
    assert_eq!(steps, ["wake sb1-2"]);
}

#[tokio::test(start_paused = true)]
async fn a_standby_ends_on_release_expiry_and_the_workers_stop() {
    let worker = Worker::with_standby().await;
    assert_eq!(worker.apply([release("sb1")]).await, ["discard sb1-1"]);

    let worker = Worker::with_standby().await;
    assert!(worker.steps_in(STANDBY_FOR / 2).await.is_empty());
    assert_eq!(worker.steps_in(STANDBY_FOR / 2).await, ["discard sb1-1"]);
    assert_eq!(worker.apply([assign(start("sb1", 2, Some(1)))]).await, ["restore sb1-2"]);

    for is_being_removed in [false, true] {
        let worker = Worker::with_standby().await;
        if is_being_removed {
            worker.reconciler.table.apply(release("sb1")).unwrap();
        }
        worker.reconciler.stop().await;
        assert_eq!(*worker.machine.placements.lock(), []);
    }
}

#[tokio::test(start_paused = true)]
async fn the_oldest_standby_goes_first_when_memory_is_wanted() {
    let worker = Worker::with_standby().await;
    for update in [assign(start("sb0", 1, None)), assign(suspend("sb0")), keep("sb0", "saved")] {
        worker.apply([update]).await;
    }
    worker.machine.is_full.store(true, Relaxed);
    assert!(!worker.reconciler.context.wants_standby());
    assert_eq!(worker.steps_in(Duration::from_secs(1)).await, ["discard sb1-1", "discard sb0-1"]);
}

#[tokio::test(start_paused = true)]
async fn a_tenant_with_too_many_standbys_pushes_out_only_its_own() {
    let (worker, mut steps) = (Worker::with_standby().await, Vec::new());
    let greedy = |it| assign(Assignment { tenant: "greedy".into(), ..it });
    for id in ["sb4", "sb3", "sb2"] {
        for update in [greedy(start(id, 1, None)), greedy(suspend(id)), keep(id, "saved")] {
            steps.extend(worker.apply([update]).await);
        }
    }
    steps.retain(|step| step.starts_with("discard"));
    assert_eq!(steps, ["discard sb4-1"]);
}

#[tokio::test(start_paused = true)]
async fn a_resume_restores_if_the_vm_is_stuck_on_its_way_to_standby() {
    let worker = Worker::suspending().await;
    worker.machine.is_pager_stuck.store(true, Relaxed);
    assert!(worker.apply([assign(start("sb1", 2, Some(1)))]).await.is_empty());
    assert_eq!(worker.steps_in(ENTER_TIMEOUT).await, ["restore sb1-2", "discard sb1-1"]);
}
