//! The JSON of the HTTP API, shared by its server and its client.
//!
//! Requests refuse fields that they do not know. Each starts from `default()` or a constructor and
//! has a setter for every field, so a new field breaks no caller:
//!
//! ```
//! # use coppice_proto::api::CreateSandbox;
//! let request = CreateSandbox::default().name("build").memory_mib(1024).label("job", "7").ttl_s(600);
//! ```
//!
//! Responses ignore fields that they do not know, and read an unknown state as `Unknown`.

#[macro_use]
mod macros;

mod cluster;
mod command;
mod diff;
pub mod e2b_event;
mod entry;
mod event;
mod file;
mod fleet;
mod hardware;
mod key;
mod lifecycle;
mod lineage;
mod metrics;
mod network;
mod pool;
mod port;
mod sandbox;
mod secret;
mod sign_in;
mod snapshot;
mod template;
mod tenant;
mod tenant_settings;
mod time;
mod timeline;
mod usage;
mod volume;
mod webhook;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

pub use self::{
    cluster::*, command::*, diff::*, entry::*, event::*, file::*, fleet::*, hardware::*, key::*,
    lifecycle::*, lineage::*, metrics::*, network::*, pool::*, port::*, sandbox::*, secret::*,
    sign_in::*, snapshot::*, template::*, tenant::*, tenant_settings::*, time::Timestamp,
    timeline::*, usage::*, volume::*, webhook::*,
};

/// Labels, or environment variables.
pub type Map = std::collections::BTreeMap<String, String>;

/// A part of a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Send it as `cursor` for the next page. Null on the last one.
    pub next_cursor: Option<String>,
    /// Present, and true, if the items were read from a disk that may lack its guest's last writes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_be_behind: bool,
    /// Present, and true, if a node that holds some of the items did not answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

impl<T> Page<T> {
    pub fn new(items: impl IntoIterator<Item = impl Into<T>>, next_cursor: Option<String>) -> Self {
        let items = items.into_iter().map(Into::into).collect();
        Self { items, next_cursor, may_be_behind: false, partial: false }
    }
}

/// The body of every error response, and the data of an `error` event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ErrorBody {
    /// For programs to match on. New codes may be added.
    pub code: String,
    /// For people: what failed, and what to do next.
    pub message: String,
    /// Finds the request in the server's log.
    pub request_id: String,
    /// Whether the same request may succeed later.
    pub retryable: bool,
}

impl ErrorBody {
    pub fn new(error: crate::Error, request_id: impl Into<String>) -> Self {
        Self {
            code: error.code.name().to_owned(),
            message: error.message,
            request_id: request_id.into(),
            retryable: error.code.retryable(),
        }
    }
}

/// Tells `null`, which becomes `Some(None)`, from a field that is left out.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}
