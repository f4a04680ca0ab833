//! Validates and sanitizes replies from a sandbox. The guest can forge anything that its worker
//! passes on, so every reply comes through here. So do the replies of a disk's reader, which a
//! hostile filesystem may have taken over, and those of a volume's server, to which guests talk.

use std::time::Duration;

use coppice_mesh::was_unsent;
use coppice_proto::{
    Code, CommandId, Error, Result, agent,
    api::{Command, DiffEntry, Exit},
    disks::{self, DiffRequest},
    limits::{CHUNK_BYTES, ENDED_COMMANDS, RUNNING_COMMANDS},
};
use tonic::{Code as Grpc, Response, Status, Streaming};

use crate::service::check::SIGNALS;

const MESSAGE_BYTES: usize = 2048;
const ARGV_BYTES: usize = 4096;
/// The limit on one output event. It is over a chunk, as an agent may round a chunk up to a whole
/// character.
const OUTPUT_BYTES: usize = 2 * CHUNK_BYTES;

/// The code for a call that never reached its worker. An error from a guest is never given this
/// code.
pub const NOT_SENT: Code = Code::Unavailable;

/// What a reply comes from.
#[derive(Clone, Copy)]
pub enum Peer {
    Agent,
    /// The process that parses a stored disk.
    Reader,
    /// The process that serves a volume's files.
    Volume,
}

/// The answer to a read of files.
pub struct Reply<T> {
    pub message: T,
    pub peer: Peer,
    /// Whether it comes from a stored disk that may lack its guest's last writes.
    pub may_be_behind: bool,
}

impl Peer {
    pub fn error(self, status: Status) -> Error {
        match self {
            Self::Agent => sanitize_error(status),
            Self::Reader => sanitize_reader_error(status),
            Self::Volume => sanitize_volume_error(status),
        }
    }

    pub fn reply<T>(self, response: Result<Response<T>, Status>) -> Result<T> {
        response.map(Response::into_inner).map_err(|status| self.error(status))
    }

    /// The answer to a read of files that are up to date.
    pub fn read_reply<T>(self, response: Result<Response<T>, Status>) -> Result<Reply<T>> {
        Ok(Reply { message: self.reply(response)?, peer: self, may_be_behind: false })
    }

    pub async fn next_message<T>(self, stream: &mut Streaming<T>) -> Result<Option<T>> {
        stream.message().await.map_err(|status| self.error(status))
    }

    pub fn protocol_violation(self, what: &str) -> Error {
        match self {
            Self::Agent => protocol_violation(what),
            Self::Reader => {
                Code::DiskUnreadable.because(format!("the disk's reader makes no sense: {what}"))
            }
            Self::Volume => {
                Code::Internal.because(format!("the volume's server makes no sense: {what}"))
            }
        }
    }

    pub fn stalled(self, limit: Duration) -> Error {
        let code = match self {
            Self::Agent => Code::AgentUnresponsive,
            Self::Reader | Self::Volume => Code::Unavailable,
        };
        code.because(format!("the transfer stood still for {} s", limit.as_secs()))
    }
}

pub fn reply<T>(response: Result<Response<T>, Status>) -> Result<T> {
    Peer::Agent.reply(response)
}

pub async fn next_message<T>(stream: &mut Streaming<T>) -> Result<Option<T>> {
    stream.message().await.map_err(sanitize_error)
}

pub fn protocol_violation(what: &str) -> Error {
    Code::AgentUnresponsive.because(format!("the sandbox's agent makes no sense: {what}"))
}

pub fn unreachable() -> Error {
    Code::WorkerUnreachable.because("the sandbox's worker cannot be reached; try again")
}

pub fn reader_unreachable() -> Error {
    Code::WorkerUnreachable.because("the worker that reads the disk cannot be reached; try again")
}

pub fn volume_unreachable() -> Error {
    Code::WorkerUnreachable
        .because("the worker that serves the volume cannot be reached; try again")
}

/// Keeps only the codes that can be true of a call into a sandbox. A guest that could answer
/// `unauthorized`, say, could make its owner throw a good key away.
fn sanitize_error(status: Status) -> Error {
    if was_unsent(&status) {
        tracing::debug!(%status, "a worker is away");
        return Error { code: NOT_SENT, ..unreachable() };
    }
    if status.code() == Grpc::Unimplemented {
        return Code::AgentTooOld.because(
            "the sandbox's agent is from before this feature; suspend the sandbox and resume it \
             with `disk_only`, which keeps its files and ends its processes",
        );
    }
    let from_transport = is_from_transport(&status);
    let Error { code, message } = status.into();
    let message = sanitize_text(&message, MESSAGE_BYTES);
    match code {
        Code::InvalidRequest
        | Code::ProgramNotFound
        | Code::Forbidden
        | Code::NotFound
        | Code::Conflict
        | Code::IdempotencyMismatch
        | Code::TooLarge
        | Code::LimitExceeded
        | Code::DiskFull
        | Code::PortClosed
        | Code::PortFailed
        | Code::SandboxPaused
        | Code::SandboxSuspended
        | Code::SandboxFailed
        | Code::StaleEpoch
        | Code::AgentUnresponsive
        | Code::WorkerUnreachable => code.because(message),
        Code::Unavailable if from_transport => {
            tracing::debug!(message, "a call to a worker broke");
            unreachable()
        }
        _ => Code::AgentUnresponsive.because(format!("the sandbox's agent failed: {message}")),
    }
}

/// Keeps only the codes that can be true of a read of a stored disk.
fn sanitize_reader_error(status: Status) -> Error {
    let from_transport = was_unsent(&status) || is_from_transport(&status);
    let Error { code, message } = status.into();
    let message = sanitize_text(&message, MESSAGE_BYTES);
    match code {
        Code::InvalidRequest
        | Code::NotOnDisk
        | Code::Forbidden
        | Code::NotFound
        | Code::Conflict
        | Code::TooLarge
        | Code::DiskUnreadable
        | Code::LimitExceeded
        | Code::NoCapacity
        | Code::RequestTimeout
        | Code::StaleEpoch
        | Code::StoreUnavailable
        | Code::Internal => code.because(message),
        Code::Unavailable | Code::WorkerUnreachable if from_transport => {
            tracing::debug!(message, "a call to a disk's reader broke");
            reader_unreachable()
        }
        _ => Code::DiskUnreadable.because(format!("the disk's reader failed: {message}")),
    }
}

/// Keeps only the codes that can be true of a call on a volume's files.
fn sanitize_volume_error(status: Status) -> Error {
    if was_unsent(&status) {
        return Error { code: NOT_SENT, ..volume_unreachable() };
    }
    let from_transport = is_from_transport(&status);
    let Error { code, message } = status.into();
    let message = sanitize_text(&message, MESSAGE_BYTES);
    match code {
        Code::InvalidRequest
        | Code::Forbidden
        | Code::NotFound
        | Code::Conflict
        | Code::TooLarge
        | Code::LimitExceeded
        | Code::QuotaExceeded
        | Code::DiskFull
        | Code::NoCapacity
        | Code::RequestTimeout
        | Code::StaleEpoch
        | Code::StoreUnavailable => code.because(message),
        Code::Unavailable | Code::WorkerUnreachable if from_transport => {
            tracing::debug!(message, "a call to a volume's server broke");
            volume_unreachable()
        }
        _ => Code::Internal.because(format!("the volume's server failed: {message}")),
    }
}

fn is_from_transport(status: &Status) -> bool {
    std::error::Error::source(status).is_some()
        || matches!(status.code(), Grpc::Unavailable | Grpc::Unknown | Grpc::Cancelled)
}

/// Checks one page of a diff against the request that it answers.
pub fn diff_entries(
    request: &DiffRequest,
    entries: Vec<disks::DiffEntry>,
    next: &[u8],
) -> Result<Vec<DiffEntry>> {
    let violation = |what| Peer::Reader.protocol_violation(what);
    if entries.len() > request.limit as usize {
        return Err(violation("more entries than were asked for"));
    }
    if !next.is_empty() && next == request.after {
        return Err(violation("a page that leads back to itself"));
    }
    let entries = entries.into_iter().map(DiffEntry::checked).collect::<Option<_>>();
    entries.ok_or_else(|| violation("a change that describes no path"))
}

/// `expected` is the id that was asked about, where there is one.
pub fn command(mut command: agent::Command, expected: Option<&CommandId>) -> Result<Command> {
    let id: CommandId =
        command.id.parse().map_err(|_| protocol_violation("a malformed command id"))?;
    if expected.is_some_and(|expected| *expected != id) {
        return Err(protocol_violation("it answered about another command"));
    }
    command.exit.map(exit).transpose()?;
    let mut room = ARGV_BYTES;
    let fitting = command.argv.iter().map_while(|argument| {
        room = room.checked_sub(1)?;
        let argument = sanitize_text(argument, room);
        room -= argument.len();
        Some(argument)
    });
    command.argv = fitting.collect();
    Ok(command.into())
}

pub fn commands(list: agent::CommandList) -> Result<Vec<Command>> {
    if list.items.len() > RUNNING_COMMANDS + ENDED_COMMANDS {
        return Err(protocol_violation("more commands than a sandbox can have"));
    }
    list.items.into_iter().map(|item| command(item, None)).collect()
}

pub fn exit(exit: agent::Exit) -> Result<Exit> {
    let possible = exit.code.is_none_or(|code| (0..=255).contains(&code))
        && exit.signal.is_none_or(|signal| SIGNALS.contains(&signal));
    possible.then(|| exit.into()).ok_or_else(|| protocol_violation("an impossible exit status"))
}

pub fn output(bytes: bytes::Bytes) -> Result<bytes::Bytes> {
    (bytes.len() <= OUTPUT_BYTES)
        .then_some(bytes)
        .ok_or_else(|| protocol_violation("an oversized event"))
}

/// Truncates to `limit` bytes, and replaces the control characters that a terminal would act on.
fn sanitize_text(raw: &str, limit: usize) -> String {
    let printable = |c: char| if c.is_control() && c != '\n' && c != '\t' { '?' } else { c };
    raw[..raw.floor_char_boundary(limit)].chars().map(printable).collect()
}
