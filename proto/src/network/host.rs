//! Host names and addresses, normalised so that each has one spelling.

use std::{fmt, net::IpAddr, sync::Arc};

use idna::AsciiDenyList;

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// A DNS name in lower-case ASCII, with no final dot. It never looks like an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// Takes any case, a final dot and international names.
    pub fn parse(text: &str) -> Option<Self> {
        if text.len() > 4 * MAX_NAME {
            return None;
        }
        let ascii = idna::domain_to_ascii_cow(text.as_bytes(), AsciiDenyList::URL).ok()?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        let is_label = |label: &str| {
            (1..=MAX_LABEL).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let valid = name.len() <= MAX_NAME && name.split('.').all(is_label);
        (valid && !ends_in_number(name)).then(|| Self(name.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is `zone` or one of its subdomains.
    pub fn is_within(&self, zone: &Self) -> bool {
        self == zone || self.is_below(zone)
    }

    fn is_below(&self, parent: &Self) -> bool {
        self.0.strip_suffix(parent.as_str()).is_some_and(|rest| rest.ends_with('.'))
    }
}

/// Many programs read `127.1` and `0x7f000001` as addresses.
fn ends_in_number(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    match last.strip_prefix("0x") {
        Some(hex) => hex.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a guest asks to reach.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    Name(Name),
    Address(IpAddr),
}

impl Host {
    /// Reads `host` or `host:port`, as in a `Host` header.
    pub fn parse_with_port(text: &str) -> Option<(Self, Option<u16>)> {
        let (host, port) = split_port(text)?;
        let host = match host.parse::<IpAddr>() {
            Ok(address) => Self::Address(address.to_canonical()),
            Err(_) => Self::Name(Name::parse(host)?),
        };
        Some((host, port))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

/// Splits off `:port`, and the brackets that IPv6 needs before one.
pub(super) fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => match rest.split_once(']').filter(|(host, _)| host.contains(':'))? {
            (host, "") => (host, None),
            (host, rest) => (host, Some(rest.strip_prefix(':')?)),
        },
        None => match text.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (text, None),
        },
    };
    let Some(port) = port else { return Some((host, None)) };
    let number = port.parse().ok().filter(|&number| number != 0 && !port.starts_with('+'))?;
    Some((host, Some(number)))
}

/// `name` or `*.name`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Pattern {
    Exact(Name),
    Below(Name),
}

impl Pattern {
    pub fn parse(text: &str) -> Option<Self> {
        match text.strip_prefix("*.") {
            Some(parent) => Name::parse(parent).map(Self::Below),
            None => Name::parse(text).map(Self::Exact),
        }
    }

    pub fn matches(&self, name: &Name) -> bool {
        match self {
            Self::Exact(exact) => name == exact,
            Self::Below(parent) => name.is_below(parent),
        }
    }

    /// Whether this matches every name that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (_, Self::Exact(name)) => self.matches(name),
            (Self::Below(_), Self::Below(parent)) => self == other || self.matches(parent),
            (Self::Exact(_), Self::Below(_)) => false,
        }
    }

    /// Ranks the patterns that match a name. The more specific pattern has the higher number.
    pub fn precision(&self) -> usize {
        match self {
            Self::Exact(_) => usize::MAX,
            Self::Below(parent) => parent.0.len(),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(name) => name.fmt(f),
            Self::Below(parent) => write!(f, "*.{parent}"),
        }
    }
}
