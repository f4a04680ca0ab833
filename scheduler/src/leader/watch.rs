//! The streams that gateways follow: routes and keys for themselves, and events for their clients.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    iter,
    sync::Arc,
    time::Duration,
};

use async_stream::try_stream;
use bytes::Bytes;
use coppice_proto::{
    Code, Result, SandboxId,
    cluster::{self, ApiKey, LifecycleEvent, RouteUpdate, Tenant, WatchEventsRequest},
};
use futures::Stream;
use prost::Message;
use tokio::time::Instant;

use super::{context::Context, queries::MESSAGE_BYTES, tenants::with_id};
use crate::{
    feed::{Event, EventCursor, Topic},
    ledger::{Ledger, has_all},
    raft::now_ms,
};

/// How often a stream with no matching events gets a new cursor, so that its old one does not
/// expire.
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(1);

/// What one gateway has been sent, and what is still queued for it.
#[derive(Default)]
struct WatchState {
    keys_revision: Option<u64>,
    known_keys: BTreeMap<Bytes, ApiKey>,
    known_tenants: BTreeMap<String, Tenant>,
    tenants: VecDeque<Tenant>,
    keys: VecDeque<ApiKey>,
    sandboxes: BTreeSet<SandboxId>,
}

impl WatchState {
    fn next(&mut self, ledger: &Ledger) -> RouteUpdate {
        let revision = Some(ledger.header.keys_revision);
        let mut update = RouteUpdate::default();
        if self.keys.is_empty() && self.keys_revision != revision {
            self.keys_revision = revision;
            update.revoked = self.queue_changes(ledger);
        }
        let mut budget = MESSAGE_BYTES;
        fill(&mut update.tenants, &mut budget, iter::from_fn(|| self.tenants.pop_front()));
        fill(&mut update.keys, &mut budget, iter::from_fn(|| self.keys.pop_front()));
        let rows = iter::from_fn(|| self.sandboxes.pop_first())
            .filter_map(|id| ledger.sandboxes.get(id.as_str()));
        fill(&mut update.routes, &mut budget, rows.map(|row| ledger.route(&row)));
        update
    }

    /// Queues what has changed, and returns the digests that are gone.
    fn queue_changes(&mut self, ledger: &Ledger) -> Vec<Bytes> {
        for tenant in ledger.tenants.all().map(Tenant::from) {
            if self.known_tenants.insert(tenant.name.clone(), tenant.clone()).as_ref()
                != Some(&tenant)
            {
                self.tenants.push_back(tenant);
            }
        }
        let mut gone = std::mem::take(&mut self.known_keys);
        for key in ledger.keys.all() {
            if gone.remove(&key.digest).as_ref() != Some(&key) {
                self.keys.push_back(with_id(key.clone()));
            }
            self.known_keys.insert(key.digest.clone(), key);
        }
        gone.into_keys().collect()
    }

    fn is_complete(&self, ledger: &Ledger) -> bool {
        let current = self.keys_revision == Some(ledger.header.keys_revision);
        current && self.tenants.is_empty() && self.keys.is_empty() && self.sandboxes.is_empty()
    }
}

fn fill<T: Message>(into: &mut Vec<T>, budget: &mut usize, mut from: impl Iterator<Item = T>) {
    while *budget > 0
        && let Some(item) = from.next()
    {
        *budget = budget.saturating_sub(item.encoded_len());
        into.push(item);
    }
}

pub struct Watches {
    cx: Arc<Context>,
}

impl Watches {
    pub fn new(cx: &Arc<Context>) -> Self {
        Self { cx: cx.clone() }
    }

    /// Streams the keys, tenants and placed sandboxes, and then each change. Routes are never
    /// marked unreachable here, because an ingress may reach a worker that the scheduler cannot.
    pub fn routes(self: Arc<Self>) -> impl Stream<Item = Result<RouteUpdate>> {
        try_stream! {
            let changes = self.cx.replica.feed.subscribe(Topic::Routes);
            let sandboxes = self.cx.replica.read(Ledger::placed).await?.into_iter().collect();
            let mut state = WatchState { sandboxes, ..WatchState::default() };
            let (mut members, mut first, mut caught_up) = (self.cx.replica.endpoints(), true, false);
            let mut schedulers = members.borrow_and_update().clone();
            let mut revoked = self.cx.replica.feed.revocations();
            let mut revocations = Some(revoked.borrow_and_update().clone());
            loop {
                let (mut update, complete) =
                    self.cx.replica.read_local(|ledger| (state.next(ledger), state.is_complete(ledger)));
                if std::mem::take(&mut first) {
                    (update.reset, update.port_key) = (true, self.cx.keys.port_key());
                }
                caught_up |= complete;
                (update.schedulers, update.revocations) = (std::mem::take(&mut schedulers), revocations.take());
                yield RouteUpdate { caught_up, ..update };
                if complete {
                    tokio::select! {
                        biased;
                        Ok(()) = members.changed() => schedulers = members.borrow_and_update().clone(),
                        Ok(()) = revoked.changed() => revocations = Some(revoked.borrow_and_update().clone()),
                        changed = changes.next() => state.sandboxes = changed,
                    }
                }
            }
        }
    }

    /// Streams a tenant's events after a cursor. Event ids are the same on every member.
    pub async fn events(
        self: Arc<Self>,
        tenant: String,
        request: WatchEventsRequest,
    ) -> Result<impl Stream<Item = Result<LifecycleEvent>> + use<>> {
        let after: Option<EventCursor> = request.after.as_deref().map(str::parse).transpose()?;
        let start = |ledger: &Ledger| {
            let cursor = after.unwrap_or(EventCursor::after(ledger.header.revision));
            self.cx.replica.feed.events_after(cursor, ledger, &tenant).map(|_| cursor)
        };
        let mut cursor = self.cx.replica.read(start).await??;
        Ok(try_stream! {
            let changes = self.cx.replica.feed.subscribe(Topic::Events);
            let bookmark = |cursor: EventCursor| {
                LifecycleEvent { id: cursor.to_string(), at_unix_ms: now_ms(), sandbox: None }
            };
            yield bookmark(cursor);
            let mut last_sent = Instant::now();
            loop {
                let (events, reached) =
                    self.cx.replica.read_local(|ledger| self.cx.replica.feed.events_after(cursor, ledger, &tenant))?;
                let Some(reached) = reached else {
                    changes.next().await;
                    continue;
                };
                cursor = reached;
                for event in events {
                    let event = to_lifecycle_event(event)?;
                    if event.sandbox.as_ref().is_some_and(|it| has_all(&it.labels, &request.labels)) {
                        yield event;
                        last_sent = Instant::now();
                    }
                }
                if last_sent.elapsed() >= BOOKMARK_INTERVAL {
                    yield bookmark(cursor);
                    last_sent = Instant::now();
                }
            }
        })
    }
}

fn to_lifecycle_event(Event { cursor, at_ms, transition }: Event) -> Result<LifecycleEvent> {
    let sandbox = cluster::Sandbox::decode(transition.view);
    let sandbox = Some(sandbox.map_err(|why| Code::Internal.because(why.to_string()))?);
    Ok(LifecycleEvent { id: cursor.to_string(), at_unix_ms: at_ms, sandbox })
}
