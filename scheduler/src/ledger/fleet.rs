//! Workers that come, are emptied or fall silent, and what becomes of their sandboxes.
//!
//! ```text
//!                  drain: saved, and started elsewhere by the same entry
//! running, paused ──────────────────────► suspending ─► resuming ─► as it was
//!        │                                                ▲   │ the start fails
//!        └─ eviction, failover or loss ─────► suspended, and owed a worker
//! ```

use coppice_proto::{
    Code, Result,
    cluster::{Hello, Reason, ReasonCode, Recovery, State, fate::Outcome as Fate},
};

use super::{
    Host, Index, Ledger, Refusal, Row, Step, Verdict, query::class, reports::room_was_taken,
};
use crate::stored::{
    Caller, Evacuate, Operation, Owed, Placement, Pool, Reassign, Relocation, Sandbox, SetDuty,
    Start, Worker, capture::Purpose, operation::Kind, start::Cause, worker::Duty,
};

/// After this many failed starts in a row, a sandbox is left suspended, unless it was evicted.
const RESTORES: u32 = 8;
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
        !self.recovers_every_sandbox()
            && match sandbox.fate_if_lost() {
                Fate::Lost => true,
                Fate::RolledBack => !is_saved,
                Fate::Moved | Fate::Stuck => false,
            }
    }

    /// A worker's sandboxes are in its data folder, so no other folder may answer for them.
    pub fn check_folder(&self, name: &str, folder_id: &str) -> Result<()> {
        let Some(Host { worker, load }) = self.hosts.get(name) else { return Ok(()) };
        if load.sandboxes == 0 || worker.hello.folder_id == folder_id || self.doubts_all_of(name) {
            return Ok(());
        }
        Err(Code::Forbidden.because(format!(
            "worker {name} holds sandboxes in another data folder; bring that one back, or \
             declare it lost first and join with a new token"
        )))
    }
}

impl Sandbox {
    /// What the loss of its worker does to it.
    pub fn fate_if_lost(&self) -> Fate {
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

impl Owed {
    /// What is still owed after a start that failed. The first is tried again at once.
    pub(super) fn put_off(self, now_ms: u64) -> Option<Self> {
        let retry_ms = now_ms + FIRST_RETRY_MS * ((1 << self.failures.min(RESTORES)) - 1);
        Some(Self { failures: self.failures.saturating_add(1), retry_ms, ..self })
            .filter(|it| it.failures < RESTORES || it.evicted.is_some())
    }
}

impl Step<'_> {
    pub(super) fn register(&mut self, hello: Hello) {
        let before = self.ledger.workers.get(&hello.name).unwrap_or_default();
        let moved = before.hello.endpoint != hello.endpoint;
        let rerouted = self.ledger.sandboxes.find(Index::Worker(&hello.name));
        let rerouted: Vec<_> = rerouted.take_while(|_| moved).collect();
        let duty = before.duty.filter(|_| before.duty() != Duty::Lost);
        self.ledger.put_worker(Worker { hello, duty, ..before });
        for mut sandbox in rerouted {
            self.save(&mut sandbox);
        }
    }

    pub(super) fn admit(&mut self, hello: Hello) -> Result<()> {
        self.ledger.check_folder(&hello.name, &hello.folder_id)?;
        let known = self.ledger.hosts.get(&hello.name);
        // Such a folder cannot vouch for them, and must not be left with the right to.
        if known.is_some_and(|host| host.worker.hello.folder_id != hello.folder_id) {
            while let Some(doubted) =
                self.first(Index::Worker(&hello.name)).filter(Sandbox::is_doubted)
            {
                self.disown(doubted);
            }
        }
        self.register(hello);
        Ok(())
    }

    pub(super) fn note_lease(&mut self, lease_ms: u64) {
        let longest = &mut self.ledger.header.longest_lease_ms;
        *longest = (*longest).max(Some(lease_ms));
    }

    pub(super) fn set_pool(&mut self, pool: &Pool) {
        match pool.target {
            0 => self.ledger.pools.remove(&pool.key()),
            _ => self.ledger.pools.put(pool),
        };
    }

    pub(super) fn set_duty(&mut self, set: &SetDuty) -> Result<()> {
        let mut worker = self.ledger.host(&set.worker)?.worker.clone();
        worker.set_duty(worker.duty().then(set)?);
        self.ledger.put_worker(worker);
        Ok(())
    }

    pub(super) fn evacuate(&mut self, evacuate: Evacuate) -> Verdict {
        let Evacuate { sandbox, from, mint, relocation } = evacuate;
        let sandbox = self.at_rest(&sandbox)?;
        if sandbox.worker() != Some(&from) {
            return self.done(&sandbox);
        }
        if self.ledger.host(&from)?.worker.duty() != Duty::Draining {
            return Err(Code::Conflict.because(format!("the drain of {from} was ended")).into());
        }
        if relocation.worker.is_none() != (sandbox.state() == State::Failed) {
            return Err(Refusal::Outdated);
        }
        let class = self.ledger.class_of(&sandbox);
        self.ledger.check_room(&relocation.worker, sandbox.size, class.as_ref(), None)?;
        self.capture(sandbox, mint, Purpose::Relocate(relocation))
    }

    /// The step after a move's upload. The old VM has been paused since before that, and only runs
    /// again if the sandbox stays.
    pub(super) fn relocate(&mut self, mut sandbox: Sandbox, to: Relocation, caller: &Caller) {
        let Some(worker) = to.worker else {
            self.unseat(&mut sandbox, None);
            sandbox.wakeable = false;
            self.save(&mut sandbox);
            return self.answer(caller, Ok(self.ledger.answer_with(&sandbox)));
        };
        if self.stays {
            let message = format!("worker {worker} lost touch before it could take the sandbox");
            return self.answer(caller, Err(Code::WorkerUnreachable.because(message)));
        }
        let size = sandbox.size;
        if self.ledger.check_room([&worker], size, class(&sandbox.head), None).is_err() {
            return self.answer(caller, Err(room_was_taken(&sandbox)));
        }
        let (paused, home) = (sandbox.state() == State::Paused, sandbox.worker().map(Into::into));
        let owed = Some(Owed { paused, home, ..Owed::default() });
        self.start(sandbox, worker, size, Start { owed, ..Cause::Restore.into() }, caller.clone());
    }

    /// Starts a sandbox that is owed a worker.
    pub(super) fn restore(&mut self, sandbox: Sandbox, worker: String) -> Verdict {
        let (owed, size) = (sandbox.owed.clone(), sandbox.size);
        let Host { worker: Worker { hello, .. }, load } =
            self.ledger.open_host(&worker, owed.as_ref().and_then(|it| it.home.as_deref()))?;
        load.admits(hello, size, class(&sandbox.head)).map_err(|_| Refusal::Outdated)?;
        let start = Start { owed, ..Cause::Restore.into() };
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
        self.ledger.check_room([&worker], size, class(&origin), None)?;
        let start = Start { refusals: Some(start.refusals() + 1), ..start };
        self.start(sandbox, worker, size, start, caller);
        Ok(())
    }

    pub(super) fn fail_over(&mut self, worker: &str) {
        let reason = ReasonCode::Failover.because(format!("the lease of worker {worker} ran out"));
        // One at a time, since the end of one copy in a branch is the end of the others.
        while let Some(sandbox) = self.first(Index::Leased(worker)) {
            self.displace(sandbox, reason.clone());
        }
    }

    pub(super) fn declare_lost(&mut self, name: &str) -> Result<(), Refusal> {
        let mut worker = self.ledger.host(name)?.worker.clone();
        // These were promised that their VMs would be dead first, which only the lease can show.
        if self.ledger.sandboxes.any(Index::Leased(name)) {
            return Err(Refusal::Outdated);
        }
        let reason = ReasonCode::WorkerLost.because(format!("worker {name} was declared lost"));
        while let Some(mut sandbox) = self.first(Index::Worker(name)) {
            if self.ledger.deletes_on_loss(&sandbox) {
                self.bury(&mut sandbox, reason.clone());
            } else {
                self.displace(sandbox, reason.clone());
            }
        }
        worker.set_duty(Duty::Lost);
        worker.lost_ms = worker.lost_ms.max(Some(self.now_ms));
        self.ledger.put_worker(worker);
        self.publish_revocations();
        Ok(())
    }

    /// Takes a sandbox from a worker that has no VM of it, back to its last saved state.
    pub(super) fn displace(&mut self, mut sandbox: Sandbox, reason: Reason) {
        if sandbox.is_doubted() {
            return self.disown(sandbox);
        }
        let Some(placement) = sandbox.placement().cloned() else { return };
        let failure = Reason::from(Code::WorkerUnreachable.because(&reason.message));
        let owed = Owed { paused: placement.settled() == State::Paused, ..Owed::default() };
        let owed = match placement.operation.as_ref().map(|it| (&it.kind, &it.caller)) {
            // No request has reached a VM that was still starting, so no history is undone.
            Some((Some(Kind::Start(start)), caller)) => match start.cause() {
                Cause::Create => return self.disband(&start.group, caller, &failure),
                Cause::Reboot => None,
                Cause::Resume | Cause::Rollback => Some(owed),
                Cause::Restore => start.owed.clone().and_then(|it| it.put_off(self.now_ms)),
            },
            _ => {
                sandbox.generation += 1;
                sandbox.wakeable = false;
                self.note_recovery(&mut sandbox, &reason);
                (placement.settled() != State::Failed).then_some(owed)
            }
        };
        self.unseat(&mut sandbox, owed);
        sandbox.reason = Some(reason);
        self.save(&mut sandbox);
        if let Some(interrupted) = placement.operation {
            self.answer(&interrupted.caller, Err(failure.into()));
        }
    }

    /// Records how far back a placed sandbox goes, now that its VM is lost.
    pub(super) fn note_recovery(&self, sandbox: &mut Sandbox, reason: &Reason) {
        let running = sandbox.placement().filter(|it| it.settled() != State::Unspecified);
        if let Some(placement) = running.filter(|_| self.ledger.recovers_every_sandbox()) {
            sandbox.last_recovery = Some(Recovery {
                reason: Some(reason.clone()),
                at_unix_ms: self.now_ms,
                saved_unix_ms: placement.saved_ms,
            });
        }
    }

    /// Ends a placement. The time to live runs on for a sandbox that is owed another.
    pub(super) fn unseat(&self, sandbox: &mut Sandbox, owed: Option<Owed>) {
        let expires_ms = sandbox.expires_ms;
        self.vacate(sandbox);
        if let Some(owed) = owed {
            (sandbox.expires_ms, sandbox.wakeable) = (expires_ms, !owed.paused);
            sandbox.owed = Some(Owed { avoid: sandbox.last_worker.clone(), ..owed });
        }
    }

    fn first(&self, index: Index) -> Option<Sandbox> {
        self.ledger.sandboxes.find(index).next()
    }
}

impl Duty {
    /// What an operator's order makes of a worker with this duty.
    pub fn then(self, order: &SetDuty) -> Result<Self> {
        match (self, order.duty()) {
            (Self::Lost, _) => Err(Code::Conflict.because(format!(
                "worker {} was declared lost; it can join again with a new token",
                order.worker
            ))),
            (Self::Draining, Self::Cordoned) => Ok(Self::Draining),
            (_, ordered) => Ok(ordered),
        }
    }
}
