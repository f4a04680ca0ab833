//! Choosing a worker: the best of those with a claim on the sandbox, and of a few others.
//!
//! The few are the next in a circle of all workers, so a choice costs the same in any fleet that
//! has room, and choices made together look at different workers.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Included, Unbounded},
};

use coppice_proto::{
    Code, Error, Result,
    cluster::{Class, Hello, Size},
};

use super::{
    Fleet,
    presence::Standing,
    rooms::{Room, Rooms},
};
use crate::{
    ledger::{Host, Ledger, Load, Misfit},
    stored::{Placement, Sandbox, Settings, worker::Duty},
};

const SAMPLE: usize = 8;
/// Scores are in thousandths of a worker. Cached chunks are worth a quarter of one, but not a queue
/// of three starts.
const NEAR_BONUS: i64 = 250;
const START_PENALTY: i64 = 100;

pub struct Need<'a> {
    pub size: Size,
    /// Of the memory to be restored. A boot has none.
    pub class: Option<Class>,
    pub labels: &'a BTreeMap<String, String>,
    /// The placement that the new one replaces.
    pub leaving: Option<&'a Placement>,
    /// The pool whose VMs would serve.
    pub pool: Option<String>,
    /// The worker that last had the chunks.
    pub near: Option<&'a str>,
    /// One that will do as a last resort.
    pub avoid: Option<&'a str>,
    /// One that will do although it is cordoned.
    pub home: Option<&'a str>,
    /// One that will not do, cordoned or not.
    pub closed: Option<&'a str>,
    /// The sandbox is new, so a start that nobody hears can be given up.
    pub fresh: bool,
    /// The worker must have ample memory free. This keeps a sandbox that was evicted for memory
    /// from bringing the same pressure straight back.
    pub headroom: bool,
}

/// How well a worker suits. Each field outweighs all that follow it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    stays: bool,
    standing: Standing,
    trusted: bool,
    serving: bool,
    /// It has room even after the commands on their way, and by its own measure.
    roomy: bool,
    pooled: bool,
    score: i64,
}

/// Places sandboxes one after another, each taking room from the next.
pub struct Placer<'a> {
    pub ledger: &'a Ledger,
    fleet: &'a Fleet,
    taken: BTreeMap<&'a str, Load>,
}

impl<'a> Placer<'a> {
    pub(super) fn new(fleet: &'a Fleet, ledger: &'a Ledger) -> Self {
        fleet.rooms.lock().settle(ledger);
        Self { ledger, fleet, taken: BTreeMap::new() }
    }

    /// `Unavailable` means that the best worker is away, and will soon be back or be silent.
    pub fn place(&mut self, need: &Need) -> Result<&'a Hello> {
        coppice_telemetry::Phase::Place.during(|| self.choose(need))
    }

    fn choose(&mut self, need: &Need) -> Result<&'a Hello> {
        let (hosts, mut rooms) = (&self.ledger.hosts, self.fleet.rooms.lock());
        let (mut best, mut nearest) = (None::<(Rank, &Host)>, None::<(Misfit, &Host)>);
        // Says whether the worker is as good a find as a further search could hope for.
        let mut consider = |host: &'a Host| match self.rank(need, host, &rooms) {
            Ok(rank) => {
                best = best.filter(|(best, _)| *best >= rank).or(Some((rank, host)));
                rank.standing == Standing::Attending && rank.roomy
            }
            Err(misfit) => {
                nearest =
                    nearest.filter(|(nearest, _)| *nearest >= misfit).or(Some((misfit, host)));
                false
            }
        };

        let cursor = rooms.cursor.as_str();
        let circle = [(Excluded(cursor), Unbounded), (Unbounded, Included(cursor))];
        let ready = need.pool.as_ref().and_then(|pool| rooms.with_ready(pool)).into_iter();
        let ready = ready.flat_map(|it| circle.into_iter().flat_map(|arc| it.range::<str, _>(arc)));
        let claimants = ready.map(String::as_str).take(SAMPLE).chain(need.near).chain(need.home());
        claimants.filter_map(|name| hosts.get(name)).for_each(|host| _ = consider(host));
        let others = circle.into_iter().flat_map(|arc| hosts.range::<str, _>(arc));
        let sample = others.filter(|(_, host)| host.worker.duty() != Duty::Lost && consider(host));
        if let Some((last, _)) = sample.take(SAMPLE).last() {
            rooms.cursor.clone_from(last);
        }

        let (rank, host) = best.ok_or_else(|| need.refusal(nearest))?;
        let hello = &host.worker.hello;
        if rank.standing == Standing::Silent {
            let message = format!("worker {} is unreachable, and no other has room", hello.name);
            return Err(Code::WorkerUnreachable.because(message));
        }
        if rank.standing == Standing::Away && !need.fresh {
            return Err(Code::Unavailable.because(format!("worker {} is away", hello.name)));
        }
        if need.headroom {
            rooms.change(&hello.name, |room| room.note_used(need.size.memory_mib.into()));
        }
        self.reserve(&hello.name, need.size);
        Ok(hello)
    }

    /// Counts a VM that the ledger knows nothing of.
    pub fn reserve(&mut self, worker: &'a str, size: Size) {
        let taken = self.taken.entry(worker).or_default();
        *taken = *taken + Load::starting(size);
    }

    fn rank(&self, need: &Need, host: &Host, rooms: &Rooms) -> Result<Rank, Misfit> {
        let (hello, size) = (&host.worker.hello, need.size);
        let is = |worker: Option<&str>| worker == Some(&hello.name);
        if !need.labels.iter().all(|(key, value)| hello.labels.get(key) == Some(value)) {
            return Err(Misfit::Labels);
        }
        let taken = self.taken.get(&*hello.name).copied().unwrap_or_default();
        let load = host.load_without(need.leaving) + taken;
        let open = host.is_open(need.home()) && !is(need.closed);
        match admits(load, hello, size, need.class.as_ref()) {
            Ok(()) | Err(Misfit::Full) if !open => return Err(Misfit::Cordoned),
            fit => fit?,
        }

        let room = rooms.of(&hello.name);
        let stays = is(need.leaving.map(|it| &*it.worker));
        let (memory_mib, free_mib) =
            (u64::from(size.memory_mib), room.and_then(Room::free_memory_mib));
        if room.is_some_and(Room::is_shutting_down) {
            return Err(Misfit::ShuttingDown);
        }
        let least_mib = room.map_or(0, |room| match need.headroom {
            true => room.ample_memory_mib(memory_mib),
            false => room.reserved_memory_mib(),
        });
        let exhausted = free_mib.map_or(need.headroom, |free| free < least_mib)
            || room.and_then(Room::free_disk_mib).is_some_and(|free| free < memory_mib);
        if exhausted && !stays {
            return Err(Misfit::Full);
        }
        let load = load + room.map(|room| room.held).unwrap_or_default();
        let ready = need.pool.as_ref().and_then(|pool| rooms.with_ready(pool));
        let queue = START_PENALTY * load.starts.cast_signed();
        Ok(Rank {
            stays,
            standing: self.fleet.presence.standing(&hello.name),
            trusted: !is(need.avoid),
            serving: host.worker.duty() == Duty::Serving,
            roomy: admits(load, hello, size, None).is_ok()
                && free_mib.is_none_or(|free| free >= memory_mib),
            pooled: ready.is_some_and(|workers| workers.contains(&hello.name)),
            score: free_share(load, hello) + NEAR_BONUS * i64::from(is(need.near)) - queue,
        })
    }
}

/// Besides its disk, a VM needs room for its changed memory while that is uploaded.
pub fn reserved_disk_mib(load: Load) -> u64 {
    load.disk_mib + load.memory_mib
}

/// Stricter than the ledger, whose rule old logs rely on.
pub fn admits(load: Load, worker: &Hello, size: Size, class: Option<&Class>) -> Result<(), Misfit> {
    load.admits(worker, size, class)?;
    let fits = reserved_disk_mib(load + Load::starting(size)) <= worker.disk_mib;
    fits.then_some(()).ok_or(Misfit::Full)
}

/// The thousandths that are free of whatever a worker is shortest of.
fn free_share(load: Load, worker: &Hello) -> i64 {
    let used = [
        (load.vcpus, worker.vcpus),
        (load.memory_mib, worker.memory_mib),
        (reserved_disk_mib(load), worker.disk_mib),
    ];
    let shares = used.into_iter().filter_map(|(used, offered)| (used * 1000).checked_div(offered));
    1000 - shares.max().unwrap_or_default().cast_signed()
}

impl<'a> Need<'a> {
    pub fn new(size: Size, class: Option<Class>, settings: &'a Settings) -> Self {
        let (labels, leaving, pool) = (&settings.worker_labels, None, None);
        Self {
            size,
            class,
            labels,
            leaving,
            pool,
            near: None,
            avoid: None,
            home: None,
            closed: None,
            fresh: false,
            headroom: false,
        }
    }

    /// For a sandbox's next placement.
    pub fn of(sandbox: &'a Sandbox, size: Size, class: Option<Class>) -> Self {
        let (leaving, near) = (sandbox.placement(), sandbox.last_worker.as_deref());
        Self { leaving, near, ..Self::new(size, class, &sandbox.settings) }
    }

    fn home(&self) -> Option<&'a str> {
        self.home.or(self.leaving.map(|leaving| &*leaving.worker))
    }

    /// Explains by the worker that came nearest.
    fn refusal(&self, nearest: Option<(Misfit, &Host)>) -> Error {
        let Some((misfit, Host { worker, load })) = nearest else {
            return Code::NoCapacity.because("no worker has joined the cluster yet");
        };
        let (hello, name) = (&worker.hello, &worker.hello.name);
        let Size { vcpus, memory_mib, disk_mib } = self.size;
        let wanted = format!("vcpus {vcpus}, memory_mib {memory_mib} and disk_mib {disk_mib}");
        match misfit {
            Misfit::Labels => Code::NoCompatibleWorker
                .because(format!("no worker has all of the worker_labels {:?}", self.labels)),
            Misfit::Class => Code::NoCompatibleWorker.because(format!(
                "no worker can restore memory of class {}; use disk_only to boot the disk afresh",
                self.class.clone().unwrap_or_default()
            )),
            Misfit::TooLarge => {
                let Size { vcpus, memory_mib, disk_mib } = hello.largest.unwrap_or_default();
                Code::NoCompatibleWorker.because(format!(
                    "no worker takes a sandbox with {wanted}; the limits of {name} are vcpus \
                     {vcpus}, memory_mib {memory_mib} and disk_mib {disk_mib}"
                ))
            }
            Misfit::Cordoned => Code::NoCapacity.because(format!(
                "only cordoned workers, such as {name}, suit this sandbox; uncordon or add one"
            )),
            Misfit::ShuttingDown => Code::NoCapacity
                .because(format!("the only workers that suit, such as {name}, are shutting down")),
            Misfit::Full => {
                let short_of = if hello.vcpus > 0 && load.vcpus + u64::from(vcpus) > hello.vcpus {
                    "vCPUs"
                } else if load.memory_mib + u64::from(memory_mib) > hello.memory_mib {
                    "memory"
                } else if admits(*load, hello, self.size, None).is_err() {
                    "disk"
                } else {
                    "memory or disk"
                };
                Code::NoCapacity.because(format!(
                    "no worker has room for a sandbox with {wanted}: {name} is short of \
                     {short_of}; delete or suspend other sandboxes"
                ))
            }
        }
    }
}
