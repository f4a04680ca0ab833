//! Keeps the copies of the keys and the routes current.

use std::{collections::HashSet, convert::Infallible, sync::Arc, time::Duration};

use coppice_proto::{
    Code, Error, Result,
    cluster::{Empty, Route, RouteUpdate},
};
use parking_lot::RwLockWriteGuard;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::{
    Operations, answer,
    backoff::Backoff,
    keyring::Keyring,
    routes::{Placement, Routes},
    scheduler_error,
};

const SWEEP_PERIOD: Duration = Duration::from_secs(30);

impl Operations {
    /// While the scheduler is away the copy stays as it is, and goes on serving. This ends only if
    /// the gateway has been revoked, as its copy would then never hear of another revocation.
    pub async fn watch_routes(&self) -> Error {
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

    /// Signs port tokens, and is the same on every gateway.
    pub(super) fn port_key(&self) -> bytes::Bytes {
        self.routes.read().port_key.clone()
    }

    /// Notes the route that a call answered with, so that the caller's next request finds it.
    pub(super) fn learn(&self, route: Route) -> Arc<Placement> {
        let placement = Arc::new(Placement::from(route));
        self.routes.write().learn(Arc::clone(&placement));
        self.generations.announce(&placement.sandbox.id, placement.sandbox.token_generation);
        placement
    }

    async fn watch_once(&self, caught_up: &mut bool) -> Result<Infallible> {
        let mut updates = answer(self.scheduler().watch_routes(Empty {}).await)?;
        let mut sweeps = interval_at(Instant::now() + SWEEP_PERIOD, SWEEP_PERIOD);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The old copy serves until the new one is whole.
        let mut building = Some(<(Keyring, Routes)>::default());
        loop {
            let update = tokio::select! {
                update = updates.message() => update.map_err(scheduler_error)?,
                _ = sweeps.tick(), if building.is_none() => {
                    self.sweep();
                    continue;
                }
            };
            let mut update = update.ok_or_else(|| Code::Unavailable.because("the watch ended"))?;
            if update.reset {
                building = Some(Default::default());
            }
            self.schedulers.learn(&update.schedulers);
            if let Some(revocations) = &update.revocations {
                self.schedulers.revoke(revocations);
            }
            match &mut building {
                Some((keyring, routes)) => {
                    keyring.apply(&mut update);
                    routes.apply(update);
                }
                None => self.apply(update),
            }
            if let Some((keyring, routes)) = building.take_if(|(_, new)| new.has_caught_up()) {
                // The keys first, as the routes say whether this ingress is ready.
                self.keyring.send_modify(|old| old.replace_with(keyring));
                let old = self.routes.write().replace_with(routes);
                drop(old);
                for Placement { sandbox, .. } in self.routes.read().placements().map(Arc::as_ref) {
                    self.generations.announce(&sandbox.id, sandbox.token_generation);
                }
                *caught_up = true;
            }
        }
    }

    fn apply(&self, mut update: RouteUpdate) {
        if !(update.keys.is_empty() && update.revoked.is_empty() && update.tenants.is_empty()) {
            self.keyring.send_modify(|keyring| keyring.apply(&mut update));
        }
        let sandboxes = update.routes.iter().filter_map(|route| route.sandbox.as_ref());
        let revoked = sandboxes.filter(|sandbox| sandbox.token_generation > 0);
        let revoked = Vec::from_iter(revoked.map(|it| (it.id.clone(), it.token_generation)));
        self.routes.write().apply(update);
        for (sandbox, generation) in revoked {
            self.generations.announce(&sandbox, generation);
        }
    }

    fn sweep(&self) {
        self.generations.sweep();
        let mut routes = self.routes.write();
        routes.sweep();
        let routes = RwLockWriteGuard::downgrade(routes);
        let in_use: HashSet<_> =
            routes.placements().map(|it| (it.sandbox.worker(), it.endpoint.as_str())).collect();
        self.workers.write().retain(|(name, endpoint), _| in_use.contains(&(name, endpoint)));
    }
}
