//! The front for sandboxes' own servers: HTTP, WebSocket and server-sent events.
//!
//! A request is for a port if its host name is under the `domain`, or if its headers name one. Its
//! `credentials` are taken out and checked. The `relay` then carries it over a tunnel, and the
//! answer's `headers` are confined to the origin that it comes from.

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
    service::{Pass, Port, Services, Trace, invalid},
    web::{Failure, ForPort, wrap},
};

pub use self::domain::PortDomain;

pub struct Front {
    pub services: Arc<Services>,
    pub domain: PortDomain,
}

/// Serves the requests that are for a port, and passes the others to `api`.
pub fn in_front_of(api: Router, front: Arc<Front>) -> Router {
    let api = api.layer(Extension(front.domain.clone()));
    let ports =
        Router::new().fallback(serve).layer(middleware::from_fn(wrap)).layer(Extension(ForPort));
    let ports = ports.with_state(front.clone());
    Router::new().fallback_service(tower::service_fn(move |request: Request| {
        let by_headers =
            [SANDBOX_HEADER, PORT_HEADER].iter().any(|it| request.headers().contains_key(*it));
        let router = if by_headers || front.by_host(&request).is_some() { &ports } else { &api };
        router.clone().oneshot(request)
    }))
}

async fn serve(
    State(front): State<Arc<Front>>,
    Extension(trace): Extension<Trace>,
    request: Request,
) -> Result<Response, Failure> {
    refuse_connect(&request)?;
    // The host comes first, so that a page cannot show another sandbox's under its own origin.
    let (port, host) = match front.by_host(&request) {
        Some((port, host)) => (port, Some(host)),
        None => (by_headers(request.headers())?, None),
    };
    let (mut head, body) = request.into_parts();
    let Credentials { tokens, in_url } = Credentials::take(&mut head, &port, &front);
    let pass = front.services.ports.admit(&port, &tokens, trace).await?;

    let is_page = head.method == Method::GET && host.is_some() && wants_page(&head.headers);
    if let Some((token, seconds)) = pass.token.as_ref().filter(|_| in_url && is_page) {
        // The page's scripts could read the token from its address, and cannot from the cookie.
        let headers = [
            (LOCATION, format!("{}{}", front.domain.origin(&port), head.uri)),
            (SET_COOKIE, credentials::cookie(&front.domain, token, *seconds)),
            (CACHE_CONTROL, "no-store".to_owned()),
        ];
        return Ok((StatusCode::SEE_OTHER, headers).into_response());
    }

    Ok(front.relay(&pass, host, Request::from_parts(head, body)).await?)
}

fn refuse_connect(request: &Request) -> Result<()> {
    if request.method() == Method::CONNECT {
        return Err(Code::MethodNotAllowed.because("a port takes no CONNECT"));
    }
    Ok(())
}

impl Front {
    /// Carries a request that another front has let in.
    pub async fn carry(
        &self,
        pass: &Pass,
        host: Option<Authority>,
        request: Request,
    ) -> Result<Response> {
        refuse_connect(&request)?;
        let (mut head, body) = request.into_parts();
        Credentials::take(&mut head, &pass.port, self);
        self.relay(pass, host, Request::from_parts(head, body)).await
    }

    async fn relay(
        &self,
        pass: &Pass,
        host: Option<Authority>,
        mut request: Request,
    ) -> Result<Response> {
        let websocket = headers::is_websocket(request.headers());
        headers::cross(request.headers_mut(), websocket);
        self.address(request.headers_mut(), pass, host.as_ref());
        let limits = self.services.limits;
        let exchange = async {
            let tunnel = self.services.ports.visit(pass).await?;
            let upstream = if pass.exposure.tls_ports.contains(&pass.port.number.get().into()) {
                let stream = Box::pin(tls::secure(tunnel, limits.handshake_time)).await?;
                Either::Right(Box::new(stream))
            } else {
                Either::Left(tunnel)
            };
            relay::exchange(request, upstream, limits).await
        };
        let mut response = pass.caller.unless_ended(exchange).await??;
        match host {
            Some(_) => headers::confine(response.headers_mut()),
            None => headers::disown(response.headers_mut()),
        }
        Ok(response)
    }

    pub fn by_host(&self, request: &Request) -> Option<(Port, Authority)> {
        let from_header = || request.headers().get(HOST)?.as_bytes().try_into().ok();
        let host = request.uri().authority().cloned().or_else(from_header)?;
        Some((self.domain.port_at(&host)?, host))
    }

    /// Tells the server where the visitor thinks that it is.
    fn address(&self, headers: &mut HeaderMap, pass: &Pass, host: Option<&Authority>) {
        let Pass { port, exposure, .. } = pass;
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
fn wants_page(headers: &HeaderMap) -> bool {
    headers.get(ACCEPT).and_then(|it| it.to_str().ok()).is_some_and(|it| it.contains("text/html"))
}
