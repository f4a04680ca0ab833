//! Finds which resource ran out. A refusal names it. Slowness is blamed only on a resource that was
//! seen to be exhausted.

use std::{collections::BTreeMap, fmt};

use coppice_client::Code;
use serde::{Deserialize, Serialize};

use crate::{
    report::{Cause, Environment, Sample, Stage, cause},
    scenario::{Target, operation},
    show::{counted, millis, number, percent, ratio},
};

/// The share of a host's CPU time that counts as busy. Queues grow well before all of it is used.
const BUSY: f64 = 0.85;
/// The share of a host's memory or disk that counts as full.
const FULL: f64 = 0.95;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    /// Null when the evidence does not say.
    pub resource: Option<Resource>,
    pub evidence: Vec<String>,
    /// What could not be looked at.
    pub unseen: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Quota,
    RequestRate,
    OfferedVcpus,
    OfferedMemory,
    OfferedDisk,
    Room,
    HostCpu,
    HostMemory,
    HostDisk,
    Pool,
    Bucket,
    Schedulers,
    OpenRequests,
    Generator,
}

impl Limit {
    /// Why `bad` missed. `good` is the fastest stage that did not.
    pub fn find(bad: &Stage, good: Option<&Stage>, target: &Target, setting: &Environment) -> Self {
        let mut evidence =
            vec![format!("At {} a second: {}.", number(bad.effective_rate()), bad.score(target))];
        // Where too few failed to matter, only what was retried can have cost time.
        let fails = bad.fails_too_often(target);
        let commonest = if fails {
            commonest(&bad.errors)
        } else {
            let may_be_slow = bad.arrivals as f64 * (1.0 - target.percentile / 100.0);
            commonest(&bad.retried).filter(|(_, count)| *count as f64 > may_be_slow)
        };
        if let Some((Cause { cause, example, .. }, count)) = commonest {
            evidence.push(format!("{cause} came {}: {example}", counted(count, "time")));
        }
        evidence.extend(good.and_then(|good| slowed_most(bad, good)));
        let seen = Observations::in_stage(bad);
        evidence.extend(seen.sentences(setting));
        let signs = bad.generator_limits();
        evidence.extend(signs.iter().map(|sign| format!("Of the generator: {sign}.")));

        let cause = commonest.map(|(cause, _)| cause);
        let is_slowness =
            !fails || cause.is_none_or(|it| [cause::TIMEOUT, cause::SHED].contains(&&*it.cause));
        let is_unsound = cause::FATAL.iter().any(|cause| bad.errors(cause) > 0);
        let resource = match cause.and_then(|cause| refused_for(cause, &seen)) {
            _ if is_unsound => None,
            None if is_slowness => exhausted_resource(bad, &seen, good, target, setting),
            named => named,
        };
        let mut unseen = Vec::new();
        if setting.fleet.is_none() {
            unseen
                .push("the workers' processors, memory and disks, which need an admin key".into());
        } else if seen.cpu.is_none() {
            unseen.push("the workers' processors, of which no reading came".into());
        }
        unseen.push("the load on the gateways, the schedulers, the bucket and the network".into());
        Self { resource, evidence, unseen }
    }
}

/// An example of the most common cause, and its count over all operations.
fn commonest(causes: &[Cause]) -> Option<(&Cause, u64)> {
    let mut counts = BTreeMap::new();
    for cause in causes {
        counts.entry(&cause.cause).or_insert((cause, 0)).1 += cause.count;
    }
    counts.into_values().max_by_key(|(_, count)| *count)
}

fn refused_for(Cause { cause, example, .. }: &Cause, seen: &Observations) -> Option<Resource> {
    if cause == cause::GENERATOR {
        return Some(Resource::Generator);
    }
    let short_of = example.split_once("is short of ").and_then(|(_, rest)| rest.split(';').next());
    Some(match (Code::from_name(cause)?, short_of) {
        (Code::QuotaExceeded, _) => Resource::Quota,
        (Code::RateLimited, _) => Resource::RequestRate,
        (Code::NoCapacity, Some("vCPUs")) => Resource::OfferedVcpus,
        (Code::NoCapacity, Some("memory")) => Resource::OfferedMemory,
        (Code::NoCapacity, Some("disk")) => Resource::OfferedDisk,
        (Code::NoCapacity, _) => seen.full().unwrap_or(Resource::Room),
        (Code::DiskFull, _) => seen.full()?,
        (Code::StoreUnavailable, _) => Resource::Bucket,
        (Code::NoLeader, _) => Resource::Schedulers,
        (Code::LimitExceeded, _) => Resource::OpenRequests,
        _ => return None,
    })
}

fn exhausted_resource(
    stage: &Stage,
    seen: &Observations,
    good: Option<&Stage>,
    target: &Target,
    setting: &Environment,
) -> Option<Resource> {
    // A generator that shares a busy host with a worker is late because of that load, and is not
    // its cause.
    let is_starved = setting.generator_on_a_worker && stage.generator.cpu_share < 0.4;
    let is_busy = seen.cpu.is_some_and(|share| share >= BUSY);
    let is_pooled = [operation::CREATE, operation::FIRST_OUTPUT].contains(&&*target.operation);
    if is_busy && (is_starved || !setting.generator_on_a_worker) {
        Some(Resource::HostCpu)
    } else if is_busy || !stage.generator_limits().is_empty() {
        Some(Resource::Generator)
    } else if seen.elections {
        Some(Resource::Schedulers)
    } else {
        // A resource that was just as scarce while the target held is not the cause. A full disk
        // refuses requests, and does not slow them.
        let before = good.map(Observations::in_stage);
        let is_new =
            |sign: fn(&Observations) -> bool| sign(seen) && !before.as_ref().is_some_and(sign);
        let memory = is_new(|it| it.full() == Some(Resource::HostMemory));
        let pool = is_pooled && is_new(|it| it.pool_ran_dry);
        memory.then_some(Resource::HostMemory).or(pool.then_some(Resource::Pool))
    }
}

fn slowed_most(bad: &Stage, good: &Stage) -> Option<String> {
    let pairs = bad.operations.iter().filter(|it| it.name != operation::FIRST_OUTPUT);
    let pairs =
        pairs.filter_map(|it| Some((&it.name, good.operation(&it.name)?.p50_ms, it.p50_ms)));
    let (name, before, after) = pairs.max_by(|a, b| (a.2 - a.1).total_cmp(&(b.2 - b.1)))?;
    (ratio(after, before) > 1.5).then(|| {
        format!("{name} slowed most, from {} to {} at p50.", millis(before), millis(after))
    })
}

/// What the samples of a stage show.
struct Observations {
    /// For a quarter of the time, the busiest host was at least this busy.
    cpu: Option<f64>,
    memory: Option<f64>,
    disk: Option<f64>,
    reserved: Option<[f64; 3]>,
    pool_ran_dry: bool,
    elections: bool,
}

impl Observations {
    fn in_stage(Stage { samples, .. }: &Stage) -> Self {
        let most =
            |of: &dyn Fn(&Sample) -> Option<f64>| samples.iter().filter_map(of).reduce(f64::max);
        let mut cpu = Vec::from_iter(samples.iter().filter_map(|it| it.cpu_share));
        cpu.sort_by(f64::total_cmp);
        let reserved = [0, 1, 2].map(|index| most(&|it| Some(it.reserved_shares?[index])));
        let terms = || samples.iter().filter_map(|it| it.term);
        Self {
            cpu: cpu.get(cpu.len() * 3 / 4).copied(),
            memory: most(&|it| it.memory_share),
            disk: most(&|it| it.disk_share),
            reserved: reserved[0].map(|_| reserved.map(Option::unwrap_or_default)),
            pool_ran_dry: samples.iter().any(|it| it.pool_ready == Some(0)),
            elections: terms().min() != terms().max(),
        }
    }

    fn full(&self) -> Option<Resource> {
        let all = [(self.memory, Resource::HostMemory), (self.disk, Resource::HostDisk)];
        all.into_iter().find(|(share, _)| share.is_some_and(|it| it >= FULL)).map(|it| it.1)
    }

    fn sentences(&self, setting: &Environment) -> impl Iterator<Item = String> {
        let cpu = self.cpu.map(percent).map(|share| {
            format!("For a quarter of the time, the busiest host was at least {share} busy.")
        });
        let used = self.memory.zip(self.disk).map(|(memory, disk)| {
            let [memory, disk] = [memory, disk].map(percent);
            format!("At most {memory} of a host's memory was in use, and {disk} of its disk.")
        });
        let reserved = self.reserved.map(|shares| {
            let [vcpus, memory, disk] = shares.map(percent);
            format!(
                "Of what the workers offer, sandboxes were seen to reserve {vcpus} of the vCPUs, \
                 {memory} of the memory and {disk} of the disk."
            )
        });
        let pool = self.pool_ran_dry.then(|| format!("The pool of {} ran dry.", setting.pool));
        let elections = self.elections.then(|| "The schedulers held an election.".into());
        [cpu, used, reserved, pool, elections].into_iter().flatten()
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.resource {
            Some(resource) => write!(f, "What ran out: {resource}."),
            None => f.write_str("The evidence does not say what ran out."),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Quota => "the tenant's quota",
            Self::RequestRate => "the tenant's rate of requests",
            Self::OfferedVcpus => "the vCPUs that the workers offer",
            Self::OfferedMemory => "the memory that the workers offer",
            Self::OfferedDisk => "the disk that the workers offer",
            Self::Room => "room on the workers",
            Self::HostCpu => "the workers' processors",
            Self::HostMemory => "the workers' memory",
            Self::HostDisk => "the workers' disks",
            Self::Pool => "the warm pool",
            Self::Bucket => "the bucket",
            Self::Schedulers => "the schedulers",
            Self::OpenRequests => "the requests that may be open at once",
            Self::Generator => "the load generator itself",
        })
    }
}
