//! Has the fence hold a placement for just as long as its orders say `failover`.

use std::{convert::Infallible, future::pending};

use coppice_proto::cluster::Assignment;
use tokio::{sync::watch, time::sleep};

use super::RETRY_INTERVAL;
use crate::reconciler::{context::Means, placement::PlacementId};

pub struct Tether {
    orders: watch::Receiver<Assignment>,
    held: watch::Sender<bool>,
}

impl Tether {
    pub fn new(orders: watch::Receiver<Assignment>) -> Self {
        Self { orders, held: watch::Sender::default() }
    }

    pub async fn follow(&self, means: &Means) -> Infallible {
        let placement = PlacementId::of(&self.orders.borrow());
        loop {
            let failover = self.orders.borrow().failover;
            let outcome = if failover {
                // Without a lease the fence would kill it at once.
                tokio::select! {
                    biased;
                    () = self.failover_is(false) => continue,
                    () = means.lease.in_force() => means.fence.hold(&placement).await,
                }
            } else {
                // An earlier process may have had it held.
                self.held.send_replace(false);
                means.fence.let_go(&placement).await
            };
            match outcome {
                Ok(()) => {
                    self.held.send_replace(failover);
                    self.failover_is(!failover).await;
                }
                Err(error) => {
                    tracing::warn!("telling the fence: {error:#}");
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    /// Waits until the fence holds the placement or has no need to, and returns whether it does.
    pub async fn secured(&self) -> bool {
        let mut held = self.held.subscribe();
        tokio::select! {
            biased;
            () = self.failover_is(false) => false,
            _ = held.wait_for(|held| *held) => true,
        }
    }

    async fn failover_is(&self, wanted: bool) {
        if self.orders.clone().wait_for(|order| order.failover == wanted).await.is_err() {
            pending().await
        }
    }
}
