//! What every token is bound to: the API key that obtained it, and its sandbox's token generation.
//!
//! A token spells its binding out, and its signature covers that. A gateway checks the signature,
//! and then redeems the binding against its own copy of the keys and routes, with no leader. The
//! [`Caller`] that results ends when the key does, or when the generation rises.

use std::{fmt, sync::Arc};

use coppice_proto::{
    Code, Result,
    cluster::{Sandbox, UpdateRequest},
};
use tokio::time::Instant;

use super::{
    Caller, Operations, Placement, Repeat, Trace, backoff::Backoff, call, generations::revoked,
};

/// The default is that of the first release's tokens, which name no key and show no binding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    pub generation: u32,
    /// The key's id.
    pub key: Option<String>,
}

impl Binding {
    /// For a token that the caller obtains now.
    pub fn new(caller: &Caller, sandbox: &Sandbox) -> Result<Self> {
        Ok(Self { generation: sandbox.token_generation, key: Some(caller.key()?.id.clone()) })
    }

    /// Takes the binding off the end of a token.
    pub fn split(token: &str) -> Option<(&str, Self)> {
        let Some((start, binding)) = token.split_once('.') else {
            return Some((token, Self::default()));
        };
        let (generation, key) = binding.split_once('.')?;
        Some((start, Self { generation: generation.parse().ok()?, key: Some(key.into()) }))
    }

    /// Those of the tokens that the sandbox's record knows of, which are few.
    pub fn on_record(sandbox: &Sandbox) -> impl Iterator<Item = Self> {
        Self::current(sandbox, sandbox.token_keys.iter().cloned())
    }

    fn current(
        sandbox: &Sandbox,
        keys: impl Iterator<Item = String>,
    ) -> impl Iterator<Item = Self> {
        let generation = sandbox.token_generation;
        let keyed = keys.map(move |key| Self { generation, key: Some(key) });
        keyed.chain((generation == 0).then(Self::default))
    }
}

/// As it follows a token, and whatever that token signs.
impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.as_ref().map_or(Ok(()), |key| write!(f, ".{}.{key}", self.generation))
    }
}

impl Operations {
    /// As [`Binding::new`], and sees that [`Binding::on_record`] has it.
    pub async fn record_binding(&self, caller: &Caller, sandbox: &Sandbox) -> Result<Binding> {
        let token_key = caller.key()?.id.clone();
        if sandbox.token_keys.contains(&token_key) {
            return Binding::new(caller, sandbox);
        }
        let request =
            UpdateRequest { sandbox: sandbox.id.clone(), token_key, ..Default::default() };
        let aside = caller.aside();
        let route = call!(self.scheduler().update_sandbox, &aside, Repeat::Safe, request).await?;
        Binding::new(caller, &self.learn(route).sandbox)
    }

    /// Every binding that could be redeemed for the sandbox.
    pub fn possible_bindings(&self, sandbox: &Sandbox) -> impl Iterator<Item = Binding> {
        let keys = self.keyring.borrow().ids_of(&sandbox.tenant);
        Binding::current(sandbox, keys.into_iter())
    }

    /// The holder of a token whose signature is good, unless the token has been revoked.
    pub fn redeem_now(
        &self,
        sandbox: &Sandbox,
        binding: &Binding,
        trace: &Trace,
    ) -> Result<Caller> {
        if binding.generation != sandbox.token_generation {
            return Err(revoked());
        }
        let caller = self.holder(&sandbox.tenant, binding, trace)?;
        Ok(caller.limited_to(self.generations.follow(sandbox)))
    }

    /// Redeems the first of these bindings that holds, and says which that was.
    pub async fn redeem(
        &self,
        placement: &Arc<Placement>,
        bindings: &[Binding],
        trace: &Trace,
    ) -> Result<(usize, Caller)> {
        let attempt = || {
            let latest = self.routes.read().by_id(&placement.sandbox.id);
            let sandbox = &latest.as_ref().unwrap_or(placement).sandbox;
            let mut refusal = revoked();
            for (index, binding) in bindings.iter().enumerate() {
                match self.redeem_now(sandbox, binding, trace) {
                    Ok(caller) => return Ok((index, caller)),
                    Err(error) => refusal = error,
                }
            }
            Err(refusal)
        };
        self.allowing_for_lag(attempt).await
    }

    /// For a token that is for no sandbox.
    pub async fn redeem_key(
        &self,
        tenant: &str,
        binding: &Binding,
        trace: &Trace,
    ) -> Result<Caller> {
        self.allowing_for_lag(|| self.holder(tenant, binding, trace)).await
    }

    fn holder(&self, tenant: &str, binding: &Binding, trace: &Trace) -> Result<Caller> {
        let Some(id) = &binding.key else {
            return Ok(Caller::on_behalf_of(tenant.into(), trace.clone()));
        };
        let key = self.keyring.borrow().by_id(tenant, id).ok_or_else(|| {
            Code::Unauthorized.because("the API key that obtained the token has been revoked")
        })?;
        Caller::delegated_by(key, trace.clone())
    }

    /// The gateway that signed a token may have heard of its key or its generation before this one.
    async fn allowing_for_lag<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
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
