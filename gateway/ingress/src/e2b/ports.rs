//! Authenticates requests with E2B's headers for a sandbox's other ports. [`crate::ports`] forwards
//! them.

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{Request, State},
    middleware,
    response::Response,
};
use coppice_proto::{Code, Error};

use super::{
    SANDBOX_ID, SANDBOX_PORT, errors, identity_env, target_port,
    tokens::{ACCESS_HEADER, TRAFFIC_HEADER, Token},
};
use crate::{
    ports::{PortProxy, set_interpreter_env},
    service::{Caller, PortGrant, Trace, invalid},
    web::{ApiResult, PortRequest, wrap_request},
};

pub fn router(proxy: Arc<PortProxy>) -> Router {
    Router::new()
        .fallback(serve)
        .layer(middleware::map_response(errors::render_sandbox))
        .layer(middleware::from_fn(wrap_request))
        .layer(Extension(PortRequest))
        .with_state(proxy)
}

async fn serve(
    State(proxy): State<Arc<PortProxy>>,
    Extension(trace): Extension<Trace>,
    mut request: Request,
) -> ApiResult<Response> {
    let (port, host) =
        target_port(&proxy, &request).ok_or_else(|| invalid("it names no sandbox"))??;
    let (id, signer) = (port.sandbox.as_str(), proxy.services.auth.signer()?);
    let [access, traffic] = [Token::Access, Token::Traffic]
        .map(|it| it.verify(request.headers(), &signer, &port.sandbox));
    let (has_access, has_token) = (access.is_some(), access.is_some() || traffic.is_some());
    let found = proxy.services.routes.locate(&port.sandbox, has_token).await?;
    // A client with no token must not learn that a sandbox created by the native API exists.
    let found = found
        .filter(|it| has_token || it.sandbox.exposure.is_some() || port.is_public(&it.sandbox));
    let placement = found.ok_or_else(|| errors::missing(id))?;

    let is_open = placement.sandbox.exposure.as_ref().is_some_and(|exposure| exposure.public);
    let path = request.uri().path();
    let is_public = port.is_public(&placement.sandbox) || (is_open && path == "/health");
    let (caller, has_valid_token) = if is_public {
        let is_valid = |it| proxy.services.auth.redeem_now(&placement.sandbox, it, &trace).is_ok();
        let has_valid_token = access.iter().chain(&traffic).any(is_valid);
        (Caller::on_behalf_of(placement.sandbox.tenant.clone(), trace), has_valid_token)
    } else {
        let runs_code = port.is_interpreter() && !runs_no_code(path);
        let bindings = Vec::from_iter(access.into_iter().chain(traffic.filter(|_| !runs_code)));
        if bindings.is_empty() {
            return Err(no_token(is_open || has_token, runs_code).into());
        }
        (proxy.services.auth.redeem(&placement, &bindings, &trace).await?.1, true)
    };

    let headers = request.headers_mut();
    // A server may have an `X-Access-Token` of its own, which must get through.
    let ours = [SANDBOX_ID, SANDBOX_PORT, TRAFFIC_HEADER].into_iter();
    ours.chain(has_access.then_some(ACCESS_HEADER)).for_each(|name| drop(headers.remove(name)));
    let mut grant = PortGrant::granted(port, &placement, caller);
    if let Some(variables) = &mut grant.interpreter_env {
        variables.extend(identity_env(&placement.sandbox));
        set_interpreter_env(headers, variables);
    }
    Ok(proxy.forward(&grant, has_valid_token, host, request).await.map_err(
        |error| match error.code {
            Code::NotFound => Error { code: Code::SandboxFailed, ..error },
            _ => error,
        },
    )?)
}

fn no_token(reaches_other_ports: bool, runs_code: bool) -> Error {
    if !reaches_other_ports {
        let advice = "this sandbox's ports need its token in `E2B-Traffic-Access-Token`";
        return Code::Forbidden.because(advice);
    }
    let header = if runs_code { "X-Access-Token" } else { "E2B-Traffic-Access-Token" };
    Code::Unauthorized
        .because(format!("the code interpreter needs the sandbox's token in `{header}`"))
}

/// The interpreter's routes on which clients send no access token. Any other spelling needs one.
fn runs_no_code(path: &str) -> bool {
    let is_id = |id: &str| {
        !id.is_empty() && id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    match path.split('/').collect::<Vec<_>>()[..] {
        ["", "health" | "contexts"] => true,
        ["", "contexts", id] | ["", "contexts", id, "restart"] => is_id(id),
        _ => false,
    }
}
