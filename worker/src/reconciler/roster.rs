//! The sandboxes that this worker holds, kept in step with the scheduler's orders.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use coppice_proto::{
    Call, Code, Epoch, SandboxId,
    cluster::{Assignment, Orders, sandbox_report::News},
};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{
    context::Means,
    eviction::Candidate,
    placement::PlacementId,
    sandbox::{self, Door, Handle},
};

pub struct Roster {
    means: Arc<Means>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    sandboxes: BTreeMap<SandboxId, Handle>,
    /// What is being cleared away. Each token is cancelled once that is done.
    ending: Vec<(PlacementId, CancellationToken)>,
    tasks: JoinSet<()>,
    /// Some leader has said all that it should hold.
    briefed: bool,
}

pub struct Census {
    pub held: u64,
    /// Those whose VMs an earlier process left, and that this one has yet to take over.
    pub adopting: usize,
}

impl Held {
    fn release(&mut self, sandbox: &str) {
        if let Some(handle) = self.sandboxes.remove(sandbox) {
            self.ending.push((handle.placement().clone(), handle.release()));
        }
    }
}

impl Roster {
    pub fn new(means: Arc<Means>) -> Self {
        Self { means, held: Mutex::default() }
    }

    pub fn obey(&self, mut orders: Orders) -> Result<()> {
        let held = &mut *self.held.lock();
        while held.tasks.try_join_next().is_some() {}
        held.ending.retain(|(_, cleared)| !cleared.is_cancelled());

        let disowned = |it: &mut Assignment| it.doubted_in != 0 && !self.vouch(held, it);
        let disowned = orders.assignments.extract_if(.., disowned).map(|it| it.sandbox);
        let mut released = Vec::from_iter(disowned.chain(orders.released));
        if orders.complete {
            let kept: BTreeSet<_> = orders.assignments.iter().map(|it| &*it.sandbox).collect();
            let gone = held.sandboxes.keys().filter(|id| !kept.contains(id.as_str()));
            released.extend(gone.map(ToString::to_string));
        }
        released.iter().for_each(|sandbox| held.release(sandbox));
        if orders.complete {
            held.sandboxes.values().for_each(Handle::brief_new_leader);
            self.sweep(held, &orders.assignments)?;
            held.briefed = true;
        }
        orders.assignments.into_iter().try_for_each(|assignment| self.assign(held, assignment))
    }

    /// Tells the scheduler whether a placement that it restored from a backup stands, and says so.
    fn vouch(&self, held: &mut Held, doubted: &Assignment) -> bool {
        let handle = held.sandboxes.get(doubted.sandbox.as_str());
        let stands = handle.is_some_and(|handle| handle.has_vouched_for(doubted))
            || self.means.machine.vouches_for(doubted);
        let (means, doubted) = (self.means.clone(), doubted.clone());
        held.tasks
            .spawn(async move { _ = means.reporter.report(&doubted, News::Vouched(stands)).await });
        stands
    }

    fn assign(&self, held: &mut Held, assignment: Assignment) -> Result<()> {
        let id: SandboxId = assignment.sandbox.parse()?;
        match held.sandboxes.get(&id).map(|handle| (handle, handle.epoch())) {
            Some((handle, epoch)) if epoch == Epoch(assignment.epoch) => handle.update(assignment),
            Some((_, epoch)) if epoch > Epoch(assignment.epoch) => {}
            _ => {
                held.release(id.as_str());
                let earlier = held.ending.iter().filter(|(it, _)| it.sandbox() == id.as_str());
                let earlier = earlier.map(|(_, cleared)| cleared.clone()).collect();
                let (handle, life) = sandbox::begin(&self.means, assignment, earlier);
                held.sandboxes.insert(id, handle);
                held.tasks.spawn(life);
            }
        }
        Ok(())
    }

    /// Clears away whatever a crash left of sandboxes that are no longer this worker's.
    fn sweep(&self, held: &mut Held, assignments: &[Assignment]) -> Result<()> {
        let kept = held.sandboxes.values().map(|handle| handle.placement().clone());
        let wanted: BTreeSet<_> = kept.chain(assignments.iter().map(PlacementId::of)).collect();
        for placement in self.means.machine.placements()? {
            if !wanted.contains(&placement) {
                let (means, cleared) = (self.means.clone(), CancellationToken::new());
                held.ending.push((placement.clone(), cleared.clone()));
                held.tasks.spawn(async move {
                    sandbox::clear(&means, &placement).await;
                    cleared.cancel();
                });
            }
        }
        Ok(())
    }

    pub fn census(&self) -> Option<Census> {
        let Held { sandboxes, briefed, .. } = &*self.held.lock();
        let adopting = sandboxes.values().filter(|handle| handle.is_adopting()).count();
        briefed.then_some(Census { held: sandboxes.len() as u64, adopting })
    }

    /// Whether it has had a leader's orders, and has cleared away all that they released.
    pub fn is_in_step(&self) -> bool {
        let held = self.held.lock();
        held.briefed && held.ending.iter().all(|(_, cleared)| cleared.is_cancelled())
    }

    pub fn candidates(&self) -> Vec<Candidate> {
        self.held.lock().sandboxes.values().map(Handle::candidate).collect()
    }

    pub fn latest_orders(&self) -> BTreeMap<PlacementId, Assignment> {
        let held = self.held.lock();
        held.sandboxes.values().map(|it| (it.placement().clone(), it.latest_orders())).collect()
    }

    pub fn door(&self, call: &Call) -> coppice_proto::Result<Arc<Door>> {
        self.find(call, Handle::door)
    }

    pub fn placement(&self, call: &Call) -> coppice_proto::Result<PlacementId> {
        self.find(call, |handle| handle.placement().clone())
    }

    fn find<T>(&self, call: &Call, take: fn(&Handle) -> T) -> coppice_proto::Result<T> {
        let held = self.held.lock();
        let handle = held.sandboxes.get(call.sandbox.as_str());
        handle.filter(|handle| handle.is_meant_by(call)).map(take).ok_or_else(|| {
            Code::StaleEpoch.because(format!("sandbox {} is not on this worker", call.sandbox))
        })
    }

    pub async fn leave(&self) {
        let mut held = std::mem::take(&mut *self.held.lock());
        held.sandboxes.values().for_each(Handle::turn_away);
        held.tasks.shutdown().await;
    }

    /// Ends every VM on the machine, known or not. Their disks stay, for an operator to look at.
    pub async fn abandon(&self) {
        self.leave().await;
        let Means { machine, fence, .. } = &*self.means;
        let placements = machine.placements().unwrap_or_else(|error| {
            tracing::error!("VMs may be left running: {error:#}");
            Vec::new()
        });
        let end = |placement: PlacementId| async move {
            machine.bury(&placement).await;
            _ = fence.let_go(&placement).await;
        };
        join_all(placements.into_iter().map(end)).await;
    }
}
