//! The server of the Model Context Protocol (MCP), which gives a model sandboxes to work in.
//!
//! ```text
//! stdio   http     the transports: each finds a client and its key
//!    server        the protocol: lists the tools, and calls one
//!    tools         what a model can do, and the text that it gets back
//!    access        which sandboxes it reaches, and what a new one is like
//! ```
//!
//! Every tool calls the public API with the caller's key, so the gateway enforces that key's scope,
//! reach, quota and rate as it does for any program. `access` narrows that to what the operator's
//! [`Settings`] allow. A server keeps nothing between calls, so any gateway can answer the next one.

mod access;
mod error;
mod excerpt;
mod http;
mod lock;
mod server;
mod settings;
mod stdio;
mod text;
mod tools;

pub use self::{http::router, settings::Settings, stdio::serve_stdio, tools::tool_names};
