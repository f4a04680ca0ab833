//! The warm pool: VMs that are restored ahead of need, and have run no user's code.
//!
//! A VM leaves the pool when a sandbox claims it or it is dropped. None ever returns.

mod plan;

use std::{collections::BTreeMap, convert::Infallible, panic, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use coppice_proto::cluster::{Assignment, PoolSpec};
use futures::{
    StreamExt,
    future::{join, join_all},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use tokio::{
    sync::{self, Notify},
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    host::{Host, memory::Reclaimable},
    sys::info,
    vm::{
        Identity, Vm, VmDir,
        snapshot::{Keys, Snapshot},
    },
};

/// How often the pool is compared with its targets and the host's free memory.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_DELAY: Duration = Duration::from_secs(10);

pub struct Pool {
    host: Arc<Host>,
    state: Mutex<State>,
    changed: Notify,
    /// Each restore is a task, so that they run on several CPUs. The tasks are kept here so that
    /// [`Self::empty`] can wait for their end.
    restores: sync::Mutex<JoinSet<RestoreOutcome>>,
}

/// The outcome of a restore. Without a VM, it failed.
type RestoreOutcome = (PoolSpec, Option<Vm>);

#[derive(Default)]
struct State {
    wanted: Vec<PoolSpec>,
    /// Oldest first.
    ready: Vec<Pooled>,
    /// The pool of each VM that is being restored.
    restoring: Vec<PoolSpec>,
    /// When each pool's restore last failed, by its id.
    failed: BTreeMap<String, Instant>,
    /// When the pool stopped being as full as it can be.
    short_since: Option<Instant>,
    last_start: Option<Instant>,
}

struct Pooled {
    spec: PoolSpec,
    vm: Vm,
    reclaimable: Reclaimable,
}

impl Pool {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, state: Mutex::default(), changed: Notify::new(), restores: Default::default() }
    }

    pub fn set_targets(&self, specs: &[PoolSpec]) {
        self.state.lock().wanted = specs.to_vec();
    }

    /// How many VMs are ready, by the id of their pool.
    pub fn ready_counts(&self) -> BTreeMap<String, u32> {
        plan::count(self.state.lock().ready_specs())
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
        let mut restores = self.restores.lock().await;
        loop {
            while let Some(spec) = self.begin_restore() {
                // Report the claims that made room. A heartbeat at the time of a claim would have
                // slowed it.
                self.changed.notify_one();
                restores.spawn(restore_or_clean_up(self.host.clone(), spec));
            }
            tokio::select! {
                Some(joined) = restores.join_next() => match joined {
                    Ok(restored) => self.end_restore(restored),
                    Err(error) if error.is_panic() => panic::resume_unwind(error.into_panic()),
                    // The runtime is shutting down.
                    Err(_) => {}
                },
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }

    /// Chooses a pool for which to restore a VM now, and counts that restore as in progress.
    fn begin_restore(&self) -> Option<PoolSpec> {
        if self.state.lock().wanted.is_empty() {
            return None;
        }
        let (memory, state) = (self.host.memory.measure(), &mut *self.state.lock());
        state.failed.retain(|_, when| when.elapsed() < RETRY_DELAY);
        let eligible = state.wanted.iter().filter(|spec| !state.failed.contains_key(&spec.id));
        let held = plan::count(state.ready_specs().chain(&state.restoring));
        let restoring_mib = state.restoring.iter().map(plan::memory_mib).sum();
        let Some(spec) = plan::to_fill(eligible, &held, memory, restoring_mib).cloned() else {
            state.short_since.take_if(|_| state.restoring.is_empty());
            return None;
        };

        let short_for = state.short_since.get_or_insert_with(Instant::now).elapsed();
        let since_start = state.last_start.map_or(Duration::MAX, |start| start.elapsed());
        if state.restoring.len() >= plan::concurrent_restores(info::cpus(), since_start, short_for)
        {
            return None;
        }
        state.restoring.push(spec.clone());
        Some(spec)
    }

    fn end_restore(&self, (spec, vm): RestoreOutcome) {
        let mut state = self.state.lock();
        if let Some(index) = state.restoring.iter().position(|it| it.id == spec.id) {
            state.restoring.swap_remove(index);
        }
        match vm {
            Some(vm) => {
                let reclaimable = self.host.memory.mark_reclaimable();
                state.ready.push(Pooled { spec, vm, reclaimable });
                self.changed.notify_one();
            }
            None => _ = state.failed.insert(spec.id, Instant::now()),
        }
    }

    async fn trim(&self) -> Infallible {
        let (mut drops, mut dropping_mib) = (FuturesUnordered::new(), 0);
        loop {
            while drops.len() < info::cpus()
                && let Some(Pooled { spec, vm, reclaimable }) = self.next_to_drop(dropping_mib)
            {
                self.changed.notify_one();
                let (dir, mib) = (vm.dir().clone(), plan::freed_mib(&spec));
                dropping_mib += mib;
                drops.push(async move {
                    dir.discard(&self.host).await;
                    // Its memory counts as reclaimable until it is free.
                    drop(reclaimable);
                    mib
                });
            }
            tokio::select! {
                Some(mib) = drops.next() => dropping_mib -= mib,
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }

    fn next_to_drop(&self, dropping_mib: u64) -> Option<Pooled> {
        if self.state.lock().ready.is_empty() {
            return None;
        }
        let (memory, mut state) = (self.host.memory.measure(), self.state.lock());
        let dead = state.ready.iter().position(|pooled| pooled.vm.liveness().has_ended());
        let index = dead.or_else(|| {
            let ready = plan::count(state.ready_specs());
            let id = plan::to_drop(&state.wanted, &ready, memory, dropping_mib)?;
            state.ready_specs().position(|spec| spec.id == id)
        })?;
        Some(state.ready.remove(index))
    }

    /// Removes every unclaimed VM, including an earlier process's. [`Self::maintain`] must not be
    /// running.
    pub async fn empty(&self) -> Result<()> {
        self.restores.lock().await.shutdown().await;
        *self.state.lock() = State::default();
        let unclaimed = VmDir::unclaimed(&self.host.vms)?;
        join_all(unclaimed.iter().map(|dir| dir.discard(&self.host))).await;
        Ok(())
    }
}

impl State {
    fn ready_specs(&self) -> impl Iterator<Item = &PoolSpec> {
        self.ready.iter().map(|pooled| &pooled.spec)
    }
}

async fn restore_or_clean_up(host: Arc<Host>, spec: PoolSpec) -> RestoreOutcome {
    let dir = VmDir::pooled(&host.vms);
    match restore(&host, &spec, &dir).await {
        Ok(vm) => (spec, Some(vm)),
        Err(error) => {
            tracing::warn!(pool = spec.id, "filling the warm pool: {error:#}");
            dir.discard(&host).await;
            (spec, None)
        }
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
