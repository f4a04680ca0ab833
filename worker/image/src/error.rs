//! The errors of fetching an image and planning a build.

use std::{fmt, io};

use coppice_proto::Code;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where an instruction stands in what the user wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Line(usize),
    Step(usize),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number} of the Dockerfile"),
            // The ingress reads this number back from a failed build's message, for E2B's clients.
            Self::Step(number) => write!(f, "step {number}"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{location}: {why}")]
    Instruction { location: Location, why: String },
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    TooLarge(String),
    /// The address rules or the registry refused the request.
    #[error("{0}")]
    Refused(String),
    /// A transient failure, so a retry may work.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Io(io::Error),
}

impl Error {
    /// The API error code that a user sees.
    pub fn code(&self) -> Code {
        match self {
            Self::Instruction { .. } | Self::Invalid(_) => Code::InvalidRequest,
            Self::NotFound(_) => Code::NotFound,
            Self::TooLarge(_) => Code::TooLarge,
            Self::Refused(_) => Code::Forbidden,
            Self::Unreachable(_) | Self::Io(_) => Code::BuildFailed,
        }
    }

    /// Prefixes the message with what the error is about.
    pub(crate) fn with_context(mut self, subject: impl fmt::Display) -> Self {
        match &mut self {
            Self::Instruction { why, .. }
            | Self::Invalid(why)
            | Self::NotFound(why)
            | Self::TooLarge(why)
            | Self::Refused(why)
            | Self::Unreachable(why) => *why = format!("{subject}: {why}"),
            Self::Io(error) => *error = io::Error::new(error.kind(), format!("{subject}: {error}")),
        }
        self
    }

    pub(crate) fn at_line(self, line: usize) -> Self {
        self.at(Location::Line(line))
    }

    pub(crate) fn at(self, location: Location) -> Self {
        match self {
            Self::Instruction { .. } | Self::Io(_) => self,
            other => Self::Instruction { location, why: other.to_string() },
        }
    }
}

/// Unwraps one of our errors that a reader wrapped in an `io::Error`.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

macro_rules! invalid {
    ($($why:tt)*) => { $crate::Error::Invalid(format!($($why)*)) };
}
pub(crate) use invalid;
