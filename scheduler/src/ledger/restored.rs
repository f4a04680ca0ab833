//! Reconciles a ledger restored from a backup with a fleet that may have kept running since.
//!
//! A VM's unsaved changes are relative to its last snapshot, so they are usable only if the backup
//! has that same snapshot. Each placement is therefore *unconfirmed* until its worker says whether
//! it does.
//!
//! Most VMs have taken a snapshot since the backup, and some were created after it. So each
//! assignment carries a signed copy of the sandbox's row, which the worker keeps and offers back.
//! The ledger *reclaims* the sandbox from that copy, unless it knows a later state.

use std::cmp::Ordering;

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    cluster::{ReasonCode, State, fate::Outcome as Fate},
};

use super::{Effects, Index, Ledger, Transaction};
use crate::stored::{
    Caller, Operation, PlacementRecord, RestorePoint, Sandbox, Secret, Tenant, Volume, Webhook,
    sandbox::Phase, start::Cause,
};

pub enum Sealed<'a> {
    DataKey,
    EgressRoot,
    Secret(&'a Secret),
    Webhook(&'a Webhook),
}

/// The incarnation takes the top 16 bits, as it does in an epoch.
pub(super) const INCARNATION_SHIFT: u32 = 48;

impl Ledger {
    pub fn incarnation(&self) -> u32 {
        self.header.cluster.as_ref().map_or(0, |cluster| cluster.incarnation)
    }

    /// Starts a new incarnation. Its epochs, route versions, operation ids, event ids and serial
    /// numbers are higher than any that were issued after the backup.
    pub fn start_incarnation(&mut self, incarnation: u16, now_ms: u64) {
        let header = &mut self.header;
        header.cluster.get_or_insert_default().incarnation = incarnation.into();
        header.restored_from =
            Some(RestorePoint { revision: header.revision, serial: header.serial });
        header.revision = u64::from(incarnation) << INCARNATION_SHIFT;
        header.serial = header.revision;
        header.collection_held = Some(true);
        self.event_outbox.start_incarnation(self.header.revision);
        self.usage_outbox.start_incarnation(self.header.revision);
        let workers = Vec::from_iter(self.hosts.keys().cloned());
        let mut txn = self.offline_transaction(now_ms);
        // A worker may know a later revision than the backup does, and takes no lower one.
        for mut volume in txn.ledger.volumes.iter_frozen() {
            txn.put_volume(&mut volume);
        }
        // Any of those VMs may have run since the backup.
        workers.iter().for_each(|worker| txn.end_standbys_on(worker));
        for sandbox in
            txn.ledger.sandboxes.iter_frozen().filter(|it| it.state() == State::Suspended)
        {
            txn.keep_suspended(sandbox);
        }
        for id in txn.ledger.placed() {
            txn.mark_unconfirmed(txn.ledger.sandboxes.get(id.as_str()).unwrap_or_default());
        }
        txn.commit_events();
    }

    /// Gives a backup's ledger a later state of a volume, and returns whether that differs. Call it
    /// before [`Self::start_incarnation`]. `tenant` is used only if the ledger lacks it.
    pub fn recover_volume(
        &mut self,
        mut volume: Volume,
        tenant: &Tenant,
        backup_id: &str,
        now_ms: u64,
    ) -> bool {
        let mut txn = self.offline_transaction(now_ms);
        if !txn.ledger.tenants.contains(&tenant.id) {
            txn.ledger.tenants.put(tenant);
            txn.mark_keys_changed();
        }
        match txn.ledger.volumes.get(&volume.info.id) {
            Some(known) if known.root == volume.root => return false,
            Some(mut known) => {
                if txn.ledger.volume_version(&known.info.id, backup_id).is_err() {
                    txn.put_version(&known, backup_id.to_owned());
                }
                known.root = volume.root;
                volume = known;
            }
            None => {
                let name = Index::Name { tenant: &tenant.id, name: volume.info.name() };
                // Whichever volume has the name was deleted before this one was made.
                for mut deleted in Vec::from_iter(txn.ledger.volumes.find(name)) {
                    deleted.info.name = None;
                    txn.put_volume(&mut deleted);
                }
                volume.serial = txn.next_serial();
            }
        }
        txn.put_volume(&mut volume);
        true
    }

    /// A transaction with no caller, for a ledger that no scheduler is running yet.
    pub(super) fn offline_transaction(&mut self, now_ms: u64) -> Transaction<'_> {
        let (tenant, caller, effects) = (String::new(), Caller::default(), Effects::default());
        Transaction { ledger: self, now_ms, tenant, caller, effects, cancel_move: false }
    }

    /// Puts every value that the cluster key has sealed through `reseal`.
    pub fn reseal(&mut self, reseal: impl Fn(Sealed, &[u8]) -> Result<Bytes>) -> Result<()> {
        if let Some(cluster) = &mut self.header.cluster {
            cluster.platform_key = reseal(Sealed::DataKey, &cluster.platform_key)?;
        }
        if let Some(root) = &mut self.header.egress_root {
            root.key = reseal(Sealed::EgressRoot, &root.key)?;
        }
        for tenant in self.tenants.iter_frozen() {
            self.tenants
                .put(&Tenant { data_key: reseal(Sealed::DataKey, &tenant.data_key)?, ..tenant });
        }
        for secret in self.secrets.iter_frozen() {
            let value = reseal(Sealed::Secret(&secret), &secret.value)?;
            self.secrets.put(&Secret { value, ..secret });
        }
        for webhook in self.webhooks.iter_frozen() {
            let secret = reseal(Sealed::Webhook(&webhook), &webhook.secret)?;
            self.webhooks.put(&Webhook { secret, ..webhook });
        }
        Ok(())
    }

    /// Whether a worker may yet offer a VM of this sandbox that is newer than its saved state.
    pub fn may_be_reclaimed(&self, sandbox: &Sandbox) -> bool {
        // A restore clears pending reschedules, so a sandbox that has one has been placed since the
        // restore.
        self.header.collection_held()
            && self.predates_restore(sandbox.epoch)
            && sandbox.reschedule.is_none()
    }

    pub(super) fn predates_restore(&self, epoch_or_revision: u64) -> bool {
        epoch_or_revision >> INCARNATION_SHIFT < self.incarnation().into()
    }

    /// Checks that a worker's record is the latest known state of its sandbox.
    pub fn check_reclaim(
        &self,
        PlacementRecord { sandbox, tenant }: &PlacementRecord,
    ) -> Result<()> {
        let refuse = |why: &str| {
            Err(Code::StaleEpoch.because(format!("sandbox {} is not reclaimed: {why}", sandbox.id)))
        };
        let Some(backup) = self.header.restored_from.filter(|_| self.header.collection_held())
        else {
            return refuse("collection may have deleted what the backup did not know of");
        };
        if !self.predates_restore(sandbox.version) || sandbox.version <= backup.revision {
            return refuse("its record is not from the time between the backup and the restore");
        }
        if self.tenants.get(&tenant.id).is_some_and(|known| known.data_key != tenant.data_key) {
            return refuse("its tenant has been made anew, with another key");
        }
        let Some(known) = self.sandboxes.get(&sandbox.id) else {
            return if sandbox.serial > backup.serial { Ok(()) } else { refuse("it was deleted") };
        };
        let was_suspended_by_restore = known.placement().is_none()
            && known.reason.as_ref().is_some_and(|reason| reason.is(ReasonCode::Restored));
        if known.state() == State::Deleted && !was_suspended_by_restore {
            return refuse("it was deleted");
        }
        match sandbox.epoch.cmp(&known.epoch) {
            Ordering::Greater => Ok(()),
            Ordering::Equal if was_suspended_by_restore || known.is_unconfirmed() => Ok(()),
            Ordering::Equal | Ordering::Less => refuse("the record has a later state of it"),
        }
    }

    /// Whether every placement on a worker is still unconfirmed.
    pub(super) fn has_only_unconfirmed(&self, worker: &str) -> bool {
        self.sandboxes.find(Index::Worker(worker)).all(|sandbox| sandbox.is_unconfirmed())
    }
}

impl Sandbox {
    pub(super) fn is_unconfirmed(&self) -> bool {
        self.placement().is_some_and(|placement| placement.unconfirmed_in.is_some())
    }
}

impl Transaction<'_> {
    /// Ends the hold on garbage collection, and with it all reclaiming.
    pub(super) fn release_collection(&mut self) {
        self.ledger.header.collection_held = None;
        self.ledger.header.unmatched_token_generations.clear();
        self.ledger.header.restored_usage = None;
    }

    /// Since the backup, the user may have used the sandbox, deleted it, or closed its ports. So
    /// its retention restarts, and only an explicit resume starts it again.
    fn keep_suspended(&mut self, mut sandbox: Sandbox) {
        if sandbox.timer().is_some() || sandbox.reschedule.is_some() || sandbox.wakeable {
            sandbox.phase = Some(Phase::SuspendedMs(self.now_ms));
            (sandbox.reschedule, sandbox.expires_ms, sandbox.wakeable) = (None, None, false);
            self.save(&mut sandbox);
        }
    }

    /// Marks a placement unconfirmed. Its operation is failed, since the worker may already have
    /// reported it.
    fn mark_unconfirmed(&mut self, mut sandbox: Sandbox) {
        if sandbox.is_saving_last_disk() {
            return self.keep_last_disk(&mut sandbox, None);
        }
        let host = sandbox.worker().and_then(|worker| self.ledger.hosts.get(worker));
        let can_confirm = host.is_some_and(|host| host.worker.info.confirms_placements);
        if sandbox.operation().is_some_and(Operation::is_start) || !can_confirm {
            return self.suspend_unconfirmed(sandbox);
        }
        let Some(placement) = sandbox.placement_mut() else { return };
        placement.unconfirmed_in = Some(self.ledger.incarnation());
        // It may have run since the backup.
        placement.saved_at_rest = None;
        let interrupted = placement.operation.take();
        self.save(&mut sandbox);
        if let Some(Operation { caller, .. }) = interrupted {
            self.answer(&caller, Err(Code::Unavailable.because("a backup was restored")));
        }
    }

    /// Restores a sandbox's row from its worker's record.
    pub(super) fn reclaim(&mut self, record: PlacementRecord) -> Result<()> {
        self.ledger.check_reclaim(&record)?;
        let PlacementRecord { mut sandbox, tenant } = record;
        if !self.ledger.tenants.contains(&tenant.id) {
            self.ledger.tenants.put(&tenant);
            self.mark_keys_changed();
        }
        let known = self.ledger.sandboxes.get(&sandbox.id);
        if let Some(interrupted) = known.as_ref().and_then(Sandbox::operation) {
            let error = Code::Unavailable.because("a later VM of the sandbox was found");
            self.answer(&interrupted.caller, Err(error));
        }
        sandbox.serial = known.as_ref().map_or_else(|| self.next_serial(), |known| known.serial);
        let known = known.unwrap_or_default();
        sandbox.revoke_tokens_before(known.token_generation());
        if let Some(&generation) = self.ledger.header.unmatched_token_generations.get(&sandbox.id) {
            sandbox.revoke_tokens_before(generation);
        }
        self.reclaim_steps(&mut sandbox, &known);
        self.reclaim_usage(&mut sandbox, &known);
        // The snapshots that were taken after the backup are not on record.
        let exists = |snapshot: &String| self.ledger.snapshots.contains(snapshot);
        sandbox.parent = sandbox.parent.filter(exists).or(known.parent.filter(exists));
        sandbox.branched_from = sandbox.branched_from.filter(exists);
        if !sandbox.is_saving_last_disk() {
            self.reclaim_name(&mut sandbox);
            sandbox.restart_ttl(self.now_ms);
            sandbox.shorten_timers(self.ledger.maxima(&tenant.id), self.now_ms);
        }
        if let Some(start) = sandbox.operation().and_then(Operation::start) {
            // No request has reached that VM, so starting again from its head loses nothing.
            let reschedule = start.reschedule.clone().unwrap_or_default();
            let reschedule = (start.cause() != Cause::Reboot).then_some(reschedule);
            self.end_placement(&mut sandbox, reschedule);
        } else if let Some(placement) = sandbox.placement_mut() {
            (placement.operation, placement.unconfirmed_in) = (None, None);
            placement.saved_at_rest = None;
            placement.access_revision = Some(self.ledger.header.revision);
        }
        self.save(&mut sandbox);
        self.expire_steps(&sandbox);
        Ok(())
    }

    /// A name goes to whichever sandbox took it last.
    fn reclaim_name(&mut self, sandbox: &mut Sandbox) {
        let (tenant, Some(name)) = (&sandbox.tenant, &sandbox.settings.name) else { return };
        let holder = self.ledger.sandboxes.find(Index::Name { tenant, name }).next();
        let Some(mut holder) = holder.filter(|holder| holder.id != sandbox.id) else { return };
        if holder.serial > self.ledger.header.restored_from.unwrap_or_default().serial {
            sandbox.settings.name = None;
        } else {
            holder.settings.name = None;
            self.save(&mut holder);
        }
    }

    /// Leaves a sandbox suspended at its last snapshot. It is not restarted automatically, since
    /// its user may have deleted it after the backup.
    pub(super) fn suspend_unconfirmed(&mut self, mut sandbox: Sandbox) {
        let reason =
            ReasonCode::Restored.because("the cluster was restored from a backup, without its VM");
        if sandbox.outcome_if_lost() == Fate::Lost || self.ledger.deletes_on_loss(&sandbox) {
            return self.delete_sandbox(&mut sandbox, reason);
        }
        if let Some(interrupted) = sandbox.operation() {
            self.answer(&interrupted.caller, Err(Code::Unavailable.because(&reason.message)));
        }
        self.note_recovery(&mut sandbox, &reason);
        self.mark_suspended(&mut sandbox);
        sandbox.generation += 1;
        (sandbox.wakeable, sandbox.reason) = (false, Some(reason));
        self.save(&mut sandbox);
    }
}
