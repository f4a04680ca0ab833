//! `/v1/sandboxes/{sandbox}/files` and `…/archive`

use axum::{body::Body, extract::State, response::Response};
use coppice_proto::{Result, api::GuestPath};
use http::{HeaderMap, StatusCode};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::{Caller, Content, FileSource, FileTarget, SandboxRef, Services, invalid},
    web::{ApiResult, AppState, AuthedQuery, FromQuery, Path, QueryParams, body_stream, download},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(read_file, write_file, remove_file))
        .routes(routes!(read_archive, write_archive))
}

/// Raw bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(());

/// A path, with the `mode` to give the file there.
pub struct PathWithMode(pub GuestPath);

impl FromQuery for GuestPath {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let path: Option<String> = fields.optional("path")?;
        let mut at = match (path, fields.optional::<String>("path_base64")?) {
            (Some(path), None) => Self::new(path),
            (None, Some(exact)) => Self::new("").path_base64(exact),
            (None, None) => return Err(invalid("the query needs a `path`")),
            (Some(_), Some(_)) => return Err(invalid("give `path` or `path_base64`, not both")),
        };
        at.user = fields.optional("user")?;
        Ok(at)
    }
}

impl FromQuery for PathWithMode {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let octal = |text: String| match u32::from_str_radix(&text, 8) {
            Ok(mode @ ..=0o7777) => Ok(mode),
            _ => Err(invalid(format!("`mode` is {text:?}; give it in octal, such as 644"))),
        };
        let mut at = GuestPath::take(fields)?;
        at.mode = fields.optional("mode")?.map(octal).transpose()?;
        Ok(Self(at))
    }
}

/// Download a file
///
/// A sandbox that this request does not wake, or that has failed, is read from its stored disk.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files", tag = "files",
    params(
        ("sandbox" = String, Path),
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
async fn read_file(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    send_file(&services, &caller, FileSource::Sandbox(&sandbox), at, &headers).await
}

pub async fn send_file(
    services: &Services,
    caller: &Caller,
    source: FileSource<'_>,
    at: GuestPath,
    headers: &HeaderMap,
) -> ApiResult<Response> {
    let file = match download::requested_range(headers) {
        Some(range) => services.files.download_range(caller, source, at, range).await?,
        None => services.files.download(caller, source, Content::File, at).await?,
    };
    Ok(download::respond("application/octet-stream", file))
}

/// Upload a file
///
/// It makes the directories above the file, and replaces the file at once or not at all.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/files", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query, description = "Who owns what is made."),
        ("mode" = Option<String>, Query, description = "Permissions in octal, such as `755`."),
    ),
    request_body(content = Binary, content_type = "application/octet-stream"),
    security(("key" = ["use"])),
    responses((status = 204, description = "It is in place.")),
)]
async fn write_file(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, PathWithMode(at)): AuthedQuery<PathWithMode>,
    body: Body,
) -> ApiResult<StatusCode> {
    receive(&services, &caller, (&sandbox).into(), Content::File, at, body).await
}

pub async fn receive(
    services: &Services,
    caller: &Caller,
    target: FileTarget<'_>,
    content: Content,
    at: GuestPath,
    body: Body,
) -> ApiResult<StatusCode> {
    let body = body_stream(body, services.limits.body_idle_timeout);
    services.files.upload(caller, target, content, at, body).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove a file, or a directory with all that it holds
#[utoipa::path(
    delete, path = "/v1/sandboxes/{sandbox}/files", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query),
    ),
    security(("key" = ["use"])),
    responses((status = 204, description = "It was deleted.")),
)]
async fn remove_file(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
) -> ApiResult<StatusCode> {
    services.files.remove(&caller, &sandbox, at).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a directory as a tar
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/archive", tag = "files",
    params(
        ("sandbox" = String, Path),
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
async fn read_archive(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
) -> ApiResult<Response> {
    send_archive(&services, &caller, FileSource::Sandbox(&sandbox), at).await
}

pub async fn send_archive(
    services: &Services,
    caller: &Caller,
    source: FileSource<'_>,
    at: GuestPath,
) -> ApiResult<Response> {
    let tar = services.files.download(caller, source, Content::Archive, at).await?;
    Ok(download::respond("application/x-tar", tar))
}

/// Unpack a tar into a directory
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/archive", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query, description = "Who owns what is made."),
    ),
    request_body(content = Binary, content_type = "application/x-tar"),
    security(("key" = ["use"])),
    responses((status = 204, description = "It is unpacked.")),
)]
async fn write_archive(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
    body: Body,
) -> ApiResult<StatusCode> {
    receive(&services, &caller, (&sandbox).into(), Content::Archive, at, body).await
}
