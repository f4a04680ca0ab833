//! What a sandbox may reach, and what it did.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{IgnoredAny, MapAccess, Visitor, value::MapAccessDeserializer},
};
use utoipa::ToSchema;

use super::Timestamp;
use crate::{Code, Error, Result, cluster};

/// A sandbox's outbound policy. `deny` wins, and the default allows nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Network {
    #[serde(default)]
    pub allow: Vec<Rule>,
    /// The names and ports that UDP may go to, as in `time.example.com:123`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_udp: Vec<Rule>,
    #[serde(default)]
    pub deny: Vec<Rule>,
    #[serde(default)]
    pub credentials: Vec<Credential>,
    #[serde(flatten, skip_serializing)]
    #[schema(value_type = Object, ignore)]
    unknown: Unknown,
}

impl Network {
    #[must_use]
    pub fn allow(mut self, rule: impl Into<Rule>) -> Self {
        self.allow.push(rule.into());
        self
    }

    #[must_use]
    pub fn allow_udp(mut self, rule: impl Into<Rule>) -> Self {
        self.allow_udp.push(rule.into());
        self
    }

    #[must_use]
    pub fn deny(mut self, rule: impl Into<Rule>) -> Self {
        self.deny.push(rule.into());
        self
    }

    #[must_use]
    pub fn credential(mut self, credential: Credential) -> Self {
        self.credentials.push(credential);
        self
    }
}

/// An entry of `allow`, `allow_udp` or `deny`.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Rule {
    /// `name`, `*.name`, an address, a CIDR or `public`, with an optional `:port`.
    Text(String),
    Host(HostRule),
}

/// A rule with several ports, or with a choice of how TLS is treated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostRule {
    pub host: String,
    /// For a name in `allow`, 80 and 443 if left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsMode>,
    #[serde(flatten, skip_serializing)]
    #[schema(value_type = Object, ignore)]
    unknown: Unknown,
}

impl HostRule {
    pub fn new(host: impl Into<String>) -> Self {
        Self { host: host.into(), ..Self::default() }
    }

    #[must_use]
    pub fn port(mut self, port: u16) -> Self {
        self.ports.push(port.into());
        self
    }

    setters! {
        tls: TlsMode;
    }
}

open_enum! {
    /// Whether the gateway ends TLS to check each request, or checks only the name in the hello.
    TlsMode {
        Inspect = "inspect",
        Passthrough = "passthrough",
    }
}

/// A header that the gateway sets on HTTPS requests to a host. It grants no access by itself.
///
/// Values are stored and shown as written, so put `${secret.NAME}` for whatever is secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Credential {
    /// `name` or `*.name`, with an optional `:port`.
    pub host: String,
    /// Every path, if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_prefix: Option<String>,
    /// Give this and `value`, or else `basic`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub basic: Option<BasicAuth>,
    #[serde(flatten, skip_serializing)]
    #[schema(value_type = Object, ignore)]
    unknown: Unknown,
}

impl Credential {
    pub fn header(host: &str, header: &str, value: &str) -> Self {
        let (header, value) = (Some(header.into()), Some(value.into()));
        Self { host: host.into(), header, value, ..Self::default() }
    }

    pub fn basic(host: &str, username: &str, password: &str) -> Self {
        let (username, password) = (username.into(), password.into());
        let basic = Some(BasicAuth { username, password, unknown: Unknown::default() });
        Self { host: host.into(), basic, ..Self::default() }
    }

    setters! {
        into path_prefix: String;
    }
}

/// HTTP's basic authentication, as git uses it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BasicAuth {
    pub username: String,
    pub password: String,
    #[serde(flatten, skip_serializing)]
    #[schema(value_type = Object, ignore)]
    unknown: Unknown,
}

/// Something that a sandbox reached or was refused. Repeats are counted in one record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct NetworkRecord {
    pub outcome: NetworkOutcome,
    /// `dns`, `udp`, `tcp`, `tls` (not terminated), `http` or `https`.
    pub protocol: String,
    /// A name or an address.
    pub host: String,
    /// Null for a lookup.
    pub port: Option<u32>,
    /// The rule that allowed it, or why it was refused or failed.
    pub detail: String,
    pub count: u64,
    pub first_at: Timestamp,
    pub last_at: Timestamp,
}

open_enum! {
    /// The outcome of a lookup or connection.
    NetworkOutcome {
        Allowed = "allowed",
        Refused = "refused",
        /// It was allowed, but the other end could not be reached or trusted.
        Failed = "failed",
    }
}

/// The fields that this build does not know. A policy is in both requests and responses, so they
/// are noted when it is read, and refused only when it is about to be used.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(transparent)]
struct Unknown(BTreeMap<String, IgnoredAny>);

impl Unknown {
    fn refuse(&self, within: &str, known: &str) -> Result<()> {
        let Some(field) = self.0.keys().next() else { return Ok(()) };
        let message = format!("{within}: unknown field `{field:.80}`, expected {known}");
        Err(Code::InvalidRequest.because(message))
    }
}

impl From<&str> for Rule {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<String> for Rule {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<HostRule> for Rule {
    fn from(rule: HostRule) -> Self {
        Self::Host(rule)
    }
}

/// By hand, since `serde(untagged)` would not say what is wrong with an object.
impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Rule;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a rule, as in "example.com" or {"host": "example.com"}"#)
            }

            fn visit_str<E>(self, text: &str) -> Result<Rule, E> {
                Ok(text.into())
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Rule, A::Error> {
                HostRule::deserialize(MapAccessDeserializer::new(fields)).map(Rule::Host)
            }
        }

        from.deserialize_any(Either)
    }
}

/// Checks the shape alone. [`Policy::parse`](crate::network::Policy::parse) checks the meaning.
impl TryFrom<Network> for cluster::Network {
    type Error = Error;

    fn try_from(network: Network) -> Result<Self> {
        fn each<T, U>(list: &str, all: Vec<T>, one: fn(T, &str) -> Result<U>) -> Result<Vec<U>> {
            let placed = |(index, entry)| one(entry, &format!("network.{list}[{index}]"));
            all.into_iter().enumerate().map(placed).collect()
        }

        network.unknown.refuse("network", "`allow`, `allow_udp`, `deny` or `credentials`")?;
        Ok(Self {
            allow: each("allow", network.allow, Rule::into_record)?,
            allow_udp: each("allow_udp", network.allow_udp, Rule::into_record)?,
            deny: each("deny", network.deny, Rule::into_record)?,
            credentials: each("credentials", network.credentials, Credential::into_record)?,
            ..Self::default()
        })
    }
}

impl Rule {
    fn into_record(self, place: &str) -> Result<cluster::NetworkRule> {
        let HostRule { host, ports, tls, unknown } = match self {
            Self::Text(text) => HostRule::new(text),
            Self::Host(rule) => rule,
        };
        unknown.refuse(place, "`host`, `ports` or `tls`")?;
        let tls = match tls {
            None => cluster::TlsMode::Unspecified,
            Some(TlsMode::Inspect) => cluster::TlsMode::Inspect,
            Some(TlsMode::Passthrough) => cluster::TlsMode::Passthrough,
            Some(TlsMode::Unknown) => {
                let message = format!("{place}: `tls` is `inspect` or `passthrough`");
                return Err(Code::InvalidRequest.because(message));
            }
        };
        Ok(cluster::NetworkRule { host, ports, tls: tls.into() })
    }
}

impl Credential {
    fn into_record(self, place: &str) -> Result<cluster::Credential> {
        self.unknown.refuse(place, "`host`, `path_prefix`, `header`, `value` or `basic`")?;
        let basic = self.basic.map(|BasicAuth { username, password, unknown }| {
            let known = unknown.refuse(&format!("{place}.basic"), "`username` or `password`");
            known.map(|()| cluster::BasicAuth { username, password })
        });
        Ok(cluster::Credential {
            host: self.host,
            path_prefix: self.path_prefix.unwrap_or_default(),
            header: self.header.unwrap_or_default(),
            value: self.value.unwrap_or_default(),
            basic: basic.transpose()?,
        })
    }
}

impl From<cluster::Network> for Network {
    fn from(record: cluster::Network) -> Self {
        Self {
            allow: record.allow.into_iter().map(Rule::from).collect(),
            allow_udp: record.allow_udp.into_iter().map(Rule::from).collect(),
            deny: record.deny.into_iter().map(Rule::from).collect(),
            credentials: record.credentials.into_iter().map(Credential::from).collect(),
            unknown: Unknown::default(),
        }
    }
}

impl From<cluster::NetworkRule> for Rule {
    fn from(record: cluster::NetworkRule) -> Self {
        let tls = match record.tls() {
            cluster::TlsMode::Unspecified if record.ports.is_empty() => return record.host.into(),
            cluster::TlsMode::Unspecified => None,
            cluster::TlsMode::Inspect => Some(TlsMode::Inspect),
            cluster::TlsMode::Passthrough => Some(TlsMode::Passthrough),
        };
        Self::Host(HostRule { ports: record.ports, tls, ..HostRule::new(record.host) })
    }
}

impl From<cluster::Credential> for Credential {
    fn from(record: cluster::Credential) -> Self {
        let path_prefix = Some(record.path_prefix).filter(|prefix| !prefix.is_empty());
        let credential = match record.basic {
            Some(basic) => Self::basic(&record.host, &basic.username, &basic.password),
            None => Self::header(&record.host, &record.header, &record.value),
        };
        Self { path_prefix, ..credential }
    }
}

impl From<cluster::NetworkRecord> for NetworkRecord {
    fn from(record: cluster::NetworkRecord) -> Self {
        Self {
            outcome: record.outcome().name().parse().unwrap_or(NetworkOutcome::Unknown),
            protocol: record.protocol,
            host: record.host,
            port: Some(record.port).filter(|&port| port != 0),
            detail: record.detail,
            count: record.count,
            first_at: Timestamp::from_unix_ms(record.first_at_ms),
            last_at: Timestamp::from_unix_ms(record.last_at_ms),
        }
    }
}
