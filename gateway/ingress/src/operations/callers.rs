//! Who is asking, and whether they may.

use std::{future::pending, sync::Arc};

use bytes::Bytes;
use coppice_proto::{
    ApiKey, Call, Code, Error, Idempotency, Result,
    cluster::{ListKeysRequest, Sandbox},
};
use futures::future::OptionFuture;
use tokio::time::{Instant, timeout};
use tonic::Request;

use super::{Key, Operations, answer, generations::Generation};

/// Who is asking, and as part of what.
#[derive(Clone, Debug)]
pub struct Caller {
    pub(super) call: Call,
    /// The key that was shown, or that obtained the token that was shown.
    key: Option<Arc<Key>>,
    /// Never true of a token's holder.
    admin: bool,
    /// Set for the holder of a sandbox's token.
    generation: Option<Generation>,
}

/// What the calls that are made for a request say of it.
#[derive(Clone, Default)]
pub struct Trace {
    pub traceparent: String,
    pub request_id: String,
}

impl Operations {
    /// The key, if it has not been revoked. It may have expired.
    pub async fn identify(&self, secret: &ApiKey) -> Result<Arc<Key>> {
        self.ready()?;
        let digest = secret.digest();
        if let Some(key) = self.keyring.borrow().key(&digest) {
            return Ok(key);
        }
        if !secret.is_well_formed() {
            return Err(no_such_key());
        }
        let found = timeout(self.limits.key_time, Box::pin(self.await_key(&digest))).await;
        found.unwrap_or_else(|_| {
            Err(Code::Unavailable.because(
                "this gateway does not know the API key, and no scheduler could say if it is new",
            ))
        })
    }

    /// Counts a request against its tenant's rate.
    pub fn charge(&self, caller: &Caller) -> Result<()> {
        self.keyring.borrow().charge(&caller.call.tenant, Instant::now())
    }

    /// A key that was just made through another gateway may still be on its way here. Only the
    /// watch lets one in, so that no late answer can bring a revoked key back.
    async fn await_key(&self, digest: &[u8]) -> Result<Arc<Key>> {
        let mut keyring = self.keyring.subscribe();
        let arrival = async {
            let keyring = keyring.wait_for(|keyring| keyring.key(digest).is_some()).await;
            keyring.ok().and_then(|keyring| keyring.key(digest)).ok_or_else(no_such_key)
        };
        let denial = async {
            let turn = self.key_lookups.acquire().await;
            let digest = Some(Bytes::copy_from_slice(digest));
            let found = self.admin().list_keys(ListKeysRequest { tenant: None, digest }).await;
            drop(turn);
            match answer(found) {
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

impl Caller {
    pub fn holding(key: Arc<Key>, trace: Trace) -> Result<Self> {
        Ok(Self { admin: key.admin, ..Self::delegated_by(key, trace)? })
    }

    /// The holder of a token that this key obtained.
    pub(super) fn delegated_by(key: Arc<Key>, trace: Trace) -> Result<Self> {
        key.check()?;
        Ok(Self { key: Some(key.clone()), ..Self::on_behalf_of(key.tenant.clone(), trace) })
    }

    /// One whose access rests on no key.
    pub fn on_behalf_of(tenant: String, Trace { traceparent, request_id }: Trace) -> Self {
        let call = Call { tenant, traceparent, request_id, ..Call::default() };
        Self { call, key: None, admin: false, generation: None }
    }

    pub(super) fn limited_to(self, generation: Generation) -> Self {
        Self { generation: Some(generation), ..self }
    }

    #[must_use]
    pub fn with_idempotency(mut self, idempotency: Option<Idempotency>) -> Self {
        self.call.idempotency = idempotency;
        self
    }

    /// Resolves when the caller's key is revoked or expires, or the caller's token is revoked.
    pub fn ended(&self) -> impl Future<Output = Error> + Send + use<> {
        let (key, generation) = (self.key.clone(), self.generation.clone());
        async move {
            tokio::select! {
                Some(error) = OptionFuture::from(key.as_deref().map(Key::ended)) => error,
                Some(error) = OptionFuture::from(generation.map(Generation::ended)) => error,
                else => pending().await,
            }
        }
    }

    /// Gives the work up if the caller's access ends first.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            error = self.ended() => Err(error),
            done = work => Ok(done),
        }
    }

    /// The record that a call goes by can be later than the one that let its caller in.
    pub(super) fn check_token(&self, sandbox: &Sandbox) -> Result<()> {
        self.generation.as_ref().map_or(Ok(()), |generation| generation.check(sandbox))
    }

    pub fn key(&self) -> Result<&Key> {
        self.key.as_deref().ok_or_else(|| Code::Internal.because("this route has no gate"))
    }

    pub fn tenant(&self) -> &str {
        &self.call.tenant
    }

    pub fn must_be_admin(&self) -> Result<()> {
        if self.admin {
            return Ok(());
        }
        Err(Code::Forbidden.because("this acts on the whole cluster, so use an admin key"))
    }

    /// The call that the caller asked for.
    pub(super) fn request<T>(&self, message: T) -> Request<T> {
        self.call.request(message)
    }

    /// For calls made along the way, which must not use up the idempotency key.
    pub fn aside(&self) -> Self {
        self.clone().with_idempotency(None)
    }
}

fn no_such_key() -> Error {
    Code::Unauthorized.because("the API key is not valid")
}
