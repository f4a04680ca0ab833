//! Turns a call into a log entry: plans it from the ledger, proposes it, and plans again if the
//! ledger changed in between.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use coppice_proto::{
    Call, Code, Error, Result, SnapshotId, UploadId,
    cluster::{Route, Snapshot},
};
use parking_lot::Mutex;
use tokio::{sync::OwnedMutexGuard, time::sleep};

use super::{
    context::Context,
    fleet::{Fleet, capacity::Reservation},
};
use crate::{
    feed::{PendingCall, Topic},
    ledger::Ledger,
    stored::{Answer, CaptureIds, Command, Sandbox},
};

/// A plan is outdated only when another call committed first, so this many in a row means heavy
/// contention.
const MAX_PLANS: usize = 256;
const DISCONNECTED_RETRY: Duration = Duration::from_millis(50);

/// Either the call was accepted, or something blocks it.
pub enum Attempt<'a, Blocker> {
    /// The reservation is kept for a command that uses its capacity only after an upload.
    Accepted(PendingCall, Option<Reservation<'a>>),
    Blocked(Blocker),
}

pub enum Plan<Blocker> {
    Propose(Box<Command>),
    Blocked(Blocker),
}

impl<Blocker> From<Command> for Plan<Blocker> {
    fn from(command: Command) -> Self {
        Self::Propose(command.into())
    }
}

/// Proposes commands on behalf of calls.
pub struct Proposer {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    /// Held from planning until the plan's capacity is reserved, so that the next plan counts it.
    /// It is taken under the ledger's lock.
    planning: Mutex<()>,
    sandbox_locks: KeyedMutex,
}

impl Proposer {
    pub fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            planning: Mutex::default(),
            sandbox_locks: KeyedMutex::default(),
        }
    }

    /// Plans from local state. The ledger checks the plan again as it applies it, so only a refusal
    /// needs a quorum to confirm that the state was current.
    pub async fn try_propose<Blocker>(
        &self,
        call: &Call,
        plan: impl Fn(&Ledger) -> Result<Plan<Blocker>>,
    ) -> Result<Attempt<'_, Blocker>> {
        let mut confirmed = false;
        let mut plans = 0;
        while plans < MAX_PLANS {
            let (planned, reservation) = self.cx.replica.read_local(|ledger| {
                let _planning = self.planning.lock();
                let planned = plan(ledger).and_then(|planned| {
                    if let Plan::Propose(command) = &planned {
                        self.cx.check_usage_backlog(ledger, command)?;
                    }
                    Ok(planned)
                });
                let reservation = match &planned {
                    Ok(Plan::Propose(command)) => {
                        Reservation::take(&self.fleet.capacity, ledger, command)
                    }
                    _ => None,
                };
                (planned, reservation)
            });
            // Look for the original call after planning, since that call may be what made the plan
            // fail.
            if let Some(first) = self.cx.replica.find_original_call(call)? {
                return Ok(Attempt::Accepted(first, None));
            }
            match planned {
                Ok(Plan::Blocked(blocker)) => return Ok(Attempt::Blocked(blocker)),
                Ok(Plan::Propose(command)) => {
                    self.check_receipts(call)?;
                    plans += 1;
                    let uploads = matches!(*command, Command::Branch(_) | Command::Evacuate(_));
                    if let Some(pending) = self.cx.replica.propose(call, *command).await? {
                        return Ok(Attempt::Accepted(pending, reservation.filter(|_| uploads)));
                    }
                }
                // The worker that the plan needs is disconnected. It will soon be back, or be
                // unreachable.
                Err(refusal) if refusal.code == Code::Unavailable => {
                    sleep(DISCONNECTED_RETRY).await
                }
                Err(refusal) if confirmed => return Err(refusal),
                Err(_) => {
                    self.cx.replica.read_barrier().await?;
                    confirmed = true;
                }
            }
        }
        Err(Code::Unavailable.because("too many calls are changing the same thing; try again"))
    }

    /// Limits the memory of idempotency receipts, which hold whole sandboxes and are kept for a
    /// day.
    fn check_receipts(&self, call: &Call) -> Result<()> {
        let (tenant, max) = (&call.tenant, self.cx.config.receipt_bytes);
        if call.idempotency.is_none()
            || self.cx.replica.read_local(|it| it.receipt_bytes(tenant)) < max
        {
            return Ok(());
        }
        Err(Code::LimitExceeded.because(format!(
            "the answers kept for the idempotency keys of tenant {tenant} have reached {max} \
             bytes; each is dropped after 24 hours, and a smaller env or policy takes less"
        )))
    }

    /// Proposes a command that need not wait for the sandbox's current operation.
    pub async fn propose_now(
        &self,
        call: &Call,
        plan: impl Fn(&Ledger) -> Result<Command>,
    ) -> Result<Answer> {
        let plan = |ledger: &Ledger| plan(ledger).map(Plan::<std::convert::Infallible>::from);
        let Attempt::Accepted(pending, _) = self.try_propose(call, plan).await?;
        pending.answer().await
    }

    /// Proposes a command once the sandbox has no operation. Calls are served in order of arrival.
    pub async fn propose_in_order(
        &self,
        call: &Call,
        id_or_name: &str,
        plan: impl Fn(&Ledger, Sandbox) -> Result<Command>,
    ) -> Result<Answer> {
        let find = |ledger: &Ledger| ledger.view(call)?.sandbox(id_or_name);
        let found = match self.cx.replica.read_local(find) {
            Err(_) => self.cx.replica.read(find).await?,
            found => found,
        };
        if let Some(first) = self.cx.replica.find_original_call(call)? {
            return first.answer().await;
        }
        let id = found?.id();
        let plan = |ledger: &Ledger| {
            let sandbox = ledger.view(call)?.live_sandbox(id.as_str())?;
            self.fleet.presence.check_reachable(&sandbox)?;
            match sandbox.operation() {
                Some(_) => Ok(Plan::Blocked(())),
                None => plan(ledger, sandbox).map(Plan::from),
            }
        };

        let lock = self.sandbox_locks.lock(id.as_str()).await;
        let changes = self.cx.replica.feed.subscribe(Topic::Sandbox(id.clone()));
        let (pending, _reservation) = loop {
            match self.try_propose(call, &plan).await? {
                Attempt::Accepted(pending, reservation) => break (pending, reservation),
                Attempt::Blocked(()) => _ = changes.next().await,
            }
        };
        drop(lock);
        pending.answer().await
    }
}

/// A fair mutex for each key, such as a sandbox's id or a worker's name.
#[derive(Default)]
pub struct KeyedMutex(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl KeyedMutex {
    pub async fn lock(&self, name: &str) -> OwnedMutexGuard<()> {
        let queue = {
            let mut queues = self.0.lock();
            // Sweeping only when the map would grow keeps the cost of a call constant.
            if queues.len() == queues.capacity() {
                queues.retain(|_, queue| queue.strong_count() > 0);
            }
            let queue = queues.get(name).and_then(Weak::upgrade).unwrap_or_default();
            queues.insert(name.to_owned(), Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }
}

impl CaptureIds {
    pub fn random() -> Self {
        Self { upload: UploadId::random().into(), snapshot: SnapshotId::random().into() }
    }
}

impl Answer {
    pub fn into_route(mut self) -> Result<Route> {
        self.routes.pop().ok_or_else(other_kind)
    }

    pub fn into_snapshot(self) -> Result<Snapshot> {
        self.snapshot.ok_or_else(other_kind)
    }
}

pub fn other_kind() -> Error {
    Code::IdempotencyMismatch.because("the idempotency key was used for another kind of request")
}
