//! The egress gateway, through which all of a sandbox's outbound traffic passes.
//!
//! ```text
//! worker ── Egress ── socket ─► control ─► sandbox: policy, secrets, limits, log
//!                                             │
//! guest ─┬─ DNS ─► dns: policy, then answer   │ decides every lookup, dial and request
//!        ├─ UDP ─► datagrams                  │
//!        └─ TCP ─► connection ─┬─ relay ──────┴─┬─► dial: resolve, check the address, connect
//!                              └─ http ─────────┘
//! ```
//!
//! The gateway trusts no address from a guest. The guest names a host, and the gateway resolves
//! that name itself. [`serve`] is the body of a process that outlives the worker, which controls it
//! through an [`Egress`].
//!
//! A node that itself calls a URL that a tenant chose does so with an [`HttpClient`], which obeys
//! the same address rules.
//!
//! The modules are layered. Each imports only from the rows below its own:
//!
//! | Module | Job |
//! |---|---|
//! | `server` | The process: takes its socket, drops privileges and exits when unused |
//! | `control` | The worker's calls |
//! | `listeners` | Accepts a guest's connections and queries |
//! | `connection`, `datagrams`, `dns` | Allow or refuse one connection, UDP flow or lookup, and serve it |
//! | `sandbox` | One sandbox's rules, limits and log |
//! | `client` | The HTTP client for a node's own requests |
//! | `gateway` | What all sandboxes share: blocked ranges, resolver, proxy, certificates and pipes |
//! | The rest | Settings, errors, refusals, socket helpers, and what any daemon of the worker needs |

mod client;
mod config;
mod connection;
mod control;
pub mod daemon;
mod datagrams;
mod dns;
mod dns_framing;
mod endpoints;
mod error;
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod heap;
mod listeners;
mod refusal;
mod sandbox;
mod server;
mod sockets;
mod tcp;

pub use client::{HttpClient, HttpError};
pub use config::{Config, Limits, OutboundConfig};
pub use connection::http::HTTP_BUFFER_BYTES;
pub use control::client::{Access, Attach, Egress, FlowCounts};
pub use endpoints::EndpointResolver;
pub use error::{Error, Result};
pub use gateway::{PIPE_BYTES, handshake as proxy_handshake};
pub use heap::CountingAllocator;
pub use server::serve;
pub use sockets::{DNS_PORT, SYNTHETIC_NETWORK, SYNTHETIC_PREFIX_LEN, Sockets, TCP_PORT};
