//! The codes that stand for an API key in a URL: sign-in codes, and those of share links.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Key, KeyScope, Timestamp};
use crate::cluster;

/// Stands for the caller's API key, once and for a short time.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SignInCode {
    pub code: String,
    pub expires_at: Timestamp,
}

/// Exchanges a code for the API key that it stands for.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SignIn {
    /// A sign-in code, or a share link's.
    pub code: String,
}

/// Makes a link that shows one sandbox in the console.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateShare {
    /// `read`, which is the default, or `use`, which adds its terminal, files and ports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<KeyScope>,
    /// Seconds until it expires: 30 days at most. If left out, a day, or less if the caller's key
    /// expires sooner.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_s: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
}

/// A share link that was just made. Revoke its key to end it.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct NewShare {
    #[serde(flatten)]
    pub key: Key,
    /// The link is `/console/sandboxes/SANDBOX#code=CODE`. The code is never shown again.
    pub code: String,
}

impl SignInCode {
    pub fn new(code: String, expires_unix_ms: u64) -> Self {
        Self { code, expires_at: Timestamp::from_unix_ms(expires_unix_ms) }
    }
}

impl SignIn {
    pub fn new(code: impl Into<String>) -> Self {
        Self { code: code.into() }
    }
}

impl CreateShare {
    setters! {
        scope: KeyScope;
        ttl_s: u32;
        into description: String;
    }
}

impl NewShare {
    pub fn new(key: cluster::ApiKey, code: String) -> Self {
        Self { key: key.into(), code }
    }
}

impl fmt::Debug for SignInCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignInCode").field("expires_at", &self.expires_at).finish_non_exhaustive()
    }
}

impl fmt::Debug for SignIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignIn").finish_non_exhaustive()
    }
}

impl fmt::Debug for NewShare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewShare").field("key", &self.key).finish_non_exhaustive()
    }
}
