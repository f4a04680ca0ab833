//! `/v1/snapshots/{snapshot}/files` and `…/archive`, which answer as a sandbox's do

use axum::{Json, extract::State, response::Response};
use coppice_proto::api::{Entry, GuestPath, Page};
use http::HeaderMap;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    entries::{self, ListQuery},
    files::{self, Binary},
};
use crate::{
    service::{FileSource, SnapshotRef},
    web::{ApiResult, AppState, AuthedQuery, Path},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(read_snapshot_file))
        .routes(routes!(read_snapshot_archive))
        .routes(routes!(stat_snapshot_file))
        .routes(routes!(list_snapshot_folder))
}

/// Download a file from a snapshot
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/files", tag = "files",
    params(
        ("snapshot" = String, Path),
        ("path" = Option<String>, Query),
        ("path_base64" = Option<String>, Query),
        ("user" = Option<String>, Query),
        ("Range" = Option<String>, Header, description = "One range, such as `bytes=0-99`."),
    ),
    security(("key" = ["read"])),
    responses((
        status = 206, description = "The range.",
        body = Binary, content_type = "application/octet-stream",
    ), (
        status = 200, description = "Its content.",
        body = Binary, content_type = "application/octet-stream",
        headers(
            ("Coppice-Mode" = String, description = "Its permissions, in octal."),
            ("Coppice-May-Be-Behind" = bool, description = "The disk may lack its last writes."),
        ),
    )),
)]
async fn read_snapshot_file(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    files::send_file(&services, &caller, FileSource::Snapshot(&snapshot), at, &headers).await
}

/// Download a snapshot's directory as a tar
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/archive", tag = "files",
    params(
        ("snapshot" = String, Path),
        ("path" = Option<String>, Query),
        ("path_base64" = Option<String>, Query),
        ("user" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((
        status = 200, description = "Its content, with names relative to the directory.",
        body = Binary, content_type = "application/x-tar",
        headers(
            ("Coppice-Mode" = String, description = "Its permissions, in octal."),
            ("Coppice-May-Be-Behind" = bool, description = "The disk may lack its last writes."),
        ),
    )),
)]
async fn read_snapshot_archive(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
) -> ApiResult<Response> {
    files::send_archive(&services, &caller, FileSource::Snapshot(&snapshot), at).await
}

/// Describe a file, a directory or a symlink in a snapshot
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/files/stat", tag = "files",
    params(
        ("snapshot" = String, Path),
        ("path" = Option<String>, Query),
        ("path_base64" = Option<String>, Query),
        ("user" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "The entry's metadata.", body = Entry)),
)]
async fn stat_snapshot_file(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
) -> ApiResult<Json<Entry>> {
    entries::stat(&services, &caller, FileSource::Snapshot(&snapshot), at).await
}

/// List a snapshot's directory
///
/// Depth first and by name. Symlinks inside it are not followed.
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/files/list", tag = "files",
    params(
        ("snapshot" = String, Path),
        ("path" = Option<String>, Query),
        ("path_base64" = Option<String>, Query),
        ("user" = Option<String>, Query),
        ("depth" = Option<u32>, Query),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "A page of what it holds.", body = Page<Entry>)),
)]
async fn list_snapshot_folder(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, query): AuthedQuery<ListQuery>,
) -> ApiResult<Json<Page<Entry>>> {
    entries::list(&services, &caller, FileSource::Snapshot(&snapshot), query).await
}
