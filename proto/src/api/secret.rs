//! Secrets, which can be written and never read.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use utoipa::ToSchema;

use super::Timestamp;
use crate::cluster;

/// Makes a secret, or replaces it.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SetSecret {
    /// One line. No route ever gives it back.
    #[serde(deserialize_with = "unquoted")]
    pub value: String,
    /// The only hosts that it may go to: `name`, `*.name`, or `*` for any.
    pub hosts: Vec<String>,
}

impl SetSecret {
    pub fn new(value: impl Into<String>, hosts: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { value: value.into(), hosts: hosts.into_iter().map(Into::into).collect() }
    }
}

/// A secret, without its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Secret {
    pub name: String,
    /// The only hosts that it may go to.
    pub hosts: Vec<String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

/// serde's own error would quote a value of the wrong type.
pub(super) fn unquoted<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    String::deserialize(from).map_err(|_| D::Error::custom("expected a string"))
}

pub(super) fn unquoted_if_any<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<String>, D::Error> {
    Option::deserialize(from).map_err(|_| D::Error::custom("expected a string"))
}

impl fmt::Debug for SetSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SetSecret").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

impl From<cluster::Secret> for Secret {
    fn from(record: cluster::Secret) -> Self {
        Self {
            name: record.name,
            hosts: record.hosts,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
            updated_at: Timestamp::from_unix_ms(record.updated_unix_ms),
        }
    }
}
