//! Sends heartbeats. Each reply renews the worker's lease.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use coppice_mesh::Schedulers;
use coppice_proto::{
    Code, Error,
    cluster::{Heartbeat, WorkerInfo, fleet_client::FleetClient},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    backend::{Fence, HostBackend},
    backoff::Jitter,
    standby::StandbyTally,
};

/// A reply that takes longer than this has used up too much of the lease that it grants.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(6);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

/// The cluster has revoked this worker, and may be running its sandboxes elsewhere.
#[derive(Debug, thiserror::Error)]
#[error(
    "the cluster has revoked this worker, so its VMs were ended ({0}); \
     to bring the machine back, join again with a new token"
)]
pub struct Revoked(pub(super) Error);

pub struct Lease {
    fence: Arc<dyn Fence>,
    /// The lease's end on the fence's clock. It is set only after the fence has been told.
    until: watch::Sender<Duration>,
    shutdown: watch::Sender<ShutdownState>,
    /// The latest incarnation of the cluster that has been offered this worker's placements.
    pub offered_to: AtomicU32,
    /// When the current run of unanswered heartbeats began.
    unanswered_since: watch::Sender<Option<Instant>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ShutdownState {
    #[default]
    No,
    Begun,
    KnownToLeader,
}

impl Lease {
    pub fn new(fence: Arc<dyn Fence>) -> Self {
        let (until, shutdown, offered_to, unanswered_since) = Default::default();
        Self { fence, until, shutdown, offered_to, unanswered_since }
    }

    /// Triggers a heartbeat. That one and all later ones say that the host is shutting down.
    pub fn announce_shutdown(&self) {
        self.shutdown.send_replace(ShutdownState::Begun);
    }

    pub fn is_shutting_down(&self) -> bool {
        *self.shutdown.borrow() != ShutdownState::No
    }

    pub async fn shutdown_is_known(&self) {
        self.shutdown_is(ShutdownState::KnownToLeader).await;
    }

    async fn shutdown_is(&self, wanted: ShutdownState) {
        // The sender is in `self`.
        _ = self.shutdown.subscribe().wait_for(|shutdown| *shutdown == wanted).await;
    }

    /// Returns once heartbeats have gone unanswered for `limit`.
    pub async fn unanswered_for(&self, limit: Duration) {
        let mut unanswered_since = self.unanswered_since.subscribe();
        loop {
            let since = *unanswered_since.borrow_and_update();
            tokio::select! {
                biased;
                _ = unanswered_since.changed() => {}
                () = sleep_until(since.unwrap_or_else(Instant::now) + limit), if since.is_some() => {
                    return;
                }
            }
        }
    }

    pub async fn wait_until_valid(&self) {
        // The sender is in `self`.
        _ = self.until.subscribe().wait_for(|until| self.fence.now() < *until).await;
    }

    /// Sends heartbeats until the cluster revokes the worker.
    pub async fn renew(
        &self,
        schedulers: &Schedulers,
        info: &WorkerInfo,
        backend: &dyn HostBackend,
        standbys: &StandbyTally,
        jitter: &Jitter,
    ) -> Revoked {
        let (mut fleet, mut backoff) = (FleetClient::new(schedulers.clone()), jitter.backoff());
        loop {
            let (name, folder_id) = (info.name.clone(), info.folder_id.clone());
            let shutting_down = self.is_shutting_down();
            let offered_to = Some(self.offered_to.load(Relaxed));
            let measured = standbys.count_as_free(backend.heartbeat());
            let heartbeat = Heartbeat { name, folder_id, shutting_down, offered_to, ..measured };
            self.unanswered_since.send_modify(|since| _ = since.get_or_insert_with(Instant::now));
            // Count the lease from the send. The scheduler counts from a later moment, so ours
            // always ends first.
            let sent = self.fence.now();
            let answer = timeout(RESPONSE_TIMEOUT, fleet.renew(heartbeat)).await;
            let lease = match answer.map(|answer| answer.map_err(Error::from)) {
                Ok(Ok(lease)) => lease.into_inner(),
                Ok(Err(error)) if error.code == Code::Unauthorized => return Revoked(error),
                // The stream of assignments fails for the same causes, and logs them.
                Ok(Err(_)) | Err(_) => {
                    backoff.wait().await;
                    continue;
                }
            };
            backoff.reset();
            self.unanswered_since.send_replace(None);
            if shutting_down {
                self.shutdown.send_replace(ShutdownState::KnownToLeader);
            }
            let after = |ms: u32| sent + Duration::from_millis(ms.into());
            match self.fence.extend(after(lease.duration_ms)).await {
                Ok(()) => _ = self.until.send_replace(after(lease.duration_ms)),
                Err(error) => tracing::error!("passing the lease on to the fence: {error:#}"),
            }
            sleep(SHORTEST_INTERVAL).await;
            let rest = after(lease.renew_after_ms).saturating_sub(self.fence.now());
            tokio::select! {
                biased;
                () = self.shutdown_is(ShutdownState::Begun) => {}
                () = backend.pressure_changed() => {}
                () = backend.pool_changed() => {}
                () = sleep(rest) => {}
            }
        }
    }
}
