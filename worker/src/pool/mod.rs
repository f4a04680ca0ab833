//! The warm pool: VMs that are restored ahead of need, and have run nothing of any user's.
//!
//! A VM leaves the pool once, for a sandbox or for good. None comes back.

mod plan;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use coppice_proto::cluster::{Assignment, Stock};
use futures::future::{join, join_all};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    host::{Host, memory::Reclaimable},
    vm::{
        Folder, Identity, Vm,
        snapshot::{Keys, Snapshot},
    },
};

/// Between looks at the orders and the host's memory.
const TICK: Duration = Duration::from_millis(200);
/// A restore waits until no sandbox has started for this long, so that it slows no first command.
const LULL: Duration = Duration::from_millis(500);
/// Or for this long at most, or a steady trickle of starts would keep the pool empty.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

pub struct Pool {
    host: Arc<Host>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    wanted: Vec<Stock>,
    /// Oldest first.
    ready: Vec<Pooled>,
    last_start: Option<Instant>,
}

struct Pooled {
    stock: Stock,
    vm: Vm,
    reclaimable: Reclaimable,
}

impl Pool {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, state: Mutex::default(), changed: Notify::new() }
    }

    pub fn order(&self, stocks: &[Stock]) {
        self.state.lock().wanted = stocks.to_vec();
    }

    /// How many VMs of each stock are ready.
    pub fn stocked(&self) -> BTreeMap<String, u32> {
        let mut counts = BTreeMap::new();
        for Pooled { stock, .. } in &self.state.lock().ready {
            *counts.entry(stock.id.clone()).or_default() += 1;
        }
        counts
    }

    /// Returns when [`Self::stocked`] has changed since this last returned.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// A VM that is just what `order` starts from, with `folder` made to stand for its own.
    pub fn take(&self, order: &Assignment, folder: &Folder) -> Result<Option<Vm>> {
        let mut state = self.state.lock();
        state.last_start = Some(Instant::now());
        let fits = |Pooled { stock, vm, .. }: &Pooled| {
            stock.size == order.size && stock.head == order.head && !vm.vitals().has_ended()
        };
        let Some(place) = state.ready.iter().position(fits) else { return Ok(None) };
        folder.stand_for(state.ready[place].vm.folder())?;
        Ok(Some(state.ready.remove(place).vm))
    }

    /// Keeps the pool as it is ordered, as far as memory allows.
    pub async fn tend(&self) -> Infallible {
        join(self.fill(), self.trim()).await.0
    }

    async fn fill(&self) -> Infallible {
        let host = &self.host;
        let mut failed = BTreeMap::<String, Instant>::new();
        loop {
            failed.retain(|_, when| when.elapsed() < AFTER_FAILURE);
            let Some(stock) = self.next_to_fill(&failed) else {
                sleep(TICK).await;
                continue;
            };
            self.lull().await;
            // Of the takes that made room. At the time, a heartbeat would have been in their way.
            self.changed.notify_one();
            let folder = Folder::pooled(&host.vms);
            match make(host, &stock, &folder).await {
                Ok(vm) => {
                    let reclaimable = host.memory.mark_reclaimable();
                    self.state.lock().ready.push(Pooled { stock, vm, reclaimable });
                    self.changed.notify_one();
                }
                Err(error) => {
                    tracing::warn!(stock = stock.id, "filling the warm pool: {error:#}");
                    folder.discard(host).await;
                    failed.insert(stock.id, Instant::now());
                }
            }
        }
    }

    fn next_to_fill(&self, failed: &BTreeMap<String, Instant>) -> Option<Stock> {
        let wanted = self.state.lock().wanted.clone();
        let memory = wanted.first().map(|_| self.host.memory.measure())?;
        let hopeful = wanted.iter().filter(|stock| !failed.contains_key(&stock.id));
        plan::to_fill(hopeful, &self.state.lock().stocks(), memory).cloned()
    }

    async fn lull(&self) {
        let latest = Instant::now() + LONGEST_WAIT;
        loop {
            let quiet = self.state.lock().last_start.map(|start| latest.min(start + LULL));
            let Some(quiet) = quiet.filter(|quiet| *quiet > Instant::now()) else { return };
            sleep_until(quiet).await;
        }
    }

    async fn trim(&self) -> Infallible {
        loop {
            match self.next_to_drop() {
                // Its memory counts as reclaimable until it is free.
                Some((folder, _reclaimable)) => {
                    self.changed.notify_one();
                    folder.discard(&self.host).await;
                }
                None => sleep(TICK).await,
            }
        }
    }

    fn next_to_drop(&self) -> Option<(Folder, Reclaimable)> {
        if self.state.lock().ready.is_empty() {
            return None;
        }
        let (memory, mut state) = (self.host.memory.measure(), self.state.lock());
        let dead = state.ready.iter().position(|pooled| pooled.vm.vitals().has_ended());
        let place = dead.or_else(|| plan::to_drop(&state.wanted, &state.stocks(), memory))?;
        let Pooled { vm, reclaimable, .. } = state.ready.remove(place);
        Some((vm.folder().clone(), reclaimable))
    }

    /// Ends every VM that no sandbox has taken, an earlier process's too. Nothing may be tending.
    pub async fn empty(&self) -> Result<()> {
        self.state.lock().ready.clear();
        let untaken = Folder::untaken(&self.host.vms)?;
        join_all(untaken.iter().map(|folder| folder.discard(&self.host))).await;
        Ok(())
    }
}

impl State {
    fn stocks(&self) -> Vec<&str> {
        self.ready.iter().map(|pooled| &*pooled.stock.id).collect()
    }
}

async fn make(host: &Arc<Host>, stock: &Stock, folder: &Folder) -> Result<Vm> {
    let (size, head) = stock.size.zip(stock.head.as_ref()).context("it has no size or images")?;
    let id = Identity { folder: folder.clone(), hostname: folder.name().to_owned(), size };
    let (from, keys) = (Snapshot::decode(head, size)?, Keys::decode(&stock.keys)?);
    let mut vm = Vm::start(host, id, &from, &keys, None).await?;
    vm.rehearse().await?;
    Ok(vm)
}
