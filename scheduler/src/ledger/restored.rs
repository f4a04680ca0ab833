//! A ledger that comes back from a backup, into a fleet that may have gone on without it.
//!
//! A VM's unsaved changes are relative to its last snapshot, so they are of use only if the backup
//! knows that very snapshot. Each placement is therefore *doubted* until its worker has compared it
//! with the last orders that it had.

use coppice_proto::{
    Code,
    cluster::{Reason, fate::Outcome as Fate},
};

use super::{Effects, Index, Ledger, Step};
use crate::stored::{Caller, Sandbox};

/// As in an epoch.
const INCARNATION_SHIFT: u32 = 48;

impl Ledger {
    pub fn incarnation(&self) -> u32 {
        self.header.cluster.as_ref().map_or(0, |cluster| cluster.incarnation)
    }

    /// Makes it outrank all that its lost future handed out: epochs, routes, operations and events.
    pub fn reincarnate(&mut self, incarnation: u16, now_ms: u64) {
        let header = &mut self.header;
        header.cluster.get_or_insert_default().incarnation = incarnation.into();
        header.revision = u64::from(incarnation) << INCARNATION_SHIFT;
        header.collection_held = Some(true);
        let (tenant, caller, effects) = (String::new(), Caller::default(), Effects::default());
        let mut step = Step { ledger: self, now_ms, tenant, caller, effects, stays: false };
        for id in step.ledger.placed() {
            let mut sandbox = step.ledger.sandboxes.get(&id).unwrap_or_default();
            match sandbox.placement_mut() {
                Some(placement) if placement.operation.is_none() => {
                    placement.doubted_in = Some(incarnation.into());
                    step.save(&mut sandbox);
                }
                Some(_) => step.disown(sandbox),
                None => {}
            }
        }
    }

    /// Whether a worker holds nothing that it has vouched for, or been given, since a restore.
    pub(super) fn doubts_all_of(&self, worker: &str) -> bool {
        self.sandboxes.find(Index::Worker(worker)).all(|sandbox| sandbox.is_doubted())
    }
}

impl Sandbox {
    pub(super) fn is_doubted(&self) -> bool {
        self.placement().is_some_and(|placement| placement.doubted_in.is_some())
    }
}

impl Step<'_> {
    /// Leaves a sandbox suspended at its last snapshot. Nothing starts it unasked, since its user
    /// may well have finished with it after the backup.
    pub(super) fn disown(&mut self, mut sandbox: Sandbox) {
        let reason =
            Reason::new("restored", "the cluster was restored from a backup, without its VM");
        if sandbox.fate_if_lost() == Fate::Lost {
            return self.bury(&mut sandbox, reason);
        }
        if let Some(interrupted) = sandbox.operation() {
            self.answer(&interrupted.caller, Err(Code::Unavailable.because(&reason.message)));
        }
        self.vacate(&mut sandbox);
        sandbox.generation += 1;
        (sandbox.wakeable, sandbox.reason) = (false, Some(reason));
        self.save(&mut sandbox);
    }
}
