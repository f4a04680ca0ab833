//! Tenants, and their quotas.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Defaults, Maxima, present};
use crate::cluster;

/// An owner of sandboxes, snapshots and secrets. It can neither see nor name another's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Tenant {
    pub name: String,
    pub quota: Quota,
    pub usage: Usage,
    #[serde(default)]
    pub defaults: Defaults,
    #[serde(default)]
    pub maxima: Maxima,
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
            /// The size of its volumes' files, plus 512 bytes for each name. Versions do not count.
            pub volume_bytes: Option<u64>,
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
    /// Makes a tenant, or replaces its quota and `checkpoint_s`. A limit that is null is lifted, and
    /// so is one that is left out, except `volume_bytes`.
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
        volume_bytes: u64;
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
    #[serde(default)]
    pub volume_bytes: u64,
}

impl From<cluster::TenantStatus> for Tenant {
    fn from(status: cluster::TenantStatus) -> Self {
        let cluster::TenantStatus {
            tenant,
            sandboxes,
            vcpus,
            memory_mib,
            snapshots,
            volume_bytes,
            ..
        } = status;
        let usage = Usage { sandboxes, vcpus, memory_mib, snapshots, volume_bytes };
        let cluster::Tenant { name, quota, checkpoint_s } = tenant.unwrap_or_default();
        let cluster::Quota {
            sandboxes,
            vcpus,
            memory_mib,
            snapshots,
            requests_per_second,
            volume_bytes,
        } = quota.unwrap_or_default();
        let quota =
            Quota { sandboxes, vcpus, memory_mib, snapshots, requests_per_second, volume_bytes };
        let checkpoint_s = checkpoint_s.map(|seconds| (seconds > 0).then_some(seconds));
        let defaults = status.defaults.unwrap_or_default().into();
        let maxima = status.maxima.unwrap_or_default().into();
        Self { name, quota, usage, defaults, maxima, checkpoint_s }
    }
}

/// The request that would leave the tenant as it is.
impl From<Tenant> for SetQuota {
    fn from(tenant: Tenant) -> Self {
        Self { checkpoint_s: tenant.checkpoint_s, ..tenant.quota.into() }
    }
}

impl From<Quota> for SetQuota {
    fn from(
        Quota { sandboxes, vcpus, memory_mib, snapshots, requests_per_second, volume_bytes }: Quota,
    ) -> Self {
        Self {
            sandboxes,
            vcpus,
            memory_mib,
            snapshots,
            requests_per_second,
            volume_bytes,
            checkpoint_s: None,
        }
    }
}

impl From<SetQuota> for cluster::Quota {
    fn from(quota: SetQuota) -> Self {
        let SetQuota {
            sandboxes,
            vcpus,
            memory_mib,
            snapshots,
            requests_per_second,
            volume_bytes,
            ..
        } = quota;
        Self { sandboxes, vcpus, memory_mib, snapshots, requests_per_second, volume_bytes }
    }
}
