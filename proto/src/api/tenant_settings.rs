//! A tenant's defaults and maxima.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Network, OnTtl};
use crate::{Error, Result, cluster};

/// Declares the same fields in a response and in a request, since only the request may refuse
/// unknown ones. The response converts to the request that would change nothing.
macro_rules! response_and_request {
    (
        $(#[$response_doc:meta])* $response:ident, $(#[$request_doc:meta])* $request:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$response_doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        #[non_exhaustive]
        pub struct $response {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        $(#[$request_doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $request {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
        }

        impl $request {
            setters! { $($field: $type;)* }
        }

        impl From<$response> for $request {
            fn from(response: $response) -> Self {
                Self { $($field: response.$field),* }
            }
        }
    };
}

response_and_request! {
    /// What a tenant's new sandboxes get for the settings that a create leaves out. Null means that
    /// the tenant has no default of its own.
    Defaults,
    /// Replaces all of a tenant's defaults. One that is null or left out is removed.
    SetDefaults {
        ttl_s: u32,
        on_ttl: OnTtl,
        idle_suspend_s: u32,
        auto_resume: bool,
        retain_s: u32,
        timeline: u32,
        history_s: u32,
        /// A create that names a policy gets that one alone.
        network: Network,
    }
}

response_and_request! {
    /// The most that any one of a tenant's sandboxes may have. Null means no maximum.
    Maxima,
    /// Replaces all of a tenant's maxima. One that is null or left out is lifted.
    SetMaxima {
        /// A sandbox that would have no `ttl_s` gets this one.
        ttl_s: u32,
        /// A sandbox that would have no `retain_s` gets this one.
        retain_s: u32,
        history_s: u32,
        vcpus: u32,
        memory_mib: u32,
        disk_mib: u32,
    }
}

impl From<cluster::Defaults> for Defaults {
    fn from(defaults: cluster::Defaults) -> Self {
        Self {
            ttl_s: defaults.ttl_s,
            on_ttl: defaults.suspend_on_ttl.map(OnTtl::suspend_if),
            idle_suspend_s: defaults.idle_suspend_s,
            auto_resume: defaults.auto_resume,
            retain_s: defaults.retain_s,
            timeline: defaults.timeline,
            history_s: defaults.history_s,
            network: defaults.network.map(Into::into),
        }
    }
}

impl TryFrom<SetDefaults> for cluster::Defaults {
    type Error = Error;

    fn try_from(defaults: SetDefaults) -> Result<Self> {
        Ok(Self {
            ttl_s: defaults.ttl_s,
            suspend_on_ttl: defaults.on_ttl.map(|action| action == OnTtl::Suspend),
            idle_suspend_s: defaults.idle_suspend_s,
            auto_resume: defaults.auto_resume,
            retain_s: defaults.retain_s,
            timeline: defaults.timeline,
            history_s: defaults.history_s,
            network: defaults.network.map(TryInto::try_into).transpose()?,
        })
    }
}

impl From<cluster::Maxima> for Maxima {
    fn from(maxima: cluster::Maxima) -> Self {
        let cluster::Maxima { ttl_s, retain_s, history_s, vcpus, memory_mib, disk_mib } = maxima;
        Self { ttl_s, retain_s, history_s, vcpus, memory_mib, disk_mib }
    }
}

impl From<SetMaxima> for cluster::Maxima {
    fn from(maxima: SetMaxima) -> Self {
        let SetMaxima { ttl_s, retain_s, history_s, vcpus, memory_mib, disk_mib } = maxima;
        Self { ttl_s, retain_s, history_s, vcpus, memory_mib, disk_mib }
    }
}
