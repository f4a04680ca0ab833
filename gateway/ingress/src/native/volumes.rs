//! `/v1/volumes`

use axum::{Json, extract::State};
use coppice_proto::{
    api::{CreateVolume, CreateVolumeVersion, Page, RollbackVolume, Volume, VolumeVersion},
    cluster::VersionRequest,
};
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::{Paging, VolumeRef},
    web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, Path},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(create_volume, list_volumes))
        .routes(routes!(get_volume, delete_volume))
        .routes(routes!(create_volume_version, list_volume_versions))
        .routes(routes!(get_volume_version, delete_volume_version))
        .routes(routes!(rollback_volume))
}

/// Create a volume
///
/// A copy takes the same time whatever the size of its source.
#[utoipa::path(
    post, path = "/v1/volumes", tag = "volumes", request_body = CreateVolume,
    security(("key" = ["manage", "tenant"])),
    responses((status = 201, description = "It can be mounted.", body = Volume)),
)]
async fn create_volume(
    State(services): State<AppState>,
    AuthedJson(caller, body): AuthedJson<CreateVolume>,
) -> ApiResult<(StatusCode, Audited, Json<Volume>)> {
    let volume = Volume::from(services.volumes.create(&caller, body.try_into()?).await?);
    Ok((StatusCode::CREATED, AuditDetails::target(&volume.id), Json(volume)))
}

/// List volumes
#[utoipa::path(
    get, path = "/v1/volumes", tag = "volumes",
    params(("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query)),
    security(("key" = ["read"])),
    responses((status = 200, description = "Oldest first.", body = Page<Volume>)),
)]
async fn list_volumes(
    State(services): State<AppState>,
    AuthedQuery(caller, paging): AuthedQuery<Paging>,
) -> ApiResult<Json<Page<Volume>>> {
    let page = services.volumes.list(&caller, paging).await?;
    Ok(Json(Page::new(page.items, page.next_cursor)))
}

/// Get a volume, with the sandboxes that mount it
#[utoipa::path(
    get, path = "/v1/volumes/{volume}", tag = "volumes", params(("volume" = String, Path)),
    security(("key" = ["read"])),
    responses((status = 200, description = "Its record.", body = Volume)),
)]
async fn get_volume(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Volume>> {
    Ok(Json(services.volumes.get(&caller, volume).await?.into()))
}

/// Delete a volume, with its versions
///
/// While a sandbox in any state but deleted mounts it, the answer is a 409 that names the sandbox.
#[utoipa::path(
    delete, path = "/v1/volumes/{volume}", tag = "volumes", params(("volume" = String, Path)),
    security(("key" = ["manage"])),
    responses((status = 204, description = "It is deleted. Its copies are not affected.")),
)]
async fn delete_volume(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.volumes.delete(&caller, volume).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Give a volume's latest commit a name
#[utoipa::path(
    post, path = "/v1/volumes/{volume}/versions", tag = "volumes",
    params(("volume" = String, Path)), request_body = CreateVolumeVersion,
    security(("key" = ["manage"])),
    responses((status = 201, description = "`VOLUME@NAME` refers to it.", body = VolumeVersion)),
)]
async fn create_volume_version(
    State(services): State<AppState>,
    Path(volume): Path<String>,
    AuthedJson(caller, body): AuthedJson<CreateVolumeVersion>,
) -> ApiResult<(StatusCode, Audited, Json<VolumeVersion>)> {
    let request = VersionRequest { volume, version: body.name };
    let version = VolumeVersion::from(services.volumes.create_version(&caller, request).await?);
    Ok((StatusCode::CREATED, AuditDetails::affected([&version.name]), Json(version)))
}

/// List a volume's versions
#[utoipa::path(
    get, path = "/v1/volumes/{volume}/versions", tag = "volumes",
    params(
        ("volume" = String, Path),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "Oldest first.", body = Page<VolumeVersion>)),
)]
async fn list_volume_versions(
    State(services): State<AppState>,
    Path(volume): Path<VolumeRef>,
    AuthedQuery(caller, paging): AuthedQuery<Paging>,
) -> ApiResult<Json<Page<VolumeVersion>>> {
    let page = services.volumes.versions(&caller, volume, paging).await?;
    Ok(Json(Page::new(page.items, page.next_cursor)))
}

/// Get a version of a volume
#[utoipa::path(
    get, path = "/v1/volumes/{volume}/versions/{version}", tag = "volumes",
    params(("volume" = String, Path), ("version" = String, Path)),
    security(("key" = ["read"])),
    responses((status = 200, description = "Its record.", body = VolumeVersion)),
)]
async fn get_volume_version(
    State(services): State<AppState>,
    Path((volume, version)): Path<(String, String)>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<VolumeVersion>> {
    Ok(Json(services.volumes.version(&caller, VersionRequest { volume, version }).await?.into()))
}

/// Delete a version of a volume
///
/// It is refused while a mount pins the version.
#[utoipa::path(
    delete, path = "/v1/volumes/{volume}/versions/{version}", tag = "volumes",
    params(("volume" = String, Path), ("version" = String, Path)),
    security(("key" = ["manage"])),
    responses((status = 204, description = "It is deleted.")),
)]
async fn delete_volume_version(
    State(services): State<AppState>,
    Path((volume, version)): Path<(String, String)>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<(StatusCode, Audited, ())> {
    let details = AuditDetails::affected([&version]);
    services.volumes.delete_version(&caller, VersionRequest { volume, version }).await?;
    Ok((StatusCode::NO_CONTENT, details, ()))
}

/// Put a volume back to one of its versions
///
/// The sandboxes that mount it see the change as they would another's writes.
#[utoipa::path(
    post, path = "/v1/volumes/{volume}/rollback", tag = "volumes",
    params(("volume" = String, Path)), request_body = RollbackVolume,
    security(("key" = ["manage"])),
    responses((status = 200, description = "It holds what the version does.", body = Volume)),
)]
async fn rollback_volume(
    State(services): State<AppState>,
    Path(volume): Path<String>,
    AuthedJson(caller, body): AuthedJson<RollbackVolume>,
) -> ApiResult<Json<Volume>> {
    let request = VersionRequest { volume, version: body.version };
    Ok(Json(services.volumes.rollback(&caller, request).await?.into()))
}
