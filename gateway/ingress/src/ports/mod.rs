//! The reverse proxy to the servers in sandboxes: HTTP, WebSocket and server-sent events.
//!
//! A request is for a port if its host name is under the `domain`, or if its headers name one. Its
//! `credentials` are taken out and checked. The `relay` then carries it over a tunnel, and the
//! response's `headers` are confined to the origin that it comes from.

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
    HeaderMap, HeaderValue, Method, StatusCode,
    header::{ACCEPT, CACHE_CONTROL, HOST, LOCATION, SET_COOKIE},
    uri::Authority,
};
use tokio_util::either::Either;
use tower::ServiceExt;

use self::credentials::Credentials;
use crate::{
    service::{Port, PortGrant, Services, Trace, invalid},
    web::{ApiError, PortRequest, wrap_request},
};

pub use self::domain::PortDomain;

pub struct PortProxy {
    pub services: Arc<Services>,
    pub domain: PortDomain,
}

/// Serves the requests that are for a port, and passes the others to `api`.
pub fn route_or_else(api: Router, proxy: Arc<PortProxy>) -> Router {
    let api = api.layer(Extension(proxy.domain.clone()));
    let ports = Router::new()
        .fallback(serve)
        .layer(middleware::from_fn(wrap_request))
        .layer(Extension(PortRequest));
    let ports = ports.with_state(proxy.clone());
    Router::new().fallback_service(tower::service_fn(move |request: Request| {
        let by_headers =
            [SANDBOX_HEADER, PORT_HEADER].iter().any(|it| request.headers().contains_key(*it));
        let router = if by_headers || proxy.by_host(&request).is_some() { &ports } else { &api };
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
    let Credentials { tokens, in_url } = Credentials::take(&mut head, &port, &proxy);
    let grant = proxy.services.ports.admit(&port, &tokens, trace).await?;

    let is_page = head.method == Method::GET && host.is_some() && accepts_html(&head.headers);
    if let Some((token, seconds)) = grant.token.as_ref().filter(|_| in_url && is_page) {
        // The page's scripts could read the token from its address, and cannot from the cookie.
        let headers = [
            (LOCATION, format!("{}{}", proxy.domain.origin(&port), head.uri)),
            (SET_COOKIE, credentials::cookie(&proxy.domain, token, *seconds)),
            (CACHE_CONTROL, "no-store".to_owned()),
        ];
        return Ok((StatusCode::SEE_OTHER, headers).into_response());
    }

    Ok(proxy.relay(&grant, host, Request::from_parts(head, body)).await?)
}

fn refuse_connect(request: &Request) -> Result<()> {
    if request.method() == Method::CONNECT {
        return Err(Code::MethodNotAllowed.because("a port takes no CONNECT"));
    }
    Ok(())
}

impl PortProxy {
    /// Forwards a request that a front has authenticated itself.
    pub async fn forward(
        &self,
        grant: &PortGrant,
        host: Option<Authority>,
        request: Request,
    ) -> Result<Response> {
        refuse_connect(&request)?;
        let (mut head, body) = request.into_parts();
        Credentials::take(&mut head, &grant.port, self);
        self.relay(grant, host, Request::from_parts(head, body)).await
    }

    async fn relay(
        &self,
        grant: &PortGrant,
        host: Option<Authority>,
        mut request: Request,
    ) -> Result<Response> {
        let websocket = headers::is_websocket(request.headers());
        headers::strip_hop_by_hop(request.headers_mut(), websocket);
        self.set_forwarded_headers(request.headers_mut(), grant, host.as_ref());
        let limits = self.services.limits;
        let exchange = async {
            let tunnel = self.services.ports.connect(grant).await?;
            let upstream = if grant.exposure.tls_ports.contains(&grant.port.number.get().into()) {
                let stream = Box::pin(tls::connect(tunnel, limits.handshake_timeout)).await?;
                Either::Right(Box::new(stream))
            } else {
                Either::Left(tunnel)
            };
            relay::exchange(request, upstream, limits).await
        };
        let mut response = grant.caller.until_revoked(exchange).await??;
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

    /// Tells the server which scheme and host the client used.
    fn set_forwarded_headers(
        &self,
        headers: &mut HeaderMap,
        grant: &PortGrant,
        host: Option<&Authority>,
    ) {
        let PortGrant { port, exposure, .. } = grant;
        let (scheme, host) = match host {
            Some(host) => (self.domain.scheme(), host.to_string()),
            None => ("http", format!("localhost:{}", port.number)),
        };
        let host = HeaderValue::try_from(host).expect("an authority fits a header");
        headers.remove(SANDBOX_HEADER);
        headers.remove(PORT_HEADER);
        headers.insert("x-forwarded-proto", HeaderValue::from_static(scheme));
        headers.insert("x-forwarded-host", host.clone());
        let mask = exposure.host_mask.replace("${PORT}", &port.number.to_string());
        let mask = HeaderValue::try_from(mask).ok().filter(|mask| !mask.is_empty());
        headers.insert(HOST, mask.unwrap_or(host));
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
