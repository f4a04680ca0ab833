//! Cordons, and the emptying of a worker. The log holds only that a worker is draining, and each
//! move under way, so any leader can carry on.

use std::{collections::BTreeSet, pin::pin, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result, SandboxId,
    cluster::{Fate, Reason, State, WorkerChange, WorkerRequest, fate::Outcome},
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    leader::{
        context::Context,
        fleet::{
            Fleet,
            placement::{Need, Placer},
        },
        proposer::{Proposer, Turns},
        sandboxes::Sandboxes,
    },
    ledger::{Index, Ledger},
    stored::{Command, Evacuate, Mint, Relocation, Sandbox, SetDuty, worker::Duty},
};

/// From one worker. Each guest stands still while its changes share the link with the others'.
const MOVES_AT_ONCE: usize = 4;
/// Between tries at what is stuck.
const SHORTEST_REST: Duration = Duration::from_secs(1);
/// A move that fails has stopped its guest for nothing, so the rest after one doubles up to this.
const LONGEST_REST: Duration = Duration::from_mins(5);

pub struct Drainer {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    sandboxes: Arc<Sandboxes>,
    /// A worker has one round of its drain at a time.
    rounds: Turns,
    /// The workers whose drains have a task.
    draining: Mutex<BTreeSet<String>>,
}

impl Drainer {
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
            rounds: Turns::default(),
            draining: Mutex::default(),
        }
    }

    /// Carries on with the drains that an earlier leader began.
    pub fn resume_drains(self: &Arc<Self>) {
        let hosts = self.cx.replica.peek(|ledger| ledger.hosts.clone());
        for (name, _) in hosts.iter().filter(|(_, it)| it.worker.duty() == Duty::Draining) {
            self.keep_draining(name);
        }
    }

    pub async fn set_duty(&self, request: &WorkerRequest, duty: Duty) -> Result<WorkerChange> {
        let order = SetDuty { worker: request.worker.clone(), duty: duty.into() };
        let check = |ledger: &Ledger| ledger.host(&order.worker)?.worker.duty().then(&order);
        self.cx.replica.read(check).await??;
        if !request.dry_run {
            self.cx.replica.commit(Command::SetDuty(order)).await?;
        }
        self.fleet.change_to(&request.worker, Vec::new())
    }

    pub async fn drain(self: &Arc<Self>, request: &WorkerRequest) -> Result<WorkerChange> {
        let worker = request.worker.as_str();
        // Taken before the cordon, so that the answer also tells of what a round under way moves.
        let mut held = self.cx.replica.read(|ledger| ledger.placed_on(worker)).await?;
        self.set_duty(request, Duty::Draining).await?;
        if request.dry_run {
            return self.fleet.change_to(
                worker,
                self.cx.replica.peek(|ledger| self.foresee_drain(ledger, worker)),
            );
        }
        let _round = self.rounds.take(worker).await;
        self.keep_draining(worker);
        let known = BTreeSet::from_iter(held.clone());
        let now = self.cx.replica.peek(|ledger| ledger.placed_on(worker));
        held.extend(now.into_iter().filter(|id| !known.contains(id)));
        let fates = self.drain_round(worker, held).await;
        // The end of a term fails every wait, which is not to say that anything is stuck.
        self.cx.replica.catch_up().await?;
        self.fleet.change_to(worker, fates)
    }

    /// Tries again at what is stuck, for as long as the worker is draining.
    fn keep_draining(self: &Arc<Self>, worker: &str) {
        if !self.draining.lock().insert(worker.to_owned()) {
            return;
        }
        let (drainer, worker) = (self.clone(), worker.to_owned());
        self.cx.spawn(async move {
            let mut rest = SHORTEST_REST;
            loop {
                sleep(rest).await;
                let _round = drainer.rounds.take(&worker).await;
                let held = drainer.cx.replica.peek(|ledger| {
                    let draining =
                        ledger.host(&worker).is_ok_and(|it| it.worker.duty() == Duty::Draining);
                    draining.then(|| ledger.placed_on(&worker))
                });
                let Some(held) = held else {
                    drainer.draining.lock().remove(&worker);
                    break;
                };
                let fates = drainer.drain_round(&worker, held).await;
                rest = match fates.iter().any(was_disturbed) {
                    true => (rest * 2).min(LONGEST_REST),
                    false => SHORTEST_REST,
                };
            }
        });
    }

    async fn drain_round(&self, worker: &str, held: Vec<SandboxId>) -> Vec<Fate> {
        let moves = stream::iter(held).map(|id| self.evacuate(worker, id));
        let (mut moves, mut fates) = (pin!(moves.buffer_unordered(MOVES_AT_ONCE)), Vec::new());
        while let Some(fate) = moves.next().await {
            fates.extend(fate);
        }
        fates
    }

    /// Has no fate if it was deleted meanwhile.
    async fn evacuate(&self, from: &str, id: SandboxId) -> Option<Fate> {
        let now = || {
            self.cx
                .replica
                .peek(|it| it.sandboxes.get(id.as_str()))
                .filter(|it| it.state() != State::Deleted)
        };
        let call = Call { tenant: now()?.tenant, ..Call::default() };
        let plan = |ledger: &Ledger, sandbox: Sandbox| {
            let relocation = self.plan_move(&mut self.fleet.placer(ledger), &sandbox, from)?;
            let (sandbox, from, mint) = (sandbox.id, from.to_owned(), Mint::random());
            Ok(Command::Evacuate(Evacuate { sandbox, from, mint, relocation }))
        };
        let failure = self.proposer.in_turn(&call, id.as_str(), plan).await.err();
        if now()?.owed.is_some() {
            // Its start failed. Another worker may do better, or else its own will take it back.
            _ = self.sandboxes.wake(&call, id.as_str()).await;
        }
        let sandbox = now()?;
        let settled =
            sandbox.owed.is_none() && self.fleet.presence.check_reachable(&sandbox).is_ok();
        if sandbox.worker() == Some(from) || !settled {
            return Some(sandbox.fate(Outcome::Stuck, failure.map(Into::into)));
        }
        self.cx.replica.feed.cleared(&id).await;
        Some(sandbox.fate(Outcome::Moved, sandbox.reason.clone()))
    }

    fn plan_move(&self, placer: &mut Placer, sandbox: &Sandbox, from: &str) -> Result<Relocation> {
        if sandbox.worker() != Some(from) || sandbox.state() == State::Failed {
            return Ok(Relocation { worker: None });
        }
        let class = placer.ledger.class_of(sandbox);
        let need = Need { closed: Some(from), ..Need::new(sandbox.size, class, &sandbox.settings) };
        Ok(Relocation { worker: Some(placer.place(&need)?.name.clone()) })
    }

    fn foresee_drain(&self, ledger: &Ledger, worker: &str) -> Vec<Fate> {
        let mut placer = self.fleet.placer(ledger);
        let fate = |sandbox: Sandbox| {
            let reachable = self.fleet.presence.check_reachable(&sandbox);
            match reachable.and_then(|()| self.plan_move(&mut placer, &sandbox, worker)) {
                Ok(_) => sandbox.fate(Outcome::Moved, None),
                Err(why) => sandbox.fate(Outcome::Stuck, Some(why.into())),
            }
        };
        ledger.sandboxes.find(Index::Worker(worker)).map(fate).collect()
    }
}

/// Whether a move was begun and failed, as against never begun for want of a place.
fn was_disturbed(fate: &Fate) -> bool {
    let never_begun = |reason: &Reason| {
        [Code::NoCapacity, Code::NoCompatibleWorker, Code::WorkerUnreachable]
            .iter()
            .any(|code| reason.is_error(*code))
    };
    fate.outcome() == Outcome::Stuck && !fate.reason.as_ref().is_some_and(never_begun)
}
