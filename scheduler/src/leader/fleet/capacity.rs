//! What the leader knows about each worker's capacity beyond the ledger: the worker's measurements,
//! its pooled VMs, and the starts that are proposed but not yet applied.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::Range,
};

use coppice_proto::cluster::{Hardware, Heartbeat};
use parking_lot::Mutex;

use super::demand::Demand;
use crate::{
    ledger::{Ledger, Load, pool_key},
    stored::{
        Command, Evacuate, Flavor, Reassign, Relocation, Resume, Rollback, Sandbox, Target, Undo,
        UndoOptions, create::Source,
    },
};

/// The least that is assumed for a worker that reports no reserve.
const MIN_RESERVE_MIB: u64 = 128;
/// A snapshot holds about this much of its worker's memory while it uploads.
const SNAPSHOT_MIB: u64 = 64;
/// Even on the smallest host, a move spends most of its time waiting for the bucket.
const MIN_CONCURRENT_MOVES: usize = 4;

#[derive(Default)]
pub struct CapacityTracker {
    by_worker: BTreeMap<String, WorkerCapacity>,
    /// For each pool, the workers that have one of its VMs ready.
    ready: BTreeMap<String, BTreeSet<String>>,
    /// The demand on each pool. The pool manager adds and removes the entries.
    pub demand: BTreeMap<String, Demand>,
    /// The last worker that placement looked at. The next sample begins after it.
    pub cursor: String,
    claims: BTreeMap<u64, Claim>,
    next_claim: u64,
    /// The ledger revision at which the claims were last checked.
    settled: u64,
}

#[derive(Default)]
pub struct WorkerCapacity {
    /// The last heartbeat, minus the pooled VMs that have been taken since.
    pub heartbeat: Option<Heartbeat>,
    pub reserved: Load,
    /// `None` until the pool manager has assigned shares.
    pub shares: Option<Vec<Share>>,
}

/// One worker's part of one pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    pub pool: String,
    pub flavor: Flavor,
    pub spec_id: String,
    pub count: u32,
}

impl WorkerCapacity {
    /// Yields each share, with the number of its VMs that are ready.
    fn ready_shares(&self) -> impl Iterator<Item = (&Share, u32)> {
        self.shares.iter().flatten().map(|share| {
            let ready = self.heartbeat.as_ref().and_then(|it| it.pooled.get(&share.spec_id));
            (share, share.count.min(ready.copied().unwrap_or_default()))
        })
    }

    pub fn pooled(&self) -> u64 {
        self.ready_shares().map(|(_, ready)| u64::from(ready)).sum()
    }

    /// The measured free memory, plus what stopping the pooled VMs would free.
    pub fn free_memory_mib(&self) -> Option<u64> {
        let pooled = self
            .ready_shares()
            .map(|(it, ready)| u64::from(it.flavor.size.memory_mib) * u64::from(ready));
        Some(self.heartbeat.as_ref()?.free_memory_mib.saturating_add(pooled.sum()))
    }

    fn hardware(&self) -> Option<&Hardware> {
        self.heartbeat.as_ref()?.hardware.as_ref()
    }

    /// The free memory below which the worker starts nothing. One that reports no reserve is given
    /// a sixteenth of its memory.
    pub fn reserved_memory_mib(&self) -> u64 {
        match self.heartbeat.as_ref().map_or(0, |it| it.reserved_memory_mib) {
            0 => self.hardware().map_or(0, |it| it.memory_mib / 16).max(MIN_RESERVE_MIB),
            reported => reported,
        }
    }

    /// How many sandboxes the worker can save or restore at once in a drain: one for each CPU, as
    /// far as their snapshots fit in its reserve.
    pub fn concurrent_moves(&self) -> usize {
        let cpus = self.hardware().map_or(0, |it| it.cpus);
        let fit = u32::try_from(self.reserved_memory_mib() / SNAPSHOT_MIB).unwrap_or(u32::MAX);
        (cpus.min(fit) as usize).max(MIN_CONCURRENT_MOVES)
    }

    /// The free memory at which a sandbox of this size causes no pressure: its whole size plus
    /// twice the reserve. For a sandbox nearly as large as the host, a nearly empty host is enough.
    pub fn ample_memory_mib(&self, memory_mib: u64) -> u64 {
        let margin = 2 * self.reserved_memory_mib();
        let reachable = self.hardware().map_or(u64::MAX, |it| it.memory_mib.saturating_sub(margin));
        (margin + memory_mib).min(reachable.max(margin))
    }

    pub fn is_shutting_down(&self) -> bool {
        self.heartbeat.as_ref().is_some_and(|it| it.shutting_down)
    }

    /// This method and the next two patch the last heartbeat, so they last until the next one.
    pub fn note_shutdown(&mut self) {
        self.heartbeat.iter_mut().for_each(|it| it.shutting_down = true);
    }

    pub fn note_full(&mut self) {
        self.note_used(u64::MAX);
    }

    pub fn note_used(&mut self, memory_mib: u64) {
        if let Some(heartbeat) = &mut self.heartbeat {
            heartbeat.free_memory_mib = heartbeat.free_memory_mib.saturating_sub(memory_mib);
        }
    }

    pub fn free_disk_mib(&self) -> Option<u64> {
        Some(self.heartbeat.as_ref()?.free_disk_mib)
    }
}

impl CapacityTracker {
    pub fn of(&self, worker: &str) -> Option<&WorkerCapacity> {
        self.by_worker.get(worker)
    }

    /// How many moves may run at once from `source` to `targets`. A guest is paused during its
    /// move, so more than either side can serve would only lengthen each pause.
    pub fn concurrent_moves<'a>(
        &self,
        source: &str,
        targets: impl Iterator<Item = &'a str>,
    ) -> usize {
        let of =
            |worker| self.of(worker).map_or(MIN_CONCURRENT_MOVES, WorkerCapacity::concurrent_moves);
        let can_receive = targets.map(of).fold(0, usize::saturating_add);
        let can_send = self.of(source).map_or(0, WorkerCapacity::concurrent_moves);
        can_send.min(can_receive).max(MIN_CONCURRENT_MOVES)
    }

    pub fn with_ready(&self, pool: &str) -> Option<&BTreeSet<String>> {
        self.ready.get(pool)
    }

    pub fn ready_in(&self, pool: &str) -> u32 {
        let capacity = self.with_ready(pool).into_iter().flatten().filter_map(|it| self.of(it));
        capacity
            .flat_map(WorkerCapacity::ready_shares)
            .filter(|(it, _)| it.pool == pool)
            .map(|(_, ready)| ready)
            .sum()
    }

    /// Every change to a worker's heartbeat or shares goes through here, to keep `ready` in sync.
    pub fn change(&mut self, worker: &str, change: impl FnOnce(&mut WorkerCapacity)) {
        let usage = self.by_worker.entry(worker.to_owned()).or_default();
        for share in usage.shares.iter().flatten() {
            if self.ready.get_mut(&share.pool).is_some_and(|it| it.remove(worker) && it.is_empty())
            {
                self.ready.remove(&share.pool);
            }
        }
        change(usage);
        for (share, _) in usage.ready_shares().filter(|(_, ready)| *ready > 0) {
            self.ready.entry(share.pool.clone()).or_default().insert(worker.to_owned());
        }
    }

    fn take_pooled_vm(&mut self, worker: &str, flavor: &Flavor) {
        let pool = pool_key(&flavor.template, flavor.size);
        // A create that finds the pool empty is demand too.
        if let Some(demand) = self.demand.get_mut(&pool) {
            demand.note_create();
        }
        if self.with_ready(&pool).is_some_and(|workers| workers.contains(worker)) {
            self.change(worker, |WorkerCapacity { shares, heartbeat, .. }| {
                let share = shares.iter().flatten().find(|share| share.pool == pool);
                let ready = share.and_then(|it| heartbeat.as_mut()?.pooled.get_mut(&it.spec_id));
                ready.into_iter().for_each(|ready| *ready -= 1);
            });
        }
    }
}

/// Capacity that a proposed command will use. Other plans avoid it until the ledger shows the start
/// or this is dropped. It is only a hint, since the ledger decides what fits.
pub struct Reservation<'a> {
    capacity: &'a Mutex<CapacityTracker>,
    claims: Range<u64>,
}

/// One sandbox's part of a reservation.
struct Claim {
    sandbox: String,
    /// The sandbox's epoch when the claim was made, if it existed. Applying the start changes the
    /// epoch.
    epoch: Option<u64>,
    worker: String,
    load: Load,
}

impl CapacityTracker {
    /// Drops the claims whose starts are now in the ledger, so that they are not counted twice.
    pub fn drop_committed_claims(&mut self, ledger: &Ledger) {
        if mem::replace(&mut self.settled, ledger.header.revision) == ledger.header.revision {
            return;
        }
        let epoch_now = |claim: &Claim| ledger.sandboxes.get(&claim.sandbox).map(|it| it.epoch);
        self.end_claims(0..u64::MAX, |claim| epoch_now(claim) != claim.epoch);
    }

    fn claim(&mut self, claim: Claim) {
        let usage = self.by_worker.entry(claim.worker.clone()).or_default();
        usage.reserved = usage.reserved + claim.load;
        self.claims.insert(self.next_claim, claim);
        self.next_claim += 1;
    }

    fn end_claims(&mut self, among: Range<u64>, ends: impl Fn(&Claim) -> bool) {
        for (_, claim) in self.claims.extract_if(among, |_, claim| ends(claim)) {
            let usage = self.by_worker.entry(claim.worker).or_default();
            usage.reserved = usage.reserved - claim.load;
        }
    }
}

impl<'a> Reservation<'a> {
    pub fn take(
        capacity: &'a Mutex<CapacityTracker>,
        ledger: &Ledger,
        command: &Command,
    ) -> Option<Self> {
        let (targets, size, epoch) = match command {
            Command::Create(create) => {
                if let Some(Source::Warm(flavor)) = &create.source {
                    capacity.lock().take_pooled_vm(&create.target.worker, flavor);
                }
                (vec![create.target.clone()], create.size, None)
            }
            Command::Branch(branch) => {
                (branch.copies.targets.clone(), ledger.sandboxes.get(&branch.sandbox)?.size, None)
            }
            Command::BranchSnapshot(branch) => (
                branch.copies.targets.clone(),
                ledger.snapshots.get(&branch.snapshot)?.size(),
                None,
            ),
            Command::Resume(Resume { sandbox, worker: Some(worker), .. })
            | Command::Undo(Undo {
                sandbox,
                options: UndoOptions { worker: Some(worker), .. },
                ..
            })
            | Command::Rollback(Rollback { sandbox, worker, .. })
            | Command::Reassign(Reassign { sandbox, worker, .. })
            | Command::Evacuate(Evacuate {
                sandbox,
                relocation: Relocation { worker: Some(worker) },
                ..
            }) => {
                let Sandbox { id, size, epoch, .. } = ledger.sandboxes.get(sandbox)?;
                (vec![Target { sandbox: id, worker: worker.clone() }], size, Some(epoch))
            }
            _ => return None,
        };
        let mut locked = capacity.lock();
        let first = locked.next_claim;
        for Target { sandbox, worker } in targets {
            locked.claim(Claim { sandbox, epoch, worker, load: Load::starting(size) });
        }
        Some(Self { capacity, claims: first..locked.next_claim })
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.capacity.lock().end_claims(self.claims.clone(), |_| true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Workers that report no reserve, each named for its size.
    fn fleet() -> CapacityTracker {
        let mut fleet = CapacityTracker::default();
        for (name, cpus, memory_gib) in [("small", 2, 1), ("large", 64, 256), ("lean", 64, 16)] {
            let hardware =
                Some(Hardware { cpus, memory_mib: memory_gib << 10, ..Hardware::default() });
            fleet.change(name, |it| {
                it.heartbeat = Some(Heartbeat { hardware, ..Heartbeat::default() })
            });
        }
        fleet
    }

    #[test]
    fn the_reserve_is_the_workers_own_or_else_follows_its_memory() {
        let mut fleet = fleet();
        let reserve = |fleet: &CapacityTracker, name| fleet.of(name).unwrap().reserved_memory_mib();
        assert_eq!([reserve(&fleet, "small"), reserve(&fleet, "large")], [128, 16_384]);
        fleet.change("small", |it| it.heartbeat.as_mut().unwrap().reserved_memory_mib = 100);
        assert_eq!(reserve(&fleet, "small"), 100);
    }

    #[test]
    fn a_drain_goes_as_fast_as_its_slower_side() {
        let moves =
            |source, targets: &[&str]| fleet().concurrent_moves(source, targets.iter().copied());
        assert_eq!(moves("small", &["large"]), 4);
        assert_eq!(moves("large", &["large", "large"]), 64);
        assert_eq!(moves("large", &["small", "small", "unheard"]), 12);
        assert_eq!(moves("lean", &["large"]), 16);
        assert_eq!(moves("large", &[]), 4);
    }
}
