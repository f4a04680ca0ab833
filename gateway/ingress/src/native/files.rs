//! `/v1/sandboxes/{sandbox}/files` and `…/archive`

use axum::{
    body::Body,
    extract::State,
    response::{AppendHeaders, IntoResponse, Response},
};
use coppice_proto::{
    Code, Result,
    api::{GuestPath, MODE_HEADER},
};
use futures::TryStreamExt;
use http::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Answer, Shared,
    extract::{self, Asked, Path},
    query::{Fields, FromQuery},
    ranges,
};
use crate::operations::{Content, Download, invalid};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(read_file, write_file, remove_file))
        .routes(routes!(read_archive, write_archive))
}

/// Raw bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(());

struct Mode(Option<u32>);

impl FromQuery for GuestPath {
    fn take(fields: &mut Fields) -> Result<Self> {
        let path: Option<String> = fields.optional("path")?;
        let mut at = Self::new(path.ok_or_else(|| invalid("the query needs a `path`"))?);
        at.user = fields.optional("user")?;
        Ok(at)
    }
}

impl FromQuery for Mode {
    fn take(fields: &mut Fields) -> Result<Self> {
        let Some(text) = fields.optional::<String>("mode")? else { return Ok(Self(None)) };
        match u32::from_str_radix(&text, 8) {
            Ok(mode @ ..=0o7777) => Ok(Self(Some(mode))),
            _ => Err(invalid(format!("`mode` is {text:?}; give it in octal, such as 644"))),
        }
    }
}

/// An error in the download breaks the connection, so that a part is never taken for the whole.
pub fn send(content_type: &'static str, download: Download) -> Response {
    let span = tracing::Span::current();
    let download = download
        .inspect_err(move |error| tracing::info!(parent: &span, %error, "a download broke off"));
    let headers = [(CONTENT_TYPE, content_type), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, Body::from_stream(download)).into_response()
}

pub fn with_mode(mode: Option<u32>, response: Response) -> Response {
    (AppendHeaders(mode.map(|mode| (MODE_HEADER, format!("{mode:o}")))), response).into_response()
}

/// Download a file
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query, description = "Whose home the path starts at."),
        ("Range" = Option<String>, Header, description = "One range, such as `bytes=0-99`."),
    ),
    responses((
        status = 206, description = "The range.",
        body = Binary, content_type = "application/octet-stream",
    ), (
        status = 200, description = "Its content.",
        body = Binary, content_type = "application/octet-stream",
        headers(("Coppice-Mode" = String, description = "Its permissions, in octal.")),
    )),
)]
async fn read_file(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Asked(caller, at): Asked<GuestPath>,
    headers: HeaderMap,
) -> Answer<Response> {
    if let Some(range) = ranges::wanted(&headers) {
        match operations.download_range(&caller, &sandbox, at.clone(), range).await {
            // It can still send the whole, which HTTP allows.
            Err(error) if error.code == Code::AgentTooOld => {}
            portion => return Ok(ranges::send(portion?)),
        }
    }
    let (mode, file) = operations.download(&caller, &sandbox, Content::File, at).await?;
    Ok(with_mode(mode, send("application/octet-stream", file)))
}

/// Upload a file
///
/// It makes the folders above the file, and replaces the file at once or not at all.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/files", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query, description = "Who owns what is made."),
        ("mode" = Option<String>, Query, description = "Permissions in octal, such as `755`."),
    ),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 204, description = "It is in place.")),
)]
async fn write_file(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Asked(caller, (mut at, Mode(mode))): Asked<(GuestPath, Mode)>,
    body: Body,
) -> Answer<StatusCode> {
    at.mode = mode;
    let body = extract::pieces(body, operations.limits.body_stall);
    operations.upload(&caller, &sandbox, Content::File, at, body).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove a file, or a folder with all that it holds
#[utoipa::path(
    delete, path = "/v1/sandboxes/{sandbox}/files", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query, description = "Whose home the path starts at."),
    ),
    responses((status = 204, description = "It is gone.")),
)]
async fn remove_file(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Asked(caller, at): Asked<GuestPath>,
) -> Answer<StatusCode> {
    operations.remove_file(&caller, &sandbox, at).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a folder as a tar
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/archive", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query, description = "Whose home the path starts at."),
    ),
    responses((
        status = 200, description = "Its content, with names relative to the folder.",
        body = Binary, content_type = "application/x-tar",
        headers(("Coppice-Mode" = String, description = "Its permissions, in octal.")),
    )),
)]
async fn read_archive(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Asked(caller, at): Asked<GuestPath>,
) -> Answer<Response> {
    let (mode, tar) = operations.download(&caller, &sandbox, Content::Archive, at).await?;
    Ok(with_mode(mode, send("application/x-tar", tar)))
}

/// Unpack a tar into a folder
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/archive", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query, description = "Who owns what is made."),
    ),
    request_body(content = Binary, content_type = "application/x-tar"),
    responses((status = 204, description = "It is unpacked.")),
)]
async fn write_archive(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Asked(caller, at): Asked<GuestPath>,
    body: Body,
) -> Answer<StatusCode> {
    let body = extract::pieces(body, operations.limits.body_stall);
    operations.upload(&caller, &sandbox, Content::Archive, at, body).await?;
    Ok(StatusCode::NO_CONTENT)
}
