//! The HTTP plumbing that the fronts and the port proxy share. It has no routes of its own.
//!
//! ```text
//! cors ─► envelope ─► gate ─► extract, query ─► a front's handler ─► download
//!          trace       permission, audit, revocable
//! ```

mod audit;
pub mod audit_feed;
mod cors;
pub mod download;
mod envelope;
mod extract;
pub mod gate;
mod permission;
pub mod query;
mod revocable;
mod trace;

use std::{net::SocketAddr, sync::Arc};

use axum::Extension;

pub use self::{
    audit::AuditLog,
    cors::{Origin, allow_origins},
    envelope::{ApiError, render_error, wrap_request},
    extract::{
        AuthedJson, AuthedQuery, Path, body_stream, idempotency, parse_json, read_body,
        with_min_rate,
    },
    gate::{AuditDetails, Gate, GatePolicy, bearer},
    permission::{Permission, Permissions, ScopedRouter},
    query::{FromQuery, QueryParams},
    revocable::revocable_response,
    trace::{PortRequest, RequestId},
};
use crate::service::Services;

pub type AppState = Arc<Services>;
pub type ApiResult<T> = Result<T, ApiError>;
pub type Audited = Extension<AuditDetails>;

/// The other end of the connection, in each request's extensions.
#[derive(Clone, Copy, Debug)]
pub struct PeerInfo {
    pub address: SocketAddr,
    /// Whether it came through TLS.
    pub secure: bool,
}
