//! Limits how many costly queries run at once, so that no tenant can take all of the turns.

use std::{collections::HashMap, sync::Arc, time::Duration};

use coppice_proto::{Code, Result};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

/// How long a query waits for another to end.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct QueryLimit {
    what: &'static str,
    total: usize,
    running: Semaphore,
    /// Keyed by the tenant that asks.
    tenants: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl QueryLimit {
    /// Allows `total` queries of `what` at once, and half as many of one tenant's.
    pub fn new(what: &'static str, total: usize) -> Self {
        Self { what, total, running: Semaphore::new(total), tenants: Mutex::default() }
    }

    /// Waits briefly for a turn, which lasts until the result is dropped.
    pub async fn admit(&self, tenant: &str) -> Result<impl Send + use<'_>> {
        let (Self { what, total, .. }, share) = (self, self.total / 2);
        let new = || Arc::new(Semaphore::new(share));
        let own = self.tenants.lock().entry(tenant.into()).or_insert_with(new).clone();
        let permits = async { (own.acquire_owned().await, self.running.acquire().await) };
        timeout(QUEUE_TIMEOUT, permits).await.map_err(|_| {
            Code::RateLimited.because(format!(
                "the cluster answers {total} queries of {what} at a time, and {share} of one \
                 tenant's; try again"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_tenant_leaves_turns_for_the_others() {
        let limit = QueryLimit::new("events", 2);
        let first = limit.admit("a").await.unwrap();
        assert!(limit.admit("a").await.is_err());
        let _second = limit.admit("b").await.unwrap();
        assert!(limit.admit("c").await.is_err());
        drop(first);
        assert!(limit.admit("a").await.is_ok());
    }
}
