//! A timeline under a whole reconciler, with a fake machine and a fake scheduler.
//!
//! A guest is a set of letters, and a snapshot is the string of them. Time is paused, so a sleep lets
//! every task run until it has nothing to do.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use coppice_mesh::Link;
use coppice_proto::{
    Call, Error,
    cluster::{
        AssignmentUpdate, Empty, Heartbeat, Operation, Reason, SandboxReport, State, StepBatch,
        operation::{Capture, Kind},
        sandbox_report::{Finished, Payload},
    },
};
use futures::stream;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{Status, body::Body};

use super::{
    queue::{MAX_CAPTURES, MAX_STEPS},
    *,
};
use crate::reconciler::{
    Activity, CaptureKind, GuestHealth, HostBackend, PendingCapture, PlacementId, Reconciler,
    RunningVm, StandbyVm, Upload, UploadRequest, fakes,
};

const CAPTURE_TIME: Duration = Duration::from_millis(20);
const UPLOAD_TIME: Duration = Duration::from_millis(50);

type Letters = BTreeSet<char>;

fn images(letters: &Letters) -> Images {
    Images { disk: String::from_iter(letters).into(), machine: None }
}

fn text(images: Option<&Images>) -> String {
    String::from_utf8(images.unwrap().disk.to_vec()).unwrap()
}

#[derive(Default)]
struct Machine {
    /// Written since the last capture.
    open: Letters,
    layers: BTreeMap<u64, Letters>,
    captures: u64,
    is_paused: bool,
    ended: CancellationToken,
    stored_steps: Vec<Step>,
    captures_fail: bool,
    /// How much longer than usual a capture takes.
    slow_by: Duration,
    is_bucket_away: bool,
}

#[derive(Default)]
struct Ledger {
    steps: BTreeMap<u64, Step>,
    snapshots: BTreeMap<String, String>,
    /// Each operation's snapshot, or the code of its error.
    outcomes: Vec<Result<String, String>>,
    is_away: bool,
    /// The reports that came while it was away.
    missed: Vec<SandboxReport>,
}

/// The machine, its slot or its VM, and the scheduler.
#[derive(Clone, Default)]
struct Fake {
    machine: Arc<Mutex<Machine>>,
    ledger: Arc<Mutex<Ledger>>,
    assignment: watch::Sender<Assignment>,
}

struct FakeCapture(Fake, u64);

#[async_trait]
impl LocalCapture for FakeCapture {
    fn position(&self) -> u64 {
        self.1
    }

    fn bytes(&self) -> u64 {
        0
    }

    async fn upload(&self, request: UploadRequest<'_>) -> Result<Captured> {
        sleep(UPLOAD_TIME).await;
        let machine = self.0.machine.lock();
        ensure!(!machine.is_bucket_away, Code::StoreUnavailable.because("no bucket"));
        let head = request.assignment.head.as_ref().unwrap();
        let (since, parent) = request.previous.unwrap_or((0, head));
        let mut letters = Letters::from_iter(text(Some(parent)).chars());
        letters.extend(machine.layers.range(since + 1..=self.1).flat_map(|(_, layer)| layer));
        Ok(Captured { images: Some(images(&letters)), ..Captured::default() })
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
        false
    }

    fn memory_used(&self, _: &PlacementId) -> u64 {
        0
    }

    async fn is_idle(&self, _: &PlacementId, _: Duration) -> bool {
        true
    }

    async fn flush(&self, _: &PlacementId) -> Result<()> {
        Ok(())
    }

    fn vm_slot(self: Arc<Self>, _: watch::Receiver<Assignment>) -> Arc<dyn VmSlot> {
        self
    }

    fn placements(&self) -> Result<Vec<PlacementId>> {
        Ok(Vec::new())
    }

    async fn stop_vm(&self, _: &PlacementId) {}

    async fn discard(&self, _: &PlacementId) {}
}

#[async_trait]
impl VmSlot for Fake {
    async fn start(&self, _: &Assignment) -> Result<Box<dyn RunningVm>> {
        unreachable!("the VM is always adopted")
    }

    async fn claim(&self) -> Result<Box<dyn RunningVm>> {
        unreachable!("the VM is always adopted")
    }

    async fn adopt(&self, _: &Assignment) -> Result<Box<dyn RunningVm>> {
        Ok(Box::new(self.clone()))
    }

    fn capture_disk(&self, assignment: &Assignment, _: &UploadId) -> Result<Upload> {
        let machine = self.machine.lock();
        let mut letters = Letters::from_iter(text(assignment.head.as_ref()).chars());
        letters.extend(machine.layers.values().chain([&machine.open]).flatten());
        let captured = Captured { images: Some(images(&letters)), ..Captured::default() };
        Ok(Box::pin(async { Ok(captured) }))
    }

    async fn follow_head(&self, assignment: &Assignment, holds: Option<u64>) -> Result<()> {
        let head = text(assignment.head.as_ref());
        self.machine.lock().layers.retain(|position, layer| {
            let is_dropped = Some(*position) <= holds;
            assert!(!is_dropped || layer.iter().all(|it| head.contains(*it)), "{layer:?} is lost");
            !is_dropped
        });
        Ok(())
    }

    async fn store_steps(&self, steps: Vec<Step>) -> Result<()> {
        self.machine.lock().stored_steps = steps;
        Ok(())
    }

    fn append_step(&self, step: Step) -> Result<()> {
        self.machine.lock().stored_steps.push(step);
        Ok(())
    }

    fn stored_steps(&self) -> Vec<Step> {
        self.machine.lock().stored_steps.clone()
    }

    async fn wait_for_command(&self, _: &str) -> Exit {
        sleep(Duration::from_secs(60)).await;
        Exit::default()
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
        self.machine.lock().is_paused = true;
        Ok(())
    }

    async fn resume(&mut self) -> Result<()> {
        self.machine.lock().is_paused = false;
        Ok(())
    }

    async fn capture(&mut self, _: &Assignment, _: &UploadId) -> Result<Upload> {
        unreachable!("a timeline takes every capture locally")
    }

    async fn capture_locally(&mut self, _: CaptureKind) -> Result<PendingCapture> {
        self.pause().await?;
        let slow_by = self.machine.lock().slow_by;
        sleep(CAPTURE_TIME + slow_by).await;
        let machine = &mut *self.machine.lock();
        machine.captures += 1;
        machine.layers.insert(machine.captures, std::mem::take(&mut machine.open));
        ensure!(!machine.captures_fail, "the disk is full");
        let capture: Arc<dyn LocalCapture> = Arc::new(FakeCapture(self.clone(), machine.captures));
        Ok(Box::pin(async { Ok(capture) }))
    }

    async fn commit_capture(&mut self, _: &Assignment) -> Result<()> {
        unreachable!("only the timeline drops changes")
    }

    async fn rebase(&mut self, _: &Assignment) -> Result<()> {
        assert!(self.machine.lock().captures == 0, "only the timeline follows the head");
        Ok(())
    }

    async fn stand_by(self: Box<Self>, _: &Assignment, _: bool) -> Result<Box<dyn StandbyVm>> {
        unreachable!("standby is off")
    }

    async fn check_health(&self) -> GuestHealth {
        GuestHealth::Healthy
    }

    async fn activity(&self) -> Activity {
        Activity { cpu_us: Some(self.machine.lock().open.len() as u64), ..Activity::NONE }
    }

    async fn is_idle_for(&self, _: Duration) -> bool {
        false
    }

    async fn ended(&self) {
        let ended = self.machine.lock().ended.clone();
        ended.cancelled().await;
    }

    async fn exit_reason(&self) -> Reason {
        Reason::default()
    }
}

/// The scheduler.
impl Fake {
    async fn serve(self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let bytes = request.into_body().collect().await?.to_bytes();
        let report = SandboxReport::decode(&bytes[5..]).unwrap();
        if self.ledger.lock().is_away {
            self.ledger.lock().missed.push(report);
            return Ok(Status::from(Code::NoLeader.because("no leader")).into_http());
        }
        self.apply(report);
        let mut trailers = HeaderMap::new();
        Status::ok("").add_header(&mut trailers)?;
        let frames = [Frame::data(Bytes::from_static(&[0; 5])), Frame::trailers(trailers)];
        Ok(Response::new(Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Status>))))))
    }

    fn apply(&self, report: SandboxReport) {
        let ledger = &mut *self.ledger.lock();
        self.assignment.send_modify(|assignment| match report.payload.unwrap() {
            Payload::Steps(batch) => ledger.commit_steps(assignment, batch),
            Payload::Finished(finished) => ledger.finish(assignment, finished),
            Payload::Died(_) => assignment.set_settled(State::Failed),
            _ => {}
        });
    }
}

impl Ledger {
    fn commit_steps(&mut self, assignment: &mut Assignment, batch: StepBatch) {
        let state = assignment.timeline.as_mut().unwrap();
        if (&batch.base, &batch.upload) != (&assignment.head, &state.upload) {
            return;
        }
        assert!(batch.snapshots.is_empty() || !batch.upload.is_empty());
        for snapshot in batch.snapshots {
            assignment.head = snapshot.captured.unwrap().images;
            self.snapshots.insert(snapshot.id, text(assignment.head.as_ref()));
        }
        for step in batch.steps {
            if step.number > state.last_number || self.steps.contains_key(&step.number) {
                state.last_number = state.last_number.max(step.number);
                self.steps.insert(step.number, step);
            }
        }
        state.upload = batch.next_upload;
        state.running = self.steps.values().filter(|it| it.end.is_none()).cloned().collect();
    }

    fn finish(&mut self, assignment: &mut Assignment, finished: Finished) {
        let Some(operation) = assignment.operation.take_if(|it| it.id == finished.operation) else {
            return;
        };
        match (operation.kind, finished.error, finished.captured) {
            (_, Some(error), _) => self.outcomes.push(Err(error.code)),
            (_, _, Some(captured)) => {
                assert_eq!(finished.base, assignment.head);
                assignment.head = captured.images;
                self.outcomes.push(Ok(text(assignment.head.as_ref())));
            }
            (Some(Kind::Pause(_)), ..) => assignment.set_settled(State::Paused),
            _ => assignment.set_settled(State::Running),
        }
    }
}

struct Worker {
    fake: Fake,
    reconciler: Arc<Reconciler>,
    _follower: AbortOnDropHandle<()>,
}

/// A command that is running.
struct Command {
    step: Option<RunningStep>,
    _request: RequestGuard,
}

impl Command {
    fn end(self) {
        self.step.unwrap().ended(Exit::default());
    }
}

impl Worker {
    async fn new() -> Self {
        Self::with(Some(TimelineState::default())).await
    }

    async fn with(timeline: Option<TimelineState>) -> Self {
        let fake = Fake::default();
        fake.assignment.send_replace(Assignment {
            sandbox: "sb1".into(),
            settled: State::Running.into(),
            head: Some(Images::default()),
            timeline,
            ..Assignment::default()
        });
        Self::on(fake).await
    }

    async fn on(fake: Fake) -> Self {
        let scheduler = fake.clone();
        let link = Link::new(tower::service_fn(move |request| scheduler.clone().serve(request)));
        let reconciler = Arc::new(fakes::reconciler(Arc::new(fake.clone()), link, Duration::ZERO));
        let (follower, mut assignments) = (reconciler.clone(), fake.assignment.subscribe());
        let follow = tokio::spawn(async move {
            loop {
                let latest = vec![assignments.borrow_and_update().clone()];
                let update = AssignmentUpdate { assignments: latest, ..Default::default() };
                follower.table.apply(update).unwrap();
                assignments.changed().await.unwrap();
            }
        });
        sleep(Duration::from_millis(1)).await;
        Self { fake, reconciler, _follower: AbortOnDropHandle::new(follow) }
    }

    async fn restart(self) -> Self {
        let Self { fake, reconciler, _follower: follower } = self;
        drop(follower);
        reconciler.stop().await;
        Self::on(fake).await
    }

    fn enter(&self) -> Result<(RequestGuard, Arc<Timeline>), Error> {
        let call = Call { sandbox: "sb1".into(), ..Call::default() };
        Ok((self.reconciler.enter(&call)?.0, self.reconciler.timeline(&call)?.unwrap()))
    }

    fn write(&self, letter: char) {
        self.fake.machine.lock().open.insert(letter);
    }

    /// Sends a command, to which the guest has yet to answer.
    async fn send(&self, id: &str) -> Result<Command, Error> {
        let (mut request, timeline) = self.enter()?;
        let step = timeline.begin_step(&mut request, id, id).await?;
        Ok(Command { step, _request: request })
    }

    /// Starts a command that writes its own name at once.
    async fn start(&self, letter: char) -> Command {
        let command = self.send(&letter.to_string()).await.unwrap();
        self.write(letter);
        command.step.as_ref().unwrap().started();
        command
    }

    async fn run(&self, letters: &str) {
        for letter in letters.chars() {
            self.start(letter).await.end();
        }
    }

    async fn upload(&self, letter: char) {
        let (mut request, timeline) = self.enter().unwrap();
        let _change = timeline.begin_upload(&mut request).await.unwrap();
        self.write(letter);
    }

    fn begin(&self, kind: Kind) {
        let operation = Operation { id: rand::random(), kind: Some(kind), ..Operation::default() };
        self.fake.assignment.send_modify(|it| it.operation = Some(operation));
    }

    /// Returns the operation's snapshot, or the code of its error.
    async fn capture(&self, suspend: bool) -> Result<String, String> {
        self.begin(capture(suspend));
        self.fake.assignment.subscribe().wait_for(|it| it.operation.is_none()).await.unwrap();
        self.fake.ledger.lock().outcomes.pop().unwrap()
    }

    /// Each committed step as `COMMAND: BEFORE > AFTER`, where `?` is unsaved and `...` is running.
    fn committed(&self) -> Vec<String> {
        let Ledger { steps, snapshots, .. } = &*self.fake.ledger.lock();
        let show = |id: &Option<String>| id.as_ref().map_or("?", |id| &*snapshots[id]).to_owned();
        let describe = |step: &Step| {
            let after = if step.end.is_some() { show(&step.after) } else { "...".into() };
            format!("{}: {} > {after}", step.command, show(&step.before))
        };
        steps.values().map(describe).collect()
    }

    async fn settled(&self) -> Vec<String> {
        sleep(Duration::from_secs(10)).await;
        self.committed()
    }

    /// Whether each pending step is being saved.
    fn pending(&self) -> Vec<bool> {
        self.enter().unwrap().1.pending_steps().items.iter().map(|it| it.saving).collect()
    }
}

fn capture(suspend: bool) -> Kind {
    Kind::Capture(Capture { upload: "up1".into(), suspend, ..Capture::default() })
}

/// Letters that no other test's command has.
fn many(count: usize) -> String {
    ('\u{4e00}'..).take(count).collect()
}

#[tokio::test(start_paused = true)]
async fn commands_in_a_row_cost_one_capture_each_and_wait_for_no_upload() {
    let (worker, began) = (Worker::new().await, Instant::now());
    worker.run("abc").await;
    assert_eq!(began.elapsed(), CAPTURE_TIME * 3);
    assert_eq!(worker.pending(), [true; 3]);
    assert_eq!(worker.settled().await, ["a:  > a", "b: a > ab", "c: ab > abc"]);

    let began = Instant::now();
    worker.run("d").await;
    assert_eq!(began.elapsed(), Duration::ZERO);
    assert_eq!(worker.settled().await[3], "d: abc > abcd");
    assert!(worker.pending().is_empty());
    let machine = worker.fake.machine.lock();
    assert_eq!((machine.captures, machine.layers.len(), machine.stored_steps.len()), (5, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn what_changes_between_commands_is_part_of_neither() {
    let worker = Worker::new().await;
    worker.run("a").await;
    worker.upload('u').await;
    worker.run("b").await;
    worker.settled().await;
    // A process that an earlier command left behind writes this.
    worker.write('v');
    worker.run("c").await;
    assert_eq!(worker.settled().await, ["a:  > a", "b: au > abu", "c: abuv > abcuv"]);
}

#[tokio::test(start_paused = true)]
async fn a_command_that_never_ends_stops_no_other_step() {
    let worker = Worker::new().await;
    let server = worker.start('s').await;
    worker.run("ab").await;
    assert_eq!(worker.settled().await, ["s:  > ...", "a: s > as", "b: as > abs"]);
    server.end();
    assert_eq!(worker.settled().await[0], "s:  > abs");
}

#[tokio::test(start_paused = true)]
async fn commands_that_arrive_together_share_their_captures() {
    let worker = Worker::new().await;
    let commands = join_all(['a', 'b', 'c'].map(|letter| worker.start(letter))).await;
    commands.into_iter().for_each(Command::end);
    assert_eq!(worker.settled().await, ["a:  > abc", "b:  > abc", "c:  > abc"]);
    assert_eq!(worker.fake.machine.lock().captures, 2);
}

#[tokio::test(start_paused = true)]
async fn a_repeated_or_refused_command_is_no_step() {
    let worker = Worker::new().await;
    worker.run("a").await;
    assert!(worker.send("a").await.unwrap().step.is_none());
    worker.send("b").await.unwrap().step.unwrap().withdraw();
    worker.run("b").await;
    assert_eq!(worker.settled().await, ["a:  > a", "b: a > ab"]);
}

#[tokio::test(start_paused = true)]
async fn a_command_that_the_guest_never_answers_holds_up_no_snapshot_for_long() {
    let worker = Worker::new().await;
    let _unanswered = worker.send("x").await.unwrap();
    worker.run("a").await;
    assert_eq!(worker.capture(false).await.unwrap(), "a");
    assert_eq!(worker.committed(), ["x:  > ...", "a:  > a"]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_bucket_slows_commands_and_loses_no_step() {
    let (worker, count) = (Worker::new().await, MAX_CAPTURES * 4);
    worker.run(&many(count)).await;
    let steps = worker.settled().await;
    assert_eq!(steps.len(), count);
    assert!(steps.iter().all(|step| !step.contains('?')));
}

#[tokio::test(start_paused = true)]
async fn an_outage_leaves_commands_prompt_and_the_queue_bounded() {
    for is_leader_away in [true, false] {
        let (worker, letters) = (Worker::new().await, many(MAX_STEPS + 50));
        let set_away = |is_away: bool| {
            worker.fake.ledger.lock().is_away = is_away && is_leader_away;
            worker.fake.machine.lock().is_bucket_away = is_away && !is_leader_away;
        };
        set_away(true);
        let began = Instant::now();
        worker.run(&letters).await;
        assert!(began.elapsed() < Duration::from_secs(4));
        assert_eq!(worker.fake.machine.lock().layers.len(), MAX_CAPTURES);
        assert_eq!(worker.pending(), [false; MAX_STEPS]);

        set_away(false);
        let steps = worker.settled().await;
        let saved = steps.iter().filter(|step| !step.contains('?')).count();
        assert_eq!((steps.len(), saved), (MAX_STEPS, MAX_CAPTURES - 1));
        assert!(steps[MAX_STEPS - 1].ends_with(&format!(": ? > {letters}")));
        assert!(worker.fake.machine.lock().layers.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn checkpoints_that_fail_for_want_of_a_bucket_do_not_pile_up() {
    let worker = Worker::new().await;
    worker.fake.machine.lock().is_bucket_away = true;
    worker.write('a');
    for _ in 0..5 {
        assert_eq!(worker.capture(false).await.unwrap_err(), Code::StoreUnavailable.name());
    }
    assert_eq!(worker.fake.machine.lock().captures, 1);
    worker.fake.machine.lock().is_bucket_away = false;
    assert_eq!(worker.capture(false).await.unwrap(), "a");
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_takes_its_place_among_the_steps_and_holds_up_none() {
    let worker = Worker::new().await;
    worker.run("a").await;
    worker.settled().await;
    // The report of the snapshot finds no leader.
    worker.fake.ledger.lock().is_away = true;
    worker.begin(capture(false));
    sleep(Duration::from_secs(1)).await;
    let began = Instant::now();
    worker.run("bc").await;
    assert_eq!(began.elapsed(), CAPTURE_TIME * 2);
    worker.fake.ledger.lock().is_away = false;
    assert_eq!(worker.settled().await, ["a:  > a", "b: a > ab", "c: ab > abc"]);
    assert_eq!(worker.fake.ledger.lock().outcomes, [Ok("a".to_owned())]);
    assert_eq!(text(worker.fake.assignment.borrow().head.as_ref()), "abc");
}

#[tokio::test(start_paused = true)]
async fn a_suspend_commits_every_step_first_and_turns_a_held_command_away() {
    let worker = Worker::new().await;
    let _server = worker.start('s').await;
    worker.run("a").await;
    let (held, suspended) = tokio::join!(worker.send("b"), async {
        let outcome = worker.capture(true).await;
        (outcome, worker.committed())
    });
    assert_eq!(held.err().unwrap().code, Code::SandboxSuspended);
    assert_eq!(suspended.0.unwrap(), "as");
    assert_eq!(suspended.1, ["s:  > ...", "a: s > as"]);
}

#[tokio::test(start_paused = true)]
async fn a_paused_guest_is_not_resumed_for_a_step() {
    let worker = Worker::new().await;
    let command = worker.start('a').await;
    worker.begin(Kind::Pause(Empty {}));
    worker.settled().await;
    command.end();
    assert_eq!(worker.settled().await, ["a:  > ..."]);
    assert!(worker.fake.machine.lock().is_paused);
    worker.begin(Kind::Unpause(Empty {}));
    assert_eq!(worker.settled().await, ["a:  > a"]);
}

#[tokio::test(start_paused = true)]
async fn a_capture_that_fails_costs_its_steps_and_nothing_else() {
    let worker = Worker::new().await;
    let command = worker.start('a').await;
    worker.fake.machine.lock().captures_fail = true;
    command.end();
    let command = worker.start('b').await;
    assert!(!worker.fake.machine.lock().is_paused);
    worker.fake.machine.lock().captures_fail = false;
    command.end();
    assert_eq!(worker.settled().await, ["a:  > ?", "b: ? > ab"]);
}

#[tokio::test(start_paused = true)]
async fn a_capture_that_a_command_could_not_wait_for_is_no_steps_after() {
    let worker = Worker::new().await;
    let command = worker.start('a').await;
    worker.fake.machine.lock().slow_by = HOLD_LIMIT * 2;
    command.end();
    let command = worker.start('b').await;
    worker.fake.machine.lock().slow_by = Duration::ZERO;
    command.end();
    sleep(HOLD_LIMIT).await;
    assert_eq!(worker.settled().await, ["a:  > ?", "b: ? > ab"]);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_gives_up_steps_that_would_delay_the_suspend() {
    let worker = Worker::new().await;
    worker.fake.ledger.lock().is_away = true;
    worker.run("ab").await;
    worker.reconciler.context.lease.announce_shutdown();
    let (suspended, ()) = tokio::join!(worker.capture(true), async {
        worker.settled().await;
        worker.fake.ledger.lock().is_away = false;
    });
    assert_eq!(suspended.unwrap(), "ab");
    assert_eq!(worker.committed(), ["a: ? > ?", "b: ? > ?"]);
}

#[tokio::test(start_paused = true)]
async fn queued_steps_outlast_their_vm() {
    let worker = Worker::new().await;
    worker.run("a").await;
    let _running = worker.start('b').await;
    worker.fake.machine.lock().ended.cancel();
    assert_eq!(worker.settled().await, ["a:  > a", "b: a > ?"]);
    assert_eq!(worker.capture(false).await.unwrap(), "ab");
}

#[tokio::test(start_paused = true)]
async fn a_restart_leaves_queued_steps_unsaved_and_loses_no_change() {
    let worker = Worker::new().await;
    worker.run("a").await;
    let _server = worker.start('s').await;
    worker.settled().await;
    worker.fake.ledger.lock().is_away = true;
    worker.run("b").await;
    worker.settled().await;
    worker.run("c").await;

    let worker = worker.restart().await;
    worker.fake.ledger.lock().is_away = false;
    worker.run("d").await;
    let steps = ["a:  > a", "s: a > ...", "b: ? > ?", "c: ? > ?", "d: abcs > abcds"];
    assert_eq!(worker.settled().await, steps);

    // The first process's reports arrive at last.
    let late = std::mem::take(&mut worker.fake.ledger.lock().missed);
    assert!(late.iter().any(|it| matches!(it.payload, Some(Payload::Steps(_)))));
    late.into_iter().for_each(|report| worker.fake.apply(report));
    sleep(Duration::from_secs(60)).await;
    assert_eq!(worker.committed()[1], "s: a > abcds");
    assert_eq!(text(worker.fake.assignment.borrow().head.as_ref()), "abcds");
}

#[tokio::test(start_paused = true)]
async fn a_timeline_can_be_turned_on_and_off_while_its_sandbox_runs() {
    let worker = Worker::with(None).await;
    worker.write('x');
    for (stopped, letter) in [(false, 'a'), (true, 'b'), (false, 'c')] {
        worker
            .fake
            .assignment
            .send_modify(|it| it.timeline.get_or_insert_default().stopped = stopped);
        worker.settled().await;
        if stopped {
            assert!(worker.send("b").await.unwrap().step.is_none());
            worker.write(letter);
        } else {
            worker.start(letter).await.end();
        }
    }
    assert_eq!(worker.settled().await, ["a: x > ax", "c: abx > abcx"]);
}
