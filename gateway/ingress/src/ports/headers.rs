//! Which headers pass through the proxy. A guest's response is hostile: it may affect its own
//! origin, but not another sandbox's, the API's, or a proxy in front of this one.

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use coppice_proto::api::Map;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{
        CACHE_CONTROL, CONNECTION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, SET_COOKIE,
        TRANSFER_ENCODING, UPGRADE,
    },
};

use super::credentials::own_cookie;

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "http2-settings",
];
/// These reach past their own origin: to the whole domain, to other ports, or into a proxy.
const CROSS_ORIGIN: [&str; 4] = ["clear-site-data", "alt-svc", "set-cookie2", "x-sendfile"];
/// A client would store these for the API's origin.
const PERSISTENT: [&str; 9] = [
    "set-cookie",
    "strict-transport-security",
    "service-worker-allowed",
    "nel",
    "report-to",
    "reporting-endpoints",
    "cdn-cache-control",
    "surrogate-control",
    "access-control-allow-credentials",
];

/// Whether the headers request or accept a WebSocket. No other upgrade is passed on, as one to
/// HTTP/2 would carry requests past a load balancer's rules.
pub fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Removes the hop-by-hop headers. The body is framed again on each side.
pub fn strip_hop_by_hop(headers: &mut HeaderMap, websocket: bool) {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|names| names.to_str().ok());
    let listed =
        listed.flat_map(|names| names.split(',')).filter_map(|name| name.trim().parse().ok());
    for name in listed.collect::<Vec<HeaderName>>() {
        headers.remove(name);
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    remove(headers, |name| HOP_BY_HOP.contains(&name));
    if websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// Passes the sandbox's variables to the code interpreter, as base64 of a JSON object. The
/// interpreter was started in the template, before they existed.
pub fn set_interpreter_env(headers: &mut HeaderMap, variables: &Map) {
    let encoded = BASE64.encode(serde_json::json!(variables).to_string());
    headers.insert("coppice-sandbox-env", encoded.try_into().expect("base64 fits a header"));
}

/// Filters a response that is served under the port's own host name.
pub fn confine_to_origin(headers: &mut HeaderMap) {
    remove(headers, |name| CROSS_ORIGIN.contains(&name) || name.starts_with("x-accel-"));
    // nginx would otherwise hold a guest's events back until it has a buffer full.
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    let cookies: Vec<_> = headers.get_all(SET_COOKIE).iter().filter_map(host_only_cookie).collect();
    headers.remove(SET_COOKIE);
    for cookie in cookies {
        headers.append(SET_COOKIE, cookie);
    }
}

/// Filters a response that is served under the API's host name, where it must store nothing and run
/// no script.
pub fn isolate_from_api(headers: &mut HeaderMap) {
    confine_to_origin(headers);
    remove(headers, |name| PERSISTENT.contains(&name));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
}

/// Returns the cookie without its `Domain` attribute, or `None` if it could replace Coppice's own.
fn host_only_cookie(cookie: &HeaderValue) -> Option<HeaderValue> {
    let mut parts = cookie.as_bytes().split(|&byte| byte == b';');
    // A browser sends a cookie that has no name as its value alone.
    let named = |pair: &[u8]| !pair.trim_ascii().starts_with(b"=");
    let pair = parts.next().filter(|pair| named(pair) && own_cookie(pair).is_none())?;
    let is_domain = |attribute: &[u8]| {
        attribute.trim_ascii().get(..6).is_some_and(|name| name.eq_ignore_ascii_case(b"domain"))
    };
    let kept: Vec<_> = [pair].into_iter().chain(parts.filter(|it| !is_domain(it))).collect();
    HeaderValue::from_bytes(&kept.join(&b';')).ok()
}

fn remove(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let names: Vec<_> = headers.keys().filter(|name| unwanted(name.as_str())).cloned().collect();
    for name in names {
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
        fn no_cookie_keeps_a_domain_or_takes_our_name(
            cookie in "([ \t;=\"éa]|[dD]omain|coppice-port|__Host-){0,12}",
        ) {
            let kept = host_only_cookie(&HeaderValue::from_bytes(cookie.as_bytes()).unwrap());
            let kept = kept.as_ref().map_or("", |kept| str::from_utf8(kept.as_bytes()).unwrap());
            let mut names = kept.split(';').map(|part| part.split_once('=').map(|it| it.0.trim()));
            let own = [Some(""), Some("coppice-port"), Some("__Host-coppice-port")];
            prop_assert!(!own.contains(&names.next().flatten()));
            prop_assert!(names.flatten().all(|name| !name.eq_ignore_ascii_case("domain")));
        }
    }
}
