//! Which sandboxes and snapshots descend from which.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{SandboxState, SnapshotKind, Step, Timestamp};
use crate::cluster;

/// The sandboxes and snapshots that are related to one: its ancestors, and all their descendants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Lineage {
    /// The one that was asked for, and then the others, the nearest first.
    pub items: Vec<LineageNode>,
    /// Whether the search stopped at its limit of 5,000 records.
    pub truncated: bool,
}

open_enum! {
    /// What a node of a lineage is.
    LineageNodeType {
        Sandbox = "sandbox",
        Snapshot = "snapshot",
    }
}

/// A sandbox or a snapshot in a lineage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LineageNode {
    pub id: String,
    #[serde(rename = "type")]
    pub node_type: LineageNodeType,
    pub name: Option<String>,
    /// The snapshot that it descends from, which the list may lack.
    pub parent: Option<String>,
    /// The id of the sandbox that a snapshot was taken of, or a sandbox's own.
    pub sandbox: String,
    pub created_at: Timestamp,
    /// A sandbox's state.
    pub state: Option<SandboxState>,
    /// A snapshot's kind.
    pub kind: Option<SnapshotKind>,
    /// The step that ended with this snapshot. Its `text` is cut to 120 bytes.
    pub step: Option<Step>,
}

impl From<cluster::Lineage> for Lineage {
    fn from(cluster::Lineage { items, truncated }: cluster::Lineage) -> Self {
        Self { items: items.into_iter().map(Into::into).collect(), truncated }
    }
}

impl From<cluster::LineageNode> for LineageNode {
    fn from(node: cluster::LineageNode) -> Self {
        Self {
            node_type: match node.kind {
                Some(_) => LineageNodeType::Snapshot,
                None => LineageNodeType::Sandbox,
            },
            state: node.state.map(|_| node.state().into()),
            kind: node.kind.map(SnapshotKind::from_record),
            id: node.id,
            name: node.name,
            parent: node.parent,
            sandbox: node.sandbox,
            created_at: Timestamp::from_unix_ms(node.created_unix_ms),
            step: node.step.map(|step| Step::new(step, false)),
        }
    }
}
