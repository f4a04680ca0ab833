//! Keeps the copy of the routes current.

use std::{collections::HashSet, convert::Infallible, sync::Arc, time::Duration};

use coppice_proto::{
    Code, Result,
    cluster::{Empty, Route},
};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::{
    Operations, answer,
    backoff::Backoff,
    routes::{Placement, Routes},
    scheduler_error,
};

const SWEEP_PERIOD: Duration = Duration::from_secs(30);

impl Operations {
    /// While the scheduler is away the copy stays as it is, and goes on serving.
    pub async fn watch_routes(&self) -> Infallible {
        let mut backoff = Backoff::new();
        loop {
            let mut caught_up = false;
            let Err(error) = self.watch_once(&mut caught_up).await;
            if caught_up {
                tracing::warn!(%error, "lost the scheduler; serving from the last known routes");
                backoff = Backoff::new();
            } else {
                tracing::debug!(%error, "cannot watch the routes");
            }
            backoff.wait().await;
        }
    }

    /// Notes the route that a call answered with, so that the caller's next request finds it.
    pub(super) fn learn(&self, route: Route) -> Arc<Placement> {
        let placement = Arc::new(Placement::from(route));
        self.routes.write().learn(Arc::clone(&placement));
        placement
    }

    async fn watch_once(&self, caught_up: &mut bool) -> Result<Infallible> {
        let mut updates = answer(self.scheduler().watch_routes(Empty {}).await)?;
        let mut sweeps = interval_at(Instant::now() + SWEEP_PERIOD, SWEEP_PERIOD);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The old copy serves until the new one is whole.
        let mut building = Some(Routes::default());
        loop {
            let update = tokio::select! {
                update = updates.message() => update.map_err(scheduler_error)?,
                _ = sweeps.tick(), if building.is_none() => {
                    self.sweep();
                    continue;
                }
            };
            let update = update.ok_or_else(|| Code::Unavailable.because("the watch ended"))?;
            if update.reset {
                building = Some(Routes::default());
            }
            match &mut building {
                Some(new) => new.apply(update),
                None => self.routes.write().apply(update),
            }
            if let Some(new) = building.take_if(|new| new.has_caught_up()) {
                self.routes.write().replace_with(new);
                *caught_up = true;
            }
        }
    }

    fn sweep(&self) {
        let mut routes = self.routes.write();
        routes.sweep();
        let in_use: HashSet<_> = routes.endpoints().collect();
        self.workers.lock().retain(|endpoint, _| in_use.contains(endpoint.as_str()));
    }
}
