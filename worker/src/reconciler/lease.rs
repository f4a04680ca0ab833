//! Heartbeats, and the lease that they earn.

use std::{sync::Arc, time::Duration};

use coppice_mesh::Schedulers;
use coppice_proto::{
    Code, Error,
    cluster::{Heartbeat, Hello, fleet_client::FleetClient},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{Fence, Machine, Revoked, backoff::Jitter};

/// An answer that takes longer has used up too much of the lease that it brings.
const ANSWER_LIMIT: Duration = Duration::from_secs(6);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

pub struct Lease {
    fence: Arc<dyn Fence>,
    /// On the fence's clock, which knows of it already.
    until: watch::Sender<Duration>,
}

impl Lease {
    pub fn new(fence: Arc<dyn Fence>) -> Self {
        Self { fence, until: watch::Sender::default() }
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
            let heartbeat = Heartbeat { name, folder_id, ..machine.pulse() };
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
            let after = |ms: u32| sent + Duration::from_millis(ms.into());
            match self.fence.extend(after(lease.duration_ms)).await {
                Ok(()) => _ = self.until.send_replace(after(lease.duration_ms)),
                Err(error) => tracing::error!("passing the lease on to the fence: {error:#}"),
            }
            sleep(SHORTEST_INTERVAL).await;
            let rest = after(lease.renew_after_ms).saturating_sub(self.fence.now());
            _ = timeout(rest, machine.restocked()).await;
        }
    }
}
