//! `/v1/builds`, `/v1/build-files` and `/v1/build-cache`

use async_stream::stream;
use axum::{Extension, Json, body::Body, extract::State, response::Response};
use coppice_proto::api::{Build, BuildFile, BuildLine, BuildState, ErrorBody, Page};
use futures::StreamExt;
use http::{HeaderMap, StatusCode};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    files::Binary,
    sse::{self, event},
};
use crate::{
    service::{BuildLog, build_id, invalid},
    web::{ApiResult, AppState, AuthedJson, AuthedQuery, Path, RequestId, body_stream},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(get_build))
        .routes(routes!(build_log))
        .routes(routes!(follow_build))
        .routes(routes!(cancel_build))
        .routes(routes!(get_build_file, put_build_file))
        .routes(routes!(clear_build_cache))
}

/// Get a build
#[utoipa::path(
    get, path = "/v1/builds/{build}", tag = "templates", params(("build" = String, Path)),
    security(("key" = ["read", "tenant"])),
    responses((status = 200, description = "Its record.", body = Build)),
)]
async fn get_build(
    State(services): State<AppState>,
    Path(build): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Build>> {
    Ok(Json(services.templates.build(&caller, &build_id(&build)?).await?))
}

/// Get a build's log so far
#[utoipa::path(
    get, path = "/v1/builds/{build}/log", tag = "templates", params(("build" = String, Path)),
    security(("key" = ["read", "tenant"])),
    responses((status = 200, description = "All of it, in order.", body = Page<BuildLine>)),
)]
async fn build_log(
    State(services): State<AppState>,
    Path(build): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<BuildLine>>> {
    let log = services.templates.build_log(&caller, &build_id(&build)?, 0).await?;
    Ok(Json(Page::new(log.lines, None)))
}

/// Follow a build
///
/// The events are `start` (a `Build`), a `line` (a `BuildLine`) for each line of its log, and last
/// `end` (the `Build`, ready or failed). An `error` event means only that the stream broke.
#[utoipa::path(
    get, path = "/v1/builds/{build}/events", tag = "templates",
    params(
        ("build" = String, Path),
        ("Last-Event-ID" = Option<String>, Header, description = "Resume after this event."),
    ),
    security(("key" = ["read", "tenant"])),
    responses((
        status = 200, description = "Server-sent events.", body = String,
        content_type = "text/event-stream",
    )),
)]
async fn follow_build(
    State(services): State<AppState>,
    Path(build): Path<String>,
    Extension(request): Extension<RequestId>,
    headers: HeaderMap,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Response> {
    let seen = sse::last_event_id(&headers).map_or(Ok(0), |id| id.parse::<u64>());
    let mut seen = seen.map_err(|_| invalid("Last-Event-ID is not the id of a build's event"))?;
    let id = build_id(&build)?;
    let mut logs = services.templates.follow_build(caller, id, seen).await?.enumerate();
    let all = stream! {
        while let Some((turn, log)) = logs.next().await {
            let BuildLog { build, lines } = match log {
                Ok(log) => log,
                Err(error) => {
                    yield event("error", seen, &ErrorBody::new(error, request.to_string()));
                    break;
                }
            };
            if turn == 0 {
                yield event("start", seen, &build);
            }
            for line in lines {
                seen += 1;
                yield event("line", seen, &line);
            }
            if build.state != BuildState::Building {
                yield event("end", seen, &build);
            }
        }
    };
    Ok(sse::respond(Box::pin(all), services.limits.keep_alive))
}

/// Stop a build
///
/// The steps that it finished are kept for the next.
#[utoipa::path(
    post, path = "/v1/builds/{build}/cancel", tag = "templates", params(("build" = String, Path)),
    security(("key" = ["manage", "tenant"])),
    responses((status = 200, description = "The build has ended, now or earlier.", body = Build)),
)]
async fn cancel_build(
    State(services): State<AppState>,
    Path(build): Path<String>,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<Json<Build>> {
    Ok(Json(services.templates.cancel_build(&caller, &build_id(&build)?).await?))
}

/// See whether a build file has been uploaded
#[utoipa::path(
    get, path = "/v1/build-files/{name}", tag = "templates", params(("name" = String, Path)),
    security(("key" = ["read", "tenant"])),
    responses((status = 200, description = "The file exists.", body = BuildFile)),
)]
async fn get_build_file(
    State(services): State<AppState>,
    Path(name): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<BuildFile>> {
    Ok(Json(services.templates.build_file(&caller, name).await?))
}

/// Upload a build's context, or an image's archive
///
/// The body is a tar, plain or compressed with gzip or zstd.
#[utoipa::path(
    put, path = "/v1/build-files/{name}", tag = "templates",
    params(("name" = String, Path, description = "Any name. Use a digest to avoid uploading twice.")),
    request_body(content = Binary, content_type = "application/x-tar"),
    security(("key" = ["manage", "tenant"])),
    responses((status = 200, description = "It is in the store.", body = BuildFile)),
)]
async fn put_build_file(
    State(services): State<AppState>,
    Path(name): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
    body: Body,
) -> ApiResult<Json<BuildFile>> {
    let body = body_stream(body, services.limits.body_idle_timeout);
    Ok(Json(services.templates.put_build_file(&caller, name, body).await?))
}

/// Forget your build files, and the results of your builds' steps
#[utoipa::path(
    delete, path = "/v1/build-cache", tag = "templates",
    security(("key" = ["manage", "tenant"])),
    responses((status = 204, description = "The cache is empty. Templates are not affected.")),
)]
async fn clear_build_cache(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.templates.clear_build_cache(&caller).await?;
    Ok(StatusCode::NO_CONTENT)
}
