//! Undo: a rollback to before a sandbox's latest steps, which saves the present first.
//!
//! A worker commits steps some time after their commands have answered, but always before any
//! other capture. So a placed sandbox is captured as for a suspend, and the target is chosen only by
//! the entry that commits that capture. By then the guest is paused and every step is on record, so
//! the steps that are undone are the last that any client saw. If there is no such target, the
//! capture only becomes the head, and the guest runs on.

use coppice_proto::{
    Code, Result,
    cluster::{self, Captured, snapshot::Kind},
};

use super::{
    ApplyResult, Ledger, Refusal, Transaction, lineage::already_saved, query::class,
    reports::capacity_was_taken,
};
use crate::stored::{
    Caller, PendingReschedule, Sandbox, Snapshot, SnapshotOptions, Start, Step, Undo, UndoOptions,
    capture::Purpose, start::Cause,
};

/// A rollback can bring a step back, to be undone again. It keeps what this many undos saved.
const UNDOS_KEPT_PER_STEP: usize = 8;

/// Where an undo leads.
pub struct UndoTarget {
    pub snapshot: Snapshot,
    steps: u32,
    /// The first step that is undone, which will name the saved present.
    latest: Step,
    /// The sandbox's latest step afterwards.
    step: Option<u64>,
}

impl Ledger {
    /// Finds the state before the last `steps` steps that are not undone.
    pub fn undo_target(&self, sandbox: &Sandbox, steps: u32) -> Result<UndoTarget> {
        let id = &sandbox.id;
        let done = self.latest_steps(id).filter(|step| !step.info.undone);
        let done: Vec<_> = done.take(steps as usize).collect();
        let ends = done.first().zip(done.last()).filter(|_| done.len() == steps as usize);
        let Some((latest, earliest)) = ends else {
            let count = done.len();
            return Err(Code::Conflict.because(format!(
                "steps is {steps}, and the timeline of sandbox {id} has {count} to undo"
            )));
        };
        let cluster::Step { number, command, before, .. } = &earliest.info;
        let Some(snapshot) = before.as_ref().and_then(|id| self.snapshots.get(id)) else {
            return Err(Code::StepUnsaved.because(format!(
                "step {number} of sandbox {id} (command {command}) is unsaved, so the state before \
                 it cannot be restored; undo more steps or fewer"
            )));
        };
        // Commands that overlap may share a snapshot, which then lacks all of them.
        let step = snapshot.step.min(earliest.parent);
        Ok(UndoTarget { snapshot, steps, latest: latest.clone(), step })
    }

    /// Finds an undo's target, and the worker that has room for it if one does.
    fn plan_undo(
        &self,
        sandbox: &Sandbox,
        options: &UndoOptions,
    ) -> Result<(UndoTarget, Option<String>)> {
        let target = self.undo_target(sandbox, options.steps)?;
        let (size, class) = (target.snapshot.size(), class(&target.snapshot.images));
        self.check_growth(sandbox, size)?;
        let placement = sandbox.placement();
        let mut workers = placement.map(|it| &it.worker).into_iter().chain(&options.worker);
        let worker = workers.find(|it| self.check_capacity([*it], size, class, placement).is_ok());
        let worker = worker.cloned();
        Ok((target, worker))
    }
}

impl Transaction<'_> {
    pub(super) fn undo(&mut self, Undo { sandbox, capture_ids, options }: Undo) -> ApplyResult {
        let sandbox = self.without_operation(&sandbox)?;
        if sandbox.placement().is_some() {
            return self.capture(sandbox, capture_ids, Purpose::Undo(options));
        }
        let (target, worker) = self.ledger.plan_undo(&sandbox, &options)?;
        let (worker, present) = (worker.ok_or(Refusal::Outdated)?, already_saved(&sandbox));
        self.go_back(sandbox, (capture_ids.snapshot, present), target, worker, self.caller.clone());
        self.pending()
    }

    /// Continues an undo after its upload.
    pub(super) fn finish_undo(
        &mut self,
        mut sandbox: Sandbox,
        (id, present): (String, Captured),
        options: &UndoOptions,
        caller: &Caller,
    ) {
        let refusal = match self.ledger.plan_undo(&sandbox, options) {
            Ok((target, Some(worker))) => {
                return self.go_back(sandbox, (id, present), target, worker, caller.clone());
            }
            Ok((_, None)) => capacity_was_taken(&sandbox),
            Err(error) => error,
        };
        self.advance_head(&mut sandbox, present);
        self.answer(caller, Err(refusal));
    }

    fn go_back(
        &mut self,
        mut sandbox: Sandbox,
        (id, present): (String, Captured),
        UndoTarget { snapshot, steps, mut latest, step }: UndoTarget,
        worker: String,
        caller: Caller,
    ) {
        let options = SnapshotOptions::default();
        self.record_snapshot(&mut sandbox, id.clone(), Kind::Step, options, present);
        let earlier = &mut latest.earlier_undo_snapshots;
        earlier.extend(latest.info.undo_snapshot.replace(id.clone()));
        earlier.drain(..earlier.len().saturating_sub(UNDOS_KEPT_PER_STEP - 1));
        self.put_step(&latest);
        sandbox.last_undo = Some(cluster::Undo { snapshot: id, steps, at_unix_ms: self.now_ms });

        // From here on the undo has happened. If the start fails, the scheduler tries it again and
        // the call still succeeds, since a client that repeated it would undo more.
        let caller = Caller { committed_undo: Some(sandbox.id.clone()), ..caller };
        let start =
            Start { reschedule: Some(PendingReschedule::default()), ..Cause::Rollback.into() };
        self.start_from(sandbox, &Snapshot { step, ..snapshot }, worker, start, caller);
    }
}
