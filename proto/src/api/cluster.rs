//! The upkeep of a cluster's store.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::cluster;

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
