//! The address at which a client sees a port, the one at which the port's server sees itself, and
//! the headers that translate between the two.

use std::fmt;

use coppice_proto::Result;
use http::{
    HeaderMap, HeaderValue,
    header::{HOST, LOCATION, ORIGIN, REFERER},
    request::Parts,
    uri::Authority,
};
use url::{Position, Url};

use super::headers::is_websocket;
use crate::service::{PortGrant, invalid};

const FORWARDED_HOST: &str = "x-forwarded-host";
const FORWARDED_PROTO: &str = "x-forwarded-proto";
/// The other headers in which proxies describe the client's address.
const OTHER_FORWARDED: [&str; 5] = [
    "forwarded",
    "x-forwarded-port",
    "x-forwarded-scheme",
    "x-forwarded-server",
    "x-forwarded-ssl",
];
/// The names by which a server refers to its own machine.
const LOCAL_NAMES: [&str; 4] = ["localhost", "127.0.0.1", "[::1]", "0.0.0.0"];

/// A scheme and a host, which together are an origin.
#[derive(Clone)]
pub struct Address {
    pub scheme: &'static str,
    pub host: Authority,
}

impl Address {
    /// The address that a customer's proxy reports, which only a token's holder may be trusted for.
    /// Many load balancers repeat the request's own name there, with any port or none, and that
    /// reports nothing.
    pub fn forwarded(head: &Parts, default_scheme: &'static str) -> Result<Option<Self>> {
        // Each further proxy appends a value, so the first is the client's.
        let first = |name: &str| {
            let values = head.headers.get(name)?.as_bytes();
            values.split(|&byte| byte == b',').next().map(<[u8]>::trim_ascii)
        };
        let Some(host) = first(FORWARDED_HOST) else { return Ok(None) };
        let malformed = || invalid("`X-Forwarded-Host` must be a host, with or without a port");
        let host = Authority::try_from(host).ok().filter(|host| !host.as_str().contains('@'));
        let host = host.ok_or_else(malformed)?;
        let own =
            head.uri.authority().cloned().or_else(|| Authority::try_from(first("host")?).ok());
        if own.is_some_and(|own| own.host().eq_ignore_ascii_case(host.host())) {
            return Ok(None);
        }
        let scheme = match first(FORWARDED_PROTO).map(<[u8]>::to_ascii_lowercase).as_deref() {
            None => default_scheme,
            // Some proxies give a WebSocket's own scheme.
            Some(b"http" | b"ws") => "http",
            Some(b"https" | b"wss") => "https",
            Some(_) => return Err(invalid("`X-Forwarded-Proto` must be `http` or `https`")),
        };
        let address = Self { scheme, host };
        address.url().ok_or_else(malformed)?;
        Ok(Some(address))
    }

    /// Whether the URL has this origin.
    pub fn is_origin_of(&self, url: &str) -> bool {
        self.url().zip(Url::parse(url).ok()).is_some_and(|(own, url)| own.origin() == url.origin())
    }

    fn url(&self) -> Option<Url> {
        Url::parse(&self.to_string()).ok()
    }

    /// The same path, query and fragment at this address.
    fn with_path_of(&self, url: &Url) -> String {
        format!("{self}{}", &url[Position::BeforePath..])
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.host)
    }
}

/// Translates the addresses in the headers of one request and its response.
pub struct Translation {
    port: u16,
    /// `None` if the client chose the port by headers, so that no URL leads to it.
    client: Option<Address>,
    /// The server's own scheme, and the `Host` that it is sent.
    server: Address,
    /// The port's own host name, if a customer's proxy hides that from the client.
    hidden_host: Option<Authority>,
    /// Whether every header gives the server's address in place of the client's. Servers compare
    /// `Origin` with either `Host` or `X-Forwarded-Host`, so the three have to change together.
    appears_local: bool,
}

impl Translation {
    /// `by_host` is the port's own address, if the request used it.
    pub fn new(
        grant: &PortGrant,
        by_host: Option<Address>,
        forwarded: Option<Address>,
        request: &HeaderMap,
    ) -> Self {
        let port = grant.port.number.get();
        let localhost = || -> Authority {
            format!("localhost:{port}").parse().expect("a name and a port are an authority")
        };
        let mask = grant.exposure.host_mask.replace("${PORT}", &port.to_string());
        let mask = if grant.rewrite_host { Some(localhost()) } else { mask.parse().ok() };
        // E2B's mask leaves the other headers alone. Dev servers refuse a hot-reload socket whose
        // `Origin` differs from its `Host`, so a WebSocket is the exception.
        let is_local_socket =
            is_websocket(request) && mask.as_ref().is_some_and(|mask| is_local(mask.host()));
        let own_host = by_host.as_ref().map(|own| own.host.clone());
        let host = mask.or_else(|| own_host.clone()).unwrap_or_else(localhost);
        Self {
            port,
            hidden_host: own_host.filter(|_| forwarded.is_some()),
            client: forwarded.or(by_host),
            server: Address { scheme: if grant.speaks_tls() { "https" } else { "http" }, host },
            appears_local: grant.rewrite_host || is_local_socket,
        }
    }

    pub fn apply_to_request(&self, headers: &mut HeaderMap) {
        let (scheme, host) = match &self.client {
            _ if self.appears_local => (self.server.scheme, self.server.host.to_string()),
            Some(client) => (client.scheme, client.host.to_string()),
            None => ("http", format!("localhost:{}", self.port)),
        };
        let value = |host: &str| HeaderValue::from_str(host).expect("an authority fits a header");
        headers.insert(FORWARDED_PROTO, HeaderValue::from_static(scheme));
        headers.insert(FORWARDED_HOST, value(&host));
        headers.insert(HOST, value(self.server.host.as_str()));
        if !self.appears_local {
            return;
        }
        for name in OTHER_FORWARDED {
            headers.remove(name);
        }
        // Any other page keeps its origin, so the server's own checks still refuse it.
        let Some(client) = &self.client else { return };
        replace(headers.get_mut(ORIGIN), |page| {
            client.is_origin_of(page).then(|| self.server.to_string())
        });
        replace(headers.get_mut(REFERER), |page| {
            let url = Url::parse(page).ok().filter(|_| client.is_origin_of(page))?;
            Some(self.server.with_path_of(&url))
        });
    }

    /// Points a redirect at the client's address, if the server made it to itself under a name that
    /// the client does not use.
    pub fn apply_to_response(&self, headers: &mut HeaderMap) {
        let Some(client) = &self.client else { return };
        replace(headers.get_mut(LOCATION), |target| {
            let url = match target.starts_with("//") {
                true => Url::parse(&format!("{}:{target}", self.server.scheme)),
                false => Url::parse(target),
            };
            url.ok().filter(|url| self.is_server(url)).map(|url| client.with_path_of(&url))
        });
    }

    fn is_server(&self, url: &Url) -> bool {
        let Some(name) = url.host_str().filter(|_| matches!(url.scheme(), "http" | "https")) else {
            return false;
        };
        if is_local(name) {
            // A server takes the port either from its socket or from `Host`, which may have none.
            let is_own_port = url.port_or_known_default() == Some(self.port)
                || url.port() == self.server.host.port_u16();
            return is_own_port && is_local(self.server.host.host());
        }
        self.hidden_host.as_ref().is_some_and(|hidden| hidden.host().eq_ignore_ascii_case(name))
    }
}

fn is_local(name: &str) -> bool {
    LOCAL_NAMES.iter().any(|local| local.eq_ignore_ascii_case(name))
}

/// Leaves the header as it is if `change` returns `None`.
fn replace(header: Option<&mut HeaderValue>, change: impl FnOnce(&str) -> Option<String>) {
    let Some(header) = header else { return };
    let changed = str::from_utf8(header.as_bytes()).ok().and_then(change);
    if let Some(changed) = changed.and_then(|text| HeaderValue::try_from(text).ok()) {
        *header = changed;
    }
}
