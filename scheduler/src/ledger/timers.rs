//! Fires the timers that are due at a `Tick`.

use coppice_proto::cluster::{Empty, ReasonCode};

use super::{Ledger, Transaction, rows::Timer};
use crate::stored::{CaptureIds, Sandbox, Suspension, Tick, capture::Purpose, suspension::Cause};

/// The most rows of each table that one tick removes. The rest stay due for the next tick.
const MAX_EXPIRED_PER_TICK: usize = 1024;

impl Ledger {
    /// When a tick will next have something to do.
    pub fn next_due(&self) -> Option<u64> {
        let Self { sandboxes, snapshots, uploads, receipts, artifacts, .. } = self;
        [sandboxes.next_due(), snapshots.next_due(), uploads.next_due(), receipts.next_due()]
            .into_iter()
            .chain([artifacts.next_due()])
            .flatten()
            .min()
    }
}

impl Transaction<'_> {
    pub(super) fn tick(&mut self, tick: Tick) {
        for (id, capture_ids) in tick.sandboxes {
            if let Some(sandbox) = self.ledger.sandboxes.get(&id) {
                self.fire_timer(sandbox, capture_ids);
            }
        }
        for id in self.ledger.snapshots.due(self.now_ms, MAX_EXPIRED_PER_TICK) {
            self.remove_snapshot(&id);
        }
        for id in self.ledger.uploads.due(self.now_ms, MAX_EXPIRED_PER_TICK) {
            self.ledger.uploads.remove(&id);
        }
        for key in self.ledger.artifacts.due(self.now_ms, MAX_EXPIRED_PER_TICK) {
            self.ledger.artifacts.remove(&key);
        }
        for key in self.ledger.receipts.due(self.now_ms, MAX_EXPIRED_PER_TICK) {
            self.ledger.remove_receipt(&key);
        }
    }

    fn fire_timer(&mut self, mut sandbox: Sandbox, capture_ids: CaptureIds) {
        let Some((_, timer)) = sandbox.timer().filter(|(at, _)| *at <= self.now_ms) else { return };
        match timer {
            Timer::Expire => {
                self.delete_sandbox(&mut sandbox, ReasonCode::Ttl.because("its ttl_s ran out"))
            }
            Timer::EndRetention => {
                let reason = ReasonCode::Retention.because("it was suspended for its retain_s");
                self.delete_sandbox(&mut sandbox, reason);
            }
            Timer::CaptureLastDisk => {
                _ = self.capture(sandbox, capture_ids, Purpose::Last(Empty {}))
            }
            Timer::AbandonLastCapture => self.keep_last_disk(&mut sandbox, None),
            Timer::EndHistory => self.drop_data(&mut sandbox),
            Timer::Forget => _ = self.ledger.sandboxes.remove(&sandbox.id),
            Timer::Checkpoint => {
                _ = self.capture(sandbox, capture_ids, Purpose::Checkpoint(Empty {}))
            }
            Timer::Suspend(cause) => {
                let drops = cause == Cause::Ttl && sandbox.settings.lifetime.drop_memory_on_ttl;
                let suspension = Suspension { drop_memory: drops.then_some(true), ..cause.into() };
                _ = self.capture(sandbox, capture_ids, Purpose::Suspend(suspension));
            }
        }
    }
}
