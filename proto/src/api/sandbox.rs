//! Sandboxes, as the API shows them.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Map, MountedVolume, Network, Snapshot, Timestamp, Undo};
use crate::cluster;

open_enum! {
    /// Where a sandbox is in its life.
    SandboxState {
        Starting = "starting",
        Running = "running",
        /// Its vCPUs are stopped, and its memory stays on the worker.
        Paused = "paused",
        Suspending = "suspending",
        /// It is a snapshot in the store, and holds nothing on any worker.
        Suspended = "suspended",
        Resuming = "resuming",
        /// Its VM is gone and its disk is kept.
        Failed = "failed",
        /// Its worker is silent.
        Unreachable = "unreachable",
        Deleted = "deleted",
    }
}

/// What happens at the end of `ttl_s`. At first it is `delete`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnTtl {
    Delete,
    Suspend,
}

impl OnTtl {
    pub(super) fn suspend_if(suspends: bool) -> Self {
        if suspends { Self::Suspend } else { Self::Delete }
    }
}

/// Why a sandbox is in its state, or why something failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Reason {
    /// For programs to match on, such as `shutdown`, `memory_pressure` or `out_of_memory`.
    pub code: String,
    pub message: String,
}

/// A Linux microVM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Sandbox {
    pub id: String,
    /// Unique in its tenant. It works wherever the id does.
    pub name: Option<String>,
    pub state: SandboxState,
    pub reason: Option<Reason>,
    /// Rises when the sandbox's history is replaced, as by a rollback or a disk-only resume.
    pub generation: u32,
    pub template: String,
    /// The version of that template. A built-in one has none.
    pub template_build: Option<String>,
    /// The snapshot that it descends from.
    pub parent_snapshot: Option<String>,
    pub worker: Option<String>,
    /// `firecracker` or `qemu`.
    pub vmm: Option<String>,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Map,
    /// What every command's environment starts from.
    #[schema(value_type = BTreeMap<String, String>)]
    pub env: Map,
    #[serde(default)]
    pub network: Network,
    /// It is placed only on workers that have all these labels.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub worker_labels: Map,
    /// Ports that need no token.
    #[serde(default)]
    pub public_ports: Vec<u16>,
    /// No port needs one, as E2B's routes have it by default. Setting `public_ports` ends that.
    #[serde(default)]
    pub all_ports_public: bool,
    /// Its servers see each request to a port as one for `localhost`, as dev servers require.
    #[serde(default)]
    pub rewrite_host: bool,
    #[serde(default)]
    pub volumes: Vec<MountedVolume>,
    pub ttl_s: Option<u32>,
    pub on_ttl: OnTtl,
    pub idle_suspend_s: Option<u32>,
    pub auto_resume: bool,
    pub retain_s: Option<u32>,
    pub checkpoint_s: Option<u32>,
    #[serde(default)]
    pub failover: bool,
    /// How many steps it keeps. Null if it has no timeline.
    pub timeline: Option<u32>,
    /// How long its history and its last disk are kept after it is deleted.
    pub history_s: Option<u32>,
    pub created_at: Timestamp,
    /// The id of the API key that made it. Null if an earlier release did.
    pub created_by: Option<String>,
    /// When `on_ttl` happens.
    pub expires_at: Option<Timestamp>,
    /// For a suspended sandbox with `retain_s`, when it is deleted.
    pub retained_until: Option<Timestamp>,
    /// Since when nothing has used it. Null while it is in use, and for about 10 seconds after. For a
    /// sandbox on a worker, only a get or a list has this.
    pub idle_since: Option<Timestamp>,
    pub last_checkpoint_at: Option<Timestamp>,
    /// Set once several checkpoints in a row have failed, until a snapshot succeeds.
    pub checkpoint_error: Option<Reason>,
    /// The last time that its VM was lost and it went back to a saved state.
    pub last_recovery: Option<Recovery>,
    /// Its last undo, for as long as the snapshot that reverses it is kept.
    pub last_undo: Option<Undo>,
    /// For a deleted sandbox with `history_s`, when its history and its last disk are dropped.
    pub history_until: Option<Timestamp>,
}

/// The loss of a sandbox's VM. The work between `saved_at` and the loss is gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Recovery {
    pub reason: Reason,
    pub at: Timestamp,
    /// When the state that it went back to was saved, or the sandbox was made if that was later.
    pub saved_at: Timestamp,
}

/// The copies that a branch made, and the snapshot that they share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Branches {
    pub snapshot: Snapshot,
    pub items: Vec<Sandbox>,
}

/// A step in a sandbox's life, and the data of a `sandbox` event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Change {
    /// Opaque. Send it as `Last-Event-ID` to carry on from here.
    pub id: String,
    pub at: Timestamp,
    /// As the change left it, with `env` and `network` empty.
    pub sandbox: Sandbox,
}

impl Change {
    pub fn new(id: String, at_unix_ms: u64, sandbox: cluster::Sandbox) -> Self {
        Self { id, at: Timestamp::from_unix_ms(at_unix_ms), sandbox: sandbox.into() }
    }
}

/// Selects the sandboxes that match all of it. A delete takes only `state` and `labels`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SandboxFilter {
    pub state: Option<SandboxState>,
    pub labels: Map,
    /// A template's name.
    pub template: Option<String>,
    /// Part of the id, the name, the template's name or a label's `NAME=VALUE`, in either case.
    pub search: Option<String>,
    pub newest_first: Option<bool>,
}

impl SandboxFilter {
    setters! {
        state: SandboxState;
        entry label in labels;
        into template: String;
        into search: String;
        newest_first: bool;
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<cluster::Reason> for Reason {
    fn from(cluster::Reason { code, message }: cluster::Reason) -> Self {
        Self { code, message }
    }
}

impl From<cluster::Recovery> for Recovery {
    fn from(recovery: cluster::Recovery) -> Self {
        Self {
            reason: recovery.reason.unwrap_or_default().into(),
            at: Timestamp::from_unix_ms(recovery.at_unix_ms),
            saved_at: Timestamp::from_unix_ms(recovery.saved_unix_ms),
        }
    }
}

impl From<cluster::Sandbox> for Sandbox {
    fn from(record: cluster::Sandbox) -> Self {
        let size = record.size.unwrap_or_default();
        let lifetime = record.lifetime.unwrap_or_default();
        Self {
            state: record.state().into(),
            id: record.id,
            name: record.name,
            reason: record.reason.map(Into::into),
            generation: record.generation,
            template: cluster::template_name(&record.template).into(),
            template_build: cluster::template_build(&record.template).map(Into::into),
            parent_snapshot: record.parent_snapshot,
            worker: record.worker,
            vmm: record.vmm,
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            disk_mib: size.disk_mib,
            labels: record.labels,
            env: record.env,
            network: record.network.unwrap_or_default().into(),
            worker_labels: record.worker_labels,
            public_ports: record.public_ports.into_iter().flat_map(u16::try_from).collect(),
            all_ports_public: record.exposure.is_some_and(|exposure| exposure.public),
            rewrite_host: record.rewrite_host,
            volumes: record.volumes.into_iter().map(Into::into).collect(),
            ttl_s: lifetime.ttl_s,
            on_ttl: OnTtl::suspend_if(lifetime.suspend_on_ttl),
            idle_suspend_s: lifetime.idle_suspend_s,
            auto_resume: lifetime.auto_resume,
            retain_s: lifetime.retain_s,
            checkpoint_s: lifetime.checkpoint_s,
            failover: lifetime.failover,
            timeline: lifetime.timeline,
            history_s: lifetime.history_s,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
            created_by: record.created_by,
            expires_at: record.expires_unix_ms.map(Timestamp::from_unix_ms),
            retained_until: record.retained_until_unix_ms.map(Timestamp::from_unix_ms),
            idle_since: record.idle_since_unix_ms.map(Timestamp::from_unix_ms),
            last_checkpoint_at: record.last_checkpoint_unix_ms.map(Timestamp::from_unix_ms),
            checkpoint_error: record.checkpoint_error.map(Into::into),
            last_recovery: record.last_recovery.map(Into::into),
            last_undo: record.last_undo.map(Into::into),
            history_until: record.history_until_unix_ms.map(Timestamp::from_unix_ms),
        }
    }
}

impl From<cluster::Route> for Sandbox {
    fn from(route: cluster::Route) -> Self {
        route.sandbox.unwrap_or_default().into()
    }
}

impl From<cluster::BranchReply> for Branches {
    fn from(reply: cluster::BranchReply) -> Self {
        Self {
            snapshot: reply.snapshot.unwrap_or_default().into(),
            items: reply.items.into_iter().map(Sandbox::from).collect(),
        }
    }
}

impl From<cluster::State> for SandboxState {
    fn from(state: cluster::State) -> Self {
        state.name().parse().unwrap_or(Self::Unknown)
    }
}

impl From<SandboxState> for cluster::State {
    fn from(state: SandboxState) -> Self {
        match state {
            SandboxState::Starting => Self::Starting,
            SandboxState::Running => Self::Running,
            SandboxState::Paused => Self::Paused,
            SandboxState::Suspending => Self::Suspending,
            SandboxState::Suspended => Self::Suspended,
            SandboxState::Resuming => Self::Resuming,
            SandboxState::Failed => Self::Failed,
            SandboxState::Unreachable => Self::Unreachable,
            SandboxState::Deleted => Self::Deleted,
            SandboxState::Unknown => Self::Unspecified,
        }
    }
}
