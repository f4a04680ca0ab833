//! Tenants, and their keys.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Timestamp, present};
use crate::{ApiKey, cluster};

/// An owner of sandboxes, snapshots and secrets. It can neither see nor name another's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Tenant {
    pub name: String,
    pub quota: Quota,
    pub usage: Usage,
    /// For its new sandboxes that give none. Null means never, and absent the cluster's default.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>)]
    pub checkpoint_s: Option<Option<u32>>,
}

/// Declares the limits twice, as a request refuses unknown fields and a response must not.
macro_rules! quota {
    ($(#[$attribute:meta])* $name:ident { $($more:tt)* }) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
        $(#[$attribute])*
        #[non_exhaustive]
        pub struct $name {
            /// In any state but deleted.
            pub sandboxes: Option<u64>,
            /// Of the sandboxes that have a worker.
            pub vcpus: Option<u64>,
            /// Of the sandboxes that have a worker.
            pub memory_mib: Option<u64>,
            /// Those that users took.
            pub snapshots: Option<u64>,
            /// Counted by each gateway for itself.
            pub requests_per_second: Option<u32>,
            $($more)*
        }
    };
}

quota! {
    /// What a tenant may hold and do. Null means no limit.
    Quota {}
}

quota! {
    /// Makes a tenant, or replaces its quota and defaults. A limit that is null or left out is lifted.
    #[serde(deny_unknown_fields)]
    SetQuota {
        /// For its new sandboxes that give none. Null means never, and left out the cluster's default.
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<u32>)]
        pub checkpoint_s: Option<Option<u32>>,
    }
}

impl SetQuota {
    setters! {
        sandboxes: u64;
        vcpus: u64;
        memory_mib: u64;
        snapshots: u64;
        requests_per_second: u32;
        into checkpoint_s: Option<u32>;
    }
}

/// What counts against a quota now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Usage {
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_mib: u64,
    pub snapshots: u64,
}

/// An API key, without its secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Key {
    /// Names it in audit records. It gives nothing of the secret away.
    pub id: String,
    pub tenant: String,
    /// Whether it may use `/v1/cluster`, and change pools.
    pub admin: bool,
    pub description: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

/// Makes an API key, and its tenant if that is new.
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
        Self {
            id: record.id,
            tenant: record.tenant,
            admin: record.admin,
            description: record.description,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
            expires_at: record.expires_unix_ms.map(Timestamp::from_unix_ms),
        }
    }
}

impl From<cluster::TenantStatus> for Tenant {
    fn from(status: cluster::TenantStatus) -> Self {
        let cluster::TenantStatus { tenant, sandboxes, vcpus, memory_mib, snapshots } = status;
        let usage = Usage { sandboxes, vcpus, memory_mib, snapshots };
        let cluster::Tenant { name, quota, checkpoint_s } = tenant.unwrap_or_default();
        let cluster::Quota { sandboxes, vcpus, memory_mib, snapshots, requests_per_second } =
            quota.unwrap_or_default();
        let quota = Quota { sandboxes, vcpus, memory_mib, snapshots, requests_per_second };
        let checkpoint_s = checkpoint_s.map(|seconds| (seconds > 0).then_some(seconds));
        Self { name, quota, usage, checkpoint_s }
    }
}

/// The request that would leave the tenant as it is.
impl From<Tenant> for SetQuota {
    fn from(tenant: Tenant) -> Self {
        Self { checkpoint_s: tenant.checkpoint_s, ..tenant.quota.into() }
    }
}

impl From<Quota> for SetQuota {
    fn from(Quota { sandboxes, vcpus, memory_mib, snapshots, requests_per_second }: Quota) -> Self {
        Self { sandboxes, vcpus, memory_mib, snapshots, requests_per_second, checkpoint_s: None }
    }
}

impl From<SetQuota> for cluster::Quota {
    fn from(quota: SetQuota) -> Self {
        let SetQuota { sandboxes, vcpus, memory_mib, snapshots, requests_per_second, .. } = quota;
        Self { sandboxes, vcpus, memory_mib, snapshots, requests_per_second }
    }
}
