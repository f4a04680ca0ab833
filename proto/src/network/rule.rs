//! One entry of `allow`, `allow_udp` or `deny`.

use std::{net::IpAddr, sync::Arc};

use ipnet::{IpNet, Ipv4Net};

use super::{
    Host, MAX_PORTS_PER_RULE, NetworkRule, TlsMode,
    host::{Pattern, split_port},
    quote,
};

pub(super) const WEB_PORTS: [u16; 2] = [80, 443];
const DNS_PORT: u16 = 53;

const FORMS: &str = "write `example.com`, `*.example.com`, `203.0.113.7`, `203.0.113.0/24` or \
                     `public`, with an optional port from 1 to 65535, as in `example.com:22`";

/// How closely the gateway looks at a connection that is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InspectionMode {
    /// Bytes are relayed unread.
    Relay,
    /// Any protocol, but a name in a TLS hello or a plain HTTP request must not be a denied one.
    DenyListOnly,
    /// HTTP and HTTPS are inspected where they are recognised, and anything else is relayed.
    Detect,
    /// TLS is relayed once its name is checked, and plain HTTP is inspected. Nothing else passes.
    Passthrough,
    /// TLS is terminated, and every request is checked. Nothing but HTTP passes.
    Inspect,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum List {
    Allow,
    AllowUdp,
    Deny,
}

#[derive(Clone, Debug)]
pub(super) enum Target {
    Names(Pattern),
    Range(IpNet),
    Public,
}

#[derive(Clone, Debug)]
pub(super) struct Rule {
    /// The rule as written, for error messages.
    pub text: Arc<str>,
    pub target: Target,
    /// Empty for every port.
    pub ports: Vec<u16>,
    pub tls: TlsMode,
}

impl Rule {
    pub fn parse(rule: &NetworkRule, list: List) -> Result<Self, String> {
        let written = rule.host.as_str();
        if let Some((_, rest)) = written.split_once("://") {
            // The rest is not shown, since a URL can hold a password.
            let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
            let host = authority.rsplit('@').next().filter(|host| Self::target(host).is_some());
            let host = quote(host.unwrap_or("example.com"));
            return Err(format!("a rule is not a URL; write only the host, as in {host}"));
        }
        let (target, port) = Self::target(written)
            .ok_or_else(|| format!("{} is not a rule; {FORMS}", quote(written)))?;

        let tls = TlsMode::try_from(rule.tls).map_err(|_| "`tls` is `inspect` or `passthrough`")?;
        let allows_names = list == List::Allow && matches!(target, Target::Names(_));
        if tls != TlsMode::Unspecified && !allows_names {
            return Err("`tls` is only for a name in `allow`; leave it out".into());
        }

        let mut ports = Self::ports(&rule.ports)?;
        let text = match (port, ports.is_empty()) {
            (_, true) => written.into(),
            (None, false) => {
                let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
                format!("{written}:{}", ports.join(",")).into()
            }
            (Some(_), false) => return Err("give ports in `host` or in `ports`, not both".into()),
        };
        ports.extend(port);
        if ports.is_empty() && allows_names {
            ports.extend(WEB_PORTS);
        }
        if list == List::AllowUdp {
            if ports.is_empty() || !matches!(target, Target::Names(_)) {
                return Err("UDP needs a name and a port, as in `time.example.com:123`".into());
            }
            if ports.contains(&DNS_PORT) {
                return Err("port 53 always leads to the gateway's own DNS server".into());
            }
        }
        Ok(Self { text, target, ports, tls })
    }

    fn target(text: &str) -> Option<(Target, Option<u16>)> {
        let (host, port) = split_port(text)?;
        let target = if host.eq_ignore_ascii_case("public") {
            Target::Public
        } else if let Ok(address) = host.parse::<IpAddr>() {
            Target::Range(address.to_canonical().into())
        } else if let Some((address, bits)) = host.split_once('/') {
            Target::Range(unmap(IpNet::new(address.parse().ok()?, bits.parse().ok()?).ok()?))
        } else {
            Target::Names(Pattern::parse(host)?)
        };
        Some((target, port))
    }

    fn ports(ports: &[u32]) -> Result<Vec<u16>, String> {
        if ports.len() > MAX_PORTS_PER_RULE {
            return Err(format!("a rule has at most {MAX_PORTS_PER_RULE} ports"));
        }
        let port = |&number: &u32| {
            let port = u16::try_from(number).ok().filter(|&port| port != 0);
            port.ok_or_else(|| format!("{number} is not a port; they go from 1 to 65535"))
        };
        ports.iter().map(port).collect()
    }

    pub fn matches(&self, host: &Host, port: u16) -> bool {
        (self.has_every_port() || self.ports.contains(&port)) && self.matches_host(host)
    }

    pub fn matches_host(&self, host: &Host) -> bool {
        match (&self.target, host) {
            (Target::Public, _) => true,
            (Target::Names(pattern), Host::Name(name)) => pattern.matches(name),
            (Target::Range(range), Host::Address(address)) => {
                range.contains(&address.to_canonical())
            }
            _ => false,
        }
    }

    pub fn has_every_port(&self) -> bool {
        self.ports.is_empty()
    }

    /// If several rules allow a connection, the one with the highest rank decides how it is
    /// handled.
    pub fn rank(&self) -> (usize, u8) {
        let precision = match &self.target {
            Target::Names(pattern) => pattern.precision(),
            Target::Range(range) => usize::from(range.prefix_len()) + 1,
            Target::Public => 0,
        };
        let tls = match self.tls {
            TlsMode::Unspecified => 0,
            TlsMode::Passthrough => 1,
            TlsMode::Inspect => 2,
        };
        (precision, tls)
    }
}

/// Addresses are matched in their IPv4 form, so `::ffff:10.0.0.0/104` must be too.
fn unmap(range: IpNet) -> IpNet {
    let mapped = match (range.addr().to_canonical(), range.prefix_len().checked_sub(96)) {
        (IpAddr::V4(address), Some(bits)) => Ipv4Net::new(address, bits).ok(),
        _ => None,
    };
    mapped.map_or(range, IpNet::V4)
}
