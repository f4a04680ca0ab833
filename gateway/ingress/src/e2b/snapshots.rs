//! Snapshots. E2B names one `name:tag`, in characters that a snapshot's own name does not allow. So
//! the two parts are labels, which a later snapshot of that name takes from the one that has them.

use axum::{Json, extract::State, response::Response};
use coppice_proto::{
    Code, Error, Result, SnapshotId,
    api::Map,
    cluster::{CreateSnapshotRequest, ListSnapshotsRequest, Snapshot, snapshot::Kind},
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    paging::{self, PageParams},
    templates,
};
use crate::{
    service::{Caller, E2B_NAME_LABEL as NAME_LABEL, Services, SnapshotRef, invalid},
    web::{
        ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, FromQuery, Path,
        Permission, QueryParams, ScopedRouter,
    },
};

const TAG_LABEL: &str = "e2b.tag";
const DEFAULT_TAG: &str = "default";

pub fn routes() -> ScopedRouter {
    ScopedRouter::new().post("/sandboxes/{id}/snapshots", Permission::Manage, take).get(
        "/snapshots",
        Permission::Read,
        list,
    )
}

/// Finds a snapshot by its id, its E2B name or its native name, with or without a tag.
pub async fn find(services: &Services, caller: &Caller, handle: &str) -> Result<Snapshot> {
    let (caller, (name, tag)) = (caller.without_idempotency(), split(handle));
    if !SnapshotId::could_be(name)
        && let Some(newest) = named(services, &caller, handle).await?.into_iter().next()
    {
        return Ok(newest);
    }
    let missing =
        || Code::NotFound.because(format!("there is no template or snapshot {handle:.80}"));
    match services.snapshots.get(&caller, SnapshotRef(name.to_owned())).await {
        Ok(snapshot) if tag == DEFAULT_TAG => Ok(snapshot),
        Err(error) if error.code != Code::NotFound => Err(error),
        _ => Err(missing()),
    }
}

pub async fn delete(services: &Services, caller: &Caller, handle: &str) -> Result<()> {
    let snapshot = find(services, caller, handle).await?;
    services.snapshots.delete(caller, SnapshotRef(snapshot.id)).await
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

async fn take(
    State(services): State<AppState>,
    Path(sandbox): Path<String>,
    AuthedJson(caller, NewSnapshot { name, memory }): AuthedJson<NewSnapshot>,
) -> ApiResult<(StatusCode, Audited, Json<Value>)> {
    if let Some(handle) = &name {
        check_name(&services, &caller.without_idempotency(), handle).await?;
    }
    let labels = name.as_deref().map(labels).unwrap_or_default();
    let drop_memory = memory == Some(false);
    let request = CreateSnapshotRequest {
        sandbox,
        labels,
        drop_memory,
        take_labels: name.is_some(),
        ..CreateSnapshotRequest::default()
    };
    let snapshot = services.snapshots.create(&caller, request).await?;
    Ok((StatusCode::CREATED, AuditDetails::affected([&snapshot.id]), Json(view(&snapshot))))
}

async fn check_name(services: &Services, caller: &Caller, handle: &str) -> Result<()> {
    let (name, tag) = split(handle);
    if name.is_empty() || tag.is_empty() || SnapshotId::could_be(name) {
        return Err(invalid("`name` must be `name` or `name:tag`, and not look like an id"));
    }
    let templates = services.templates.list(caller).await?.items;
    match templates.iter().any(|template| template.name == templates::name(name)) {
        true => Err(taken(name, "template")),
        false => Ok(()),
    }
}

/// A template would hide the snapshots that have its name.
pub async fn check_unused(services: &Services, caller: &Caller, name: &str) -> Result<()> {
    let request = with_labels([(NAME_LABEL.into(), name.into())].into());
    match services.snapshots.list(caller, request).await?.items.is_empty() {
        true => Ok(()),
        false => Err(taken(name, "snapshot")),
    }
}

fn taken(name: &str, kind: &str) -> Error {
    Code::Conflict.because(format!(
        "there is a {kind} called {name:.80}; templates and snapshots cannot share a name"
    ))
}

struct ListParams(ListSnapshotsRequest);

impl FromQuery for ListParams {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let PageParams(paging) = PageParams::take(fields)?;
        let labels = match fields.optional::<String>("name")? {
            Some(name) if name.contains(':') => labels(&name),
            name => name.map(|name| (NAME_LABEL.to_owned(), name)).into_iter().collect(),
        };
        Ok(Self(ListSnapshotsRequest {
            sandbox: fields.optional("sandboxID")?,
            limit: paging.checked_limit()?,
            cursor: paging.cursor,
            ..with_labels(labels)
        }))
    }
}

async fn list(
    State(services): State<AppState>,
    AuthedQuery(caller, ListParams(request)): AuthedQuery<ListParams>,
) -> ApiResult<Response> {
    let page = services.snapshots.list(&caller, request).await?;
    Ok(paging::respond(page.items.iter().map(view), page.next_cursor))
}

/// Newest first.
async fn named(services: &Services, caller: &Caller, handle: &str) -> Result<Vec<Snapshot>> {
    Ok(services.snapshots.list(caller, with_labels(labels(handle))).await?.items)
}

fn with_labels(labels: Map) -> ListSnapshotsRequest {
    let kind = Some(Kind::User.into());
    ListSnapshotsRequest { labels, kind, newest_first: true, ..ListSnapshotsRequest::default() }
}

fn split(handle: &str) -> (&str, &str) {
    handle.split_once(':').unwrap_or((handle, DEFAULT_TAG))
}

fn labels(handle: &str) -> Map {
    let (name, tag) = split(handle);
    [(NAME_LABEL, name), (TAG_LABEL, tag)].map(|(key, value)| (key.into(), value.into())).into()
}

fn view(snapshot: &Snapshot) -> Value {
    let name = snapshot.labels.get(NAME_LABEL).or(snapshot.name.as_ref());
    let tag = snapshot.labels.get(TAG_LABEL).map_or(DEFAULT_TAG, String::as_str);
    let id = format!("{}:{tag}", name.unwrap_or(&snapshot.id));
    json!({"names": Vec::from_iter(name.map(|_| &id)), "snapshotID": id})
}
