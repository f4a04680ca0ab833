//! Commands about workers (registration, drains, failover and loss), and their effect on sandboxes.
//!
//! ```text
//!                  drain: saved, and started elsewhere by the same entry
//! running, paused ──────────────────────► suspending ─► resuming ─► as it was
//!        │                                                ▲   │ the start fails
//!        └─ eviction, failover or loss ─────► suspended, to be rescheduled
//! ```

use coppice_mesh::Role;
use coppice_proto::{
    Code, Result,
    api::EventType,
    cluster::{Reason, ReasonCode, Recovery, Revocation, State, WorkerInfo, fate::Outcome as Fate},
};

use super::{
    ApplyResult, Host, Index, Ledger, Refusal, Row, Transaction, query::class,
    reports::capacity_was_taken,
};
use crate::stored::{
    Caller, Evacuate, Operation, PendingReschedule, Placement, Pool, Reassign, Relocation, Sandbox,
    SetAdminState, Start, Worker, capture::Purpose, operation::Kind, revoked_access::Subject,
    start::Cause, worker::AdminState,
};

/// After this many failed starts in a row, a sandbox is left suspended, unless it was evicted.
const MAX_RESTORE_ATTEMPTS: u32 = 8;
const FIRST_RETRY_MS: u64 = 500;

impl Ledger {
    pub fn host(&self, name: &str) -> Result<&Host> {
        let missing = || Code::NotFound.because(format!("there is no worker {name:.80}"));
        self.hosts.get(name).ok_or_else(missing)
    }

    /// Whether an entry from before format 4 deletes this sandbox when its VM is lost.
    pub(super) fn deletes_on_loss(&self, sandbox: &Sandbox) -> bool {
        let is_saved = sandbox.last_checkpoint_ms.is_some()
            || sandbox.placement().is_some_and(Placement::is_leased);
        !self.has_format_4()
            && match sandbox.outcome_if_lost() {
                Fate::Lost => true,
                Fate::RolledBack => !is_saved,
                Fate::Moved | Fate::Stuck => false,
            }
    }

    /// A worker's sandboxes live in its data directory, so no other directory may register under
    /// its name.
    pub fn check_data_dir(&self, name: &str, folder_id: &str) -> Result<()> {
        let Some(Host { worker, load }) = self.hosts.get(name) else { return Ok(()) };
        if load.sandboxes == 0
            || worker.info.folder_id == folder_id
            || self.has_only_unconfirmed(name)
        {
            return Ok(());
        }
        Err(Code::Forbidden.because(format!(
            "worker {name} holds sandboxes in another data directory; bring that one back, or \
             declare it lost first and join with a new token"
        )))
    }
}

impl Sandbox {
    /// What the loss of its worker does to it.
    pub fn outcome_if_lost(&self) -> Fate {
        let operation = self.operation();
        if operation.is_some_and(Operation::is_create) {
            Fate::Lost
        } else if operation.is_some_and(Operation::is_start) {
            Fate::Moved
        } else {
            Fate::RolledBack
        }
    }
}

impl PendingReschedule {
    /// Schedules the next attempt after a failed start, or returns `None` to give up. The first
    /// retry is immediate.
    pub(super) fn with_backoff(self, now_ms: u64) -> Option<Self> {
        let retry_ms =
            now_ms + FIRST_RETRY_MS * ((1 << self.failures.min(MAX_RESTORE_ATTEMPTS)) - 1);
        Some(Self { failures: self.failures.saturating_add(1), retry_ms, ..self })
            .filter(|it| it.failures < MAX_RESTORE_ATTEMPTS || it.evicted.is_some())
    }
}

impl Transaction<'_> {
    pub(super) fn register(&mut self, info: WorkerInfo) {
        let before = self.ledger.workers.get(&info.name).unwrap_or_default();
        let moved = before.info.endpoint != info.endpoint;
        let rerouted = self.ledger.sandboxes.find(Index::Worker(&info.name));
        let rerouted: Vec<_> = rerouted.take_while(|_| moved).collect();
        let admin_state = before.admin_state.filter(|_| before.admin_state() != AdminState::Lost);
        self.ledger.put_worker(Worker { info, admin_state, ..before });
        for mut sandbox in rerouted {
            self.save(&mut sandbox);
        }
    }

    pub(super) fn admit(&mut self, info: WorkerInfo) -> Result<()> {
        self.ledger.check_data_dir(&info.name, &info.folder_id)?;
        let known = self.ledger.hosts.get(&info.name);
        // A new directory has none of the unconfirmed VMs, so it must not be able to confirm them.
        if known.is_some_and(|host| host.worker.info.folder_id != info.folder_id) {
            while let Some(unconfirmed) =
                self.first(Index::Worker(&info.name)).filter(Sandbox::is_unconfirmed)
            {
                self.suspend_unconfirmed(unconfirmed);
            }
        }
        self.register(info);
        Ok(())
    }

    pub(super) fn record_lease_length(&mut self, lease_ms: u64) {
        let longest = &mut self.ledger.header.longest_lease_ms;
        *longest = (*longest).max(Some(lease_ms));
    }

    pub(super) fn set_pool(&mut self, pool: &Pool) {
        match pool.target {
            0 => self.ledger.pools.remove(&pool.key()),
            _ => self.ledger.pools.put(pool),
        };
    }

    pub(super) fn set_admin_state(&mut self, set: &SetAdminState) -> Result<()> {
        let mut worker = self.ledger.host(&set.worker)?.worker.clone();
        worker.set_admin_state(worker.admin_state().transition(set)?);
        if worker.admin_state() != AdminState::Serving {
            self.end_standbys_on(&set.worker);
        }
        self.ledger.put_worker(worker);
        Ok(())
    }

    pub(super) fn evacuate(&mut self, evacuate: Evacuate) -> ApplyResult {
        let Evacuate { sandbox, from, capture_ids, relocation } = evacuate;
        let sandbox = self.without_operation(&sandbox)?;
        if sandbox.worker() != Some(&from) {
            return self.done(&sandbox);
        }
        if self.ledger.host(&from)?.worker.admin_state() != AdminState::Draining {
            return Err(Code::Conflict.because(format!("the drain of {from} was ended")).into());
        }
        if relocation.worker.is_none() != (sandbox.state() == State::Failed) {
            return Err(Refusal::Outdated);
        }
        let class = self.ledger.class_of(&sandbox);
        self.ledger.check_capacity(&relocation.worker, sandbox.size, class.as_ref(), None)?;
        self.capture(sandbox, capture_ids, Purpose::Relocate(relocation))
    }

    /// Continues a move after its upload. The old VM has been paused since before the upload, and
    /// resumes only if the move is cancelled.
    pub(super) fn relocate(&mut self, mut sandbox: Sandbox, to: Relocation, caller: &Caller) {
        let Some(worker) = to.worker else {
            self.end_placement(&mut sandbox, None);
            sandbox.wakeable = false;
            self.save(&mut sandbox);
            return self.answer(caller, Ok(self.ledger.answer_with(&sandbox)));
        };
        if self.cancel_move {
            let message = format!("worker {worker} lost touch before it could take the sandbox");
            return self.answer(caller, Err(Code::WorkerUnreachable.because(message)));
        }
        let size = sandbox.size;
        if self.ledger.check_capacity([&worker], size, class(&sandbox.head), None).is_err() {
            return self.answer(caller, Err(capacity_was_taken(&sandbox)));
        }
        let (paused, home) = (sandbox.state() == State::Paused, sandbox.worker().map(Into::into));
        let reschedule = Some(PendingReschedule { paused, home, ..PendingReschedule::default() });
        self.start(
            sandbox,
            worker,
            size,
            Start { reschedule, ..Cause::Restore.into() },
            caller.clone(),
        );
    }

    /// Starts a sandbox that is waiting to be rescheduled.
    pub(super) fn restore(&mut self, sandbox: Sandbox, worker: String) -> ApplyResult {
        let (reschedule, size) = (sandbox.reschedule.clone(), sandbox.size);
        let Host { worker: Worker { info, .. }, load } = self
            .ledger
            .open_host(&worker, reschedule.as_ref().and_then(|it| it.home.as_deref()))?;
        load.admits(info, size, class(&sandbox.head)).map_err(|_| Refusal::Outdated)?;
        let start = Start { reschedule, ..Cause::Restore.into() };
        self.start(sandbox, worker, size, start, self.caller.clone());
        self.pending()
    }

    /// The worker that refused made no VM, so the same start can simply go to another.
    pub(super) fn reassign(&mut self, reassign: Reassign) -> Result<(), Refusal> {
        let Reassign { sandbox, epoch, worker } = reassign;
        let sandbox = self.ledger.sandboxes.get(&sandbox).filter(|it| it.epoch == epoch);
        let sandbox = sandbox.ok_or(Refusal::Outdated)?;
        let Some(Placement {
            size,
            origin,
            operation: Some(Operation { caller, kind: Some(Kind::Start(start)), .. }),
            ..
        }) = sandbox.placement().cloned()
        else {
            return Err(Refusal::Outdated);
        };
        self.ledger.check_capacity([&worker], size, class(&origin), None)?;
        let start = Start { refusals: Some(start.refusals() + 1), ..start };
        self.start(sandbox, worker, size, start, caller);
        Ok(())
    }

    pub(super) fn fail_over(&mut self, worker: &str) {
        let reason = ReasonCode::Failover.because(format!("the lease of worker {worker} ran out"));
        if self.ledger.sandboxes.any(Index::Leased(worker)) {
            self.emit_worker_event(EventType::WorkerFailedOver, worker, Some(reason.clone()));
        }
        // Query again each time, because failing one copy of a branch deletes the others.
        while let Some(sandbox) = self.first(Index::Leased(worker)) {
            self.recover_lost_vm(sandbox, reason.clone());
        }
    }

    pub(super) fn declare_lost(&mut self, name: &str) -> Result<(), Refusal> {
        let mut worker = self.ledger.host(name)?.worker.clone();
        // A `failover` sandbox may restart only once its old VM is dead, and only the lease's
        // expiry proves that.
        if self.ledger.sandboxes.any(Index::Leased(name)) {
            return Err(Refusal::Outdated);
        }
        let reason = ReasonCode::WorkerLost.because(format!("worker {name} was declared lost"));
        while let Some(mut sandbox) = self.first(Index::Worker(name)) {
            if self.ledger.deletes_on_loss(&sandbox) {
                self.delete_sandbox(&mut sandbox, reason.clone());
            } else {
                self.recover_lost_vm(sandbox, reason.clone());
            }
        }
        self.end_standbys_on(name);
        self.emit_worker_event(EventType::WorkerLost, name, Some(reason));
        worker.set_admin_state(AdminState::Lost);
        let until_unix_ms = worker.lost_ms().max(self.now_ms);
        worker.lost_ms = Some(until_unix_ms);
        let (role, name) = (Role::Worker.name().into(), name.to_owned());
        self.queue_revocation(Subject::Node(Revocation { role, name, until_unix_ms }));
        self.ledger.put_worker(worker);
        self.publish_revocations();
        Ok(())
    }

    /// Ends the placement of a sandbox whose VM is gone, and rolls it back to its last saved state.
    pub(super) fn recover_lost_vm(&mut self, mut sandbox: Sandbox, reason: Reason) {
        if sandbox.is_saving_last_disk() {
            return self.keep_last_disk(&mut sandbox, None);
        }
        if sandbox.is_unconfirmed() {
            return self.suspend_unconfirmed(sandbox);
        }
        let Some(placement) = sandbox.placement().cloned() else { return };
        let failure = Reason::from(Code::WorkerUnreachable.because(&reason.message));
        let reschedule = PendingReschedule {
            paused: placement.settled() == State::Paused,
            ..PendingReschedule::default()
        };
        let reschedule = match placement.operation.as_ref().map(|it| (&it.kind, &it.caller)) {
            // No request has reached a VM that was still starting, so no history is undone.
            Some((Some(Kind::Start(start)), caller)) => match start.cause() {
                Cause::Create => return self.abort_group(&start.group, caller, &failure),
                Cause::Reboot => None,
                Cause::Resume | Cause::Rollback => Some(reschedule),
                Cause::Restore => {
                    start.reschedule.clone().and_then(|it| it.with_backoff(self.now_ms))
                }
            },
            _ => {
                sandbox.generation += 1;
                sandbox.wakeable = false;
                self.note_recovery(&mut sandbox, &reason);
                (placement.settled() != State::Failed).then_some(reschedule)
            }
        };
        self.end_placement(&mut sandbox, reschedule);
        sandbox.reason = Some(reason);
        self.save(&mut sandbox);
        if let Some(interrupted) = placement.operation {
            self.answer(&interrupted.caller, Err(failure.into()));
        }
    }

    /// Records how far back a placed sandbox goes, now that its VM is lost.
    pub(super) fn note_recovery(&mut self, sandbox: &mut Sandbox, reason: &Reason) {
        self.move_to_step(sandbox, sandbox.head_step);
        let running = sandbox.placement().filter(|it| it.settled() != State::Unspecified);
        if let Some(placement) = running.filter(|_| self.ledger.has_format_4()) {
            sandbox.last_recovery = Some(Recovery {
                reason: Some(reason.clone()),
                at_unix_ms: self.now_ms,
                saved_unix_ms: placement.saved_ms,
            });
        }
    }

    /// Ends a placement. The TTL keeps running if the sandbox is to be rescheduled.
    pub(super) fn end_placement(
        &self,
        sandbox: &mut Sandbox,
        reschedule: Option<PendingReschedule>,
    ) {
        let expires_ms = sandbox.expires_ms;
        self.mark_suspended(sandbox);
        if let Some(reschedule) = reschedule {
            (sandbox.expires_ms, sandbox.wakeable) = (expires_ms, !reschedule.paused);
            sandbox.reschedule =
                Some(PendingReschedule { avoid: sandbox.last_worker.clone(), ..reschedule });
        }
    }

    fn first(&self, index: Index) -> Option<Sandbox> {
        self.ledger.sandboxes.find(index).next()
    }
}

impl AdminState {
    /// Returns the state that an operator's request leads to from this one.
    pub fn transition(self, command: &SetAdminState) -> Result<Self> {
        match (self, command.admin_state()) {
            (Self::Lost, _) => Err(Code::Conflict.because(format!(
                "worker {} was declared lost; it can join again with a new token",
                command.worker
            ))),
            (Self::Draining, Self::Cordoned) => Ok(Self::Draining),
            (_, ordered) => Ok(ordered),
        }
    }
}
