//! Warm pools. The log holds only each pool's bounds. The workers' shares are computed from those,
//! from recent demand and from the capacity that sandboxes leave free. So a change of shares costs
//! no log entry, and a pool never takes capacity that a sandbox needs.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result,
    cluster::{self, DEFAULT_TAG, PoolRequest, PoolSpec, PoolSpecs, Size},
    limits,
};
use futures::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, sleep};

use crate::{
    feed::Topic,
    leader::{
        context::Context,
        fleet::{
            Fleet,
            capacity::{CapacityTracker, Share, WorkerCapacity},
            demand::Demand,
            placement::admits,
            presence::Liveness,
        },
        proposer::Proposer,
        templates::{
            prepare::{Preparation, TemplatePreparer},
            version::Version,
        },
        validate,
    },
    ledger::{Host, Ledger, Load, Row, pool_key},
    stored::{Command, Flavor, Pool},
};

const RECONCILE_INTERVAL: Duration = Duration::from_millis(250);
const BUILD_RETRY_DELAY: Duration = Duration::from_secs(10);

/// A worker that can hold pooled VMs, and the capacity that it has left for them.
struct Candidate<'a> {
    host: &'a Host,
    load: Load,
    free_mib: u64,
    shares: Vec<Share>,
}

pub struct PoolManager {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    preparer: Arc<TemplatePreparer>,
}

impl PoolManager {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        proposer: &Arc<Proposer>,
        preparer: &Arc<TemplatePreparer>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            proposer: proposer.clone(),
            preparer: preparer.clone(),
        }
    }

    pub async fn set_pool(&self, call: &Call, request: &PoolRequest) -> Result<cluster::Pool> {
        let tenant = request.tenant.as_ref().unwrap_or(&call.tenant);
        let template = request.template.trim_end_matches(&format!(":{DEFAULT_TAG}"));
        let target = validate::within("target", request.target, limits::POOL_TARGET)?;
        let max_target = request.max_target.map(|max| check_max_target(target, max)).transpose()?;
        let pool = self.cx.replica.read(|ledger| {
            let pool =
                |size, tenant| Pool { template: template.into(), tenant, size, target, max_target };
            match Version::find(ledger, tenant, template) {
                Ok(it) => {
                    Ok(pool(it.size(request.size)?, (!it.is_built_in).then(|| tenant.clone())))
                }
                // A pool whose tag is gone can still be removed.
                Err(missing) => {
                    let pool =
                        pool(validate::size(Size::DEFAULT, request.size)?, Some(tenant.clone()));
                    (target == 0 && ledger.pools.contains(&pool.key()))
                        .then_some(pool)
                        .ok_or(missing)
                }
            }
        });
        let pool = pool.await??;
        let plan = |ledger: &Ledger| {
            if pool.target > 0
                && !ledger.pools.contains(&pool.key())
                && ledger.pools.len() >= limits::POOLS
            {
                let message =
                    format!("a cluster may have {} pools; remove one first", limits::POOLS);
                return Err(Code::LimitExceeded.because(message));
            }
            Ok(Command::SetPool(pool.clone()))
        };
        self.proposer.propose_now(&Default::default(), plan).await?;
        self.update_shares();
        Ok(self.cx.replica.read_local(|ledger| self.pool_status(ledger, pool)))
    }

    pub fn pool_statuses(&self, ledger: &Ledger) -> Vec<cluster::Pool> {
        ledger.pools.all().map(|pool| self.pool_status(ledger, pool)).collect()
    }

    /// Lists the pools of the built-in templates and of the caller's own.
    pub async fn list_pools(&self, call: &Call) -> Result<Vec<cluster::Pool>> {
        let mut pools = self.cx.replica.read(|ledger| self.pool_statuses(ledger)).await?;
        pools.retain(|pool| pool.tenant.as_ref().is_none_or(|owner| *owner == call.tenant));
        Ok(pools)
    }

    fn pool_status(&self, ledger: &Ledger, pool: Pool) -> cluster::Pool {
        let (key, capacity) =
            (resolved(ledger, &pool).map(|it| it.key()), self.fleet.capacity.lock());
        let ready = key.as_ref().map_or(0, |key| capacity.ready_in(key));
        let demanded = key.and_then(|key| capacity.demand.get(&key)).map_or(0, Demand::wanted);
        let Pool { template, tenant, size, target, max_target } = pool;
        let wanted = max_target.map(|max| demanded.min(max).max(target));
        cluster::Pool { template, tenant, size: Some(size), target, max_target, wanted, ready }
    }

    pub async fn reconcile_loop(self: Arc<Self>) {
        let mut building = BTreeMap::<String, BoxFuture<()>>::new();
        loop {
            building.retain(|_, build| build.now_or_never().is_none());
            for build in self.update_shares() {
                building.entry(build.key()).or_insert_with(|| {
                    let preparer = self.preparer.clone();
                    let work = self.cx.detach(async move {
                        if let Err(error) = preparer.prepare(build, None).await {
                            tracing::warn!(%error, "a pool has no machine to restore");
                            sleep(BUILD_RETRY_DELAY).await;
                        }
                        Ok(())
                    });
                    work.map(drop).boxed()
                });
            }
            sleep(RECONCILE_INTERVAL).await;
        }
    }

    /// Recomputes each worker's shares. Returns the preparations that some shares still wait for.
    fn update_shares(&self) -> Vec<Preparation> {
        self.cx.replica.read_local(|ledger| {
            let (mut capacity, mut builds) = (self.fleet.capacity.lock(), Vec::new());
            let mut candidates: Vec<_> =
                ledger.hosts.values().map(|it| self.candidate(it, &capacity)).collect();
            let (pools, now) = (all_resolved(ledger), Instant::now());
            capacity.demand.retain(|key, _| pools.contains_key(key));
            for (key, pool) in pools {
                let demand = capacity.demand.entry(key).or_insert_with(|| Demand::new(now));
                let wanted = demand.update(now, pool.bounds());
                let mut spec_ids = BTreeMap::new();
                for (at, count) in distribute(&pool, wanted, &mut candidates) {
                    let info = &candidates[at].host.worker.info;
                    let flavor = Flavor::on(info, &pool.template, pool.size);
                    let spec_id =
                        spec_ids.entry(flavor.key()).or_insert_with(|| id_of_spec(ledger, &flavor));
                    match spec_id.clone() {
                        Some(spec_id) => candidates[at].shares.push(Share {
                            pool: pool.key(),
                            flavor,
                            spec_id,
                            count,
                        }),
                        None if self.fleet.presence.liveness(&info.name) == Liveness::Connected => {
                            builds.extend(Preparation::needed(ledger, &flavor, info));
                        }
                        None => {}
                    }
                }
            }
            for Candidate { host, shares, .. } in candidates {
                let name = &host.worker.info.name;
                if capacity.of(name).and_then(|usage| usage.shares.as_ref()) != Some(&shares) {
                    capacity.change(name, |usage| usage.shares = Some(shares));
                    self.cx.replica.feed.wake(&Topic::Worker(name.clone()));
                }
            }
            builds
        })
    }

    fn candidate<'a>(&self, host: &'a Host, capacity: &CapacityTracker) -> Candidate<'a> {
        let name = &host.worker.info.name;
        let usage = capacity.of(name);
        let usable = host.is_open(None)
            && self.fleet.presence.liveness(name) != Liveness::Unreachable
            && !usage.is_some_and(WorkerCapacity::is_shutting_down);
        let measured = usage.and_then(WorkerCapacity::free_memory_mib).unwrap_or(u64::MAX);
        let spare = 2 * usage.map_or(0, WorkerCapacity::reserved_memory_mib);
        let free_mib = if usable { measured.saturating_sub(spare) } else { 0 };
        Candidate { host, load: host.load, free_mib, shares: Vec::new() }
    }

    /// Returns a worker's pool specs if its shares differ from `sent`, and updates `sent`.
    pub fn changed_specs(
        &self,
        ledger: &Ledger,
        worker: &str,
        sent: &mut Option<Vec<Share>>,
    ) -> Result<Option<PoolSpecs>> {
        match self.fleet.capacity.lock().of(worker).map(|usage| &usage.shares) {
            Some(shares) if shares != sent => sent.clone_from(shares),
            _ => return Ok(None),
        }
        let spec = |Share { flavor, spec_id, count, .. }: &Share| {
            let (id, head) = (spec_id.clone(), Some(ledger.warm.get(&flavor.key())?.images));
            let owner = ledger.templates.get(&flavor.template)?.tenant;
            let keys = self.cx.keys.keys_to_send(ledger, owner.as_deref());
            Some(keys.map(|keys| PoolSpec {
                id,
                size: Some(flavor.size),
                head,
                keys,
                count: *count,
            }))
        };
        Ok(Some(PoolSpecs {
            items: sent.iter().flatten().filter_map(spec).collect::<Result<_>>()?,
        }))
    }
}

impl Pool {
    fn bounds(&self) -> RangeInclusive<u32> {
        self.target..=self.max_target.unwrap_or(self.target)
    }
}

fn check_max_target(target: u32, max_target: u32) -> Result<u32> {
    if target == 0 {
        let message = "target is 0, which removes the pool; with max_target it must be at least 1";
        return Err(validate::invalid(message.into()));
    }
    validate::within("max_target", max_target, target..=*limits::POOL_TARGET.end())
}

/// A pool follows its tag, so this resolves it to the version that the tag points to now.
fn resolved(ledger: &Ledger, pool: &Pool) -> Option<Pool> {
    let version = Version::find(ledger, pool.tenant(), &pool.template).ok()?;
    let size = version.size(Some(pool.size.into())).ok()?;
    Some(Pool { template: version.name, size, tenant: None, ..*pool })
}

/// Resolves every pool, and merges those that point to the same version and size.
fn all_resolved(ledger: &Ledger) -> BTreeMap<String, Pool> {
    let mut pools = BTreeMap::<_, Pool>::new();
    for pool in ledger.pools.all().filter_map(|pool| resolved(ledger, &pool)) {
        let entry = pools.entry(pool_key(&pool.template, pool.size));
        let merge = |same: &mut Pool| {
            same.max_target = Some(same.bounds().end() + pool.bounds().end());
            same.target += pool.target;
        };
        entry.and_modify(merge).or_insert(pool);
    }
    pools
}

/// Assigns a pool's VMs round-robin to the workers with capacity. Returns the count for each.
fn distribute(pool: &Pool, wanted: u32, candidates: &mut [Candidate]) -> BTreeMap<usize, u32> {
    let (mut counts, mut left) = (BTreeMap::new(), wanted);
    let (mut open, memory_mib) =
        (Vec::from_iter(0..candidates.len()), u64::from(pool.size.memory_mib));
    while !open.is_empty() {
        open.retain(|&at| {
            let Candidate { host, load, free_mib, .. } = &mut candidates[at];
            let takes = left > 0
                && *free_mib >= memory_mib
                && admits(*load, &host.worker.info, pool.size, None).is_ok();
            if takes {
                (*load, *free_mib) = (*load + Load::starting(pool.size), *free_mib - memory_mib);
                *counts.entry(at).or_default() += 1;
                left -= 1;
            }
            takes
        });
    }
    counts
}

/// Returns `None` until the flavor's warm machine exists.
fn id_of_spec(ledger: &Ledger, flavor: &Flavor) -> Option<String> {
    let machine = ledger.warm.get(&flavor.key())?.images.machine?;
    let mut hasher = blake3::Hasher::new();
    hasher.update(flavor.key().as_bytes()).update(&machine.memory).update(&machine.devices);
    Some(hex::encode(&hasher.finalize().as_bytes()[..12]))
}
