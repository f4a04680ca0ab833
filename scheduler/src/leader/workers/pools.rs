//! Warm pools. The log holds their targets, and the shares follow from those and from the room that
//! sandboxes leave. So a new leader arrives at the same shares, and a sandbox never waits for room.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result,
    cluster::{self, DEFAULT_TAG, PoolRequest, Size, Stock, Stocks},
    limits,
};
use futures::{FutureExt, future::BoxFuture};
use tokio::time::sleep;

use crate::{
    feed::Topic,
    leader::{
        context::Context,
        fleet::{
            Fleet,
            placement::admits,
            presence::Standing,
            rooms::{Room, Rooms, Share},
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

const SHARE_OUT_EVERY: Duration = Duration::from_millis(250);
const AFTER_FAILED_BUILD: Duration = Duration::from_secs(10);

/// A worker that can hold pooled VMs, and the room that it has left for them.
struct Shelf<'a> {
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
        let pool = self.cx.replica.read(|ledger| {
            let pool = |size, tenant| Pool { template: template.into(), tenant, size, target };
            match Version::find(ledger, tenant, template) {
                Ok(it) => {
                    Ok(pool(it.size(request.size)?, (!it.is_built_in).then(|| tenant.clone())))
                }
                // One whose tag is gone can still be removed.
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
        self.proposer.at_once(&Default::default(), plan).await?;
        self.share_out();
        Ok(self.cx.replica.peek(|ledger| self.pool_status(ledger, pool)))
    }

    pub fn pool_statuses(&self, ledger: &Ledger) -> Vec<cluster::Pool> {
        ledger.pools.all().map(|pool| self.pool_status(ledger, pool)).collect()
    }

    /// Those of the built-in templates, and of the caller's own.
    pub async fn list_pools(&self, call: &Call) -> Result<Vec<cluster::Pool>> {
        let mut pools = self.cx.replica.read(|ledger| self.pool_statuses(ledger)).await?;
        pools.retain(|pool| pool.tenant.as_ref().is_none_or(|owner| *owner == call.tenant));
        Ok(pools)
    }

    fn pool_status(&self, ledger: &Ledger, pool: Pool) -> cluster::Pool {
        let ready =
            resolved(ledger, &pool).map_or(0, |it| self.fleet.rooms.lock().ready_in(&it.key()));
        let Pool { template, tenant, size, target } = pool;
        cluster::Pool { template, tenant, size: Some(size), target, ready }
    }

    pub async fn tend_pools(self: Arc<Self>) {
        let mut building = BTreeMap::<String, BoxFuture<()>>::new();
        loop {
            building.retain(|_, build| build.now_or_never().is_none());
            for build in self.share_out() {
                building.entry(build.key()).or_insert_with(|| {
                    let preparer = self.preparer.clone();
                    let work = self.cx.detach(async move {
                        if let Err(error) = preparer.prepare(build, None).await {
                            tracing::warn!(%error, "a pool has no machine to restore");
                            sleep(AFTER_FAILED_BUILD).await;
                        }
                        Ok(())
                    });
                    work.map(drop).boxed()
                });
            }
            sleep(SHARE_OUT_EVERY).await;
        }
    }

    /// Brings each worker's shares up to date, and returns the builds that some still wait for.
    fn share_out(&self) -> Vec<Preparation> {
        self.cx.replica.peek(|ledger| {
            let (mut rooms, mut builds) = (self.fleet.rooms.lock(), Vec::new());
            let mut shelves: Vec<_> =
                ledger.hosts.values().map(|it| self.shelf(it, &rooms)).collect();
            for pool in all_resolved(ledger) {
                let mut stocks = BTreeMap::new();
                for (at, count) in deal(&pool, &mut shelves) {
                    let hello = &shelves[at].host.worker.hello;
                    let flavor = Flavor::on(hello, &pool.template, pool.size);
                    let stock =
                        stocks.entry(flavor.key()).or_insert_with(|| stock_id(ledger, &flavor));
                    match stock.clone() {
                        Some(stock) => shelves[at].shares.push(Share {
                            pool: pool.key(),
                            flavor,
                            stock,
                            count,
                        }),
                        None if self.fleet.presence.standing(&hello.name)
                            == Standing::Attending =>
                        {
                            builds.extend(Preparation::needed(ledger, &flavor, hello));
                        }
                        None => {}
                    }
                }
            }
            for Shelf { host, shares, .. } in shelves {
                let name = &host.worker.hello.name;
                if rooms.of(name).and_then(|room| room.shares.as_ref()) != Some(&shares) {
                    rooms.change(name, |room| room.shares = Some(shares));
                    self.cx.replica.feed.nudge(&Topic::Worker(name.clone()));
                }
            }
            builds
        })
    }

    fn shelf<'a>(&self, host: &'a Host, rooms: &Rooms) -> Shelf<'a> {
        let name = &host.worker.hello.name;
        let room = rooms.of(name);
        let usable = host.is_open(None)
            && self.fleet.presence.standing(name) != Standing::Silent
            && !room.is_some_and(Room::is_shutting_down);
        let measured = room.and_then(Room::free_memory_mib).unwrap_or(u64::MAX);
        let spare = 2 * room.map_or(0, Room::reserved_memory_mib);
        let free_mib = if usable { measured.saturating_sub(spare) } else { 0 };
        Shelf { host, load: host.load, free_mib, shares: Vec::new() }
    }

    /// A worker's stocks, if its shares are no longer those that it was `sent`.
    pub fn fresh_stocks(
        &self,
        ledger: &Ledger,
        worker: &str,
        sent: &mut Option<Vec<Share>>,
    ) -> Result<Option<Stocks>> {
        match self.fleet.rooms.lock().of(worker).map(|room| &room.shares) {
            Some(shares) if shares != sent => sent.clone_from(shares),
            _ => return Ok(None),
        }
        let stock = |Share { flavor, stock, count, .. }: &Share| {
            let (id, head) = (stock.clone(), Some(ledger.warm.get(&flavor.key())?.images));
            let owner = ledger.templates.get(&flavor.template)?.tenant;
            let keys = self.cx.keys.keys_to_send(ledger, owner.as_deref());
            Some(keys.map(|keys| Stock { id, size: Some(flavor.size), head, keys, count: *count }))
        };
        Ok(Some(Stocks { items: sent.iter().flatten().filter_map(stock).collect::<Result<_>>()? }))
    }
}

/// A pool follows its tag. This is the pool of the version that the tag leads to now.
fn resolved(ledger: &Ledger, pool: &Pool) -> Option<Pool> {
    let version = Version::find(ledger, pool.tenant(), &pool.template).ok()?;
    let size = version.size(Some(pool.size.into())).ok()?;
    Some(Pool { template: version.name, size, target: pool.target, tenant: None })
}

/// Pools whose tags lead to one version are one.
fn all_resolved(ledger: &Ledger) -> impl Iterator<Item = Pool> {
    let mut pools = BTreeMap::<_, Pool>::new();
    for pool in ledger.pools.all().filter_map(|pool| resolved(ledger, &pool)) {
        let entry = pools.entry(pool_key(&pool.template, pool.size));
        entry.and_modify(|same| same.target += pool.target).or_insert(pool);
    }
    pools.into_values()
}

/// Hands a pool's VMs round, one to each shelf with room, and says how many each got.
fn deal(pool: &Pool, shelves: &mut [Shelf]) -> BTreeMap<usize, u32> {
    let (mut counts, mut left) = (BTreeMap::new(), pool.target);
    let (mut open, memory_mib) =
        (Vec::from_iter(0..shelves.len()), u64::from(pool.size.memory_mib));
    while !open.is_empty() {
        open.retain(|&at| {
            let Shelf { host, load, free_mib, .. } = &mut shelves[at];
            let takes = left > 0
                && *free_mib >= memory_mib
                && admits(*load, &host.worker.hello, pool.size, None).is_ok();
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

/// Absent until the flavor's machine has been built.
fn stock_id(ledger: &Ledger, flavor: &Flavor) -> Option<String> {
    let machine = ledger.warm.get(&flavor.key())?.images.machine?;
    let mut hasher = blake3::Hasher::new();
    hasher.update(flavor.key().as_bytes()).update(&machine.memory).update(&machine.devices);
    Some(hex::encode(&hasher.finalize().as_bytes()[..12]))
}
