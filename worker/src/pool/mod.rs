//! The warm pool: VMs that are restored ahead of need, and have run no user's code.
//!
//! A VM leaves the pool when a sandbox claims it or it is dropped. None ever returns.

mod plan;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use coppice_proto::cluster::{Assignment, PoolSpec};
use futures::future::{join, join_all};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    host::{Host, memory::Reclaimable},
    vm::{
        Identity, Vm, VmDir,
        snapshot::{Keys, Snapshot},
    },
};

/// How often the pool is compared with its targets and the host's free memory.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A restore waits until no sandbox has started for this long, so that it slows no first command.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
/// The longest that a restore waits for quiet. Otherwise a steady trickle of starts would keep the
/// pool empty.
const MAX_REFILL_DELAY: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_secs(10);

pub struct Pool {
    host: Arc<Host>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    wanted: Vec<PoolSpec>,
    /// Oldest first.
    ready: Vec<Pooled>,
    last_start: Option<Instant>,
}

struct Pooled {
    spec: PoolSpec,
    vm: Vm,
    reclaimable: Reclaimable,
}

impl Pool {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, state: Mutex::default(), changed: Notify::new() }
    }

    pub fn set_targets(&self, specs: &[PoolSpec]) {
        self.state.lock().wanted = specs.to_vec();
    }

    /// How many VMs are ready, by the id of their pool.
    pub fn ready_counts(&self) -> BTreeMap<String, u32> {
        let mut counts = BTreeMap::new();
        for Pooled { spec, .. } in &self.state.lock().ready {
            *counts.entry(spec.id.clone()).or_default() += 1;
        }
        counts
    }

    /// Returns when [`Self::ready_counts`] has changed since this last returned.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Claims a VM of the assignment's snapshot and size, and links `dir` to its directory.
    pub fn take(&self, assignment: &Assignment, dir: &VmDir) -> Result<Option<Vm>> {
        let mut state = self.state.lock();
        state.last_start = Some(Instant::now());
        let fits = |Pooled { spec, vm, .. }: &Pooled| {
            spec.size == assignment.size
                && spec.head == assignment.head
                && !vm.liveness().has_ended()
        };
        let Some(index) = state.ready.iter().position(fits) else { return Ok(None) };
        dir.link_to(state.ready[index].vm.dir())?;
        Ok(Some(state.ready.remove(index).vm))
    }

    /// Keeps the pool at its targets, as far as memory allows.
    pub async fn maintain(&self) -> Infallible {
        join(self.fill(), self.trim()).await.0
    }

    async fn fill(&self) -> Infallible {
        let host = &self.host;
        let mut failed = BTreeMap::<String, Instant>::new();
        loop {
            failed.retain(|_, when| when.elapsed() < RETRY_DELAY);
            let Some(spec) = self.next_to_fill(&failed) else {
                sleep(POLL_INTERVAL).await;
                continue;
            };
            self.wait_for_quiet().await;
            // Report the claims that made room. A heartbeat at the time of a claim would have
            // slowed it.
            self.changed.notify_one();
            let dir = VmDir::pooled(&host.vms);
            match restore(host, &spec, &dir).await {
                Ok(vm) => {
                    let reclaimable = host.memory.mark_reclaimable();
                    self.state.lock().ready.push(Pooled { spec, vm, reclaimable });
                    self.changed.notify_one();
                }
                Err(error) => {
                    tracing::warn!(pool = spec.id, "filling the warm pool: {error:#}");
                    dir.discard(host).await;
                    failed.insert(spec.id, Instant::now());
                }
            }
        }
    }

    fn next_to_fill(&self, failed: &BTreeMap<String, Instant>) -> Option<PoolSpec> {
        let wanted = self.state.lock().wanted.clone();
        let memory = wanted.first().map(|_| self.host.memory.measure())?;
        let eligible = wanted.iter().filter(|spec| !failed.contains_key(&spec.id));
        plan::to_fill(eligible, &self.state.lock().specs(), memory).cloned()
    }

    async fn wait_for_quiet(&self) {
        let latest = Instant::now() + MAX_REFILL_DELAY;
        loop {
            let quiet = self.state.lock().last_start.map(|start| latest.min(start + QUIET_PERIOD));
            let Some(quiet) = quiet.filter(|quiet| *quiet > Instant::now()) else { return };
            sleep_until(quiet).await;
        }
    }

    async fn trim(&self) -> Infallible {
        loop {
            match self.next_to_drop() {
                // Its memory counts as reclaimable until it is free.
                Some((dir, _reclaimable)) => {
                    self.changed.notify_one();
                    dir.discard(&self.host).await;
                }
                None => sleep(POLL_INTERVAL).await,
            }
        }
    }

    fn next_to_drop(&self) -> Option<(VmDir, Reclaimable)> {
        if self.state.lock().ready.is_empty() {
            return None;
        }
        let (memory, mut state) = (self.host.memory.measure(), self.state.lock());
        let dead = state.ready.iter().position(|pooled| pooled.vm.liveness().has_ended());
        let index = dead.or_else(|| plan::to_drop(&state.wanted, &state.specs(), memory))?;
        let Pooled { vm, reclaimable, .. } = state.ready.remove(index);
        Some((vm.dir().clone(), reclaimable))
    }

    /// Removes every unclaimed VM, including an earlier process's. [`Self::maintain`] must not be
    /// running.
    pub async fn empty(&self) -> Result<()> {
        self.state.lock().ready.clear();
        let unclaimed = VmDir::unclaimed(&self.host.vms)?;
        join_all(unclaimed.iter().map(|dir| dir.discard(&self.host))).await;
        Ok(())
    }
}

impl State {
    fn specs(&self) -> Vec<&str> {
        self.ready.iter().map(|pooled| &*pooled.spec.id).collect()
    }
}

async fn restore(host: &Arc<Host>, spec: &PoolSpec, dir: &VmDir) -> Result<Vm> {
    let (size, head) = spec.size.zip(spec.head.as_ref()).context("it has no size or images")?;
    let id = Identity { dir: dir.clone(), hostname: dir.name().to_owned(), size };
    let (from, keys) = (Snapshot::decode(head, size)?, Keys::decode(&spec.keys)?);
    let mut vm = Vm::start(host, id, &from, &keys, None).await?;
    vm.warm_up().await?;
    Ok(vm)
}
