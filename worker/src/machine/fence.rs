//! The fence daemon as the reconciler sees it.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use crate::{
    daemon::fence::{FenceKeeper, boot_time},
    reconciler::{Fence, PlacementId},
};

#[async_trait]
impl Fence for FenceKeeper {
    fn now(&self) -> Duration {
        boot_time()
    }

    async fn extend(&self, until: Duration) -> Result<()> {
        self.extend(until).await
    }

    async fn hold(&self, placement: &PlacementId) -> Result<()> {
        self.hold(placement.as_str()).await
    }

    async fn let_go(&self, placement: &PlacementId) -> Result<()> {
        self.let_go(placement.as_str()).await
    }

    async fn has_killed(&self, placement: &PlacementId) -> bool {
        self.has_killed(placement.as_str()).await
    }
}
