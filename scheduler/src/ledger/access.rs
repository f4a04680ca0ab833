//! Policies and secrets. A change waits for no operation: it raises the access revision of each
//! placement that it concerns, and the leader waits for the workers to report that.

use coppice_proto::{Code, Result, cluster};

use super::{ApplyResult, Index, Ledger, Transaction, table::Row};
use crate::stored::{
    EgressRoot, OutboundPolicy, Sandbox, Secret, SetNetwork, SetSecret,
    revoked_access::{DeletedSecret, Subject},
};

impl Ledger {
    pub fn secret(&self, tenant: &str, name: &str) -> Result<Secret> {
        let found = self.secrets.get(&secret_key(tenant, name));
        found.ok_or_else(|| Code::NotFound.because(format!("there is no secret `{name:.80}`")))
    }

    /// The placed sandboxes whose policies name a secret, whether or not it exists.
    pub fn users_of_secret(&self, tenant: &str, name: &str) -> Vec<Sandbox> {
        self.sandboxes.find(Index::Secret { tenant, name }).collect()
    }
}

impl Transaction<'_> {
    pub(super) fn init_egress_root(&mut self, root: EgressRoot) {
        self.ledger.header.egress_root.get_or_insert(root);
    }

    pub(super) fn set_network(
        &mut self,
        SetNetwork { sandbox, outbound }: SetNetwork,
    ) -> ApplyResult {
        let mut sandbox = self.ledger.live_sandbox(&self.tenant, &sandbox)?;
        sandbox.settings.outbound = Some(outbound);
        self.revise_access(&mut sandbox);
        self.done(&sandbox)
    }

    pub(super) fn set_secret(&mut self, set: SetSecret) -> Result<()> {
        let SetSecret { name, hosts, value, labels, only_new } = set;
        let earlier = self.ledger.secret(&self.tenant, &name).ok().map(|secret| secret.info);
        if earlier.is_some() && only_new == Some(true) {
            return Err(Code::NameTaken.because(format!("the secret `{name}` exists already")));
        }
        let info = cluster::Secret {
            name: name.clone(),
            hosts,
            created_unix_ms: earlier.as_ref().map_or(self.now_ms, |it| it.created_unix_ms),
            updated_unix_ms: self.now_ms,
            replacements: earlier.as_ref().map_or(0, |it| it.replacements.saturating_add(1)),
            labels: labels.map(|it| it.value).or(earlier.map(|it| it.labels)).unwrap_or_default(),
        };
        self.ledger.secrets.put(&Secret { tenant: self.tenant.clone(), info, value });
        self.revise_users(&self.tenant.clone(), &name);
        Ok(())
    }

    pub(super) fn delete_secret(&mut self, name: &str) -> Result<()> {
        let secret = self.ledger.secret(&self.tenant, name)?;
        self.remove_secret(&secret);
        let deleted = DeletedSecret { tenant: secret.tenant, name: secret.info.name };
        self.queue_revocation(Subject::Secret(deleted));
        Ok(())
    }

    pub(super) fn remove_secret(&mut self, secret: &Secret) {
        self.ledger.secrets.remove(&secret.key());
        self.revise_users(&secret.tenant, &secret.info.name);
    }

    fn revise_users(&mut self, tenant: &str, secret: &str) {
        for mut sandbox in self.ledger.users_of_secret(tenant, secret) {
            self.revise_access(&mut sandbox);
        }
    }

    fn revise_access(&mut self, sandbox: &mut Sandbox) {
        if let Some(placement) = sandbox.placement_mut() {
            placement.access_revision = Some(self.ledger.header.revision);
        }
        self.save(sandbox);
    }
}

impl Sandbox {
    /// The policy that its worker must enforce. A deleted sandbox may reach nothing.
    pub fn enforced_policy(&self) -> Option<&OutboundPolicy> {
        self.settings.outbound.as_ref().filter(|_| !self.is_saving_last_disk())
    }

    /// The names of the secrets that its policy and its buckets use.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let of_policy = self.enforced_policy().into_iter().flat_map(|it| &it.secrets);
        of_policy.chain(&self.settings.mount_secrets).map(String::as_str)
    }

    pub(super) fn network(&self) -> Option<cluster::Network> {
        self.settings.outbound.as_ref().map(|it| it.network.clone())
    }
}

impl Row for Secret {
    fn key(&self) -> String {
        secret_key(&self.tenant, &self.info.name)
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        // Rows of one rank are in the order of their keys.
        vec![(Index::Tenant(&self.tenant), 0)]
    }
}

fn secret_key(tenant: &str, name: &str) -> String {
    format!("{tenant}\0{name}")
}
