//! Finds a new worker for each sandbox that was evicted, refused, failed over or lost.
//!
//! An eviction suspends the sandbox and marks it for rescheduling, as a failover does. One loop
//! then restores all such sandboxes wherever there is capacity.

use std::{sync::Arc, time::Duration};

use coppice_mesh::Peer;
use coppice_proto::{
    Call, Code, Epoch, Result, SandboxId,
    cluster::{
        EvictRequest, SandboxReport, State, evict_request,
        sandbox_report::{Finished, Payload},
    },
};
use futures::{StreamExt, stream};
use tokio::time::sleep;

use super::authorize::placement_of;
use crate::{
    leader::{
        context::Context,
        fleet::{Fleet, capacity::WorkerCapacity, placement::Requirements},
        proposer::{Attempt, Plan, Proposer},
        sandboxes::{RestoreCause, Sandboxes},
    },
    ledger::{Index, Ledger},
    raft::now_ms,
    stored::{CaptureIds, Command, Reassign, Sandbox, Suspend, suspension::Cause},
};

const RESCHEDULE_INTERVAL: Duration = Duration::from_millis(250);
const MAX_CONCURRENT_RESTORES: usize = 64;
/// A sandbox that fits nowhere costs a scan of every worker, so each failure delays the next round.
const DELAY_PER_FAILURE: Duration = Duration::from_millis(1);
/// A start that this many workers have refused fails, so that its caller gets an answer.
const MAX_REFUSALS: u32 = 3;

pub struct Rescheduler {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    sandboxes: Arc<Sandboxes>,
}

impl Rescheduler {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        proposer: &Arc<Proposer>,
        sandboxes: &Arc<Sandboxes>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            proposer: proposer.clone(),
            sandboxes: sandboxes.clone(),
        }
    }

    pub async fn evict(&self, peer: &Peer, request: &EvictRequest) -> Result<()> {
        let find =
            |ledger: &Ledger| placement_of(ledger, peer, &request.sandbox, Epoch(request.epoch));
        let Some(sandbox) = self.cx.replica.read(find).await?? else { return Ok(()) };
        let (cause, note): (_, fn(&mut WorkerCapacity)) = match request.cause() {
            evict_request::Cause::HostShutdown => {
                (Cause::HostShutdown, WorkerCapacity::note_shutdown)
            }
            evict_request::Cause::MemoryPressure => {
                (Cause::MemoryPressure, WorkerCapacity::note_full)
            }
        };
        // Its next heartbeat will say the same, but the sandbox must not come straight back.
        self.fleet.capacity.lock().change(sandbox.worker().unwrap_or_default(), note);
        self.evict_placement(sandbox, cause).await
    }

    /// Succeeds if the placement ends up with no VM, for whatever reason.
    async fn evict_placement(&self, sandbox: Sandbox, cause: Cause) -> Result<()> {
        let Sandbox { id, tenant, epoch, .. } = sandbox;
        let has_vm = |it: &Sandbox| {
            it.epoch == epoch && it.placement().is_some() && it.state() != State::Failed
        };
        let plan = |_: &Ledger, sandbox: Sandbox| {
            if !has_vm(&sandbox) {
                return Err(Code::StaleEpoch.because("the VM has ended"));
            }
            let (capture_ids, suspension) = (CaptureIds::random(), cause.into());
            Ok(Command::Suspend(Suspend { sandbox: sandbox.id, capture_ids, suspension }))
        };
        let outcome =
            self.proposer.propose_in_order(&Call { tenant, ..Call::default() }, &id, plan).await;
        self.sandboxes.wait_for_last_disk(&SandboxId::from_stored(&id)).await;
        match self.cx.replica.read_local(|ledger| ledger.sandboxes.get(&id)).filter(has_vm) {
            Some(_) => outcome.map(drop),
            None => Ok(()),
        }
    }

    /// If a report refuses a start for lack of capacity, gives that start to another worker.
    /// Returns whether it did.
    pub async fn reassign_refused(&self, report: &SandboxReport) -> bool {
        let refused = matches!(
            &report.payload,
            Some(Payload::Finished(Finished { error: Some(error), .. }))
                if error.is_error(Code::NoCapacity)
        );
        if !refused {
            return false;
        }
        let plan = |ledger: &Ledger| {
            Ok(self.plan_reassign(ledger, report).map_or(Plan::Blocked(()), Plan::from))
        };
        let attempt = self.proposer.try_propose(&Call::default(), plan).await;
        matches!(attempt, Ok(Attempt::Accepted(..)))
    }

    fn plan_reassign(&self, ledger: &Ledger, report: &SandboxReport) -> Option<Command> {
        let sandbox = ledger.affected_by(report).ok()??;
        let (placement, start) = (sandbox.placement()?, sandbox.operation()?.start()?);
        self.fleet.capacity.lock().change(&placement.worker, WorkerCapacity::note_full);
        if start.refusals() + 1 >= MAX_REFUSALS {
            return None;
        }
        let class = placement.origin.machine.as_ref().and_then(|it| it.class.clone());
        let requirements = Requirements {
            excluded: Some(&placement.worker),
            ..Requirements::new(placement.size, class, &sandbox.settings)
                .restoring(&placement.origin)
        };
        let worker = self.fleet.placer(ledger).place(&requirements).ok()?.name.clone();
        Some(Command::Reassign(Reassign { sandbox: sandbox.id, epoch: sandbox.epoch, worker }))
    }

    /// Restores the sandboxes that are waiting to be rescheduled.
    pub async fn reschedule_loop(self: Arc<Self>) {
        loop {
            let now_ms = now_ms();
            let due: Vec<_> = self.cx.replica.read_local(|ledger| {
                let reschedule = ledger.sandboxes.keys_from(Index::PendingReschedule, 0);
                reschedule
                    .take_while(|(at, _)| *at <= now_ms)
                    .map(|(_, id)| SandboxId::from_stored(id))
                    .collect()
            });
            let tries = stream::iter(due)
                .map(|id| self.try_reschedule(id))
                .buffer_unordered(MAX_CONCURRENT_RESTORES);
            let delay = tries.fold(RESCHEDULE_INTERVAL, async |delay, tried| match tried {
                Ok(()) => delay,
                Err(_) => delay + DELAY_PER_FAILURE,
            });
            sleep(delay.await).await;
        }
    }

    pub async fn try_reschedule(&self, id: SandboxId) -> Result<()> {
        let reschedule = |ledger: &Ledger| {
            ledger.sandboxes.get(id.as_str()).filter(|it| it.reschedule.is_some())
        };
        let Some(Sandbox { tenant, .. }) = self.cx.replica.read_local(reschedule) else {
            return Ok(());
        };
        let plan = |ledger: &Ledger| match reschedule(ledger) {
            Some(sandbox) => self
                .sandboxes
                .plan_restore(ledger, sandbox, RestoreCause::Reschedule)
                .map(Plan::from),
            None => Ok(Plan::Blocked(())),
        };
        self.proposer.try_propose(&Call { tenant, ..Call::default() }, plan).await.map(drop)
    }
}
