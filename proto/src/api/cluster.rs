//! What a whole cluster has: its templates, and the upkeep of its store.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::cluster;

/// What sandboxes start from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Template {
    pub name: String,
    /// Whether its disk is in the store. If not, the first create builds it.
    pub built: bool,
    /// What a build or a first boot is doing now.
    pub progress: Option<String>,
    /// This and the other two sizes are those of a sandbox that asks for none.
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

/// The result of reading every live snapshot back from the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Verification {
    /// How many were read.
    pub snapshots: u64,
    /// Empty when all are whole.
    pub faults: Vec<Fault>,
}

/// Something that could not be read back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Fault {
    /// A snapshot's id, or a description of what else holds the image.
    pub subject: String,
    pub message: String,
}

/// The result of a round of compaction and collection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Collection {
    pub compacted_snapshots: u64,
    /// Found unused. They are deleted after a grace period.
    pub condemned_objects: u64,
    pub deleted_objects: u64,
    pub deleted_bytes: u64,
    pub live_objects: u64,
    pub live_bytes: u64,
}

impl From<cluster::Template> for Template {
    fn from(record: cluster::Template) -> Self {
        let cluster::Size { vcpus, memory_mib, disk_mib } = record.default_size.unwrap_or_default();
        let cluster::Template { name, built, progress, .. } = record;
        Self { name, built, progress, vcpus, memory_mib, disk_mib }
    }
}

impl From<cluster::Verification> for Verification {
    fn from(report: cluster::Verification) -> Self {
        let faults = report.faults.into_iter();
        Self {
            snapshots: report.snapshots,
            faults: faults.map(|it| Fault { subject: it.subject, message: it.message }).collect(),
        }
    }
}

impl From<cluster::Collection> for Collection {
    fn from(report: cluster::Collection) -> Self {
        Self {
            compacted_snapshots: report.compacted_snapshots,
            condemned_objects: report.condemned_objects,
            deleted_objects: report.deleted_objects,
            deleted_bytes: report.deleted_bytes,
            live_objects: report.live_objects,
            live_bytes: report.live_bytes,
        }
    }
}
