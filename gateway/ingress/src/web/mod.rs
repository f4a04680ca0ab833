//! The HTTP plumbing that the fronts and the port proxy share. It has no routes of its own.
//!
//! ```text
//! envelope ─► gate ─► extract, query ─► a front's handler ─► download
//!  trace       audit, revocable
//! ```

mod audit;
pub mod download;
mod envelope;
mod extract;
pub mod gate;
pub mod query;
mod revocable;
mod trace;

use std::{net::SocketAddr, sync::Arc};

use axum::Extension;

pub use self::{
    audit::AuditLog,
    envelope::{Failure, explain, wrap},
    extract::{Asked, Path, Sent, idempotency, json, paced, pieces, whole},
    gate::{Gate, GatePolicy, Note, bearer},
    query::{Fields, FromQuery},
    revocable::revocable_answer,
    trace::{ForPort, RequestId},
};
use crate::service::Services;

pub type Shared = Arc<Services>;
pub type Answer<T> = Result<T, Failure>;
pub type Noted = Extension<Note>;

/// The other end of the connection, in each request's extensions.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub address: SocketAddr,
    /// Whether it came through TLS.
    pub secure: bool,
}
