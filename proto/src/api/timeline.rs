//! A sandbox's timeline: a step for each command, with the machine as it was before and after.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ExitReason, Timestamp};
use crate::cluster;

/// A step's `files_changed` is counted no further than this.
pub const MAX_FILES_CHANGED: u32 = 10_000;

open_enum! {
    /// Whether a step's snapshots are durable.
    StepState {
        /// Its command has not ended.
        Running = "running",
        /// Its snapshots are on their way to the store.
        Saving = "saving",
        Saved = "saved",
        /// One of its snapshots was never taken, or an outage holds it up.
        Unsaved = "unsaved",
    }
}

/// One command of a sandbox that has a timeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Step {
    /// Rises in the order in which the commands began, with gaps. A saved step's is never used again.
    pub number: u64,
    /// The command's id.
    pub command: String,
    /// The command line, cut to 1 KiB.
    pub text: String,
    pub state: StepState,
    pub exit_code: Option<i32>,
    /// The number of the signal that ended the command.
    pub signal: Option<i32>,
    /// How the command ended.
    pub reason: Option<ExitReason>,
    pub started_at: Timestamp,
    /// When the command ended, or when it started if it still runs.
    pub at: Timestamp,
    /// The snapshot of the machine before the command. Null until it is saved.
    pub before: Option<String>,
    /// The snapshot of the machine after the command. Null until it is saved.
    pub snapshot: Option<String>,
    /// Whether an undo or a rollback went back to before it. Its snapshots are still kept.
    pub undone: bool,
    /// The sandbox as it was just before the last undo that began with this step.
    pub undo_snapshot: Option<String>,
    /// How many paths other than directories differ between `before` and `snapshot`, up to 10,000.
    /// Null unless the request asked for it and it could be counted.
    pub files_changed: Option<u32>,
}

impl Step {
    /// `saving` is whether its worker says that the snapshots that it lacks are on their way.
    pub fn new(record: cluster::Step, saving: bool) -> Self {
        let end = record.end.as_ref();
        let state = match (end, &record.before, &record.after) {
            (None, ..) => StepState::Running,
            (_, Some(_), Some(_)) => StepState::Saved,
            _ if saving => StepState::Saving,
            _ => StepState::Unsaved,
        };
        Self {
            number: record.number,
            command: record.command,
            text: record.text,
            state,
            exit_code: end.and_then(|end| end.code),
            signal: end.and_then(|end| end.signal),
            reason: end.map(|end| end.reason.parse().unwrap_or(ExitReason::Unknown)),
            started_at: Timestamp::from_unix_ms(record.started_unix_ms),
            at: Timestamp::from_unix_ms(end.map_or(record.started_unix_ms, |end| end.at_unix_ms)),
            before: record.before,
            snapshot: record.after,
            undone: record.undone,
            undo_snapshot: record.undo_snapshot,
            files_changed: None,
        }
    }
}

/// What a listing of a timeline includes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TimelineOptions {
    /// Count each step's `files_changed`, which takes a diff for each step.
    pub files_changed: Option<bool>,
}

impl TimelineOptions {
    setters! {
        files_changed: bool;
    }
}

/// Puts a sandbox back to how it was before its last commands, memory and processes included.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct UndoSteps {
    /// How many steps to take back, not counting those already undone. One, if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<u32>,
}

impl UndoSteps {
    setters! {
        steps: u32;
    }
}

/// An undo that took place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Undo {
    /// The sandbox as it was just before the undo. A rollback to this reverses the undo.
    pub snapshot: String,
    pub steps: u32,
    pub at: Timestamp,
}

impl From<cluster::Undo> for Undo {
    fn from(cluster::Undo { snapshot, steps, at_unix_ms }: cluster::Undo) -> Self {
        Self { snapshot, steps, at: Timestamp::from_unix_ms(at_unix_ms) }
    }
}
