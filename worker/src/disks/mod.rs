//! Reads stored disks for the gateways, with no VM.
//!
//! ```text
//! scheduler ─► tickets ─┐
//!   gateway ─► service ─┴─► pool ─► reader ◄── socket ──► process ─► coppice-disk
//!                                     └─► store           (confined)
//! ```
//!
//! A guest wrote the filesystem, so the worker, which is root and holds many tenants' keys, never
//! parses it. A separate process does, and is assumed to be compromised by it:
//!
//! - It can do nothing but allocate a bounded amount of memory and use one socket.
//! - Over that socket it gets only the plaintext of the images that it was started for. It never
//!   serves other images, so a hostile disk cannot see or falsify the answers about another.
//! - The worker reads only lengths, offsets and an error code from it, and passes the rest on.
//! - It is killed if it is slow, if it breaks the protocol, or if its caller leaves, and one tenant
//!   gets at most half of the processes.

mod pool;
mod process;
mod reader;
mod service;
#[cfg(test)]
mod tests;
mod tickets;

pub use self::{
    pool::ReaderPool,
    process::{ReaderCommand, serve},
    service::DiskReaderService,
    tickets::Tickets,
};
