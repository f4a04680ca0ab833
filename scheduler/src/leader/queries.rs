//! Read-only queries: one sandbox, and paginated lists.

use std::{collections::BTreeMap, sync::Arc};

use coppice_proto::{
    Call, Code, Result, SandboxId,
    cluster::{
        ListSandboxesRequest, ListSnapshotsRequest, ListStepsRequest, Route, Sandbox,
        SandboxFilter, SandboxPage, Snapshot, SnapshotPage, State, StepPage, snapshot::Kind,
        template_name,
    },
};
use prost::Message;

use super::{context::Context, fleet::Fleet};
use crate::{
    ledger::{Index, Ledger, Row, Table, has_all},
    stored,
};

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;
/// A page or an update ends early past this size, well under what gRPC takes in one message.
pub const MESSAGE_BYTES: usize = 1 << 20;
/// A page also ends after this many rows, matching or not, because the scan holds the ledger's
/// lock.
const MAX_ROWS_SCANNED: usize = 10_000;

type Labels = BTreeMap<String, String>;

pub struct Queries {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
}

impl Queries {
    pub fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>) -> Self {
        Self { cx: cx.clone(), fleet: fleet.clone() }
    }

    pub async fn route(&self, call: &Call, id_or_name: &str) -> Result<Route> {
        let read =
            |ledger: &Ledger| ledger.view(call)?.sandbox(id_or_name).map(|it| ledger.route(&it));
        Ok(self.fleet.annotate(self.cx.replica.read(read).await??))
    }

    /// Finds a sandbox by id, in any tenant.
    pub async fn locate(&self, id: &SandboxId) -> Result<Route> {
        let read = |ledger: &Ledger| ledger.sandboxes.get(id.as_str()).map(|it| ledger.route(&it));
        let missing = || Code::NotFound.because(format!("there is no sandbox {id}"));
        let route = self.cx.replica.read(read).await?.ok_or_else(missing)?;
        Ok(self.fleet.annotate(route))
    }

    pub async fn list_sandboxes(
        &self,
        call: &Call,
        request: &ListSandboxesRequest,
    ) -> Result<SandboxPage> {
        let paging = Paging::new(request.limit, request.cursor.as_deref(), request.newest_first)?;
        let filter = request.filter.clone().unwrap_or_default();
        let (tenant, state) = (call.tenant.as_str(), filter.state.map(|_| filter.state()));
        let SandboxFilter { labels, .. } = filter;
        let by_state = state.filter(|state| *state != State::Unreachable);
        let lists_deleted = state == Some(State::Deleted);
        let matches = |view: &Sandbox| {
            state.is_none_or(|state| state == view.state())
                && (request.states.is_empty() || request.states.contains(&view.state))
                && request.template.as_ref().is_none_or(|it| {
                    [&view.template, template_name(&view.template)].contains(&it.as_str())
                })
                && view.created_unix_ms >= request.created_since_unix_ms
                && has_all(&view.labels, &labels)
                && (request.search.is_empty() || view.mentions(&request.search))
        };
        let read = |ledger: &Ledger| -> Result<_> {
            let view = ledger.view(call)?;
            let item = |row: stored::Sandbox| {
                let route = view.reaches(&row).then(|| self.fleet.annotate(ledger.route(&row)));
                (row.serial, route.and_then(|route| route.sandbox).filter(matches))
            };
            if let Some(only) = &view.grant.sandbox {
                let row = view.sandbox(only).into_iter();
                let row = row.filter(|row| (row.state() == State::Deleted) == lists_deleted);
                return Ok(paging.page(row.map(item)));
            }
            // A deleted sandbox is in no index but that of its state.
            let index = by_label(tenant, &labels)
                .or(by_label(tenant, &view.grant.labels))
                .filter(|_| !lists_deleted)
                .or(by_state.map(|state| Index::State { tenant, state }))
                .unwrap_or(Index::Tenant(tenant));
            Ok(paging.page(paging.rows(&ledger.sandboxes, index).map(item)))
        };
        let (items, next_cursor) = self.cx.replica.read(read).await??;
        Ok(SandboxPage { items, next_cursor })
    }

    pub async fn list_snapshots(
        &self,
        call: &Call,
        request: &ListSnapshotsRequest,
    ) -> Result<SnapshotPage> {
        let paging = Paging::new(request.limit, request.cursor.as_deref(), request.newest_first)?;
        let (tenant, labels) = (call.tenant.as_str(), &request.labels);
        let read = |ledger: &Ledger| -> Result<_> {
            let view = ledger.view(call)?;
            // Snapshots outlive their sandbox, so an id that is no longer on record may match.
            let id = |id_or_name: &String| {
                view.sandbox(id_or_name).map_or(id_or_name.clone(), |it| it.id)
            };
            let sandbox = request.sandbox.as_ref().map(id).or(view.grant.sandbox.clone());
            let index = sandbox.as_deref().map(|sandbox| Index::TakenOf { tenant, sandbox });
            let all = match request.kind() {
                Kind::Step => Index::StepSnapshots(tenant),
                _ => Index::Tenant(tenant),
            };
            let index = index.or(by_label(tenant, labels)).unwrap_or(all);
            let matches = |info: &Snapshot| {
                request.kind.map_or(info.kind() != Kind::Step, |kind| kind == info.kind)
                    && has_all(&info.labels, labels)
            };
            let rows = paging.rows(&ledger.snapshots, index);
            Ok(paging.page(rows.map(|row| {
                let is_listed = matches(&row.info) && view.reaches_snapshot(&row);
                (row.serial, is_listed.then_some(row.info))
            })))
        };
        let (items, next_cursor) = self.cx.replica.read(read).await??;
        Ok(SnapshotPage { items, next_cursor })
    }

    pub async fn list_steps(&self, call: &Call, request: &ListStepsRequest) -> Result<StepPage> {
        let paging = Paging::new(request.limit, request.cursor.as_deref(), false)?;
        let read = |ledger: &Ledger| -> Result<_> {
            let sandbox = ledger.view(call)?.sandbox_with_history(&request.sandbox)?;
            let rows = paging.rows(&ledger.steps, Index::Timeline(&sandbox.id));
            Ok(paging.page(rows.map(|row| (row.info.number, Some(row.view(&sandbox))))))
        };
        let (items, next_cursor) = self.cx.replica.read(read).await??;
        Ok(StepPage { items, next_cursor })
    }
}

fn by_label<'a>(tenant: &'a str, labels: &'a Labels) -> Option<Index<'a>> {
    labels.first_key_value().map(|(key, value)| Index::Label { tenant, key, value })
}

/// How many items a page holds. Zero asks for the default.
pub fn page_limit(limit: u32) -> Result<usize> {
    if limit > MAX_PAGE {
        let message = format!("limit is {limit}, and may be at most {MAX_PAGE}");
        return Err(Code::InvalidRequest.because(message));
    }
    Ok(if limit == 0 { DEFAULT_PAGE } else { limit } as usize)
}

/// A cursor is the serial number of the next row to examine.
pub struct Paging {
    from: u64,
    limit: usize,
    newest_first: bool,
}

impl Paging {
    pub fn new(limit: u32, cursor: Option<&str>, newest_first: bool) -> Result<Self> {
        let limit = page_limit(limit)?;
        let first = if newest_first { u64::MAX } else { 0 };
        let from = cursor.map_or(Ok(first), str::parse).map_err(|_| {
            Code::InvalidRequest.because("cursor is not a next_cursor that this list gave")
        })?;
        Ok(Self { from, limit, newest_first })
    }

    pub fn rows<R: Row>(&self, table: &Table<R>, index: Index) -> impl Iterator<Item = R> {
        let up = (!self.newest_first).then(|| table.find_from(index, self.from));
        let down = self.newest_first.then(|| table.find_down_from(index, self.from));
        up.into_iter().flatten().chain(down.into_iter().flatten())
    }

    /// Takes each row's serial number, with its item if it matches.
    pub fn page<T: Message>(
        &self,
        rows: impl Iterator<Item = (u64, Option<T>)>,
    ) -> (Vec<T>, Option<String>) {
        let (mut items, mut bytes) = (Vec::new(), 0);
        for (examined, (serial, item)) in rows.enumerate() {
            let full = items.len() == self.limit || bytes > MESSAGE_BYTES;
            if (full && item.is_some()) || examined == MAX_ROWS_SCANNED {
                return (items, Some(serial.to_string()));
            }
            bytes += item.as_ref().map_or(0, Message::encoded_len);
            items.extend(item);
        }
        (items, None)
    }
}
