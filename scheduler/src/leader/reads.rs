//! Reads: one sandbox, lists a page at a time, and the stream of routes.

use std::{collections::BTreeMap, sync::Arc};

use async_stream::try_stream;
use coppice_proto::{
    Call, Code, Result,
    cluster::{
        ListSandboxesRequest, ListSnapshotsRequest, Route, RouteUpdate, SandboxFilter, SandboxPage,
        SnapshotPage, State,
    },
};
use futures::Stream;
use prost::Message;

use super::Leader;
use crate::{
    feed::Topic,
    ledger::{Index, Ledger},
};

const DEFAULT_PAGE: u32 = 100;
const LARGEST_PAGE: u32 = 1000;
/// A page or an update ends early past this size, well under what gRPC takes in one message.
const MESSAGE_BYTES: usize = 1 << 20;
/// A page also ends early after this many rows, matching or not, since it holds up the ledger.
const ROWS_EXAMINED: usize = 10_000;

type Labels = BTreeMap<String, String>;

impl Leader {
    pub async fn route(&self, call: &Call, handle: &str) -> Result<Route> {
        let read =
            |ledger: &Ledger| ledger.sandbox(&call.tenant, handle).map(|it| ledger.route(&it));
        Ok(self.presence.overlay(self.replica.read(read).await??))
    }

    pub async fn list_sandboxes(
        &self,
        call: &Call,
        request: &ListSandboxesRequest,
    ) -> Result<SandboxPage> {
        let paging = Paging::new(request.limit, request.cursor.as_deref())?;
        let filter = request.filter.clone().unwrap_or_default();
        let (tenant, state) = (call.tenant.as_str(), filter.state.map(|_| filter.state()));
        let SandboxFilter { labels, .. } = filter;
        let by_state = state.filter(|state| *state != State::Unreachable);
        let index = by_label(tenant, &labels)
            .or(by_state.map(|state| Index::State { tenant, state }))
            .unwrap_or(Index::Tenant(tenant));
        let read = |ledger: &Ledger| {
            paging.page(ledger.sandboxes.find_from(index, paging.from).map(|row| {
                let view = self.presence.overlay(ledger.route(&row)).sandbox;
                let view = view.filter(|view| state.is_none_or(|state| state == view.state()));
                (row.serial, view.filter(|view| has_all(&view.labels, &labels)))
            }))
        };
        let (items, next_cursor) = self.replica.read(read).await?;
        Ok(SandboxPage { items, next_cursor })
    }

    pub async fn list_snapshots(
        &self,
        call: &Call,
        request: &ListSnapshotsRequest,
    ) -> Result<SnapshotPage> {
        let paging = Paging::new(request.limit, request.cursor.as_deref())?;
        let (tenant, labels) = (call.tenant.as_str(), &request.labels);
        let read = |ledger: &Ledger| {
            // Snapshots outlive their sandbox, so an id that is no longer on record may match.
            let id =
                |handle: &String| ledger.sandbox(tenant, handle).map_or(handle.clone(), |it| it.id);
            let sandbox = request.sandbox.as_ref().map(id);
            let index = sandbox.as_deref().map(|sandbox| Index::TakenOf { tenant, sandbox });
            let index = index.or(by_label(tenant, labels)).unwrap_or(Index::Tenant(tenant));
            let rows = ledger.snapshots.find_from(index, paging.from);
            paging.page(rows.map(|row| {
                (row.serial, Some(row.about).filter(|about| has_all(&about.labels, labels)))
            }))
        };
        let (items, next_cursor) = self.replica.read(read).await?;
        Ok(SnapshotPage { items, next_cursor })
    }

    /// The keys and the placed sandboxes, and then each change. Routes are as the log has them: an
    /// ingress may well reach a worker that the scheduler cannot.
    pub fn routes(self: Arc<Self>) -> impl Stream<Item = Result<RouteUpdate>> {
        try_stream! {
            let changes = self.replica.feed.subscribe(Topic::Routes);
            let mut unsent = self.replica.read(Ledger::placed).await?.into_iter();
            let (mut keys_sent, mut caught_up) = (None, false);
            loop {
                let mut update = RouteUpdate { reset: keys_sent.is_none(), ..Default::default() };
                self.replica.peek(|ledger| {
                    let revision = ledger.header.keys_revision;
                    if keys_sent.replace(revision) != Some(revision) {
                        update.keys = ledger.keys.all().collect();
                    }
                    let mut bytes = 0;
                    while bytes < MESSAGE_BYTES && let Some(id) = unsent.next() {
                        let route = ledger.sandboxes.get(&id).map(|row| ledger.route(&row));
                        bytes += route.as_ref().map_or(0, Message::encoded_len);
                        update.routes.extend(route);
                    }
                });
                caught_up |= unsent.len() == 0;
                yield RouteUpdate { caught_up, ..update };
                if unsent.len() == 0 {
                    unsent = Vec::from_iter(changes.next().await).into_iter();
                }
            }
        }
    }
}

fn by_label<'a>(tenant: &'a str, labels: &'a Labels) -> Option<Index<'a>> {
    labels.first_key_value().map(|(key, value)| Index::Label { tenant, key, value })
}

fn has_all(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// A cursor is the serial number of the next row to examine.
struct Paging {
    from: u64,
    limit: usize,
}

impl Paging {
    fn new(limit: u32, cursor: Option<&str>) -> Result<Self> {
        if limit > LARGEST_PAGE {
            let message = format!("limit is {limit}, and may be at most {LARGEST_PAGE}");
            return Err(Code::InvalidRequest.because(message));
        }
        let from = cursor.map_or(Ok(0), str::parse).map_err(|_| {
            Code::InvalidRequest.because("cursor is not a next_cursor that this list gave")
        })?;
        Ok(Self { from, limit: if limit == 0 { DEFAULT_PAGE } else { limit } as usize })
    }

    /// Takes each row's serial number, with its item if it matches.
    fn page<T: Message>(
        &self,
        rows: impl Iterator<Item = (u64, Option<T>)>,
    ) -> (Vec<T>, Option<String>) {
        let (mut items, mut bytes) = (Vec::new(), 0);
        for (examined, (serial, item)) in rows.enumerate() {
            let full = items.len() == self.limit || bytes > MESSAGE_BYTES;
            if (full && item.is_some()) || examined == ROWS_EXAMINED {
                return (items, Some(serial.to_string()));
            }
            bytes += item.as_ref().map_or(0, Message::encoded_len);
            items.extend(item);
        }
        (items, None)
    }
}
