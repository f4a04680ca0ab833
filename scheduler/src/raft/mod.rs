//! The ledger inside openraft. Nothing outside this directory knows the library.
//!
//! ```text
//! Replica ─► batcher ─► openraft ─┬─► log ─► disk (sled)
//! (one term)               ▲      ├─► machine ─► ledger, dump
//!   other members ─► peer ─┘      └─► network ─► other members
//! ```

mod batcher;
mod codec;
mod disk;
mod dump;
mod flush;
mod founding;
mod log;
mod machine;
mod member;
mod membership;
mod network;
mod peer;
pub mod recovery;
mod replica;
mod reserve;
mod status;
#[cfg(test)]
mod tests;
mod watermark;

use std::{fmt, io, time::SystemTime};

use bytes::Bytes;
use coppice_proto::{Code, Error};
use prost::Message;

pub use self::{
    disk::{Disk, Rows, Synced},
    member::Member,
    replica::Replica,
};
use crate::{feed::PendingCall, ledger::Refusal, stored::Batch};

openraft::declare_raft_types!(
    pub Types: D = Proposal, R = Vec<Verdict>, Node = Address
);

type Membership = openraft::Membership<u64, Address>;

/// What applying an entry means for the call that proposed it.
type Verdict = Result<PendingCall, Refusal>;

/// What a record of the log holds. It stays encoded, so that it is cheap to clone on its way to the
/// disk and the other members.
#[derive(Clone)]
pub enum Proposal {
    /// An [`Entry`](crate::stored::Entry).
    Entry(Bytes),
    /// A [`Batch`].
    Batch(Bytes),
}

impl Proposal {
    fn of(entries: Vec<Bytes>) -> Self {
        match <[_; 1]>::try_from(entries) {
            Ok([entry]) => Self::Entry(entry),
            Err(entries) => Self::Batch(Batch { entries }.encode_to_vec().into()),
        }
    }

    /// Its entries, each still encoded.
    fn into_entries(self) -> io::Result<Vec<Bytes>> {
        match self {
            Self::Entry(entry) => Ok(vec![entry]),
            Self::Batch(batch) => Ok(Batch::decode(batch)?.entries),
        }
    }

    fn len(&self) -> usize {
        let (Self::Entry(bytes) | Self::Batch(bytes)) = self;
        bytes.len()
    }
}

/// Leaves out the bytes, which may hold a tenant's environment.
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a proposal of {} bytes", self.len())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How to reach a member. One that founded a group alone has no endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address {
    name: String,
    endpoint: String,
}

/// The wall-clock time, in the form that entries carry.
pub fn now_ms() -> u64 {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_1970.as_millis().try_into().unwrap_or(u64::MAX)
}

fn unavailable(error: impl fmt::Display) -> Error {
    Code::Unavailable.because(format!("the scheduler cannot use its log: {error}"))
}
