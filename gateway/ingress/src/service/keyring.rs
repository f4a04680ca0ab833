//! This ingress's copy of the API keys, and of the tenants' rate limits.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{
    Code, Error, Result,
    api::Timestamp,
    cluster::{self, RouteUpdate},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// The burst size: an idle tenant may make this much time's worth of requests at once.
const BURST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Keyring {
    /// By digest.
    keys: HashMap<Vec<u8>, Arc<Key>>,
    /// The digests, by tenant and id.
    digests: HashMap<String, HashMap<String, Vec<u8>>>,
    /// By tenant, for those that have a limit.
    rate_limiters: HashMap<String, RateLimiter>,
}

#[derive(Debug)]
pub struct Key {
    pub id: String,
    pub tenant: String,
    pub admin: bool,
    pub expires: Option<Timestamp>,
    revoked: CancellationToken,
}

struct RateLimiter {
    per_second: u32,
    /// When the requests so far would have finished, had they arrived evenly at the limit (GCRA's
    /// theoretical arrival time).
    spent_until: Mutex<Instant>,
}

impl Keyring {
    pub fn key(&self, digest: &[u8]) -> Option<Arc<Key>> {
        self.keys.get(digest).cloned()
    }

    pub fn by_id(&self, tenant: &str, id: &str) -> Option<Arc<Key>> {
        self.key(self.digests.get(tenant)?.get(id)?)
    }

    pub fn ids_of(&self, tenant: &str) -> Vec<String> {
        self.digests.get(tenant).into_iter().flat_map(HashMap::keys).cloned().collect()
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
        for key in update.keys.drain(..) {
            let of_tenant = self.digests.entry(key.tenant.clone()).or_default();
            of_tenant.insert(key.id.clone(), key.digest.to_vec());
            self.keys.entry(key.digest.to_vec()).or_insert_with(|| Arc::new(key.into()));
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
        if let Some(digest) = self.digests.values().find_map(|ids| ids.get(id)).cloned() {
            self.remove(&digest);
        }
    }

    fn remove(&mut self, digest: &[u8]) {
        let Some(key) = self.keys.remove(digest) else { return };
        if let Some(of_tenant) = self.digests.get_mut(&key.tenant) {
            of_tenant.remove(&key.id);
        }
        key.revoked.cancel();
    }

    /// Replaces this keyring with one that a new watch has built. A key that the new one lacks was
    /// revoked in the meantime.
    pub fn replace_with(&mut self, new: Self) {
        for (digest, key) in std::mem::replace(self, new).keys {
            match self.keys.get_mut(&digest) {
                // Open streams wait on the old `Key` for its revocation, so it is kept.
                Some(same) => *same = key,
                None => key.revoked.cancel(),
            }
        }
    }
}

impl Key {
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
        let expired = self.revoked.run_until_cancelled(expiry).await;
        expired.unwrap_or_else(|| Code::Unauthorized.because("the API key has been revoked"))
    }

    fn time_left(&self) -> Option<Duration> {
        Some(SystemTime::from(self.expires?).duration_since(SystemTime::now()).unwrap_or_default())
    }
}

impl From<cluster::ApiKey> for Key {
    fn from(record: cluster::ApiKey) -> Self {
        Self {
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
