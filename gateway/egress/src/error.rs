//! What can go wrong in starting a gateway or controlling it.

use std::{io, path::Path};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the egress gateway does not answer: {0}")]
    Gone(io::Error),
    #[error("the egress gateway is running, but did not answer in time")]
    Stuck,
    #[error("`{0}` is not attached to the egress gateway")]
    NotAttached(String),
    #[error("the egress gateway refused: {0}")]
    Refused(String),
    #[error("the egress gateway could not {step}: {cause}")]
    Start { step: String, cause: io::Error },
}

impl Error {
    /// Whether the gateway is dead. Its attachments are lost, and those sandboxes have no network
    /// until they are attached to another.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Gone(_))
    }

    pub(crate) fn during<E: Into<io::Error>>(step: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::Start { step: step.into(), cause: cause.into() }
    }

    pub(crate) fn at(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        Self::during(format!("{verb} {}", path.display()))
    }
}
