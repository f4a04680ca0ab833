//! Carries the ledger's effects to the tasks that wait for them. None of it is stored.

mod events;
mod keys;
mod subscribers;
mod traces;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    iter, mem,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{Code, Epoch, Error, Result, SandboxId, cluster::Revocations};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot, watch},
    time::Instant,
};

pub use self::events::Event;
pub use self::keys::KeySubscription;
use self::{
    events::EventBuffer, keys::KeyChanges, subscribers::Subscribers, traces::TraceContexts,
};
use crate::{
    ledger::{Effects, Ledger, Outcome, Ticket},
    stored::{Answer, Position},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Sandbox(SandboxId),
    /// The sandboxes that a worker holds, or has just lost.
    Worker(String),
    /// Every sandbox, the API keys and the tenants.
    Routes,
    /// A volume's head.
    Volume(String),
    Events,
    /// A tenant's part of the event log.
    TenantEvents(String),
    /// The queue of the audit log.
    Audit,
}

#[derive(Default)]
pub struct Feed {
    pub traces: TraceContexts,
    pub keys: KeyChanges,
    /// As in [`Effects`].
    pub changed_volumes: Subscribers<String>,
    pub replaced_roots: Subscribers<Bytes>,
    inner: Mutex<Inner>,
    next_due: watch::Sender<Option<u64>>,
    revocations: watch::Sender<Revocations>,
}

#[derive(Default)]
struct Inner {
    inboxes: HashMap<Topic, Vec<Arc<Inbox>>>,
    callers: BTreeMap<Ticket, Vec<oneshot::Sender<Result<Answer>>>>,
    /// Placements that have ended, and that their workers have not yet cleaned up.
    pending_cleanups: BTreeMap<SandboxId, PendingCleanup>,
    /// For placed sandboxes, the latest access revision that their workers have reported.
    enforced: HashMap<SandboxId, u64>,
    events: EventBuffer,
}

struct PendingCleanup {
    worker: String,
    epoch: Epoch,
    since: Instant,
}

/// The changes are a set, so a slow subscriber misses none and costs at most one id per sandbox.
#[derive(Default)]
struct Inbox {
    changed: Mutex<BTreeSet<SandboxId>>,
    wakeup: Notify,
}

/// A call that has been accepted, and whose answer may come with a later entry.
#[derive(Debug)]
pub enum PendingCall {
    Answered(Box<Answer>),
    Waiting(oneshot::Receiver<Result<Answer>>),
}

impl PendingCall {
    pub async fn answer(self) -> Result<Answer> {
        match self {
            Self::Answered(answer) => Ok(*answer),
            Self::Waiting(answer) => answer.await.unwrap_or_else(|_| Err(stopping())),
        }
    }
}

pub fn stopping() -> Error {
    Code::Unavailable.because("the scheduler is stopping; the call may yet take effect")
}

impl Feed {
    pub fn subscribe(&self, topic: Topic) -> Subscription<'_> {
        let inbox = Arc::<Inbox>::default();
        self.inner.lock().inboxes.entry(topic.clone()).or_default().push(inbox.clone());
        Subscription { feed: self, topic, inbox }
    }

    /// The caller must still hold the ledger's lock, or it could miss the answer.
    pub fn follow(&self, outcome: Outcome) -> PendingCall {
        match outcome {
            Outcome::Done(answer) => PendingCall::Answered(answer),
            Outcome::Pending(ticket) => {
                let (sender, receiver) = oneshot::channel();
                self.inner.lock().callers.entry(ticket).or_default().push(sender);
                PendingCall::Waiting(receiver)
            }
        }
    }

    pub fn publish(&self, effects: Effects) {
        let mut inner = self.inner.lock();
        if !effects.transitions.is_empty() {
            inner.notify(&Topic::Events, None);
        }
        inner.events.record(effects.revision, effects.now_ms, effects.transitions);
        for tenant in effects.event_tenants {
            inner.notify(&Topic::TenantEvents(tenant), None);
        }
        if effects.has_audit_events {
            inner.notify(&Topic::Audit, None);
        }
        for (sandbox, worker, epoch) in effects.pending_cleanups {
            inner.enforced.remove(&sandbox);
            inner
                .pending_cleanups
                .insert(sandbox, PendingCleanup { worker, epoch, since: Instant::now() });
        }
        for (sandbox, workers) in effects.changed {
            let topics = [Topic::Sandbox(sandbox.clone()), Topic::Routes];
            for topic in workers.into_iter().map(Topic::Worker).chain(topics) {
                inner.notify(&topic, Some(&sandbox));
            }
        }
        if let Some(revocations) = effects.revocations {
            self.revocations.send_replace(revocations);
        }
        self.changed_volumes.publish(&effects.changed_volumes);
        self.replaced_roots.publish(&effects.replaced_roots);
        for volume in &effects.changed_volumes {
            inner.notify(&Topic::Volume(volume.clone()), None);
        }
        if effects.keys_changed {
            self.keys.publish(&effects.changed_keys);
            inner.notify(&Topic::Routes, None);
        }
        for (ticket, result) in effects.answers {
            inner.answer(ticket, result);
        }
    }

    /// Fails the calls that wait for an operation, and wakes those queued behind it. The operation
    /// itself stays in the ledger.
    pub fn fail_callers(&self, sandbox: SandboxId, ticket: Ticket, error: Error) {
        let mut inner = self.inner.lock();
        inner.answer(ticket, Err(error));
        inner.notify(&Topic::Sandbox(sandbox), None);
    }

    /// Wakes a topic's subscribers for a change outside the ledger.
    pub fn wake(&self, topic: &Topic) {
        self.inner.lock().notify(topic, None);
    }

    /// Returns a batch of a tenant's events and the cursor to continue from. The cursor is `None`
    /// if there are no new events.
    pub fn events_after(
        &self,
        cursor: Position,
        ledger: &Ledger,
        tenant: &str,
    ) -> Result<(Vec<Event>, Option<Position>)> {
        self.inner.lock().events.after(cursor, ledger.header.revision, tenant)
    }

    /// Fails every pending call.
    pub fn fail_pending_calls(&self) {
        self.inner.lock().callers.clear();
    }

    /// Resynchronises with a ledger that was loaded from a dump, which produces no effects.
    pub fn reset(&self, ledger: &Ledger) {
        self.set_next_due(ledger.next_due());
        self.revocations.send_replace(ledger.revocations());
    }

    pub fn revocations(&self) -> watch::Receiver<Revocations> {
        self.revocations.subscribe()
    }

    pub fn next_due(&self) -> watch::Receiver<Option<u64>> {
        self.next_due.subscribe()
    }

    pub fn set_next_due(&self, due_ms: Option<u64>) {
        self.next_due.send_if_modified(|current| mem::replace(current, due_ms) != due_ms);
    }

    pub fn note_cleared(
        &self,
        sandbox: &SandboxId,
        epoch: Epoch,
        speaks_for: impl Fn(&str) -> bool,
    ) {
        let mut inner = self.inner.lock();
        if inner
            .pending_cleanups
            .get(sandbox)
            .is_some_and(|it| it.epoch <= epoch && speaks_for(&it.worker))
        {
            inner.pending_cleanups.remove(sandbox);
            inner.notify(&Topic::Sandbox(sandbox.clone()), None);
        }
    }

    /// The caller must hold the ledger's lock, and have checked under it that the sandbox is
    /// placed.
    pub fn note_enforced(&self, sandbox: &SandboxId, revision: u64) {
        let mut inner = self.inner.lock();
        let latest = inner.enforced.entry(sandbox.clone()).or_default();
        *latest = revision.max(*latest);
        inner.notify(&Topic::Sandbox(sandbox.clone()), None);
    }

    pub fn enforced(&self, sandbox: &SandboxId) -> u64 {
        self.inner.lock().enforced.get(sandbox).copied().unwrap_or_default()
    }

    /// Stops waiting for cleanups that have been pending for longer than `timeout`.
    pub fn expire_pending_cleanups(&self, timeout: Duration) {
        let mut inner = self.inner.lock();
        let overdue = inner.pending_cleanups.extract_if(.., |_, it| it.since.elapsed() >= timeout);
        for (sandbox, _) in overdue.collect::<Vec<_>>() {
            inner.notify(&Topic::Sandbox(sandbox), None);
        }
    }

    /// Waits until a sandbox's last worker has cleaned it up, or the wait has expired.
    pub async fn wait_for_cleanup(&self, sandbox: &SandboxId) {
        let changes = self.subscribe(Topic::Sandbox(sandbox.clone()));
        while self.inner.lock().pending_cleanups.contains_key(sandbox) {
            changes.next().await;
        }
    }
}

impl Inner {
    fn notify(&self, topic: &Topic, sandbox: Option<&SandboxId>) {
        for inbox in self.inboxes.get(topic).into_iter().flatten() {
            inbox.changed.lock().extend(sandbox.cloned());
            inbox.wakeup.notify_one();
        }
    }

    fn answer(&mut self, ticket: Ticket, result: Result<Answer>) {
        let Some(callers) = self.callers.remove(&ticket) else { return };
        for (result, caller) in iter::repeat_n(result, callers.len()).zip(callers) {
            _ = caller.send(result);
        }
    }
}

pub struct Subscription<'a> {
    feed: &'a Feed,
    topic: Topic,
    inbox: Arc<Inbox>,
}

impl Subscription<'_> {
    /// Waits for a notification, and returns the sandboxes that changed since the last call, if
    /// any.
    pub async fn next(&self) -> BTreeSet<SandboxId> {
        self.inbox.wakeup.notified().await;
        mem::take(&mut self.inbox.changed.lock())
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        let inboxes = &mut self.feed.inner.lock().inboxes;
        if let Some(others) = inboxes.get_mut(&self.topic) {
            others.retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
            if others.is_empty() {
                inboxes.remove(&self.topic);
            }
        }
    }
}
