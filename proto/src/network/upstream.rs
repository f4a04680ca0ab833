//! The operator's proxy, through which a worker reaches other hosts. Sandboxes' traffic, image
//! pulls and the built-in templates' downloads all read these settings.

use std::{fmt, net::IpAddr, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use ipnet::IpNet;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{Host, Name, host::split_port, quote};

/// SOCKS5 gives the length of a user name and of a password one byte each.
const MAX_LOGIN_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamProxy {
    pub url: ProxyUrl,
    /// The destinations to connect to directly.
    pub bypass: Vec<Bypass>,
    /// The operator declares that the proxy refuses private addresses. Only then may it be asked
    /// for a name that the worker could not resolve, and so could not check.
    pub blocks_private: bool,
}

impl UpstreamProxy {
    /// Whether to connect to `host` directly. For a name, also ask about each address that it
    /// resolves to, since a range in the list applies to those.
    pub fn bypasses(&self, host: &Host, port: u16) -> bool {
        self.bypass.iter().any(|entry| entry.matches(host, port))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyProtocol {
    Http,
    Socks5,
}

/// `http://` or `socks5://`, then `[user:password@]host[:port]`. It prints without its login.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxyUrl {
    pub protocol: ProxyProtocol,
    pub host: Host,
    pub port: u16,
    pub login: Option<ProxyLogin>,
}

impl ProxyUrl {
    /// The URL with its login, which must reach no log and no command line.
    pub fn expose(&self) -> String {
        let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        let login = self.login.as_ref();
        let login = login.map(|it| format!("{}:{}@", encode(&it.username), encode(&it.password)));
        format!("{}://{}{}:{}", self.scheme(), login.unwrap_or_default(), self.host, self.port)
    }

    fn scheme(&self) -> &'static str {
        match self.protocol {
            ProxyProtocol::Http => "http",
            ProxyProtocol::Socks5 => "socks5",
        }
    }
}

impl fmt::Display for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}:{}", self.scheme(), self.host, self.port)
    }
}

impl FromStr for ProxyUrl {
    /// An error repeats no part of the text, which may hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write http://HOST:PORT or socks5://HOST:PORT, with an optional \
                            percent-encoded USER:PASSWORD@ before the host";
        let (scheme, rest) = text.split_once("://").ok_or(FORM)?;
        let (protocol, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (ProxyProtocol::Http, 80),
            // The worker decides who resolves a name, so the two spellings mean the same.
            "socks5" | "socks5h" => (ProxyProtocol::Socks5, 1080),
            _ => return Err(FORM),
        };
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let (login, authority) = match rest.rsplit_once('@') {
            Some((login, authority)) => (Some(ProxyLogin::parse(login)?), authority),
            None => (None, rest),
        };
        let (host, port) = Host::parse_with_port(authority).ok_or(FORM)?;
        Ok(Self { protocol, host, port: port.unwrap_or(default_port), login })
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct ProxyLogin {
    pub username: String,
    pub password: String,
}

impl ProxyLogin {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let decode = |part| match percent_decode_str(part).decode_utf8() {
            Ok(part) if part.len() <= MAX_LOGIN_BYTES => Ok(part.into_owned()),
            _ => Err("the user name and the password are each at most 255 bytes of UTF-8"),
        };
        let (username, password) = text.split_once(':').unwrap_or((text, ""));
        if username.is_empty() {
            return Err("the user name before the `@` is empty");
        }
        Ok(Self { username: decode(username)?, password: decode(password)? })
    }

    /// The value of a `Proxy-Authorization` header.
    pub fn basic(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }
}

impl fmt::Debug for ProxyLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ProxyLogin(hidden)")
    }
}

/// An entry of the bypass list, as in `NO_PROXY`: a name with its subdomains, an address, a range
/// or `*`, with an optional port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bypass {
    text: String,
    hosts: BypassedHosts,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum BypassedHosts {
    All,
    Zone(Name),
    Range(IpNet),
}

impl Bypass {
    fn matches(&self, host: &Host, port: u16) -> bool {
        let matches_host = match (&self.hosts, host) {
            (BypassedHosts::All, _) => true,
            (BypassedHosts::Zone(zone), Host::Name(name)) => name.is_within(zone),
            (BypassedHosts::Range(range), Host::Address(it)) => range.contains(&it.to_canonical()),
            _ => false,
        };
        matches_host && self.port.is_none_or(|only| only == port)
    }
}

impl fmt::Display for Bypass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl FromStr for Bypass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let parse = || {
            let (host, port) = split_port(text)?;
            let hosts = if host == "*" {
                BypassedHosts::All
            } else if let Ok(address) = host.parse::<IpAddr>() {
                BypassedHosts::Range(address.to_canonical().into())
            } else if let Ok(range) = host.parse() {
                BypassedHosts::Range(range)
            } else {
                let zone = host.strip_prefix("*.").or(host.strip_prefix('.')).unwrap_or(host);
                BypassedHosts::Zone(Name::parse(zone)?)
            };
            Some(Self { text: text.to_owned(), hosts, port })
        };
        parse().ok_or_else(|| {
            format!("{} is not a name, an address or a range, with an optional port", quote(text))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_url_prints_without_its_login() {
        let url: ProxyUrl = "HTTP://me:p%40ss:w@Proxy.corp:3128/".parse().unwrap();
        assert_eq!(url.to_string(), "http://proxy.corp:3128");
        assert_eq!(url.login.as_ref().unwrap().password, "p@ss:w");
        assert_eq!(url.login.as_ref().unwrap().basic(), "Basic bWU6cEBzczp3");
        assert!(!format!("{url:?}").contains("ss:w"));
        assert_eq!(url.expose().parse(), Ok(url));
        let socks: ProxyUrl = "socks5h://[2001:db8::1]".parse().unwrap();
        assert_eq!(socks.expose(), "socks5://[2001:db8::1]:1080");
    }

    #[test]
    fn a_bad_proxy_url_is_refused() {
        let long = format!("socks5://me:{}@proxy", "x".repeat(256));
        for text in [
            "proxy:3128",
            "https://proxy",
            "http://",
            "http://a:0",
            "http://a/b",
            "http://@a",
            &long,
        ] {
            assert!(text.parse::<ProxyUrl>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_bypass_list_matches_zones_ranges_and_ports() {
        let list = ["corp.example", " .a.test", "*.b.test:8443", "10.0.0.0/8", "[2001:db8::1]:22"];
        let proxy = UpstreamProxy {
            url: "http://proxy".parse().unwrap(),
            bypass: list.iter().map(|entry| entry.parse().unwrap()).collect(),
            blocks_private: false,
        };
        for (target, direct) in [
            ("corp.example:443", true),
            ("git.CORP.example:22", true),
            ("notcorp.example:443", false),
            ("a.test:80", true),
            ("x.b.test:8443", true),
            ("x.b.test:443", false),
            ("10.1.2.3:5432", true),
            ("11.1.2.3:5432", false),
            ("[2001:db8::1]:22", true),
        ] {
            let (host, port) = Host::parse_with_port(target).unwrap();
            assert_eq!(proxy.bypasses(&host, port.unwrap()), direct, "{target}");
        }
        assert!("http://a".parse::<Bypass>().unwrap_err().contains("is not a name"));
    }
}
