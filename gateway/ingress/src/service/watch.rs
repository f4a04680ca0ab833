//! Keeps the copies of the keys and the routes current.

use std::{convert::Infallible, sync::Arc, time::Duration};

use coppice_proto::{Code, Error, Result, cluster::WatchRoutesRequest};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::{
    agents::Agents,
    auth::Auth,
    backoff::Backoff,
    keyring::Keyring,
    leader::{Leader, scheduler_error, scheduler_reply},
    routes::{RouteTable, Routes},
};

const SWEEP_PERIOD: Duration = Duration::from_secs(30);

pub struct RouteWatch {
    pub(super) leader: Leader,
    pub(super) routes: Arc<Routes>,
    pub(super) auth: Arc<Auth>,
    pub(super) agents: Arc<Agents>,
}

impl RouteWatch {
    /// While the scheduler is unreachable, the copies go on serving unchanged. This returns only if
    /// the gateway itself has been revoked, since it would then never hear of another revocation.
    pub async fn run(&self) -> Error {
        let mut backoff = Backoff::new();
        loop {
            let mut caught_up = false;
            let Err(error) = self.watch_once(&mut caught_up).await;
            if error.code == Code::Unauthorized {
                return error;
            }
            if caught_up {
                tracing::warn!(%error, "lost the scheduler; serving from the last known routes");
                backoff = Backoff::new();
            } else {
                tracing::debug!(%error, "cannot watch the routes");
            }
            backoff.wait().await;
        }
    }

    async fn watch_once(&self, caught_up: &mut bool) -> Result<Infallible> {
        let request = WatchRoutesRequest { enforces_grants: true };
        let mut updates = scheduler_reply(self.leader.scheduler().watch_routes(request).await)?;
        let mut sweeps = interval_at(Instant::now() + SWEEP_PERIOD, SWEEP_PERIOD);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The old copy serves until the new one is whole.
        let mut building = Some(<(Keyring, RouteTable)>::default());
        loop {
            let update = tokio::select! {
                update = updates.message() => update.map_err(scheduler_error)?,
                _ = sweeps.tick(), if building.is_none() => {
                    self.routes.sweep(); self.agents.drop_unused_links();
                    continue;
                }
            };
            let mut update = update.ok_or_else(|| Code::Unavailable.because("the watch ended"))?;
            if update.reset {
                building = Some(Default::default());
            }
            self.leader.schedulers.learn(&update.schedulers);
            if let Some(revocations) = &update.revocations {
                self.leader.schedulers.revoke(revocations);
            }
            match &mut building {
                Some((keyring, routes)) => {
                    keyring.apply(&mut update);
                    routes.apply(update);
                }
                None => {
                    self.auth.apply(&mut update);
                    self.routes.apply(update);
                }
            }
            if let Some((keyring, routes)) = building.take_if(|(_, new)| new.has_caught_up()) {
                // The keys go first, because the routes decide whether this ingress is ready.
                self.auth.replace(keyring);
                self.routes.replace(routes);
                *caught_up = true;
            }
        }
    }
}
