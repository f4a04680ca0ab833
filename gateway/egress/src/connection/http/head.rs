//! Finds a request's target host, and rewrites heads so that no server can parse them differently.

use coppice_proto::network::Host;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Uri,
    header::{CONNECTION, CONTENT_LENGTH, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    uri::{PathAndQuery, Scheme},
};
use hyper::body::Body;

use super::Version;
use crate::refusal::Refusal;

/// These concern one connection, and end with it.
static HOP_BY_HOP: [HeaderName; 7] = [
    CONNECTION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("http2-settings"),
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];
/// Some servers take the host or path from these, in place of the ones that were checked.
const TARGET_OVERRIDES: [&str; 10] = [
    "forwarded",
    "x-forwarded-host",
    "x-forwarded-server",
    "x-forwarded-uri",
    "x-host",
    "x-http-host-override",
    "x-original-host",
    "x-original-uri",
    "x-original-url",
    "x-rewrite-url",
];
/// Some servers take the method from these.
const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method", "x-http-method-override", "x-method-override"];
const BAD_HOST: Refusal = Refusal::Malformed("the request's host is malformed");

#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    pub host: Host,
    /// The port is kept as the guest wrote it or left it out, since a signature may cover it.
    port: Option<u16>,
}

/// The one host that `request` is for, which came on a connection to `port`.
pub fn target<B>(request: &Request<B>, port: u16) -> Result<Target, Refusal> {
    if request.method() == Method::CONNECT {
        return Err(Refusal::Forbidden("CONNECT is not served; use no proxy setting".into()));
    }
    let (uri, headers) = (request.uri(), request.headers());
    if !uri.path().starts_with('/') && uri.path() != "*" {
        return Err(Refusal::Malformed("the request's target is not a path"));
    }
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
    if codings.next().is_some_and(|it| !is(it, "chunked")) || codings.next().is_some() {
        return Err(Refusal::Malformed("the only transfer coding served is `chunked`"));
    }

    let in_uri = uri.authority().map(|authority| Ok(authority.as_str()));
    let mut named = headers
        .get_all(HOST)
        .iter()
        .map(HeaderValue::to_str)
        .chain(in_uri)
        .map(|text| text.ok().and_then(Host::parse_with_port).ok_or(BAD_HOST));
    let first = named.next().ok_or(Refusal::Malformed("the request names no host"))??;
    for other in named {
        let (host, port_named) = other?;
        if host != first.0 || port_named.unwrap_or(port) != first.1.unwrap_or(port) {
            return Err(Refusal::Forbidden(format!(
                "the request names both {} and {host}",
                first.0
            )));
        }
    }
    match first {
        (_, Some(other)) if other != port => {
            Err(Refusal::Forbidden(format!("the request is for another port, {other}")))
        }
        (host, port) => Ok(Target { host, port }),
    }
}

/// No other upgrade is passed on: after one to HTTP/2, requests would go unchecked.
pub fn asks_for_websocket<B: Body>(request: &Request<B>) -> bool {
    request.version() == http::Version::HTTP_11
        && request.method() == Method::GET
        && names_websocket(request.headers())
        && request.body().is_end_stream()
}

/// Whether the response may echo the request, credentials included, as for `TRACE`.
pub fn asks_for_echo<B>(request: &Request<B>) -> bool {
    let echoes = |method: &[u8]| {
        let is = |word: &[u8]| [b"TRACE", b"TRACK"].iter().any(|it| word.eq_ignore_ascii_case(*it));
        method.windows("TRACE".len()).any(is)
    };
    let mut overrides = request.headers().iter().filter(|it| is_among(it.0, &METHOD_OVERRIDES));
    echoes(request.method().as_str().as_bytes()) || overrides.any(|it| echoes(it.1.as_bytes()))
}

pub fn names_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|protocol| is(protocol, "websocket"))
}

pub fn clean_request<B>(request: &mut Request<B>, websocket: bool) {
    let headers = request.headers_mut();
    let takes_trailers = tokens(headers, &TE).any(|token| token.eq_ignore_ascii_case("trailers"));
    remove_hop_by_hop(headers);
    let overrides = headers.keys().filter(|header| is_among(header, &TARGET_OVERRIDES));
    for header in overrides.cloned().collect::<Vec<_>>() {
        headers.remove(header);
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

pub fn clean_response<B>(response: &mut Response<B>) {
    remove_hop_by_hop(response.headers_mut());
    // The server's version is no reason to treat the guest's connection differently.
    *response.version_mut() = http::Version::HTTP_11;
}

/// Writes the canonical host once, in the place where a server of this HTTP version looks for it.
pub fn set_target<B: Body>(
    request: &mut Request<B>,
    target: &Target,
    version: Version,
    secure: bool,
) -> Result<(), Refusal> {
    let authority = match target.port {
        Some(port) => format!("{}:{port}", target.host),
        None => target.host.to_string(),
    };
    let path = path_and_query(request.uri()).ok_or(BAD_HOST)?;
    match version {
        Version::One => {
            let has_body = !request.body().is_end_stream();
            let open_ended = has_body && request.body().size_hint().exact().is_none();
            let body_is_unexpected = has_body && request.method().is_safe();
            *request.uri_mut() = path.into();
            *request.version_mut() = http::Version::HTTP_11;
            let headers = request.headers_mut();
            headers.insert(HOST, authority.try_into().map_err(|_| BAD_HOST)?);
            join_cookies(headers);
            if open_ended {
                headers.remove(CONTENT_LENGTH);
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            // A server that leaves the body of a `GET` unread would take it for the next request.
            if body_is_unexpected {
                headers.insert(CONNECTION, HeaderValue::from_static("close"));
            }
        }
        Version::Two => {
            let uri = Uri::builder().scheme(if secure { Scheme::HTTPS } else { Scheme::HTTP });
            *request.uri_mut() =
                uri.authority(authority).path_and_query(path).build().map_err(|_| BAD_HOST)?;
            *request.version_mut() = http::Version::HTTP_2;
            request.headers_mut().remove(HOST);
        }
    }
    Ok(())
}

/// A whole URL may leave its path out. On its own, a path must begin with the slash.
fn path_and_query(uri: &Uri) -> Option<PathAndQuery> {
    match (uri.path(), uri.query()) {
        ("/", None) => Some(PathAndQuery::from_static("/")),
        ("/", Some(query)) => format!("/?{query}").try_into().ok(),
        _ => uri.path_and_query().cloned(),
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if !headers.keys().any(|header| HOP_BY_HOP.contains(header)) {
        return;
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let listed: Vec<HeaderName> =
        tokens(headers, &CONNECTION).filter_map(|it| it.parse().ok()).collect();
    for header in listed.iter().chain(&HOP_BY_HOP) {
        headers.remove(header);
    }
}

/// HTTP/2 sends each cookie in a header of its own, and HTTP/1 allows only one.
fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(COOKIE).iter().nth(1).is_none() {
        return;
    }
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..])) {
        headers.insert(COOKIE, joined);
    }
}

fn tokens<'a>(headers: &'a HeaderMap, header: &HeaderName) -> impl Iterator<Item = &'a str> {
    let values = headers.get_all(header).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}

/// CGI and servers like it cannot tell a hyphen in a header's name from other punctuation.
fn is_among(header: &HeaderName, names: &[&str]) -> bool {
    let header = header.as_str();
    let as_read = || header.bytes().map(|it| if it.is_ascii_alphanumeric() { it } else { b'-' });
    names.iter().any(|name| name.len() == header.len() && name.bytes().eq(as_read()))
}

fn is(value: &HeaderValue, token: &str) -> bool {
    value.as_bytes().eq_ignore_ascii_case(token.as_bytes())
}
