//! Heartbeats, and the lease that they earn.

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
    cluster::{Heartbeat, Hello, fleet_client::FleetClient},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    backoff::Jitter,
    machine::{Fence, Machine},
};

/// An answer that takes longer has used up too much of the lease that it brings.
const ANSWER_LIMIT: Duration = Duration::from_secs(6);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

/// The cluster has given this worker up, and may be running its sandboxes elsewhere.
#[derive(Debug, thiserror::Error)]
#[error(
    "the cluster has revoked this worker, so its VMs were ended ({0}); \
     to bring the machine back, join again with a new token"
)]
pub struct Revoked(pub(super) Error);

pub struct Lease {
    fence: Arc<dyn Fence>,
    /// On the fence's clock, which knows of it already.
    until: watch::Sender<Duration>,
    shutdown: watch::Sender<Shutdown>,
    /// The latest incarnation of the cluster that has been offered this worker's placements.
    pub offered_to: AtomicU32,
    /// When the first heartbeat was sent that no leader has answered, unless a later one was.
    unanswered_since: watch::Sender<Option<Instant>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Shutdown {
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

    /// Sends a heartbeat now. It and all later ones say that the host is shutting down.
    pub fn announce_shutdown(&self) {
        self.shutdown.send_replace(Shutdown::Begun);
    }

    pub fn is_shutting_down(&self) -> bool {
        *self.shutdown.borrow() != Shutdown::No
    }

    pub async fn shutdown_is_known(&self) {
        self.shutdown_is(Shutdown::KnownToLeader).await;
    }

    async fn shutdown_is(&self, wanted: Shutdown) {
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

    pub async fn in_force(&self) {
        // The sender is in `self`.
        _ = self.until.subscribe().wait_for(|until| self.fence.now() < *until).await;
    }

    /// Sends heartbeats for as long as the cluster wants them.
    pub async fn renew(
        &self,
        schedulers: &Schedulers,
        hello: &Hello,
        machine: &dyn Machine,
        jitter: &Jitter,
    ) -> Revoked {
        let (mut fleet, mut backoff) = (FleetClient::new(schedulers.clone()), jitter.backoff());
        loop {
            let (name, folder_id) = (hello.name.clone(), hello.folder_id.clone());
            let shutting_down = self.is_shutting_down();
            let offered_to = Some(self.offered_to.load(Relaxed));
            let heartbeat =
                Heartbeat { name, folder_id, shutting_down, offered_to, ..machine.pulse() };
            self.unanswered_since.send_modify(|since| _ = since.get_or_insert_with(Instant::now));
            // The scheduler counts from some later moment, however long either way takes.
            let sent = self.fence.now();
            let answer = timeout(ANSWER_LIMIT, fleet.renew(heartbeat)).await;
            let lease = match answer.map(|answer| answer.map_err(Error::from)) {
                Ok(Ok(lease)) => lease.into_inner(),
                Ok(Err(error)) if error.code == Code::Unauthorized => return Revoked(error),
                // Whatever keeps heartbeats from the leader is logged where it stops the orders.
                Ok(Err(_)) | Err(_) => {
                    backoff.wait().await;
                    continue;
                }
            };
            backoff.reset();
            self.unanswered_since.send_replace(None);
            if shutting_down {
                self.shutdown.send_replace(Shutdown::KnownToLeader);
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
                () = self.shutdown_is(Shutdown::Begun) => {}
                () = machine.pressure_changed() => {}
                () = machine.restocked() => {}
                () = sleep(rest) => {}
            }
        }
    }
}
