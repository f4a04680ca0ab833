//! The Rust client of Coppice's HTTP API.
//!
//! ```no_run
//! use coppice_client::{Client, api::{CreateSandbox, RunCommand}};
//!
//! # async fn example() -> coppice_client::Result<()> {
//! let client = Client::new("http://127.0.0.1:7878", "cop_…")?;
//! let sandbox = client.create_sandbox(&CreateSandbox::default().ttl_s(600)).await?;
//! client.write_file(&sandbox.id, "hello.py", "print(6 * 7)").await?;
//! let result = client.run(&sandbox.id, &RunCommand::shell("python3 hello.py")).await?;
//! assert_eq!(result.stdout, "42\n");
//! client.delete_sandbox(&sandbox.id).await
//! # }
//! ```
//!
//! Wherever a method takes a `sandbox`, a `snapshot` or a `volume`, that is an id or a name. The
//! methods for files take a [`Source`], which is any of them. A plain string there is a sandbox.

mod changes;
mod client;
mod cluster;
mod commands;
mod diff;
mod entries;
mod error;
mod event_log;
mod events;
mod files;
mod fleet;
mod keys;
mod metrics;
mod network;
mod paging;
mod ports;
mod request;
mod sandboxes;
mod sign_in;
mod snapshots;
mod source;
mod sse;
mod templates;
mod tenants;
mod timeline;
mod usage;
mod volumes;
mod webhooks;

pub use coppice_proto::{Code, api};

pub use self::{
    changes::Changes,
    client::Client,
    entries::FileChanges,
    error::{ApiError, Error, Result},
    events::{Event, EventKind, Events, Finished},
    files::{Download, Upload},
    paging::Paging,
    ports::Tunnel,
    source::Source,
    templates::{BuildEvent, BuildEvents},
};
