//! `/v1/snapshots`

use axum::{Json, extract::State, response::IntoResponse};
use coppice_proto::{
    api::{CreateSnapshot, Page, Snapshot, SnapshotFilter, SnapshotKind},
    cluster::{CreateSnapshotRequest, KeepSnapshotRequest, ListSnapshotsRequest},
};
use http::{StatusCode, header::CONTENT_LENGTH};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::files::Binary;
use crate::{
    service::{Paging, SandboxRef, SnapshotRef},
    web::{
        ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, FromQuery, Path,
        QueryParams, download,
    },
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(create_snapshot))
        .routes(routes!(keep_snapshot))
        .routes(routes!(list_snapshots))
        .routes(routes!(get_snapshot, delete_snapshot))
        .routes(routes!(export_disk))
}

impl FromQuery for SnapshotFilter {
    fn take(fields: &mut QueryParams) -> coppice_proto::Result<Self> {
        let mut filter = Self::default();
        filter.sandbox = fields.optional("sandbox")?;
        filter.kind = fields.optional("kind")?;
        filter.labels = fields.labels()?;
        filter.newest_first = fields.optional("newest_first")?;
        Ok(filter)
    }
}

/// Take a snapshot of a sandbox
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/snapshots", tag = "snapshots",
    params(("sandbox" = String, Path)), request_body = CreateSnapshot,
    security(("key" = ["manage"])),
    responses((status = 201, description = "It is durable; the sandbox runs on.", body = Snapshot)),
)]
async fn create_snapshot(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<CreateSnapshot>,
) -> ApiResult<(StatusCode, Audited, Json<Snapshot>)> {
    let (sandbox, CreateSnapshot { name, labels, ttl_s, .. }) = (sandbox.to_string(), body);
    let request = CreateSnapshotRequest { sandbox, name, labels, ttl_s, ..Default::default() };
    let snapshot = Snapshot::from(services.snapshots.create(&caller, request).await?);
    Ok((StatusCode::CREATED, AuditDetails::affected([&snapshot.id]), Json(snapshot)))
}

/// Keep a step, or any other snapshot
///
/// It makes a `user` snapshot with the same content and an id of its own. Nothing is uploaded.
#[utoipa::path(
    post, path = "/v1/snapshots/{snapshot}/keep", tag = "snapshots",
    params(("snapshot" = String, Path)), request_body = CreateSnapshot,
    security(("key" = ["manage"])),
    responses((status = 201, description = "The new snapshot.", body = Snapshot)),
)]
async fn keep_snapshot(
    State(services): State<AppState>,
    Path(SnapshotRef(snapshot)): Path<SnapshotRef>,
    AuthedJson(caller, body): AuthedJson<CreateSnapshot>,
) -> ApiResult<(StatusCode, Audited, Json<Snapshot>)> {
    let CreateSnapshot { name, labels, ttl_s, .. } = body;
    let request = KeepSnapshotRequest { snapshot, name, labels, ttl_s };
    let kept = Snapshot::from(services.snapshots.keep(&caller, request).await?);
    Ok((StatusCode::CREATED, AuditDetails::affected([&kept.id]), Json(kept)))
}

/// List snapshots
#[utoipa::path(
    get, path = "/v1/snapshots", tag = "snapshots",
    params(
        ("sandbox" = Option<String>, Query, description = "Only those of this sandbox."),
        ("kind" = Option<String>, Query, description = "If left out, every kind but `step`."),
        ("label" = Option<Vec<String>>, Query),
        ("newest_first" = Option<bool>, Query),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "Oldest first by default.", body = Page<Snapshot>)),
)]
async fn list_snapshots(
    State(services): State<AppState>,
    AuthedQuery(caller, (filter, paging)): AuthedQuery<(SnapshotFilter, Paging)>,
) -> ApiResult<Json<Page<Snapshot>>> {
    let request = ListSnapshotsRequest {
        sandbox: filter.sandbox,
        kind: filter.kind.and_then(SnapshotKind::recorded).map(Into::into),
        labels: filter.labels,
        limit: paging.checked_limit()?,
        cursor: paging.cursor,
        newest_first: filter.newest_first.unwrap_or(false),
    };
    let page = services.snapshots.list(&caller, request).await?;
    Ok(Json(Page::new(page.items, page.next_cursor)))
}

/// Get a snapshot
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}", tag = "snapshots", params(("snapshot" = String, Path)),
    security(("key" = ["read"])),
    responses((status = 200, description = "Its record.", body = Snapshot)),
)]
async fn get_snapshot(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Snapshot>> {
    Ok(Json(services.snapshots.get(&caller, snapshot).await?.into()))
}

/// Delete a snapshot
///
/// The sandboxes and snapshots that descend from it stay whole.
#[utoipa::path(
    delete, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    params(("snapshot" = String, Path)),
    security(("key" = ["manage"])),
    responses((status = 204, description = "It is deleted.")),
)]
async fn delete_snapshot(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.snapshots.delete(&caller, snapshot).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a snapshot's disk
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/disk", tag = "snapshots",
    params(("snapshot" = String, Path)),
    security(("key" = ["read"])),
    responses((
        status = 200, description = "A raw image, with its Content-Length.",
        body = Binary, content_type = "application/octet-stream",
    )),
)]
async fn export_disk(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<impl IntoResponse> {
    let (size, disk) = services.snapshots.export_disk(&caller, snapshot).await?;
    Ok(([(CONTENT_LENGTH, size)], download::send("application/octet-stream", disk)))
}
