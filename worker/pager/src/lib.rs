//! Serves stored images to VMMs as files.
//!
//! ```text
//! worker ── Pager ── socket ─► service ─► attachments ─► saved
//!                                              │ adds and removes
//! VMM ── kernel ── fuse ─────► filesystem ─► files ─┬─ memory ─────────► source ─► store
//!                                                   └─ disk ─► layers, then source
//! ```
//!
//! Guests fault if their mount dies. So a pager runs apart from the worker, which controls it
//! through a [`Pager`], and it is two processes. The *server* does all of the above. The *holder*
//! only keeps the same descriptors open. Each starts the other again if it dies.

mod attachments;
mod caller;
mod client;
mod disk;
mod endpoints;
mod error;
mod files;
mod filesystem;
mod first_reads;
mod fuse;
mod handover;
mod holder;
mod layers;
mod memory;
mod mount;
mod peer;
mod saved;
mod server;
mod service;
mod source;
mod stall;
mod wire;

use std::{io, path::PathBuf};

pub use attachments::{Attach, Attached};
pub use client::Pager;
use coppice_storage::StoreConfig;
pub use error::{Error, Result};
use futures::future::BoxFuture;
pub use layers::{Sealed, changes, changes_between};

use self::{
    handover::{HandoverFromPeer, Role, SharedDescriptors},
    peer::Peer,
};

pub struct Config {
    pub socket: PathBuf,
    pub mount: PathBuf,
    pub store: StoreConfig,
}

/// Runs a pager, first clearing away what a dead one left.
///
/// This is the body of a process. The pager runs the same program again with the same arguments,
/// and that process must call this too.
///
/// It returns, unmounted and with its socket removed, when nothing is attached and it has either
/// been retired or had no client for a minute.
pub fn serve(config: Config) -> BoxFuture<'static, Result<()>> {
    // Boxed, the future is compiled here and not in the crate that awaits it.
    Box::pin(async move {
        let Some(HandoverFromPeer { role, shared, channel }) = HandoverFromPeer::take()? else {
            return hold(move || holder::run(&config, &SharedDescriptors::create(&config)?, None))
                .await;
        };
        // The kernel has named the process after the descriptor that it was started from.
        _ = nix::sys::prctl::set_name(c"coppice");
        match role {
            Role::Server { cause } => server::run(config, shared, channel, &cause).await,
            Role::Holder { server } => {
                hold(move || holder::run(&config, &shared, Some(Peer::new(server, channel)))).await
            }
        }
    })
}

async fn hold(holder: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    tokio::task::spawn_blocking(holder).await.map_err(|error| Error::Failed(error.to_string()))?
}

/// Runs work that waits on the host's disk. It goes on to its end if the future is dropped.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Ends a server that cannot go on safely. Its successor starts from the last state that was safe.
fn crash(step: &str, error: &io::Error) -> ! {
    tracing::error!(%error, "cannot {step}");
    std::process::exit(1)
}
