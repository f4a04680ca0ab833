//! The upkeep of a cluster's store.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Timestamp;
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
    /// Kept only for backups: their own chunks, and those of snapshots that are gone since.
    #[serde(default)]
    pub backup_objects: u64,
    #[serde(default)]
    pub backup_bytes: u64,
}

/// The schedulers' whole record at one moment, in the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Backup {
    pub id: String,
    pub created_at: Timestamp,
    /// Its own size, without the chunks that it keeps from collection.
    pub bytes: u64,
    pub sandboxes: u64,
    pub snapshots: u64,
}

/// A class of memory that some snapshot or sandbox has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ClassUse {
    pub class: String,
    pub vmm: String,
    /// The VMM's snapshot format.
    pub format: String,
    pub snapshots: u64,
    /// Running, paused or suspended.
    pub sandboxes: u64,
    /// Those that can restore it. With none, only the disks can be used.
    pub workers: Vec<String>,
}

impl From<cluster::Backup> for Backup {
    fn from(backup: cluster::Backup) -> Self {
        let cluster::Backup { id, created_unix_ms, bytes, sandboxes, snapshots } = backup;
        Self {
            id,
            created_at: Timestamp::from_unix_ms(created_unix_ms),
            bytes,
            sandboxes,
            snapshots,
        }
    }
}

impl From<cluster::ClassUse> for ClassUse {
    fn from(cluster::ClassUse { class, snapshots, sandboxes, workers }: cluster::ClassUse) -> Self {
        let class = class.unwrap_or_default();
        let (name, cluster::Class { vmm, format, .. }) = (class.to_string(), class);
        Self { class: name, vmm, format, snapshots, sandboxes, workers }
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
            backup_objects: report.backup_objects,
            backup_bytes: report.backup_bytes,
        }
    }
}
