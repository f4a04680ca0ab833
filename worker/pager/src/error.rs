//! The pager's errors, and their gRPC statuses.

use std::{error::Error as _, io, path::Path};

use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the pager is gone ({0}); start another and attach again")]
    Gone(String),
    #[error("{0} is not attached to the pager")]
    NotAttached(String),
    /// The request is invalid, so a retry would fail too.
    #[error("{0}")]
    Invalid(String),
    /// An operation on the pager's host failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// Whether the pager has exited or died, taking every file it served with it.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Gone(_))
    }

    pub(crate) fn too_old() -> Self {
        Self::Failed("this pager is too old for that call".into())
    }

    /// For `map_err`: `step` completes the words "cannot … PATH".
    pub(crate) fn at(step: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Failed(format!("cannot {step} {}: {cause}", path.display()))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Gone(why) => Self::unavailable(why),
            Error::NotAttached(name) => Self::not_found(name),
            Error::Invalid(why) => Self::invalid_argument(why),
            Error::Failed(why) => Self::internal(why),
        }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let message = status.message().to_owned();
        match status.code() {
            // Only a status made on this side, from a broken connection, has a source.
            _ if status.source().is_some() => Self::Gone(message),
            Code::Unavailable | Code::Unknown => Self::Gone(message),
            Code::NotFound => Self::NotAttached(message),
            Code::InvalidArgument => Self::Invalid(message),
            Code::Unimplemented => Self::too_old(),
            _ => Self::Failed(message),
        }
    }
}
