//! The fence daemon as the reconciler sees it.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use crate::{
    daemon::fence::{FenceKeeper, boot_time},
    reconciler::Fence,
};

#[async_trait]
impl Fence for FenceKeeper {
    fn now(&self) -> Duration {
        boot_time()
    }

    async fn extend(&self, until: Duration) -> Result<()> {
        self.extend(until).await
    }

    async fn hold(&self, placement: &str) -> Result<()> {
        self.hold(placement).await
    }

    async fn let_go(&self, placement: &str) -> Result<()> {
        self.let_go(placement).await
    }

    async fn has_killed(&self, placement: &str) -> bool {
        self.has_killed(placement).await
    }
}
