//! The routes below `/v1/sandboxes/{sandbox}/files`

use async_stream::stream;
use axum::{
    Extension, Json,
    extract::State,
    response::{Response, sse::Event},
};
use coppice_proto::{
    Result,
    api::{Entry, ErrorBody, FileChange, GuestPath, MakeFolder, MoveFile, Page},
};
use futures::StreamExt;
use http::{HeaderMap, StatusCode};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::sse;
use crate::{
    service::{Caller, FileSource, FileTarget, Paging, SandboxRef, Services},
    web::{ApiResult, AppState, AuthedJson, AuthedQuery, FromQuery, Path, QueryParams, RequestId},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(stat_file))
        .routes(routes!(list_folder))
        .routes(routes!(make_folder))
        .routes(routes!(move_file))
        .routes(routes!(watch_folder))
}

pub struct ListQuery {
    at: GuestPath,
    depth: Option<u32>,
    paging: Paging,
}

struct Recursive(bool);

impl FromQuery for ListQuery {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let (at, paging) = FromQuery::take(fields)?;
        Ok(Self { at, depth: fields.optional("depth")?, paging })
    }
}

impl FromQuery for Recursive {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self(fields.optional("recursive")?.unwrap_or(false)))
    }
}

/// Describe a file, a directory or a symlink
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files/stat", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = Option<String>, Query),
        ("path_base64" = Option<String>, Query),
        ("user" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "The entry's metadata.", body = Entry)),
)]
async fn stat_file(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, at): AuthedQuery<GuestPath>,
) -> ApiResult<Json<Entry>> {
    stat(&services, &caller, FileSource::Sandbox(&sandbox), at).await
}

pub async fn stat(
    services: &Services,
    caller: &Caller,
    source: FileSource<'_>,
    at: GuestPath,
) -> ApiResult<Json<Entry>> {
    let reply = services.files.stat(caller, source, at).await?;
    let mut entry = Entry::from(reply.message);
    entry.may_be_behind = reply.may_be_behind;
    Ok(Json(entry))
}

/// List a directory
///
/// Depth first and by name. Symlinks inside it are not followed.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files/list", tag = "files",
    params(
        ("sandbox" = String, Path),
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
async fn list_folder(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, query): AuthedQuery<ListQuery>,
) -> ApiResult<Json<Page<Entry>>> {
    list(&services, &caller, FileSource::Sandbox(&sandbox), query).await
}

pub async fn list(
    services: &Services,
    caller: &Caller,
    source: FileSource<'_>,
    ListQuery { at, depth, paging }: ListQuery,
) -> ApiResult<Json<Page<Entry>>> {
    let found = services.files.list(caller, source, at, depth, paging).await?;
    let mut page = Page::new(found.items, found.next_cursor);
    page.may_be_behind = found.may_be_behind;
    Ok(Json(page))
}

/// Make a directory
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/files/mkdir", tag = "files",
    params(("sandbox" = String, Path)),
    request_body = MakeFolder,
    security(("key" = ["use"])),
    responses(
        (status = 201, description = "It was made.", body = Entry),
        (status = 200, description = "It was there already.", body = Entry),
    ),
)]
async fn make_folder(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<MakeFolder>,
) -> ApiResult<(StatusCode, Json<Entry>)> {
    make_dir(&services, &caller, (&sandbox).into(), body).await
}

pub async fn make_dir(
    services: &Services,
    caller: &Caller,
    target: FileTarget<'_>,
    body: MakeFolder,
) -> ApiResult<(StatusCode, Json<Entry>)> {
    let (entry, made) =
        services.files.make_dir(caller, target, guest_path(body.path, body.user)).await?;
    Ok((if made { StatusCode::CREATED } else { StatusCode::OK }, Json(entry.into())))
}

/// Move a file or a directory
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/files/move", tag = "files",
    params(("sandbox" = String, Path)),
    request_body = MoveFile,
    security(("key" = ["use"])),
    responses((status = 200, description = "It is at its destination.", body = Entry)),
)]
async fn move_file(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<MoveFile>,
) -> ApiResult<Json<Entry>> {
    rename(&services, &caller, (&sandbox).into(), body).await
}

pub async fn rename(
    services: &Services,
    caller: &Caller,
    target: FileTarget<'_>,
    body: MoveFile,
) -> ApiResult<Json<Entry>> {
    let (source, overwrite) = (guest_path(body.source, body.user), body.overwrite == Some(true));
    Ok(Json(
        services.files.rename(caller, target, source, body.destination, overwrite).await?.into(),
    ))
}

/// Follow the changes to a directory
///
/// Server-sent events: `start` once changes are being logged, a `change` for each, and an `error`
/// if the stream breaks.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files/watch", tag = "files",
    params(
        ("sandbox" = String, Path),
        ("path" = String, Query),
        ("user" = Option<String>, Query),
        ("recursive" = Option<bool>, Query, description = "Also watch its subdirectories."),
        ("Last-Event-ID" = Option<String>, Header, description = "Resume after this event."),
    ),
    security(("key" = ["read"])),
    responses((
        status = 200, description = "Its changes.",
        body = FileChange, content_type = "text/event-stream",
    )),
)]
async fn watch_folder(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    Extension(request): Extension<RequestId>,
    AuthedQuery(caller, (at, Recursive(recursive))): AuthedQuery<(GuestPath, Recursive)>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let after = sse::last_event_id(&headers).map(|id| id.parse()).transpose()?;
    let (mut id, mut changes) =
        services.watchers.follow(&caller, &sandbox, at, recursive, after).await?;
    let events = stream! {
        yield Ok(Event::default().event("start").id(id.to_string()).data("{}"));
        while let Some(next) = changes.next().await {
            let (name, data) = match next {
                Ok((now, change)) => {
                    id = now;
                    ("change", serde_json::to_string(&change))
                }
                Err(error) => {
                    ("error", serde_json::to_string(&ErrorBody::new(error, request.to_string())))
                }
            };
            yield data.map(|data| Event::default().event(name).data(data).id(id.to_string()));
        }
    };
    Ok(sse::respond(Box::pin(events), services.limits.keep_alive))
}

fn guest_path(path: String, user: Option<String>) -> GuestPath {
    let mut at = GuestPath::new(path);
    at.user = user;
    at
}
