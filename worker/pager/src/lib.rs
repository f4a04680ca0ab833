//! Serves stored images to VMMs as files.
//!
//! ```text
//! worker ── Pager ── socket ─► service ─► attachments
//!                                              │ adds and removes
//! VMM ──── kernel ── FUSE ───► filesystem ─► files ─┬─ memory ─────────► source ─► store
//!                                                   └─ disk ─► layers, then source
//! ```
//!
//! A mount cannot be handed from one process to another, and guests fault when its server dies. So
//! [`serve`] is the body of a process of its own, which a worker controls through a [`Pager`].

mod attachments;
mod caller;
mod client;
mod disk;
mod error;
mod files;
mod filesystem;
mod layers;
mod memory;
mod mount;
mod server;
mod service;
mod source;
mod stall;
mod wire;

pub use attachments::{Attach, Attached};
pub use client::Pager;
pub use error::{Error, Result};
pub use layers::{Sealed, changes};
pub use server::{Config, serve};

/// Runs work that waits on the host's disk. It goes on to its end if the future is dropped.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
