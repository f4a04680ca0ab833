//! The process that kills `failover` VMs when their lease ends.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use coppice_worker::reconciler::{Fence, PlacementId};

use super::{Host, SimulatedBackend};
use crate::{
    history::{CoveragePoint, cover, note},
    plant::PlantedBug,
};

#[derive(Default)]
pub struct State {
    now: Duration,
    until: Duration,
    /// Whether each registered placement has been killed.
    held: BTreeMap<String, bool>,
}

impl State {
    pub fn reboot(&mut self) {
        *self = Self { now: self.now, ..Self::default() };
    }

    pub fn placements(&self) -> impl Iterator<Item = &String> {
        self.held.keys()
    }

    pub fn has_killed(&self, placement: &str) -> bool {
        self.held.get(placement) == Some(&true)
    }
}

impl Host {
    pub(super) fn advance_fence(&mut self, now: Duration) {
        self.fence.now = now;
        if now < self.fence.until || PlantedBug::HarmlessFence.is_planted() {
            return;
        }
        for (placement, killed) in &mut self.fence.held {
            *killed = true;
            if self.dirs.get_mut(placement).and_then(|dir| dir.vm.take()).is_some() {
                note!("the fence kills {placement}");
                cover(CoveragePoint::VmFenced);
            }
        }
    }
}

#[tonic::async_trait]
impl Fence for SimulatedBackend {
    fn now(&self) -> Duration {
        self.host(|host| host.fence.now)
    }

    async fn extend(&self, until: Duration) -> Result<()> {
        self.host(|host| host.fence.until = until.max(host.fence.until));
        Ok(())
    }

    async fn register(&self, placement: &PlacementId) -> Result<()> {
        self.host(|host| {
            host.fence.held.entry(placement.to_string()).or_default();
            host.advance_fence(host.fence.now);
        });
        Ok(())
    }

    async fn unregister(&self, placement: &PlacementId) -> Result<()> {
        self.host(|host| host.fence.held.remove(placement.as_str()));
        Ok(())
    }

    async fn has_killed(&self, placement: &PlacementId) -> bool {
        self.host(|host| host.fence.has_killed(placement.as_str()))
    }
}
