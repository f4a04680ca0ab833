//! This ingress's copy of the API keys, and of the tenants' rate limits.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{
    Code, Error, Result,
    api::Timestamp,
    cluster::{self, Grant, RouteUpdate, Scope},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// The burst size: an idle tenant may make this much time's worth of requests at once.
const BURST: Duration = Duration::from_secs(1);

type Digest = Box<[u8]>;
/// A tenant, and for short-lived keys their sandbox.
type Group = (String, Option<String>);

/// Only [`Self::replace_with`] takes time in proportion to the number of keys.
#[derive(Default)]
pub struct Keyring {
    keys: HashMap<Digest, Arc<Key>>,
    /// By the key's id.
    digests: HashMap<String, Digest>,
    /// The creation times and ids of the keys that may obtain tokens.
    users: HashMap<Group, BTreeSet<(u64, String)>>,
    /// By tenant, for those that have a limit.
    rate_limiters: HashMap<String, RateLimiter>,
}

#[derive(Debug)]
pub struct Key {
    pub id: String,
    pub tenant: String,
    pub admin: bool,
    pub expires: Option<Timestamp>,
    pub is_short_lived: bool,
    pub is_share: bool,
    grant: Grant,
    /// The ids of the keys that it descends from.
    ancestors: Vec<String>,
    description: Box<str>,
    created_unix_ms: u64,
    revoked: CancellationToken,
}

struct RateLimiter {
    per_second: u32,
    /// When the requests so far would have finished, had they arrived evenly at the limit (GCRA's
    /// theoretical arrival time).
    spent_until: Mutex<Instant>,
}

impl Keyring {
    /// A key ends with its ancestors, even before the watch reports its own end.
    pub fn key(&self, digest: &[u8]) -> Option<Arc<Key>> {
        let key = self.keys.get(digest)?;
        key.ancestors.iter().all(|id| self.digests.contains_key(id)).then(|| Arc::clone(key))
    }

    pub fn by_id(&self, tenant: &str, id: &str) -> Option<Arc<Key>> {
        self.key(self.digests.get(id)?).filter(|key| key.tenant == tenant)
    }

    /// The ids of a tenant's keys that may obtain tokens, newest first. With a sandbox they are its
    /// short-lived keys, and with none they are all the others.
    pub fn users(&self, tenant: &str, sandbox: Option<&str>) -> impl Iterator<Item = String> {
        let users = self.users.get(&(tenant.to_owned(), sandbox.map(str::to_owned)));
        users.into_iter().flatten().rev().map(|(_, id)| id.clone())
    }

    /// Counts one request against the tenant's rate. One that is refused does not count.
    pub fn check_rate_limit(&self, tenant: &str, now: Instant) -> Result<()> {
        match self.rate_limiters.get(tenant) {
            Some(limiter) if !limiter.admits(now) => Err(Code::RateLimited.because(format!(
                "tenant {tenant} is limited to {} requests a second; slow down",
                limiter.per_second
            ))),
            _ => Ok(()),
        }
    }

    /// Takes the keys and the tenants out of a message from the watch.
    pub fn apply(&mut self, update: &mut RouteUpdate) {
        for record in update.keys.drain(..) {
            self.insert(record.digest.as_ref().into(), record.into());
        }
        for digest in update.revoked.drain(..) {
            self.remove(&digest);
        }
        for tenant in update.tenants.drain(..) {
            let old = self.rate_limiters.remove(&tenant.name);
            if let Some(per_second) = tenant.quota.and_then(|quota| quota.requests_per_second) {
                let spent_until = old.map_or_else(|| Instant::now().into(), |it| it.spent_until);
                self.rate_limiters.insert(tenant.name, RateLimiter { per_second, spent_until });
            }
        }
    }

    pub fn revoke(&mut self, id: &str) {
        if let Some(digest) = self.digests.get(id).cloned() {
            self.remove(&digest);
        }
    }

    fn insert(&mut self, digest: Digest, key: Key) {
        self.digests.insert(key.id.clone(), digest.clone());
        if key.grant.allows(Scope::Use) {
            let users = self.users.entry(key.group()).or_default();
            users.insert((key.created_unix_ms, key.id.clone()));
        }
        self.keys.entry(digest).or_insert_with(|| Arc::new(key));
    }

    fn remove(&mut self, digest: &[u8]) {
        let Some(key) = self.keys.remove(digest) else { return };
        self.digests.remove(&key.id);
        if let Entry::Occupied(mut users) = self.users.entry(key.group()) {
            users.get_mut().remove(&(key.created_unix_ms, key.id.clone()));
            if users.get().is_empty() {
                users.remove();
            }
        }
        key.revoked.cancel();
    }

    /// Replaces this keyring with one that a new watch has built, and returns what is left to free.
    /// A key that the new one lacks was revoked in the meantime.
    pub fn replace_with(&mut self, new: Self) -> Self {
        let mut old = mem::replace(self, new);
        for (digest, key) in &mut old.keys {
            match self.keys.get_mut(digest) {
                // Open streams wait on the old `Key` for its revocation, so it is kept.
                Some(same) => mem::swap(same, key),
                None => key.revoked.cancel(),
            }
        }
        old
    }
}

impl Key {
    pub fn grant(&self) -> &Grant {
        &self.grant
    }

    /// Its record, as far as the API shows that.
    pub fn record(&self) -> cluster::ApiKey {
        cluster::ApiKey {
            id: self.id.clone(),
            tenant: self.tenant.clone(),
            admin: self.admin,
            is_share: self.is_share,
            grant: Some(self.grant.clone()),
            ancestors: self.ancestors.clone(),
            description: self.description.to_string(),
            created_unix_ms: self.created_unix_ms,
            expires_unix_ms: self.expires.map(|at| at.unix_ms()),
            ..cluster::ApiKey::default()
        }
    }

    pub fn check(&self) -> Result<()> {
        match self.expires.filter(|_| self.time_left() == Some(Duration::ZERO)) {
            Some(at) => Err(Code::Unauthorized.because(format!("the API key expired at {at}"))),
            None => Ok(()),
        }
    }

    /// Resolves when the key is revoked or expires.
    pub async fn ended(&self) -> Error {
        let expiry = async {
            loop {
                sleep(self.time_left().unwrap_or(Duration::MAX)).await;
                if let Err(expired) = self.check() {
                    return expired;
                }
            }
        };
        // The watch reports an expired key as revoked.
        let expired = self.revoked.run_until_cancelled(expiry).await.or(self.check().err());
        expired.unwrap_or_else(|| Code::Unauthorized.because("the API key has been revoked"))
    }

    fn group(&self) -> Group {
        (self.tenant.clone(), self.grant.sandbox.clone().filter(|_| self.is_short_lived))
    }

    fn time_left(&self) -> Option<Duration> {
        Some(SystemTime::from(self.expires?).duration_since(SystemTime::now()).unwrap_or_default())
    }
}

impl From<cluster::ApiKey> for Key {
    fn from(record: cluster::ApiKey) -> Self {
        Self {
            is_short_lived: record.is_short_lived(),
            grant: record.effective_grant().clone(),
            ancestors: record.ancestors,
            is_share: record.is_share,
            description: record.description.into(),
            created_unix_ms: record.created_unix_ms,
            id: record.id,
            tenant: record.tenant,
            admin: record.admin,
            expires: record.expires_unix_ms.map(Timestamp::from_unix_ms),
            revoked: CancellationToken::new(),
        }
    }
}

impl RateLimiter {
    fn admits(&self, now: Instant) -> bool {
        let Some(cost) = Duration::from_secs(1).checked_div(self.per_second) else { return false };
        let mut spent_until = self.spent_until.lock();
        let after = now.max(*spent_until) + cost;
        let fits = after <= now + BURST;
        if fits {
            *spent_until = after;
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limited_to(per_second: u32) -> Keyring {
        let quota = cluster::Quota { requests_per_second: Some(per_second), ..Default::default() };
        let tenants =
            vec![cluster::Tenant { name: "t".into(), quota: Some(quota), checkpoint_s: None }];
        let mut keyring = Keyring::default();
        keyring.apply(&mut RouteUpdate { tenants, ..RouteUpdate::default() });
        keyring
    }

    fn admitted(keyring: &Keyring, at: Instant) -> usize {
        (0..1000).filter(|_| keyring.check_rate_limit("t", at).is_ok()).count()
    }

    /// A key of tenant `t` whose digest is its id. One for a sandbox is short-lived.
    fn key(id: &str, sandbox: Option<&str>, created_unix_ms: u64) -> cluster::ApiKey {
        cluster::ApiKey {
            id: id.into(),
            digest: id.to_owned().into(),
            tenant: "t".into(),
            grant: Some(Grant { sandbox: sandbox.map(Into::into), ..Grant::full().clone() }),
            created_unix_ms,
            expires_unix_ms: Some(created_unix_ms + 1),
            ..Default::default()
        }
    }

    fn holding(keys: Vec<cluster::ApiKey>) -> Keyring {
        let mut keyring = Keyring::default();
        keyring.apply(&mut RouteUpdate { keys, ..RouteUpdate::default() });
        keyring
    }

    #[test]
    fn a_key_ends_with_any_of_its_ancestors() {
        let ancestors = vec!["a".into(), "b".into()];
        let grandchild = cluster::ApiKey { ancestors, ..key("c", None, 0) };
        let mut keyring = holding(vec![grandchild, key("a", None, 0), key("b", None, 0)]);
        assert!(keyring.by_id("t", "c").is_some() && keyring.by_id("other", "c").is_none());
        keyring.revoke("a");
        assert!(keyring.by_id("t", "c").is_none() && keyring.key(b"c").is_none());
    }

    #[test]
    fn short_lived_keys_are_listed_by_sandbox_and_ended_keys_leave_nothing() {
        let keys = [("a", Some("x"), 2), ("b", Some("x"), 1), ("c", Some("y"), 3), ("d", None, 4)];
        let keys = keys.map(|(id, sandbox, created)| key(id, sandbox, created));
        let mut keyring = holding(keys.to_vec());
        assert_eq!(Vec::from_iter(keyring.users("t", Some("x"))), ["a", "b"]);
        assert_eq!(Vec::from_iter(keyring.users("t", None)), ["d"]);

        keys.iter().for_each(|key| keyring.revoke(&key.id));
        assert!(keyring.keys.is_empty() && keyring.digests.is_empty() && keyring.users.is_empty());
    }

    #[test]
    fn a_tenant_may_burst_for_one_second_and_is_then_rate_limited() {
        let (keyring, start) = (limited_to(10), Instant::now());
        let after = |ms| admitted(&keyring, start + Duration::from_millis(ms));
        assert_eq!([0, 50, 300, 60_000].map(after), [10, 0, 3, 10]);
    }

    #[test]
    fn the_minimum_and_maximum_rates_are_enforced_exactly() {
        let at_once = |rate| admitted(&limited_to(rate), Instant::now());
        assert_eq!([0, 1, u32::MAX].map(at_once), [0, 1, 1000]);
    }
}
