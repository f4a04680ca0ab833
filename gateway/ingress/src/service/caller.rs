//! Who is making a request, what they may see, and when their access ends.

use std::{future::pending, sync::Arc};

use coppice_proto::{
    Call, Code, Error, Idempotency, Result,
    cluster::{Grant, Sandbox, Scope},
};
use futures::future::OptionFuture;
use tonic::Request;

use super::{generations::TokenGeneration, keyring::Key, routes::LabelAccess};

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
    /// The only generation of a sandbox whose VM the request may act on.
    pub(super) required_generation: Option<u32>,
    /// Set if the key is limited to labels. All clones of a request's caller share it.
    pub(super) label_access: Option<Arc<LabelAccess>>,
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
        let mut caller = Self::on_behalf_of(key.tenant.clone(), trace);
        caller.call.key.clone_from(&key.id);
        Ok(Self { label_access: LabelAccess::of(&key), key: Some(key), ..caller })
    }

    /// A caller whose access depends on no key, such as a client of a public port.
    pub fn on_behalf_of(tenant: String, Trace { traceparent, request_id }: Trace) -> Self {
        let call = Call { tenant, traceparent, request_id, ..Call::default() };
        Self {
            call,
            key: None,
            admin: false,
            generation: None,
            required_generation: None,
            label_access: None,
        }
    }

    pub(super) fn limited_to(self, generation: TokenGeneration) -> Self {
        Self { generation: Some(generation), ..self }
    }

    #[must_use]
    pub fn in_generation(self, required_generation: Option<u32>) -> Self {
        Self { required_generation, ..self }
    }

    /// A narrow key has idempotency keys of its own, so that it can neither get another key's answer
    /// nor use up the key that another is about to send.
    #[must_use]
    pub fn with_idempotency(mut self, mut idempotency: Option<Idempotency>) -> Self {
        if let Some(Idempotency { key, .. }) = &mut idempotency
            && !self.grant().is_full()
        {
            *key = format!("{}-{}", self.call.key, blake3::hash(key.as_bytes()));
        }
        self.call.idempotency = idempotency;
        self
    }

    /// Resolves when the caller's key is revoked or expires, the caller's token is revoked, or a
    /// sandbox that the caller has called leaves the key's reach.
    pub fn ended(&self) -> impl Future<Output = Error> + Send + use<> {
        let (key, generation) = (self.key.clone(), self.generation.clone());
        let labels = self.label_access.clone();
        async move {
            tokio::select! {
                Some(error) = OptionFuture::from(key.as_deref().map(Key::ended)) => error,
                Some(error) = OptionFuture::from(generation.map(TokenGeneration::ended)) => error,
                Some(error) = OptionFuture::from(labels.as_deref().map(LabelAccess::ended)) => error,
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

    /// A caller with no key is the gateway itself, or was admitted by a check of its own.
    pub fn grant(&self) -> &Grant {
        self.key.as_deref().map_or(Grant::full(), Key::grant)
    }

    pub(super) fn reaches(&self, sandbox: &Sandbox) -> bool {
        self.grant().reaches(&sandbox.id, &sandbox.labels)
    }

    /// Checks the key's reach and the token again, because a call may use a newer record than the
    /// one that admitted its caller.
    pub(super) fn check_access(&self, sandbox: &Sandbox) -> Result<()> {
        if !self.reaches(sandbox) {
            return Err(Code::NotFound.because(format!("there is no sandbox {}", sandbox.id)));
        }
        self.generation.as_ref().map_or(Ok(()), |generation| generation.check(sandbox))
    }

    /// Blanks what the caller may not see of a record. Variables need `use`, with which a command
    /// could print them. A policy's credentials are hidden even from the guest, so one that is not a
    /// reference to a secret needs `manage`.
    pub(super) fn redact(&self, sandbox: &mut Sandbox) {
        if !self.grant().allows(Scope::Use) {
            sandbox.env.values_mut().for_each(String::clear);
        }
        if !self.grant().allows(Scope::Manage)
            && let Some(network) = sandbox.network.as_mut().filter(|it| !it.credentials.is_empty())
        {
            network.source.clear();
            for credential in &mut network.credentials {
                let basic = credential.basic.iter_mut();
                let values = basic.flat_map(|basic| [&mut basic.username, &mut basic.password]);
                let values = values.chain([&mut credential.value]);
                values.filter(|value| !value.contains("${secret.")).for_each(String::clear);
            }
        }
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
