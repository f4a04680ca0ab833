//! A whole policy, and the decisions that follow from it.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use http::{HeaderName, HeaderValue};
use prost::Message;

use super::{
    Host, InspectionMode, MAX_CREDENTIALS, MAX_POLICY_BYTES, MAX_RULES, MAX_UDP_PORTS, Name,
    Network, RuleOrder, Secrets, TlsMode,
    credential::Injection,
    host::Pattern,
    rule::{List, Rule, Target, WEB_PORTS},
    secret::Hosts,
};
use crate::{Code, Result};

/// A [`Network`] that is known to be valid. The default allows nothing.
///
/// It holds only the user's rules. The gateway separately blocks the addresses that the operator
/// forbids.
#[derive(Clone, Default)]
pub struct Policy {
    allow: Vec<Rule>,
    allow_udp: Vec<Rule>,
    deny: Vec<Rule>,
    credentials: Vec<Injection>,
    nearest_host_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowed {
    pub rule: Arc<str>,
    pub inspection_mode: InspectionMode,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denied {
    #[error("the rule `{0}` in `deny` matches it")]
    ByRule(Arc<str>),
    #[error("no rule in `allow` matches it")]
    ByDefault,
}

impl Policy {
    /// Fails with [`Code::InvalidRequest`], naming the entry at fault and showing the right form.
    pub fn parse(network: &Network) -> Result<Self> {
        if RuleOrder::try_from(network.order) != Ok(RuleOrder::DenyWins) {
            return Err(
                Code::InvalidRequest.because("network: its rule order needs a newer release")
            );
        }
        if network.encoded_len() > MAX_POLICY_BYTES {
            let message = format!("network: a policy is at most {MAX_POLICY_BYTES} bytes");
            return Err(Code::InvalidRequest.because(message));
        }
        let policy = Self {
            allow: each("allow", &network.allow, MAX_RULES, |it| Rule::parse(it, List::Allow))?,
            allow_udp: each("allow_udp", &network.allow_udp, MAX_RULES, |it| {
                Rule::parse(it, List::AllowUdp)
            })?,
            deny: each("deny", &network.deny, MAX_RULES, |it| Rule::parse(it, List::Deny))?,
            credentials: each(
                "credentials",
                &network.credentials,
                MAX_CREDENTIALS,
                Injection::parse,
            )?,
            nearest_host_only: network.nearest_host_only,
        };
        if policy.udp_ports().len() > MAX_UDP_PORTS {
            let message =
                format!("network.allow_udp has more than {MAX_UDP_PORTS} different ports");
            return Err(Code::InvalidRequest.because(message));
        }
        Ok(policy)
    }

    /// The names of the secrets that its credentials use.
    pub fn secrets(&self) -> BTreeSet<&str> {
        self.credentials.iter().flat_map(Injection::secrets).collect()
    }

    /// Checks that the policy sends the secret `name` only to `hosts`, the secret's own allowlist.
    pub fn check_use_of_secret(&self, name: &str, hosts: &[String]) -> Result<()> {
        let hosts = Hosts::parse(hosts)?;
        let stray = self.credentials.iter().position(|credential| {
            credential.secrets().any(|used| used == name)
                && !hosts.any(|host| host.covers(&credential.hosts))
        });
        let Some(index) = stray else { return Ok(()) };
        Err(Code::InvalidRequest.because(format!(
            "network.credentials[{index}]: the secret `{name}` may not go to `{}`; add that to the \
             secret's `hosts`",
            self.credentials[index].hosts
        )))
    }

    /// Whether a guest may connect to `host`. What a name resolves to must also pass
    /// [`Self::check_resolved`].
    pub fn decide(&self, host: &Host, port: u16) -> Result<Allowed, Denied> {
        self.check_not_denied(host, port)?;
        let matching = self.allow.iter().filter(|rule| rule.matches(host, port));
        let rule = matching.max_by_key(|rule| rule.rank()).ok_or(Denied::ByDefault)?;
        Ok(Allowed {
            rule: rule.text.clone(),
            inspection_mode: self.inspection_mode(rule, host, port),
        })
    }

    /// The rule that lets a guest send UDP to `host`, if one does and `deny` does not forbid it.
    pub fn decide_udp(&self, host: &Host, port: u16) -> Result<Option<Arc<str>>, Denied> {
        self.check_not_denied(host, port)?;
        let matching = self.allow_udp.iter().filter(|rule| rule.matches(host, port));
        Ok(matching.max_by_key(|rule| rule.rank()).map(|rule| rule.text.clone()))
    }

    pub fn udp_ports(&self) -> BTreeSet<u16> {
        self.allow_udp.iter().flat_map(|rule| &rule.ports).copied().collect()
    }

    /// The rules of both protocols.
    fn allowing(&self) -> impl Iterator<Item = &Rule> {
        self.allow.iter().chain(&self.allow_udp)
    }

    /// Whether a name may be looked up, which it may if some port of it could be reached.
    pub fn decide_lookup(&self, name: &Name) -> Result<Arc<str>, Denied> {
        let host = Host::Name(name.clone());
        self.check_not_wholly_denied(&host)?;
        let matching = self.allowing().filter(|rule| rule.matches_host(&host));
        let rule = matching.max_by_key(|rule| rule.rank()).ok_or(Denied::ByDefault)?;
        Ok(rule.text.clone())
    }

    pub fn allows_public(&self) -> bool {
        self.allow.iter().any(|rule| matches!(rule.target, Target::Public))
    }

    /// Whether a lookup that [`Self::decide_lookup`] allows may leave the host. It may if `public`
    /// lets the guest reach that name, since the guest can then send it anything anyway.
    pub fn forwards_lookup(&self, name: &Name) -> bool {
        let host = Host::Name(name.clone());
        let is_open = |&port: &u16| self.check_not_denied(&host, port).is_ok();
        let mut public = self.allow.iter().filter(|rule| matches!(rule.target, Target::Public));
        public.any(|rule| rule.has_every_port() || rule.ports.iter().any(is_open))
    }

    /// Whether a rule or a credential applies to `name` by name. The gateway must then know that a
    /// connection is for it, which a real address would not show.
    pub fn has_own_rule(&self, name: &Name) -> bool {
        let names = |rule: &Rule| matches!(&rule.target, Target::Names(it) if it.matches(name));
        self.allowing().chain(&self.deny).any(names)
            || self.credentials.iter().any(|credential| credential.hosts.matches(name))
    }

    /// Whether a DNS answer may hold this address, which it may unless every port is denied.
    pub fn check_answer(&self, address: IpAddr) -> Result<(), Denied> {
        self.check_not_wholly_denied(&Host::Address(address))
    }

    fn check_not_wholly_denied(&self, host: &Host) -> Result<(), Denied> {
        let rule = self.deny.iter().find(|rule| rule.has_every_port() && rule.matches_host(host));
        rule.map_or(Ok(()), |rule| Err(Denied::ByRule(rule.text.clone())))
    }

    /// Whether an allowed name may be reached at this address.
    pub fn check_resolved(&self, address: IpAddr, port: u16) -> Result<(), Denied> {
        self.check_not_denied(&Host::Address(address), port)
    }

    /// A rule in `deny` that cannot be checked without knowing a name's address, if there is one.
    pub fn denied_range(&self, port: u16) -> Option<Arc<str>> {
        let mut ranges = self.deny.iter().filter(|rule| matches!(rule.target, Target::Range(_)));
        let rule = ranges.find(|rule| rule.has_every_port() || rule.ports.contains(&port))?;
        Some(rule.text.clone())
    }

    /// Consults `deny` alone.
    pub fn check_not_denied(&self, host: &Host, port: u16) -> Result<(), Denied> {
        let rule = self.deny.iter().find(|rule| rule.matches(host, port));
        rule.map_or(Ok(()), |rule| Err(Denied::ByRule(rule.text.clone())))
    }

    /// The names that `allow` and `allow_udp` spell out in full.
    pub fn exact_names(&self) -> impl Iterator<Item = &Name> {
        self.allowing().filter_map(|rule| match &rule.target {
            Target::Names(Pattern::Exact(name)) => Some(name),
            _ => None,
        })
    }

    /// Whether some request to `name` would be given a credential.
    pub fn has_credential(&self, name: &Name, port: u16) -> bool {
        self.credentials.iter().any(|credential| credential.is_for(name, port))
    }

    /// The headers to set on a verified HTTPS request. Where several credentials set one header,
    /// the most precise host wins, and then the longest path.
    ///
    /// Fails if one needs a secret that is missing or may not go to `name`.
    pub fn credentials(
        &self,
        name: &Name,
        port: u16,
        path: &str,
        secrets: &Secrets,
    ) -> Result<Vec<(HeaderName, HeaderValue)>> {
        let applies = |it: &&Injection| it.is_for(name, port) && it.covers_path(path);
        let mut matching: Vec<_> = self.credentials.iter().filter(applies).collect();
        matching.sort_by_key(|credential| std::cmp::Reverse(credential.rank()));
        if let Some(nearest) = matching.first().filter(|_| self.nearest_host_only) {
            let precision = nearest.hosts.precision();
            matching.retain(|credential| credential.hosts.precision() == precision);
        }
        let mut headers = Vec::new();
        for credential in matching {
            if headers.iter().all(|(header, _)| *header != credential.header) {
                headers.push((credential.header.clone(), credential.render(name, secrets)?));
            }
        }
        Ok(headers)
    }

    fn inspection_mode(&self, rule: &Rule, host: &Host, port: u16) -> InspectionMode {
        let names = |rule: &Rule| matches!(rule.target, Target::Names(_));
        let has_credential = || matches!(host, Host::Name(name) if self.has_credential(name, port));
        match rule.tls {
            TlsMode::Inspect => InspectionMode::Inspect,
            TlsMode::Passthrough => InspectionMode::Passthrough,
            TlsMode::Unspecified if names(rule) || has_credential() => {
                if WEB_PORTS.contains(&port) {
                    InspectionMode::Inspect
                } else {
                    InspectionMode::Detect
                }
            }
            TlsMode::Unspecified if self.deny.iter().any(names) => InspectionMode::DenyListOnly,
            TlsMode::Unspecified => InspectionMode::Relay,
        }
    }
}

fn each<T, U>(
    field: &str,
    entries: &[T],
    limit: usize,
    parse: impl Fn(&T) -> Result<U, String>,
) -> Result<Vec<U>> {
    if entries.len() > limit {
        let message =
            format!("network.{field} has {} entries; the limit is {limit}", entries.len());
        return Err(Code::InvalidRequest.because(message));
    }
    let parse = |(index, entry)| {
        let at = |why| Code::InvalidRequest.because(format!("network.{field}[{index}]: {why}"));
        parse(entry).map_err(at)
    };
    entries.iter().enumerate().map(parse).collect()
}
