//! API keys.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Map, Timestamp};
use crate::{
    ApiKey, Code, Result,
    cluster::{self, CreateChildKeyRequest, Scope},
};

open_enum! {
    /// What a key may do. Each scope includes those before it.
    KeyScope {
        /// Sees records, output and files, but no `env` value. It wakes nothing and obtains no token.
        Read = "read",
        /// Runs commands, changes files and reaches ports.
        Use = "use",
        /// Makes, changes and deletes sandboxes and snapshots.
        Manage = "manage",
    }
}

/// Follows a volume that a key may only read.
const READ_ONLY: &str = ":ro";

const SCOPES: [(KeyScope, Scope); 3] =
    [(KeyScope::Read, Scope::Read), (KeyScope::Use, Scope::Use), (KeyScope::Manage, Scope::Manage)];

/// An API key, without its secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Key {
    /// Names it in audit records. It gives nothing of the secret away.
    pub id: String,
    pub tenant: String,
    /// Whether it may use `/v1/cluster`, and change pools.
    pub admin: bool,
    /// Every scope that it has, in order.
    #[serde(default = "all_scopes")]
    #[schema(required)]
    pub scopes: Vec<KeyScope>,
    /// The id of the only sandbox that it reaches.
    pub sandbox: Option<String>,
    /// It reaches only the sandboxes that have all of these.
    #[serde(default)]
    #[schema(required)]
    pub labels: Map,
    /// The ids of the volumes that it reaches, with `:ro` after each that it may only read. Null if
    /// it reaches all.
    pub volumes: Option<Vec<String>>,
    /// The id of the key that made it, and with which it ends. Null if an operator made it.
    pub parent: Option<String>,
    /// Whether it is a share link's key, which can neither make keys nor revoke itself.
    #[serde(default)]
    #[schema(required)]
    pub share: bool,
    pub description: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

fn all_scopes() -> Vec<KeyScope> {
    SCOPES.map(|(name, _)| name).into()
}

/// Makes an API key that may do everything in its tenant, and the tenant if that is new.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateKey {
    /// The caller's, if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admin: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// Seconds until it expires. Null means never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_s: Option<u32>,
}

impl CreateKey {
    setters! {
        into tenant: String;
        admin: bool;
        into description: String;
        ttl_s: u32;
    }
}

/// Makes a key that is no wider than the caller's, and ends with it. It has every limit of the
/// caller's key, and those given here.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateChildKey {
    /// The highest of these counts, since it includes the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<KeyScope>>,
    /// Limits it to this sandbox, given by id or name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    /// Limits it to the sandboxes that have all of these. Not with `sandbox`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<Map>,
    /// Grants it these volumes and no others, by id or name. Add `:ro` to one that it may only read.
    /// With `sandbox` or `labels`, it gets none unless they are given here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volumes: Option<Vec<String>>,
    /// Seconds until it expires, which may not be after the caller's key does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_s: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
}

impl CreateChildKey {
    setters! {
        into scopes: Vec<KeyScope>;
        into sandbox: String;
        ttl_s: u32;
        into description: String;
    }

    #[must_use]
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.get_or_insert_default().insert(name.into(), value.into());
        self
    }

    /// Takes `VOLUME` or `VOLUME:ro`.
    #[must_use]
    pub fn volume(mut self, volume: impl Into<String>) -> Self {
        self.volumes.get_or_insert_default().push(volume.into());
        self
    }

    /// The scheduler's request for a key with this secret. An empty limit is refused, since a
    /// caller that sends one by mistake would otherwise get a wider key than it meant to.
    pub fn into_request(self, secret: &ApiKey) -> Result<CreateChildKeyRequest> {
        let Self { scopes, sandbox, labels, volumes, ttl_s, description } = self;
        let refuse = |message: &str| Err(Code::InvalidRequest.because(message));
        match (&sandbox, &labels) {
            (Some(_), Some(_)) => return refuse("give `sandbox` or `labels`, not both"),
            (Some(sandbox), _) if sandbox.is_empty() => return refuse("`sandbox` is empty"),
            (_, Some(labels)) if labels.is_empty() => {
                return refuse("`labels` is empty; leave it out for a key that needs none");
            }
            (None, None) if volumes.as_ref().is_some_and(Vec::is_empty) => {
                return refuse("`volumes` is empty; leave it out for a key that has its parent's");
            }
            _ => {}
        }
        Ok(CreateChildKeyRequest {
            digest: secret.digest().to_vec().into(),
            scope: scopes.as_deref().map(highest).transpose()?.map(Into::into),
            sandbox,
            labels: labels.unwrap_or_default(),
            volumes: granted(volumes.unwrap_or_default())?,
            ttl_s,
            description: description.unwrap_or_default(),
            is_share: false,
        })
    }
}

/// Each volume, with whether it may only be read.
fn granted(volumes: Vec<String>) -> Result<BTreeMap<String, bool>> {
    let mut granted = BTreeMap::new();
    for text in volumes {
        let (volume, read_only) =
            text.strip_suffix(READ_ONLY).map_or((&*text, false), |it| (it, true));
        if volume.contains(':') || granted.insert(volume.to_owned(), read_only).is_some() {
            return Err(Code::InvalidRequest.because(format!(
                "`volumes` has {text:.80?}; give each volume once, as VOLUME or VOLUME{READ_ONLY}"
            )));
        }
    }
    Ok(granted)
}

fn highest(scopes: &[KeyScope]) -> Result<Scope> {
    let found = SCOPES.iter().rfind(|(name, _)| scopes.contains(name));
    found.map(|(_, scope)| *scope).filter(|_| !scopes.contains(&KeyScope::Unknown)).ok_or_else(
        || {
            let known = KeyScope::known();
            Code::InvalidRequest
                .because(format!("`scopes` must hold one or more of {known}, and no other"))
        },
    )
}

/// A key that was just made.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct NewKey {
    #[serde(flatten)]
    pub key: Key,
    /// What to send as the bearer token. It is never shown again.
    pub secret: String,
}

impl NewKey {
    pub fn new(key: cluster::ApiKey, secret: &ApiKey) -> Self {
        Self { key: key.into(), secret: secret.expose().to_owned() }
    }
}

impl fmt::Debug for NewKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewKey").field("key", &self.key).finish_non_exhaustive()
    }
}

impl From<cluster::ApiKey> for Key {
    fn from(record: cluster::ApiKey) -> Self {
        let grant = record.effective_grant().clone();
        let held = SCOPES.into_iter().filter(|(_, scope)| grant.allows(*scope));
        let volumes = grant.volumes.iter();
        let volumes =
            volumes.map(|(id, only)| format!("{id}{}", if *only { READ_ONLY } else { "" }));
        Self {
            volumes: grant.is_limited().then(|| volumes.collect()),
            scopes: held.map(|(name, _)| name).collect(),
            parent: record.parent().map(str::to_owned),
            id: record.id,
            tenant: record.tenant,
            admin: record.admin,
            share: record.is_share,
            sandbox: grant.sandbox,
            labels: grant.labels,
            description: record.description,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
            expires_at: record.expires_unix_ms.map(Timestamp::from_unix_ms),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{KeyScope::*, *};

    fn request(body: CreateChildKey) -> Result<CreateChildKeyRequest> {
        body.into_request(&ApiKey::random())
    }

    #[test]
    fn the_highest_scope_counts() {
        let scope = |scopes: &[KeyScope]| {
            request(CreateChildKey::default().scopes(scopes)).unwrap().scope()
        };
        assert_eq!(scope(&[Read]), Scope::Read);
        assert_eq!(scope(&[Use, Read]), Scope::Use);
        assert_eq!(scope(&[Read, Manage]), Scope::Manage);
    }

    #[test]
    fn an_empty_or_unknown_limit_never_makes_a_wider_key() {
        let any = CreateChildKey::default;
        for body in [
            any().scopes([]),
            any().scopes([Read, Unknown]),
            any().sandbox(""),
            any().sandbox("web").label("team", "a"),
            CreateChildKey { labels: Some(Map::new()), ..any() },
            CreateChildKey { volumes: Some(Vec::new()), ..any() },
            any().volume("data:readonly"),
            any().volume("data:ro").volume("data"),
        ] {
            assert_eq!(request(body).unwrap_err().code, Code::InvalidRequest);
        }
    }
}
