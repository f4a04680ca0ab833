//! Since when each sandbox on a worker has been idle. Only its worker can tell, and it changes too
//! often for the Raft log, so the leader keeps it in memory. Workers repeat it to a new leader.

use std::collections::HashMap;

use coppice_proto::cluster::Route;
use parking_lot::Mutex;

use crate::{ledger::Ledger, raft::now_ms, stored::Sandbox};

/// The entries of placements that have ended are dropped once the table has doubled, and has at
/// least this many.
const MIN_ENTRIES_TO_PRUNE: usize = 1024;

#[derive(Default)]
pub struct IdleTimes {
    /// Never held while waiting for the ledger's lock.
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// By the sandbox's id.
    entries: HashMap<String, IdlePlacement>,
    len_after_pruning: usize,
}

struct IdlePlacement {
    epoch: u64,
    since_ms: u64,
}

impl IdleTimes {
    /// Records a worker's report on a sandbox that it hosts. `None` means that it is in use again.
    pub fn note(&self, ledger: &Ledger, sandbox: &Sandbox, idle_ms: Option<u64>) {
        let Table { entries, len_after_pruning } = &mut *self.table.lock();
        let Some(idle_ms) = idle_ms else {
            entries.remove(&sandbox.id);
            return;
        };
        if entries.len() >= MIN_ENTRIES_TO_PRUNE.max(2 * *len_after_pruning) {
            entries.retain(|id, idle| {
                let sandbox = ledger.sandboxes.get(id);
                sandbox.is_some_and(|it| it.epoch == idle.epoch && it.placement().is_some())
            });
            *len_after_pruning = entries.len();
        }
        let since_ms = now_ms().saturating_sub(idle_ms).max(sandbox.created_ms);
        entries.insert(sandbox.id.clone(), IdlePlacement { epoch: sandbox.epoch, since_ms });
    }

    /// Adds the idle time to the route of a sandbox that is on a worker.
    pub fn add_to(&self, mut route: Route) -> Route {
        if let Some(sandbox) = route.sandbox.as_mut().filter(|it| it.worker.is_some()) {
            let table = self.table.lock();
            let idle = table.entries.get(&sandbox.id).filter(|idle| idle.epoch == route.epoch);
            sandbox.idle_since_unix_ms = idle.map(|idle| idle.since_ms);
        }
        route
    }
}
