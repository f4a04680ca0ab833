//! Keeps a placement registered with the fence for as long as its assignment says `failover`.

use std::{convert::Infallible, future::pending};

use coppice_proto::cluster::Assignment;
use tokio::{sync::watch, time::sleep};

use super::RETRY_INTERVAL;
use crate::{placement::PlacementId, reconciler::context::Context};

pub struct FenceRegistration {
    assignments: watch::Receiver<Assignment>,
    held: watch::Sender<bool>,
}

impl FenceRegistration {
    pub fn new(assignments: watch::Receiver<Assignment>) -> Self {
        Self { assignments, held: watch::Sender::default() }
    }

    pub async fn follow(&self, context: &Context) -> Infallible {
        let placement = PlacementId::of(&self.assignments.borrow());
        loop {
            let failover = self.assignments.borrow().failover;
            let outcome = if failover {
                // Without a lease the fence would kill it at once.
                tokio::select! {
                    biased;
                    () = self.failover_is(false) => continue,
                    () = context.lease.wait_until_valid() => context.fence.register(&placement).await,
                }
            } else {
                // An earlier process may have registered it.
                self.held.send_replace(false);
                context.fence.unregister(&placement).await
            };
            match outcome {
                Ok(()) => {
                    self.held.send_replace(failover);
                    self.failover_is(!failover).await;
                }
                Err(error) => {
                    tracing::warn!("updating its registration with the fence: {error:#}");
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    /// Waits until the placement is registered or no longer needs to be. Returns whether it is
    /// registered.
    pub async fn wait_until_registered(&self) -> bool {
        let mut held = self.held.subscribe();
        tokio::select! {
            biased;
            () = self.failover_is(false) => false,
            _ = held.wait_for(|held| *held) => true,
        }
    }

    async fn failover_is(&self, wanted: bool) {
        if self
            .assignments
            .clone()
            .wait_for(|assignment| assignment.failover == wanted)
            .await
            .is_err()
        {
            pending().await
        }
    }
}
