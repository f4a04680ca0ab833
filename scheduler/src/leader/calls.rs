//! How a call becomes an entry: plan from the ledger, propose, and plan again if it was outdated.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use coppice_proto::{
    Call, Code, Error, Result, SnapshotId, UploadId,
    cluster::{Route, Snapshot},
};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::Leader;
use crate::{
    feed::{Progress, Topic},
    ledger::Ledger,
    stored::{Answer, Command, Mint, Sandbox},
};

/// A plan is outdated only when another call got ahead, so this many in a row is a storm.
const PLANS: usize = 256;

/// Either the call was accepted, or its plan says what must come first.
pub enum Attempt<Need> {
    Accepted(Progress),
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

impl Leader {
    pub(super) async fn attempt<Need>(
        &self,
        call: &Call,
        plan: impl Fn(&Ledger) -> Result<Plan<Need>>,
    ) -> Result<Attempt<Need>> {
        for _ in 0..PLANS {
            let planned = self.replica.read(&plan).await?;
            // After planning, since the first call may be the very thing that made the plan fail.
            if let Some(first) = self.replica.recall(call)? {
                return Ok(Attempt::Accepted(first));
            }
            match planned? {
                Plan::Needs(need) => return Ok(Attempt::Needs(need)),
                Plan::Propose(command) => {
                    if let Some(progress) = self.replica.propose(call, *command).await? {
                        return Ok(Attempt::Accepted(progress));
                    }
                }
            }
        }
        Err(Code::Unavailable.because("too many calls are changing the same thing; try again"))
    }

    /// For a command that need not wait for an operation.
    pub(super) async fn at_once(
        &self,
        call: &Call,
        plan: impl Fn(&Ledger) -> Result<Command>,
    ) -> Result<Answer> {
        let plan = |ledger: &Ledger| plan(ledger).map(Plan::<std::convert::Infallible>::from);
        let Attempt::Accepted(progress) = self.attempt(call, plan).await?;
        progress.answer().await
    }

    /// For a command that must wait until the sandbox has no operation. Calls go in order.
    pub(super) async fn in_turn(
        &self,
        call: &Call,
        handle: &str,
        plan: impl Fn(&Ledger, Sandbox) -> Result<Command>,
    ) -> Result<Answer> {
        let found = self.replica.read(|ledger| ledger.sandbox(&call.tenant, handle)).await?;
        if let Some(first) = self.replica.recall(call)? {
            return first.answer().await;
        }
        let id = found?.id;
        let plan = |ledger: &Ledger| {
            let sandbox = ledger.live_sandbox(&call.tenant, &id)?;
            self.presence.check_reachable(&sandbox)?;
            match sandbox.operation() {
                Some(_) => Ok(Plan::Needs(())),
                None => plan(ledger, sandbox).map(Plan::from),
            }
        };

        let turn = self.turns.take(&id).await;
        let changes = self.replica.feed.subscribe(Topic::Sandbox(id.clone()));
        let progress = loop {
            match self.attempt(call, &plan).await? {
                Attempt::Accepted(progress) => break progress,
                Attempt::Needs(()) => _ = changes.next().await,
            }
        };
        drop(turn);
        progress.answer().await
    }
}

/// A queue for each sandbox that has calls waiting.
#[derive(Default)]
pub struct Turns(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Turns {
    async fn take(&self, sandbox: &str) -> OwnedMutexGuard<()> {
        let queue = {
            let mut queues = self.0.lock();
            // Sweeping only when the map would grow keeps the cost of a call constant.
            if queues.len() == queues.capacity() {
                queues.retain(|_, queue| queue.strong_count() > 0);
            }
            let queue = queues.get(sandbox).and_then(Weak::upgrade).unwrap_or_default();
            queues.insert(sandbox.to_owned(), Arc::downgrade(&queue));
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
    pub(super) fn into_route(mut self) -> Result<Route> {
        self.routes.pop().ok_or_else(other_kind)
    }

    pub(super) fn into_snapshot(self) -> Result<Snapshot> {
        self.snapshot.ok_or_else(other_kind)
    }
}

fn other_kind() -> Error {
    Code::IdempotencyMismatch.because("the idempotency key was used for another kind of request")
}
