//! How nodes find and trust each other.
//!
//! ```text
//! cluster key ─► Authority ─► JoinToken ─► Identity ─┬─► Dialer ─► Link ─► Schedulers
//!                                                    └─► Listener ─► Peer
//! ```
//!
//! An endpoint is `HOST:PORT`, reached with mutual TLS, or `unix://PATH`, which the socket's
//! permissions protect. `docs/fleet.md` describes who may call what.

mod authority;
mod dialer;
mod enrol;
mod identity;
mod link;
mod listener;
mod peer;
mod revocation;
mod schedulers;
#[cfg(test)]
mod tests;
mod token;

pub use self::{
    authority::Authority,
    dialer::{Callee, Dialer, check_address},
    enrol::join,
    identity::Identity,
    link::{Link, unsent, was_unsent},
    listener::Listener,
    peer::{Node, Peer, Role, check_name},
    revocation::RevocationList,
    schedulers::{Schedulers, not_leader},
    token::JoinToken,
};
