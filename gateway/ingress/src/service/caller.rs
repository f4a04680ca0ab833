//! Who is making a request, and when their access ends.

use std::{future::pending, sync::Arc};

use coppice_proto::{Call, Code, Error, Idempotency, Result, cluster::Sandbox};
use futures::future::OptionFuture;
use tonic::Request;

use super::{generations::TokenGeneration, keyring::Key};

/// The tenant and credentials that a request acts with, and its trace context.
#[derive(Clone, Debug)]
pub struct Caller {
    pub(super) call: Call,
    /// The API key that was presented, or that obtained the token that was presented.
    key: Option<Arc<Key>>,
    /// Always false for a token's holder, even if an admin key obtained the token.
    admin: bool,
    /// Set for the holder of a sandbox's token.
    generation: Option<TokenGeneration>,
}

/// The trace context and request id that every call made for a request carries.
#[derive(Clone, Default)]
pub struct Trace {
    pub traceparent: String,
    pub request_id: String,
}

impl Caller {
    pub fn with_key(key: Arc<Key>, trace: Trace) -> Result<Self> {
        Ok(Self { admin: key.admin, ..Self::token_holder(key, trace)? })
    }

    /// The holder of a token that this key obtained.
    pub(super) fn token_holder(key: Arc<Key>, trace: Trace) -> Result<Self> {
        key.check()?;
        Ok(Self { key: Some(key.clone()), ..Self::on_behalf_of(key.tenant.clone(), trace) })
    }

    /// A caller whose access depends on no key, such as a client of a public port.
    pub fn on_behalf_of(tenant: String, Trace { traceparent, request_id }: Trace) -> Self {
        let call = Call { tenant, traceparent, request_id, ..Call::default() };
        Self { call, key: None, admin: false, generation: None }
    }

    pub(super) fn limited_to(self, generation: TokenGeneration) -> Self {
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
                Some(error) = OptionFuture::from(generation.map(TokenGeneration::ended)) => error,
                else => pending().await,
            }
        }
    }

    /// Cancels the work if the caller's access ends first.
    pub async fn until_revoked<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            error = self.ended() => Err(error),
            done = work => Ok(done),
        }
    }

    /// Checks the token again, because a call may use a newer record than the one that admitted its
    /// caller.
    pub(super) fn check_token(&self, sandbox: &Sandbox) -> Result<()> {
        self.generation.as_ref().map_or(Ok(()), |generation| generation.check(sandbox))
    }

    pub fn key(&self) -> Result<&Key> {
        self.key.as_deref().ok_or_else(|| Code::Internal.because("this route has no gate"))
    }

    pub fn tenant(&self) -> &str {
        &self.call.tenant
    }

    pub fn require_admin(&self) -> Result<()> {
        if self.admin {
            return Ok(());
        }
        Err(Code::Forbidden.because("this acts on the whole cluster, so use an admin key"))
    }

    /// Wraps a message in a gRPC request that carries the caller's metadata.
    pub(super) fn request<T>(&self, message: T) -> Request<T> {
        self.call.request(message)
    }

    /// Returns a caller for auxiliary calls, which must not use up the idempotency key.
    pub fn without_idempotency(&self) -> Self {
        self.clone().with_idempotency(None)
    }
}
