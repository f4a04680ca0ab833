//! Standby VMs: the paused VM that a worker keeps of a suspended sandbox.
//!
//! ```text
//! placed ── a suspend commits ─► suspended, with a standby ── a resume there ─► placed
//!                                    │ anything else
//!                                    └─► no standby
//! ```
//!
//! A standby VM goes on reading the images that it was first restored from, which may be many
//! snapshots old. So its record names them, and they are roots for collection wherever that record
//! is: on the suspended sandbox, and then on the placement that claims it.
//!
//! Only the commit of a suspend makes a record, and a worker runs a standby VM only for a start
//! that carries one. So a VM that runs again has had its images kept without a gap. Dropping a
//! record is always safe, and costs one restore.

use coppice_proto::cluster::{Images, sandbox_report::Finished};

use super::{Index, Ledger, Transaction};
use crate::stored::{
    Operation, Placement, Sandbox, Standby, capture::Purpose, suspension::Cause, worker::AdminState,
};

impl Ledger {
    /// The standby that is left when `finished` ends the placement's operation.
    pub(super) fn standby_after(
        &self,
        placement: &Placement,
        epoch: u64,
        finished: &Finished,
    ) -> Option<Standby> {
        let capture = placement.operation.as_ref()?.capture()?;
        let Some(Purpose::Suspend(suspension)) = capture.purpose else { return None };
        let has_memory = finished.captured.as_ref()?.images.as_ref()?.machine.is_some();
        let is_kept = finished.offers_standby
            && self.has_format_4()
            && finished.error.is_none()
            && has_memory
            && !suspension.drop_memory()
            && matches!(suspension.cause(), Cause::Request | Cause::Idle)
            && self.hosts.get(&placement.worker)?.worker.admin_state() == AdminState::Serving;
        if !is_kept {
            return None;
        }
        let mapped = match finished.from_standby {
            true => placement.standby.as_ref()?.mapped.clone(),
            false => placement.mapped(),
        };
        Some(Standby { worker: placement.worker.clone(), epoch, mapped })
    }
}

impl Placement {
    /// The images that a VMM which this placement launched reads for as long as it lives.
    fn mapped(&self) -> Vec<Images> {
        [self.origin.clone()].into_iter().chain(self.template_root()).collect()
    }
}

impl Sandbox {
    /// The worker that keeps a standby VM of this suspended sandbox.
    pub fn standby_worker(&self) -> Option<&str> {
        Some(&self.standby.as_ref()?.worker)
    }

    /// The worker that has a VM or a disk of it.
    pub(super) fn holder(&self) -> Option<&str> {
        self.worker().or(self.standby_worker())
    }

    /// The epoch of the standby VM that its start may claim.
    pub fn claimed_standby(&self) -> Option<u64> {
        let starting = self.operation().is_some_and(Operation::is_start);
        Some(self.placement().filter(|_| starting)?.standby.as_ref()?.epoch)
    }

    /// The images that its standby VM reads, or its running VM if that was one.
    pub(super) fn standby_roots(&self) -> impl Iterator<Item = &Images> {
        let claimed = self.placement().and_then(|placement| placement.standby.as_ref());
        self.standby.iter().chain(claimed).flat_map(|standby| &standby.mapped)
    }
}

impl Transaction<'_> {
    pub(super) fn end_standby(&mut self, mut sandbox: Sandbox) {
        if sandbox.standby.take().is_some() {
            self.save(&mut sandbox);
        }
    }

    pub(super) fn end_standbys_on(&mut self, worker: &str) {
        let standbys: Vec<_> = self.ledger.sandboxes.find(Index::Standby(worker)).collect();
        standbys.into_iter().for_each(|sandbox| self.end_standby(sandbox));
    }
}
