//! Removes Coppice's own credentials from a request, so that the guest never sees them.

use coppice_proto::api::PORT_TOKEN_HEADER;
use http::{
    HeaderMap, HeaderName, HeaderValue, Uri,
    header::{AUTHORIZATION, COOKIE, ORIGIN, PROXY_AUTHORIZATION, REFERER},
    request::Parts,
};

use super::{PortDomain, PortProxy, address::Address};
use crate::service::Port;

pub const TOKEN_PARAMETER: &str = "coppice_token";
/// A browser lets nothing but the host itself set a cookie with this prefix.
const SECURE_COOKIE: &str = "__Host-coppice-port";
const PLAIN_COOKIE: &str = "coppice-port";
const KEY_HEADERS: [HeaderName; 3] =
    [AUTHORIZATION, PROXY_AUTHORIZATION, HeaderName::from_static("x-api-key")];

/// The tokens that a request held, not yet verified.
pub struct Credentials {
    pub tokens: Vec<String>,
    /// Whether a token may be moved to a cookie: one was in the URL, and none in the header. A
    /// customer's proxy adds that header, and its visitors must not learn the token.
    pub wants_cookie: bool,
}

impl Credentials {
    /// Also reduces the request's target to its path and query. `forwarded` is the address at which
    /// a customer's proxy says that it serves the port.
    pub(super) fn take(
        head: &mut Parts,
        port: &Port,
        forwarded: Option<&Address>,
        proxy: &PortProxy,
    ) -> Self {
        let mut tokens = take_parameters(&mut head.uri);
        let wants_cookie = !tokens.is_empty() && !head.headers.contains_key(PORT_TOKEN_HEADER);
        let headers = &mut head.headers;
        let sent = headers.get_all(PORT_TOKEN_HEADER).iter();
        tokens.extend(sent.filter_map(|token| Some(token.to_str().ok()?.to_owned())));
        headers.remove(PORT_TOKEN_HEADER);
        let cookies = take_cookies(headers);
        if !is_cross_origin(headers, port, forwarded, &proxy.domain) {
            tokens.extend(cookies);
        }

        // A server in the sandbox may have a login of its own, which must get through.
        for name in KEY_HEADERS {
            remove_if(headers, name, |value| {
                value.split_whitespace().any(|word| proxy.services.auth.is_key(word))
            });
        }
        remove_if(headers, REFERER, |value| value.contains(TOKEN_PARAMETER));
        Self { tokens, wants_cookie }
    }
}

/// Previews are shown in another site's iframe, where only a `Secure` cookie works. Browsers take one
/// over HTTPS, and from names under `localhost`. Only to those do they send `Sec-Fetch-Dest`.
pub fn cookie(is_https: bool, request: &HeaderMap, token: &str, seconds: u64) -> String {
    let is_framed = request.get("sec-fetch-dest").is_some_and(|it| it == "iframe");
    let name = if is_https { SECURE_COOKIE } else { PLAIN_COOKIE };
    let scope =
        if is_https || is_framed { "Secure; SameSite=None; Partitioned" } else { "SameSite=Lax" };
    format!("{name}={token}; Path=/; Max-Age={seconds}; HttpOnly; {scope}")
}

/// The value in a `name=value`, if the cookie is ours.
pub fn own_cookie(pair: &[u8]) -> Option<&[u8]> {
    let (name, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
    let is_ours = [SECURE_COOKIE, PLAIN_COOKIE].map(str::as_bytes).contains(&name.trim_ascii());
    is_ours.then(|| value[1..].trim_ascii())
}

/// The other parameters stay exactly as they were written.
fn take_parameters(uri: &mut Uri) -> Vec<String> {
    let (mut tokens, mut others) = (Vec::new(), Vec::new());
    for parameter in uri.query().into_iter().flat_map(|query| query.split('&')) {
        match parameter.split_once('=') {
            Some((TOKEN_PARAMETER, token)) => tokens.push(token.to_owned()),
            _ => others.push(parameter),
        }
    }
    let mark = if others.is_empty() { "" } else { "?" };
    *uri = format!("{}{mark}{}", uri.path(), others.join("&")).parse().unwrap_or_default();
    tokens
}

/// The other cookies are joined into one header. HTTP/2 may send them separately, but HTTP/1.1 may
/// not.
fn take_cookies(headers: &mut HeaderMap) -> Vec<String> {
    let (mut tokens, mut others) = (Vec::new(), Vec::new());
    for pair in headers.get_all(COOKIE).iter().flat_map(|all| all.as_bytes().split(|&b| b == b';'))
    {
        match own_cookie(pair) {
            Some(token) => tokens.push(String::from_utf8_lossy(token).into_owned()),
            None => others.push(pair.trim_ascii()),
        }
    }
    let others = HeaderValue::from_bytes(&others.join(&b"; "[..])).ok().filter(|it| !it.is_empty());
    headers.remove(COOKIE);
    headers.extend(others.map(|others| (COOKIE, others)));
    tokens
}

/// Whether a page from outside the sandbox made the request, other than by a link. To a browser all
/// sandboxes are one site, so it would attach the cookie to requests from another sandbox's page.
fn is_cross_origin(
    headers: &HeaderMap,
    port: &Port,
    forwarded: Option<&Address>,
    domain: &PortDomain,
) -> bool {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_outside = |url: Option<&str>| {
        let page = url.and_then(|url| domain.port_at(url.parse::<Uri>().ok()?.authority()?));
        page.is_none_or(|page| page.sandbox != port.sandbox)
    };
    match (text("sec-fetch-site"), text(ORIGIN.as_str())) {
        (Some("same-origin" | "none"), _) | (None, None) => false,
        // A WebSocket may have no `Sec-Fetch-Site`, and its page cannot forge a proxy's headers.
        (None, Some(origin)) if forwarded.is_some_and(|own| own.is_origin_of(origin)) => false,
        (_, origin @ Some(_)) => is_outside(origin),
        (Some(_), None) => {
            text("sec-fetch-mode") != Some("navigate") && is_outside(text(REFERER.as_str()))
        }
    }
}

fn remove_if(headers: &mut HeaderMap, name: HeaderName, unwanted: impl Fn(&str) -> bool) {
    if headers
        .get_all(&name)
        .iter()
        .any(|value| unwanted(&String::from_utf8_lossy(value.as_bytes())))
    {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_target_loses_its_token_and_nothing_else(
            path in "/[a/%.:@]{0,6}",
            mut parameters in prop::collection::vec("[a=%+?/]{0,4}", 0..4),
            at in 0..4_usize,
        ) {
            let target = |parameters: &[String]| match parameters {
                [] => path.clone(),
                _ => format!("{path}?{}", parameters.join("&")),
            };
            let plain = target(&parameters);
            parameters.insert(at.min(parameters.len()), format!("{TOKEN_PARAMETER}=t"));
            let mut uri: Uri = format!("https://a.test{}", target(&parameters)).parse().unwrap();
            prop_assert_eq!(take_parameters(&mut uri), ["t"]);
            prop_assert_eq!(uri.to_string(), plain);
        }
    }
}
