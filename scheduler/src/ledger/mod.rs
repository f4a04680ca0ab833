//! The state machine. It has no clock, no randomness and no I/O: an [`Entry`] goes in, and an
//! [`Outcome`] and [`Effects`] come out, the same on every member and in every replay.
//!
//! A command checks before it writes, so one that is refused changes nothing.

mod access;
mod api_keys;
mod artifacts;
mod authorize;
mod capacity;
mod checkpoints;
mod cow_map;
mod deletion;
mod encoded_row;
mod events;
mod fleet;
mod key;
mod lifecycle;
mod lineage;
mod metering;
mod mounts;
mod outbox;
mod query;
mod receipts;
mod reports;
mod restored;
mod revocations;
mod rows;
mod standby;
mod table;
mod template_memory;
mod templates;
mod tenant_settings;
mod tenants;
#[cfg(test)]
mod tests;
mod timeline;
mod timers;
mod undo;
mod uploads;
mod volumes;
mod webhooks;

use std::{collections::BTreeMap, io};

use bytes::Bytes;
use coppice_proto::{
    Epoch, Error, SandboxId,
    cluster::{Revocations, State},
};
use prost::Message;

pub use self::{
    api_keys::{KeyTable, key_id, no_such_key, with_id},
    authorize::View,
    capacity::{Host, Load, UnfitReason},
    encoded_row::EncodedRow,
    metering::{DAY_MS, HOUR_MS, UsageSinceBackup},
    mounts::{CommitCheck, volume_is_gone},
    outbox::{JournalSnapshot, Outbox},
    query::has_all,
    restored::Sealed,
    rows::{after, pool_key},
    table::{Index, Row, Table},
    tenants::Usage,
    uploads::{Holders, Roots},
    volumes::VolumeTable,
};
use self::{
    cow_map::CowMap,
    events::PendingEvents,
    receipts::{RECEIPT_MS, receipt_key},
};
use crate::stored::{
    Answer, Artifact, Build, Caller, Command, Condemned, Entry, Header, Pool, Receipt, Sandbox,
    Secret, Snapshot, Step, Template, Tenant, Upload, VolumeVersion, WarmMachine, Webhook, Worker,
    check_format,
};

#[derive(Debug, Default, PartialEq)]
pub struct Ledger {
    pub header: Header,
    pub tenants: Table<Tenant>,
    pub keys: KeyTable,
    workers: Table<Worker>,
    pub sandboxes: Table<Sandbox>,
    pub snapshots: Table<Snapshot>,
    pub templates: Table<Template>,
    pub warm: Table<WarmMachine>,
    pub uploads: Table<Upload>,
    pub condemned: Table<Condemned>,
    receipts: Table<Receipt>,
    pub secrets: Table<Secret>,
    pub pools: Table<Pool>,
    pub builds: Table<Build>,
    artifacts: Table<Artifact>,
    pub steps: Table<Step>,
    event_outbox: Outbox,
    usage_outbox: Outbox,
    /// The events that no gateway has yet written to the audit log.
    pub audit_outbox: Outbox,
    pub webhooks: Table<Webhook>,
    pub volumes: VolumeTable,
    pub volume_versions: Table<VolumeVersion>,

    // The remaining fields are derived from the tables, so that readers need not scan them.
    pub hosts: BTreeMap<String, Host>,
    /// How many sandboxes are in each state but deleted.
    pub state_counts: BTreeMap<State, u64>,
    /// Keyed by tenant.
    usage: BTreeMap<String, Usage>,
    /// Keyed by tenant.
    receipt_bytes: BTreeMap<String, usize>,
}

/// Names a call whose answer comes with a later entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Done(Box<Answer>),
    Pending(Ticket),
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// The leader planned from a state that has since changed, and should plan again.
    Outdated,
    Error(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

pub type ApplyResult = Result<Outcome, Refusal>;

/// The changes that an entry made, for the [`Feed`](crate::feed::Feed) to publish.
#[derive(Debug, Default)]
pub struct Effects {
    pub revision: u64,
    pub now_ms: u64,
    /// Sandboxes that changed, each with its workers before and after the change.
    pub changed: Vec<(SandboxId, Vec<String>)>,
    /// Sandboxes that left a worker, each with that worker and the epoch that it had there.
    pub pending_cleanups: Vec<(SandboxId, String, Epoch)>,
    pub transitions: Vec<Transition>,
    /// The tenants for which events were logged.
    pub event_tenants: Vec<String>,
    pub has_audit_events: bool,
    events: PendingEvents,
    pub answers: Vec<(Ticket, Result<Answer, Error>)>,
    pub keys_changed: bool,
    /// The digests of the API keys that were added or removed.
    pub changed_keys: Vec<Bytes>,
    /// The ids of the volumes that were made, changed or removed.
    pub changed_volumes: Vec<String>,
    /// The trees that were those volumes' heads before.
    pub replaced_roots: Vec<Bytes>,
    /// The complete list of revocations, if it changed.
    pub revocations: Option<Revocations>,
}

/// A change to a sandbox's state, generation or worker, or to whether its checkpoints fail.
#[derive(Clone, Debug)]
pub struct Transition {
    pub tenant: String,
    /// The encoded `cluster::Sandbox` after the change, without its environment and its policy.
    pub view: Bytes,
}

/// The whole ledger, encoded: the header, then each table, then each outbox, then the volumes and
/// their versions. After a release, a new section goes at the very end.
pub type Sections = Vec<Vec<EncodedRow>>;

impl Ledger {
    pub fn apply(&mut self, entry: Entry) -> (ApplyResult, Effects) {
        let Entry { now_ms, tenant, idempotency, traceparent, key, command } = entry;
        self.header.revision += 1;
        let ticket = self.header.revision;
        let effects = Effects { revision: ticket, now_ms, ..Effects::default() };
        let original =
            idempotency.as_ref().and_then(|claim| self.find_original_call(&tenant, claim));
        if let Some(first) = original {
            return (first.map_err(Refusal::Error), effects);
        }

        let receipt = idempotency.as_ref().map(|claim| receipt_key(&tenant, claim));
        let caller = Caller { ticket, receipt: receipt.clone(), traceparent, committed_undo: None };
        let mut txn =
            Transaction { ledger: self, now_ms, tenant, caller, effects, cancel_move: false };
        let verdict = command.map_or(Err(Refusal::Outdated), |command| {
            txn.authorize(key.as_deref(), &command)?;
            txn.run(command)
        });
        txn.commit_events();
        let effects = txn.effects;

        if let (Ok(outcome), Some((key, claim))) = (&verdict, receipt.zip(idempotency)) {
            let answer = match outcome {
                Outcome::Done(answer) => Some(Answer::clone(answer)),
                Outcome::Pending(_) => None,
            };
            let expires_ms = now_ms + RECEIPT_MS;
            self.put_receipt(&Receipt { key, digest: claim.digest, ticket, expires_ms, answer });
        }
        (verdict, effects)
    }

    pub fn dump(&self) -> Sections {
        self.freeze()()
    }

    /// Captures the current state cheaply. The returned closure builds the dump, and needs no lock.
    pub fn freeze(&self) -> impl FnOnce() -> Sections + Send + Sync + use<> {
        let header = vec![self.header.encode_to_vec().into()];
        let tables = [
            self.tenants.freeze(),
            self.keys.freeze(),
            self.workers.freeze(),
            self.sandboxes.freeze(),
            self.snapshots.freeze(),
            self.templates.freeze(),
            self.warm.freeze(),
            self.uploads.freeze(),
            self.condemned.freeze(),
            self.receipts.freeze(),
            self.secrets.freeze(),
            self.pools.freeze(),
            self.builds.freeze(),
            self.artifacts.freeze(),
            self.steps.freeze(),
            self.webhooks.freeze(),
        ];
        let outboxes =
            [&self.event_outbox, &self.usage_outbox, &self.audit_outbox].map(Clone::clone);
        let volumes = [self.volumes.freeze(), self.volume_versions.freeze()];
        || {
            let (tables, volumes) = (tables.map(CowMap::into_vec), volumes.map(CowMap::into_vec));
            let outboxes = outboxes.map(Outbox::into_rows);
            [header].into_iter().chain(tables).chain(outboxes).chain(volumes).collect()
        }
    }

    pub fn load(sections: Sections) -> io::Result<Self> {
        let mut sections = sections.into_iter();
        let mut next = || sections.next().unwrap_or_default();
        let header: Header = next().pop().map(|row| row.decode()).transpose()?.unwrap_or_default();
        header.cluster.iter().try_for_each(|cluster| check_format(cluster.version))?;
        let (tenants, keys, workers, sandboxes) = (next(), next(), next(), next());
        let mut ledger = Self {
            header,
            tenants: Table::load(tenants)?,
            keys: KeyTable::load(keys)?,
            snapshots: Table::load(next())?,
            templates: Table::load(next())?,
            warm: Table::load(next())?,
            uploads: Table::load(next())?,
            condemned: Table::load(next())?,
            receipts: Table::load(next())?,
            secrets: Table::load(next())?,
            pools: Table::load(next())?,
            builds: Table::load(next())?,
            artifacts: Table::load(next())?,
            steps: Table::load(next())?,
            webhooks: Table::load(next())?,
            event_outbox: Outbox::load(next())?,
            usage_outbox: Outbox::load(next())?,
            audit_outbox: Outbox::load(next())?,
            volumes: VolumeTable::load(next())?,
            volume_versions: Table::load(next())?,
            ..Self::default()
        };
        for worker in workers {
            ledger.put_worker(worker.decode()?);
        }
        for sandbox in sandboxes {
            ledger.put_sandbox(&sandbox.decode()?);
        }
        for snapshot in ledger.snapshots.iter_frozen() {
            ledger.move_usage(&snapshot.info.tenant, Usage::default(), snapshot.usage());
        }
        for receipt in ledger.receipts.iter_frozen() {
            ledger.count_receipt(None, Some(&receipt));
        }
        Ok(ledger)
    }

    /// Returns the row that was replaced, or the default if the sandbox is new.
    fn put_sandbox(&mut self, sandbox: &Sandbox) -> Sandbox {
        let parent = sandbox.parent.as_deref().and_then(|id| self.snapshots.encoded(id));
        let old = self.sandboxes.put_sharing(sandbox, parent).unwrap_or_default();
        self.update_totals(&old, sandbox);
        old
    }

    /// Updates the derived totals for a change to a sandbox.
    fn update_totals(&mut self, old: &Sandbox, new: &Sandbox) {
        self.move_load(old.placement(), new.placement());
        self.move_usage(&new.tenant, old.usage(), new.usage());
        if let Some(count) = self.state_counts.get_mut(&old.state()) {
            *count -= 1;
        }
        if new.state() != State::Deleted {
            *self.state_counts.entry(new.state()).or_default() += 1;
        }
        self.state_counts.retain(|_, count| *count > 0);
    }
}

/// The state of applying one entry.
struct Transaction<'a> {
    ledger: &'a mut Ledger,
    now_ms: u64,
    tenant: String,
    caller: Caller,
    effects: Effects,
    /// If this entry would complete a move, cancel the move instead.
    cancel_move: bool,
}

impl Transaction<'_> {
    fn run(&mut self, command: Command) -> ApplyResult {
        match command {
            Command::Create(create) => return self.create(create),
            Command::Update(update) => return self.update(update),
            Command::Delete(sandbox) => return self.delete(&sandbox),
            Command::Pause(sandbox) => return self.pause(&sandbox),
            Command::Suspend(suspend) => return self.suspend(suspend),
            Command::Resume(resume) => return self.resume(resume),
            Command::Rollback(rollback) => return self.rollback(&rollback),
            Command::Branch(branch) => return self.branch(branch),
            Command::TakeSnapshot(take) => return self.take_snapshot(take),
            Command::Undo(undo) => return self.undo(undo),
            Command::Checkpoint(checkpoint) => return self.checkpoint(checkpoint),
            Command::KeepSnapshot(keep) => return self.keep_snapshot(keep),
            Command::BranchSnapshot(branch) => return self.branch_snapshot(branch),
            Command::SetNetwork(set) => return self.set_network(set),
            Command::Evacuate(evacuate) => return self.evacuate(evacuate),
            Command::BeginBuild(build) => return self.begin_build(build),
            Command::RevokeTokens(sandbox) => return self.revoke_tokens(&sandbox),
            Command::CreateWebhook(create) => return self.create_webhook(create),
            Command::CreateVolume(create) => return self.create_volume(create),
            Command::CreateVersion(version) => return self.create_version(version),
            Command::RestoreVersion(version) => return self.restore_version(&version),
            Command::DeleteVolume(id) => self.delete_volume(&id)?,
            Command::DeleteVersion(version) => self.delete_version(&version)?,
            Command::CommitVolume(commit) => self.commit_volume(commit)?,
            Command::UpdateWebhook(update) => self.update_webhook(update)?,
            Command::DeleteWebhook(id) => self.delete_webhook(id)?,
            Command::SaveWebhookProgress(save) => self.save_webhook_progress(save),
            Command::RevokeNode(revocation) => self.revoke_node(revocation),
            Command::MarkRevocationsLogged(revision) => self.mark_revocations_logged(revision),
            Command::Reassign(reassign) => self.reassign(reassign)?,
            Command::Reclaim(record) => self.reclaim(record)?,
            Command::EnableCheckpoints(interval_s) => self.enable_checkpoints(interval_s),
            Command::PinImages(pin) => self.pin_images(pin)?,
            Command::AddOutput(add_output) => self.add_output(add_output)?,
            Command::EndBuild(end) => self.end_build(end)?,
            Command::SetTag(set) => self.set_tag(set)?,
            Command::DeleteTemplate(name) => self.delete_template(&name)?,
            Command::ClearArtifacts(_) => self.clear_artifacts(),
            Command::SetAdminState(set) => self.set_admin_state(&set)?,
            Command::FailOver(worker) => self.fail_over(&worker),
            Command::DeclareLost(worker) => self.declare_lost(&worker)?,
            Command::RecordLeaseLength(lease_ms) => self.record_lease_length(lease_ms),
            Command::SetPool(pool) => self.set_pool(&pool),
            Command::SetTenant(set) => self.set_tenant(set),
            Command::SetDefaults(defaults) => self.set_defaults(defaults)?,
            Command::SetMaxima(maxima) => self.set_maxima(maxima)?,
            Command::RevokeKey(id) => self.revoke_key(&id)?,
            Command::SetSecret(set) => self.set_secret(set)?,
            Command::DeleteSecret(name) => self.delete_secret(&name)?,
            Command::InitEgressRoot(root) => self.init_egress_root(root),
            Command::DeleteSnapshot(snapshot) => self.delete_snapshot(&snapshot)?,
            Command::Report(report) => self.report(report)?,
            Command::ReportAndCancelMove(report) => {
                self.cancel_move = true;
                self.report(report)?;
            }
            Command::Admit(info) => self.admit(info)?,
            Command::Tick(tick) => self.tick(tick),
            Command::CutUsage(at_ms) => self.cut_usage(at_ms),
            Command::CountMeasurements(measurements) => self.count_measurements(measurements),
            Command::SetStoredUsage(stored) => self.ledger.header.stored_usage = Some(stored),
            Command::OpenUpload(open) => self.open_upload(open)?,
            Command::CloseUpload(close) => self.close_upload(close)?,
            Command::Condemn(objects) => self.condemn(objects),
            Command::Forget(objects) => self.forget(&objects),
            Command::AddKey(key) => self.add_key(key),
            Command::AddChildKey(key) => self.add_child_key(&key),
            Command::Register(info) => self.register(info),
            Command::SetSilent(set) => self.set_silent(set),
            Command::TrimOutbox(trim) => self.trim_outbox(trim),
            Command::MarkAudited(through) => self.mark_audited(through),
            Command::Bootstrap(cluster) => _ = self.ledger.header.cluster.get_or_insert(cluster),
            Command::RaiseFormat(version) => {
                if let Some(cluster) = &mut self.ledger.header.cluster {
                    cluster.version = cluster.version.max(version);
                }
            }
            Command::ReleaseCollection(_) => self.release_collection(),
            Command::ClaimStore(_) => {
                if let Some(cluster) = &mut self.ledger.header.cluster {
                    cluster.claimed = true;
                }
            }
        }
        Ok(Outcome::Done(Box::default()))
    }

    /// Every write of a sandbox goes through here, to keep the totals, effects and snapshots in
    /// sync.
    fn save(&mut self, sandbox: &mut Sandbox) {
        sandbox.version = self.ledger.header.revision;
        let old = self.put_and_meter(sandbox);

        let workers = old.holder().into_iter().chain(sandbox.holder()).map(str::to_owned);
        self.effects.changed.push((sandbox.id(), workers.collect()));
        let left = old.worker().filter(|worker| sandbox.worker() != Some(worker));
        if let Some(left) = left.or(old.standby_worker().filter(|it| sandbox.holder() != Some(it)))
        {
            self.effects.pending_cleanups.push((old.id(), left.to_owned(), Epoch(old.epoch)));
        }
        self.emit_change(&old, sandbox);
        for snapshot in old.held_snapshots() {
            self.prune(snapshot);
        }
    }

    /// Ends a pending call. A failure frees its idempotency key for another try, so an undo that
    /// has taken effect never fails.
    fn answer(&mut self, caller: &Caller, result: Result<Answer, Error>) {
        let result = result.or_else(|error| {
            let undone =
                caller.committed_undo.as_ref().and_then(|it| self.ledger.sandboxes.get(it));
            let undone = undone.filter(|sandbox| sandbox.state() != State::Deleted);
            undone.map(|sandbox| self.ledger.answer_with(&sandbox)).ok_or(error)
        });
        let receipt = caller.receipt.as_ref().and_then(|key| self.ledger.receipts.get(key));
        if let Some(receipt) = receipt.filter(|receipt| receipt.ticket == caller.ticket) {
            match result.clone() {
                Ok(answer) => self.ledger.put_receipt(&Receipt { answer: Some(answer), ..receipt }),
                Err(_) => self.ledger.remove_receipt(&receipt.key),
            }
        }
        self.effects.answers.push((Ticket(caller.ticket), result));
    }

    fn next_serial(&mut self) -> u64 {
        self.ledger.header.serial += 1;
        self.ledger.header.serial
    }

    fn done(&self, sandbox: &Sandbox) -> ApplyResult {
        Ok(Outcome::Done(self.ledger.answer_with(sandbox).into()))
    }

    fn pending(&self) -> ApplyResult {
        Ok(Outcome::Pending(Ticket(self.caller.ticket)))
    }
}
