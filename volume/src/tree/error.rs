//! Why an operation on the tree failed.

use std::time::Duration;

use crate::Errno;

/// The wait before a failed request is made again. The store has already retried it for longer.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    /// The operation is not possible on these files.
    #[error(transparent)]
    Refused(#[from] Errno),
    #[error(transparent)]
    Store(#[from] coppice_storage::Error),
    #[error("a row of the volume is malformed: {0}")]
    Malformed(prost::DecodeError),
}

impl Error {
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Store(error) if error.is_transient())
    }
}
