//! Revocations of nodes' certificates and of sandboxes' tokens.

use coppice_mesh::Role;
use coppice_proto::cluster::{Revocation, Revocations};

use super::{ApplyResult, Ledger, Row, Transaction};
use crate::stored::{
    RevokedAccess,
    revoked_access::{Subject, Tokens},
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
        for subject in entries.into_iter().filter_map(|entry| entry.subject) {
            match subject {
                Subject::Node(revocation) => merge(&mut self.header.revocations, revocation),
                Subject::KeyId(id) => {
                    if let Ok(key) = self.key(&id) {
                        self.keys.remove(&key.key());
                    }
                }
                Subject::Tokens(Tokens { sandbox, generation }) => {
                    let known = self.sandboxes.get(&sandbox);
                    if let Some(mut sandbox) = known.filter(|it| it.token_generation() < generation)
                    {
                        sandbox.token_generation = Some(generation);
                        sandbox.settings.token_keys.clear();
                        self.offline_transaction(now_ms).save(&mut sandbox);
                    }
                }
            }
        }
    }
}

impl Transaction<'_> {
    pub(super) fn revoke_node(&mut self, revocation: Revocation) {
        merge(&mut self.ledger.header.revocations, revocation);
        self.publish_revocations();
    }

    pub(super) fn publish_revocations(&mut self) {
        self.effects.revocations = Some(self.ledger.revocations());
    }

    pub(super) fn revoke_tokens(&mut self, id: &str) -> ApplyResult {
        let mut sandbox = self.ledger.live_sandbox(&self.tenant, id)?;
        sandbox.token_generation = Some(sandbox.token_generation().saturating_add(1));
        sandbox.settings.token_keys.clear();
        self.save(&mut sandbox);
        self.done(&sandbox)
    }
}

/// A node has one revocation, the latest, which covers all that its earlier ones did.
fn merge(all: &mut Vec<Revocation>, new: Revocation) {
    match all.iter_mut().find(|it| (&it.role, &it.name) == (&new.role, &new.name)) {
        Some(known) => known.until_unix_ms = known.until_unix_ms.max(new.until_unix_ms),
        None => all.push(new),
    }
}
