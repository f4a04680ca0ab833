//! Lifecycle events, as the API lists them and webhooks deliver them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Map, Reason, Sandbox, SandboxState, Timestamp};
use crate::cluster::{self, State};

/// How long events are kept.
pub const EVENT_RETENTION_DAYS: u64 = 7;

open_enum! {
    /// What happened. An event that is named after a state says that the sandbox entered it.
    EventType {
        Starting = "sandbox.starting",
        Running = "sandbox.running",
        Paused = "sandbox.paused",
        Suspending = "sandbox.suspending",
        Suspended = "sandbox.suspended",
        Resuming = "sandbox.resuming",
        Failed = "sandbox.failed",
        Deleted = "sandbox.deleted",
        /// Its worker went silent.
        Unreachable = "sandbox.unreachable",
        /// Its worker is back, and it is still there.
        Reachable = "sandbox.reachable",
        /// Its settings or its expiry changed.
        Updated = "sandbox.updated",
        /// A client took a snapshot of it.
        Snapshotted = "sandbox.snapshotted",
        CheckpointsFailing = "sandbox.checkpoints_failing",
        CheckpointsRecovered = "sandbox.checkpoints_recovered",
        /// It was deleted earlier, and its `history_s` has run out.
        HistoryExpired = "sandbox.history_expired",
        /// A snapshot reached the end of its `ttl_s`, and was deleted.
        SnapshotExpired = "snapshot.expired",
        WorkerUnreachable = "worker.unreachable",
        WorkerReachable = "worker.reachable",
        /// Its lease ran out, and its `failover` sandboxes are restored elsewhere.
        WorkerFailedOver = "worker.failed_over",
        /// An operator declared it lost.
        WorkerLost = "worker.lost",
        /// Earlier events were dropped during a long outage of the bucket. No filter hides this.
        Dropped = "events.dropped",
    }
}

impl EventType {
    /// The type of the event in which a sandbox enters `state`.
    pub fn entering(state: State) -> Self {
        match state {
            State::Starting => Self::Starting,
            State::Running => Self::Running,
            State::Paused => Self::Paused,
            State::Suspending => Self::Suspending,
            State::Suspended => Self::Suspended,
            State::Resuming => Self::Resuming,
            State::Failed => Self::Failed,
            State::Unreachable => Self::Unreachable,
            State::Deleted => Self::Deleted,
            State::Unspecified => Self::Unknown,
        }
    }
}

/// Something that happened to a sandbox, a snapshot or a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LifecycleEvent {
    /// Opaque, and unique in the cluster. Send it as `cursor` to list from here.
    pub id: String,
    #[serde(rename = "type")]
    pub kind: EventType,
    pub at: Timestamp,
    /// Null for a worker's event.
    pub tenant: Option<String>,
    pub reason: Option<Reason>,
    /// As the event left it, with `env` and `network` empty.
    pub sandbox: Option<Sandbox>,
    /// The sandbox's state before an event that is named after a state. Null for a new sandbox.
    pub previous_state: Option<SandboxState>,
    /// The id of the snapshot that was taken, or that expired.
    pub snapshot: Option<String>,
    /// The worker that the event is about, or that the sandbox is on or has just left.
    pub worker: Option<String>,
}

/// Selects the events that match all of it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EventFilter {
    pub from: Option<Timestamp>,
    /// Only events before this time.
    pub to: Option<Timestamp>,
    /// Any of these. Empty means all.
    pub types: Vec<EventType>,
    /// An id, or the name of a live sandbox.
    pub sandbox: Option<String>,
    pub labels: Map,
    pub worker: Option<String>,
    /// List the newest events first.
    pub newest_first: bool,
}

impl EventFilter {
    setters! {
        from: Timestamp;
        to: Timestamp;
        into sandbox: String;
        entry label in labels;
        into worker: String;
    }

    /// Adds a type to those that are selected.
    #[must_use]
    pub fn of_type(mut self, kind: EventType) -> Self {
        self.types.push(kind);
        self
    }

    #[must_use]
    pub fn newest_first(self) -> Self {
        Self { newest_first: true, ..self }
    }
}

impl cluster::EventRecord {
    pub fn new(kind: EventType) -> Self {
        Self { r#type: kind.name().into(), ..Self::default() }
    }

    pub fn kind(&self) -> EventType {
        self.r#type.parse().unwrap_or(EventType::Unknown)
    }

    pub fn sandbox_id(&self) -> Option<&str> {
        Some(&self.sandbox.as_ref()?.id)
    }
}

impl From<cluster::EventRecord> for LifecycleEvent {
    fn from(record: cluster::EventRecord) -> Self {
        let previous_state = record.previous_state.map(|_| record.previous_state().name());
        Self {
            kind: record.kind(),
            id: record.id,
            at: Timestamp::from_unix_ms(record.at_unix_ms),
            tenant: Some(record.tenant).filter(|tenant| !tenant.is_empty()),
            reason: record.reason.map(Into::into),
            sandbox: record.sandbox.map(Into::into),
            previous_state: previous_state.map(|it| it.parse().unwrap_or(SandboxState::Unknown)),
            snapshot: record.snapshot,
            worker: record.worker,
        }
    }
}
