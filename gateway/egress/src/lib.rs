//! The way out of a sandbox.
//!
//! ```text
//! worker ── Egress ── socket ─► control ─► sandbox: policy, secrets, limits, log
//!                                             │
//! guest ─┬─ DNS ─► dns: a made-up address     │ decides every lookup, dial and request
//!        └─ TCP ─► connection ─┬─ relay ──────┴─┬─► outside: resolve, check the address, dial
//!                              └─ http ─────────┘
//! ```
//!
//! Nothing that a guest says about addresses is believed. It names a host, and the gateway finds
//! that host by itself. [`serve`] is the body of a process that outlives the worker, which controls
//! it through an [`Egress`].

mod certificates;
mod config;
mod connection;
mod control;
mod dns;
mod error;
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod heap;
mod http;
mod outside;
mod refusal;
mod sandbox;
mod server;
mod sockets;

pub use config::{Config, Limits};
pub use control::client::{Access, Attach, Egress};
pub use error::{Error, Result};
pub use heap::CountingAllocator;
pub use server::serve;
pub use sockets::{DNS_PORT, Sockets, TCP_PORT};
