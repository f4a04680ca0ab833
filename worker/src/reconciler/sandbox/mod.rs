//! The life of a sandbox on its worker.
//!
//! ```text
//!  start ─┐      ┌─ capture ─┐
//!         ├─► running ◄─► paused ── dies or is fenced ─► failed: only its disk is left
//!  adopt ─┘      └─────┬─────┘                             │
//!                      └─── suspend, rollback or delete ───┴──► released: nothing is left,
//!                                                                or only a standby VM
//! ```
//!
//! One task owns each placement, so no lock guards its state. The scheduler says where the last
//! operation left the sandbox and which one is under way. The task makes the first true, carries
//! out the second and reports. A worker that restarts does just the same, after adopting the VM.
//!
//! A sandbox with a [timeline](super::timeline) also has captures that the scheduler did not ask
//! for. This task takes them, even while it waits for a leader or an upload. The timeline commits
//! every capture of that sandbox's VM, and it alone then drops local changes.

mod checkpoints;
mod gate;
mod handle;
mod idle_time;
mod monitor;
mod registration;
mod steps;

use std::{convert::Infallible, future::pending, pin::pin, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use coppice_proto::{
    Call, Code, Error, UploadId,
    cluster::{
        Assignment, Captured, Empty, Images, Operation, Reason, State,
        operation::{Capture, Kind},
        sandbox_report::{Finished, Health, Payload},
    },
};
use coppice_telemetry::Phase;
use tokio::{sync::watch::Receiver, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::{checkpoints::CheckpointTimer, registration::FenceRegistration};
pub use self::{
    gate::{RequestGate, RequestGuard},
    handle::{Handle, RemovalProgress, create},
};
use super::{
    backend::{Activity, RunningVm, VmSlot},
    context::Context,
    metrics,
    record::RecordStore,
    standby::{Claim, DropReason, StandbyOffer, StandbyTask},
    timeline::Timeline,
};
use crate::{
    error::{ExitCause, OutOfMemory, explain},
    placement::PlacementId,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

struct Sandbox {
    context: Arc<Context>,
    placement: PlacementId,
    vm_slot: Arc<dyn VmSlot>,
    gate: Arc<RequestGate>,
    timeline: Arc<Timeline>,
    registration: Arc<FenceRegistration>,
    assignment: Assignment,
    updates: Receiver<Assignment>,
    /// Each token is cancelled once an earlier placement has halted.
    earlier: Vec<CancellationToken>,
    removal: RemovalProgress,
    /// Announces the standby VM that the start may take.
    claim: Option<Claim>,
    vm: VmState,
    source: VmSource,
    /// Whether the guest is meant to run now. A step's capture resumes it, so none is taken
    /// otherwise.
    is_guest_running: bool,
    record: RecordStore,
    checkpoints: CheckpointTimer,
    /// The last operation that was reported. Assignments can go on naming it for a moment.
    finished: Option<u64>,
    /// What the last capture uploaded, until an assignment shows whether it was committed.
    uncommitted: Option<Uploaded>,
    /// The head that a rebase was last reported for, and the cluster's incarnation at the time.
    rebased: Option<(Images, u32)>,
    problem: Option<Reason>,
}

struct Uploaded {
    captured: Captured,
    /// The head that it is a diff on. It is set if steps can move the head too.
    base: Option<Images>,
}

enum VmState {
    /// No VM has been started or adopted yet.
    NotStarted,
    Live(Box<dyn RunningVm>),
    /// The VM has ended, and only its disk is left. `exit` is absent if this process did not see it
    /// end.
    Stopped {
        exit: Option<ReportedExit>,
    },
}

/// Where the VM came from, which tells the scheduler what images it reads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum VmSource {
    /// This process did not start it, so it is never offered for standby.
    Unknown,
    Started,
    Standby,
}

struct ReportedExit {
    reason: Reason,
    /// The incarnation of the cluster that was told.
    incarnation: u32,
}

impl VmState {
    fn live(&self) -> Option<&dyn RunningVm> {
        if let Self::Live(vm) = self { Some(&**vm) } else { None }
    }

    fn live_mut(&mut self) -> Result<&mut Box<dyn RunningVm>> {
        if let Self::Live(vm) = self { Ok(vm) } else { bail!("it has no VM") }
    }
}

/// What wakes a sandbox that has nothing to do.
enum Event {
    Assignment,
    Ended,
    Health(Option<Reason>),
    Idle,
    CheckpointDue,
    StepCaptureDue,
    /// The scheduler has heard that the VM reads from this head, in this incarnation.
    RebaseReported(Box<Images>, u32),
}

impl Sandbox {
    async fn run(&mut self, adopted: CancellationToken) {
        self.start_timeline();
        if self.assignment.settled() != State::Unspecified {
            self.adopt().await;
        }
        adopted.cancel();
        loop {
            self.assignment = self.updates.borrow_and_update().clone();
            let operation = self.assignment.operation.clone();
            let stale = operation.as_ref().is_some_and(|it| Some(it.id) == self.finished);
            if !stale && self.has_lost_its_vm() {
                let message =
                    "the scheduler recorded a start, but this worker has no VM for the sandbox";
                self.fail(ExitCause::VmLost.because(message)).await;
            }
            self.repeat_exit_report().await;
            let converged = !stale && self.converge().await;
            self.start_timeline();
            match operation {
                Some(mut operation) if !stale => {
                    let span = metrics::span(&self.assignment.sandbox, &mut operation);
                    self.perform(operation).instrument(span).await;
                }
                _ => match self.next_event(stale, converged).await {
                    Event::Assignment => {}
                    Event::Ended => self.on_vm_exit().await,
                    Event::Health(problem) => {
                        self.problem.clone_from(&problem);
                        self.report(Payload::Health(Health { problem })).await;
                    }
                    Event::CheckpointDue => self.report(Payload::CheckpointDue(Empty {})).await,
                    Event::StepCaptureDue => self.capture_step().await,
                    Event::RebaseReported(head, incarnation) => {
                        self.rebased = Some((*head, incarnation));
                    }
                    Event::Idle => self.report(Payload::Idle(Empty {})).await,
                },
            }
        }
    }

    async fn adopt(&mut self) {
        if self.assignment.settled() == State::Failed {
            return self.stop_vm(Code::SandboxFailed.because("the sandbox has failed")).await;
        }
        let adopted = self.vm_slot.adopt(&self.assignment).await;
        metrics::record_adoption(adopted.is_ok());
        match adopted {
            Ok(vm) => {
                self.vm = VmState::Live(vm);
                self.checkpoints.note_changed();
                // Commands must not wait for the leader that the report needs.
                self.converge().await;
                // Clear any problem that the last process reported. If it persists, it will be
                // found again.
                self.report(Payload::Health(Health { problem: None })).await;
            }
            Err(error) => {
                let cause = if error.is::<OutOfMemory>() {
                    ExitCause::OutOfMemory
                } else {
                    ExitCause::VmLost
                };
                let message = format!("its VM did not survive a restart of its worker: {error:#}");
                self.fail(cause.because(message)).await;
            }
        }
    }

    /// Brings the VM to the state in its assignment, and returns whether that worked.
    async fn converge(&mut self) -> bool {
        let outcome = self.try_converge().await;
        outcome
            .inspect_err(|error| tracing::warn!("bringing the VM to its assigned state: {error:#}"))
            .is_ok()
    }

    async fn try_converge(&mut self) -> Result<()> {
        let (uncommitted, suspending) = (self.uncommitted.take(), self.is_suspending());
        if let VmState::Live(vm) = &mut self.vm {
            if self.assignment.settled() == State::Paused {
                self.gate.close(paused());
                self.is_guest_running = false;
                vm.pause().await?;
            } else if !suspending {
                // A suspend that an earlier process began may yet commit, so that guest stays as it
                // is.
                vm.resume().await?;
                self.is_guest_running = true;
                self.gate.open(vm.link());
            }
        }
        if self.timeline.is_started() {
            return Ok(());
        }
        self.record.store(&*self.context.backend, &self.assignment).await;
        let VmState::Live(vm) = &mut self.vm else { return Ok(()) };
        match uncommitted.filter(|it| it.captured.images == self.assignment.head) {
            Some(_) => vm.commit_capture(&self.assignment).await,
            None => vm.rebase(&self.assignment).await,
        }
    }

    async fn perform(&mut self, operation: Operation) {
        let began = Instant::now();
        let outcome = async {
            let (code, action, result) = match &operation.kind {
                Some(Kind::Start(_)) => (Code::StartFailed, "starting", self.start().await),
                Some(Kind::Pause(_)) => (Code::Internal, "pausing", self.pause().await),
                Some(Kind::Unpause(_)) => (Code::Internal, "resuming", self.unpause().await),
                Some(Kind::Capture(capture)) => {
                    (Code::SnapshotFailed, "saving", self.capture(capture).await)
                }
                None => return Err(Code::Internal.because("this worker is too old to do that")),
            };
            result.map_err(|error| explain(code, &format!("{action} the sandbox"), &error))
        };
        let error = outcome.await.err();
        metrics::record_operation(&operation, error.as_ref(), began.elapsed());
        if let Some(error) = &error {
            let is_stopped = matches!(self.vm, VmState::Stopped { .. });
            if !is_stopped && self.context.fence.has_killed(&self.placement).await {
                return self.fail(fenced()).await;
            }
            tracing::warn!("{error}");
            self.checkpoints.note_changed();
            // A failed operation must leave the sandbox as it was, so restore that before
            // reporting.
            self.assignment.operation = None;
            self.converge().await;
        }
        self.finished = Some(operation.id);
        let uploaded = self.uncommitted.as_ref();
        let finished = Finished {
            operation: operation.id,
            error: error.map(Into::into),
            captured: uploaded.map(|it| it.captured.clone()),
            base: uploaded.and_then(|it| it.base.clone()),
            tracks_changes: true,
            offers_standby: self.can_stand_by() && self.context.wants_standby(),
            from_standby: self.source == VmSource::Standby,
        };
        let report = async {
            let traceparent = Phase::traceparent().unwrap_or(operation.traceparent);
            let call = Call { traceparent, request_id: operation.request_id, ..Call::default() };
            self.report_in(call, Payload::Finished(finished)).await;
        };
        Phase::Report.of(report).await;
    }

    async fn start(&mut self) -> Result<()> {
        if self.context.lease.is_shutting_down() {
            bail!(Code::NoCapacity.because("its worker's host is shutting down"));
        }
        for placement in &self.earlier {
            placement.cancelled().await;
        }
        if self.registration.wait_until_registered().await {
            // This assignment may date from before a gap in the lease, in which the sandbox was
            // given to another worker. So confirm the placement with the leader. From here on, the
            // fence covers any gap.
            let still_ours = Payload::Health(Health { problem: None });
            self.context.reporter.report(&self.assignment, still_ours).await?;
        }
        let (vm, source) = match self.claim_standby().await {
            Some(vm) => (vm, VmSource::Standby),
            None => (self.vm_slot.start(&self.assignment).await?, VmSource::Started),
        };
        self.checkpoints.note_saved(Instant::now());
        self.gate.open(vm.link());
        (self.vm, self.source, self.is_guest_running) = (VmState::Live(vm), source, true);
        Ok(())
    }

    /// Waits until the standby VM has been handed over, or never will be.
    async fn receive_standby(&mut self) -> Option<()> {
        let handed_over = self.claim.as_mut()?.await;
        self.claim = None;
        handed_over.ok()
    }

    async fn claim_standby(&mut self) -> Option<Box<dyn RunningVm>> {
        self.receive_standby().await?;
        match self.vm_slot.claim().await {
            Ok(vm) => {
                metrics::record_standby_hit();
                Some(vm)
            }
            Err(error) => {
                tracing::warn!("its standby VM was of no use: {error:#}");
                metrics::record_standby_drop(DropReason::Failed);
                None
            }
        }
    }

    async fn pause(&mut self) -> Result<()> {
        self.gate.close(paused());
        self.capture_step().await;
        self.timeline.note_guest_synced();
        self.is_guest_running = false;
        let vm = self.vm.live_mut()?;
        if self.assignment.checkpoint_s.is_some() {
            // A pause starts the guest's count of its CPU time afresh.
            self.checkpoints.note_sample(vm.activity().await);
        } else {
            self.checkpoints.note_changed();
        }
        vm.pause().await
    }

    async fn unpause(&mut self) -> Result<()> {
        let vm = self.vm.live_mut()?;
        vm.resume().await?;
        self.is_guest_running = true;
        self.gate.open(vm.link());
        Ok(())
    }

    async fn capture(&mut self, capture: &Capture) -> Result<()> {
        if capture.only_if_idle && !self.gate.close_if_idle(suspended()) {
            bail!(Code::NotIdle.because("it is in use again"));
        }
        if capture.suspend {
            self.gate.close(suspended());
        }
        let keeps_running = !capture.suspend && self.assignment.settled() == State::Running;
        let upload_id: UploadId = capture.upload.parse()?;
        let uploaded = if self.timeline.is_started() {
            self.capture_after_steps(upload_id, keeps_running).await?
        } else {
            Uploaded { captured: self.capture_now(&upload_id, keeps_running).await?, base: None }
        };
        self.uncommitted = Some(uploaded);
        // Once the scheduler hears of this snapshot it may restore it elsewhere, so the fence must
        // know this VM first.
        let registration = self.registration.clone();
        self.capture_steps_during(registration.wait_until_registered()).await;
        Ok(())
    }

    async fn capture_now(&mut self, upload_id: &UploadId, keeps_running: bool) -> Result<Captured> {
        self.is_guest_running = keeps_running;
        let upload = match &mut self.vm {
            VmState::Live(vm) => vm.capture(&self.assignment, upload_id).await?,
            _ if self.assignment.settled() == State::Failed => {
                self.vm_slot.capture_disk(&self.assignment, upload_id)?
            }
            _ => bail!("its VM has ended"),
        };
        let captured_at = Instant::now();
        let (captured, ()) = tokio::join!(Phase::Upload.of(upload), self.resume_after_capture());
        captured.inspect(|_| self.checkpoints.note_saved(captured_at))
    }

    async fn resume_after_capture(&mut self) {
        if self.is_guest_running
            && let VmState::Live(vm) = &mut self.vm
        {
            // The snapshot is good even if this fails, and `converge` tries again.
            _ = vm.resume().await;
        }
    }

    /// If the assignment is `stale`, waits only for a fresh one, a step or the VM's exit.
    async fn next_event(&mut self, stale: bool, converged: bool) -> Event {
        let takes_steps = self.takes_steps();
        let reassigned = async {
            if self.updates.changed().await.is_err() {
                pending().await
            }
        };
        let Some(vm) = self.vm.live() else {
            reassigned.await;
            return Event::Assignment;
        };
        let (gate, reporter, assignment) = (&self.gate, &self.context.reporter, &self.assignment);
        // A VM that has converged is rebased. The report gives way to any operation.
        let is_reported = self.rebased.as_ref().is_some_and(|(head, incarnation)| {
            Some(head) == assignment.head.as_ref() && *incarnation == assignment.incarnation
        });
        let is_awaited = assignment.awaits_rebase && !is_reported && !self.timeline.is_started();
        let report_rebase = async {
            let head = assignment.head.clone().unwrap_or_default();
            _ = reporter.report(assignment, Payload::Rebased(head.clone())).await;
            Event::RebaseReported(head.into(), assignment.incarnation)
        };
        let running = converged && self.assignment.settled() == State::Running;
        let idle_limit = self.assignment.idle_suspend_s.map(|s| Duration::from_secs(s.into()));
        let interval = self.assignment.checkpoint_s.map(|s| Duration::from_secs(s.into()));
        if interval.is_none() {
            self.checkpoints.cancel_request();
        }
        // Steps that cannot be committed count as a change, so that a failed checkpoint shows it.
        let timeline = &self.timeline;
        let sample = || async move {
            let activity = vm.activity().await;
            Activity { cpu_us: activity.cpu_us.filter(|_| !timeline.is_failing()), ..activity }
        };
        let checkpoint = self.checkpoints.due(interval.unwrap_or_default(), sample);
        tokio::select! {
            biased;
            () = vm.ended() => Event::Ended,
            () = reassigned => Event::Assignment,
            () = self.timeline.capture_due(), if takes_steps => Event::StepCaptureDue,
            () = tokio::time::sleep(RETRY_INTERVAL), if !stale && !converged => Event::Assignment,
            event = report_rebase, if converged && is_awaited => event,
            problem = monitor::health(gate, vm, self.problem.as_ref()), if running => {
                Event::Health(problem)
            }
            () = monitor::idleness(gate, vm, idle_limit), if running => Event::Idle,
            never = idle_time::detect(gate, |it| vm.is_idle_for(it)), if running => match never {},
            () = checkpoint, if converged && interval.is_some() => Event::CheckpointDue,
        }
    }

    async fn on_vm_exit(&mut self) {
        if let Some(vm) = self.vm.live() {
            let reason = vm.exit_reason().await;
            self.fail(reason).await;
        }
    }

    async fn fail(&mut self, apparent: Reason) {
        let killed = self.context.fence.has_killed(&self.placement).await;
        let reason = if killed { fenced() } else { apparent };
        tracing::warn!(code = reason.code, "{}", reason.message);
        metrics::record_exit(&reason);
        self.stop_vm(reason.clone().into()).await;
        self.report_exit(reason).await;
        // The scheduler has failed whichever operation this assignment names.
        self.finished = self.assignment.operation.as_ref().map(|it| it.id).or(self.finished);
    }

    /// A cluster that was restored from a backup may not have heard that the VM has ended.
    async fn repeat_exit_report(&mut self) {
        if let VmState::Stopped { exit: Some(exit) } = &self.vm
            && exit.incarnation < self.assignment.incarnation
        {
            self.report_exit(exit.reason.clone()).await;
        }
    }

    async fn report_exit(&mut self, reason: Reason) {
        let exit =
            ReportedExit { reason: reason.clone(), incarnation: self.assignment.incarnation };
        self.vm = VmState::Stopped { exit: Some(exit) };
        self.report(Payload::Died(reason)).await;
    }

    /// Ends the VM, and keeps its disk.
    async fn stop_vm(&mut self, why: Error) {
        self.vm = VmState::Stopped { exit: None };
        self.is_guest_running = false;
        self.checkpoints.cancel_request();
        self.gate.close_and_abort(why);
        self.timeline.note_vm_ended();
        self.vm_slot.disconnect().await;
        self.context.backend.stop_vm(&self.placement).await;
    }

    async fn tear_down(mut self, keep: Option<StandbyOffer>) {
        self.gate.close(Code::StaleEpoch.because("the sandbox has left this worker"));
        let interrupted = self.gate.has_requests();
        self.gate.abort_requests(if self.is_suspending() { suspended() } else { Error::evicted() });
        if self.is_saved_and_paused() {
            self.removal.halted.cancel();
        }
        if let Some(vm) = self.vm.live() {
            vm.flush_volumes().await;
        }
        let can_stand_by = self.can_stand_by();
        let vm = match std::mem::replace(&mut self.vm, VmState::Stopped { exit: None }) {
            VmState::Live(vm) if can_stand_by => Some(vm),
            _ => None,
        };
        self.vm_slot.disconnect().await;
        self.context.usage.queue(&self.assignment, self.vm_slot.usage(), true);
        // A standby VM may be on its way here, and would otherwise arrive after the removal.
        self.receive_standby().await;
        let Some(keep) = keep else {
            drop(vm);
            remove(&self.context, &self.placement).await;
            self.removal.cleared.cancel();
            return self.report(Payload::Cleared(Empty {})).await;
        };
        let head = self.uncommitted.and_then(|it| it.captured.images);
        let suspended = Assignment { head, ..self.assignment };
        let standby = StandbyTask { context: self.context, suspended, removal: self.removal };
        standby.run(vm, interrupted, keep).await;
    }

    /// Whether the VM has stayed paused since a suspend uploaded it. It can run again only after
    /// [`Self::converge`], which clears `uncommitted`.
    fn is_saved_and_paused(&self) -> bool {
        self.is_suspending() && self.uncommitted.is_some() && self.vm.live().is_some()
    }

    fn can_stand_by(&self) -> bool {
        self.is_saved_and_paused() && self.source != VmSource::Unknown
    }

    /// Whether the scheduler has a VM on record although none was started. That happens if an
    /// earlier process's report of a start commits while this process repeats the start and fails.
    fn has_lost_its_vm(&self) -> bool {
        matches!(self.vm, VmState::NotStarted)
            && matches!(self.assignment.settled(), State::Running | State::Paused)
    }

    fn is_suspending(&self) -> bool {
        let kind = self.assignment.operation.as_ref().and_then(|it| it.kind.as_ref());
        matches!(kind, Some(Kind::Capture(Capture { suspend: true, .. })))
    }

    async fn report(&mut self, payload: Payload) {
        self.report_in(Call::default(), payload).await;
    }

    /// A refusal is ignored, because its cause reaches this task as a new assignment.
    async fn report_in(&mut self, call: Call, payload: Payload) {
        let (context, about) = (self.context.clone(), self.assignment.clone());
        _ = self.capture_steps_during(context.reporter.report_in(call, &about, payload)).await;
    }

    /// Waits for `work`, which may need a leader or the bucket. Commands need neither, so the
    /// captures that they wait for are taken meanwhile.
    async fn capture_steps_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                outcome = &mut work => return outcome,
                never = self.close_on_vm_exit() => match never {},
                () = self.timeline.capture_due(), if self.takes_steps() => {}
            }
            self.capture_step().await;
        }
    }

    /// Fails requests if the VM ends during a wait. A report can wait a long time for a leader, and
    /// callers must not spend that time on a dead VM.
    async fn close_on_vm_exit(&self) -> Infallible {
        if let Some(vm) = self.vm.live() {
            vm.ended().await;
            self.gate.close_and_abort(vm.exit_reason().await.into());
        }
        pending().await
    }
}

/// Removes a placement. It is unregistered last, so that the fence covers the VM to its end.
pub async fn remove(context: &Context, placement: &PlacementId) {
    context.backend.discard(placement).await;
    if let Err(error) = context.fence.unregister(placement).await {
        tracing::warn!(
            placement = placement.as_str(),
            "unregistering it from the fence: {error:#}"
        );
    }
}

fn fenced() -> Reason {
    ExitCause::Fenced.because("its worker lost touch with the schedulers for longer than its lease")
}

fn paused() -> Error {
    Code::SandboxPaused.because("the sandbox is paused")
}

fn suspended() -> Error {
    Code::SandboxSuspended.because("the sandbox was suspended")
}
