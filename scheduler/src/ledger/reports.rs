//! Applies workers' reports, most of which say how an operation ended.

use coppice_proto::{
    Code, Error,
    cluster::{
        Captured, Reason, ReasonCode, SandboxReport, State, sandbox_report::Payload,
        snapshot::Kind as SnapshotKind,
    },
};

use super::{Ledger, Transaction, Usage, lifecycle::disk_of, query::class};
use crate::stored::{
    Answer, Caller, Capture, Copies, Operation, PendingReschedule, Reboot, Sandbox,
    SnapshotOptions, Start, Suspension, capture::Purpose, operation::Kind, sandbox::Phase,
    start::Cause, suspension,
};

const FIRST_RETRY_MS: u64 = 2000;
const MAX_RETRY_MS: u64 = 300_000;

impl Ledger {
    /// The sandbox that a report would change. A repeat changes none, and needs no entry.
    pub fn affected_by(&self, report: &SandboxReport) -> Result<Option<Sandbox>, Error> {
        let SandboxReport { sandbox: id, epoch, payload } = report;
        let sandbox = self.sandboxes.get(id).filter(|sandbox| sandbox.epoch == *epoch);
        let sandbox = sandbox.ok_or_else(|| {
            Code::StaleEpoch.because(format!("epoch {epoch} is not that of sandbox {id:.80}"))
        })?;
        let Some(placement) = sandbox.placement() else {
            let ends_standby = matches!(payload, Some(Payload::StandbyEnded(_)));
            return Ok((ends_standby && sandbox.standby.is_some()).then_some(sandbox));
        };
        let running = placement.settled() == State::Running;
        let has_effect = match payload {
            Some(Payload::Finished(finished)) => {
                sandbox.operation().is_some_and(|operation| operation.id == finished.operation)
            }
            Some(Payload::Died(_)) => placement.settled() != State::Failed,
            Some(Payload::Steps(batch)) => sandbox.expects(batch),
            Some(Payload::Health(_) | Payload::Idle(_) | Payload::CheckpointDue(_))
                if sandbox.is_saving_last_disk() =>
            {
                false
            }
            Some(Payload::Health(health)) => {
                let clears = placement.settled() == State::Paused && health.problem.is_none();
                (running || clears) && health.problem != sandbox.reason
            }
            Some(Payload::Idle(_)) => {
                running && !placement.idle && sandbox.settings.lifetime.idle_suspend_s.is_some()
            }
            Some(Payload::CheckpointDue(_)) => {
                !placement.checkpoint_due() && sandbox.settings.lifetime.checkpoint_s.is_some()
            }
            Some(Payload::Confirmed(_)) => placement.unconfirmed_in.is_some(),
            Some(Payload::Rebased(head)) => self.awaits_rebase(&sandbox) && *head == sandbox.head,
            Some(
                Payload::Cleared(_)
                | Payload::Enforced(_)
                | Payload::IdleTime(_)
                | Payload::StandbyEnded(_),
            )
            | None => false,
        };
        Ok(has_effect.then_some(sandbox))
    }

    /// Whether a sandbox keeps its previous head only because its VM's disk may still read from it.
    pub fn awaits_rebase(&self, sandbox: &Sandbox) -> bool {
        let Some(placement) = sandbox.placement() else { return false };
        let previous = placement.previous_head.as_ref();
        self.has_format_4() && previous.is_some_and(|previous| *previous != placement.origin)
    }
}

impl Transaction<'_> {
    pub(super) fn report(&mut self, report: SandboxReport) -> Result<(), Error> {
        let Some(mut sandbox) = self.ledger.affected_by(&report)? else { return Ok(()) };
        let uploaded_bytes = uploaded_bytes(&report);
        let is_deleted = sandbox.is_saving_last_disk();
        let is_late = matches!(&report.payload, Some(Payload::Finished(it)) if sandbox.is_past(it));
        let Some(placement) = sandbox.placement_mut() else {
            // No other report affects a sandbox that has no placement.
            self.end_standby(sandbox);
            return Ok(());
        };
        match report.payload {
            Some(Payload::Finished(mut finished)) => {
                if is_late {
                    let error = Code::SnapshotFailed.because("later steps were saved meanwhile");
                    finished.error.get_or_insert(error.into());
                }
                placement.tracks_changes = finished.tracks_changes.then_some(true);
                let standby = self.ledger.standby_after(placement, report.epoch, &finished);
                let operation = placement.operation.take();
                if operation.as_ref().is_some_and(Operation::is_start) && !finished.from_standby {
                    placement.standby = None;
                }
                sandbox.standby = standby.filter(|_| !is_deleted);
                match (operation, finished.error) {
                    (Some(operation), None) => self.succeed(sandbox, operation, finished.captured),
                    (Some(operation), Some(error)) => self.fail(sandbox, operation, error),
                    (None, _) => {}
                }
            }
            Some(Payload::Steps(batch)) => self.commit_steps(sandbox, batch)?,
            // The worker still has the disk, and the timer asks for it again.
            Some(Payload::Died(_)) if is_deleted => {
                placement.set_settled(State::Failed);
                placement.operation = None;
                self.save(&mut sandbox);
            }
            Some(Payload::Died(reason))
                if reason.is(ReasonCode::Fenced) && placement.is_leased() =>
            {
                self.recover_lost_vm(sandbox, ReasonCode::Failover.because(reason.message));
            }
            Some(Payload::Died(reason)) => {
                placement.set_settled(State::Failed);
                placement.clear_checkpoint();
                let interrupted = placement.operation.take();
                sandbox.reason = Some(reason.clone());
                match interrupted {
                    Some(operation) => self.fail(sandbox, operation, reason),
                    None => self.save(&mut sandbox),
                }
            }
            Some(Payload::Health(health)) => {
                sandbox.reason = health.problem;
                self.save(&mut sandbox);
            }
            Some(Payload::Idle(_)) => {
                placement.idle = true;
                self.save(&mut sandbox);
            }
            Some(Payload::CheckpointDue(_)) => {
                placement.checkpoint_due = Some(true);
                self.save(&mut sandbox);
            }
            Some(Payload::Confirmed(true)) => {
                placement.unconfirmed_in = None;
                sandbox.restart_ttl(self.now_ms);
                self.save(&mut sandbox);
            }
            Some(Payload::Rebased(_)) => {
                placement.previous_head = None;
                // Only the collector can tell. A new version would have every gateway sent a route,
                // and the worker sync a new record.
                self.ledger.put_sandbox(&sandbox);
            }
            Some(Payload::Confirmed(false)) => self.suspend_unconfirmed(sandbox),
            Some(
                Payload::Cleared(_)
                | Payload::Enforced(_)
                | Payload::IdleTime(_)
                | Payload::StandbyEnded(_),
            )
            | None => {}
        }
        self.count_upload(&report.sandbox, uploaded_bytes);
        Ok(())
    }

    fn succeed(&mut self, mut sandbox: Sandbox, operation: Operation, captured: Option<Captured>) {
        let caller = &operation.caller;
        if let Some(placement) = sandbox.placement_mut()
            && placement.carried_failover(&operation)
            && (operation.is_start() || captured.is_some())
        {
            placement.failover_acked = Some(true);
        }
        let settled = match (&operation.kind, captured) {
            (Some(Kind::Start(start)), _) => return self.started(sandbox, start, caller),
            (Some(Kind::Capture(capture)), Some(captured)) => {
                return self.captured(sandbox, capture.clone(), captured, caller);
            }
            (Some(Kind::Pause(_)), _) => State::Paused,
            (Some(Kind::Unpause(_)), _) => {
                if !sandbox.is_saving_last_disk() {
                    sandbox.restart_ttl(self.now_ms);
                }
                State::Running
            }
            (Some(Kind::Capture(_)) | None, _) => {
                let error = Code::SnapshotFailed.because("the worker reported no images");
                return self.fail(sandbox, operation, error.into());
            }
        };
        if let Some(placement) = sandbox.placement_mut() {
            placement.set_settled(settled);
            placement.idle = false;
        }
        self.save(&mut sandbox);
        self.answer(caller, Ok(self.ledger.answer_with(&sandbox)));
    }

    fn started(&mut self, mut sandbox: Sandbox, start: &Start, caller: &Caller) {
        let Some(placement) = sandbox.placement_mut() else { return };
        let paused = start.reschedule.as_ref().is_some_and(|reschedule| reschedule.paused);
        placement.set_settled(if paused { State::Paused } else { State::Running });
        placement.saved_ms = self.now_ms;
        (sandbox.size, sandbox.head) = (placement.size, placement.origin.clone());
        if start.cause() == Cause::Reboot {
            sandbox.generation += 1;
        }
        if !matches!(start.cause(), Cause::Rollback | Cause::Restore)
            || sandbox.expires_ms.is_none()
        {
            sandbox.restart_ttl(self.now_ms);
        }
        self.save(&mut sandbox);

        if start.cause() != Cause::Create {
            return self.answer(caller, Ok(self.ledger.answer_with(&sandbox)));
        }
        let group = || start.group.iter().filter_map(|id| self.ledger.sandboxes.get(id));
        if group().rev().all(|member| member.state() != State::Starting) {
            let routes = group().map(|member| self.ledger.route(&member)).collect();
            self.answer(
                caller,
                Ok(Answer { routes, snapshot: start.snapshot.clone(), ..Answer::default() }),
            );
        }
    }

    /// Records a capture even if its purpose then fails, because the worker's next upload builds on
    /// it.
    fn captured(
        &mut self,
        mut sandbox: Sandbox,
        capture: Capture,
        mut new: Captured,
        caller: &Caller,
    ) {
        let Some(placement) = sandbox.placement_mut() else { return };
        // What the sandbox did during the upload is not in the snapshot.
        let saved_ms = capture.began_ms.unwrap_or(self.now_ms);
        (placement.saved_ms, placement.failures, placement.retry_ms) = (saved_ms, 0, 0);
        placement.clear_checkpoint();
        let was_running = placement.settled() == State::Running;
        placement.saved_at_rest = (!was_running && self.ledger.has_format_4()).then_some(true);
        sandbox.last_checkpoint_ms = Some(saved_ms);
        let (suspends, is_deleted) = (capture.suspends(), sandbox.is_saving_last_disk());
        if suspends {
            sandbox.note_suspend_point();
        }
        let (id, unnamed) = (capture.capture_ids.snapshot, SnapshotOptions::default());
        match capture.purpose {
            Some(Purpose::Last(_)) => self.keep_last_disk(&mut sandbox, Some(new)),
            // The delete came during another capture. One that left the guest paused is as good.
            _ if is_deleted && suspends => self.keep_last_disk(&mut sandbox, Some(new)),
            _ if is_deleted => self.advance_head(&mut sandbox, new),
            Some(Purpose::Undo(options)) => self.finish_undo(sandbox, (id, new), &options, caller),
            Some(Purpose::Read(_)) => {
                self.advance_head(&mut sandbox, new);
                self.answer(caller, Ok(self.ledger.answer_with(&sandbox)));
            }
            Some(Purpose::Snapshot(options)) => {
                let free = self.check_new_snapshot(&sandbox.tenant, &options);
                let (kind, options) = match free {
                    Ok(()) => (SnapshotKind::User, options),
                    Err(_) => (SnapshotKind::Checkpoint, unnamed),
                };
                let snapshot =
                    Some(self.record_snapshot(&mut sandbox, id, kind, options, new).info);
                self.answer(caller, free.map(|()| Answer { snapshot, ..Answer::default() }));
            }
            Some(Purpose::Checkpoint(_)) | None => {
                self.record_snapshot(&mut sandbox, id, SnapshotKind::Checkpoint, unnamed, new);
            }
            Some(Purpose::Branch(copies)) => self.start_branches(sandbox, id, new, copies, caller),
            Some(Purpose::Relocate(relocation)) => {
                self.record_snapshot(&mut sandbox, id, SnapshotKind::Checkpoint, unnamed, new);
                self.relocate(sandbox, relocation, caller);
            }
            Some(Purpose::Suspend(suspension)) => {
                let cause = suspension.cause();
                sandbox.wakeable = was_running && suspension.may_be_woken();
                if suspension.drop_memory() {
                    new.images = new.images.as_ref().map(disk_of);
                }
                sandbox.reason = cause.reason();
                let reschedule = cause.is_eviction().then(|| PendingReschedule {
                    paused: !was_running,
                    home: sandbox.worker().map(Into::into),
                    evicted: Some(cause.into()),
                    ..PendingReschedule::default()
                });
                self.end_placement(&mut sandbox, reschedule);
                self.record_snapshot(&mut sandbox, id, SnapshotKind::Suspend, unnamed, new);
                self.answer(caller, Ok(self.ledger.answer_with(&sandbox)));
            }
            Some(Purpose::Reboot(Reboot { worker, size })) => {
                let allowed = self.ledger.check_growth(&sandbox, size);
                let fits = self.ledger.check_capacity([&worker], size, None, sandbox.placement());
                sandbox.wakeable = false;
                self.mark_suspended(&mut sandbox);
                self.record_snapshot(&mut sandbox, id, SnapshotKind::Suspend, unnamed, new);
                if let Err(error) = allowed {
                    self.answer(caller, Err(error));
                } else if fits.is_ok() {
                    self.start(sandbox, worker, size, Cause::Reboot.into(), caller.clone());
                } else {
                    self.answer(caller, Err(capacity_was_taken(&sandbox)));
                }
            }
        }
    }

    fn start_branches(
        &mut self,
        mut source: Sandbox,
        id: String,
        captured: Captured,
        copies: Copies,
        caller: &Caller,
    ) {
        let snapshot = self.record_snapshot(
            &mut source,
            id,
            SnapshotKind::Branch,
            SnapshotOptions::default(),
            captured,
        );
        let workers = copies.targets.iter().map(|target| &target.worker);
        let Some(class) = class(&snapshot.images) else {
            let message = format!("sandbox {} failed while it was being branched", source.id);
            return self.answer(caller, Err(Code::SandboxFailed.because(message)));
        };
        let wanted = Usage::running(source.size, copies.targets.len() as u64);
        if let Err(error) = self.ledger.check_quota(&source.tenant, Usage::default(), wanted) {
            return self.answer(caller, Err(error));
        }
        match self.ledger.check_capacity(workers, source.size, Some(class), None) {
            Ok(()) => self.start_copies(&snapshot, copies, caller),
            Err(_) => self.answer(caller, Err(capacity_was_taken(&source))),
        }
    }

    fn fail(&mut self, mut sandbox: Sandbox, operation: Operation, reason: Reason) {
        match &operation.kind {
            Some(Kind::Start(start)) if start.cause() == Cause::Create => {
                return self.abort_group(&start.group, &operation.caller, &reason);
            }
            Some(Kind::Start(start)) => {
                // A rollback has ended a VM already, so a refusal of the next one is an eviction.
                let is_evicted = self.ledger.has_format_4()
                    && start.cause() == Cause::Rollback
                    && reason.is_error(Code::NoCapacity);
                let evicted = Some(suspension::Cause::MemoryPressure.into());
                let reschedule = start.reschedule.clone().or(is_evicted
                    .then(|| PendingReschedule { evicted, ..PendingReschedule::default() }));
                self.end_placement(
                    &mut sandbox,
                    reschedule.and_then(|it| it.with_backoff(self.now_ms)),
                );
                sandbox.reason = Some(reason.clone());
            }
            Some(Kind::Capture(capture)) if capture.is_last() => {
                return self.keep_last_disk(&mut sandbox, None);
            }
            Some(Kind::Capture(_)) => {
                // Any capture would have served as the checkpoint, and a suspend that is due goes
                // before one.
                let shows = self.ledger.has_format_4() && sandbox.next_checkpoint_ms().is_some();
                let Some(placement) = sandbox.placement_mut() else { return };
                if reason.is_error(Code::NotIdle) {
                    placement.idle = false;
                } else {
                    let pause_ms = FIRST_RETRY_MS << placement.failures.min(16);
                    placement.retry_ms = self.now_ms + pause_ms.min(MAX_RETRY_MS);
                    placement.failures += 1;
                    if shows {
                        placement.note_failed_checkpoint(&reason);
                    }
                }
            }
            _ => {}
        }
        self.save(&mut sandbox);
        self.answer(&operation.caller, Err(reason.into()));
    }

    pub(super) fn mark_suspended(&self, sandbox: &mut Sandbox) {
        sandbox.last_worker = sandbox.worker().map(str::to_owned);
        (sandbox.phase, sandbox.expires_ms) = (Some(Phase::SuspendedMs(self.now_ms)), None);
    }
}

impl Suspension {
    pub(super) fn may_be_woken(self) -> bool {
        self.wakeable() || self.cause() != suspension::Cause::Request
    }
}

impl From<suspension::Cause> for Suspension {
    fn from(cause: suspension::Cause) -> Self {
        Self { cause: cause.into(), ..Self::default() }
    }
}

impl suspension::Cause {
    fn is_eviction(self) -> bool {
        matches!(self, Self::HostShutdown | Self::MemoryPressure)
    }

    fn reason(self) -> Option<Reason> {
        match self {
            Self::Request => None,
            Self::Ttl => Some(ReasonCode::Ttl.because("its ttl_s ran out")),
            Self::Idle => Some(ReasonCode::Idle.because("it was idle for its idle_suspend_s")),
            Self::Shutdown => Some(ReasonCode::Shutdown.because("Coppice was shut down")),
            Self::HostShutdown => Some(
                ReasonCode::Shutdown
                    .because("its host was shut down; it returns as soon as a worker has room"),
            ),
            Self::MemoryPressure => {
                Some(ReasonCode::MemoryPressure.because(
                    "its host ran short of memory; it returns as soon as a worker has room",
                ))
            }
        }
    }
}

fn uploaded_bytes(report: &SandboxReport) -> u64 {
    let of = |captured: &Option<Captured>| captured.as_ref().map_or(0, |it| it.uploaded_bytes);
    match &report.payload {
        Some(Payload::Finished(finished)) => of(&finished.captured),
        Some(Payload::Steps(batch)) => {
            batch.snapshots.iter().map(|it| of(&it.captured)).fold(0, u64::saturating_add)
        }
        _ => 0,
    }
}

pub(super) fn capacity_was_taken(sandbox: &Sandbox) -> Error {
    Code::NoCapacity.because(format!(
        "the worker filled up while sandbox {} was being saved; try again",
        sandbox.id
    ))
}
