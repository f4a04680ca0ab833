//! The streams that gateways follow: routes and keys for themselves, and events for their clients.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    iter::{self, Peekable},
    sync::Arc,
    time::Duration,
};

use async_stream::try_stream;
use coppice_proto::{
    Call, Code, Result, SandboxId,
    cluster::{
        self, ApiKey, LifecycleEvent, RouteUpdate, Tenant, WatchEventsRequest, WatchRoutesRequest,
    },
};
use futures::Stream;
use prost::Message;
use tokio::time::Instant;

use super::{context::Context, queries::MESSAGE_BYTES};
use crate::{
    feed::{Event, Feed, KeySubscription, Topic},
    ledger::{Ledger, has_all, with_id},
    raft::now_ms,
    stored::Position,
};

/// How often a stream with no matching events gets a new cursor, so that its old one does not
/// expire.
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(1);
/// An update is made under the ledger's lock, so it examines at most this many keys.
const KEYS_PER_UPDATE: usize = 1024;

/// What one gateway has been sent, and what is still queued for it.
struct WatchState {
    keys_revision: Option<u64>,
    known_tenants: BTreeMap<String, Tenant>,
    tenants: VecDeque<Tenant>,
    keys: KeyQueue,
    sandboxes: BTreeSet<SandboxId>,
}

impl WatchState {
    fn next(&mut self, ledger: &Ledger) -> RouteUpdate {
        let revision = Some(ledger.header.keys_revision);
        if self.keys_revision != revision {
            self.keys_revision = revision;
            self.queue_changed_tenants(ledger);
        }
        let (mut update, mut budget) = (RouteUpdate::default(), MESSAGE_BYTES);
        fill(&mut update.tenants, &mut budget, iter::from_fn(|| self.tenants.pop_front()));
        self.keys.fill(&mut update, &mut budget, ledger);
        let rows = iter::from_fn(|| self.sandboxes.pop_first())
            .filter_map(|id| ledger.sandboxes.get(id.as_str()));
        fill(&mut update.routes, &mut budget, rows.map(|row| ledger.route(&row)));
        update
    }

    fn queue_changed_tenants(&mut self, ledger: &Ledger) {
        for tenant in ledger.tenants.all().map(Tenant::from) {
            if self.known_tenants.insert(tenant.name.clone(), tenant.clone()).as_ref()
                != Some(&tenant)
            {
                self.tenants.push_back(tenant);
            }
        }
    }

    fn is_complete(&mut self) -> bool {
        self.tenants.is_empty() && self.keys.is_empty() && self.sandboxes.is_empty()
    }
}

/// The keys that a gateway has yet to hear of: those that existed when its watch began, and then
/// each that has changed since.
struct KeyQueue {
    initial: Peekable<Box<dyn Iterator<Item = ApiKey> + Send>>,
    changed: KeySubscription,
    /// Whether the gateway may be told of keys that have a grant.
    enforces_grants: bool,
}

impl KeyQueue {
    /// The caller holds the ledger's lock, so no change falls between the copy and the subscription.
    fn new(ledger: &Ledger, feed: &Feed, enforces_grants: bool) -> Self {
        let initial: Box<dyn Iterator<Item = ApiKey> + Send> = Box::new(ledger.keys.iter_frozen());
        Self { initial: initial.peekable(), changed: feed.keys.subscribe(), enforces_grants }
    }

    fn fill(&mut self, update: &mut RouteUpdate, budget: &mut usize, ledger: &Ledger) {
        for _ in 0..KEYS_PER_UPDATE {
            if *budget == 0 {
                return;
            }
            let key = match self.initial.next() {
                Some(key) => key,
                None => {
                    let Some(digest) = self.changed.pop() else { return };
                    let Some(key) = ledger.keys.get(&hex::encode(&digest)) else {
                        update.revoked.push(digest);
                        continue;
                    };
                    key
                }
            };
            if self.enforces_grants || key.grant.is_none() {
                *budget = budget.saturating_sub(key.encoded_len());
                update.keys.push(with_id(key));
            }
        }
    }

    fn is_empty(&mut self) -> bool {
        self.initial.peek().is_none() && self.changed.is_empty()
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
    pub fn routes(
        self: Arc<Self>,
        request: WatchRoutesRequest,
    ) -> impl Stream<Item = Result<RouteUpdate>> {
        try_stream! {
            let changes = self.cx.replica.feed.subscribe(Topic::Routes);
            let begin = |ledger: &Ledger| WatchState {
                keys_revision: None,
                known_tenants: BTreeMap::new(),
                tenants: VecDeque::new(),
                keys: KeyQueue::new(ledger, &self.cx.replica.feed, request.enforces_grants),
                sandboxes: ledger.placed().into_iter().collect(),
            };
            let mut state = self.cx.replica.read(begin).await?;
            let (mut members, mut first, mut caught_up) = (self.cx.replica.endpoints(), true, false);
            let mut schedulers = members.borrow_and_update().clone();
            let mut revoked = self.cx.replica.feed.revocations();
            let mut revocations = Some(revoked.borrow_and_update().clone());
            loop {
                let (mut update, complete) =
                    self.cx.replica.read_local(|ledger| (state.next(ledger), state.is_complete()));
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

    /// Streams the events after a cursor that the caller's key reaches. Event ids are the same on
    /// every member.
    pub async fn events(
        self: Arc<Self>,
        call: Call,
        request: WatchEventsRequest,
    ) -> Result<impl Stream<Item = Result<LifecycleEvent>> + use<>> {
        let grant = self.cx.replica.read_local(|ledger| ledger.grant(&call.key))?;
        let tenant = call.tenant;
        let after: Option<Position> = request.after.as_deref().map(str::parse).transpose()?;
        let start = |ledger: &Ledger| {
            let cursor = after.unwrap_or(Position::after(ledger.header.revision));
            self.cx.replica.feed.events_after(cursor, ledger, &tenant).map(|_| cursor)
        };
        let mut cursor = self.cx.replica.read(start).await??;
        Ok(try_stream! {
            let changes = self.cx.replica.feed.subscribe(Topic::Events);
            let bookmark = |cursor: Position| {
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
                    let is_wanted = |it: &cluster::Sandbox| {
                        grant.reaches(&it.id, &it.labels) && has_all(&it.labels, &request.labels)
                    };
                    if event.sandbox.as_ref().is_some_and(is_wanted) {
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
