//! API keys: adding, revoking and expiring them.
//!
//! A key ends with any of its ancestors. One revocation can end too many keys to remove in a single
//! entry, so the entry removes a batch, and ticks remove the rest. [`Ledger::key`] finds none of
//! them from the first entry on.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
};

use coppice_proto::{Code, Error, Result, cluster::ApiKey};
use prost::DecodeError;

use super::{EncodedRow, Index, Ledger, Row, Table, Transaction};
use crate::stored::{AddKey, revoked_access::Subject};

const KEY_ID_PREFIX: &str = "ky";
const KEY_ID_BYTES: usize = 9;
/// The most keys that one entry removes because an ancestor was revoked, or because they expired.
const REMOVALS_PER_ENTRY: usize = 1024;

/// A key's id is the start of its digest, so a lookup by id needs no index.
pub fn key_id(digest: &[u8]) -> String {
    format!("{KEY_ID_PREFIX}{}", hex::encode(digest.get(..KEY_ID_BYTES).unwrap_or(digest)))
}

/// Fills in the id, which only a child key's row holds.
pub fn with_id(key: ApiKey) -> ApiKey {
    ApiKey { id: key_id(&key.digest), ..key }
}

impl Row for ApiKey {
    fn key(&self) -> String {
        hex::encode(&self.digest)
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let mut listed = vec![Index::AllKeys(&self.tenant)];
        listed.extend((!self.is_short_lived()).then_some(Index::Tenant(&self.tenant)));
        let shared = self.effective_grant().sandbox.as_deref().filter(|_| self.is_share);
        listed.extend(shared.map(Index::Shares));
        let mut due = None;
        // An operator's key stays on record when it expires, so that its holder is told why it fails.
        if self.parent().is_some() {
            listed.extend(self.ancestors.iter().chain([&self.id]).map(|id| Index::KeyFamily(id)));
            due = self.expires_unix_ms.map(|at| (Index::Due, at));
        }
        listed.into_iter().map(|index| (index, self.created_unix_ms)).chain(due).collect()
    }
}

/// The rows of the keys, with what is derived from them so that no call scans them.
#[derive(Debug, Default, PartialEq)]
pub struct KeyTable {
    rows: Table<ApiKey>,
    /// How many short-lived keys each tenant has.
    short_lived: BTreeMap<String, usize>,
    /// The ids of removed keys that still have descendants in `rows`.
    removed_ancestors: BTreeSet<String>,
}

impl Deref for KeyTable {
    type Target = Table<ApiKey>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl KeyTable {
    pub(super) fn load(rows: Vec<EncodedRow>) -> Result<Self, DecodeError> {
        let (mut table, mut ancestors) = (Self::default(), BTreeSet::new());
        for row in rows {
            let key: ApiKey = row.decode()?;
            table.put(&key);
            ancestors.extend(key.ancestors);
        }
        ancestors.retain(|id| table.by_id(id).is_none());
        Ok(Self { removed_ancestors: ancestors, ..table })
    }

    pub fn short_lived_of(&self, tenant: &str) -> usize {
        self.short_lived.get(tenant).copied().unwrap_or_default()
    }

    pub fn short_lived_total(&self) -> usize {
        self.short_lived.values().sum()
    }

    /// Whether a revoked key has descendants that are still to be removed.
    pub fn is_being_revoked(&self, id: &str) -> bool {
        self.removed_ancestors.contains(id)
    }

    /// When a tick will next have keys to remove.
    pub fn next_due(&self) -> Option<u64> {
        if self.removed_ancestors.is_empty() { self.rows.next_due() } else { Some(0) }
    }

    /// Whether one of the key's ancestors has been removed.
    fn is_orphan(&self, key: &ApiKey) -> bool {
        key.ancestors.iter().any(|id| self.removed_ancestors.contains(id))
    }

    /// Removes a key and all its descendants at once, for a ledger that serves nobody yet.
    pub(super) fn remove_family(&mut self, id: &str) {
        let own = self.by_id(id).map(|key| key.key());
        for row in own.into_iter().chain(self.rows.ids(Index::KeyFamily(id))) {
            self.remove(&row);
        }
    }

    fn by_id(&self, id: &str) -> Option<ApiKey> {
        let found = self.rows.first_with_prefix(id.strip_prefix(KEY_ID_PREFIX)?);
        found.map(with_id).filter(|key| key.id == id)
    }

    /// The next batch of keys whose ancestors have been removed.
    fn orphans(&self) -> Vec<String> {
        let family = |id: &String| self.rows.keys_from(Index::KeyFamily(id), 0);
        let orphans = self.removed_ancestors.iter().flat_map(family);
        orphans.take(REMOVALS_PER_ENTRY).map(|(_, row)| row.to_owned()).collect()
    }

    /// Only an operator's key is ever replaced, and none of those is short-lived.
    fn put(&mut self, key: &ApiKey) {
        self.rows.put(key);
        self.removed_ancestors.remove(&key_id(&key.digest));
        if key.is_short_lived() {
            *self.short_lived.entry(key.tenant.clone()).or_default() += 1;
        }
    }

    fn remove(&mut self, row: &str) -> Option<ApiKey> {
        let key = with_id(self.rows.remove(row)?);
        if key.is_short_lived() {
            match self.short_lived_of(&key.tenant) - 1 {
                0 => self.short_lived.remove(&key.tenant),
                count => self.short_lived.insert(key.tenant.clone(), count),
            };
        }
        self.removed_ancestors.insert(key.id.clone());
        for id in key.ancestors.iter().chain([&key.id]) {
            if self.is_being_revoked(id) && !self.rows.any(Index::KeyFamily(id)) {
                self.removed_ancestors.remove(id);
            }
        }
        Some(key)
    }
}

impl Ledger {
    /// A key that has not been revoked, with its id.
    pub fn key(&self, id: &str) -> Result<ApiKey> {
        let found = self.keys.by_id(id).filter(|key| !self.keys.is_orphan(key));
        found.ok_or_else(|| no_such_key(id))
    }

    pub fn first_short_lived_ancestor(&self, key: &ApiKey) -> Option<ApiKey> {
        key.ancestors.iter().filter_map(|id| self.keys.by_id(id)).find(ApiKey::is_short_lived)
    }

    /// Every tenant's keys but the short-lived ones.
    pub fn long_lived_keys(&self) -> Vec<ApiKey> {
        let of_tenant = |tenant: String| Vec::from_iter(self.keys.find(Index::Tenant(&tenant)));
        self.tenants.all().map(|tenant| tenant.id).flat_map(of_tenant).collect()
    }
}

pub fn no_such_key(id: &str) -> Error {
    Code::NotFound.because(format!("there is no key {id:.80}"))
}

impl Transaction<'_> {
    pub(super) fn add_key(&mut self, add: AddKey) {
        let AddKey { digest, admin, data_key, description, created_ms, expires_ms } = add;
        let tenant = self.tenant_or_new(data_key);
        self.ledger.tenants.put(&tenant);
        self.put_key(&ApiKey {
            digest,
            tenant: tenant.id,
            admin,
            description: description.unwrap_or_default(),
            created_unix_ms: created_ms.unwrap_or_default(),
            expires_unix_ms: expires_ms,
            ..ApiKey::default()
        });
        self.mark_keys_changed();
    }

    /// The entry's key is the parent, so [`Self::authorize`] has found that it still exists.
    pub(super) fn add_child_key(&mut self, key: &ApiKey) {
        if self.ledger.keys.by_id(&key.id).is_some() {
            return;
        }
        self.put_key(key);
        if let Some(mut first) = self.ledger.first_short_lived_ancestor(key) {
            first.descendants_made += 1;
            // Nothing that is derived from the row changes, and no gateway needs the count.
            self.ledger.keys.rows.put(&first);
        }
    }

    pub(super) fn revoke_key(&mut self, id: &str) -> Result<()> {
        let key = self.ledger.key(id)?;
        let administers =
            |it: &ApiKey| it.admin && it.expires_unix_ms.is_none_or(|at| at > self.now_ms);
        let is_another = |it: &ApiKey| it.digest != key.digest && administers(it);
        if administers(&key) && !self.ledger.long_lived_keys().iter().any(is_another) {
            return Err(Code::Conflict.because(format!(
                "key {id} is the last that can administer the cluster; add another admin key first"
            )));
        }
        self.remove_keys(vec![key.key()]);
        self.remove_keys(self.ledger.keys.orphans());
        self.queue_revocation(Subject::KeyId(id.to_owned()));
        if key.parent().is_none() {
            self.mark_keys_changed();
        }
        Ok(())
    }

    /// Removes a batch of the child keys that have expired, and one of those that lost an ancestor.
    pub(super) fn remove_ended_keys(&mut self) {
        self.remove_keys(self.ledger.keys.due(self.now_ms, REMOVALS_PER_ENTRY));
        self.remove_keys(self.ledger.keys.orphans());
    }

    fn put_key(&mut self, key: &ApiKey) {
        self.ledger.keys.put(key);
        self.effects.changed_keys.push(key.digest.clone());
        self.effects.keys_changed = true;
    }

    fn remove_keys(&mut self, rows: Vec<String>) {
        for key in rows.iter().filter_map(|row| self.ledger.keys.remove(row)) {
            self.effects.changed_keys.push(key.digest);
            self.effects.keys_changed = true;
        }
    }
}
