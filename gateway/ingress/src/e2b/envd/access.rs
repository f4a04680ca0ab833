//! Which sandbox a request is for, whether it may use it, and as which user.

use std::{iter::repeat, sync::Arc};

use axum::{
    Extension,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use coppice_proto::{
    Code, Error, Result, SandboxId,
    api::{GuestPath, Timestamp},
    cluster::Sandbox,
};
use http::{HeaderMap, Method, StatusCode, header::AUTHORIZATION};

use super::{connect, transfer::FileQuery};
use crate::{
    e2b::{
        errors::missing,
        target_port,
        tokens::{Signature, Token},
    },
    limits::{SIGNATURE_SEARCH_SANDBOXES, UNNAMED_SIGNATURE_SEARCH_KEYS},
    ports::PortProxy,
    service::{
        Binding, Caller, Placement, SandboxRef, Services, Signer, Trace, invalid, rolled_back,
        unavailable_reason,
    },
    web::{ApiResult, AppState, query, revocable_response},
};

/// In the agent's syntax: the template's own user if it has one, or else `user`, or else root.
const DEFAULT_USER: &str = "?user";

/// An authenticated request to one sandbox.
#[derive(Clone)]
pub struct EnvdContext {
    pub services: AppState,
    pub caller: Caller,
    /// The user, in the agent's syntax.
    pub user: String,
    sandbox: SandboxRef,
    placement: Arc<Placement>,
}

impl EnvdContext {
    pub fn sandbox(&self) -> &SandboxRef {
        &self.sandbox
    }

    /// The record as it was when the request arrived.
    pub fn record(&self) -> &Sandbox {
        &self.placement.sandbox
    }

    /// The empty path is the user's home.
    pub fn at(&self, path: &str) -> GuestPath {
        GuestPath::new(if path.is_empty() { "~" } else { path }).user(&self.user)
    }

    /// The sandbox as it is now, unless it has been deleted.
    pub async fn locate(&self) -> Result<Option<Arc<Placement>>> {
        self.services.routes.locate(&self.record().id.parse()?, true).await
    }
}

/// What a request presents to authenticate.
enum Credential {
    Token(SandboxId, Binding),
    Signature(Box<Signature>),
}

/// Puts the [`EnvdContext`] in the request's extensions.
pub async fn admit(
    State(proxy): State<Arc<PortProxy>>,
    Extension(trace): Extension<Trace>,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let services = &proxy.services;
    let (named, signer) = (target_port(&proxy, &request).transpose()?, services.auth.signer()?);
    let named = named.map(|(port, _)| port.sandbox);
    let (credential, user) = read_credential(&signer, named.as_ref(), &request)?;
    let (placement, binding) = match credential {
        Credential::Token(id, binding) => {
            (services.routes.locate(&id, true).await?.ok_or_else(|| missing(id.as_str()))?, binding)
        }
        Credential::Signature(signature) => {
            find_signer(services, &signer, named, &signature).await?
        }
    };
    let (_, caller) = services.auth.redeem(&placement, &[binding], &trace).await?;
    services.auth.check_rate_limit(&caller)?;
    let user = user.unwrap_or_else(|| DEFAULT_USER.into());
    let sandbox = SandboxRef::from(&placement.sandbox);
    let context = EnvdContext { services: Arc::clone(services), caller, user, sandbox, placement };
    request.extensions_mut().insert(context.clone());

    let response = context.caller.until_revoked(next.run(request)).await?;
    // The sandbox may have been deleted or rolled back meanwhile. That must not be reported as a
    // missing file.
    if response.extensions().get().is_some_and(|it: &Error| it.code == Code::NotFound) {
        let now = context.locate().await?.ok_or_else(|| missing(&context.record().id))?;
        if now.sandbox.generation != context.record().generation {
            return Err(rolled_back(&now.sandbox).into());
        }
    }
    if connect::is_stream(&response) {
        // A stream watches for revocation itself, so that its last frame can say why it ends.
        return Ok(response);
    }
    Ok(response.map(|body| revocable_response(body, &context.caller)))
}

/// Needs no token, but wakes the sandbox only for a client that has one.
pub async fn health(
    State(proxy): State<Arc<PortProxy>>,
    Extension(trace): Extension<Trace>,
    request: Request,
) -> ApiResult<StatusCode> {
    let (port, _) = target_port(&proxy, &request).ok_or_else(unnamed)??;
    let (services, id) = (&proxy.services, port.sandbox.as_str());
    let binding = Token::Access.verify(request.headers(), &services.auth.signer()?, &port.sandbox);
    let found = services.routes.locate(&port.sandbox, binding.is_some()).await?;
    let sandbox = &found.ok_or_else(|| missing(id))?.sandbox;
    let Some(caller) = binding.and_then(|it| services.auth.redeem_now(sandbox, &it, &trace).ok())
    else {
        // A client with no token must not learn that a sandbox created by the native API exists.
        let is_up = sandbox.exposure.is_some() && unavailable_reason(sandbox).is_none();
        return if is_up { Ok(StatusCode::NO_CONTENT) } else { Err(missing(id).into()) };
    };
    match services.agents.ensure_running(&caller, &sandbox.into()).await {
        Err(error) if error.code == Code::NotFound => Err(missing(id).into()),
        running => Ok(running.map(|()| StatusCode::NO_CONTENT)?),
    }
}

/// The request's token or signature, and the user that it names.
fn read_credential(
    signer: &Signer,
    named: Option<&SandboxId>,
    request: &Request,
) -> Result<(Credential, Option<String>)> {
    let token = named.and_then(|id| {
        Some(Credential::Token(id.clone(), Token::Access.verify(request.headers(), signer, id)?))
    });
    if request.uri().path() != "/files" {
        return Ok((token.ok_or_else(no_token)?, basic_user(request.headers())?));
    }
    let query: FileQuery = query::parse(request.uri().query().unwrap_or_default())?;
    let credential = match token {
        Some(token) => token,
        None => Credential::Signature(Box::new(read_signature(request.method(), &query)?)),
    };
    Ok((credential, query.username.filter(|name| !name.is_empty())))
}

fn read_signature(method: &Method, query: &FileQuery) -> Result<Signature> {
    let FileQuery { path, username, signature, expiry } = query;
    let operation = if method == Method::POST { "write" } else { "read" };
    let [path, user] = [path, username].map(|text| text.as_deref().unwrap_or_default());
    let signature = signature.as_ref().ok_or_else(no_token)?;
    let signature = Signature::new(signature, path, operation, user, *expiry)
        .ok_or_else(|| Code::Unauthorized.because("invalid signature"))?;
    if expiry.is_some_and(|expiry| expiry < (Timestamp::now().unix_ms() / 1000).cast_signed()) {
        // Clients match on this message.
        return Err(Code::Unauthorized.because("signature is already expired"));
    }
    Ok(signature)
}

/// Finds the access token that made the signature. Clients put no part of the token in the URL, so
/// candidates are tried: the keys that could have obtained one if the sandbox is named, or else
/// a few for each sandbox: those on its record, and then its newest short-lived ones.
async fn find_signer(
    services: &Services,
    signer: &Signer,
    named: Option<SandboxId>,
    signature: &Signature,
) -> Result<(Arc<Placement>, Binding)> {
    if let Some(id) = named {
        let found = services.routes.locate(&id, false).await?.and_then(|placement| {
            let matches = |binding: &Binding| signature.is_signed_by(signer, id.as_str(), binding);
            let binding = services.auth.possible_bindings(&placement.sandbox).find(matches)?;
            Some((placement, binding))
        });
        let wrong = "invalid signature, or its token was revoked";
        return found.ok_or_else(|| Code::Unauthorized.because(wrong));
    }
    let candidates = services.routes.placed(SIGNATURE_SEARCH_SANDBOXES).ok_or_else(|| {
        invalid(format!(
            "this URL names no sandbox, and more than {SIGNATURE_SEARCH_SANDBOXES} are running; \
             unset E2B_SANDBOX_URL, so that URLs have their sandbox's host name"
        ))
    })?;
    let on_record =
        candidates.iter().flat_map(|it| repeat(it).zip(Binding::on_record(&it.sandbox)));
    let short_lived = candidates.iter().flat_map(|it| {
        repeat(it)
            .zip(services.auth.short_lived_bindings(&it.sandbox, UNNAMED_SIGNATURE_SEARCH_KEYS))
    });
    let found = on_record
        .chain(short_lived)
        .find(|(placement, binding)| signature.is_signed_by(signer, &placement.sandbox.id, binding))
        .map(|(placement, binding)| (Arc::clone(placement), binding));
    let unowned = "invalid signature, or its token was revoked, or its sandbox is not running";
    found.ok_or_else(|| Code::Unauthorized.because(unowned))
}

fn basic_user(headers: &HeaderMap) -> Result<Option<String>> {
    let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let Some(encoded) = value.and_then(|value| value.strip_prefix("Basic ")) else {
        return Ok(None);
    };
    let pair = BASE64.decode(encoded).ok().and_then(|pair| String::from_utf8(pair).ok());
    let (name, _) = pair.as_ref().and_then(|pair| pair.split_once(':')).ok_or_else(|| {
        Code::Unauthorized.because("`Authorization` must be `Basic` and the base64 of `USER:`")
    })?;
    Ok(Some(name.to_owned()).filter(|name| !name.is_empty()))
}

fn no_token() -> Error {
    Code::Unauthorized.because("send the sandbox's access token as `X-Access-Token`")
}

fn unnamed() -> Error {
    invalid("the request names no sandbox")
}
