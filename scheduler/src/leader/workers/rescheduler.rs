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
        sandbox_report::{Finished, News},
    },
};
use futures::{StreamExt, stream};
use tokio::time::sleep;

use super::authorize::placement_of;
use crate::{
    leader::{
        context::Context,
        fleet::{Fleet, placement::Need, rooms::Room},
        proposer::{Attempt, Plan, Proposer},
        sandboxes::{Demand, Sandboxes},
    },
    ledger::{Index, Ledger},
    raft::now_ms,
    stored::{Command, Mint, Reassign, Sandbox, Suspend, suspension::Cause},
};

const RESCHEDULE_INTERVAL: Duration = Duration::from_millis(250);
const RESTORES_AT_ONCE: usize = 64;
/// Each sandbox that fits nowhere has cost a look at every worker, so many are tried less often.
const REST_FOR_EACH: Duration = Duration::from_millis(1);
/// A start that this many workers have refused fails, so that its caller gets an answer.
const MOST_REFUSALS: u32 = 3;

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
        let (cause, note): (_, fn(&mut Room)) = match request.cause() {
            evict_request::Cause::HostShutdown => (Cause::HostShutdown, Room::note_shutdown),
            evict_request::Cause::MemoryPressure => (Cause::MemoryPressure, Room::note_full),
        };
        // Its next heartbeat will say the same, but the sandbox must not come straight back.
        self.fleet.rooms.lock().change(sandbox.worker().unwrap_or_default(), note);
        self.evict_placement(sandbox, cause).await
    }

    /// Succeeds once the placement has no VM, whatever the reason for that is.
    async fn evict_placement(&self, sandbox: Sandbox, cause: Cause) -> Result<()> {
        let Sandbox { id, tenant, epoch, .. } = sandbox;
        let has_vm = |it: &Sandbox| {
            it.epoch == epoch && it.placement().is_some() && it.state() != State::Failed
        };
        let plan = |_: &Ledger, sandbox: Sandbox| {
            if !has_vm(&sandbox) {
                return Err(Code::StaleEpoch.because("the VM has ended"));
            }
            let (mint, suspension) = (Mint::random(), cause.into());
            Ok(Command::Suspend(Suspend { sandbox: sandbox.id, mint, suspension }))
        };
        let outcome = self.proposer.in_turn(&Call { tenant, ..Call::default() }, &id, plan).await;
        match self.cx.replica.peek(|ledger| ledger.sandboxes.get(&id)).filter(has_vm) {
            Some(_) => outcome.map(drop),
            None => Ok(()),
        }
    }

    /// If a report refuses a start for lack of room, gives that start to another worker. Returns
    /// whether it did.
    pub async fn reassign_refused(&self, report: &SandboxReport) -> bool {
        let refused = matches!(
            &report.news,
            Some(News::Finished(Finished { error: Some(error), .. }))
                if error.is_error(Code::NoCapacity)
        );
        if !refused {
            return false;
        }
        let plan = |ledger: &Ledger| {
            Ok(self.plan_reassign(ledger, report).map_or(Plan::Needs(()), Plan::from))
        };
        let attempt = self.proposer.attempt(&Call::default(), plan).await;
        matches!(attempt, Ok(Attempt::Accepted(..)))
    }

    fn plan_reassign(&self, ledger: &Ledger, report: &SandboxReport) -> Option<Command> {
        let sandbox = ledger.affected_by(report).ok()??;
        let (placement, start) = (sandbox.placement()?, sandbox.operation()?.start()?);
        self.fleet.rooms.lock().change(&placement.worker, Room::note_full);
        if start.refusals() + 1 >= MOST_REFUSALS {
            return None;
        }
        let class = placement.origin.machine.as_ref().and_then(|it| it.class.clone());
        let need = Need {
            closed: Some(&placement.worker),
            ..Need::new(placement.size, class, &sandbox.settings)
        };
        let worker = self.fleet.placer(ledger).place(&need).ok()?.name.clone();
        Some(Command::Reassign(Reassign { sandbox: sandbox.id, epoch: sandbox.epoch, worker }))
    }

    /// Finds workers for the sandboxes that are owed one.
    pub async fn rehouse_regularly(self: Arc<Self>) {
        loop {
            let now_ms = now_ms();
            let due: Vec<_> = self.cx.replica.peek(|ledger| {
                let owed = ledger.sandboxes.keys_from(Index::Owed, 0);
                owed.take_while(|(at, _)| *at <= now_ms)
                    .map(|(_, id)| SandboxId::from_stored(id))
                    .collect()
            });
            let tries =
                stream::iter(due).map(|id| self.rehouse(id)).buffer_unordered(RESTORES_AT_ONCE);
            let rest = tries.fold(RESCHEDULE_INTERVAL, async |rest, tried| match tried {
                Ok(()) => rest,
                Err(_) => rest + REST_FOR_EACH,
            });
            sleep(rest.await).await;
        }
    }

    pub async fn rehouse(&self, id: SandboxId) -> Result<()> {
        let owed =
            |ledger: &Ledger| ledger.sandboxes.get(id.as_str()).filter(|it| it.owed.is_some());
        let Some(Sandbox { tenant, .. }) = self.cx.replica.peek(owed) else { return Ok(()) };
        let plan = |ledger: &Ledger| match owed(ledger) {
            Some(sandbox) => {
                self.sandboxes.plan_restore(ledger, sandbox, Demand::Nobody).map(Plan::from)
            }
            None => Ok(Plan::Needs(())),
        };
        self.proposer.attempt(&Call { tenant, ..Call::default() }, plan).await.map(drop)
    }
}
