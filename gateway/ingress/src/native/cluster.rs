//! The routes of `/v1/cluster` that look after the store.

use axum::{Json, extract::State};
use coppice_proto::api::{Backup, ClassUse, Collection, Page, Verification};
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, Path};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(verify))
        .routes(routes!(collect))
        .routes(routes!(release_collection))
        .routes(routes!(list_backups, take_backup))
        .routes(routes!(delete_backup))
        .routes(routes!(list_classes))
}

/// Read every live snapshot back from the store
///
/// Needs an admin key.
#[utoipa::path(
    post, path = "/v1/cluster/verify", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 200, description = "It ran; see `faults`.", body = Verification)),
)]
async fn verify(
    State(services): State<AppState>,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<Json<Verification>> {
    Ok(Json(services.cluster.verify(&caller).await?))
}

/// Run a round of compaction and collection now
///
/// Needs an admin key.
#[utoipa::path(
    post, path = "/v1/cluster/collect", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 200, description = "The round's results.", body = Collection)),
)]
async fn collect(
    State(services): State<AppState>,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<Json<Collection>> {
    Ok(Json(services.cluster.collect(&caller).await?))
}

/// Resume garbage collection after a restore
///
/// Needs an admin key. Objects that the restored state does not refer to will be deleted. The
/// request fails while a worker has neither reconnected nor been declared lost.
#[utoipa::path(
    post, path = "/v1/cluster/collect/release", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 204, description = "Collection is no longer on hold.")),
)]
async fn release_collection(
    State(services): State<AppState>,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<StatusCode> {
    services.cluster.release_collection(&caller).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the backups in the store
///
/// Needs an admin key.
#[utoipa::path(
    get, path = "/v1/cluster/backups", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 200, description = "The oldest first.", body = Page<Backup>)),
)]
async fn list_backups(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Backup>>> {
    Ok(Json(services.cluster.backups(&caller).await?))
}

/// Back the schedulers up now
///
/// Needs an admin key.
#[utoipa::path(
    post, path = "/v1/cluster/backups", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 201, description = "It is in the store.", body = Backup)),
)]
async fn take_backup(
    State(services): State<AppState>,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<(StatusCode, Audited, Json<Backup>)> {
    let backup = services.cluster.take_backup(&caller).await?;
    Ok((StatusCode::CREATED, AuditDetails::target(&backup.id), Json(backup)))
}

/// Delete a backup
///
/// Needs an admin key.
#[utoipa::path(
    delete, path = "/v1/cluster/backups/{backup}", tag = "cluster",
    params(("backup" = String, Path, description = "A backup's id.")),
    security(("key" = ["admin"])),
    responses((status = 204, description = "Collection will free what only it needed.")),
)]
async fn delete_backup(
    State(services): State<AppState>,
    Path(backup): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.cluster.delete_backup(&caller, backup).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the classes of memory that are in use
///
/// Needs an admin key. It tells which releases of a VMM the workers must keep.
#[utoipa::path(
    get, path = "/v1/cluster/classes", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 200, description = "By name.", body = Page<ClassUse>)),
)]
async fn list_classes(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<ClassUse>>> {
    Ok(Json(services.cluster.classes(&caller).await?))
}
