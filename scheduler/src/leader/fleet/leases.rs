//! Tracks when each worker's lease has certainly expired. By then the worker's fence has killed the
//! VMs of its `failover` sandboxes.
//!
//! A worker counts a lease from before it sends its request, and the leader counts from after the
//! request arrives. An earlier leader confirmed its quorum after the request and before this
//! leader's election, so any lease that it granted expires within one lease length of this leader's
//! start.

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::{Code, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Time for the worker's fence to wake up and kill the VMs.
const FENCE_MARGIN: Duration = Duration::from_millis(500);

pub struct Leases {
    leases: Mutex<BTreeMap<String, LeaseState>>,
    length: Duration,
}

#[derive(Clone, Copy)]
enum LeaseState {
    Until(Instant),
    /// A failover is being committed. A lease granted now could keep alive a VM that the failover
    /// replaces.
    Blocked,
}

/// The latest time at which a lease that starts now can expire, if the worker's clock runs 20%
/// slow.
fn latest_expiry(length: Duration) -> Instant {
    Instant::now() + length * 5 / 4 + FENCE_MARGIN
}

impl Leases {
    pub fn new(known: &[String], length: Duration, longest_ever: Duration) -> Self {
        let inherited = LeaseState::Until(latest_expiry(longest_ever.max(length)));
        let leases = known.iter().map(|name| (name.clone(), inherited));
        Self { leases: Mutex::new(leases.collect()), length }
    }

    pub fn extend(&self, worker: &str) -> Result<()> {
        let (mut leases, end) = (self.leases.lock(), latest_expiry(self.length));
        match leases.entry(worker.to_owned()).or_insert(LeaseState::Until(end)) {
            LeaseState::Until(until) => *until = end.max(*until),
            LeaseState::Blocked => {
                let message = format!("the sandboxes of {worker} are being failed over");
                return Err(Code::Unavailable.because(message));
            }
        }
        Ok(())
    }

    /// Blocks the renewal of each expired lease whose worker `has_leased_vms`. Returns all the
    /// workers that are blocked.
    pub fn block_expired(&self, has_leased_vms: impl Fn(&str) -> bool) -> Vec<String> {
        let (mut blocked, now) = (Vec::new(), Instant::now());
        for (worker, state) in self.leases.lock().iter_mut() {
            if matches!(state, LeaseState::Until(until) if *until > now || !has_leased_vms(worker))
            {
                continue;
            }
            *state = LeaseState::Blocked;
            blocked.push(worker.clone());
        }
        blocked
    }

    /// Allows renewals again, once the failover has been applied.
    pub fn release(&self, worker: &str) {
        self.leases.lock().insert(worker.to_owned(), LeaseState::Until(Instant::now()));
    }
}
