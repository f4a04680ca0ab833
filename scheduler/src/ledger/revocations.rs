//! Revocations of nodes' certificates and of sandboxes' tokens, and the queue of all revocations
//! that a leader must still write to the bucket, where a restore finds them.

use coppice_mesh::Role;
use coppice_proto::cluster::{Revocation, Revocations};

use super::{ApplyResult, Ledger, Transaction};
use crate::stored::{
    RevokedAccess, Sandbox,
    revoked_access::{DeletedSecret, Subject, Tokens},
};

impl Ledger {
    /// Lists the revocations that operators requested, and those of the workers that were declared
    /// lost.
    pub fn revocations(&self) -> Revocations {
        let mut items = self.header.revocations.clone();
        for (name, host) in &self.hosts {
            if let Some(until_unix_ms) = host.worker.lost_ms {
                let (role, name) = (Role::Worker.name().into(), name.clone());
                merge(&mut items, Revocation { role, name, until_unix_ms });
            }
        }
        Revocations { items }
    }

    /// Applies to a restored ledger the revocations that its backup may have missed.
    pub fn revoke_again(&mut self, entries: Vec<RevokedAccess>, now_ms: u64) {
        let backup_revision = self.header.restored_from.unwrap_or_default().revision;
        for entry in entries {
            let is_after_backup = entry.revision() > backup_revision;
            match entry.subject {
                Some(Subject::Node(revocation)) => merge(&mut self.header.revocations, revocation),
                Some(Subject::KeyId(id)) => self.keys.remove_family(&id),
                // A secret that was deleted before the backup may have been set again since.
                Some(Subject::Secret(DeletedSecret { tenant, name })) if is_after_backup => {
                    if let Ok(secret) = self.secret(&tenant, &name) {
                        self.offline_transaction(now_ms).remove_secret(&secret);
                    }
                }
                Some(Subject::WebhookId(id)) => _ = self.webhooks.remove(&id),
                Some(Subject::Tokens(tokens)) => self.revoke_tokens_again(tokens, now_ms),
                Some(Subject::Secret(_)) | None => {}
            }
        }
    }

    fn revoke_tokens_again(&mut self, Tokens { sandbox: id, generation }: Tokens, now_ms: u64) {
        match self.sandboxes.get(&id) {
            Some(mut sandbox) if sandbox.token_generation() < generation => {
                sandbox.revoke_tokens_before(generation);
                self.offline_transaction(now_ms).save(&mut sandbox);
            }
            Some(_) => {}
            None => {
                let latest = self.header.unmatched_token_generations.entry(id).or_default();
                *latest = generation.max(*latest);
            }
        }
    }
}

impl Sandbox {
    pub(super) fn revoke_tokens_before(&mut self, generation: u32) {
        if self.token_generation() < generation {
            self.token_generation = Some(generation);
            self.settings.token_keys.clear();
        }
    }
}

impl Transaction<'_> {
    pub(super) fn revoke_node(&mut self, revocation: Revocation) {
        self.queue_revocation(Subject::Node(revocation.clone()));
        merge(&mut self.ledger.header.revocations, revocation);
        self.publish_revocations();
    }

    pub(super) fn publish_revocations(&mut self) {
        self.effects.revocations = Some(self.ledger.revocations());
    }

    pub(super) fn revoke_tokens(&mut self, id: &str) -> ApplyResult {
        let mut sandbox = self.ledger.live_sandbox(&self.tenant, id)?;
        let generation = sandbox.token_generation().saturating_add(1);
        sandbox.revoke_tokens_before(generation);
        self.queue_revocation(Subject::Tokens(Tokens { sandbox: sandbox.id.clone(), generation }));
        self.save(&mut sandbox);
        self.done(&sandbox)
    }

    pub(super) fn queue_revocation(&mut self, subject: Subject) {
        if self.ledger.has_format_4() {
            let header = &mut self.ledger.header;
            let entry = RevokedAccess { subject: Some(subject), revision: Some(header.revision) };
            header.unlogged_revocations.push(entry);
        }
    }

    pub(super) fn mark_revocations_logged(&mut self, revision: u64) {
        self.ledger.header.unlogged_revocations.retain(|entry| entry.revision() > revision);
    }
}

/// A node has one revocation, the latest, which covers all that its earlier ones did.
fn merge(all: &mut Vec<Revocation>, new: Revocation) {
    match all.iter_mut().find(|it| (&it.role, &it.name) == (&new.role, &new.name)) {
        Some(known) => known.until_unix_ms = known.until_unix_ms.max(new.until_unix_ms),
        None => all.push(new),
    }
}
