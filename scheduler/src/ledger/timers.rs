//! Fires the timers that are due at a `Tick`, and tells clients of a suspended sandbox's.

use coppice_proto::cluster::{Empty, ReasonCode};

use super::{Ledger, Transaction, rows::Timer};
use crate::stored::{
    CaptureIds, Sandbox, Suspension, Tick, capture::Purpose, sandbox::Phase, suspension::Cause,
};

/// The most rows of each table that one tick removes. The rest stay due for the next tick.
const MAX_EXPIRED_PER_TICK: usize = 1024;

impl Ledger {
    /// When a tick will next have something to do.
    pub fn next_due(&self) -> Option<u64> {
        let Self { sandboxes, snapshots, uploads, receipts, artifacts, .. } = self;
        [sandboxes.next_due(), snapshots.next_due(), uploads.next_due(), receipts.next_due()]
            .into_iter()
            .chain([artifacts.next_due(), self.keys.next_due(), self.tenants.next_due()])
            .flatten()
            .min()
    }
}

impl Sandbox {
    /// When `retain_s` deletes a suspended sandbox.
    pub(super) fn retained_until_ms(&self) -> Option<u64> {
        self.timer().filter(|(_, timer)| *timer == Timer::EndRetention).map(|(at, _)| at)
    }

    /// Since when a suspended sandbox has been idle, as far as its record shows. One that waits to be
    /// rescheduled is not idle.
    pub(super) fn idle_since_ms(&self) -> Option<u64> {
        let (Some(Phase::SuspendedMs(since_ms)), None) = (&self.phase, &self.reschedule) else {
            return None;
        };
        let was_idle = self.reason.as_ref().is_some_and(|reason| reason.is(ReasonCode::Idle));
        let idle_s = self.settings.lifetime.idle_suspend_s.filter(|_| was_idle).unwrap_or(0);
        // A restore or a new maximum restarts the retention, but leaves the time of the last save.
        let saved_ms = self.last_checkpoint_ms.unwrap_or(*since_ms);
        Some(saved_ms.saturating_sub(u64::from(idle_s) * 1000).max(self.created_ms))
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
            self.expire_snapshot(&id);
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
        self.remove_ended_keys();
        self.continue_with_new_maxima();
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
            Timer::Forget => self.forget_sandbox(&sandbox),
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
