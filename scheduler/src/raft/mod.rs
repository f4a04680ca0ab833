//! The ledger inside openraft. Nothing outside this directory knows the library.
//!
//! ```text
//! Replica ─► Member ─► openraft ─┬─► log ─► disk (sled)
//! (one term)    ▲                ├─► machine ─► ledger, dump
//!               └─── peer ◄──────┴─► network ─► other members
//! ```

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

use std::{fmt, time::SystemTime};

use bytes::Bytes;
use coppice_proto::{Code, Error};

pub use self::{
    disk::{Disk, Rows, Synced},
    member::Member,
    replica::Replica,
};
use crate::{feed::PendingCall, ledger::Refusal};

openraft::declare_raft_types!(
    pub Types: D = Proposal, R = Option<Result<PendingCall, Refusal>>, Node = Address
);

type Membership = openraft::Membership<u64, Address>;

/// An encoded [`Entry`](crate::stored::Entry), which is cheap to clone on its way to the disk and
/// the other members.
#[derive(Clone)]
pub struct Proposal(Bytes);

/// Leaves out the bytes, which may hold a tenant's environment.
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an entry of {} bytes", self.0.len())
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
