//! The sandboxes that this worker holds, kept in step with the scheduler's assignments.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use coppice_proto::{
    Call, Code, Epoch, SandboxId,
    cluster::{Assignment, AssignmentUpdate, Empty, Images, Standby, sandbox_report::Payload},
};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::{
    context::Context,
    eviction::Candidate,
    sandbox::{self, Handle, RemovalProgress, RequestGate},
    standby::{Claim, DropReason, StandbyHandle},
    timeline::Timeline,
};
use crate::placement::PlacementId;

pub struct SandboxTable {
    context: Arc<Context>,
    inner: Mutex<Inner>,
    standby_added: Notify,
}

#[derive(Default)]
struct Inner {
    sandboxes: BTreeMap<SandboxId, Handle>,
    /// No sandbox is both here and in `sandboxes`.
    standbys: BTreeMap<SandboxId, StandbyHandle>,
    /// The placements that are being removed, or are handing their VM over.
    removing: Vec<RemovalProgress>,
    tasks: JoinSet<()>,
    /// A leader has sent the complete list of this worker's sandboxes.
    has_all_assignments: bool,
}

pub struct SandboxCounts {
    pub held: u64,
    /// How many have a VM from an earlier process that is not adopted yet.
    pub adopting: usize,
}

impl Inner {
    fn release(&mut self, sandbox: &SandboxId) {
        if let Some(handle) = self.sandboxes.remove(sandbox) {
            self.removing.push(handle.release());
        }
        self.end_standby(sandbox, DropReason::Released);
    }

    fn end_standby(
        &mut self,
        sandbox: &SandboxId,
        reason: DropReason,
    ) -> Option<CancellationToken> {
        let removal = self.standbys.remove(sandbox)?.end(reason);
        self.removing.push(removal.clone());
        Some(removal.cleared)
    }

    /// Returns whether the sandbox has a standby VM of this epoch. If its placement of that epoch
    /// has not been released yet, this first releases it to standby.
    fn ensure_standby(&mut self, id: &SandboxId, epoch: Epoch, head: Option<Images>) -> bool {
        if self.sandboxes.get(id).is_some_and(|handle| handle.epoch() == epoch)
            && let Some(handle) = self.sandboxes.remove(id)
        {
            self.standbys.insert(id.clone(), handle.release_to_standby(head.unwrap_or_default()));
        }
        self.standbys.get(id).is_some_and(|standby| standby.epoch == epoch)
    }

    /// Has the standby VM that a start names handed over to it.
    fn claim(&mut self, id: &SandboxId, start: &Assignment) -> Option<Claim> {
        // If the resume closely followed the suspend, this is the first news of either.
        if !self.ensure_standby(id, Epoch(start.claimed_standby?), start.head.clone()) {
            return None;
        }
        let standby = self.standbys.remove(id)?;
        self.removing.push(RemovalProgress { hands_over: true, ..standby.removal.clone() });
        Some(standby.hand_over(start))
    }
}

impl SandboxTable {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, inner: Mutex::default(), standby_added: Notify::new() }
    }

    pub fn apply(&self, mut update: AssignmentUpdate) -> Result<()> {
        let inner = &mut *self.inner.lock();
        while inner.tasks.try_join_next().is_some() {}
        inner.removing.retain(|it| !it.cleared.is_cancelled());

        let standbys = update.standbys.into_iter().filter_map(|it| self.keep_standby(inner, it));
        let standbys = BTreeSet::from_iter(standbys);
        let rejected = |it: &mut Assignment| it.unconfirmed_in != 0 && !self.confirm(inner, it);
        let rejected = update.assignments.extract_if(.., rejected).map(|it| it.sandbox);
        // A malformed id cannot be in the table, so there is nothing to release for it.
        let mut released: Vec<SandboxId> =
            rejected.chain(update.released).filter_map(|id| id.parse().ok()).collect();
        if update.complete {
            let kept: BTreeSet<_> = update.assignments.iter().map(|it| &*it.sandbox).collect();
            let held = inner.sandboxes.keys().chain(inner.standbys.keys());
            released.extend(held.filter(|id| !kept.contains(id.as_str())).cloned());
        }
        released.retain(|sandbox| !standbys.contains(sandbox));
        released.iter().for_each(|sandbox| inner.release(sandbox));
        if update.complete {
            inner.sandboxes.values().for_each(Handle::resend_to_new_leader);
            self.sweep(inner, &update.assignments)?;
            inner.has_all_assignments = true;
        }
        update.assignments.into_iter().try_for_each(|assignment| self.assign(inner, assignment))
    }

    /// Returns the sandbox's id if its VM is kept. Otherwise tells the scheduler that it is gone.
    fn keep_standby(&self, inner: &mut Inner, standby: Standby) -> Option<SandboxId> {
        let Standby { sandbox, epoch, head } = standby;
        let id: SandboxId = sandbox.parse().ok()?;
        if !self.context.lease.is_shutting_down() && inner.ensure_standby(&id, Epoch(epoch), head) {
            self.standby_added.notify_one();
            return Some(id);
        }
        let (context, about) =
            (self.context.clone(), Assignment { sandbox, epoch, ..Assignment::default() });
        inner.tasks.spawn(async move {
            _ = context.reporter.report(&about, Payload::StandbyEnded(Empty {})).await
        });
        None
    }

    /// Ends up to `count` standby VMs, each the oldest of the tenant that has the most. So no
    /// tenant can push out the others'. Each token is cancelled once one is gone.
    pub fn end_standbys(&self, count: usize, reason: DropReason) -> Vec<CancellationToken> {
        let inner = &mut *self.inner.lock();
        let mut newest_first = Vec::from_iter(&inner.standbys);
        newest_first.sort_by_key(|(_, standby)| Reverse(standby.since));
        let (mut counts, mut victims) = (BTreeMap::<&str, usize>::new(), Vec::new());
        for (id, standby) in newest_first {
            let place_in_tenant = counts.entry(&standby.tenant).or_default();
            *place_in_tenant += 1;
            victims.push((Reverse(*place_in_tenant), standby.since, id.clone()));
        }
        victims.sort();
        victims.iter().take(count).filter_map(|(.., id)| inner.end_standby(id, reason)).collect()
    }

    /// Returns the number of standby VMs as soon as there is one. It forgets those that have ended
    /// by themselves.
    pub async fn wait_for_standbys(&self) -> usize {
        loop {
            {
                let standbys = &mut self.inner.lock().standbys;
                standbys.retain(|_, standby| !standby.removal.cleared.is_cancelled());
                if !standbys.is_empty() {
                    return standbys.len();
                }
            }
            self.standby_added.notified().await;
        }
    }

    /// Checks whether a placement that the scheduler restored from a backup matches the VM here.
    /// Reports the answer, and returns it.
    fn confirm(&self, inner: &mut Inner, unconfirmed: &Assignment) -> bool {
        let handle = inner.sandboxes.get(unconfirmed.sandbox.as_str());
        let is_valid = handle.is_some_and(|handle| handle.has_confirmed(unconfirmed))
            || self.context.backend.confirms(unconfirmed);
        let (context, unconfirmed) = (self.context.clone(), unconfirmed.clone());
        inner.tasks.spawn(async move {
            _ = context.reporter.report(&unconfirmed, Payload::Confirmed(is_valid)).await
        });
        is_valid
    }

    fn assign(&self, inner: &mut Inner, assignment: Assignment) -> Result<()> {
        let id: SandboxId = assignment.sandbox.parse()?;
        match inner.sandboxes.get(&id).map(|handle| (handle, handle.epoch())) {
            Some((handle, epoch)) if epoch == Epoch(assignment.epoch) => handle.update(assignment),
            Some((_, epoch)) if epoch > Epoch(assignment.epoch) => {}
            _ => {
                let claim = inner.claim(&id, &assignment);
                inner.release(&id);
                let earlier = inner.removing.iter().filter(|it| it.placement.belongs_to(&id));
                let earlier = earlier.map(|it| it.halted.clone()).collect();
                let (handle, task) = sandbox::create(&self.context, assignment, earlier, claim);
                inner.sandboxes.insert(id, handle);
                inner.tasks.spawn(task);
            }
        }
        Ok(())
    }

    /// Removes whatever a crash left of sandboxes that are no longer this worker's.
    fn sweep(&self, inner: &mut Inner, assignments: &[Assignment]) -> Result<()> {
        let kept = inner.sandboxes.values().map(Handle::placement);
        let kept = kept.chain(inner.standbys.values().map(|it| &it.removal.placement));
        // One of these may be handing its VM over at this moment.
        let kept = kept.chain(inner.removing.iter().map(|it| &it.placement)).cloned();
        let wanted: BTreeSet<_> = kept.chain(assignments.iter().map(PlacementId::of)).collect();
        for placement in self.context.backend.placements()? {
            if !wanted.contains(&placement) {
                let (context, removal) = (self.context.clone(), RemovalProgress::of(placement));
                inner.removing.push(removal.clone());
                inner.tasks.spawn(async move {
                    sandbox::remove(&context, &removal.placement).await;
                    removal.cleared.cancel();
                });
            }
        }
        Ok(())
    }

    pub fn counts(&self) -> Option<SandboxCounts> {
        let Inner { sandboxes, has_all_assignments, .. } = &*self.inner.lock();
        let adopting = sandboxes.values().filter(|handle| handle.is_adopting()).count();
        has_all_assignments.then_some(SandboxCounts { held: sandboxes.len() as u64, adopting })
    }

    /// Whether a complete update has arrived, and every placement that it released has been
    /// removed.
    pub fn is_synced(&self) -> bool {
        let inner = self.inner.lock();
        inner.has_all_assignments && inner.removing.iter().all(|it| it.cleared.is_cancelled())
    }

    pub fn candidates(&self) -> Vec<Candidate> {
        self.inner.lock().sandboxes.values().map(Handle::candidate).collect()
    }

    pub fn latest_assignments(&self) -> BTreeMap<PlacementId, Assignment> {
        let inner = self.inner.lock();
        inner
            .sandboxes
            .values()
            .map(|it| (it.placement().clone(), it.latest_assignment()))
            .collect()
    }

    pub fn gate(&self, call: &Call) -> coppice_proto::Result<Arc<RequestGate>> {
        self.find(call, Handle::gate)
    }

    pub fn timeline(&self, call: &Call) -> coppice_proto::Result<Option<Arc<Timeline>>> {
        self.find(call, Handle::timeline)
    }

    pub fn placement(&self, call: &Call) -> coppice_proto::Result<PlacementId> {
        self.find(call, |handle| handle.placement().clone())
    }

    fn find<T>(&self, call: &Call, take: fn(&Handle) -> T) -> coppice_proto::Result<T> {
        let inner = self.inner.lock();
        let handle = inner.sandboxes.get(call.sandbox.as_str());
        handle.filter(|handle| handle.is_target_of(call)).map(take).ok_or_else(|| {
            Code::StaleEpoch.because(format!("sandbox {} is not on this worker", call.sandbox))
        })
    }

    pub async fn stop(&self) {
        let mut inner = std::mem::take(&mut *self.inner.lock());
        inner.sandboxes.values().for_each(Handle::reject_requests);
        inner.tasks.shutdown().await;
        // No later worker wants these VMs, so they must not wait for one to remove them.
        let unwanted = inner.standbys.values().map(|it| &it.removal).chain(&inner.removing);
        let unwanted = unwanted.filter(|it| !it.cleared.is_cancelled() && !it.hands_over);
        join_all(unwanted.map(|it| sandbox::remove(&self.context, &it.placement))).await;
    }

    /// Ends every VM on the machine, known or not. Their disks stay, for an operator to look at.
    pub async fn stop_all_vms(&self) {
        self.stop().await;
        let Context { backend, fence, .. } = &*self.context;
        let placements = backend.placements().unwrap_or_else(|error| {
            tracing::error!("VMs may be left running: {error:#}");
            Vec::new()
        });
        let end = |placement: PlacementId| async move {
            backend.stop_vm(&placement).await;
            _ = fence.unregister(&placement).await;
        };
        join_all(placements.into_iter().map(end)).await;
    }
}
