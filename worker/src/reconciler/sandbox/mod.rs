//! The life of a sandbox on its worker.
//!
//! ```text
//!  start ─┐      ┌─ capture ─┐
//!         ├─► running ◄─► paused ── dies or is fenced ─► failed: only its disk is left
//!  adopt ─┘      └─────┬─────┘                             │
//!                      └─── suspend, rollback or delete ───┴──► released: nothing is left
//! ```
//!
//! One task owns each placement, so no lock guards its state. The scheduler says where the last
//! operation left the sandbox and which one is under way. The task makes the first true, carries
//! out the second and reports. A worker that restarts does just the same, after adopting the VM.

mod checkpoints;
mod door;
mod handle;
mod tether;
mod watch;

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use coppice_proto::{
    Call, Code, Error, UploadId,
    cluster::{
        Assignment, Captured, Empty, Operation, Reason, State,
        operation::{Capture, Kind},
        sandbox_report::{Finished, Health, News},
    },
};
use coppice_telemetry::Phase;
use tokio::{sync::watch::Receiver, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::{checkpoints::CheckpointTimer, tether::Tether};
pub use self::{
    door::{Door, Visit},
    handle::{Handle, begin},
};
use super::{
    context::Means,
    machine::{Berth, Guest},
    meters,
    placement::PlacementId,
};
use crate::error::{ExitCause, OutOfMemory, explain};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

struct Sandbox {
    means: Arc<Means>,
    placement: PlacementId,
    berth: Arc<dyn Berth>,
    door: Arc<Door>,
    tether: Arc<Tether>,
    order: Assignment,
    updates: Receiver<Assignment>,
    /// Each is cancelled once nothing is left of an earlier placement, and `cleared` for this one.
    earlier: Vec<CancellationToken>,
    cleared: CancellationToken,
    vm: VmState,
    /// The orders whose record the machine last stored.
    recorded: Option<Assignment>,
    checkpoints: CheckpointTimer,
    /// The last operation that was reported. Orders can go on naming it for a moment.
    finished: Option<u64>,
    /// What the last capture uploaded, until orders show whether it was committed.
    uncommitted: Option<Captured>,
    trouble: Option<Reason>,
}

enum VmState {
    /// No VM has been started or adopted yet.
    NotStarted,
    Live(Box<dyn Guest>),
    /// The VM has ended, and only its disk is left. `exit` is absent if this process did not see it
    /// end.
    Stopped {
        exit: Option<ReportedExit>,
    },
}

struct ReportedExit {
    reason: Reason,
    /// The incarnation of the cluster that was told.
    incarnation: u32,
}

impl VmState {
    fn live(&self) -> Option<&dyn Guest> {
        if let Self::Live(vm) = self { Some(&**vm) } else { None }
    }

    fn live_mut(&mut self) -> Result<&mut Box<dyn Guest>> {
        if let Self::Live(vm) = self { Ok(vm) } else { bail!("it has no VM") }
    }
}

/// What wakes a sandbox that has nothing to do.
enum Event {
    Orders,
    Ended,
    Health(Option<Reason>),
    Idle,
    CheckpointDue,
}

impl Sandbox {
    async fn live(&mut self, adopted: CancellationToken) {
        if self.order.settled() != State::Unspecified {
            self.adopt().await;
        }
        adopted.cancel();
        loop {
            self.order = self.updates.borrow_and_update().clone();
            let operation = self.order.operation.clone();
            let stale = operation.as_ref().is_some_and(|it| Some(it.id) == self.finished);
            if !stale && self.has_lost_its_vm() {
                let message = "its start was on record, but no VM came of it";
                self.fail(ExitCause::VmLost.because(message)).await;
            }
            self.repeat_death().await;
            let settled = !stale && self.settle().await;
            match operation {
                Some(mut operation) if !stale => {
                    let span = meters::span(&self.order.sandbox, &mut operation);
                    self.perform(operation).instrument(span).await;
                }
                _ => match self.next_event(stale, settled).await {
                    Event::Orders => {}
                    Event::Ended => self.mourn().await,
                    Event::Health(trouble) => {
                        self.trouble.clone_from(&trouble);
                        self.report(News::Health(Health { trouble })).await;
                    }
                    Event::CheckpointDue => self.report(News::CheckpointDue(Empty {})).await,
                    Event::Idle => self.report(News::Idle(Empty {})).await,
                },
            }
        }
    }

    async fn adopt(&mut self) {
        if self.order.settled() == State::Failed {
            return self.bury(Code::SandboxFailed.because("the sandbox has failed")).await;
        }
        let adopted = self.berth.adopt(&self.order).await;
        meters::note_adoption(adopted.is_ok());
        match adopted {
            Ok(vm) => {
                self.vm = VmState::Live(vm);
                self.checkpoints.note_changed();
                // Commands must not wait for the leader that the report needs.
                self.settle().await;
                // Any trouble on record is the last process's finding, and will be found again.
                self.report(News::Health(Health { trouble: None })).await;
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

    /// Makes the VM match the record, and returns whether it does.
    async fn settle(&mut self) -> bool {
        let outcome = self.try_settle().await;
        outcome.inspect_err(|error| tracing::warn!("matching the record: {error:#}")).is_ok()
    }

    async fn try_settle(&mut self) -> Result<()> {
        let (uncommitted, suspending) = (self.uncommitted.take(), self.is_suspending());
        let VmState::Live(vm) = &mut self.vm else {
            self.keep_record().await;
            return Ok(());
        };
        if self.order.settled() == State::Paused {
            self.door.close(paused());
            vm.pause().await?;
        } else if !suspending {
            // A suspend that an earlier process began may yet commit, so that guest stays as it is.
            vm.resume().await?;
            self.door.open(vm.link());
        }
        self.keep_record().await;
        let vm = self.vm.live_mut()?;
        match uncommitted.filter(|captured| captured.images == self.order.head) {
            Some(_) => vm.forget(&self.order).await,
            None => vm.follow(&self.order).await,
        }
    }

    /// Comes before the changes that a new head holds are dropped. An operation does not wait for
    /// a record that differs in nothing else.
    async fn keep_record(&mut self) {
        let Assignment { record, head, operation, .. } = &self.order;
        let is_kept = |kept: &Assignment| {
            kept.record == *record || (operation.is_some() && kept.head == *head)
        };
        let is_starting = self.order.settled() == State::Unspecified;
        if record.is_empty() || is_starting || self.recorded.as_ref().is_some_and(is_kept) {
            return;
        }
        // On a full disk, dropping the changes matters more. The old record then fits no longer.
        match self.means.machine.keep_record(&self.order).await {
            Ok(()) => self.recorded = Some(self.order.clone()),
            Err(error) => tracing::warn!("keeping the sandbox's record: {error:#}"),
        }
    }

    async fn perform(&mut self, operation: Operation) {
        let began = Instant::now();
        let outcome = async {
            let (code, doing, result) = match &operation.kind {
                Some(Kind::Start(_)) => (Code::StartFailed, "starting", self.start().await),
                Some(Kind::Pause(_)) => (Code::Internal, "pausing", self.pause().await),
                Some(Kind::Unpause(_)) => (Code::Internal, "resuming", self.unpause().await),
                Some(Kind::Capture(capture)) => {
                    (Code::SnapshotFailed, "saving", self.capture(capture).await)
                }
                None => return Err(Code::Internal.because("this worker is too old to do that")),
            };
            result.map_err(|error| explain(code, &format!("{doing} the sandbox"), &error))
        };
        let error = outcome.await.err();
        meters::note(&operation, error.as_ref(), began.elapsed());
        if let Some(error) = &error {
            let is_stopped = matches!(self.vm, VmState::Stopped { .. });
            if !is_stopped && self.means.fence.has_killed(&self.placement).await {
                return self.fail(fenced()).await;
            }
            tracing::warn!("{error}");
            self.checkpoints.note_changed();
            // The report promises that the sandbox is as it was.
            self.order.operation = None;
            self.settle().await;
        }
        self.finished = Some(operation.id);
        let captured = self.uncommitted.clone();
        let finished = Finished {
            operation: operation.id,
            error: error.map(Into::into),
            captured,
            tracks_changes: true,
        };
        let report = async {
            let traceparent = Phase::traceparent().unwrap_or(operation.traceparent);
            let call = Call { traceparent, request_id: operation.request_id, ..Call::default() };
            self.report_in(call, News::Finished(finished)).await;
        };
        Phase::Report.of(report).await;
    }

    async fn start(&mut self) -> Result<()> {
        if self.means.lease.is_shutting_down() {
            bail!(Code::NoCapacity.because("its worker's host is shutting down"));
        }
        for placement in &self.earlier {
            placement.cancelled().await;
        }
        if self.tether.secured().await {
            // These orders may date from before a gap in the lease, in which the sandbox was given
            // to another. If it is still ours now, any later gap finds the fence holding it.
            let still_ours = News::Health(Health { trouble: None });
            self.means.reporter.report(&self.order, still_ours).await?;
        }
        let vm = self.berth.start(&self.order).await?;
        self.checkpoints.note_saved(Instant::now());
        self.door.open(vm.link());
        self.vm = VmState::Live(vm);
        Ok(())
    }

    async fn pause(&mut self) -> Result<()> {
        self.door.close(paused());
        let vm = self.vm.live_mut()?;
        if self.order.checkpoint_s.is_some() {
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
        self.door.open(vm.link());
        Ok(())
    }

    async fn capture(&mut self, capture: &Capture) -> Result<()> {
        if capture.only_if_idle && !self.door.close_if_idle(suspended()) {
            bail!(Code::NotIdle.because("it is in use again"));
        }
        if capture.suspend {
            self.door.close(suspended());
        }
        let runs_on = !capture.suspend && self.order.settled() == State::Running;
        let upload_id: UploadId = capture.upload.parse()?;
        let upload = match &mut self.vm {
            VmState::Live(vm) => vm.freeze(&self.order, &upload_id).await?,
            _ if self.order.settled() == State::Failed => {
                self.berth.salvage(&self.order, &upload_id)?
            }
            _ => bail!("its VM has ended"),
        };
        let frozen_at = Instant::now();
        let carry_on = async {
            if runs_on && let VmState::Live(vm) = &mut self.vm {
                // The snapshot is good even if this fails, and settling tries again.
                _ = vm.resume().await;
            }
        };
        let (captured, ()) = tokio::join!(Phase::Upload.of(upload), carry_on);
        self.uncommitted = Some(captured?);
        self.checkpoints.note_saved(frozen_at);
        // Once it hears of this snapshot, the scheduler may restore it elsewhere.
        self.tether.secured().await;
        Ok(())
    }

    /// With `stale` orders, waits for nothing but fresh ones and the VM's end.
    async fn next_event(&mut self, stale: bool, settled: bool) -> Event {
        let orders = async {
            if self.updates.changed().await.is_err() {
                pending().await
            }
        };
        let Some(vm) = self.vm.live() else {
            orders.await;
            return Event::Orders;
        };
        let door = &self.door;
        let running = settled && self.order.settled() == State::Running;
        let idle_limit = self.order.idle_suspend_s.map(|s| Duration::from_secs(s.into()));
        let interval = self.order.checkpoint_s.map(|s| Duration::from_secs(s.into()));
        if interval.is_none() {
            self.checkpoints.cancel_request();
        }
        let checkpoint = self.checkpoints.due(interval.unwrap_or_default(), || vm.activity());
        tokio::select! {
            biased;
            () = vm.ended() => Event::Ended,
            () = orders => Event::Orders,
            () = tokio::time::sleep(RETRY_INTERVAL), if !stale && !settled => Event::Orders,
            trouble = watch::health(door, vm, self.trouble.as_ref()), if running => {
                Event::Health(trouble)
            }
            () = watch::idleness(door, vm, idle_limit), if running => Event::Idle,
            () = checkpoint, if settled && interval.is_some() => Event::CheckpointDue,
        }
    }

    async fn mourn(&mut self) {
        if let Some(vm) = self.vm.live() {
            let reason = vm.cause_of_death().await;
            self.fail(reason).await;
        }
    }

    async fn fail(&mut self, seeming: Reason) {
        let killed = self.means.fence.has_killed(&self.placement).await;
        let reason = if killed { fenced() } else { seeming };
        tracing::warn!(code = reason.code, "{}", reason.message);
        meters::note_death(&reason);
        self.bury(reason.clone().into()).await;
        self.report_exit(reason).await;
        // The scheduler has failed whichever operation these orders name.
        self.finished = self.order.operation.as_ref().map(|it| it.id).or(self.finished);
    }

    /// A cluster that was restored from a backup may not have heard that the VM has ended.
    async fn repeat_death(&mut self) {
        if let VmState::Stopped { exit: Some(exit) } = &self.vm
            && exit.incarnation < self.order.incarnation
        {
            self.report_exit(exit.reason.clone()).await;
        }
    }

    async fn report_exit(&mut self, reason: Reason) {
        let exit = ReportedExit { reason: reason.clone(), incarnation: self.order.incarnation };
        self.vm = VmState::Stopped { exit: Some(exit) };
        self.report(News::Died(reason)).await;
    }

    /// Leaves only the disk.
    async fn bury(&mut self, why: Error) {
        self.vm = VmState::Stopped { exit: None };
        self.checkpoints.cancel_request();
        self.door.shut(why);
        self.berth.unplug().await;
        self.means.machine.bury(&self.placement).await;
    }

    async fn vanish(mut self) {
        self.door.close(Code::StaleEpoch.because("the sandbox has left this worker"));
        self.door.evict(if self.is_suspending() { suspended() } else { Error::evicted() });
        self.vm = VmState::Stopped { exit: None };
        self.berth.unplug().await;
        clear(&self.means, &self.placement).await;
        self.cleared.cancel();
        self.report(News::Cleared(Empty {})).await;
    }

    /// An earlier process's report of a start can commit while this one repeats it, and fails.
    fn has_lost_its_vm(&self) -> bool {
        matches!(self.vm, VmState::NotStarted)
            && matches!(self.order.settled(), State::Running | State::Paused)
    }

    fn is_suspending(&self) -> bool {
        let kind = self.order.operation.as_ref().and_then(|it| it.kind.as_ref());
        matches!(kind, Some(Kind::Capture(Capture { suspend: true, .. })))
    }

    async fn report(&self, news: News) {
        self.report_in(Call::default(), news).await;
    }

    /// Whatever makes the scheduler refuse it reaches this task as new orders.
    async fn report_in(&self, call: Call, news: News) {
        tokio::select! {
            biased;
            _ = self.means.reporter.report_in(call, &self.order, news) => {}
            never = self.mind_the_door() => match never {},
        }
    }

    /// There may be no leader for a long time, and callers must not spend it on a dead VM.
    async fn mind_the_door(&self) -> Infallible {
        if let Some(vm) = self.vm.live() {
            vm.ended().await;
            self.door.shut(vm.cause_of_death().await.into());
        }
        pending().await
    }
}

/// Leaves nothing of a placement. The fence lets go last, so that no VM is ever without it.
pub async fn clear(means: &Means, placement: &PlacementId) {
    means.machine.discard(placement).await;
    if let Err(error) = means.fence.let_go(placement).await {
        tracing::warn!(placement = placement.as_str(), "taking it from the fence: {error:#}");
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
