//! `/v1/snapshots`

use axum::{Json, extract::State, response::IntoResponse};
use coppice_proto::api::{CreateSnapshot, Page, Snapshot, SnapshotFilter};
use http::{StatusCode, header::CONTENT_LENGTH};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Answer, Noted, Shared,
    extract::{Asked, Path, Sent},
    files::{self, Binary},
    gate::Note,
    query::{Fields, FromQuery},
};
use crate::operations::Paging;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(create_snapshot))
        .routes(routes!(list_snapshots))
        .routes(routes!(get_snapshot, delete_snapshot))
        .routes(routes!(export_disk))
}

impl FromQuery for SnapshotFilter {
    fn take(fields: &mut Fields) -> coppice_proto::Result<Self> {
        let mut filter = Self::default();
        filter.sandbox = fields.optional("sandbox")?;
        filter.labels = fields.labels()?;
        Ok(filter)
    }
}

/// Take a snapshot of a sandbox
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/snapshots", tag = "snapshots",
    params(("sandbox" = String, Path)), request_body = CreateSnapshot,
    responses((status = 201, description = "It is durable; the sandbox runs on.", body = Snapshot)),
)]
async fn create_snapshot(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Sent(caller, asked): Sent<CreateSnapshot>,
) -> Answer<(StatusCode, Noted, Json<Snapshot>)> {
    let snapshot = operations.create_snapshot(&caller, sandbox, asked).await?;
    Ok((StatusCode::CREATED, Note::affected([&snapshot.id]), Json(snapshot)))
}

/// List snapshots
#[utoipa::path(
    get, path = "/v1/snapshots", tag = "snapshots",
    params(
        ("sandbox" = Option<String>, Query, description = "Only those of this sandbox."),
        ("label" = Option<Vec<String>>, Query),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    responses((status = 200, description = "Oldest first.", body = Page<Snapshot>)),
)]
async fn list_snapshots(
    State(operations): State<Shared>,
    Asked(caller, (filter, paging)): Asked<(SnapshotFilter, Paging)>,
) -> Answer<Json<Page<Snapshot>>> {
    Ok(Json(operations.snapshots(&caller, filter, paging).await?))
}

/// Get a snapshot
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}", tag = "snapshots", params(("snapshot" = String, Path)),
    responses((status = 200, description = "Its record.", body = Snapshot)),
)]
async fn get_snapshot(
    State(operations): State<Shared>,
    Path(snapshot): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Snapshot>> {
    Ok(Json(operations.snapshot(&caller, snapshot).await?))
}

/// Delete a snapshot
///
/// The sandboxes and snapshots that descend from it stay whole.
#[utoipa::path(
    delete, path = "/v1/snapshots/{snapshot}", tag = "snapshots",
    params(("snapshot" = String, Path)),
    responses((status = 204, description = "It is deleted.")),
)]
async fn delete_snapshot(
    State(operations): State<Shared>,
    Path(snapshot): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<StatusCode> {
    operations.delete_snapshot(&caller, snapshot).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a snapshot's disk
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/disk", tag = "snapshots",
    params(("snapshot" = String, Path)),
    responses((
        status = 200, description = "A raw image, with its Content-Length.",
        body = Binary, content_type = "application/octet-stream",
    )),
)]
async fn export_disk(
    State(operations): State<Shared>,
    Path(snapshot): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<impl IntoResponse> {
    let (size, disk) = operations.export_disk(&caller, snapshot).await?;
    Ok(([(CONTENT_LENGTH, size)], files::send("application/octet-stream", disk)))
}
