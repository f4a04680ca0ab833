//! Outbound policy: the one reading of a [`Network`] that ingress, scheduler and gateway share.
//!
//! [`Policy::parse`] validates what a user wrote, and the result answers every question about it.
//! Nothing here does I/O, and only [`authority`] uses randomness.

pub mod authority;
mod bucket;
mod credential;
mod host;
mod policy;
mod rule;
mod secret;
#[cfg(test)]
mod tests;
mod upstream;

pub use bucket::{BucketKeys, BucketLocation};
pub use host::{Host, Name};
pub use ipnet::IpNet;
pub use policy::{Allowed, Denied, Policy};
pub use rule::InspectionMode;
pub use secret::{ANY_HOST, Secrets, check_secret, check_secret_name};
pub use upstream::{Bypass, ProxyLogin, ProxyProtocol, ProxyUrl, UpstreamProxy};

pub use crate::cluster::{
    BasicAuth, Credential, EgressAuthority, Network, NetworkOutcome, NetworkRecord, NetworkRule,
    RuleOrder, SecretValue, TlsMode,
};

/// The limit for each list of rules.
pub const MAX_RULES: usize = 256;
pub const MAX_PORTS_PER_RULE: usize = 32;
/// How many different ports `allow_udp` may have. Each takes a socket.
pub const MAX_UDP_PORTS: usize = 32;
pub const MAX_CREDENTIALS: usize = 32;
/// The size of a policy as it is stored.
pub const MAX_POLICY_BYTES: usize = 64 << 10;
/// The size of a secret, and of a credential's value before secrets are substituted.
pub const MAX_VALUE_BYTES: usize = 8 << 10;
pub const MAX_HOSTS_PER_SECRET: usize = 32;

/// A rule written as one string.
impl From<&str> for NetworkRule {
    fn from(text: &str) -> Self {
        Self { host: text.to_owned(), ..Self::default() }
    }
}

impl NetworkOutcome {
    /// The outcome's name in the API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Allowed => "allowed",
            Self::Refused => "refused",
            Self::Failed => "failed",
        }
    }
}

/// A user's text for an error message, cut short if it is long.
fn quote(text: &str) -> String {
    let start: String = text.chars().take(80).flat_map(char::escape_debug).collect();
    format!("`{start}{}`", if text.chars().nth(80).is_some() { "…" } else { "" })
}
