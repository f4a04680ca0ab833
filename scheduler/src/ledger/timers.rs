//! What happens when time passes.

use coppice_proto::cluster::{Empty, ReasonCode};

use super::{Ledger, Step, rows::Alarm};
use crate::stored::{Mint, Sandbox, Suspension, Tick, capture::Purpose, suspension::Cause};

/// The rows of each table that one tick drops. The rest stay due, and get the next tick.
const SWEEP: usize = 1024;

impl Ledger {
    /// When a tick will next have something to do.
    pub fn next_due(&self) -> Option<u64> {
        let Self { sandboxes, snapshots, uploads, receipts, pieces, .. } = self;
        [sandboxes.next_due(), snapshots.next_due(), uploads.next_due(), receipts.next_due()]
            .into_iter()
            .chain([pieces.next_due()])
            .flatten()
            .min()
    }
}

impl Step<'_> {
    pub(super) fn tick(&mut self, tick: Tick) {
        for (id, mint) in tick.sandboxes {
            if let Some(sandbox) = self.ledger.sandboxes.get(&id) {
                self.ring(sandbox, mint);
            }
        }
        for id in self.ledger.snapshots.due(self.now_ms, SWEEP) {
            self.remove_snapshot(&id);
        }
        for id in self.ledger.uploads.due(self.now_ms, SWEEP) {
            self.ledger.uploads.remove(&id);
        }
        for key in self.ledger.pieces.due(self.now_ms, SWEEP) {
            self.ledger.pieces.remove(&key);
        }
        for key in self.ledger.receipts.due(self.now_ms, SWEEP) {
            self.ledger.remove_receipt(&key);
        }
    }

    fn ring(&mut self, mut sandbox: Sandbox, mint: Mint) {
        let Some((_, alarm)) = sandbox.alarm().filter(|(at, _)| *at <= self.now_ms) else { return };
        match alarm {
            Alarm::Expire => self.bury(&mut sandbox, ReasonCode::Ttl.because("its ttl_s ran out")),
            Alarm::EndRetention => {
                let reason = ReasonCode::Retention.because("it was suspended for its retain_s");
                self.bury(&mut sandbox, reason);
            }
            Alarm::Forget => _ = self.ledger.sandboxes.remove(&sandbox.id),
            Alarm::Checkpoint => _ = self.capture(sandbox, mint, Purpose::Checkpoint(Empty {})),
            Alarm::Suspend(cause) => {
                let drops = cause == Cause::Ttl && sandbox.settings.lifetime.drop_memory_on_ttl;
                let suspension = Suspension { drop_memory: drops.then_some(true), ..cause.into() };
                _ = self.capture(sandbox, mint, Purpose::Suspend(suspension));
            }
        }
    }
}
