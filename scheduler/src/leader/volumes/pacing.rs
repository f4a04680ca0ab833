//! Limits how fast one tenant's mounts commit. Each commit is an entry in the log that all tenants
//! share, and a guest can ask for one with every `fsync`.
//!
//! A commit over the rate waits. Its mount has only one in flight and gathers further changes into
//! the next, so the guest's syncs get slower and none fails.

use std::{collections::HashMap, time::Duration};

use coppice_proto::{Code, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

const COMMITS_PER_SECOND: u32 = 500;
/// A tenant that has been quiet may make this much time's worth of commits at once.
const BURST: Duration = Duration::from_secs(1);
/// A commit that would wait for longer is sent back, and its writer repeats it.
const MAX_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct CommitPacer {
    /// By tenant: when its commits so far would have ended, had they come evenly at the limit.
    spent_until: Mutex<HashMap<String, Instant>>,
}

impl CommitPacer {
    /// Counts a commit that arrives at `now`, and returns how long it must wait.
    pub fn reserve(&self, tenant: String, now: Instant) -> Result<Duration> {
        let mut tenants = self.spent_until.lock();
        let spent_until = tenants.entry(tenant).or_insert(now);
        let after = now.max(*spent_until) + Duration::from_secs(1) / COMMITS_PER_SECOND;
        let wait = after.saturating_duration_since(now + BURST);
        if wait > MAX_WAIT {
            return Err(Code::Unavailable.because(format!(
                "a tenant's mounts may make {COMMITS_PER_SECOND} commits a second, and more are waiting"
            )));
        }
        *spent_until = after;
        Ok(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_over_its_rate_waits_and_delays_no_other() {
        let (pacer, now) = (CommitPacer::default(), Instant::now());
        let waits = Vec::from_iter((0..4000).map_while(|_| pacer.reserve("a".into(), now).ok()));
        assert_eq!(waits.iter().filter(|wait| wait.is_zero()).count(), 500);
        assert_eq!((waits.len(), waits.last()), (3000, Some(&MAX_WAIT)));
        assert_eq!(pacer.reserve("b".into(), now).unwrap(), Duration::ZERO);
        assert_eq!(pacer.reserve("a".into(), now + MAX_WAIT + BURST).unwrap(), Duration::ZERO);
    }
}
