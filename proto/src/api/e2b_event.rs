//! Lifecycle events in E2B's form. Gateways list them, and the scheduler sends them to the webhooks
//! that were made through E2B's routes.

use serde::{Serialize, Serializer, ser::SerializeMap};

use super::{EventType, Map, Timestamp};
use crate::cluster::{
    EventRecord, Reason, ReasonCode, Sandbox, State, template_build, template_name,
};

const CREATED: &str = "sandbox.lifecycle.created";
const UPDATED: &str = "sandbox.lifecycle.updated";
const PAUSED: &str = "sandbox.lifecycle.paused";
const RESUMED: &str = "sandbox.lifecycle.resumed";
const CHECKPOINTED: &str = "sandbox.lifecycle.checkpointed";
const KILLED: &str = "sandbox.lifecycle.killed";

pub const TYPES: [&str; 6] = [CREATED, UPDATED, PAUSED, RESUMED, CHECKPOINTED, KILLED];

/// The types of our events that may become E2B's of this type. Empty if E2B has no such type.
pub fn sources_of(kind: &str) -> &'static [EventType] {
    match kind {
        CREATED | RESUMED => &[EventType::Running],
        UPDATED => &[EventType::Updated],
        PAUSED => &[EventType::Paused, EventType::Suspended, EventType::Failed],
        CHECKPOINTED => &[EventType::Snapshotted],
        KILLED => &[EventType::Deleted],
        _ => &[],
    }
}

#[derive(Clone, Debug)]
pub struct E2bEvent {
    pub id: String,
    /// One of [`TYPES`].
    pub kind: &'static str,
    timestamp: Timestamp,
    sandbox: String,
    execution: String,
    template: String,
    build: String,
    team: String,
    data: EventData,
}

#[derive(Clone, Debug, Serialize)]
struct EventData {
    sandbox_metadata: Map,
    #[serde(skip_serializing_if = "Option::is_none")]
    set_timeout: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    execution: Option<Execution>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kill_reason: Option<&'static str>,
}

/// The time from a create or a resume until the sandbox left its worker.
#[derive(Clone, Debug, Serialize)]
struct Execution {
    started_at: Timestamp,
    vcpu_count: u32,
    memory_mb: u32,
    /// In milliseconds.
    execution_time: u64,
}

impl E2bEvent {
    /// Returns `None` if E2B has no such event.
    pub fn of(event: &EventRecord) -> Option<Self> {
        let (kind, sandbox) = (kind_of(event)?, event.sandbox.as_ref()?);
        let expires_ms = sandbox.expires_unix_ms.filter(|_| kind == UPDATED);
        let data = EventData {
            sandbox_metadata: sandbox.labels.clone(),
            set_timeout: expires_ms.map(Timestamp::from_unix_ms),
            execution: Execution::ended_by(event, sandbox),
            kill_reason: (kind == KILLED).then(|| kill_reason(event.reason.as_ref())),
        };
        let placed_ms = event.placed_since_unix_ms.unwrap_or_default();
        Some(Self {
            id: uuid_of(&format!("{} {}", event.id, sandbox.id)),
            kind,
            timestamp: Timestamp::from_unix_ms(event.at_unix_ms),
            sandbox: sandbox.id.clone(),
            execution: uuid_of(&format!("{} {placed_ms}", sandbox.id)),
            template: template_name(&sandbox.template).into(),
            build: template_build(&sandbox.template).unwrap_or(&sandbox.template).into(),
            team: event.tenant.clone(),
            data,
        })
    }
}

impl Execution {
    fn ended_by(event: &EventRecord, sandbox: &Sandbox) -> Option<Self> {
        let has_left = matches!(event.kind(), EventType::Suspended | EventType::Deleted);
        let (since_ms, size) = (event.placed_since_unix_ms.filter(|_| has_left)?, sandbox.size?);
        Some(Self {
            started_at: Timestamp::from_unix_ms(since_ms),
            vcpu_count: size.vcpus,
            memory_mb: size.memory_mib,
            execution_time: event.at_unix_ms.saturating_sub(since_ms),
        })
    }
}

/// E2B's list spells its fields in camel case, and its webhooks in snake case. Both are written, so
/// that one type serves both.
impl Serialize for E2bEvent {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut map = to.serialize_map(None)?;
        map.serialize_entry("version", "v2")?;
        map.serialize_entry("id", &self.id)?;
        map.serialize_entry("type", self.kind)?;
        map.serialize_entry("timestamp", &self.timestamp)?;
        for (names, value) in [
            (["sandboxId", "sandbox_id"], &self.sandbox),
            (["sandboxExecutionId", "sandbox_execution_id"], &self.execution),
            (["sandboxTemplateId", "sandbox_template_id"], &self.template),
            (["sandboxBuildId", "sandbox_build_id"], &self.build),
            (["sandboxTeamId", "sandbox_team_id"], &self.team),
        ] {
            names.iter().try_for_each(|name| map.serialize_entry(name, value))?;
        }
        map.serialize_entry("eventData", &self.data)?;
        map.serialize_entry("event_data", &self.data)?;
        map.end()
    }
}

/// E2B's clients see a failed sandbox as paused, since its disk is kept.
fn kind_of(event: &EventRecord) -> Option<&'static str> {
    match (event.kind(), event.previous_state()) {
        (EventType::Running, State::Starting) => Some(CREATED),
        (EventType::Running, State::Resuming | State::Paused) => Some(RESUMED),
        (EventType::Paused, State::Running) => Some(PAUSED),
        (EventType::Suspended | EventType::Failed, _) => Some(PAUSED),
        (EventType::Updated, _) => Some(UPDATED),
        (EventType::Snapshotted, _) => Some(CHECKPOINTED),
        (EventType::Deleted, _) => Some(KILLED),
        _ => None,
    }
}

fn kill_reason(reason: Option<&Reason>) -> &'static str {
    match reason {
        Some(reason) if reason.is(ReasonCode::Requested) => "request",
        Some(reason) if reason.is(ReasonCode::Ttl) || reason.is(ReasonCode::Retention) => "timeout",
        _ => "unknown",
    }
}

/// A UUID of version 8, which is the same each time that an event is listed or delivered.
fn uuid_of(name: &str) -> String {
    let hex = blake3::hash(name.as_bytes()).to_hex();
    format!("{}-{}-8{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..30])
}
