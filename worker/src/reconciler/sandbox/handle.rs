//! Creates the task that owns a sandbox, and the handle through which the reconciler reaches it.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Epoch,
    cluster::{Assignment, Images, sandbox_report::Payload},
};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{CheckpointTimer, FenceRegistration, RequestGate, Sandbox, VmSource, VmState};
use crate::{
    placement::PlacementId,
    reconciler::{
        context::Context,
        eviction::Candidate,
        record::RecordStore,
        standby::{Claim, StandbyHandle, StandbyOffer},
        timeline::Timeline,
    },
};

/// Dropping a handle does nothing to the sandbox. Only [`Self::release`] ends one.
pub struct Handle {
    assignments: watch::Sender<Assignment>,
    /// The revision of the network policy and secrets that is in force.
    enforced: watch::Sender<u64>,
    released: CancellationToken,
    removal: RemovalProgress,
    /// Cancelled once any VM that an earlier process left is taken over, or known to be lost.
    adopted: CancellationToken,
    gate: Arc<RequestGate>,
    timeline: Arc<Timeline>,
    /// Is sent to before `released` is cancelled, if the VM may stay on standby.
    keep: oneshot::Sender<StandbyOffer>,
}

/// How far the removal of a placement has come.
#[derive(Clone)]
pub struct RemovalProgress {
    pub placement: PlacementId,
    /// Cancelled once its guest can never run again in this placement.
    pub halted: CancellationToken,
    /// Cancelled once nothing of it is left, or its VM has been handed over.
    pub cleared: CancellationToken,
    /// Its VM is going to a later placement, which may be running it already.
    pub hands_over: bool,
}

impl RemovalProgress {
    pub fn of(placement: PlacementId) -> Self {
        let cleared = CancellationToken::new();
        Self { placement, halted: cleared.child_token(), cleared, hands_over: false }
    }
}

/// Returns a placement's handle and its task. The task starts no VM until the sandbox's `earlier`
/// placements on this worker have halted. `claim` may deliver the VM of one of them.
pub fn create(
    context: &Arc<Context>,
    assignment: Assignment,
    earlier: Vec<CancellationToken>,
    claim: Option<Claim>,
) -> (Handle, impl Future<Output = ()> + use<>) {
    let Assignment { sandbox, tenant, epoch, .. } = &assignment;
    let span = tracing::info_span!("sandbox", id = sandbox, tenant, epoch);
    let (assignments, updates) = watch::channel(assignment.clone());
    let (keep, mut kept) = oneshot::channel();
    let (context, vm_slot) = (context.clone(), context.backend.clone().vm_slot(updates.clone()));
    let handle = Handle {
        assignments,
        enforced: watch::Sender::default(),
        released: CancellationToken::new(),
        removal: RemovalProgress::of(PlacementId::of(&assignment)),
        adopted: CancellationToken::new(),
        gate: RequestGate::closed(),
        timeline: Timeline::new(updates.clone(), vm_slot.clone()),
        keep,
    };
    let registration = Arc::new(FenceRegistration::new(updates.clone()));
    let mut sandbox = Sandbox {
        context: context.clone(),
        placement: handle.placement().clone(),
        vm_slot: vm_slot.clone(),
        gate: handle.gate.clone(),
        timeline: handle.timeline.clone(),
        registration: registration.clone(),
        assignment: assignment.clone(),
        updates,
        earlier,
        removal: handle.removal.clone(),
        claim,
        vm: VmState::NotStarted,
        source: VmSource::Unknown,
        is_guest_running: false,
        record: RecordStore::default(),
        checkpoints: CheckpointTimer::new(
            context.checkpoint_permits.clone(),
            context.jitter.between(0.75..0.95),
        ),
        finished: None,
        uncommitted: None,
        rebased: None,
        problem: None,
    };
    let (released, enforced) = (handle.released.clone(), handle.enforced.clone());
    let (adopted, timeline) = (handle.adopted.clone(), handle.timeline.clone());
    let gate = handle.gate.clone();
    let task = async move {
        // Neither a change of policy, one of `failover` nor a step's upload may wait for an
        // operation.
        tokio::select! {
            biased;
            () = released.cancelled() => {}
            never = registration.follow(&context) => match never {},
            () = sandbox.run(adopted) => {}
            never = timeline.run(&context, &*vm_slot) => match never {},
            never = vm_slot.enforce_access(&enforced) => match never {},
            never = report_access(&context, &assignment, &enforced) => match never {},
            never = context.usage.follow(&assignment, &*vm_slot) => match never {},
            never = super::idle_time::report(&context, &assignment, &gate) => match never {},
        }
        sandbox.tear_down(kept.try_recv().ok()).await;
    };
    (handle, task.instrument(span))
}

async fn report_access(
    context: &Context,
    of: &Assignment,
    enforced: &watch::Sender<u64>,
) -> Infallible {
    let mut enforced = enforced.subscribe();
    loop {
        let revision = *enforced.borrow_and_update();
        let report = async {
            if revision > 0 {
                _ = context.reporter.report(of, Payload::Enforced(revision)).await;
            }
            pending().await
        };
        tokio::select! {
            biased;
            _ = enforced.changed() => {}
            () = report => {}
        }
    }
}

impl Handle {
    pub fn epoch(&self) -> Epoch {
        Epoch(self.assignments.borrow().epoch)
    }

    pub fn placement(&self) -> &PlacementId {
        &self.removal.placement
    }

    pub fn latest_assignment(&self) -> Assignment {
        self.assignments.borrow().clone()
    }

    pub fn is_adopting(&self) -> bool {
        !self.adopted.is_cancelled()
    }

    pub fn candidate(&self) -> Candidate {
        let assignment = self.assignments.borrow();
        Candidate {
            placement: self.placement().clone(),
            state: assignment.settled(),
            unused_for: match assignment.operation {
                Some(_) => Duration::ZERO,
                None => self.gate.time_unused(),
            },
            assignments: self.assignments.subscribe(),
            cleared: self.removal.cleared.clone(),
        }
    }

    pub fn update(&self, assignment: Assignment) {
        self.assignments.send_replace(assignment);
    }

    /// Whether this placement was already confirmed after the same restore. It may have taken
    /// snapshots since, so the machine cannot be asked again.
    pub fn has_confirmed(&self, unconfirmed: &Assignment) -> bool {
        let last = self.assignments.borrow();
        (last.epoch, last.unconfirmed_in) == (unconfirmed.epoch, unconfirmed.unconfirmed_in)
    }

    /// Reports the enforced revision and the idle time again. They are not in the Raft log, so a
    /// new leader does not know them.
    pub fn resend_to_new_leader(&self) {
        self.enforced.send_modify(|_| {});
        self.gate.idle_since.send_modify(|_| {});
    }

    /// Ends and removes the placement, whatever it is doing.
    pub fn release(self) -> RemovalProgress {
        self.released.cancel();
        self.removal
    }

    /// As [`Self::release`], for a suspend that was committed as `head`. The VM stays on standby if
    /// it is exactly that snapshot.
    pub fn release_to_standby(self, head: Images) -> StandbyHandle {
        let (standby, keep) = StandbyHandle::new(self.removal, &self.assignments.borrow(), head);
        _ = self.keep.send(keep);
        self.released.cancel();
        standby
    }

    pub fn gate(&self) -> Arc<RequestGate> {
        self.gate.clone()
    }

    pub fn timeline(&self) -> Option<Arc<Timeline>> {
        self.assignments.borrow().timeline.as_ref().map(|_| self.timeline.clone())
    }

    /// Whether `call` is meant for this very placement.
    pub fn is_target_of(&self, call: &Call) -> bool {
        let assignment = self.assignments.borrow();
        assignment.epoch == call.epoch && assignment.tenant == call.tenant
    }

    /// Ends the calls in flight, as the worker is stopping.
    pub fn reject_requests(&self) {
        self.gate.close(Code::StaleEpoch.because("the sandbox's worker is stopping"));
        self.gate.abort_requests(Code::WorkerUnreachable.because("the sandbox's worker stopped"));
    }
}
