//! The cost of egress. There is no VM, whose emulation would hide that: a native client enters
//! a worker's network slot over a link, as a guest does.
//!
//! ```text
//! client ── link ── slot ─► gateway ──┐
//! client ── link ── slot ─► HAProxy ──┴─► origin, in a namespace with no route out
//! ```

mod client_slot;
mod gateway;
mod haproxy;
pub mod idle;
mod load;
mod origin;
pub mod speed;
