//! Chooses a worker for a sandbox. It ranks the preferred workers (those with a pooled VM, cached
//! chunks or the current placement) and a small sample of the others.
//!
//! The sample moves round-robin through the fleet. A placement therefore costs the same in any
//! fleet that has capacity, and concurrent placements look at different workers.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Included, Unbounded},
};

use coppice_proto::{
    Code, Error, Result,
    cluster::{Class, Images, Size, WorkerInfo},
};

use super::{
    Fleet,
    capacity::{CapacityTracker, WorkerCapacity},
    presence::Liveness,
};
use crate::{
    ledger::{Host, Ledger, Load, UnfitReason},
    stored::{Placement, Sandbox, Settings, worker::AdminState},
};

const SAMPLE_SIZE: usize = 8;
/// Scores are in thousandths of a worker's capacity. Cached chunks are worth a quarter of a worker,
/// which is less than a queue of three starts costs.
const CACHE_BONUS: i64 = 250;
const START_PENALTY: i64 = 100;

pub struct Requirements<'a> {
    pub size: Size,
    /// The class of the memory to restore. `None` for a boot.
    pub class: Option<Class>,
    pub labels: &'a BTreeMap<String, String>,
    /// The placement that the new one replaces.
    pub leaving: Option<&'a Placement>,
    /// The warm pool whose VMs could serve this start.
    pub pool: Option<String>,
    /// The worker that probably has the chunks cached.
    pub cached_on: Option<&'a str>,
    /// The worker whose standby VM could serve this start.
    pub standby_on: Option<&'a str>,
    /// A worker to use only as a last resort.
    pub avoid: Option<&'a str>,
    /// A worker that is allowed even if it is cordoned.
    pub home: Option<&'a str>,
    /// A worker that must not be chosen.
    pub excluded: Option<&'a str>,
    /// The sandbox is new, so it may go to a disconnected worker: the start can be abandoned
    /// safely.
    pub is_new: bool,
    /// The worker must have ample memory free. This keeps a sandbox that was evicted for memory
    /// from bringing the same pressure straight back.
    pub headroom: bool,
    /// This is a build from a list of steps, which release 0043ee2 cannot run.
    pub builds_from_steps: bool,
    /// The sandbox has a timeline, which that release cannot record.
    pub records_steps: bool,
    /// The sandbox mounts volumes, or its memory did. That release knows of none.
    pub mounts_volumes: bool,
}

/// How suitable a worker is. Fields are compared in order, so each outweighs all that follow it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    stays: bool,
    liveness: Liveness,
    not_avoided: bool,
    serving: bool,
    /// The worker has capacity after the pending reservations, and by its own measurements.
    has_capacity: bool,
    /// It has a pooled or a standby VM for the start.
    has_vm: bool,
    score: i64,
}

/// Places sandboxes one after another, counting each against the capacity left for the next.
pub struct Placer<'a> {
    pub ledger: &'a Ledger,
    fleet: &'a Fleet,
    taken: BTreeMap<&'a str, Load>,
}

impl<'a> Placer<'a> {
    pub(super) fn new(fleet: &'a Fleet, ledger: &'a Ledger) -> Self {
        fleet.capacity.lock().drop_committed_claims(ledger);
        Self { ledger, fleet, taken: BTreeMap::new() }
    }

    /// Fails with `Unavailable` if the best worker is disconnected. The caller should retry, since
    /// the worker will soon reconnect or become unreachable.
    pub fn place(&mut self, requirements: &Requirements) -> Result<&'a WorkerInfo> {
        coppice_telemetry::Phase::Place.during(|| self.choose(requirements))
    }

    fn choose(&mut self, requirements: &Requirements) -> Result<&'a WorkerInfo> {
        let (hosts, mut capacity) = (&self.ledger.hosts, self.fleet.capacity.lock());
        let (mut best, mut nearest) = (None::<(Rank, &Host)>, None::<(UnfitReason, &Host)>);
        // Returns whether the worker counts towards the sample, which needs it connected and with
        // capacity.
        let mut consider = |host: &'a Host| match self.rank(requirements, host, &capacity) {
            Ok(rank) => {
                best = best.filter(|(best, _)| *best >= rank).or(Some((rank, host)));
                rank.liveness == Liveness::Connected && rank.has_capacity
            }
            Err(unfit) => {
                nearest = nearest.filter(|(nearest, _)| *nearest >= unfit).or(Some((unfit, host)));
                false
            }
        };

        let cursor = capacity.cursor.as_str();
        let ring = [(Excluded(cursor), Unbounded), (Unbounded, Included(cursor))];
        let ready =
            requirements.pool.as_ref().and_then(|pool| capacity.with_ready(pool)).into_iter();
        let ready =
            ready.flat_map(|it| ring.into_iter().flat_map(|range| it.range::<str, _>(range)));
        let preferred = ready
            .map(String::as_str)
            .take(SAMPLE_SIZE)
            .chain(requirements.cached_on)
            .chain(requirements.home());
        preferred.filter_map(|name| hosts.get(name)).for_each(|host| _ = consider(host));
        let others = ring.into_iter().flat_map(|range| hosts.range::<str, _>(range));
        let sample = others
            .filter(|(_, host)| host.worker.admin_state() != AdminState::Lost && consider(host));
        if let Some((last, _)) = sample.take(SAMPLE_SIZE).last() {
            capacity.cursor.clone_from(last);
        }

        let (rank, host) = best.ok_or_else(|| requirements.refusal(nearest))?;
        let info = &host.worker.info;
        if rank.liveness == Liveness::Unreachable {
            let message = format!("worker {} is unreachable, and no other has room", info.name);
            return Err(Code::WorkerUnreachable.because(message));
        }
        if rank.liveness == Liveness::Disconnected && !requirements.is_new {
            return Err(Code::Unavailable.because(format!("worker {} is away", info.name)));
        }
        if requirements.headroom {
            capacity
                .change(&info.name, |usage| usage.note_used(requirements.size.memory_mib.into()));
        }
        self.reserve(&info.name, requirements.size);
        Ok(info)
    }

    /// Counts a VM that is not in the ledger against the worker's capacity.
    pub fn reserve(&mut self, worker: &'a str, size: Size) {
        let taken = self.taken.entry(worker).or_default();
        *taken = *taken + Load::starting(size);
    }

    fn rank(
        &self,
        requirements: &Requirements,
        host: &Host,
        capacity: &CapacityTracker,
    ) -> Result<Rank, UnfitReason> {
        let (info, size) = (&host.worker.info, requirements.size);
        let is = |worker: Option<&str>| worker == Some(&info.name);
        if !requirements.labels.iter().all(|(key, value)| info.labels.get(key) == Some(value)) {
            return Err(UnfitReason::Labels);
        }
        if (requirements.builds_from_steps && !info.builds_from_steps)
            || (requirements.records_steps && !info.records_steps)
            || (requirements.mounts_volumes && !info.mounts_volumes)
        {
            return Err(UnfitReason::NotUpgraded);
        }
        let taken = self.taken.get(&*info.name).copied().unwrap_or_default();
        let load = host.load_without(requirements.leaving) + taken;
        let open = host.is_open(requirements.home()) && !is(requirements.excluded);
        match admits(load, info, size, requirements.class.as_ref()) {
            Ok(()) | Err(UnfitReason::Full) if !open => return Err(UnfitReason::Cordoned),
            fit => fit?,
        }

        let usage = capacity.of(&info.name);
        let stays = is(requirements.leaving.map(|it| &*it.worker));
        let (memory_mib, free_mib) =
            (u64::from(size.memory_mib), usage.and_then(WorkerCapacity::free_memory_mib));
        if usage.is_some_and(WorkerCapacity::is_shutting_down) {
            return Err(UnfitReason::ShuttingDown);
        }
        let min_free_mib = usage.map_or(0, |usage| match requirements.headroom {
            true => usage.ample_memory_mib(memory_mib),
            false => usage.reserved_memory_mib(),
        });
        let exhausted = free_mib.map_or(requirements.headroom, |free| free < min_free_mib)
            || usage.and_then(WorkerCapacity::free_disk_mib).is_some_and(|free| free < memory_mib);
        if exhausted && !stays {
            return Err(UnfitReason::Full);
        }
        let load = load + usage.map(|usage| usage.reserved).unwrap_or_default();
        let ready = requirements.pool.as_ref().and_then(|pool| capacity.with_ready(pool));
        let queue = START_PENALTY * load.starts.cast_signed();
        Ok(Rank {
            stays,
            liveness: self.fleet.presence.liveness(&info.name),
            not_avoided: !is(requirements.avoid),
            serving: host.worker.admin_state() == AdminState::Serving,
            has_capacity: admits(load, info, size, None).is_ok()
                && free_mib.is_none_or(|free| free >= memory_mib),
            has_vm: ready.is_some_and(|workers| workers.contains(&info.name))
                || is(requirements.standby_on),
            score: free_share(load, info) + CACHE_BONUS * i64::from(is(requirements.cached_on))
                - queue,
        })
    }
}

/// Besides its disk, a VM needs space for its changed memory while that is uploaded.
pub fn reserved_disk_mib(load: Load) -> u64 {
    load.disk_mib + load.memory_mib
}

/// Whether a sandbox fits. This is stricter than the ledger's rule, which cannot change because old
/// logs rely on it.
pub fn admits(
    load: Load,
    worker: &WorkerInfo,
    size: Size,
    class: Option<&Class>,
) -> Result<(), UnfitReason> {
    load.admits(worker, size, class)?;
    let fits = reserved_disk_mib(load + Load::starting(size)) <= worker.disk_mib;
    fits.then_some(()).ok_or(UnfitReason::Full)
}

/// The free share of the worker's scarcest resource, in thousandths.
fn free_share(load: Load, worker: &WorkerInfo) -> i64 {
    let used = [
        (load.vcpus, worker.vcpus),
        (load.memory_mib, worker.memory_mib),
        (reserved_disk_mib(load), worker.disk_mib),
    ];
    let shares = used.into_iter().filter_map(|(used, offered)| (used * 1000).checked_div(offered));
    1000 - shares.max().unwrap_or_default().cast_signed()
}

impl<'a> Requirements<'a> {
    pub fn new(size: Size, class: Option<Class>, settings: &'a Settings) -> Self {
        let (labels, leaving, pool) = (&settings.worker_labels, None, None);
        Self {
            size,
            class,
            labels,
            leaving,
            pool,
            cached_on: None,
            standby_on: None,
            avoid: None,
            home: None,
            excluded: None,
            is_new: false,
            headroom: false,
            builds_from_steps: false,
            records_steps: settings.lifetime.timeline.is_some(),
            mounts_volumes: !settings.mounts.is_empty(),
        }
    }

    /// The requirements of an existing sandbox's next placement.
    pub fn of(sandbox: &'a Sandbox, size: Size, class: Option<Class>) -> Self {
        let (leaving, cached_on) = (sandbox.placement(), sandbox.last_worker.as_deref());
        Self { leaving, cached_on, ..Self::new(size, class, &sandbox.settings) }
            .restoring(&sandbox.head)
    }

    /// Adds what these images need of a worker, if their memory is to be restored.
    pub fn restoring(mut self, images: &Images) -> Self {
        self.mounts_volumes |= self.class.is_some() && !images.saved_mounts().is_empty();
        self
    }

    fn home(&self) -> Option<&'a str> {
        self.home.or(self.leaving.map(|leaving| &*leaving.worker))
    }

    /// Builds the error from the worker that came closest to fitting.
    fn refusal(&self, nearest: Option<(UnfitReason, &Host)>) -> Error {
        let Some((unfit, Host { worker, load })) = nearest else {
            return Code::NoCapacity.because("no worker has joined the cluster yet");
        };
        let (info, name) = (&worker.info, &worker.info.name);
        let Size { vcpus, memory_mib, disk_mib } = self.size;
        let wanted = format!("vcpus {vcpus}, memory_mib {memory_mib} and disk_mib {disk_mib}");
        match unfit {
            UnfitReason::Labels => Code::NoCompatibleWorker
                .because(format!("no worker has all of the worker_labels {:?}", self.labels)),
            UnfitReason::Class => Code::NoCompatibleWorker.because(format!(
                "no worker can restore memory of class {}; use disk_only to boot the disk afresh",
                self.class.clone().unwrap_or_default()
            )),
            UnfitReason::TooLarge => {
                let Size { vcpus, memory_mib, disk_mib } = info.largest.unwrap_or_default();
                Code::NoCompatibleWorker.because(format!(
                    "no worker takes a sandbox with {wanted}; the limits of {name} are vcpus \
                     {vcpus}, memory_mib {memory_mib} and disk_mib {disk_mib}"
                ))
            }
            UnfitReason::NotUpgraded => Code::NoCapacity.because(format!(
                "{} needs an upgraded worker; try again once there is one",
                match (self.mounts_volumes, self.records_steps) {
                    (true, _) => "a sandbox with volumes",
                    (_, true) => "a sandbox with a timeline",
                    _ => "this build",
                }
            )),
            UnfitReason::Cordoned => Code::NoCapacity.because(format!(
                "only cordoned workers, such as {name}, suit this sandbox; uncordon or add one"
            )),
            UnfitReason::ShuttingDown => Code::NoCapacity
                .because(format!("the only workers that suit, such as {name}, are shutting down")),
            UnfitReason::Full => {
                let short_of = if info.vcpus > 0 && load.vcpus + u64::from(vcpus) > info.vcpus {
                    "vCPUs"
                } else if load.memory_mib + u64::from(memory_mib) > info.memory_mib {
                    "memory"
                } else if admits(*load, info, self.size, None).is_err() {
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
