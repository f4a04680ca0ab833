//! Workers that cannot keep a sandbox, or cannot take one, because their host is short of memory or
//! is shutting down.
//!
//! An evicted sandbox is suspended and owed a worker, so it is restored wherever there is room.

use coppice_mesh::Peer;
use coppice_proto::{
    Call, Code, Result,
    cluster::{
        EvictRequest, SandboxReport, State, evict_request,
        sandbox_report::{Finished, News},
    },
};

use super::{
    Leader,
    calls::{Attempt, Plan},
    placement::Need,
    rooms::Room,
    workers::placement_of,
};
use crate::{
    ledger::Ledger,
    stored::{Command, Mint, Reassign, Sandbox, Suspend, suspension::Cause},
};

/// A start that this many workers have refused fails, so that its caller gets an answer.
const MOST_REFUSALS: u32 = 3;

impl Leader {
    pub async fn evict(&self, peer: &Peer, request: &EvictRequest) -> Result<()> {
        let find = |ledger: &Ledger| placement_of(ledger, peer, &request.sandbox, request.epoch);
        let Some(sandbox) = self.replica.read(find).await?? else { return Ok(()) };
        let (cause, note): (_, fn(&mut Room)) = match request.cause() {
            evict_request::Cause::HostShutdown => (Cause::HostShutdown, Room::note_shutdown),
            evict_request::Cause::MemoryPressure => (Cause::MemoryPressure, Room::note_full),
        };
        // Its next heartbeat will say the same, but the sandbox must not come straight back.
        self.rooms.lock().change(sandbox.worker().unwrap_or_default(), note);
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
        let outcome = self.in_turn(&Call { tenant, ..Call::default() }, &id, plan).await;
        match self.replica.peek(|ledger| ledger.sandboxes.get(&id)).filter(has_vm) {
            Some(_) => outcome.map(drop),
            None => Ok(()),
        }
    }

    /// If a report refuses a start for lack of room, gives that start to another worker. Returns
    /// whether it did.
    pub(super) async fn reassign_refused(&self, report: &SandboxReport) -> bool {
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
        let attempt = self.attempt(&Call::default(), plan).await;
        matches!(attempt, Ok(Attempt::Accepted(..)))
    }

    fn plan_reassign(&self, ledger: &Ledger, report: &SandboxReport) -> Option<Command> {
        let sandbox = ledger.affected_by(report).ok()??;
        let (placement, start) = (sandbox.placement()?, sandbox.operation()?.start()?);
        self.rooms.lock().change(&placement.worker, Room::note_full);
        if start.refusals() + 1 >= MOST_REFUSALS {
            return None;
        }
        let class = placement.origin.machine.as_ref().and_then(|it| it.class.clone());
        let need = Need {
            closed: Some(&placement.worker),
            ..Need::new(placement.size, class, &sandbox.settings)
        };
        let worker = self.placer(ledger).place(&need).ok()?.name.clone();
        Some(Command::Reassign(Reassign { sandbox: sandbox.id, epoch: sandbox.epoch, worker }))
    }
}
