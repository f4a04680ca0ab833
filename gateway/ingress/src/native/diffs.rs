//! `…/diff` and `…/patch`, of a sandbox and of a snapshot

use axum::{Json, extract::State, response::Response};
use coppice_proto::{
    Result,
    api::{DiffEntry, DiffOptions, Page},
    disks::Subject,
};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::files::Binary;
use crate::{
    service::{Paging, SandboxRef, SnapshotRef},
    web::{ApiResult, AppState, AuthedQuery, FromQuery, Path, QueryParams, download},
};

const PATCH_TYPE: &str = "text/x-diff";

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(diff_sandbox))
        .routes(routes!(diff_snapshot))
        .routes(routes!(get_sandbox_patch))
        .routes(routes!(get_snapshot_patch))
}

impl FromQuery for DiffOptions {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let mut options = Self::default();
        options.from = fields.optional("from")?;
        options.path = fields.optional("path")?;
        options.exclude = fields.all("exclude");
        Ok(options)
    }
}

/// List the paths that a sandbox changed
///
/// A running sandbox is captured for the first page, and runs on. A suspended one is not woken.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/diff", tag = "diffs",
    params(
        ("sandbox" = String, Path),
        (
            "from" = Option<String>, Query,
            description = "A snapshot or a sandbox. By default, what the sandbox started from."
        ),
        ("path" = Option<String>, Query, description = "Only this absolute path, and what it holds."),
        ("exclude" = Option<Vec<String>>, Query),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "Sorted by path.", body = Page<DiffEntry>)),
)]
async fn diff_sandbox(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, (options, paging)): AuthedQuery<(DiffOptions, Paging)>,
) -> ApiResult<Json<Page<DiffEntry>>> {
    let to = Subject::sandbox(sandbox.as_str());
    Ok(Json(services.diffs.page(&caller, to, options, paging).await?))
}

/// List the paths that changed up to a snapshot
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/diff", tag = "diffs",
    params(
        ("snapshot" = String, Path),
        (
            "from" = Option<String>, Query,
            description = "A snapshot or a sandbox. By default, what the sandbox started from."
        ),
        ("path" = Option<String>, Query, description = "Only this absolute path, and what it holds."),
        ("exclude" = Option<Vec<String>>, Query),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "Sorted by path.", body = Page<DiffEntry>)),
)]
async fn diff_snapshot(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, (options, paging)): AuthedQuery<(DiffOptions, Paging)>,
) -> ApiResult<Json<Page<DiffEntry>>> {
    Ok(Json(services.diffs.page(&caller, Subject::snapshot(snapshot.0), options, paging).await?))
}

/// Download a sandbox's changes as a patch
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/patch", tag = "diffs",
    params(
        ("sandbox" = String, Path),
        (
            "from" = Option<String>, Query,
            description = "A snapshot or a sandbox. By default, what the sandbox started from."
        ),
        ("path" = Option<String>, Query, description = "The absolute path that names start from."),
        ("exclude" = Option<Vec<String>>, Query),
    ),
    security(("key" = ["read"])),
    responses((
        status = 200, description = "A unified diff that `git apply` takes.",
        body = Binary, content_type = "text/x-diff",
        headers(("Coppice-May-Be-Behind" = bool, description = "A disk may lack its last writes.")),
    )),
)]
async fn get_sandbox_patch(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, options): AuthedQuery<DiffOptions>,
) -> ApiResult<Response> {
    let patch = services.diffs.patch(&caller, Subject::sandbox(sandbox.as_str()), options).await?;
    Ok(download::respond(PATCH_TYPE, patch))
}

/// Download the changes up to a snapshot as a patch
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/patch", tag = "diffs",
    params(
        ("snapshot" = String, Path),
        (
            "from" = Option<String>, Query,
            description = "A snapshot or a sandbox. By default, what the sandbox started from."
        ),
        ("path" = Option<String>, Query, description = "The absolute path that names start from."),
        ("exclude" = Option<Vec<String>>, Query),
    ),
    security(("key" = ["read"])),
    responses((
        status = 200, description = "A unified diff that `git apply` takes.",
        body = Binary, content_type = "text/x-diff",
        headers(("Coppice-May-Be-Behind" = bool, description = "A disk may lack its last writes.")),
    )),
)]
async fn get_snapshot_patch(
    State(services): State<AppState>,
    Path(snapshot): Path<SnapshotRef>,
    AuthedQuery(caller, options): AuthedQuery<DiffOptions>,
) -> ApiResult<Response> {
    let patch = services.diffs.patch(&caller, Subject::snapshot(snapshot.0), options).await?;
    Ok(download::respond(PATCH_TYPE, patch))
}
