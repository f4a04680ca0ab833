//! Limits concurrent builds. Only a few run on a worker at once, and no tenant gets more than half
//! of those.

use std::{
    collections::HashMap,
    num::NonZero,
    sync::{Arc, Weak},
    thread::available_parallelism,
};

use parking_lot::Mutex;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

pub struct BuildLimiter {
    share: usize,
    all: Arc<Semaphore>,
    by_tenant: Mutex<HashMap<String, Weak<Semaphore>>>,
}

pub type BuildPermit = [OwnedSemaphorePermit; 2];

impl BuildLimiter {
    pub fn for_this_host() -> Self {
        Self::new((available_parallelism().map_or(1, NonZero::get) / 8).max(2))
    }

    fn new(share: usize) -> Self {
        Self { share, all: Arc::new(Semaphore::new(2 * share)), by_tenant: Mutex::default() }
    }

    pub async fn acquire(&self, tenant: &str) -> Result<BuildPermit, AcquireError> {
        Ok([self.of(tenant).acquire_owned().await?, self.all.clone().acquire_owned().await?])
    }

    pub fn would_wait(&self, tenant: &str) -> bool {
        self.all.available_permits() == 0 || self.of(tenant).available_permits() == 0
    }

    fn of(&self, tenant: &str) -> Arc<Semaphore> {
        let mut by_tenant = self.by_tenant.lock();
        by_tenant.retain(|_, share| share.strong_count() > 0);
        by_tenant.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(self.share));
            by_tenant.insert(tenant.into(), Arc::downgrade(&share));
            share
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_tenant_leaves_room_for_another() {
        let limiter = BuildLimiter::new(1);
        let first = limiter.acquire("a").await.unwrap();
        assert_eq!(["a", "b"].map(|it| limiter.would_wait(it)), [true, false]);
        let _second = limiter.acquire("b").await.unwrap();
        assert!(limiter.would_wait("c"));
        drop(first);
        assert_eq!(["a", "b", "c"].map(|it| limiter.would_wait(it)), [false, true, false]);
    }
}
