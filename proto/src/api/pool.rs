//! Warm pools.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::cluster;

/// VMs of one template and size, restored ahead of need. Each serves one sandbox, ever.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Pool {
    pub template: String,
    /// Whose template it is. A built-in one is everyone's.
    pub tenant: Option<String>,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// The fewest to keep, across the fleet.
    pub target: u32,
    /// The most to keep, if the pool follows demand.
    pub max_target: Option<u32>,
    /// How many demand calls for now, if the pool follows it.
    pub wanted: Option<u32>,
    /// How many wait now.
    pub ready: u32,
}

/// Makes a template's pool of one size, or changes its target. A size left out is the template's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SetPool {
    /// Zero removes the pool.
    pub target: u32,
    /// Lets the pool grow with demand from `target` up to this. Left out, it stays at `target`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_target: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vcpus: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_mib: Option<u32>,
    /// Whose template it is, if not yours.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
}

impl SetPool {
    pub fn target(target: u32) -> Self {
        Self {
            target,
            max_target: None,
            vcpus: None,
            memory_mib: None,
            disk_mib: None,
            tenant: None,
        }
    }

    setters! {
        max_target: u32;
        vcpus: u32;
        memory_mib: u32;
        disk_mib: u32;
        into tenant: String;
    }
}

impl From<cluster::Pool> for Pool {
    fn from(pool: cluster::Pool) -> Self {
        let cluster::Size { vcpus, memory_mib, disk_mib } = pool.size.unwrap_or_default();
        let cluster::Pool { template, tenant, target, max_target, wanted, ready, .. } = pool;
        Self { template, tenant, vcpus, memory_mib, disk_mib, target, max_target, wanted, ready }
    }
}
