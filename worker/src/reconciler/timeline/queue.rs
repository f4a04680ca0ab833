//! Decides which captures a timeline needs, and what is committed next. Nothing here waits.
//!
//! A step's `after` is the first capture that begins after its command ends. Its `before` is the
//! latest capture, provided that the machine has not changed since, or that the capture began after
//! the command arrived. So commands in a row cost one capture each. Commands that overlap, and
//! uploads between commands, cost one more.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{
    Error, Result, SnapshotId, UploadId,
    agent::{Exit, exit::Reason},
    cluster::{Captured, Images, PendingStep, Step, StepEnd, TimelineState},
};
use tokio::{sync::oneshot, time::Instant};

use crate::reconciler::{
    backend::{CaptureKind, LocalCapture},
    metrics,
};

pub const MAX_CAPTURES: usize = 32;
/// Beyond this many, the oldest uncommitted steps are forgotten. One report may hold them all.
pub const MAX_STEPS: usize = 1024;
const MAX_CAPTURES_IN_BATCH: usize = 16;
const MAX_TEXT_BYTES: usize = 1 << 10;
/// How many commands' ids are kept, so that a repeated request does not make a second step.
const RECENT_COMMANDS: usize = 256;

/// For this long after a capture, the guest is not asked whether its own processes have changed it.
/// That keeps the question off the path of commands in a row.
const TRUST_CAPTURE_FOR: Duration = Duration::from_secs(1);
const LONG_STEP: Duration = Duration::from_secs(1);
/// A command that the guest has neither started nor refused by then is taken to be running.
const CONFIRM_WITHIN: Duration = Duration::from_secs(5);
/// A step's start is not worth a commit of its own before this, since its end may be near.
const REPORT_START_AFTER: Duration = Duration::from_secs(1);
/// There is taken to be an outage if a commit takes longer than this, plus the time that the queued
/// bytes need at the rate below.
const COMMIT_WITHIN: Duration = Duration::from_secs(3);
const SLOW_BYTES_PER_S: u64 = 32 << 20;

/// Orders the events of one queue. No two have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SequenceNumber(u64);

pub struct Queue {
    clock: SequenceNumber,
    /// No step's capture is taken while the queued ones hold this much.
    max_bytes: u64,
    /// It is absent until the timeline is started.
    next_number: Option<u64>,
    steps: BTreeMap<u64, QueuedStep>,
    recent_commands: VecDeque<String>,
    /// The numbers and commands of the steps that were running when the timeline started.
    inherited: Vec<(u64, String)>,

    /// Oldest first.
    captures: VecDeque<QueuedCapture>,
    capturing: Option<StepCapture>,
    /// The capture that the next step may have as its `before`. It may be committed already.
    latest: Option<StepCapture>,
    /// A command waits for a capture.
    is_capture_requested: bool,
    /// Requests that came before this have no capture to wait for.
    capture_failed: SequenceNumber,
    /// Steps that ended before this need nothing more from the guest.
    ends_settled: SequenceNumber,
    last_end: SequenceNumber,
    last_change: SequenceNumber,
    changes_in_flight: usize,

    /// Steps that began before this are reported without delay.
    flushed: SequenceNumber,
    committed_at: Instant,
    /// The uploader's last failure, unless it has made progress since.
    failure: Option<(SequenceNumber, Error)>,
    /// A capture was given up, and no later one has been committed.
    has_given_up: bool,
}

struct QueuedStep {
    /// It may name captures that are not committed yet.
    step: Step,
    /// What the scheduler has of it.
    committed: Option<Step>,
    admitted: SequenceNumber,
    admitted_at: Instant,
    /// The guest has started the command, so it can no longer be withdrawn.
    is_confirmed: bool,
    /// It has ended, and needs a capture of this kind.
    awaits: Option<CaptureKind>,
}

#[derive(Clone)]
struct StepCapture {
    snapshot: String,
    /// When it began, or was last found to be current.
    sequence: SequenceNumber,
    at: Instant,
}

struct QueuedCapture {
    upload: CaptureUpload,
    queued: SequenceNumber,
    queued_at: Instant,
    /// If the operation fails, its capture is committed as a step's is.
    operation: Option<OperationUpload>,
}

#[derive(Clone)]
pub struct CaptureUpload {
    pub snapshot: String,
    pub at_unix_ms: u64,
    pub capture: Arc<dyn LocalCapture>,
}

pub struct OperationUpload {
    pub id: u64,
    pub upload: UploadId,
    /// Takes the upload, and the head that it is a diff on.
    pub reply: oneshot::Sender<Result<(Captured, Images)>>,
}

pub struct CapturePlan {
    pub kind: CaptureKind,
    /// The latest capture will do, unless the guest's own processes have run since.
    pub may_be_unchanged: bool,
}

pub enum Admission<T> {
    Go(T),
    /// As `Wait`, and a capture has just become due.
    CaptureRequested,
    Wait,
}

/// What the uploader does next.
pub enum UploadTask {
    Steps { captures: Vec<CaptureUpload>, steps: Vec<Step> },
    Operation(CaptureUpload, OperationUpload),
}

pub struct Flush(SequenceNumber);

impl Queue {
    pub fn new(max_bytes: u64) -> Self {
        let never = SequenceNumber::default();
        Self {
            clock: never,
            max_bytes,
            next_number: None,
            steps: BTreeMap::new(),
            recent_commands: VecDeque::new(),
            inherited: Vec::new(),
            captures: VecDeque::new(),
            capturing: None,
            latest: None,
            is_capture_requested: false,
            capture_failed: never,
            ends_settled: never,
            last_end: never,
            last_change: never,
            changes_in_flight: 0,
            flushed: never,
            committed_at: Instant::now(),
            failure: None,
            has_given_up: false,
        }
    }

    /// The captures of `stored` steps were lost with the process that stored them. A step may be
    /// there twice, with and without its end.
    pub fn start(&mut self, committed: &TimelineState, stored: Vec<Step>) {
        for step in &committed.running {
            self.insert(step.clone(), true).committed = Some(step.clone());
        }
        for step in stored {
            match self.steps.get_mut(&step.number) {
                Some(known) => known.step.end = step.end.or(known.step.end.take()),
                None if step.number > committed.last_number => _ = self.insert(step, true),
                None => {}
            }
        }
        let last = self.steps.keys().next_back().copied().unwrap_or(0);
        self.next_number = Some(last.max(committed.last_number) + 1);
        let running = self.steps.values().map(|it| &it.step).filter(|step| step.end.is_none());
        self.inherited = running.map(|step| (step.number, step.command.clone())).collect();
    }

    pub fn is_started(&self) -> bool {
        self.next_number.is_some()
    }

    pub fn take_inherited(&mut self) -> Vec<(u64, String)> {
        std::mem::take(&mut self.inherited)
    }

    pub fn now(&mut self) -> SequenceNumber {
        self.clock.0 += 1;
        self.clock
    }

    pub fn last_end(&self) -> SequenceNumber {
        self.last_end
    }
}

/// Steps and other changes.
impl Queue {
    /// Begins a step, and gives its number, once it has a `before` or can wait no longer for one.
    pub fn admit_step(
        &mut self,
        arrived: SequenceNumber,
        command: &str,
        text: &str,
        is_late: bool,
    ) -> Admission<Option<u64>> {
        if self.recent_commands.iter().any(|it| it == command) {
            return Admission::Go(None);
        }
        let is_current = |latest: &&StepCapture| {
            latest.sequence > arrived
                || (latest.at.elapsed() < TRUST_CAPTURE_FOR && self.is_unchanged_since(latest))
        };
        let before = self.latest.as_ref().filter(is_current).map(|it| it.snapshot.clone());
        if before.is_none() {
            if !is_late && self.capture_failed < arrived && self.can_capture_soon() {
                let requests = self.capturing.is_none() && !self.is_capture_requested;
                self.is_capture_requested |= requests;
                return if requests { Admission::CaptureRequested } else { Admission::Wait };
            }
            self.is_capture_requested = false;
            self.leave_ends_unsaved();
        }
        let Some(number) = self.next_number else { return Admission::Go(None) };
        self.next_number = Some(number + 1);
        let text = text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
        let (command, started_unix_ms) = (command.to_owned(), unix_ms());
        let step = Step { number, command, text, started_unix_ms, before, ..Step::default() };
        self.insert(step, false);
        Admission::Go(Some(number))
    }

    pub fn admit_upload(&mut self, last_end: SequenceNumber, is_late: bool) -> Admission<()> {
        if self.ends_settled < last_end {
            if !is_late && self.can_capture_soon() {
                return Admission::Wait;
            }
            self.leave_ends_unsaved();
        }
        Admission::Go(())
    }

    fn insert(&mut self, step: Step, is_confirmed: bool) -> &mut QueuedStep {
        if self.steps.len() >= MAX_STEPS {
            // A step that has a snapshot, or may yet get one, is worth more.
            let is_unsaved = |it: &&QueuedStep| it.step.before.is_none() && it.step.end.is_some();
            let victim = self.steps.values().find(is_unsaved).or(self.steps.values().next());
            if let Some(number) = victim.map(|it| it.step.number) {
                self.steps.remove(&number);
                metrics::record_step(false);
            }
        }
        if self.recent_commands.len() >= RECENT_COMMANDS {
            self.recent_commands.pop_front();
        }
        self.recent_commands.push_back(step.command.clone());
        let (number, admitted, admitted_at) = (step.number, self.now(), Instant::now());
        let queued =
            QueuedStep { step, committed: None, admitted, admitted_at, is_confirmed, awaits: None };
        self.steps.entry(number).or_insert(queued)
    }

    pub fn confirm_step(&mut self, number: u64) {
        self.steps.entry(number).and_modify(|queued| queued.is_confirmed = true);
    }

    pub fn end_step(&mut self, number: u64, exit: Exit) {
        let now = self.now();
        self.last_change = now;
        let Some(queued) = self.steps.get_mut(&number).filter(|it| it.step.end.is_none()) else {
            return;
        };
        let reason = exit.reason().as_str_name().to_lowercase();
        let Exit { code, signal, .. } = exit;
        queued.step.end = Some(StepEnd { at_unix_ms: unix_ms(), reason, code, signal });
        queued.is_confirmed = true;
        queued.awaits = Some(match queued.admitted_at.elapsed() >= LONG_STEP {
            true => CaptureKind::LongStep,
            false => CaptureKind::ShortStep,
        });
        self.last_end = now;
    }

    /// A step that the scheduler may have heard of ends as lost instead.
    pub fn withdraw_step(&mut self, number: u64) {
        match self.steps.get(&number) {
            Some(queued) if !queued.is_confirmed => {
                self.recent_commands.retain(|it| *it != queued.step.command);
                self.steps.remove(&number);
            }
            _ => self.end_step(number, lost()),
        }
    }

    /// Without a VM, no command goes on and nothing more is captured.
    pub fn end_all_steps(&mut self) {
        for number in Vec::from_iter(self.steps.keys().copied()) {
            self.end_step(number, lost());
        }
        self.leave_ends_unsaved();
    }

    /// The machine is about to change, so a later capture would not show what those steps left.
    fn leave_ends_unsaved(&mut self) {
        let unreleased = self.capturing.as_ref().filter(|it| it.sequence > self.ends_settled);
        for QueuedStep { step, awaits, .. } in self.steps.values_mut() {
            *awaits = None;
            step.after.take_if(|after| unreleased.is_some_and(|it| it.snapshot == *after));
        }
        self.ends_settled = self.now();
    }

    pub fn begin_change(&mut self) {
        self.changes_in_flight += 1;
    }

    pub fn end_change(&mut self) {
        self.changes_in_flight -= 1;
        self.last_change = self.now();
    }

    /// Whether no request can have changed the machine since the capture began.
    fn is_unchanged_since(&self, capture: &StepCapture) -> bool {
        self.last_change < capture.sequence
            && self.changes_in_flight == 0
            && self.steps.values().all(|queued| queued.step.end.is_some())
    }
}

/// Captures.
impl Queue {
    pub fn is_capture_due(&self) -> bool {
        let is_needed =
            self.is_capture_requested || self.steps.values().any(|it| it.awaits.is_some());
        is_needed && self.is_started() && self.has_room()
    }

    fn has_room(&self) -> bool {
        self.captures.len() < MAX_CAPTURES && self.queued_bytes() <= self.max_bytes
    }

    fn queued_bytes(&self) -> u64 {
        self.captures.iter().map(|it| it.upload.capture.bytes()).sum()
    }

    /// A full queue slows commands to the pace of the commits, except during an outage.
    fn can_capture_soon(&self) -> bool {
        self.has_room() || !self.is_overdue()
    }

    pub fn is_overdue(&self) -> bool {
        let allowed = COMMIT_WITHIN + Duration::from_secs(self.queued_bytes() / SLOW_BYTES_PER_S);
        let waiting_since = self.captures.front().map(|it| it.queued_at.max(self.committed_at));
        self.failure.is_some() || waiting_since.is_some_and(|at| at.elapsed() > allowed)
    }

    pub fn begin_capture(&mut self) -> Option<CapturePlan> {
        if !self.is_capture_due() {
            return None;
        }
        let may_be_unchanged = self.latest.as_ref().is_some_and(|it| self.is_unchanged_since(it));
        let (snapshot, mut kind) = (String::from(SnapshotId::random()), CaptureKind::ShortStep);
        for queued in self.steps.values_mut() {
            let Some(awaited) = queued.awaits.take() else { continue };
            queued.step.after = Some(snapshot.clone());
            if awaited == CaptureKind::LongStep {
                kind = awaited;
            }
        }
        self.is_capture_requested = false;
        self.capturing = Some(StepCapture { snapshot, sequence: self.now(), at: Instant::now() });
        Some(CapturePlan { kind, may_be_unchanged })
    }

    /// No step names the capture that is given up here, since the end of a step is a change.
    pub fn reuse_latest_capture(&mut self) {
        if let Some((checked, latest)) = self.capturing.take().zip(self.latest.as_mut()) {
            (latest.sequence, latest.at) = (checked.sequence, checked.at);
        }
    }

    pub fn release_commands(&mut self) {
        let Some(capture) = &self.capturing else { return };
        self.ends_settled = self.ends_settled.max(capture.sequence);
        self.latest = Some(StepCapture { at: Instant::now(), ..capture.clone() });
    }

    pub fn end_capture(&mut self, capture: Option<Arc<dyn LocalCapture>>) {
        let Some(StepCapture { snapshot, sequence, .. }) = self.capturing.take() else { return };
        match capture {
            Some(capture) => self.push(snapshot, capture, None),
            None => {
                self.forget_snapshot(&snapshot);
                self.forget_latest_capture();
                (self.capture_failed, self.ends_settled) =
                    (sequence, self.ends_settled.max(sequence));
            }
        }
    }

    pub fn forget_latest_capture(&mut self) {
        self.latest = None;
    }

    pub fn push_for_operation(&mut self, capture: Arc<dyn LocalCapture>, of: OperationUpload) {
        self.push(SnapshotId::random().into(), capture, Some(of));
        self.flushed = self.now();
    }

    fn push(
        &mut self,
        snapshot: String,
        capture: Arc<dyn LocalCapture>,
        operation: Option<OperationUpload>,
    ) {
        let upload = CaptureUpload { snapshot, at_unix_ms: unix_ms(), capture };
        let (queued, queued_at) = (self.now(), Instant::now());
        self.captures.push_back(QueuedCapture { upload, queued, queued_at, operation });
    }

    /// An operation's capture stays.
    pub fn abandon_captures(&mut self) {
        let (kept, abandoned) = self.captures.drain(..).partition(|it| it.operation.is_some());
        self.captures = kept;
        abandoned.iter().for_each(|it: &QueuedCapture| self.forget_snapshot(&it.upload.snapshot));
        self.forget_latest_capture();
    }

    fn forget_snapshot(&mut self, snapshot: &str) {
        for QueuedStep { step, .. } in self.steps.values_mut() {
            step.before.take_if(|it| it == snapshot);
            step.after.take_if(|it| it == snapshot);
        }
    }
}

/// Commits.
impl Queue {
    /// Whether time alone can bring more [`Self::next_work`].
    pub fn has_unreported_steps(&self) -> bool {
        self.steps.values().any(|queued| queued.committed.is_none())
    }

    /// The scheduler keeps a snapshot that no step names only while it is the head. So a capture is
    /// committed no sooner than the steps that began before it, which may name the one before.
    pub fn next_work(&mut self) -> Option<UploadTask> {
        for queued in self.steps.values_mut() {
            queued.is_confirmed |= queued.admitted_at.elapsed() >= CONFIRM_WITHIN;
        }
        if self.captures.front().is_some_and(|it| !self.owes_steps_from_before(it.queued))
            && let Some(first) = self.captures.front_mut()
            && let Some(operation) = first.operation.take()
        {
            return Some(UploadTask::Operation(first.upload.clone(), operation));
        }

        let unconfirmed = self.steps.values().find(|it| !it.is_confirmed).map(|it| it.admitted);
        let is_ready = |it: &&QueuedCapture| {
            it.operation.is_none() && unconfirmed.is_none_or(|admitted| it.queued < admitted)
        };
        let ready = self.captures.iter().take_while(is_ready).take(MAX_CAPTURES_IN_BATCH);
        let captures = Vec::from_iter(ready.map(|it| it.upload.clone()));

        let (mut steps, mut is_urgent) = (Vec::new(), !captures.is_empty());
        for queued in self.steps.values() {
            // The scheduler ignores a new step whose number is below one that it has seen.
            let Some(step) = self.reportable(queued, captures.len()) else { break };
            if queued.committed.as_ref() != Some(&step) {
                is_urgent |= step.end.is_some()
                    || queued.admitted < self.flushed
                    || queued.admitted_at.elapsed() >= REPORT_START_AFTER;
                steps.push(step);
            }
        }
        is_urgent.then_some(UploadTask::Steps { captures, steps })
    }

    /// What the scheduler may be told of a step, along with the first `batched` captures.
    fn reportable(&self, queued: &QueuedStep, batched: usize) -> Option<Step> {
        let mut step = queued.step.clone();
        if queued.awaits.is_some() || self.is_uncommitted(&step.after, batched) {
            (step.end, step.after) = (None, None);
        }
        (queued.is_confirmed && !self.is_uncommitted(&step.before, batched)).then_some(step)
    }

    fn is_uncommitted(&self, snapshot: &Option<String>, batched: usize) -> bool {
        let queued = self.captures.iter().skip(batched).map(|it| &it.upload.snapshot);
        let mut uncommitted = queued.chain(self.capturing.iter().map(|it| &it.snapshot));
        snapshot.as_ref().is_some_and(|snapshot| uncommitted.any(|it| it == snapshot))
    }

    fn owes_steps_from_before(&self, sequence: SequenceNumber) -> bool {
        let mut earlier = self.steps.values().take_while(|it| it.admitted < sequence);
        earlier.any(|it| it.committed.is_none() || it.committed != self.reportable(it, 0))
    }

    pub fn note_committed(&mut self, captures: &[CaptureUpload], steps: Vec<Step>) {
        let is_committed = |snapshot: &String| captures.iter().any(|it| it.snapshot == *snapshot);
        self.captures.retain(|it| !is_committed(&it.upload.snapshot));
        for step in steps {
            if step.end.is_some() {
                self.steps.remove(&step.number);
                metrics::record_step(step.before.is_some() && step.after.is_some());
            } else if let Some(queued) = self.steps.get_mut(&step.number) {
                queued.committed = Some(step);
            }
        }
        (self.committed_at, self.failure) = (Instant::now(), None);
        self.has_given_up &= captures.is_empty();
    }

    /// Removes what the scheduler will never take. The captures' changes stay, for the next one.
    pub fn give_up(&mut self, captures: &[CaptureUpload], mut steps: Vec<Step>) {
        captures.iter().for_each(|it| self.forget_snapshot(&it.snapshot));
        self.forget_latest_capture();
        for step in &mut steps {
            step.after = None;
            step.before.take_if(|before| captures.iter().any(|it| it.snapshot == *before));
        }
        self.note_committed(captures, steps);
        self.has_given_up |= !captures.is_empty();
    }

    /// Whether the VM has changes that its captures have not brought to the bucket in good time.
    pub fn is_failing(&self) -> bool {
        self.has_given_up || self.is_overdue()
    }

    /// Fails the operation that waits for the uploader, if there is one.
    pub fn note_failure(&mut self, error: Error) {
        for operation in self.captures.iter_mut().filter_map(|it| it.operation.take()) {
            _ = operation.reply.send(Err(error.clone()));
        }
        self.failure = Some((self.now(), error));
    }

    /// The uploader has nothing to retry.
    pub fn note_idle(&mut self) {
        self.failure = None;
    }

    pub fn begin_flush(&mut self) -> Flush {
        self.flushed = self.now();
        Flush(self.flushed)
    }

    pub fn flush_outcome(&self, Flush(began): &Flush) -> Option<Result<()>> {
        if self.captures.iter().all(|it| it.queued > *began) && !self.owes_steps_from_before(*began)
        {
            return Some(Ok(()));
        }
        self.failure.as_ref().filter(|(at, _)| at > began).map(|(_, error)| Err(error.clone()))
    }

    /// The steps that the scheduler does not have in full.
    pub fn pending_steps(&self) -> Vec<PendingStep> {
        let is_overdue = self.is_overdue();
        let pending = |queued: &QueuedStep| {
            let Step { before, end, after, .. } = &queued.step;
            let is_after_lost = end.is_some() && after.is_none() && queued.awaits.is_none();
            let saving = before.is_some() && !is_after_lost && !is_overdue;
            PendingStep { step: Some(self.without_uncommitted_snapshots(queued)), saving }
        };
        self.steps.values().filter(|it| it.is_confirmed).map(pending).collect()
    }

    /// What another process could know of the steps.
    pub fn stored_steps(&self) -> Vec<Step> {
        self.steps.values().map(|it| self.without_uncommitted_snapshots(it)).collect()
    }

    pub fn stored_step(&self, number: u64) -> Option<Step> {
        self.steps.get(&number).map(|it| self.without_uncommitted_snapshots(it))
    }

    fn without_uncommitted_snapshots(&self, queued: &QueuedStep) -> Step {
        let mut step = queued.step.clone();
        for snapshot in [&mut step.before, &mut step.after] {
            if self.is_uncommitted(snapshot, 0) {
                *snapshot = None;
            }
        }
        step
    }
}

fn lost() -> Exit {
    Exit { reason: Reason::Lost.into(), ..Exit::default() }
}

fn unix_ms() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_millis().try_into().unwrap_or(u64::MAX)
}
