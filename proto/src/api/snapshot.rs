//! Snapshots.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Map, Timestamp};
use crate::cluster::{self, snapshot::Kind};

open_enum! {
    /// Why a snapshot was taken, which decides how long it lives.
    SnapshotKind {
        /// Lives until it is deleted or expires.
        User = "user",
        /// Lives while a sandbox descends from it.
        Branch = "branch",
        /// Lives until its sandbox's next snapshot.
        Suspend = "suspend",
        /// Lives until its sandbox's next snapshot.
        Checkpoint = "checkpoint",
        /// Lives while a step of its sandbox's timeline has it.
        Step = "step",
    }
}

/// A sandbox's memory, devices and disk at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Snapshot {
    pub id: String,
    /// Unique in its tenant. It works wherever the id does.
    pub name: Option<String>,
    pub kind: SnapshotKind,
    /// The id of the sandbox that it was taken of.
    pub sandbox: String,
    /// Its nearest ancestor that still exists.
    pub parent: Option<String>,
    pub template: String,
    /// The version of that template. A built-in one has none.
    pub template_build: Option<String>,
    /// Its memory restores only on workers of this class. Null when it holds a disk alone.
    pub class: Option<String>,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// Whether the guest flushed its filesystems first.
    pub disk_synced: bool,
    /// Memory and disk that changed since the snapshot before.
    pub changed_bytes: u64,
    /// What it added to the store.
    pub uploaded_bytes: u64,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Map,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

/// Takes a snapshot of a sandbox, which runs on, or keeps the content of another snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateSnapshot {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Map,
    /// Delete it after this many seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_s: Option<u32>,
}

impl CreateSnapshot {
    setters! {
        into name: String;
        entry label in labels;
        ttl_s: u32;
    }
}

/// Selects the snapshots that match all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotFilter {
    /// The id or name of the sandbox that they were taken of.
    pub sandbox: Option<String>,
    /// If left out, every kind but `step` matches.
    pub kind: Option<SnapshotKind>,
    pub labels: Map,
    pub newest_first: Option<bool>,
}

impl SnapshotFilter {
    setters! {
        into sandbox: String;
        kind: SnapshotKind;
        newest_first: bool;
        entry label in labels;
    }
}

impl SnapshotKind {
    pub(super) fn from_record(kind: i32) -> Self {
        match Kind::try_from(kind) {
            Ok(Kind::User) => Self::User,
            Ok(Kind::Branch) => Self::Branch,
            Ok(Kind::Suspend) => Self::Suspend,
            Ok(Kind::Checkpoint) => Self::Checkpoint,
            Ok(Kind::Step) => Self::Step,
            Err(_) => Self::Unknown,
        }
    }

    /// The kind in the scheduler's records, unless this build does not know it.
    pub fn recorded(self) -> Option<Kind> {
        match self {
            Self::User => Some(Kind::User),
            Self::Branch => Some(Kind::Branch),
            Self::Suspend => Some(Kind::Suspend),
            Self::Checkpoint => Some(Kind::Checkpoint),
            Self::Step => Some(Kind::Step),
            Self::Unknown => None,
        }
    }
}

impl From<cluster::Snapshot> for Snapshot {
    fn from(record: cluster::Snapshot) -> Self {
        let size = record.size.unwrap_or_default();
        Self {
            kind: SnapshotKind::from_record(record.kind),
            id: record.id,
            name: record.name,
            sandbox: record.sandbox,
            parent: record.parent,
            template: cluster::template_name(&record.template).into(),
            template_build: cluster::template_build(&record.template).map(Into::into),
            class: record.class.map(|class| class.to_string()),
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            disk_mib: size.disk_mib,
            disk_synced: record.disk_synced,
            changed_bytes: record.changed_bytes,
            uploaded_bytes: record.uploaded_bytes,
            labels: record.labels,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
            expires_at: record.expires_unix_ms.map(Timestamp::from_unix_ms),
        }
    }
}
