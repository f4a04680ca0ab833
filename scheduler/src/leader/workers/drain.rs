//! Cordons and drains workers. The log records that a worker is draining and each move under way,
//! so a new leader can continue a drain.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use coppice_proto::{
    Call, Code, Result, SandboxId,
    cluster::{
        Fate, Reason, State, WorkerChange, WorkerRequest, WorkerSandbox, fate::Outcome,
        worker_sandbox::Drain,
    },
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    leader::{
        context::Context,
        fleet::{
            Fleet,
            placement::{Placer, Requirements},
            presence::Liveness,
        },
        proposer::{KeyedMutex, Proposer},
        sandboxes::Sandboxes,
    },
    ledger::Ledger,
    stored::{
        CaptureIds, Command, Evacuate, Relocation, Sandbox, SetAdminState, worker::AdminState,
    },
};

/// The delay between attempts to move stuck sandboxes.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
/// A failed move has paused its guest for nothing, so the delay doubles after each, up to this.
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);

pub struct Drainer {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    sandboxes: Arc<Sandboxes>,
    /// Allows one drain round at a time for each worker.
    rounds: KeyedMutex,
    /// The workers whose drains have a task, each with the sandboxes that it last failed to move.
    draining: Mutex<BTreeMap<String, StuckSandboxes>>,
}

/// By the sandbox's id, with the reason if there is one.
type StuckSandboxes = BTreeMap<String, Option<Reason>>;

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
            rounds: KeyedMutex::default(),
            draining: Mutex::default(),
        }
    }

    /// Carries on with the drains that an earlier leader began.
    pub fn resume_drains(self: &Arc<Self>) {
        let hosts = self.cx.replica.read_local(|ledger| ledger.hosts.clone());
        for (name, _) in
            hosts.iter().filter(|(_, it)| it.worker.admin_state() == AdminState::Draining)
        {
            self.spawn_retry_task(name);
        }
    }

    pub async fn set_admin_state(
        &self,
        request: &WorkerRequest,
        admin_state: AdminState,
    ) -> Result<WorkerChange> {
        let command =
            SetAdminState { worker: request.worker.clone(), admin_state: admin_state.into() };
        let check = |ledger: &Ledger| {
            ledger.host(&command.worker)?.worker.admin_state().transition(&command)
        };
        self.cx.replica.read(check).await??;
        if !request.dry_run {
            self.cx.replica.commit(Command::SetAdminState(command)).await?;
        }
        self.fleet.worker_change(&request.worker, Vec::new())
    }

    pub async fn drain(self: &Arc<Self>, request: &WorkerRequest) -> Result<WorkerChange> {
        let worker = request.worker.as_str();
        // Read the sandboxes before the cordon, so that the answer includes those that a running
        // round moves.
        let mut sandboxes = self.cx.replica.read(|ledger| ledger.placed_on(worker)).await?;
        self.set_admin_state(request, AdminState::Draining).await?;
        if request.dry_run {
            return self.fleet.worker_change(
                worker,
                self.cx.replica.read_local(|ledger| self.predict_drain(ledger, worker)),
            );
        }
        let _round = self.rounds.lock(worker).await;
        self.spawn_retry_task(worker);
        let known = BTreeSet::from_iter(sandboxes.clone());
        let now = self.cx.replica.read_local(|ledger| ledger.placed_on(worker));
        sandboxes.extend(now.into_iter().filter(|id| !known.contains(id)));
        let fates = self.drain_round(worker, sandboxes).await;
        // The end of a term fails every wait, which must not be reported as stuck sandboxes.
        self.cx.replica.read_barrier().await?;
        self.fleet.worker_change(worker, fates)
    }

    /// The sandboxes on a worker, and how far its drain has got with each.
    pub async fn sandboxes_on(&self, call: &Call, worker: &str) -> Result<Vec<WorkerSandbox>> {
        let stuck = self.draining.lock().get(worker).cloned().unwrap_or_default();
        let read = |ledger: &Ledger| {
            let is_draining = ledger.host(worker)?.worker.admin_state() == AdminState::Draining;
            let item = |row: Sandbox| {
                let is_reachable = self.fleet.presence.check_reachable(&row).is_ok();
                let state = if is_reachable { row.state() } else { State::Unreachable };
                let (drain, reason) = match stuck.get(&row.id) {
                    _ if !is_draining => (None, None),
                    _ if state == State::Suspending => (Some(Drain::Moving), None),
                    Some(reason) => (Some(Drain::Stuck), reason.clone()),
                    None => (Some(Drain::Queued), None),
                };
                let target = row.operation().and_then(|it| it.capture()?.move_target());
                WorkerSandbox {
                    target: target.map(str::to_owned),
                    name: row.settings.name.filter(|_| row.tenant == call.tenant),
                    id: row.id,
                    tenant: row.tenant,
                    state: state.into(),
                    size: Some(row.size),
                    drain: drain.map(Into::into),
                    reason,
                }
            };
            Ok(ledger.live_on(worker).map(item).collect())
        };
        self.cx.replica.read(read).await?
    }

    /// Starts a task that retries stuck sandboxes for as long as the worker is draining.
    fn spawn_retry_task(self: &Arc<Self>, worker: &str) {
        match self.draining.lock().entry(worker.to_owned()) {
            Entry::Vacant(drain) => _ = drain.insert(StuckSandboxes::new()),
            Entry::Occupied(_) => return,
        }
        let (drainer, worker) = (self.clone(), worker.to_owned());
        self.cx.spawn(async move {
            let mut delay = MIN_RETRY_DELAY;
            loop {
                sleep(delay).await;
                let _round = drainer.rounds.lock(&worker).await;
                let sandboxes = drainer.cx.replica.read_local(|ledger| {
                    let draining = ledger
                        .host(&worker)
                        .is_ok_and(|it| it.worker.admin_state() == AdminState::Draining);
                    draining.then(|| ledger.placed_on(&worker))
                });
                let Some(sandboxes) = sandboxes else {
                    drainer.draining.lock().remove(&worker);
                    break;
                };
                let fates = drainer.drain_round(&worker, sandboxes).await;
                delay = match fates.iter().any(failed_after_starting) {
                    true => (delay * 2).min(MAX_RETRY_DELAY),
                    false => MIN_RETRY_DELAY,
                };
            }
        });
    }

    async fn drain_round(&self, worker: &str, sandboxes: Vec<SandboxId>) -> Vec<Fate> {
        let moves = stream::iter(sandboxes).map(|id| async move {
            let fate = self.evacuate(worker, id.clone()).await;
            self.record_attempt(worker, &id, fate.as_ref());
            self.sandboxes.wait_for_last_disk(&id).await;
            fate
        });
        let (mut moves, mut fates) =
            (pin!(moves.buffer_unordered(self.concurrent_moves(worker))), Vec::new());
        while let Some(fate) = moves.next().await {
            fates.extend(fate);
        }
        fates
    }

    fn record_attempt(&self, worker: &str, id: &SandboxId, fate: Option<&Fate>) {
        let mut draining = self.draining.lock();
        let Some(stuck) = draining.get_mut(worker) else { return };
        match fate.filter(|fate| fate.outcome() == Outcome::Stuck) {
            Some(fate) => stuck.insert(id.to_string(), fate.reason.clone()),
            None => stuck.remove(id.as_str()),
        };
    }

    fn concurrent_moves(&self, source: &str) -> usize {
        self.cx.replica.read_local(|ledger| {
            let open = ledger.hosts.iter().filter(|(_, host)| host.is_open(None));
            let targets = open
                .map(|(name, _)| name.as_str())
                .filter(|name| self.fleet.presence.liveness(name) == Liveness::Connected);
            self.fleet.capacity.lock().concurrent_moves(source, targets)
        })
    }

    /// Moves one sandbox. Returns `None` if it was deleted meanwhile.
    async fn evacuate(&self, from: &str, id: SandboxId) -> Option<Fate> {
        let now = || {
            self.cx
                .replica
                .read_local(|it| it.sandboxes.get(id.as_str()))
                .filter(|it| it.state() != State::Deleted)
        };
        let call = Call { tenant: now()?.tenant, ..Call::default() };
        let plan = |ledger: &Ledger, sandbox: Sandbox| {
            let relocation = self.plan_move(&mut self.fleet.placer(ledger), &sandbox, from)?;
            let (sandbox, from, capture_ids) = (sandbox.id, from.to_owned(), CaptureIds::random());
            Ok(Command::Evacuate(Evacuate { sandbox, from, capture_ids, relocation }))
        };
        let failure = self.proposer.propose_in_order(&call, id.as_str(), plan).await.err();
        if now()?.reschedule.is_some() {
            // The start on the target failed. Try another worker, or else the one that it came
            // from.
            _ = self.sandboxes.wake(&call, id.as_str()).await;
        }
        let sandbox = now()?;
        let settled =
            sandbox.reschedule.is_none() && self.fleet.presence.check_reachable(&sandbox).is_ok();
        if sandbox.worker() == Some(from) || !settled {
            return Some(sandbox.fate(Outcome::Stuck, failure.map(Into::into)));
        }
        self.cx.replica.feed.wait_for_cleanup(&id).await;
        Some(sandbox.fate(Outcome::Moved, sandbox.reason.clone()))
    }

    fn plan_move(&self, placer: &mut Placer, sandbox: &Sandbox, from: &str) -> Result<Relocation> {
        if sandbox.worker() != Some(from) || sandbox.state() == State::Failed {
            return Ok(Relocation { worker: None });
        }
        let class = placer.ledger.class_of(sandbox);
        let requirements = Requirements {
            excluded: Some(from),
            ..Requirements::new(sandbox.size, class, &sandbox.settings)
        };
        Ok(Relocation { worker: Some(placer.place(&requirements)?.name.clone()) })
    }

    fn predict_drain(&self, ledger: &Ledger, worker: &str) -> Vec<Fate> {
        let mut placer = self.fleet.placer(ledger);
        let fate = |sandbox: Sandbox| {
            let reachable = self.fleet.presence.check_reachable(&sandbox);
            match reachable.and_then(|()| self.plan_move(&mut placer, &sandbox, worker)) {
                Ok(_) => sandbox.fate(Outcome::Moved, None),
                Err(why) => sandbox.fate(Outcome::Stuck, Some(why.into())),
            }
        };
        ledger.live_on(worker).map(fate).collect()
    }
}

/// Whether a move began and failed, as opposed to never beginning because there was no target.
fn failed_after_starting(fate: &Fate) -> bool {
    let never_begun = |reason: &Reason| {
        [Code::NoCapacity, Code::NoCompatibleWorker, Code::WorkerUnreachable]
            .iter()
            .any(|code| reason.is_error(*code))
    };
    fate.outcome() == Outcome::Stuck && !fate.reason.as_ref().is_some_and(never_begun)
}
