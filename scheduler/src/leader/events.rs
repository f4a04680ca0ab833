//! Reads the log of lifecycle events: a page at a time for clients, and from a cursor for webhooks.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use coppice_proto::{
    Call, Code, Result, SandboxId,
    api::EventType,
    cluster::{EventPage, EventRecord, Grant, ListEventsRequest},
};
use futures::future::join_all;
use prost::Message;
use tokio::{task::yield_now, time::timeout};

use super::{
    context::Context,
    journal::{Journal, READS_PER_SCAN, Records, Selection},
    queries::MESSAGE_BYTES,
    query_limit::QueryLimit,
};
use crate::{
    feed::{Subscription, Topic},
    ledger::{JournalSnapshot, Ledger, has_all},
    stored::{JournalKind, JournalRecord, Position, Sandbox},
};

const MAX_PAGE_EVENTS: usize = 1000;
/// A page ends, full or not, once it has read this many segments or examined this many events.
const MAX_PAGE_SEGMENTS: usize = 256;
const MAX_PAGE_EXAMINED: usize = 200_000;
/// Webhooks share the journal's reads, so only this many pages are made at once.
const CONCURRENT_PAGES: usize = 8;
/// How much earlier than its creation a sandbox's events may be dated, since leaders' clocks differ.
const CLOCK_MARGIN_MS: u64 = 3_600_000;

const BATCH_EVENTS: usize = 256;
/// The most records that a reader examines while it holds the ledger's lock.
const MAX_SCANNED: usize = 4096;
/// How often a reader with no events of its own moves its cursor on.
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(10);

pub struct EventLog {
    cx: Arc<Context>,
    pub journal: Arc<Journal>,
    pages: QueryLimit,
}

/// Whether an event is of one of `types`, unless that is empty, and its sandbox has all of `labels`.
/// A notice of dropped events always matches, since any of those might have.
pub fn matches(event: &EventRecord, types: &[String], labels: &BTreeMap<String, String>) -> bool {
    let has_labels =
        event.sandbox.as_ref().map_or(labels.is_empty(), |it| has_all(&it.labels, labels));
    event.kind() == EventType::Dropped
        || (has_labels && (types.is_empty() || types.contains(&event.r#type)))
}

impl EventLog {
    pub fn new(cx: &Arc<Context>) -> Self {
        let journal = Arc::new(Journal::new(cx, JournalKind::Events));
        Self { cx: cx.clone(), journal, pages: QueryLimit::new("events", CONCURRENT_PAGES) }
    }

    /// Lists the caller's tenant's events. A limited key sees those in which it reached the sandbox.
    pub async fn list(&self, call: &Call, mut request: ListEventsRequest) -> Result<EventPage> {
        let _turn = self.pages.admit(&call.tenant).await?;
        let read = |ledger: &Ledger| {
            let (grant, view) = (ledger.grant(&call.key)?, ledger.view(call)?);
            let named = request.sandbox.as_ref().or(grant.sandbox.as_ref());
            let sandbox = named.map(|name| view.sandbox(name));
            Result::<_>::Ok((ledger.journal_snapshot(JournalKind::Events), grant, sandbox))
        };
        let (snapshot, grant, sandbox) = self.cx.replica.read(read).await??;
        request.tenant = Some(call.tenant.clone());
        let unknown = match sandbox {
            Some(Ok(sandbox)) => {
                narrow_to(&mut request, sandbox);
                None
            }
            // Events outlive their sandbox's record, so an unknown id may still have some.
            Some(Err(error)) => match &request.sandbox {
                Some(name) if name.parse::<SandboxId>().is_err() => return Err(error),
                Some(id) if grant.sandbox.as_ref().is_some_and(|own| own != id) => {
                    return Err(error);
                }
                Some(_) if request.cursor.is_none() => Some(error),
                _ => None,
            },
            None => None,
        };
        let page = self.page(snapshot, EventQuery { request, grant }).await?;
        unknown.filter(|_| page == EventPage::default()).map_or(Ok(page), Err)
    }

    /// Lists the events of every tenant, and those of the workers.
    pub async fn list_cluster(&self, call: &Call, request: ListEventsRequest) -> Result<EventPage> {
        let _turn = self.pages.admit(&call.tenant).await?;
        let snapshot = self.cx.replica.read(|it| it.journal_snapshot(JournalKind::Events)).await?;
        self.page(snapshot, EventQuery { request, grant: Grant::full().clone() }).await
    }

    async fn page(&self, snapshot: JournalSnapshot, query: EventQuery) -> Result<EventPage> {
        let (selection, query) = (query.selection(self.journal.kept_since_ms())?, Arc::new(query));
        let newest_first = query.request.newest_first;
        let mut parts = self.journal.plan(snapshot, &selection).await?;
        if newest_first {
            parts.reverse();
        }
        let (mut page, mut bytes, mut examined, mut done) = (EventPage::default(), 0, 0, 0);
        while done < parts.len() {
            if done >= MAX_PAGE_SEGMENTS || examined >= MAX_PAGE_EXAMINED {
                let read = &parts[done - 1].positions;
                let cursor = if newest_first { read.start() } else { read.end() };
                return Ok(EventPage { next_cursor: Some(cursor.to_string()), ..page });
            }
            // Most pages are filled by their first part, so reading ahead begins slowly.
            let batch = parts[done..].iter().take(done.clamp(1, READS_PER_SCAN));
            let reads = Vec::from_iter(batch.map(|part| {
                let query = query.clone();
                self.journal
                    .read(part.clone(), selection.clone(), move |it: Records| query.search(it))
            }));
            for found in join_all(reads).await {
                let found = found?;
                (done, examined) = (done + 1, examined + found.examined);
                for event in found.events {
                    if page.items.len() == query.limit() || bytes > MESSAGE_BYTES {
                        page.next_cursor = page.items.last().map(|last| last.id.clone());
                        return Ok(page);
                    }
                    bytes += event.encoded_len();
                    page.items.push(event);
                }
                if found.has_creation && newest_first {
                    return Ok(page);
                }
            }
        }
        Ok(page)
    }

    /// Reads a tenant's events after `cursor`.
    pub fn follow(&self, tenant: &str, cursor: Position) -> EventReader<'_> {
        let changes = self.cx.replica.feed.subscribe(Topic::TenantEvents(tenant.into()));
        EventReader { log: self, tenant: tenant.into(), cursor, changes }
    }

    /// Reads some of a tenant's events after `cursor`, and no further than `end`.
    async fn read(&self, tenant: &str, cursor: Position, end: Position) -> Result<EventBatch> {
        let recent = self.cx.replica.read_local(|ledger| {
            let (outbox, end) = (ledger.outbox(JournalKind::Events), end.min(ledger.journal_end()));
            outbox.has_all_after(cursor).then(|| {
                let last = outbox.range(cursor.next()..=end).nth(MAX_SCANNED);
                let reached = last.map_or(end, |record| record.position);
                let scanned = outbox.range(cursor.next()..=reached);
                let own = scanned.filter(|record| record.tenant == tenant.as_bytes());
                (Vec::from_iter(own.take(BATCH_EVENTS).cloned()), reached)
            })
        });
        if let Some((records, reached)) = recent {
            return EventBatch::of(&mut records.into_iter().map(Ok), reached);
        }

        // This stops where the outbox begins, since planning over a long outbox is slow.
        let snapshot = self.cx.replica.read_local(|it| it.journal_snapshot(JournalKind::Events));
        let reached = end.min(snapshot.outbox.floor());
        let positions = cursor.next()..=reached;
        let time_ms = self.journal.kept_since_ms()..u64::MAX;
        let selection = Selection { tenant: Some(tenant.into()), time_ms, positions };
        let Some(part) = self.journal.plan(snapshot, &selection).await?.into_iter().next() else {
            return Ok(EventBatch { events: Vec::new(), reached });
        };
        let reached = *part.positions.end();
        self.journal.read(part, selection, move |it: Records| EventBatch::of(it, reached)).await
    }
}

fn narrow_to(request: &mut ListEventsRequest, sandbox: Sandbox) {
    let earliest_ms = sandbox.created_ms.saturating_sub(CLOCK_MARGIN_MS);
    request.from_unix_ms = request.from_unix_ms.max(Some(earliest_ms));
    request.sandbox = Some(sandbox.id);
}

struct EventQuery {
    request: ListEventsRequest,
    grant: Grant,
}

/// What one part of the journal holds for a query.
#[derive(Default)]
struct SearchResult {
    /// The first matches in the page's order. There is one more than fits, if more follow.
    events: VecDeque<EventRecord>,
    examined: usize,
    /// The part holds the first event of the one sandbox that is asked for.
    has_creation: bool,
}

impl EventQuery {
    fn limit(&self) -> usize {
        (self.request.limit as usize).clamp(1, MAX_PAGE_EVENTS)
    }

    fn selection(&self, kept_since_ms: u64) -> Result<Selection> {
        let request = &self.request;
        let cursor = request.cursor.as_deref().map(|text| {
            let invalid = |_| Code::InvalidRequest.because(format!("{text:.80?} is no cursor"));
            text.parse::<Position>().map_err(invalid)
        });
        let positions = match cursor.transpose()? {
            Some(cursor) if request.newest_first => Position::default()..=cursor.previous(),
            Some(cursor) => cursor.next()..=Position::MAX,
            None => Position::default()..=Position::MAX,
        };
        let from_ms = request.from_unix_ms.unwrap_or(0).max(kept_since_ms);
        let time_ms = from_ms..request.to_unix_ms.unwrap_or(u64::MAX);
        Ok(Selection { tenant: request.tenant.clone(), time_ms, positions })
    }

    fn search(&self, records: Records) -> Result<SearchResult> {
        let (request, mut found) = (&self.request, SearchResult::default());
        for record in records {
            let event = record?.event()?;
            found.examined += 1;
            found.has_creation |= request.sandbox.is_some()
                && event.sandbox_id() == request.sandbox.as_deref()
                && event.kind() == EventType::Starting
                && event.previous_state.is_none();
            if !self.selects(&event) {
                continue;
            }
            if request.newest_first {
                found.events.push_front(event);
                found.events.truncate(self.limit() + 1);
            } else {
                found.events.push_back(event);
                if found.events.len() > self.limit() {
                    break;
                }
            }
        }
        Ok(found)
    }

    fn selects(&self, event: &EventRecord) -> bool {
        let Self { request, grant } = self;
        let is_reached = match &event.sandbox {
            Some(sandbox) => grant.reaches(&sandbox.id, &sandbox.labels),
            None => !grant.is_limited(),
        };
        let is_wanted = request.sandbox.as_deref().is_none_or(|id| event.sandbox_id() == Some(id))
            && (request.worker.is_none() || event.worker == request.worker);
        matches(event, &request.types, &request.labels)
            && ((is_reached && is_wanted) || event.kind() == EventType::Dropped)
    }
}

/// Follows one tenant's events. It holds none, so a slow reader costs no memory.
pub struct EventReader<'a> {
    log: &'a EventLog,
    tenant: String,
    cursor: Position,
    changes: Subscription<'a>,
}

pub struct EventBatch {
    pub events: Vec<(Position, EventRecord)>,
    /// The reader has returned all of its tenant's events up to here.
    pub reached: Position,
}

impl EventBatch {
    /// Takes the first of `records`, which are all that the tenant has up to `end`.
    fn of(records: Records, end: Position) -> Result<Self> {
        let with_position = |record: Result<JournalRecord>| {
            record.and_then(|record| Ok((record.position, record.event()?)))
        };
        let events: Vec<_> =
            records.take(BATCH_EVENTS).map(with_position).collect::<Result<_>>()?;
        let reached = events.get(BATCH_EVENTS - 1).map_or(end, |(position, _)| *position);
        Ok(Self { events, reached })
    }
}

impl EventReader<'_> {
    /// Waits for the next events. Now and then it returns none, and only a later cursor.
    ///
    /// Nothing is skipped if the call fails or is cancelled.
    pub async fn next(&mut self) -> Result<EventBatch> {
        let (start, mut is_bookmark_due) = (self.cursor, false);
        loop {
            let end = self.log.cx.replica.read_local(Ledger::journal_end);
            let mut batch = self.log.read(&self.tenant, self.cursor, end).await?;
            self.cursor = self.cursor.max(batch.reached);
            batch.reached = self.cursor;
            if !batch.events.is_empty() || (is_bookmark_due && self.cursor > start) {
                return Ok(batch);
            }
            if self.cursor >= end {
                is_bookmark_due |= timeout(BOOKMARK_INTERVAL, self.changes.next()).await.is_err();
            } else {
                yield_now().await;
            }
        }
    }
}
