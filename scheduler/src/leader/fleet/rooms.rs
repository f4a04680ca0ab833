//! What the leader knows of each worker's room beyond the ledger: what the worker measured, its
//! pooled VMs, and the starts that are on their way into the log.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::Range,
};

use coppice_proto::cluster::Heartbeat;
use parking_lot::Mutex;

use crate::{
    ledger::{Ledger, Load, pool_key},
    stored::{
        Command, Evacuate, Flavor, Reassign, Relocation, Resume, Rollback, Sandbox, Seat,
        create::Source,
    },
};

/// A host with less memory than this is full, whatever its worker says.
const LEAST_RESERVE_MIB: u64 = 128;

#[derive(Default)]
pub struct Rooms {
    by_worker: BTreeMap<String, Room>,
    /// By pool, the workers that have a VM of it ready.
    ready: BTreeMap<String, BTreeSet<String>>,
    /// The last worker that placement looked at. The next sample begins after it.
    pub cursor: String,
    claims: BTreeMap<u64, Claim>,
    next_claim: u64,
    /// The revision of the ledger that the claims were last compared with.
    settled: u64,
}

#[derive(Default)]
pub struct Room {
    /// Less the pooled VMs that have been spoken for since.
    pub heartbeat: Option<Heartbeat>,
    pub held: Load,
    /// Absent until the pools have been shared out.
    pub shares: Option<Vec<Share>>,
}

/// One worker's part of one pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    pub pool: String,
    pub flavor: Flavor,
    pub stock: String,
    pub count: u32,
}

impl Room {
    /// Each share with how many of its VMs are ready.
    fn stocked(&self) -> impl Iterator<Item = (&Share, u32)> {
        self.shares.iter().flatten().map(|share| {
            let ready = self.heartbeat.as_ref().and_then(|it| it.stocked.get(&share.stock));
            (share, share.count.min(ready.copied().unwrap_or_default()))
        })
    }

    pub fn pooled(&self) -> u64 {
        self.stocked().map(|(_, ready)| u64::from(ready)).sum()
    }

    /// As measured, with what its pooled VMs could give up.
    pub fn free_memory_mib(&self) -> Option<u64> {
        let pooled = self
            .stocked()
            .map(|(it, ready)| u64::from(it.flavor.size.memory_mib) * u64::from(ready));
        Some(self.heartbeat.as_ref()?.free_memory_mib.saturating_add(pooled.sum()))
    }

    /// The free memory below which the worker starts nothing.
    pub fn reserved_memory_mib(&self) -> u64 {
        let reserved = self.heartbeat.as_ref().map_or(0, |it| it.reserved_memory_mib);
        reserved.max(LEAST_RESERVE_MIB)
    }

    /// The free memory at which a sandbox of this size causes no pressure: all of it, above twice
    /// the reserve. For one that is nearly as large as the host, a nearly empty host must do.
    pub fn ample_memory_mib(&self, memory_mib: u64) -> u64 {
        let margin = 2 * self.reserved_memory_mib();
        let hardware = self.heartbeat.as_ref().and_then(|it| it.hardware.as_ref());
        let reachable = hardware.map_or(u64::MAX, |it| it.memory_mib.saturating_sub(margin));
        (margin + memory_mib).min(reachable.max(margin))
    }

    pub fn is_shutting_down(&self) -> bool {
        self.heartbeat.as_ref().is_some_and(|it| it.shutting_down)
    }

    /// This and the next two hold until the worker's next heartbeat.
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

impl Rooms {
    pub fn of(&self, worker: &str) -> Option<&Room> {
        self.by_worker.get(worker)
    }

    pub fn with_ready(&self, pool: &str) -> Option<&BTreeSet<String>> {
        self.ready.get(pool)
    }

    pub fn ready_in(&self, pool: &str) -> u32 {
        let rooms = self.with_ready(pool).into_iter().flatten().filter_map(|it| self.of(it));
        rooms
            .flat_map(Room::stocked)
            .filter(|(it, _)| it.pool == pool)
            .map(|(_, ready)| ready)
            .sum()
    }

    /// The one way in which a room is changed, so that `ready` keeps step.
    pub fn change(&mut self, worker: &str, change: impl FnOnce(&mut Room)) {
        let room = self.by_worker.entry(worker.to_owned()).or_default();
        for share in room.shares.iter().flatten() {
            if self.ready.get_mut(&share.pool).is_some_and(|it| it.remove(worker) && it.is_empty())
            {
                self.ready.remove(&share.pool);
            }
        }
        change(room);
        for (share, _) in room.stocked().filter(|(_, ready)| *ready > 0) {
            self.ready.entry(share.pool.clone()).or_default().insert(worker.to_owned());
        }
    }

    fn speak_for(&mut self, worker: &str, flavor: &Flavor) {
        let pool = pool_key(&flavor.template, flavor.size);
        if self.with_ready(&pool).is_some_and(|workers| workers.contains(worker)) {
            self.change(worker, |Room { shares, heartbeat, .. }| {
                let share = shares.iter().flatten().find(|share| share.pool == pool);
                let ready = share.and_then(|it| heartbeat.as_mut()?.stocked.get_mut(&it.stock));
                ready.into_iter().for_each(|ready| *ready -= 1);
            });
        }
    }
}

/// Room that a command will take, which other plans steer clear of until the ledger shows it taken,
/// or this is dropped. It is no promise: the ledger alone says what fits.
pub struct Hold<'a> {
    rooms: &'a Mutex<Rooms>,
    claims: Range<u64>,
}

/// One sandbox's part of a hold.
struct Claim {
    sandbox: String,
    /// Its epoch at the time, if it existed. The start will change that.
    epoch: Option<u64>,
    worker: String,
    load: Load,
}

impl Rooms {
    /// Ends the claims whose starts are in the ledger, and would otherwise count twice.
    pub fn settle(&mut self, ledger: &Ledger) {
        if mem::replace(&mut self.settled, ledger.header.revision) == ledger.header.revision {
            return;
        }
        let epoch_now = |claim: &Claim| ledger.sandboxes.get(&claim.sandbox).map(|it| it.epoch);
        self.end_claims(0..u64::MAX, |claim| epoch_now(claim) != claim.epoch);
    }

    fn claim(&mut self, claim: Claim) {
        let room = self.by_worker.entry(claim.worker.clone()).or_default();
        room.held = room.held + claim.load;
        self.claims.insert(self.next_claim, claim);
        self.next_claim += 1;
    }

    fn end_claims(&mut self, among: Range<u64>, ends: impl Fn(&Claim) -> bool) {
        for (_, claim) in self.claims.extract_if(among, |_, claim| ends(claim)) {
            let room = self.by_worker.entry(claim.worker).or_default();
            room.held = room.held - claim.load;
        }
    }
}

impl<'a> Hold<'a> {
    pub fn take(rooms: &'a Mutex<Rooms>, ledger: &Ledger, command: &Command) -> Option<Self> {
        let (seats, size, epoch) = match command {
            Command::Create(create) => {
                if let Some(Source::Warm(flavor)) = &create.source {
                    rooms.lock().speak_for(&create.seat.worker, flavor);
                }
                (vec![create.seat.clone()], create.size, None)
            }
            Command::Branch(branch) => {
                (branch.copies.seats.clone(), ledger.sandboxes.get(&branch.sandbox)?.size, None)
            }
            Command::Resume(Resume { sandbox, worker: Some(worker), .. })
            | Command::Rollback(Rollback { sandbox, worker, .. })
            | Command::Reassign(Reassign { sandbox, worker, .. })
            | Command::Evacuate(Evacuate {
                sandbox,
                relocation: Relocation { worker: Some(worker) },
                ..
            }) => {
                let Sandbox { id, size, epoch, .. } = ledger.sandboxes.get(sandbox)?;
                (vec![Seat { sandbox: id, worker: worker.clone() }], size, Some(epoch))
            }
            _ => return None,
        };
        let mut locked = rooms.lock();
        let first = locked.next_claim;
        for Seat { sandbox, worker } in seats {
            locked.claim(Claim { sandbox, epoch, worker, load: Load::starting(size) });
        }
        Some(Self { rooms, claims: first..locked.next_claim })
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.rooms.lock().end_claims(self.claims.clone(), |_| true);
    }
}
