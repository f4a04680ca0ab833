//! Authentication: turns an API key or a token into a [`Caller`], using this gateway's copy of the
//! keys. A known key therefore works while there is no leader.

mod binding;
mod signer;

use std::{future::pending, iter::once_with, sync::Arc};

use bytes::Bytes;
use coppice_proto::{
    ApiKey, Code, Error, Result,
    cluster::{ListKeysRequest, RouteUpdate, Sandbox, UpdateRequest},
};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, timeout},
};

pub use self::{binding::Binding, signer::Signer};
use super::{
    backoff::Backoff,
    caller::{Caller, Trace},
    generations::revoked,
    keyring::{Key, Keyring},
    leader::{Leader, RetryPolicy, call, scheduler_reply},
    routes::{Placement, Routes},
};
use crate::limits::{KEY_LOOKUPS, Limits, SIGNATURE_SEARCH_KEYS};

pub struct Auth {
    leader: Leader,
    routes: Arc<Routes>,
    keyring: watch::Sender<Keyring>,
    key_lookups: Semaphore,
    limits: Limits,
}

/// API keys.
impl Auth {
    pub(super) fn new(leader: Leader, routes: Arc<Routes>, limits: Limits) -> Self {
        let key_lookups = Semaphore::new(KEY_LOOKUPS);
        Self { leader, routes, keyring: Default::default(), key_lookups, limits }
    }

    /// Looks up a key that has not been revoked. Its expiry is checked by [`Caller::with_key`].
    pub async fn authenticate(&self, secret: &ApiKey) -> Result<Arc<Key>> {
        self.routes.ready()?;
        let digest = secret.digest();
        if let Some(key) = self.keyring.borrow().key(&digest) {
            return Ok(key);
        }
        if !secret.is_well_formed() {
            return Err(no_such_key());
        }
        let found =
            timeout(self.limits.key_lookup_timeout, Box::pin(self.wait_for_key(&digest))).await;
        found.unwrap_or_else(|_| {
            Err(Code::Unavailable.because(
                "this gateway does not know the API key, and no scheduler could say if it is new",
            ))
        })
    }

    /// Counts a request against its tenant's rate.
    pub fn check_rate_limit(&self, caller: &Caller) -> Result<()> {
        self.keyring.borrow().check_rate_limit(&caller.call.tenant, Instant::now())
    }

    /// Whether the text is an API key, or looks like one.
    pub fn is_key(&self, text: &str) -> bool {
        text.starts_with("cop_") || self.keyring.borrow().key(&ApiKey::new(text).digest()).is_some()
    }

    /// Takes the keys and the tenants out of a message from the watch.
    pub(super) fn apply(&self, update: &mut RouteUpdate) {
        if !(update.keys.is_empty() && update.revoked.is_empty() && update.tenants.is_empty()) {
            self.keyring.send_modify(|keyring| keyring.apply(update));
        }
    }

    /// Swaps in the keyring that a new watch has built.
    pub(super) fn replace(&self, keyring: Keyring) {
        // The old keyring is slow to free, so it is dropped after the lock is released.
        let mut old = None;
        self.keyring.send_modify(|current| old = Some(current.replace_with(keyring)));
        drop(old);
    }

    /// Ends a key and its descendants without waiting for the watch to report their revocation.
    pub(super) fn revoke(&self, id: &str) {
        self.keyring.send_modify(|keyring| keyring.revoke(id));
    }

    /// A key that was just created through another gateway may not have reached this one yet. Only
    /// the watch adds keys, so that a late reply to a lookup cannot bring back a revoked one.
    async fn wait_for_key(&self, digest: &[u8]) -> Result<Arc<Key>> {
        let mut keyring = self.keyring.subscribe();
        let arrival = async {
            let keyring = keyring.wait_for(|keyring| keyring.key(digest).is_some()).await;
            keyring.ok().and_then(|keyring| keyring.key(digest)).ok_or_else(no_such_key)
        };
        let denial = async {
            let permit = self.key_lookups.acquire().await;
            let digest = Some(Bytes::copy_from_slice(digest));
            let request = ListKeysRequest { tenant: None, digest, enforces_grants: true };
            let found = self.leader.admin().list_keys(request).await;
            drop(permit);
            match scheduler_reply(found) {
                Ok(keys) if keys.items.is_empty() => no_such_key(),
                _ => pending().await,
            }
        };
        tokio::select! {
            key = arrival => key,
            error = denial => Err(error),
        }
    }
}

/// Tokens.
impl Auth {
    /// The signer has the same key on every gateway, so a token works on all of them.
    pub fn signer(&self) -> Result<Signer> {
        self.routes.ready()?;
        let key = self.routes.table().port_key.clone();
        Signer::new(&key)
    }

    /// Like [`Binding::new`], and also adds the key to the sandbox's record, so that
    /// [`Binding::on_record`] returns it. A short-lived key is left out, since a page's visitors would
    /// each cost an entry in the Raft log, and push the other keys off the record.
    pub async fn record_binding(&self, caller: &Caller, sandbox: &Sandbox) -> Result<Binding> {
        let token_key = caller.key()?.id.clone();
        if caller.key()?.is_short_lived || sandbox.token_keys.contains(&token_key) {
            return Binding::new(caller, sandbox);
        }
        let request =
            UpdateRequest { sandbox: sandbox.id.clone(), token_key, ..Default::default() };
        let without_idempotency = caller.without_idempotency();
        let route = call!(
            self.leader.scheduler().update_sandbox,
            &without_idempotency,
            RetryPolicy::Always,
            request
        )
        .await?;
        Binding::new(caller, &self.routes.cache_route(route).sandbox)
    }

    /// The bindings that the sandbox's tokens may have, the likeliest first. Their number does not
    /// grow with that of short-lived keys.
    pub fn possible_bindings(&self, sandbox: &Sandbox) -> impl Iterator<Item = Binding> {
        let short_lived = once_with(|| self.short_lived_bindings(sandbox, SIGNATURE_SEARCH_KEYS));
        let others = once_with(|| self.bindings(sandbox, None, usize::MAX));
        Binding::on_record(sandbox).chain(others.flatten()).chain(short_lived.flatten())
    }

    /// The bindings of the sandbox's newest short-lived keys.
    pub fn short_lived_bindings(&self, sandbox: &Sandbox, limit: usize) -> Vec<Binding> {
        self.bindings(sandbox, Some(&sandbox.id), limit)
    }

    fn bindings(&self, sandbox: &Sandbox, only: Option<&str>, limit: usize) -> Vec<Binding> {
        let keyring = self.keyring.borrow();
        let keys = keyring.users(&sandbox.tenant, only).take(limit);
        keys.map(|key| Binding::current(sandbox, key)).collect()
    }

    /// Returns the caller for a token whose signature has been verified, unless the token has been
    /// revoked or its key no longer reaches the sandbox.
    pub fn redeem_now(
        &self,
        sandbox: &Sandbox,
        binding: &Binding,
        trace: &Trace,
    ) -> Result<Caller> {
        if binding.generation != sandbox.token_generation {
            return Err(revoked());
        }
        let caller = self.token_holder(&sandbox.tenant, binding, trace)?;
        if !caller.reaches(sandbox) {
            return Err(Code::Unauthorized
                .because("the API key that obtained the token no longer reaches the sandbox"));
        }
        Ok(caller.limited_to(self.routes.generations.follow(sandbox)))
    }

    /// Redeems the first valid binding, and returns its index too.
    pub async fn redeem(
        &self,
        placement: &Arc<Placement>,
        bindings: &[Binding],
        trace: &Trace,
    ) -> Result<(usize, Caller)> {
        let attempt = || {
            let latest = self.routes.table().by_id(&placement.sandbox.id);
            let sandbox = &latest.as_ref().unwrap_or(placement).sandbox;
            let mut last_error = revoked();
            for (index, binding) in bindings.iter().enumerate() {
                match self.redeem_now(sandbox, binding, trace) {
                    Ok(caller) => return Ok((index, caller)),
                    Err(error) => last_error = error,
                }
            }
            Err(last_error)
        };
        self.retry_during_lag(attempt).await
    }

    /// Redeems a token that is bound to an API key but to no sandbox.
    pub async fn redeem_key(
        &self,
        tenant: &str,
        binding: &Binding,
        trace: &Trace,
    ) -> Result<Caller> {
        self.retry_during_lag(|| self.token_holder(tenant, binding, trace)).await
    }

    fn token_holder(&self, tenant: &str, binding: &Binding, trace: &Trace) -> Result<Caller> {
        let Some(id) = &binding.key else {
            return Ok(Caller::on_behalf_of(tenant.into(), trace.clone()));
        };
        let key = self.keyring.borrow().by_id(tenant, id).ok_or_else(|| {
            Code::Unauthorized
                .because("the API key that obtained the token has been revoked or has expired")
        })?;
        Caller::token_holder(key, trace.clone())
    }

    /// Retries for a short time, because the gateway that signed a token may have learned of its
    /// key or generation before this one.
    async fn retry_during_lag<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let (deadline, mut backoff) = (Instant::now() + self.limits.watch_lag, Backoff::new());
        loop {
            match attempt() {
                Err(_) if Instant::now() < deadline => {}
                outcome => return outcome,
            }
            backoff.wait().await;
        }
    }
}

fn no_such_key() -> Error {
    Code::Unauthorized.because("the API key is not valid")
}
