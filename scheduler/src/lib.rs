//! The replicated truth about sandboxes, snapshots and workers.
//!
//! ```text
//! service ─► leader ──entry──► raft ─► ledger ──effects──► feed ─► waiting calls and streams
//!  (gRPC)    plans: clock, ids,        pure: checks the
//!            placement, limits         plan and applies it
//! ```
//!
//! `docs/scheduler.md` describes what it does and what it stores.

mod feed;
mod leader;
mod ledger;
mod raft;
mod service;
mod stored;
#[cfg(test)]
mod tests;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use coppice_proto::{ApiKey, Error, SandboxId};
use coppice_storage::{ClusterKey, Store};
use tokio::net::UnixListener;
use tokio_util::sync::CancellationToken;

use crate::leader::Leader;

#[derive(Clone, Debug)]
pub struct Config {
    /// A folder for this scheduler alone. It is made if it is missing.
    pub data_dir: PathBuf,
    pub store: Store,
    pub cluster_key: ClusterKey,
    /// How long a condemned object stays in the bucket.
    pub collect_grace: Duration,
    /// The time between rounds of compaction and collection.
    pub collect_every: Duration,
    /// How long a worker may stay away before its sandboxes show as unreachable.
    pub unreachable_after: Duration,
    /// How long a worker's egress intermediate lasts. It is renewed after a quarter of that.
    pub intermediate_life: Duration,
}

impl Config {
    pub fn new(data_dir: impl Into<PathBuf>, store: Store, cluster_key: ClusterKey) -> Self {
        Self {
            data_dir: data_dir.into(),
            store,
            cluster_key,
            collect_grace: Duration::from_secs(600),
            collect_every: Duration::from_secs(600),
            unreachable_after: Duration::from_secs(10),
            intermediate_life: Duration::from_hours(48),
        }
    }
}

/// Each message holds its whole cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    #[error("cannot open the scheduler's data in {}: {cause}", dir.display())]
    Data { dir: PathBuf, cause: io::Error },
    #[error(
        "the cluster key is not the one that the data in {} was written with; \
         put the original key back, since no snapshot opens without it",
        dir.display()
    )]
    WrongClusterKey { dir: PathBuf },
    #[error(transparent)]
    Store(#[from] coppice_storage::Error),
    #[error(transparent)]
    Log(#[from] Error),
}

/// A running scheduler. Clones share it.
#[derive(Clone)]
pub struct Scheduler(Arc<Leader>);

impl Scheduler {
    /// Opens the data folder, founding a cluster if it is new, and claims the store for it.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        Leader::start(config).await.map(Self)
    }

    /// Serves ingress nodes and workers until `stop` is cancelled or the scheduler shuts down.
    pub async fn serve(&self, listener: UnixListener, stop: CancellationToken) -> io::Result<()> {
        service::serve(self.0.clone(), listener, stop).await.map_err(io::Error::other)
    }

    /// Lets `key` act for `tenant`, which is made if it is new. Repeating this changes nothing.
    pub async fn add_api_key(&self, tenant: &str, key: &ApiKey, admin: bool) -> Result<(), Error> {
        self.0.add_api_key(&tenant.parse()?, key, admin).await
    }

    /// Waits until some worker attends.
    pub async fn worker_ready(&self) {
        self.0.presence.anyone().await;
    }

    /// Suspends every sandbox that has a VM, and returns those that could not be. The running ones
    /// wake on their next request. Workers must still be served while this runs.
    pub async fn suspend_all(&self) -> Vec<(SandboxId, Error)> {
        self.0.suspend_all().await
    }

    /// Fails the calls that are waiting, and closes the log. Their operations go on at next start.
    pub async fn shutdown(&self) {
        self.0.shutdown().await;
    }
}
