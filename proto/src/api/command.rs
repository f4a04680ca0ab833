//! Commands, and the events that carry their output.

use std::ops::Deref;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Map, Timestamp};
use crate::agent::{self, exit::Reason};

/// A request with this header acts on a sandbox's VM only in the generation that it names.
pub const GENERATION_HEADER: &str = "coppice-generation";

/// The longest that one request may wait for a command to end.
pub const MAX_WAIT_S: u32 = 3600;
/// The most that one request may write to a command's standard input.
pub const MAX_STDIN_BYTES: usize = 1 << 20;

/// Starts a command. Give `command` or `argv`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RunCommand {
    /// A script for bash, or for sh where there is no bash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// A program and its arguments, run with no shell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub argv: Option<Vec<String>>,
    /// The user's home, if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// Laid over the sandbox's.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = BTreeMap<String, String>)]
    pub env: Map,
    /// A name, a uid, or either with `:group`. Root, if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Kill it and its children after this many seconds of the sandbox's running time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_s: Option<u32>,
    /// The start of its standard input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<String>,
    /// Keep standard input open for later writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin_open: Option<bool>,
    /// Run it on a terminal, all of whose output is `stdout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pty: Option<TerminalSize>,
    /// Whether the sandbox counts as busy while it runs. True, if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_awake: Option<bool>,
    /// Answer with its output, once it ends or this many seconds pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_s: Option<u32>,
}

impl RunCommand {
    pub fn shell(script: impl Into<String>) -> Self {
        Self { command: Some(script.into()), ..Self::default() }
    }

    pub fn argv(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: Some(argv.into_iter().map(Into::into).collect()), ..Self::default() }
    }

    setters! {
        into cwd: String;
        entry env in env;
        into user: String;
        timeout_s: u32;
        into stdin: String;
        stdin_open: bool;
        pty: TerminalSize;
        keep_awake: bool;
        wait_s: u32;
    }
}

/// A terminal's size, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

/// Sends a signal to a command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SendSignal {
    pub signal: Signal,
}

impl SendSignal {
    pub fn new(signal: impl Into<Signal>) -> Self {
        Self { signal: signal.into() }
    }
}

/// A Linux signal's number, or its name with or without `SIG`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Signal {
    Number(i32),
    Name(String),
}

impl From<i32> for Signal {
    fn from(number: i32) -> Self {
        Self::Number(number)
    }
}

impl From<&str> for Signal {
    fn from(name: &str) -> Self {
        Self::Name(name.to_owned())
    }
}

open_enum! {
    /// Whether a command is over.
    CommandState {
        Running = "running",
        Ended = "ended",
    }
}

open_enum! {
    /// How a command ended.
    ExitReason {
        Exited = "exited",
        Signaled = "signaled",
        Timeout = "timeout",
        /// The guest ran out of memory.
        Oom = "oom",
        /// Its sandbox died, was deleted or was rolled back.
        Lost = "lost",
    }
}

/// A process in a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Command {
    pub id: String,
    pub state: CommandState,
    pub pid: u32,
    /// Cut to a length fit for a list.
    pub argv: Vec<String>,
    pub started_at: Timestamp,
    pub exit_code: Option<i32>,
    /// The number of the signal that ended it.
    pub signal: Option<i32>,
    pub reason: Option<ExitReason>,
    /// How much it has printed so far, on both outputs together.
    pub output_bytes: u64,
}

impl Command {
    /// How it ended, if it has.
    pub fn exit(&self) -> Option<Exit> {
        Some(Exit { exit_code: self.exit_code, signal: self.signal, reason: self.reason? })
    }
}

/// A command that was waited for, with what it printed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CommandResult {
    #[serde(flatten)]
    pub command: Command,
    /// Bytes that are not UTF-8 become U+FFFD. The event stream has them exactly.
    pub stdout: String,
    pub stderr: String,
    /// Whether output was left out between the head and the tail.
    pub truncated: bool,
}

impl CommandResult {
    pub fn new(command: Command, stdout: String, stderr: String, truncated: bool) -> Self {
        Self { command, stdout, stderr, truncated }
    }
}

impl Deref for CommandResult {
    type Target = Command;

    fn deref(&self) -> &Command {
        &self.command
    }
}

/// The data of a `stdout` or `stderr` event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Output {
    Text {
        text: String,
    },
    /// Bytes that are not UTF-8.
    Binary {
        base64: String,
    },
}

/// The data of a `gap` event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Gap {
    /// Output that was dropped from the log before it was read.
    pub bytes: u64,
}

/// The data of an `exit` event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Exit {
    pub exit_code: Option<i32>,
    /// The number of the signal that ended it.
    pub signal: Option<i32>,
    pub reason: ExitReason,
}

impl From<agent::Exit> for Exit {
    fn from(exit: agent::Exit) -> Self {
        let reason = match Reason::try_from(exit.reason) {
            Ok(Reason::Exited) => ExitReason::Exited,
            Ok(Reason::Signaled) => ExitReason::Signaled,
            Ok(Reason::Timeout) => ExitReason::Timeout,
            Ok(Reason::Oom) => ExitReason::Oom,
            Ok(Reason::Lost) => ExitReason::Lost,
            Err(_) => ExitReason::Unknown,
        };
        Self { exit_code: exit.code, signal: exit.signal, reason }
    }
}

impl From<agent::Command> for Command {
    fn from(command: agent::Command) -> Self {
        let exit = command.exit.map(Exit::from);
        Self {
            id: command.id,
            state: if exit.is_some() { CommandState::Ended } else { CommandState::Running },
            pid: command.pid,
            argv: command.argv,
            started_at: Timestamp::from_unix_ms(command.started_unix_ms),
            exit_code: exit.and_then(|exit| exit.exit_code),
            signal: exit.and_then(|exit| exit.signal),
            reason: exit.map(|exit| exit.reason),
            output_bytes: command.output_bytes,
        }
    }
}
