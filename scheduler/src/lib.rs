//! The scheduler: the replicated record of sandboxes, snapshots and workers.
//!
//! ```text
//! service ─► leader ──entry──► raft ─► ledger ──effects──► feed ─► waiting calls and streams
//!  (gRPC)    plans: clock, ids,        pure: checks the
//!            placement, limits         plan and applies it
//! ```
//!
//! `docs/scheduler.md` describes what it does and stores, and `docs/replication.md` how several
//! schedulers act as one. The `leadership` module runs a leader whenever this member is elected.

pub mod backup;
mod config;
mod feed;
mod keys;
mod leader;
mod leadership;
mod ledger;
mod probe;
mod raft;
mod segments;
mod service;
mod storage;
mod stored;
#[cfg(test)]
mod tests;
pub mod usage;

use std::{io, sync::Arc};

use coppice_mesh::Listener;
use coppice_proto::{ApiKey, Error};
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::leadership::Leadership;
pub use crate::{
    config::{Config, StartError},
    raft::{Disk, Rows, Synced},
};

/// A running scheduler. Clones share it, and it stops when they and its routes are gone.
#[derive(Clone)]
pub struct Scheduler(Arc<Leadership>);

impl Scheduler {
    /// Opens the data directory. A group of one has claimed the store and leads when this returns.
    /// A member of a larger group must be served before it can find its quorum.
    ///
    /// The future is boxed so that Raft is compiled here, and not again in each crate that awaits
    /// it.
    pub fn start(config: Config) -> BoxFuture<'static, Result<Self, StartError>> {
        Box::pin(async { Leadership::open(config).await.map(|leadership| Self(leadership.into())) })
    }

    /// Its services, for ingress nodes, workers and the other schedulers.
    pub fn routes(&self) -> Routes {
        service::routes(self.0.clone())
    }

    /// Serves its routes until `stop` is cancelled or the scheduler shuts down.
    pub async fn serve(
        &self,
        listener: impl Into<Listener>,
        stop: CancellationToken,
    ) -> io::Result<()> {
        let closing = self.0.closed.child_token();
        let close = async {
            closing.run_until_cancelled(stop.cancelled()).await;
            closing.cancel();
        };
        tokio::join!(listener.into().serve(self.routes(), closing.clone()), close);
        Ok(())
    }

    /// Resolves, for one caller, if the scheduler has stopped because it can no longer work.
    pub async fn failed(&self) -> StartError {
        self.0.failed().await
    }

    /// Lets `key` act for `tenant`, which is made if it is new. Repeating this changes nothing.
    /// Only the leader can do it.
    pub async fn add_api_key(&self, tenant: &str, key: &ApiKey, admin: bool) -> Result<(), Error> {
        let (leader, _call) = self.0.leader().await?;
        leader.tenants.add_api_key(&tenant.parse()?, key, admin).await
    }

    /// Waits until this scheduler leads and a worker is connected, or until it stops.
    pub async fn worker_ready(&self) {
        while let Ok(leader) = self.0.next_leader().await {
            if leader.stop.run_until_cancelled(leader.fleet.presence.wait_for_any()).await.is_some()
            {
                return;
            }
        }
    }

    /// Fails the calls that are waiting, hands leadership over, and closes the log. Their
    /// operations go on under the next leader. Keep serving until this returns.
    pub fn shutdown(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.0.shutdown())
    }

    /// Waits until this scheduler leads.
    #[cfg(test)]
    async fn leader(&self) -> Arc<leader::Leader> {
        self.0.next_leader().await.unwrap()
    }

    /// Returns the current leader, or panics.
    #[cfg(test)]
    fn leader_now(&self) -> Arc<leader::Leader> {
        futures::FutureExt::now_or_never(self.leader()).expect("it does not lead")
    }
}
