//! Which sandbox a request is for, whether it may use it, and as which user.

use std::sync::Arc;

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
    cluster::{BASE_TEMPLATE, Sandbox},
};
use http::{HeaderMap, Method, StatusCode, header::AUTHORIZATION};

use super::{connect, transfer::FileQuery};
use crate::{
    e2b::{
        addressee,
        errors::missing,
        tokens::{Signature, Token},
    },
    limits::SIGNATURE_SEARCH,
    ports::Front,
    service::{
        Binding, Caller, Placement, SandboxRef, Services, Signer, Trace, invalid, refusal,
        rolled_back,
    },
    web::{Answer, Shared, query, revocable_answer},
};

/// A request that has been let in.
#[derive(Clone)]
pub struct Visit {
    pub services: Shared,
    pub caller: Caller,
    /// As the agent takes it.
    pub user: String,
    sandbox: SandboxRef,
    placement: Arc<Placement>,
}

impl Visit {
    pub fn sandbox(&self) -> &SandboxRef {
        &self.sandbox
    }

    /// As it was when the request came.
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

/// What a request shows in order to be let in.
enum Proof {
    Token(SandboxId, Binding),
    Signature(Box<Signature>),
}

/// Puts the [`Visit`] in the request's extensions.
pub async fn admit(
    State(front): State<Arc<Front>>,
    Extension(trace): Extension<Trace>,
    mut request: Request,
    next: Next,
) -> Answer<Response> {
    let services = &front.services;
    let (named, signer) = (addressee(&front, &request).transpose()?, services.auth.signer()?);
    let named = named.map(|(port, _)| port.sandbox);
    let (proof, user) = read_proof(&signer, named.as_ref(), &request)?;
    let (placement, binding) = match proof {
        Proof::Token(id, binding) => {
            (services.routes.locate(&id, true).await?.ok_or_else(|| missing(id.as_str()))?, binding)
        }
        Proof::Signature(signature) => signatory(services, &signer, named, &signature).await?,
    };
    let (_, caller) = services.auth.redeem(&placement, &[binding], &trace).await?;
    services.auth.charge(&caller)?;
    let user = user.unwrap_or_else(|| default_user(&placement.sandbox).into());
    let sandbox = SandboxRef::from(&placement.sandbox);
    let visit = Visit { services: Arc::clone(services), caller, user, sandbox, placement };
    request.extensions_mut().insert(visit.clone());

    let response = visit.caller.unless_ended(next.run(request)).await?;
    // The sandbox may have gone, or gone back, meanwhile. That must not read as a missing file.
    if response.extensions().get().is_some_and(|it: &Error| it.code == Code::NotFound) {
        let now = visit.locate().await?.ok_or_else(|| missing(&visit.record().id))?;
        if now.sandbox.generation != visit.record().generation {
            return Err(rolled_back(&now.sandbox).into());
        }
    }
    if connect::is_stream(&response) {
        // It watches its caller itself, so that it can say why it ends.
        return Ok(response);
    }
    Ok(response.map(|body| revocable_answer(body, &visit.caller)))
}

/// It needs no token, but wakes a sandbox only for one who has it.
pub async fn health(
    State(front): State<Arc<Front>>,
    Extension(trace): Extension<Trace>,
    request: Request,
) -> Answer<StatusCode> {
    let (port, _) = addressee(&front, &request).ok_or_else(unnamed)??;
    let (services, id) = (&front.services, port.sandbox.as_str());
    let binding = Token::Access.shown(request.headers(), &services.auth.signer()?, id);
    let found = services.routes.locate(&port.sandbox, binding.is_some()).await?;
    let sandbox = &found.ok_or_else(|| missing(id))?.sandbox;
    let Some(caller) = binding.and_then(|it| services.auth.redeem_now(sandbox, &it, &trace).ok())
    else {
        // A stranger learns nothing of a sandbox that the native API made.
        let is_up = sandbox.exposure.is_some() && refusal(sandbox).is_none();
        return if is_up { Ok(StatusCode::NO_CONTENT) } else { Err(missing(id).into()) };
    };
    match services.agents.rouse(&caller, &sandbox.into()).await {
        Err(error) if error.code == Code::NotFound => Err(missing(id).into()),
        roused => Ok(roused.map(|()| StatusCode::NO_CONTENT)?),
    }
}

/// The request's token or signature, and the user that it names.
fn read_proof(
    signer: &Signer,
    named: Option<&SandboxId>,
    request: &Request,
) -> Result<(Proof, Option<String>)> {
    let token = named.and_then(|id| {
        Some(Proof::Token(id.clone(), Token::Access.shown(request.headers(), signer, id.as_str())?))
    });
    if request.uri().path() != "/files" {
        return Ok((token.ok_or_else(no_token)?, basic_user(request.headers())?));
    }
    let query: FileQuery = query::parse(request.uri().query().unwrap_or_default())?;
    let proof = match token {
        Some(token) => token,
        None => Proof::Signature(Box::new(read_signature(request.method(), &query)?)),
    };
    Ok((proof, query.username.filter(|name| !name.is_empty())))
}

fn read_signature(method: &Method, query: &FileQuery) -> Result<Signature> {
    let FileQuery { path, username, signature, expiry } = query;
    let operation = if method == Method::POST { "write" } else { "read" };
    let [path, user] = [path, username].map(|text| text.as_deref().unwrap_or_default());
    let signature = signature.as_ref().ok_or_else(no_token)?;
    let signature = Signature::new(signature, path, operation, user, *expiry)
        .ok_or_else(|| Code::Unauthorized.because("invalid signature"))?;
    if expiry.is_some_and(|expiry| expiry < (Timestamp::now().unix_ms() / 1000).cast_signed()) {
        // Clients know these words.
        return Err(Code::Unauthorized.because("signature is already expired"));
    }
    Ok(signature)
}

/// Whose access token made the signature. Clients put no part of the token in the URL, so each
/// candidate is tried: the tenant's keys for one sandbox, or else every sandbox's few on record.
async fn signatory(
    services: &Services,
    signer: &Signer,
    named: Option<SandboxId>,
    signature: &Signature,
) -> Result<(Arc<Placement>, Binding)> {
    if let Some(id) = named {
        let found = services.routes.locate(&id, false).await?.and_then(|placement| {
            let is_it = |binding: &Binding| signature.is_by(signer, id.as_str(), binding);
            let binding = services.auth.possible_bindings(&placement.sandbox).find(is_it)?;
            Some((placement, binding))
        });
        let wrong = "invalid signature, or its token was revoked";
        return found.ok_or_else(|| Code::Unauthorized.because(wrong));
    }
    let candidates = services.routes.placed(SIGNATURE_SEARCH).ok_or_else(|| {
        invalid(format!(
            "this URL names no sandbox, and more than {SIGNATURE_SEARCH} are running; \
             unset E2B_SANDBOX_URL, so that URLs have their sandbox's host name"
        ))
    })?;
    let found = candidates.into_iter().find_map(|placement| {
        let is_it = |binding: &Binding| signature.is_by(signer, &placement.sandbox.id, binding);
        let binding = Binding::on_record(&placement.sandbox).find(is_it)?;
        Some((placement, binding))
    });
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

/// With `?`, a template's own user comes first. The oldest agents lack that, and are all in `base`.
fn default_user(sandbox: &Sandbox) -> &'static str {
    if sandbox.template == BASE_TEMPLATE { "user" } else { "?user" }
}

fn no_token() -> Error {
    Code::Unauthorized.because("send the sandbox's access token as `X-Access-Token`")
}

fn unnamed() -> Error {
    invalid("the request names no sandbox")
}
