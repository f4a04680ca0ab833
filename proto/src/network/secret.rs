//! Secrets, and the hosts that each may go to. No error here shows a value.

use std::{collections::HashMap, fmt};

use super::{MAX_HOSTS_PER_SECRET, MAX_VALUE_BYTES, Name, SecretValue, host::Pattern, quote};
use crate::{Code, Result};

/// Alone in a secret's `hosts`, it lets policies send the secret anywhere.
pub const ANY_HOST: &str = "*";

const MAX_NAME: usize = 64;

/// The values that one sandbox's credentials draw on.
#[derive(Default)]
pub struct Secrets(HashMap<String, (String, Hosts)>);

/// Where a secret may go.
pub(super) enum Hosts {
    Any,
    Listed(Vec<Pattern>),
}

impl Secrets {
    pub fn parse(secrets: Vec<SecretValue>) -> Result<Self> {
        let parse = |secret: SecretValue| {
            check_secret(&secret)?;
            Ok((secret.name, (secret.value, Hosts::parse(&secret.hosts)?)))
        };
        secrets.into_iter().map(parse).collect::<Result<_>>().map(Self)
    }

    pub(super) fn reveal(&self, name: &str, to: &Name) -> Result<&str> {
        let why = match self.0.get(name) {
            Some((value, hosts)) if hosts.any(|host| host.matches(to)) => return Ok(value),
            Some(_) => "may not go to this host",
            None => "does not exist",
        };
        Err(Code::Forbidden
            .because(format!("its credential needs the secret `{name}`, which {why}")))
    }
}

/// Checks a secret's name, value and hosts before it is stored.
pub fn check_secret(secret: &SecretValue) -> Result<()> {
    check_secret_name(&secret.name)?;
    if !(1..=MAX_VALUE_BYTES).contains(&secret.value.len()) {
        let message = format!("a secret's `value` is 1 to {MAX_VALUE_BYTES} bytes");
        return Err(Code::InvalidRequest.because(message));
    }
    if secret.value.contains(char::is_control) {
        return Err(Code::InvalidRequest.because(
            "a secret's `value` goes in a header, so it cannot hold a line break or another \
             control character",
        ));
    }
    Hosts::parse(&secret.hosts).map(drop)
}

pub fn check_secret_name(name: &str) -> Result<()> {
    if is_name(name) {
        return Ok(());
    }
    Err(Code::InvalidRequest.because(format!(
        "{} cannot name a secret; use 1 to {MAX_NAME} letters, digits, `_` and `-`",
        quote(name)
    )))
}

pub(super) fn is_name(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

impl Hosts {
    pub fn parse(hosts: &[String]) -> Result<Self> {
        if hosts == [ANY_HOST] { Ok(Self::Any) } else { patterns(hosts).map(Self::Listed) }
    }

    pub fn any(&self, fits: impl Fn(&Pattern) -> bool) -> bool {
        match self {
            Self::Any => true,
            Self::Listed(patterns) => patterns.iter().any(fits),
        }
    }
}

fn patterns(hosts: &[String]) -> Result<Vec<Pattern>> {
    if !(1..=MAX_HOSTS_PER_SECRET).contains(&hosts.len()) {
        return Err(Code::InvalidRequest.because(format!(
            "a secret's `hosts` lists the 1 to {MAX_HOSTS_PER_SECRET} hosts that it may go to, as \
             in `[\"api.example.com\"]`"
        )));
    }
    let parse = |(index, host): (usize, &String)| {
        Pattern::parse(host).ok_or_else(|| {
            Code::InvalidRequest.because(format!(
                "hosts[{index}] is not a name; write `api.example.com` or `*.example.com`, with no \
                 scheme, port or path"
            ))
        })
    };
    hosts.iter().enumerate().map(parse).collect()
}

impl fmt::Debug for crate::cluster::WebhookSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebhookSecret").finish_non_exhaustive()
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, hosts, .. } = self;
        f.debug_struct("SecretValue")
            .field("name", name)
            .field("hosts", hosts)
            .finish_non_exhaustive()
    }
}
