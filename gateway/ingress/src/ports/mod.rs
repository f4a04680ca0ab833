//! The reverse proxy to the servers in sandboxes: HTTP, WebSocket and server-sent events.
//!
//! A request is for a port if its host name is under the `domain`, or if its headers name one. Its
//! `credentials` are taken out and checked. The `relay` then carries it over a tunnel, and the
//! response's `headers` are confined to the origin that it comes from. Both ways, the `address` that
//! the client uses is translated to and from the one that the server expects.

mod address;
mod credentials;
mod domain;
mod headers;
mod relay;
mod tls;

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{Request, State},
    middleware,
    response::{IntoResponse, Response},
};
use coppice_proto::{
    Code, Result,
    api::{PORT_HEADER, SANDBOX_HEADER},
};
use http::{
    HeaderMap, Method, StatusCode,
    header::{ACCEPT, CACHE_CONTROL, HOST, LOCATION, ORIGIN, SET_COOKIE},
    uri::Authority,
};
use tokio_util::either::Either;
use tower::ServiceExt;

use self::{
    address::{Address, Translation},
    credentials::Credentials,
};
use crate::{
    service::{Port, PortGrant, Services, Trace, invalid},
    web::{ApiError, Origin, PortRequest, allow_origins, wrap_request},
};

pub use self::{domain::PortDomain, headers::set_interpreter_env};

pub struct PortProxy {
    pub services: Arc<Services>,
    pub domain: PortDomain,
}

/// Serves the requests that are for a port, and passes the others to `api`. Pages of the allowed
/// `origins` may call the API, and a port that they choose by headers, which is on the API's origin.
pub fn route_or_else(api: Router, proxy: Arc<PortProxy>, origins: &[Origin]) -> Router {
    let api = allow_origins(api, origins).layer(Extension(proxy.domain.clone()));
    let ports = Router::new()
        .fallback(serve)
        .layer(middleware::from_fn(wrap_request))
        .layer(Extension(PortRequest));
    let ports = ports.with_state(proxy.clone());
    let ports_for_pages = allow_origins(ports.clone(), origins);
    Router::new().fallback_service(tower::service_fn(move |request: Request| {
        let has = |header: &str| request.headers().contains_key(header);
        let router = match proxy.by_host(&request) {
            None if !has(SANDBOX_HEADER) && !has(PORT_HEADER) => &api,
            None if has(ORIGIN.as_str()) && request.method() != Method::OPTIONS => &ports_for_pages,
            _ => &ports,
        };
        router.clone().oneshot(request)
    }))
}

async fn serve(
    State(proxy): State<Arc<PortProxy>>,
    Extension(trace): Extension<Trace>,
    request: Request,
) -> Result<Response, ApiError> {
    refuse_connect(&request)?;
    // The host comes first, so that a page cannot show another sandbox's under its own origin.
    let (port, host) = match proxy.by_host(&request) {
        Some((port, host)) => (port, Some(host)),
        None => (by_headers(request.headers())?, None),
    };
    let (mut head, body) = request.into_parts();
    let forwarded = Address::forwarded(&head, proxy.domain.scheme());
    let claimed = forwarded.as_ref().ok().and_then(Option::as_ref);
    let Credentials { tokens, wants_cookie } = Credentials::take(&mut head, &port, claimed, &proxy);
    let grant = proxy.services.ports.admit(&port, &tokens, trace).await?;
    let forwarded = if grant.token.is_some() { forwarded? } else { None };

    let is_page = head.method == Method::GET && host.is_some() && accepts_html(&head.headers);
    if let Some((token, seconds)) = grant.token.as_ref().filter(|_| wants_cookie && is_page) {
        // In the page's address, the token would reach its scripts and whatever it links to.
        let (scheme, origin) = match &forwarded {
            Some(address) => (address.scheme, address.to_string()),
            None => (proxy.domain.scheme(), proxy.domain.origin(&port)),
        };
        let headers = [
            (LOCATION, format!("{origin}{}", head.uri)),
            (SET_COOKIE, credentials::cookie(scheme == "https", &head.headers, token, *seconds)),
            (CACHE_CONTROL, "no-store".to_owned()),
        ];
        return Ok((StatusCode::SEE_OTHER, headers).into_response());
    }

    if let Some(variables) = grant.interpreter_env.as_ref().filter(|_| grant.token.is_some()) {
        set_interpreter_env(&mut head.headers, variables);
    }
    Ok(proxy.relay(&grant, host, forwarded, Request::from_parts(head, body)).await?)
}

fn refuse_connect(request: &Request) -> Result<()> {
    if request.method() == Method::CONNECT {
        return Err(Code::MethodNotAllowed.because("a port takes no CONNECT"));
    }
    Ok(())
}

impl PortProxy {
    /// Forwards a request that a front has authenticated itself. `has_token` is false for a client
    /// that got in only because the port is public.
    pub async fn forward(
        &self,
        grant: &PortGrant,
        has_token: bool,
        host: Option<Authority>,
        request: Request,
    ) -> Result<Response> {
        refuse_connect(&request)?;
        let (mut head, body) = request.into_parts();
        let forwarded =
            if has_token { Address::forwarded(&head, self.domain.scheme())? } else { None };
        Credentials::take(&mut head, &grant.port, None, self);
        self.relay(grant, host, forwarded, Request::from_parts(head, body)).await
    }

    async fn relay(
        &self,
        grant: &PortGrant,
        host: Option<Authority>,
        forwarded: Option<Address>,
        mut request: Request,
    ) -> Result<Response> {
        let websocket = headers::is_websocket(request.headers());
        headers::strip_hop_by_hop(request.headers_mut(), websocket);
        request.headers_mut().remove(SANDBOX_HEADER);
        request.headers_mut().remove(PORT_HEADER);
        let by_host = host.clone().map(|host| Address { scheme: self.domain.scheme(), host });
        let translation = Translation::new(grant, by_host, forwarded, request.headers());
        translation.apply_to_request(request.headers_mut());
        let limits = self.services.limits;
        let exchange = async {
            let tunnel = self.services.ports.connect(grant).await?;
            let upstream = if grant.speaks_tls() {
                let stream = Box::pin(tls::connect(tunnel, limits.handshake_timeout)).await?;
                Either::Right(Box::new(stream))
            } else {
                Either::Left(tunnel)
            };
            relay::exchange(request, upstream, limits).await
        };
        let mut response = grant.caller.until_revoked(exchange).await??;
        translation.apply_to_response(response.headers_mut());
        match host {
            Some(_) => headers::confine_to_origin(response.headers_mut()),
            None => headers::isolate_from_api(response.headers_mut()),
        }
        Ok(response)
    }

    pub fn by_host(&self, request: &Request) -> Option<(Port, Authority)> {
        let from_header = || request.headers().get(HOST)?.as_bytes().try_into().ok();
        let host = request.uri().authority().cloned().or_else(from_header)?;
        Some((self.domain.port_at(&host)?, host))
    }
}

fn by_headers(headers: &HeaderMap) -> Result<Port> {
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    match text(SANDBOX_HEADER).zip(text(PORT_HEADER)) {
        Some((sandbox, number)) => Port::parse(&sandbox, &number),
        None => Err(invalid("a request for a port needs both Coppice-Sandbox-Id and Coppice-Port")),
    }
}

/// Whether a browser is asking. Other clients may keep no cookies, or follow no redirect.
fn accepts_html(headers: &HeaderMap) -> bool {
    headers.get(ACCEPT).and_then(|it| it.to_str().ok()).is_some_and(|it| it.contains("text/html"))
}
