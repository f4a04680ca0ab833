//! The store's errors, and which of them are transient.

use std::{io, sync::Arc};

use crate::{KeyId, ObjectName};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message holds its whole cause. Errors are `Clone` because readers share fetches.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action}: the store {store} {outage}: {detail}")]
    Store { store: String, action: String, outage: Outage, detail: String },

    /// A [`ChunkRelay`](crate::ChunkRelay) is away, or the store behind it is.
    #[error("{0}")]
    Relay(String),

    #[error("chunk {object} {damage}; restore it from a copy of the bucket")]
    Damaged { object: ObjectName, damage: Damage },

    #[error("the image needs key {0}, which is not in the keyring")]
    MissingKey(KeyId),

    #[error("cannot unwrap a data key: it was altered, or wrapped by another cluster key")]
    WrongClusterKey,

    #[error(
        "the store {store} belongs to cluster {owner}, not to {claimant}; \
         use another bucket or prefix, or that cluster's data directory"
    )]
    OtherCluster { store: String, owner: String, claimant: String },

    #[error("cannot open the store {store}: {reason}")]
    Config { store: String, reason: String },

    #[error("cannot read the changed pages at offset {offset}: {cause}")]
    ReadChange { offset: u64, cause: Arc<io::Error> },

    #[error("invalid {what}: {reason}")]
    Invalid { what: &'static str, reason: String },

    #[error("the process is shutting down")]
    ShuttingDown,
}

impl Error {
    /// Whether the same call may succeed later, once the store has recovered.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Store { .. } | Self::Relay(_))
    }

    pub(crate) fn invalid(what: &'static str, reason: impl ToString) -> Self {
        Self::Invalid { what, reason: reason.to_string() }
    }
}

/// Why the store as a whole does not serve.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Outage {
    #[error("is unavailable")]
    Unavailable,
    #[error("is too slow")]
    Slow,
    #[error("is throttling requests")]
    Throttling,
    #[error("is full")]
    Full,
    #[error("refuses the credentials")]
    Denied,
    #[error("does not exist")]
    NoBucket,
}

/// What is wrong with one chunk.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    #[error("is missing from the store")]
    Missing,
    #[error("is cut short")]
    Short,
    #[error("was altered: a frame fails authentication")]
    Altered,
    #[error("is malformed, or from a later release: {0}")]
    Malformed(&'static str),
}
