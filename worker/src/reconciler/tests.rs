//! The simulation tests the reconciler as a whole. These tests cover orderings that it may never
//! hit.

use std::{future::pending, time::Duration};

use async_trait::async_trait;
use coppice_proto::{
    UploadId,
    agent::Exit,
    cluster::{
        Assignment, AssignmentUpdate, Empty, Heartbeat, Images, Operation, State, Step,
        operation::Kind,
    },
};
use tokio::sync::{mpsc, watch};

use super::*;

/// Sends a line for each step that it takes. A discard is slow, and a start never ends.
#[derive(Clone)]
struct Fake {
    steps: mpsc::UnboundedSender<String>,
    left_by_a_crash: Vec<PlacementId>,
    shortage: Option<Shortage>,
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

    fn vm_slot(self: Arc<Self>, _: watch::Receiver<Assignment>) -> Arc<dyn VmSlot> {
        self
    }

    fn placements(&self) -> Result<Vec<PlacementId>> {
        Ok(self.left_by_a_crash.clone())
    }

    fn confirms(&self, assignment: &Assignment) -> bool {
        assignment.head.as_ref().is_some_and(|head| head.disk == "base")
    }

    async fn memory_shortage(&self) -> Shortage {
        let Some(shortage) = self.shortage else { return pending().await };
        shortage
    }

    fn has_room_for_standby(&self) -> bool {
        false
    }

    fn memory_used(&self, placement: &PlacementId) -> u64 {
        let size =
            [("huge", 100), ("large", 2)].into_iter().find(|it| placement.as_str().contains(it.0));
        size.map_or(1, |it| it.1)
    }

    async fn is_idle(&self, placement: &PlacementId, _: Duration) -> bool {
        tokio::time::sleep(Duration::from_millis(200)).await;
        !placement.as_str().contains("computing")
    }

    async fn flush(&self, placement: &PlacementId) -> Result<()> {
        Ok(self.steps.send(format!("flushed {placement}"))?)
    }

    async fn stop_vm(&self, _: &PlacementId) {}

    async fn discard(&self, placement: &PlacementId) {
        tokio::time::sleep(Duration::from_millis(20)).await;
        self.steps.send(format!("discarded {placement}")).unwrap();
    }
}

#[async_trait]
impl VmSlot for Fake {
    async fn start(&self, assignment: &Assignment) -> Result<Box<dyn RunningVm>> {
        self.steps.send(format!("starting {}", PlacementId::of(assignment)))?;
        pending().await
    }

    async fn claim(&self) -> Result<Box<dyn RunningVm>> {
        bail!("it has no VM")
    }

    async fn adopt(&self, _: &Assignment) -> Result<Box<dyn RunningVm>> {
        bail!("it has no VM")
    }

    fn capture_disk(&self, _: &Assignment, _: &UploadId) -> Result<Upload> {
        bail!("it has no disk")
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

/// A reconciler that no scheduler ever answers.
fn reconciler(left_by_a_crash: &[&str]) -> (Reconciler, mpsc::UnboundedReceiver<String>) {
    reconciler_with(left_by_a_crash, None)
}

fn reconciler_with(
    left_by_a_crash: &[&str],
    shortage: Option<Shortage>,
) -> (Reconciler, mpsc::UnboundedReceiver<String>) {
    let (steps, taken) = mpsc::unbounded_channel();
    let left_by_a_crash = left_by_a_crash.iter().copied().map(PlacementId::from_name).collect();
    let fake = Arc::new(Fake { steps, left_by_a_crash, shortage });
    (fakes::reconciler(fake, fakes::silent_link(), Duration::ZERO), taken)
}

fn start(epoch: u64, failover: bool) -> AssignmentUpdate {
    let operation = Some(Operation { kind: Some(Kind::Start(Empty {})), ..Operation::default() });
    let sandbox = "sb1".into();
    let assignment = Assignment { sandbox, epoch, operation, failover, ..Assignment::default() };
    AssignmentUpdate { assignments: vec![assignment], ..AssignmentUpdate::default() }
}

#[tokio::test]
async fn a_sandbox_starts_again_only_once_its_earlier_vm_is_gone() {
    let (Reconciler { table, .. }, mut steps) = reconciler(&["sb1-1"]);
    table.apply(AssignmentUpdate { complete: true, ..start(2, false) }).unwrap();
    assert_eq!(steps.recv().await.unwrap(), "discarded sb1-1");
    assert_eq!(steps.recv().await.unwrap(), "starting sb1-2");

    table.apply(start(3, false)).unwrap();
    assert_eq!(steps.recv().await.unwrap(), "discarded sb1-2");
    assert_eq!(steps.recv().await.unwrap(), "starting sb1-3");

    table
        .apply(AssignmentUpdate { released: vec!["sb1".into()], ..AssignmentUpdate::default() })
        .unwrap();
    table.apply(start(4, false)).unwrap();
    assert_eq!(steps.recv().await.unwrap(), "discarded sb1-3");
    assert_eq!(steps.recv().await.unwrap(), "starting sb1-4");
}

#[tokio::test]
async fn a_failover_vm_does_not_start_without_a_lease() {
    let (Reconciler { table, .. }, mut steps) = reconciler(&[]);
    table.apply(start(1, true)).unwrap();
    tokio::task::yield_now().await;
    table.apply(start(2, false)).unwrap();
    assert_eq!(steps.recv().await.unwrap(), "discarded sb1-1");
    assert_eq!(steps.recv().await.unwrap(), "starting sb1-2");
}

#[tokio::test]
async fn an_update_counts_only_once_its_last_page_has_come() {
    let page = |epoch, more| Ok(AssignmentUpdate { more, complete: !more, ..start(epoch, false) });
    let mut pages = futures::stream::iter([page(1, true), page(2, false), page(3, true)]);
    let whole = next_update(&mut pages).await.unwrap().unwrap();
    assert!(whole.complete && whole.assignments.iter().map(|it| it.epoch).eq([1, 2]));
    assert_eq!(next_update(&mut pages).await.unwrap(), None);
}

#[tokio::test]
async fn an_unconfirmed_placement_stands_only_if_the_machine_confirms_it() {
    let (Reconciler { table, .. }, mut steps) = reconciler(&[]);
    let holds = |unconfirmed_in, disk: &'static str| {
        let (sandbox, head) = ("sb1".into(), Some(Images { disk: disk.into(), machine: None }));
        let assignments =
            vec![Assignment { sandbox, head, unconfirmed_in, ..Assignment::default() }];
        table.apply(AssignmentUpdate { assignments, ..AssignmentUpdate::default() }).unwrap();
        table.gate(&Call { sandbox: "sb1".into(), ..Call::default() }).is_ok()
    };
    assert!(holds(0, "any") && holds(1, "base") && holds(1, "saved before the answer came"));
    assert!(!holds(2, "earlier"));
    assert_eq!(steps.recv().await.unwrap(), "discarded sb1-0");
    assert!(!holds(2, "earlier"));
}

/// The victims of each of several scans, while no eviction ends. A sandbox is given as its name,
/// its state and the seconds since its last use.
async fn scans(
    count: usize,
    shortage: Shortage,
    sandboxes: &[(&str, State, u64)],
) -> Vec<Vec<String>> {
    let (reconciler, _steps) = reconciler_with(&[], Some(shortage));
    let candidates =
        Vec::from_iter(sandboxes.iter().map(|&(name, state, unused_s)| eviction::Candidate {
            placement: PlacementId::from_name(name),
            state,
            unused_for: Duration::from_secs(unused_s),
            assignments: watch::channel(Assignment::default()).1,
            cleared: Default::default(),
        }));
    let (evictor, mut scans) = (MemoryEvictor::new(&reconciler.context), Vec::new());
    for _ in 0..count {
        let victims = evictor.choose_victims(candidates.clone()).await;
        scans.push(victims.into_iter().map(|it| it.placement.to_string()).collect());
    }
    scans
}

#[tokio::test(start_paused = true)]
async fn the_longest_idle_is_evicted_first_and_a_busy_one_only_in_a_critical_shortage() {
    let sandboxes = [
        ("in use", State::Running, 0),
        ("idle", State::Running, 10),
        ("large and in use", State::Running, 1),
        ("paused", State::Paused, 20),
        ("longest idle", State::Running, 30),
        ("computing", State::Running, 40),
        ("failed", State::Failed, 50),
        ("starting", State::Unspecified, 60),
    ];
    let victims =
        async |evictions, critical| scans(9, Shortage { evictions, critical }, &sandboxes).await;
    let idle = ["longest idle", "paused", "idle"];
    assert_eq!(victims(2, true).await.concat(), idle[..2]);
    assert_eq!(victims(9, false).await.concat(), idle);
    let critical = victims(9, true).await;
    assert_eq!(critical[0], idle);
    assert_eq!(critical[1], ["large and in use"]);
    assert_eq!(critical.concat().len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_critical_shortage_takes_a_huge_busy_sandbox_before_small_idle_ones() {
    let sandboxes = [("idle", State::Running, 30), ("huge", State::Running, 0)];
    let victims = async |evictions, critical| {
        scans(1, Shortage { evictions, critical }, &sandboxes).await.concat()
    };
    assert_eq!(victims(2, false).await, ["idle"]);
    assert_eq!(victims(1, true).await, ["huge"]);
    assert_eq!(victims(2, true).await, ["huge", "idle"]);
}

#[tokio::test(start_paused = true)]
async fn scans_get_past_many_busy_guests_and_a_critical_shortage_waits_for_only_one() {
    let names = Vec::from_iter((0..800).map(|number| format!("computing {number}")));
    let busy = names.iter().map(|name| (&**name, State::Running, 60));
    let others = [("idle", State::Running, 10), ("large", State::Running, 0)];
    let sandboxes = Vec::from_iter(busy.chain(others));
    let shortage = |critical| Shortage { evictions: 4, critical };
    assert_eq!(scans(13, shortage(false), &sandboxes).await.concat(), ["idle"]);

    let began = tokio::time::Instant::now();
    assert_eq!(scans(1, shortage(true), &sandboxes).await.concat(), ["large"]);
    assert_eq!(began.elapsed(), Duration::from_millis(200));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_with_no_leader_flushes_first_gives_up_early_and_flushes_again() {
    for (timeout_s, took_s, cause) in [(300, 15, "no leader"), (5, 5, "time limit of 5 s")] {
        let (reconciler, mut steps) = reconciler(&["sb1-1"]);
        let limits = ShutdownLimits { timeout: Duration::from_secs(timeout_s), concurrency: 1 };
        let began = tokio::time::Instant::now();
        let error = tokio::select! {
            error = reconciler.run() => panic!("{error:#}"),
            outcome = reconciler.shut_down(limits) => outcome.unwrap_err().to_string(),
        };
        assert!(error.contains(cause), "{error}");
        assert_eq!(began.elapsed().as_secs(), took_s);
        assert_eq!(steps.try_recv().unwrap(), "flushed sb1-1");
        assert!(steps.is_empty());
        reconciler.stop().await;
        assert_eq!(steps.try_recv().unwrap(), "flushed sb1-1");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_starts_no_vm_and_a_plain_stop_flushes_none() {
    let (reconciler, mut steps) = reconciler(&["sb0-1"]);
    reconciler.stop().await;
    reconciler.context.lease.announce_shutdown();
    reconciler.table.apply(start(1, false)).unwrap();
    let step = tokio::time::timeout(Duration::from_secs(60), steps.recv()).await;
    assert!(step.is_err(), "{step:?}");
}
