//! The lineage of a sandbox or a snapshot

use axum::{Json, extract::State};
use coppice_proto::{api::Lineage, cluster::lineage_request::Subject};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::web::{ApiResult, AppState, AuthedQuery, Path};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(get_sandbox_lineage)).routes(routes!(get_snapshot_lineage))
}

/// Get the sandboxes and snapshots that are related to a sandbox
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/lineage", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    security(("key" = ["read"])),
    responses((status = 200, description = "Those that the key reaches.", body = Lineage)),
)]
async fn get_sandbox_lineage(
    State(services): State<AppState>,
    Path(sandbox): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Lineage>> {
    Ok(Json(services.snapshots.lineage(&caller, Subject::Sandbox(sandbox)).await?))
}

/// Get the sandboxes and snapshots that are related to a snapshot
#[utoipa::path(
    get, path = "/v1/snapshots/{snapshot}/lineage", tag = "snapshots",
    params(("snapshot" = String, Path)),
    security(("key" = ["read"])),
    responses((status = 200, description = "Those that the key reaches.", body = Lineage)),
)]
async fn get_snapshot_lineage(
    State(services): State<AppState>,
    Path(snapshot): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Lineage>> {
    Ok(Json(services.snapshots.lineage(&caller, Subject::Snapshot(snapshot)).await?))
}
