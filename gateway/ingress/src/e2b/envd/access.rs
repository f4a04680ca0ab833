//! Which sandbox a request is for, whether it may use it, and as which user.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use coppice_proto::{
    Code, Error, Result, SandboxId,
    api::{GuestPath, Timestamp},
    cluster::{BASE_TEMPLATE, Sandbox},
};
use http::{HeaderMap, Method, StatusCode, header::AUTHORIZATION};

use super::transfer::FileQuery;
use crate::{
    e2b::{
        addressee,
        errors::missing,
        tokens::{Signature, Token},
    },
    limits::SIGNATURE_SEARCH,
    native::{Answer, Failure, Shared, Trace, query},
    operations::{Caller, Operations, Placement, Signer, invalid, refusal},
    ports::Front,
};

/// A request that has been let in.
#[derive(Clone)]
pub struct Visit {
    pub operations: Shared,
    pub caller: Caller,
    /// As the agent takes it.
    pub user: String,
    placement: Arc<Placement>,
}

impl Visit {
    pub fn sandbox(&self) -> &str {
        &self.record().id
    }

    /// As it was when the request came.
    pub fn record(&self) -> &Sandbox {
        &self.placement.sandbox
    }

    /// The empty path is the user's home.
    pub fn at(&self, path: &str) -> GuestPath {
        GuestPath::new(if path.is_empty() { "~" } else { path }).user(&self.user)
    }
}

/// Puts the [`Visit`] in the request's extensions.
pub async fn admit(
    State(front): State<Arc<Front>>,
    Extension(trace): Extension<Trace>,
    mut request: Request,
    next: Next,
) -> Answer<Response> {
    let operations = &front.operations;
    let (id, user) = identify(&front, &request)?;
    let placement = operations.locate(&id, true).await?.ok_or_else(|| missing(id.as_str()))?;
    let caller = Caller::on_behalf_of(placement.sandbox.tenant.clone(), trace);
    operations.charge(&caller)?;
    let user = user.unwrap_or_else(|| default_user(&placement.sandbox).into());
    request.extensions_mut().insert(Visit {
        operations: Arc::clone(operations),
        caller,
        user,
        placement,
    });

    let response = next.run(request).await;
    // The sandbox may have gone meanwhile, which must not read as a missing file.
    let not_found = response.extensions().get().is_some_and(|it: &Error| it.code == Code::NotFound);
    if not_found && operations.locate(&id, true).await?.is_none() {
        return Ok(Failure::from(missing(id.as_str())).into_response());
    }
    Ok(response)
}

/// It needs no token, but wakes a sandbox only for one who has it.
pub async fn health(
    State(front): State<Arc<Front>>,
    Extension(trace): Extension<Trace>,
    request: Request,
) -> Answer<StatusCode> {
    let (port, _) = addressee(&front, &request).ok_or_else(unnamed)??;
    let (operations, id) = (&front.operations, port.sandbox.as_str());
    let invited = Token::Access.is_in(request.headers(), &operations.signer()?, id);
    let found = operations.locate(&port.sandbox, invited).await?;
    // A stranger learns nothing of a sandbox that the native API made.
    let found = found.filter(|it| invited || it.sandbox.exposure.is_some());
    let sandbox = &found.ok_or_else(|| missing(id))?.sandbox;
    if !invited {
        return refusal(sandbox).map_or(Ok(StatusCode::NO_CONTENT), |_| Err(missing(id).into()));
    }
    match operations.rouse(&Caller::on_behalf_of(sandbox.tenant.clone(), trace), id).await {
        Err(error) if error.code == Code::NotFound => Err(missing(id).into()),
        roused => Ok(roused.map(|()| StatusCode::NO_CONTENT)?),
    }
}

/// The sandbox that the request has a token or a signature for, and the user that it names.
fn identify(front: &Front, request: &Request) -> Result<(SandboxId, Option<String>)> {
    let named = addressee(front, request).transpose()?.map(|(port, _)| port.sandbox);
    let signer = front.operations.signer()?;
    let opened =
        named.clone().filter(|id| Token::Access.is_in(request.headers(), &signer, id.as_str()));
    if request.uri().path() != "/files" {
        return Ok((opened.ok_or_else(no_token)?, basic_user(request.headers())?));
    }
    let query: FileQuery = query::parse(request.uri().query().unwrap_or_default())?;
    let id = match opened {
        Some(id) => id,
        None => signatory(&front.operations, &signer, named, request.method(), &query)?,
    };
    Ok((id, query.username.filter(|name| !name.is_empty())))
}

fn signatory(
    operations: &Operations,
    signer: &Signer,
    named: Option<SandboxId>,
    method: &Method,
    FileQuery { path, username, signature, expiry }: &FileQuery,
) -> Result<SandboxId> {
    let wrong = || Code::Unauthorized.because("invalid signature");
    let operation = if method == Method::POST { "write" } else { "read" };
    let [path, user] = [path, username].map(|text| text.as_deref().unwrap_or_default());
    let signature = signature.as_ref().ok_or_else(no_token)?;
    let signature = Signature::new(signature, path, operation, user, *expiry).ok_or_else(wrong)?;
    if expiry.is_some_and(|expiry| expiry < (Timestamp::now().unix_ms() / 1000).cast_signed()) {
        // Clients know these words.
        return Err(Code::Unauthorized.because("signature is already expired"));
    }
    if let Some(id) = named {
        return signature.is_by(signer, id.as_str()).then_some(id).ok_or_else(wrong);
    }
    let candidates = operations.placed(SIGNATURE_SEARCH).ok_or_else(|| {
        invalid(format!(
            "this URL names no sandbox, and more than {SIGNATURE_SEARCH} are running; \
             unset E2B_SANDBOX_URL, so that URLs have their sandbox's host name"
        ))
    })?;
    let owner = candidates.iter().find(|it| signature.is_by(signer, &it.sandbox.id));
    let unowned = || Code::Unauthorized.because("invalid signature, or its sandbox is not running");
    owner.ok_or_else(unowned)?.sandbox.id.parse()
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
