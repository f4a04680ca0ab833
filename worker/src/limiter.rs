//! Limits how much of one kind of work runs at once, and gives no tenant more than half of that.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

pub struct TenantLimiter {
    share: usize,
    all: Arc<Semaphore>,
    by_tenant: Mutex<HashMap<String, Weak<Semaphore>>>,
}

pub type Permit = [OwnedSemaphorePermit; 2];

impl TenantLimiter {
    /// `share` is the limit for one tenant.
    pub fn new(share: usize) -> Self {
        Self { share, all: Arc::new(Semaphore::new(2 * share)), by_tenant: Mutex::default() }
    }

    pub async fn acquire(&self, tenant: &str) -> Result<Permit, AcquireError> {
        Ok([self.of(tenant).acquire_owned().await?, self.all.clone().acquire_owned().await?])
    }

    pub fn would_wait(&self, tenant: &str) -> bool {
        self.available() == 0 || self.of(tenant).available_permits() == 0
    }

    pub fn available(&self) -> usize {
        self.all.available_permits()
    }

    pub fn in_use(&self) -> usize {
        2 * self.share - self.available()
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
        let limiter = TenantLimiter::new(1);
        let first = limiter.acquire("a").await.unwrap();
        assert_eq!(["a", "b"].map(|it| limiter.would_wait(it)), [true, false]);
        let _second = limiter.acquire("b").await.unwrap();
        assert!(limiter.would_wait("c"));
        drop(first);
        assert_eq!(["a", "b", "c"].map(|it| limiter.would_wait(it)), [false, true, false]);
    }
}
