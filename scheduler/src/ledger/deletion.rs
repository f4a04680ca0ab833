//! Deleting a sandbox, and what `history_s` keeps of it afterwards.
//!
//! ```text
//! with a VM ─► deleted, still placed ─► deleted, with its data ─► a tombstone ─► forgotten
//!   without one ────────────────────────────▲                          ▲
//!   without history_s ─────────────────────────────────────────────────┘
//! ```
//!
//! A sandbox is deleted by the first entry, which frees its name and its quota, so nothing can block
//! a delete. With `history_s` its placement stays for one last capture. Every way in which that can
//! end (success, failure, a lost worker, a timeout) leads to [`Transaction::keep_last_disk`], with
//! the latest disk that was saved.

use coppice_proto::{
    Code, Result, SnapshotId,
    cluster::{Captured, Images, Reason, ReasonCode, State, snapshot::Kind as SnapshotKind},
};

use super::{
    ApplyResult, Index, Ledger, Transaction,
    lifecycle::disk_of,
    lineage::already_saved,
    rows::{Timer, after},
};
use crate::stored::{
    Caller, Operation, Sandbox, SnapshotOptions, operation::Kind, sandbox::Phase, start::Cause,
};

const TOMBSTONE_MS: u64 = 3_600_000;
/// How long a deleted sandbox's worker has to save its last disk.
const LAST_CAPTURE_MS: u64 = 300_000;

impl Ledger {
    /// A tenant's sandbox that is live, or was deleted and still has its history.
    pub fn sandbox_with_history(&self, tenant: &str, id_or_name: &str) -> Result<Sandbox> {
        match self.sandbox(tenant, id_or_name)? {
            sandbox if sandbox.has_data() => Ok(sandbox),
            _ => self.live_sandbox(tenant, id_or_name),
        }
    }

    /// How many of a tenant's deleted sandboxes keep their history.
    pub fn kept_histories(&self, tenant: &str) -> usize {
        self.sandboxes.keys_from(Index::HistoryKept(tenant), 0).count()
    }
}

impl Sandbox {
    /// Whether it is deleted, and its steps, history and last disk are still kept.
    pub fn keeps_history(&self) -> bool {
        self.state() == State::Deleted && !self.head.disk.is_empty()
    }

    pub(super) fn has_data(&self) -> bool {
        self.state() != State::Deleted || self.keeps_history()
    }

    /// Whether it is deleted, and keeps its placement until its last disk is saved.
    pub fn is_saving_last_disk(&self) -> bool {
        self.deleted_while_placed_ms.is_some()
    }

    fn deleted_at_ms(&self) -> Option<u64> {
        match self.phase {
            Some(Phase::DeletedMs(at)) => Some(at),
            _ => self.deleted_while_placed_ms,
        }
    }

    pub(super) fn history_until_ms(&self) -> Option<u64> {
        let deleted_ms = self.deleted_at_ms().filter(|_| self.keeps_history())?;
        Some(after(deleted_ms, self.settings.lifetime.history_s.unwrap_or(0)))
    }

    /// The timer of a deleted sandbox.
    pub(super) fn deletion_timer(&self) -> Option<(u64, Timer)> {
        let deleted_ms = self.deleted_at_ms()?;
        let Some(until_ms) = self.history_until_ms() else {
            return Some((deleted_ms + TOMBSTONE_MS, Timer::Forget));
        };
        let deadline_ms = deleted_ms + LAST_CAPTURE_MS;
        Some(match self.placement().map(|placement| &placement.operation) {
            Some(None) => (0, Timer::CaptureLastDisk),
            Some(Some(_)) if deadline_ms < until_ms => (deadline_ms, Timer::AbandonLastCapture),
            _ => (until_ms, Timer::EndHistory),
        })
    }
}

impl Transaction<'_> {
    pub(super) fn delete(&mut self, id: &str) -> ApplyResult {
        let mut sandbox = self.ledger.sandbox(&self.tenant, id)?;
        if sandbox.state() != State::Deleted {
            let reason = ReasonCode::Requested.because("a client asked for it");
            self.delete_sandbox(&mut sandbox, reason);
        }
        self.done(&sandbox)
    }

    /// Deletes a sandbox whatever it is doing, and fails the call that was waiting for it.
    pub(super) fn delete_sandbox(&mut self, sandbox: &mut Sandbox, reason: Reason) {
        let interrupted = sandbox.operation().cloned();
        let message = format!("sandbox {} was deleted: {}", sandbox.id, reason.message);
        self.mark_deleted(sandbox, reason);
        match interrupted {
            Some(Operation { caller, kind: Some(Kind::Start(start)), .. })
                if start.cause() == Cause::Create =>
            {
                self.abort_group(&start.group, &caller, &Code::Conflict.because(message).into());
            }
            Some(Operation { caller, .. }) => {
                self.answer(&caller, Err(Code::NotFound.because(message)));
            }
            None => {}
        }
    }

    /// Deletes a group of new sandboxes, because one of them will never start.
    pub(super) fn abort_group(&mut self, group: &[String], caller: &Caller, reason: &Reason) {
        for id in group {
            let Some(mut member) = self.ledger.sandboxes.get(id) else { continue };
            match member.state() {
                State::Deleted => {}
                State::Starting => self.mark_deleted(&mut member, reason.clone()),
                _ => self.delete_sandbox(&mut member, reason.clone()),
            }
            self.discard_copies(&member);
        }
        self.answer(caller, Err(reason.clone().into()));
    }

    fn mark_deleted(&mut self, sandbox: &mut Sandbox, reason: Reason) {
        (sandbox.reason, sandbox.expires_ms) = (Some(reason), None);
        (sandbox.reschedule, sandbox.standby) = (None, None);
        let state = sandbox.state();
        if sandbox.settings.lifetime.history_s.is_none() || state == State::Starting {
            return self.drop_data(sandbox);
        }
        if sandbox.is_saved() || sandbox.is_unconfirmed() || state == State::Resuming {
            return self.keep_last_disk(sandbox, None);
        }
        sandbox.deleted_while_placed_ms = Some(self.now_ms);
        if let Some(placement) = sandbox.placement_mut() {
            // The guest may run until its last capture, and has no network meanwhile.
            placement.access_revision = Some(self.ledger.header.revision);
            // The worker finishes the operation that it has, though nobody waits for that any more.
            placement.operation.iter_mut().for_each(|it| it.caller = Caller::default());
        }
        self.save(sandbox);
    }

    /// Ends a deleted sandbox's placement, and keeps the disk of `last`, or else of its head. The
    /// disk is a snapshot too, so that a new sandbox can start from it.
    pub(super) fn keep_last_disk(&mut self, sandbox: &mut Sandbox, last: Option<Captured>) {
        // A reader must be told if the sandbox may have written more than this.
        let has_not_run =
            sandbox.is_saved() || sandbox.operation().is_some_and(Operation::is_start);
        let disk_synced = sandbox.disk_synced && has_not_run;
        let mut last = last.unwrap_or_else(|| Captured { disk_synced, ..already_saved(sandbox) });
        last.images = last.images.as_ref().map(disk_of);
        sandbox.last_worker = sandbox.worker().map(Into::into).or(sandbox.last_worker.take());
        sandbox.branched_from = None;
        self.enter_deleted_phase(sandbox);
        let seed = format!("{}\0{}", sandbox.id, self.ledger.header.revision);
        let id = SnapshotId::from_digest(blake3::hash(seed.as_bytes()).as_bytes()).into();
        self.record_snapshot(sandbox, id, SnapshotKind::Suspend, SnapshotOptions::default(), last);
    }

    pub(super) fn change_history_s(
        &mut self,
        mut sandbox: Sandbox,
        history_s: Option<u32>,
    ) -> ApplyResult {
        sandbox.settings.lifetime.history_s = history_s;
        if history_s.is_none() || sandbox.history_until_ms() <= Some(self.now_ms) {
            self.drop_data(&mut sandbox);
        } else {
            self.save(&mut sandbox);
        }
        self.done(&sandbox)
    }

    /// Leaves only a tombstone. The snapshots that a user or another sandbox holds stay.
    pub(super) fn drop_data(&mut self, sandbox: &mut Sandbox) {
        let whole = sandbox.clone();
        self.enter_deleted_phase(sandbox);
        (sandbox.head, sandbox.history, sandbox.base_disk) = (Images::default(), None, None);
        self.save(sandbox);
        self.expire_steps(sandbox);
        let taken = Index::TakenOf { tenant: &whole.tenant, sandbox: &whole.id };
        for snapshot in Vec::from_iter(self.ledger.snapshots.find(taken)) {
            let completed = snapshot.clone().completed_by(&whole);
            if completed != snapshot {
                self.ledger.snapshots.put(&completed);
            }
        }
    }

    fn enter_deleted_phase(&self, sandbox: &mut Sandbox) {
        sandbox.allow_last_commits(self.now_ms, &[]);
        sandbox.phase = Some(Phase::DeletedMs(sandbox.deleted_at_ms().unwrap_or(self.now_ms)));
        sandbox.deleted_while_placed_ms = None;
    }
}
