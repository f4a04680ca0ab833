//! Makes each command of a sandbox a step, with a snapshot of the machine before and after it.
//!
//! ```text
//! requests ─ begin and end steps ─► queue ◄─ captures ─ the sandbox's task
//!                                     │
//!                                  uploader ─► bucket, then scheduler, then drops the local copy
//! ```
//!
//! A capture is local, and holds back only the requests that would change what it captures. The
//! [`queue`] decides which captures are needed, and bounds them. The [`uploader`] commits them in
//! order, and each becomes the sandbox's head.
//!
//! No page is lost, wherever the worker is killed, for these reasons:
//!
//! - A VM's changes are layers on its machine's disk, and a capture is only a position among them.
//!   So a capture that fails, or that a new process knows nothing of, is part of the next.
//! - An upload lays all the layers up to its position over the head. That is right for any head
//!   that is no later than the position, since a layer that the head holds already does no harm.
//! - Only the uploader drops layers, oldest first, and only once an assignment has shown that the
//!   head holds them.
//! - The head never goes back. The uploader has one commit under way at a time, an operation's
//!   included. Each names the head that it was built on, so the scheduler rejects a late one from
//!   an earlier process.

mod journal;
mod queue;
#[cfg(test)]
mod tests;
mod uploader;

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use coppice_proto::{
    Code, Result, UploadId,
    agent::Exit,
    cluster::{Assignment, Captured, Images, PendingSteps, Step, TimelineState},
};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot, watch},
    time::{Instant, sleep, timeout},
};

use self::{
    journal::Journal,
    queue::{Admission, CapturePlan, OperationUpload, Queue},
    uploader::Uploader,
};
use super::{
    backend::{LocalCapture, VmSlot},
    context::Context,
    sandbox::RequestGuard,
};

/// A request waits this long at most for a capture, or for room in the queue.
const HOLD_LIMIT: Duration = Duration::from_secs(15);
/// The same during an outage, in which the guest itself may be waiting for the bucket, and while a
/// timeline that was just turned on waits for an earlier snapshot to end.
const SHORT_HOLD_LIMIT: Duration = Duration::from_secs(1);
/// The journal grows by appends, and is rewritten no more often than this.
const REWRITE_JOURNAL_AFTER: Duration = Duration::from_secs(1);
/// How often a wait looks at what sends no notice: the clock and the gate.
const TICK: Duration = Duration::from_millis(100);

/// The steps and captures of one placement that the scheduler does not yet have.
pub struct Timeline {
    assignments: watch::Receiver<Assignment>,
    queue: Mutex<Queue>,
    changed: Notify,
    journal: Journal,
}

/// A step whose command has been let through. If it is only dropped, the step stays running.
pub struct RunningStep {
    timeline: Arc<Timeline>,
    number: u64,
}

struct WithdrawOnDrop(Option<RunningStep>);

/// Counts a request as changing the machine until it is dropped.
pub struct ChangeGuard(Arc<Timeline>);

/// What requests call.
impl Timeline {
    /// Waits until the machine as it is now has been captured, and begins a step. Returns `None` if
    /// the timeline is turned off, or the command is a step already. After an error the command must
    /// not be sent.
    pub async fn begin_step(
        self: &Arc<Self>,
        request: &mut RequestGuard,
        command: &str,
        text: &str,
    ) -> Result<Option<RunningStep>> {
        if self.assignments.borrow().timeline.as_ref().is_none_or(|it| it.stopped) {
            return Ok(None);
        }
        let arrived = self.queue.lock().now();
        let admit = |queue: &mut Queue, is_late| queue.admit_step(arrived, command, text, is_late);
        let Some(number) = self.hold(request, admit).await? else { return Ok(None) };
        let step = self.queue.lock().stored_step(number);
        // If the caller hangs up during this wait, the command is never sent.
        let unsent = WithdrawOnDrop(Some(RunningStep { timeline: self.clone(), number }));
        if let Some(step) = step {
            self.journal.append(step).await;
        }
        Ok(unsent.keep())
    }

    /// Waits until the commands that have ended are captured, so that a change of files is no part
    /// of their steps.
    pub async fn begin_upload(self: &Arc<Self>, request: &mut RequestGuard) -> Result<ChangeGuard> {
        let last_end = self.queue.lock().last_end();
        self.hold(request, |queue, is_late| queue.admit_upload(last_end, is_late)).await?;
        Ok(self.begin_change())
    }

    /// For a request that may change the machine, and that never waits.
    pub fn begin_change(self: &Arc<Self>) -> ChangeGuard {
        self.queue.lock().begin_change();
        ChangeGuard(self.clone())
    }

    pub fn pending_steps(&self) -> PendingSteps {
        PendingSteps { items: self.queue.lock().pending_steps() }
    }

    /// Asks `admit` until it lets the request through. It is told when the request has waited too
    /// long.
    async fn hold<T>(
        &self,
        request: &mut RequestGuard,
        mut admit: impl FnMut(&mut Queue, bool) -> Admission<T>,
    ) -> Result<T> {
        let began = Instant::now();
        loop {
            let changed = self.changed.notified();
            let admission = {
                let queue = &mut *self.queue.lock();
                // An operation closes the gate before it looks at the queue, so it misses no step.
                request.check_gate()?;
                let is_working = queue.is_started() && !queue.is_overdue();
                let limit = if is_working { HOLD_LIMIT } else { SHORT_HOLD_LIMIT };
                admit(queue, began.elapsed() >= limit)
            };
            match admission {
                Admission::Go(admitted) => {
                    self.changed.notify_waiters();
                    return Ok(admitted);
                }
                Admission::CaptureRequested => self.changed.notify_waiters(),
                Admission::Wait => {}
            }
            tokio::select! {
                biased;
                why = request.aborted() => return Err(why),
                _ = timeout(TICK, changed) => {}
            }
        }
    }
}

/// What the sandbox's task calls.
impl Timeline {
    /// It does nothing until [`Self::start`].
    pub(super) fn new(
        assignments: watch::Receiver<Assignment>,
        slot: Arc<dyn VmSlot>,
    ) -> Arc<Self> {
        let size = assignments.borrow().size.unwrap_or_default();
        let queue = Mutex::new(Queue::new(size.memory_bytes() + size.disk_bytes()));
        Arc::new(Self { assignments, queue, changed: Notify::new(), journal: Journal::new(slot) })
    }

    /// Goes on from what the scheduler has, and what an earlier process stored.
    pub(super) fn start(&self, committed: &TimelineState, stored: Vec<Step>) {
        self.update(|queue| queue.start(committed, stored));
    }

    pub(super) fn is_started(&self) -> bool {
        self.queue.lock().is_started()
    }

    /// Does the work that needs no access to the VM.
    pub(super) async fn run(&self, context: &Context, slot: &dyn VmSlot) -> Infallible {
        let inherited = self.wait(|queue| queue.is_started().then(|| queue.take_inherited())).await;
        let watch = inherited.into_iter().map(|(number, command)| async move {
            let exit = slot.wait_for_command(&command).await;
            self.update(|queue| queue.end_step(number, exit));
        });
        let watch = async {
            join_all(watch).await;
            pending().await
        };
        // This is boxed so that the tasks of sandboxes without a timeline stay small.
        let upload = Box::pin(Uploader::run(self, context, slot));
        tokio::select! {
            biased;
            never = upload => never,
            never = watch => never,
        }
    }

    /// Returns when [`Self::begin_capture`] has a plan.
    pub(super) async fn capture_due(&self) {
        self.wait(|queue| queue.is_capture_due().then_some(())).await;
    }

    /// [`Self::end_capture`] or [`Self::reuse_latest_capture`] must follow a plan.
    pub(super) fn begin_capture(&self) -> Option<CapturePlan> {
        self.queue.lock().begin_capture()
    }

    pub(super) fn reuse_latest_capture(&self) {
        self.update(Queue::reuse_latest_capture);
    }

    /// The capture under way has all that it needs from the guest.
    pub(super) fn release_commands(&self) {
        self.update(Queue::release_commands);
    }

    /// `None` says that the capture failed.
    pub(super) fn end_capture(&self, capture: Option<Arc<dyn LocalCapture>>) {
        self.update(|queue| queue.end_capture(capture));
    }

    /// A sync starts the guest's count of its CPU time afresh, so that count no longer shows
    /// whether the latest capture is still current.
    pub(super) fn note_guest_synced(&self) {
        self.queue.lock().forget_latest_capture();
    }

    pub(super) fn note_vm_ended(&self) {
        self.update(Queue::end_all_steps);
    }

    /// Waits until all that is queued now has been committed. It fails when the uploader does.
    pub(super) async fn flush(&self) -> Result<()> {
        let flush = self.update(Queue::begin_flush);
        self.wait(|queue| queue.flush_outcome(&flush)).await
    }

    /// Gives up the queued captures, so that their steps are unsaved.
    pub(super) fn abandon_captures(&self) {
        self.update(Queue::abandon_captures);
    }

    /// Queues an operation's capture. The future gives its upload, and the head that it is a diff on.
    pub(super) fn upload_for_operation(
        &self,
        capture: Arc<dyn LocalCapture>,
        operation: u64,
        upload: UploadId,
    ) -> impl Future<Output = Result<(Captured, Images)>> + use<> {
        let (reply, outcome) = oneshot::channel();
        let operation = OperationUpload { id: operation, upload, reply };
        self.update(|queue| queue.push_for_operation(capture, operation));
        async {
            outcome.await.unwrap_or_else(|_| Err(Code::Internal.because("it was not uploaded")))
        }
    }

    /// Whether captures are overdue, or were given up.
    pub(super) fn is_failing(&self) -> bool {
        self.queue.lock().is_failing()
    }

    /// Takes the steps that are committed out of the journal.
    async fn trim_journal(&self) -> Infallible {
        loop {
            let changed = self.changed.notified();
            self.journal.rewrite(|| self.queue.lock().stored_steps()).await;
            changed.await;
            sleep(REWRITE_JOURNAL_AFTER).await;
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let outcome = change(&mut self.queue.lock());
        self.changed.notify_waiters();
        outcome
    }

    async fn wait<T>(&self, mut check: impl FnMut(&mut Queue) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = check(&mut self.queue.lock()) {
                return found;
            }
            changed.await;
        }
    }
}

impl RunningStep {
    /// The guest has started the command.
    pub fn started(&self) {
        self.timeline.update(|queue| queue.confirm_step(self.number));
    }

    pub fn ended(self, exit: Exit) {
        let ended = self.timeline.update(|queue| {
            queue.end_step(self.number, exit);
            queue.stored_step(self.number)
        });
        ended.into_iter().for_each(|step| self.timeline.journal.append_at_once(step));
    }

    /// The guest refused the command, or had it already under another id, so it is no step.
    pub fn withdraw(self) {
        self.timeline.update(|queue| queue.withdraw_step(self.number));
    }
}

impl WithdrawOnDrop {
    fn keep(mut self) -> Option<RunningStep> {
        self.0.take()
    }
}

impl Drop for WithdrawOnDrop {
    fn drop(&mut self) {
        if let Some(step) = self.0.take() {
            step.withdraw();
        }
    }
}

impl Drop for ChangeGuard {
    fn drop(&mut self) {
        self.0.queue.lock().end_change();
    }
}
