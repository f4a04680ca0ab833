//! Snapshots and branches.
//!
//! An automatic snapshot lives while a sandbox references it, as its latest or as the one that it
//! was branched from, or while a step does. Each sandbox also keeps its own images, so any snapshot
//! is safe to delete.

use std::collections::BTreeMap;

use coppice_proto::{
    Code, Error,
    cluster::{self, Captured, snapshot::Kind},
};

use super::{
    ApplyResult, Index, Outcome, Transaction, Usage,
    lifecycle::{child_of, disk_of},
    query::{class, has_all},
    rows::after,
};
use crate::stored::{
    Answer, Branch, BranchSnapshot, Caller, Copies, KeepSnapshot, Sandbox, Snapshot,
    SnapshotOptions, Start, TakeSnapshot, capture::Purpose,
};

impl Transaction<'_> {
    pub(super) fn take_snapshot(&mut self, take: TakeSnapshot) -> ApplyResult {
        let TakeSnapshot { sandbox, capture_ids, options } = take;
        let mut sandbox = self.without_operation(&sandbox)?;
        self.check_new_snapshot(&sandbox.tenant, &options)?;
        if sandbox.placement().is_some() {
            return self.capture(sandbox, capture_ids, Purpose::Snapshot(options));
        }
        let saved = already_saved(&sandbox);
        let snapshot =
            self.record_snapshot(&mut sandbox, capture_ids.snapshot, Kind::User, options, saved);
        Ok(Outcome::Done(Answer { snapshot: Some(snapshot.info), ..Answer::default() }.into()))
    }

    pub(super) fn keep_snapshot(&mut self, keep: KeepSnapshot) -> ApplyResult {
        let KeepSnapshot { source, id, options } = keep;
        let source = self.ledger.snapshot(&self.tenant, &source)?;
        self.check_new_snapshot(&self.tenant, &options)?;
        let info = cluster::Snapshot {
            id,
            name: options.name,
            kind: Kind::User.into(),
            parent: Some(source.info.id.clone()),
            changed_bytes: 0,
            uploaded_bytes: 0,
            labels: options.labels,
            created_unix_ms: self.now_ms,
            expires_unix_ms: options.ttl_s.map(|ttl_s| after(self.now_ms, ttl_s)),
            ..source.info.clone()
        };
        let kept = Snapshot { info, serial: self.next_serial(), ..source };
        self.add_snapshot(&kept);
        Ok(Outcome::Done(Answer { snapshot: Some(kept.info), ..Answer::default() }.into()))
    }

    pub(super) fn branch_snapshot(&mut self, branch: BranchSnapshot) -> ApplyResult {
        let BranchSnapshot { snapshot, copies } = branch;
        let snapshot = self.ledger.snapshot(&self.tenant, &snapshot)?;
        self.ledger.check_mounts_exist(&copies.settings)?;
        let wanted = Usage::running(snapshot.size(), copies.targets.len() as u64);
        self.ledger.check_quota(&self.tenant, Usage::default(), wanted)?;
        let workers = copies.targets.iter().map(|target| &target.worker);
        self.ledger.check_capacity(workers, snapshot.size(), class(&snapshot.images), None)?;
        self.start_copies(&snapshot, copies, &self.caller.clone());
        self.pending()
    }

    pub(super) fn branch(
        &mut self,
        Branch { sandbox, capture_ids, copies }: Branch,
    ) -> ApplyResult {
        let mut source = self.without_operation(&sandbox)?;
        let class = self.ledger.live_class(&source)?;
        let wanted = Usage::running(source.size, copies.targets.len() as u64);
        self.ledger.check_quota(&self.tenant, Usage::default(), wanted)?;
        let workers = copies.targets.iter().map(|target| &target.worker);
        self.ledger.check_capacity(workers, source.size, Some(&class), None)?;
        if source.placement().is_some() {
            return self.capture(source, capture_ids, Purpose::Branch(copies));
        }
        let saved = already_saved(&source);
        let snapshot = self.record_snapshot(
            &mut source,
            capture_ids.snapshot,
            Kind::Branch,
            SnapshotOptions::default(),
            saved,
        );
        self.start_copies(&snapshot, copies, &self.caller.clone());
        self.pending()
    }

    pub(super) fn start_copies(&mut self, snapshot: &Snapshot, copies: Copies, caller: &Caller) {
        let group = copies.targets.iter().map(|target| target.sandbox.clone()).collect();
        let start = Start { group, snapshot: Some(snapshot.info.clone()), ..Start::default() };
        for target in copies.targets {
            let mut copy =
                self.init_sandbox(child_of(snapshot), target.sandbox, copies.settings.clone());
            copy.branched_from = copy.parent.clone();
            self.copy_volumes(&mut copy);
            self.start(copy, target.worker, snapshot.size(), start.clone(), caller.clone());
        }
    }

    /// Checks the tenant's snapshot quota, and that the name is free.
    pub(super) fn check_new_snapshot(
        &self,
        tenant: &str,
        options: &SnapshotOptions,
    ) -> Result<(), Error> {
        self.ledger.check_quota(tenant, Usage::default(), Usage::SNAPSHOT)?;
        let Some(name) = &options.name else { return Ok(()) };
        match self.ledger.snapshots.keys_from(Index::Name { tenant, name }, 0).next() {
            Some(_) => Err(Code::NameTaken.because(format!(
                "the name {name:?} belongs to another snapshot; delete that one first"
            ))),
            None => Ok(()),
        }
    }

    /// Makes a snapshot of what was captured, and saves the sandbox with it as its head.
    pub(super) fn record_snapshot(
        &mut self,
        sandbox: &mut Sandbox,
        id: String,
        kind: Kind,
        options: SnapshotOptions,
        captured: Captured,
    ) -> Snapshot {
        if options.take_labels() {
            self.take_labels(&sandbox.tenant, &options.labels);
        }
        let images = captured.images.clone().unwrap_or_default();
        // The sandbox's head keeps the memory all the same, since its next upload builds on that.
        let kept = if options.drop_memory() { disk_of(&images) } else { images };
        let info = cluster::Snapshot {
            id: id.clone(),
            tenant: sandbox.tenant.clone(),
            name: options.name,
            kind: kind.into(),
            sandbox: sandbox.id.clone(),
            parent: sandbox.parent.replace(id.clone()),
            template: sandbox.template.clone(),
            class: class(&kept).cloned(),
            size: Some(sandbox.size),
            disk_synced: captured.disk_synced,
            changed_bytes: captured.changed_bytes,
            uploaded_bytes: captured.uploaded_bytes,
            labels: options.labels,
            created_unix_ms: self.now_ms,
            expires_unix_ms: options.ttl_s.map(|ttl_s| after(self.now_ms, ttl_s)),
        };
        let env = if kind == Kind::Step { BTreeMap::new() } else { sandbox.settings.env.clone() };
        let base_disk = sandbox.base_disk.clone().filter(|_| kind == Kind::User);
        let worker = sandbox.worker().map(str::to_owned).or(sandbox.last_worker.clone());
        let (serial, step) = (self.next_serial(), sandbox.step);
        let snapshot = Snapshot {
            info,
            serial,
            images: kept,
            env,
            worker,
            base_disk,
            step,
            ..Snapshot::default()
        };
        self.add_snapshot(&snapshot);
        self.advance_head(sandbox, captured);
        if kind == Kind::User {
            self.emit_snapshotted(sandbox, &id);
        }
        // Saving may have pruned its parent.
        self.ledger.snapshots.get(&id).unwrap_or(snapshot)
    }

    /// Saves the sandbox with what was captured as its head. Alone, this records a capture that
    /// nobody asked to keep, and leaves the snapshot that its user may want to roll back to.
    pub(super) fn advance_head(&mut self, sandbox: &mut Sandbox, captured: Captured) {
        let previous = std::mem::replace(&mut sandbox.head, captured.images.unwrap_or_default());
        (sandbox.disk_synced, sandbox.head_step) = (captured.disk_synced, sandbox.step);
        if !captured.history.is_empty() {
            sandbox.history = Some(captured.history);
        }
        if let Some(placement) = sandbox.placement_mut() {
            placement.previous_head = Some(previous);
        }
        self.save(sandbox);
    }

    fn add_snapshot(&mut self, snapshot: &Snapshot) {
        self.ledger.snapshots.put(snapshot);
        self.ledger.move_usage(&snapshot.info.tenant, Usage::default(), snapshot.usage());
    }

    /// Removes these labels from the snapshots that have them all.
    fn take_labels(&mut self, tenant: &str, labels: &BTreeMap<String, String>) {
        let Some((key, value)) = labels.first_key_value() else { return };
        let candidates = self.ledger.snapshots.find(Index::Label { tenant, key, value });
        let holders: Vec<_> = candidates.filter(|it| has_all(&it.info.labels, labels)).collect();
        for mut holder in holders {
            holder.info.labels.retain(|key, _| !labels.contains_key(key));
            self.ledger.snapshots.put(&holder);
        }
    }

    pub(super) fn delete_snapshot(&mut self, id_or_name: &str) -> Result<(), Error> {
        let snapshot = self.ledger.snapshot(&self.tenant, id_or_name)?;
        self.remove_snapshot(&snapshot.info.id);
        Ok(())
    }

    /// Removes a snapshot if nobody asked for it and no sandbox or step holds it.
    pub(super) fn prune(&mut self, id: &str) {
        let holders = Index::Children(id);
        let held = self.ledger.sandboxes.any(holders) || self.ledger.steps.any(holders);
        if !held && self.ledger.snapshots.get(id).is_some_and(|it| it.info.kind() != Kind::User) {
            self.remove_snapshot(id);
        }
    }

    /// Removes a snapshot, and attaches its children to its parent.
    pub(super) fn remove_snapshot(&mut self, id: &str) {
        let Some(removed) = self.ledger.snapshots.remove(id) else { return };
        self.ledger.move_usage(&removed.info.tenant, removed.usage(), Usage::default());
        self.unlink_steps(id);
        let snapshots: Vec<_> = self.ledger.snapshots.find(Index::Children(id)).collect();
        for mut child in snapshots {
            child.info.parent.clone_from(&removed.info.parent);
            self.ledger.snapshots.put(&child);
        }
        let sandboxes: Vec<_> = self.ledger.sandboxes.find(Index::Children(id)).collect();
        for mut child in sandboxes {
            child.branched_from.take_if(|from| from == id);
            if child.parent.as_deref() == Some(id) {
                child.parent.clone_from(&removed.info.parent);
            }
            self.save(&mut child);
        }
    }
}

impl Snapshot {
    /// Fills in what an automatic snapshot leaves to its sandbox's row, to save memory: the base
    /// disk, and for a step the environment. One that outlives that data is stored complete.
    pub(super) fn completed_by(mut self, sandbox: &Sandbox) -> Self {
        self.base_disk = self.base_disk.or_else(|| sandbox.base_disk.clone());
        if self.info.kind() == Kind::Step {
            self.env.clone_from(&sandbox.settings.env);
        }
        self
    }
}

/// The capture of a suspended sandbox, which needs no upload.
pub(super) fn already_saved(sandbox: &Sandbox) -> Captured {
    let images = Some(sandbox.head.clone());
    Captured { images, disk_synced: sandbox.disk_synced, ..Captured::default() }
}
