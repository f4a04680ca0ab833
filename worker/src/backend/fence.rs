//! The fence daemon as the reconciler sees it.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use crate::{
    daemon::fence::{FenceSupervisor, boot_time},
    reconciler::{Fence, PlacementId},
};

#[async_trait]
impl Fence for FenceSupervisor {
    fn now(&self) -> Duration {
        boot_time()
    }

    async fn extend(&self, until: Duration) -> Result<()> {
        self.extend(until).await
    }

    async fn register(&self, placement: &PlacementId) -> Result<()> {
        self.register(placement).await
    }

    async fn unregister(&self, placement: &PlacementId) -> Result<()> {
        self.unregister(placement).await
    }

    async fn has_killed(&self, placement: &PlacementId) -> bool {
        self.has_killed(placement).await
    }
}
