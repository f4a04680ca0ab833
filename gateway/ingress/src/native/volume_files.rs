//! `/v1/volumes/{volume}/files` and `…/archive`, which answer as a sandbox's do

use axum::{Json, body::Body, extract::State, response::Response};
use coppice_proto::api::{Entry, GuestPath, MakeFolder, MoveFile, Page};
use http::{HeaderMap, StatusCode};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    entries::{self, ListQuery},
    files::{self, Binary, PathWithMode},
};
use crate::{
    service::{Content, FileSource, VolumeRef},
    web::{ApiResult, AppState, AuthedJson, AuthedQuery, Path},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(read_volume_file, write_volume_file, remove_volume_file))
        .routes(routes!(read_volume_archive, write_volume_archive))
        .routes(routes!(stat_volume_file))
        .routes(routes!(list_volume_folder))
        .routes(routes!(make_volume_folder))
        .routes(routes!(move_volume_file))
}

/// Download a file from a volume
#[utoipa::path(
    get, path = "/v1/volumes/{volume}/files", tag = "files",
    params(
        ("volume" = String, Path, description = "Its id or name, with or without `@VERSION`."),
        ("path" = Option<String>, Query, description = "A path from the volume's root."),
        ("path_base64" = Option<String>, Query),
        ("Range" = Option<String>, Header, description = "One range, such as `bytes=0-99`."),
    ),
    security(("key" = ["read"])),
    responses((
        status = 206, description = "The range.",
        body = Binary, content_type = "application/octet-stream",
    ), (
        status = 200, description = "Its content.",
        body = Binary, content_type = "application/octet-stream",
        headers(("Coppice-Mode" = String, description = "Its permissions, in octal.")),
    )),
)]
async fn read_volume_file(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    files::send_file(&services, &caller, FileSource::Volume(&volume), at, &headers).await
}

/// Upload a file to a volume
///
/// It makes the directories above the file, and replaces the file at once or not at all.
#[utoipa::path(
    put, path = "/v1/volumes/{volume}/files", tag = "files",
    params(
        ("volume" = String, Path),
        ("path" = String, Query, description = "A path from the volume's root."),
        ("user" = Option<String>, Query, description = "Who owns what is made: `UID` or `UID:GID`."),
        ("mode" = Option<String>, Query, description = "Permissions in octal, such as `755`."),
    ),
    request_body(content = Binary, content_type = "application/octet-stream"),
    security(("key" = ["use"])),
    responses((status = 204, description = "It is in place, and durable.")),
)]
async fn write_volume_file(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, PathWithMode(at)): AuthedQuery<PathWithMode>,
    body: Body,
) -> ApiResult<StatusCode> {
    files::receive(&services, &caller, (&volume).into(), Content::File, at, body).await
}

/// Remove a volume's file, or a directory with all that it holds
#[utoipa::path(
    delete, path = "/v1/volumes/{volume}/files", tag = "files",
    params(
        ("volume" = String, Path),
        ("path" = String, Query, description = "A path from the volume's root."),
    ),
    security(("key" = ["use"])),
    responses((status = 204, description = "It was deleted.")),
)]
async fn remove_volume_file(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
) -> ApiResult<StatusCode> {
    services.files.remove(&caller, &volume, at).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a volume's directory as a tar
#[utoipa::path(
    get, path = "/v1/volumes/{volume}/archive", tag = "files",
    params(
        ("volume" = String, Path, description = "Its id or name, with or without `@VERSION`."),
        ("path" = Option<String>, Query, description = "A path from the volume's root."),
        ("path_base64" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((
        status = 200, description = "Its content, with names relative to the directory.",
        body = Binary, content_type = "application/x-tar",
        headers(("Coppice-Mode" = String, description = "Its permissions, in octal.")),
    )),
)]
async fn read_volume_archive(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
) -> ApiResult<Response> {
    files::send_archive(&services, &caller, FileSource::Volume(&volume), at).await
}

/// Unpack a tar into a volume's directory
#[utoipa::path(
    put, path = "/v1/volumes/{volume}/archive", tag = "files",
    params(
        ("volume" = String, Path),
        ("path" = String, Query, description = "A path from the volume's root."),
        ("user" = Option<String>, Query, description = "Who owns what is made: `UID` or `UID:GID`."),
    ),
    request_body(content = Binary, content_type = "application/x-tar"),
    security(("key" = ["use"])),
    responses((status = 204, description = "It is unpacked, and durable.")),
)]
async fn write_volume_archive(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
    body: Body,
) -> ApiResult<StatusCode> {
    files::receive(&services, &caller, (&volume).into(), Content::Archive, at, body).await
}

/// Describe a file, a directory or a symlink in a volume
#[utoipa::path(
    get, path = "/v1/volumes/{volume}/files/stat", tag = "files",
    params(
        ("volume" = String, Path, description = "Its id or name, with or without `@VERSION`."),
        ("path" = Option<String>, Query, description = "A path from the volume's root."),
        ("path_base64" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "The entry's metadata.", body = Entry)),
)]
async fn stat_volume_file(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
) -> ApiResult<Json<Entry>> {
    entries::stat(&services, &caller, FileSource::Volume(&volume), at).await
}

/// List a volume's directory
///
/// Depth first and by name. Symlinks inside it are not followed.
#[utoipa::path(
    get, path = "/v1/volumes/{volume}/files/list", tag = "files",
    params(
        ("volume" = String, Path, description = "Its id or name, with or without `@VERSION`."),
        ("path" = Option<String>, Query, description = "A path from the volume's root."),
        ("path_base64" = Option<String>, Query),
        ("depth" = Option<u32>, Query),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "A page of what it holds.", body = Page<Entry>)),
)]
async fn list_volume_folder(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, query): AuthedQuery<ListQuery>,
) -> ApiResult<Json<Page<Entry>>> {
    entries::list(&services, &caller, FileSource::Volume(&volume), query).await
}

/// Make a directory in a volume
#[utoipa::path(
    post, path = "/v1/volumes/{volume}/files/mkdir", tag = "files",
    params(("volume" = String, Path)), request_body = MakeFolder,
    security(("key" = ["use"])),
    responses(
        (status = 201, description = "It was made.", body = Entry),
        (status = 200, description = "It was there already.", body = Entry),
    ),
)]
async fn make_volume_folder(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedJson(caller, body): AuthedJson<MakeFolder>,
) -> ApiResult<(StatusCode, Json<Entry>)> {
    entries::make_dir(&services, &caller, (&volume).into(), body).await
}

/// Move a file or a directory within a volume
#[utoipa::path(
    post, path = "/v1/volumes/{volume}/files/move", tag = "files",
    params(("volume" = String, Path)), request_body = MoveFile,
    security(("key" = ["use"])),
    responses((status = 200, description = "It is at its destination.", body = Entry)),
)]
async fn move_volume_file(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedJson(caller, body): AuthedJson<MoveFile>,
) -> ApiResult<Json<Entry>> {
    entries::rename(&services, &caller, (&volume).into(), body).await
}
