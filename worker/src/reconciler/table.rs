//! The sandboxes that this worker holds, kept in step with the scheduler's assignments.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use coppice_proto::{
    Call, Code, Epoch, SandboxId,
    cluster::{Assignment, AssignmentUpdate, sandbox_report::Payload},
};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{
    context::Context,
    eviction::Candidate,
    sandbox::{self, Handle, RequestGate},
};
use crate::placement::PlacementId;

pub struct SandboxTable {
    context: Arc<Context>,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    sandboxes: BTreeMap<SandboxId, Handle>,
    /// The placements that are being removed. Each token is cancelled once its removal is done.
    removing: Vec<(PlacementId, CancellationToken)>,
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
            self.removing.push((handle.placement().clone(), handle.release()));
        }
    }
}

impl SandboxTable {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, inner: Mutex::default() }
    }

    pub fn apply(&self, mut update: AssignmentUpdate) -> Result<()> {
        let inner = &mut *self.inner.lock();
        while inner.tasks.try_join_next().is_some() {}
        inner.removing.retain(|(_, cleared)| !cleared.is_cancelled());

        let rejected = |it: &mut Assignment| it.unconfirmed_in != 0 && !self.confirm(inner, it);
        let rejected = update.assignments.extract_if(.., rejected).map(|it| it.sandbox);
        // A malformed id cannot be in the table, so there is nothing to release for it.
        let mut released: Vec<SandboxId> =
            rejected.chain(update.released).filter_map(|id| id.parse().ok()).collect();
        if update.complete {
            let kept: BTreeSet<_> = update.assignments.iter().map(|it| &*it.sandbox).collect();
            let gone = inner.sandboxes.keys().filter(|id| !kept.contains(id.as_str()));
            released.extend(gone.cloned());
        }
        released.iter().for_each(|sandbox| inner.release(sandbox));
        if update.complete {
            inner.sandboxes.values().for_each(Handle::resend_to_new_leader);
            self.sweep(inner, &update.assignments)?;
            inner.has_all_assignments = true;
        }
        update.assignments.into_iter().try_for_each(|assignment| self.assign(inner, assignment))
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
                inner.release(&id);
                let earlier = inner.removing.iter().filter(|(it, _)| it.belongs_to(&id));
                let earlier = earlier.map(|(_, cleared)| cleared.clone()).collect();
                let (handle, task) = sandbox::create(&self.context, assignment, earlier);
                inner.sandboxes.insert(id, handle);
                inner.tasks.spawn(task);
            }
        }
        Ok(())
    }

    /// Removes whatever a crash left of sandboxes that are no longer this worker's.
    fn sweep(&self, inner: &mut Inner, assignments: &[Assignment]) -> Result<()> {
        let kept = inner.sandboxes.values().map(|handle| handle.placement().clone());
        let wanted: BTreeSet<_> = kept.chain(assignments.iter().map(PlacementId::of)).collect();
        for placement in self.context.backend.placements()? {
            if !wanted.contains(&placement) {
                let (context, cleared) = (self.context.clone(), CancellationToken::new());
                inner.removing.push((placement.clone(), cleared.clone()));
                inner.tasks.spawn(async move {
                    sandbox::remove(&context, &placement).await;
                    cleared.cancel();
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
        inner.has_all_assignments
            && inner.removing.iter().all(|(_, cleared)| cleared.is_cancelled())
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
