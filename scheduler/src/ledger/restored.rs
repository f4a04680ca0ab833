//! A ledger that comes back from a backup, into a fleet that may have gone on without it.
//!
//! A VM's unsaved changes are relative to its last snapshot, so they are of use only if the backup
//! knows that very snapshot. Each placement is therefore *doubted* until its worker has said
//! whether that is so.

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    cluster::{Reason, fate::Outcome as Fate},
};

use super::{Effects, Index, Ledger, Step};
use crate::stored::{Caller, Operation, Sandbox, Secret, Tenant};

pub enum Sealed<'a> {
    DataKey,
    EgressRoot,
    Secret(&'a Secret),
}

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
            step.doubt(step.ledger.sandboxes.get(&id).unwrap_or_default());
        }
    }

    /// Puts every value that the cluster key has sealed through `reseal`.
    pub fn reseal(&mut self, reseal: impl Fn(Sealed, &[u8]) -> Result<Bytes>) -> Result<()> {
        if let Some(cluster) = &mut self.header.cluster {
            cluster.platform_key = reseal(Sealed::DataKey, &cluster.platform_key)?;
        }
        if let Some(root) = &mut self.header.egress_root {
            root.key = reseal(Sealed::EgressRoot, &root.key)?;
        }
        for tenant in self.tenants.detach() {
            self.tenants
                .put(&Tenant { data_key: reseal(Sealed::DataKey, &tenant.data_key)?, ..tenant });
        }
        for secret in self.secrets.detach() {
            let value = reseal(Sealed::Secret(&secret), &secret.value)?;
            self.secrets.put(&Secret { value, ..secret });
        }
        Ok(())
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
    /// An operation under way is failed, since its report may have been given already.
    fn doubt(&mut self, mut sandbox: Sandbox) {
        if sandbox.operation().is_some_and(Operation::is_start) {
            return self.disown(sandbox);
        }
        let Some(placement) = sandbox.placement_mut() else { return };
        placement.doubted_in = Some(self.ledger.incarnation());
        let interrupted = placement.operation.take();
        self.save(&mut sandbox);
        if let Some(Operation { caller, .. }) = interrupted {
            self.answer(&caller, Err(Code::Unavailable.because("a backup was restored")));
        }
    }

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
