//! How a call becomes an entry: plan from the ledger, propose, and plan again if it was outdated.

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
    fleet::{Fleet, rooms::Hold},
};
use crate::{
    feed::{Progress, Topic},
    ledger::Ledger,
    stored::{Answer, Command, Mint, Sandbox},
};

/// A plan is outdated only when another call got ahead, so this many in a row is a storm.
const PLANS: usize = 256;
const WHILE_AWAY: Duration = Duration::from_millis(50);

/// Either the call was accepted, or its plan says what must come first.
pub enum Attempt<'a, Need> {
    /// The hold is for a command that takes its room only after an upload.
    Accepted(Progress, Option<Hold<'a>>),
    Needs(Need),
}

pub enum Plan<Need> {
    Propose(Box<Command>),
    Needs(Need),
}

impl<Need> From<Command> for Plan<Need> {
    fn from(command: Command) -> Self {
        Self::Propose(command.into())
    }
}

/// Turns calls into log entries.
pub struct Proposer {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    /// Held from a plan to its hold, so that the next plan counts it. Taken under the ledger's lock.
    planning: Mutex<()>,
    turns: Turns,
}

impl Proposer {
    pub fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            planning: Mutex::default(),
            turns: Turns::default(),
        }
    }

    /// Applying checks a plan again, so only a refusal needs a quorum's word that it is current.
    pub async fn attempt<Need>(
        &self,
        call: &Call,
        plan: impl Fn(&Ledger) -> Result<Plan<Need>>,
    ) -> Result<Attempt<'_, Need>> {
        let mut confirmed = false;
        let mut plans = 0;
        while plans < PLANS {
            let (planned, hold) = self.cx.replica.peek(|ledger| {
                let _planning = self.planning.lock();
                let planned = plan(ledger);
                let hold = match &planned {
                    Ok(Plan::Propose(command)) => Hold::take(&self.fleet.rooms, ledger, command),
                    _ => None,
                };
                (planned, hold)
            });
            // After planning, since the first call may be the very thing that made the plan fail.
            if let Some(first) = self.cx.replica.recall(call)? {
                return Ok(Attempt::Accepted(first, None));
            }
            match planned {
                Ok(Plan::Needs(need)) => return Ok(Attempt::Needs(need)),
                Ok(Plan::Propose(command)) => {
                    self.check_receipts(call)?;
                    plans += 1;
                    let uploads = matches!(*command, Command::Branch(_) | Command::Evacuate(_));
                    if let Some(progress) = self.cx.replica.propose(call, *command).await? {
                        return Ok(Attempt::Accepted(progress, hold.filter(|_| uploads)));
                    }
                }
                // The worker that it needs is away, which never lasts.
                Err(refusal) if refusal.code == Code::Unavailable => sleep(WHILE_AWAY).await,
                Err(refusal) if confirmed => return Err(refusal),
                Err(_) => {
                    self.cx.replica.catch_up().await?;
                    confirmed = true;
                }
            }
        }
        Err(Code::Unavailable.because("too many calls are changing the same thing; try again"))
    }

    /// An answer holds whole sandboxes, and is kept for a day.
    fn check_receipts(&self, call: &Call) -> Result<()> {
        let (tenant, most) = (&call.tenant, self.cx.config.receipt_bytes);
        if call.idempotency.is_none() || self.cx.replica.peek(|it| it.receipt_bytes(tenant)) < most
        {
            return Ok(());
        }
        Err(Code::LimitExceeded.because(format!(
            "the answers kept for the idempotency keys of tenant {tenant} have reached {most} \
             bytes; each is dropped after 24 hours, and a smaller env or policy takes less"
        )))
    }

    /// For a command that need not wait for an operation.
    pub async fn at_once(
        &self,
        call: &Call,
        plan: impl Fn(&Ledger) -> Result<Command>,
    ) -> Result<Answer> {
        let plan = |ledger: &Ledger| plan(ledger).map(Plan::<std::convert::Infallible>::from);
        let Attempt::Accepted(progress, _) = self.attempt(call, plan).await?;
        progress.answer().await
    }

    /// For a command that must wait until the sandbox has no operation. Calls go in order.
    pub async fn in_turn(
        &self,
        call: &Call,
        handle: &str,
        plan: impl Fn(&Ledger, Sandbox) -> Result<Command>,
    ) -> Result<Answer> {
        let find = |ledger: &Ledger| ledger.sandbox(&call.tenant, handle);
        let found = match self.cx.replica.peek(find) {
            Err(_) => self.cx.replica.read(find).await?,
            found => found,
        };
        if let Some(first) = self.cx.replica.recall(call)? {
            return first.answer().await;
        }
        let id = found?.id();
        let plan = |ledger: &Ledger| {
            let sandbox = ledger.live_sandbox(&call.tenant, id.as_str())?;
            self.fleet.presence.check_reachable(&sandbox)?;
            match sandbox.operation() {
                Some(_) => Ok(Plan::Needs(())),
                None => plan(ledger, sandbox).map(Plan::from),
            }
        };

        let turn = self.turns.take(id.as_str()).await;
        let changes = self.cx.replica.feed.subscribe(Topic::Sandbox(id.clone()));
        let (progress, _hold) = loop {
            match self.attempt(call, &plan).await? {
                Attempt::Accepted(progress, hold) => break (progress, hold),
                Attempt::Needs(()) => _ = changes.next().await,
            }
        };
        drop(turn);
        progress.answer().await
    }
}

/// A queue for each sandbox, or worker, that has calls waiting.
#[derive(Default)]
pub struct Turns(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Turns {
    pub async fn take(&self, name: &str) -> OwnedMutexGuard<()> {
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

impl Mint {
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

fn other_kind() -> Error {
    Code::IdempotencyMismatch.because("the idempotency key was used for another kind of request")
}
