//! A failed call, in words that tell a model what to do next.

use std::io;

use coppice_client::{Code, Error};

use crate::text;

/// An error can quote a guest's console at length, which must leave room for the advice.
const MESSAGE_BYTES: usize = 600;

pub type Result<T, E = ToolError> = std::result::Result<T, E>;

#[derive(Debug, PartialEq, Eq)]
pub struct ToolError {
    pub message: String,
}

impl ToolError {
    /// `message` says what went wrong, and then what to do.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into() }
    }
}

impl From<Error> for ToolError {
    fn from(error: Error) -> Self {
        let code = error.code().map(|code| format!(" [{}]", code.name())).unwrap_or_default();
        let message = text::cut(&error.to_string(), MESSAGE_BYTES);
        Self::new(format!("{message}{code}\n{}", advice(&error)))
    }
}

/// Only a download is read as I/O.
impl From<io::Error> for ToolError {
    fn from(error: io::Error) -> Self {
        Self::new(format!("The download broke off: {error}. Try again."))
    }
}

fn advice(error: &Error) -> &'static str {
    match error.code() {
        Some(Code::InvalidRequest) => {
            "Correct the arguments. If this is about a setting that you did not give, tell the user."
        }
        Some(Code::NotFound) => {
            "Check the name. read_file lists a directory, list_steps lists commands, and \
             list_sandboxes lists sandboxes and templates."
        }
        Some(Code::Unauthorized) => "Ask the user to give this server a valid API key.",
        Some(Code::Forbidden) => "Trying again will not help. Do without it, or ask the user.",
        Some(Code::Conflict | Code::HistoryChanged | Code::StepUnsaved) => {
            "Call list_steps to see where the sandbox stands, and go on from there."
        }
        Some(Code::SandboxPaused | Code::SandboxSuspended) => {
            "The user stopped this sandbox. Ask them to run `coppice resume` on it."
        }
        Some(Code::SandboxFailed) => {
            "Its files can still be read. Ask the user to run `coppice resume --disk-only` on it, \
             which keeps them all. Or call undo, to restart it from before its last step."
        }
        Some(Code::TooLarge) => "Ask for less: give a narrower path, or a shorter input.",
        Some(Code::DiskFull) => "Remove files in the sandbox with run_command, and try again.",
        Some(Code::QuotaExceeded | Code::NoCapacity) => {
            "Delete a sandbox that you no longer need, or wait a minute, and try again."
        }
        Some(Code::LimitExceeded) => "Stop commands that you no longer need, and try again.",
        Some(Code::AgentUnresponsive) => {
            "The sandbox may be overloaded. Try again, or call undo to take back what overloaded it."
        }
        Some(Code::RateLimited | Code::NoLeader) => "Nothing was done. Try again in a moment.",
        _ if matches!(error, Error::Connect(_)) => "Nothing was done. Tell the user.",
        _ if matches!(error, Error::Invalid(_)) => "Correct the arguments.",
        _ if error.retryable() => {
            "The call may have taken effect. Check with list_sandboxes or list_steps, and then try \
             again."
        }
        _ => "Trying again will not help. Tell the user.",
    }
}

#[cfg(test)]
mod tests {
    use coppice_client::api::ErrorBody;

    use super::*;

    #[test]
    fn a_long_error_is_cut_and_keeps_its_advice() {
        let body = ErrorBody::new(Code::SandboxFailed.because("x".repeat(16 << 10)), "");
        let ToolError { message } = Error::Api(body.into()).into();
        assert!(message.len() < 1 << 10 && message.contains("more bytes] [sandbox_failed]\n"));
        assert!(message.contains("coppice resume --disk-only"));
    }
}
