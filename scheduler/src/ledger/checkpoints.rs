//! When a sandbox is checkpointed, and what its record shows when that keeps failing.
//!
//! Only a worker can tell whether a sandbox has changed, so the worker reports when a checkpoint is
//! due. A placement whose worker has not said that it does so is checkpointed by the clock.

use coppice_proto::cluster::{Empty, Reason, State};

use super::{ApplyResult, Index, Ledger, Transaction, rows::after};
use crate::stored::{Checkpoint, Placement, Sandbox, capture::Purpose};

/// One or two failures are an ordinary hiccup of the store, and are retried within seconds.
const FAILURES_TO_REPORT: u32 = 3;

impl Ledger {
    pub fn failing_checkpoints(&self) -> u64 {
        self.sandboxes.keys_from(Index::CheckpointsFailing, 0).count() as u64
    }
}

impl Sandbox {
    pub(super) fn checkpoint_error(&self) -> Option<&Reason> {
        self.placement()?.checkpoint_error.as_ref()
    }

    pub(super) fn next_checkpoint_ms(&self) -> Option<u64> {
        let (placement, interval_s) = (self.placement()?, self.settings.lifetime.checkpoint_s?);
        match self.state() {
            State::Running | State::Paused if placement.checkpoint_due() => Some(0),
            State::Running if !placement.tracks_changes() => {
                Some(after(placement.saved_ms, interval_s))
            }
            _ => None,
        }
    }
}

impl Placement {
    /// Call this after incrementing `failures`.
    pub(super) fn note_failed_checkpoint(&mut self, error: &Reason) {
        if self.failures >= FAILURES_TO_REPORT {
            self.checkpoint_error = Some(error.clone());
        }
    }

    /// Call this once the sandbox is saved, or when its checkpoints are turned off.
    pub(super) fn clear_checkpoint(&mut self) {
        (self.checkpoint_due, self.checkpoint_error) = (None, None);
    }
}

impl Transaction<'_> {
    pub(super) fn checkpoint(&mut self, checkpoint: Checkpoint) -> ApplyResult {
        let sandbox = self.without_operation(&checkpoint.sandbox)?;
        if sandbox.is_saved() {
            return self.done(&sandbox);
        }
        self.capture(sandbox, checkpoint.capture_ids, Purpose::Read(Empty {}))
    }

    /// The migration to format 4. Earlier formats did not record whether a sandbox had asked for
    /// no checkpoints or had said nothing, so all of them get the safe choice.
    pub(super) fn enable_checkpoints(&mut self, interval_s: u32) {
        for mut sandbox in self.ledger.sandboxes.iter_frozen() {
            if sandbox.state() == State::Deleted || sandbox.settings.lifetime.checkpoint_s.is_some()
            {
                continue;
            }
            sandbox.settings.lifetime.checkpoint_s = Some(interval_s);
            // Most are overdue at once, so their first checkpoints are spread over one interval.
            let delay_ms = sandbox.serial.wrapping_mul(7919) % after(0, interval_s).max(1);
            if let Some(placement) = sandbox.placement_mut() {
                placement.retry_ms = placement.retry_ms.max(self.now_ms + delay_ms);
            }
            self.save(&mut sandbox);
        }
    }
}
