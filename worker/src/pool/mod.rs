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
    host::Host,
    snapshot::{Keys, Snapshot},
    vm::{Folder, Identity, Vm},
};

/// Between looks at the orders and the host's memory.
const TICK: Duration = Duration::from_millis(200);
/// A restore waits until no sandbox has started for this long, so that it slows no first command.
const LULL: Duration = Duration::from_millis(500);
/// Or for this long at most, or a steady trickle of starts would keep the pool empty.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Pool {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    wanted: Vec<Stock>,
    /// Oldest first.
    ready: Vec<(Stock, Vm)>,
    /// A VM has left `ready`, and its memory is not free yet.
    dropping: bool,
    last_start: Option<Instant>,
}

impl Pool {
    pub fn order(&self, stocks: &[Stock]) {
        self.state.lock().wanted = stocks.to_vec();
    }

    /// How many VMs of each stock are ready.
    pub fn stocked(&self) -> BTreeMap<String, u32> {
        let mut counts = BTreeMap::new();
        for (stock, _) in &self.state.lock().ready {
            *counts.entry(stock.id.clone()).or_default() += 1;
        }
        counts
    }

    /// Whether it has memory to give up before any sandbox must.
    pub fn holds_memory(&self) -> bool {
        let state = self.state.lock();
        state.dropping || !state.ready.is_empty()
    }

    /// Returns when [`Self::stocked`] has changed since this last returned.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// A VM that is just what `order` starts from, with `folder` made to stand for its own.
    pub fn take(&self, order: &Assignment, folder: &Folder) -> Result<Option<Vm>> {
        let mut state = self.state.lock();
        state.last_start = Some(Instant::now());
        let fits = |(stock, vm): &(Stock, Vm)| {
            stock.size == order.size && stock.head == order.head && !vm.vitals().has_ended()
        };
        let Some(place) = state.ready.iter().position(fits) else { return Ok(None) };
        folder.stand_for(state.ready[place].1.folder())?;
        Ok(Some(state.ready.remove(place).1))
    }

    /// Keeps the pool as it is ordered, as far as memory allows.
    pub async fn tend(&self, host: &Arc<Host>) -> Infallible {
        join(self.fill(host), self.trim(host)).await.0
    }

    async fn fill(&self, host: &Arc<Host>) -> Infallible {
        let mut failed = BTreeMap::<String, Instant>::new();
        loop {
            failed.retain(|_, when| when.elapsed() < AFTER_FAILURE);
            let Some(stock) = self.next_to_fill(host, &failed) else {
                sleep(TICK).await;
                continue;
            };
            self.lull().await;
            // Of the takes that made room. At the time, a heartbeat would have been in their way.
            self.changed.notify_one();
            let folder = Folder::pooled(&host.vms);
            match make(host, &stock, &folder).await {
                Ok(vm) => {
                    self.state.lock().ready.push((stock, vm));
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

    fn next_to_fill(&self, host: &Host, failed: &BTreeMap<String, Instant>) -> Option<Stock> {
        let wanted = self.state.lock().wanted.clone();
        let memory = wanted.first().map(|_| host.memory.measure())?;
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

    async fn trim(&self, host: &Host) -> Infallible {
        loop {
            match self.next_to_drop(host) {
                Some(folder) => {
                    self.changed.notify_one();
                    folder.discard(host).await;
                    self.state.lock().dropping = false;
                }
                None => sleep(TICK).await,
            }
        }
    }

    fn next_to_drop(&self, host: &Host) -> Option<Folder> {
        if self.state.lock().ready.is_empty() {
            return None;
        }
        let (memory, mut state) = (host.memory.measure(), self.state.lock());
        let dead = state.ready.iter().position(|(_, vm)| vm.vitals().has_ended());
        let place = dead.or_else(|| plan::to_drop(&state.wanted, &state.stocks(), memory))?;
        state.dropping = true;
        Some(state.ready.remove(place).1.folder().clone())
    }

    /// Ends every VM that no sandbox has taken, an earlier process's too. Nothing may be tending.
    pub async fn empty(&self, host: &Host) -> Result<()> {
        self.state.lock().ready.clear();
        let untaken = Folder::untaken(&host.vms)?;
        join_all(untaken.iter().map(|folder| folder.discard(host))).await;
        Ok(())
    }
}

impl State {
    fn stocks(&self) -> Vec<&str> {
        self.ready.iter().map(|(stock, _)| &*stock.id).collect()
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
