//! `/v1/templates`

use axum::{Json, extract::State};
use coppice_proto::{
    api::{Build, BuildTemplate, Page, SetTag, Template},
    cluster::StartBuildRequest,
};
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::web::{ApiResult, AppState, AuthedJson, AuthedQuery, Path};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(get_template, delete_template))
        .routes(routes!(build_template, list_builds))
        .routes(routes!(set_tag, delete_tag))
}

/// List templates
#[utoipa::path(
    get, path = "/v1/templates", tag = "templates",
    security(("key" = ["read"])),
    responses((status = 200, description = "All of them.", body = Page<Template>)),
)]
async fn list_templates(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Template>>> {
    Ok(Json(services.templates.list(&caller).await?))
}

/// Get a template, with the progress of its build
#[utoipa::path(
    get, path = "/v1/templates/{name}", tag = "templates",
    params(("name" = String, Path, description = "Such as `base`.")),
    security(("key" = ["read"])),
    responses((status = 200, description = "Its record.", body = Template)),
)]
async fn get_template(
    State(services): State<AppState>,
    Path(name): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Template>> {
    Ok(Json(services.templates.get(&caller, &name).await?))
}

/// Delete a template, with its builds and pools
///
/// The sandboxes and snapshots that came from it are not harmed.
#[utoipa::path(
    delete, path = "/v1/templates/{name}", tag = "templates", params(("name" = String, Path)),
    security(("key" = ["manage", "tenant"])),
    responses((status = 204, description = "It was deleted.")),
)]
async fn delete_template(
    State(services): State<AppState>,
    Path(name): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.templates.delete(&caller, name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Build a version of a template
///
/// Its tags move only once it is ready, so until then the previous version serves.
#[utoipa::path(
    post, path = "/v1/templates/{name}/builds", tag = "templates",
    params(("name" = String, Path)), request_body = BuildTemplate,
    security(("key" = ["manage", "tenant"])),
    responses((status = 201, description = "The build has started.", body = Build)),
)]
async fn build_template(
    State(services): State<AppState>,
    Path(name): Path<String>,
    AuthedJson(caller, body): AuthedJson<BuildTemplate>,
) -> ApiResult<(StatusCode, Json<Build>)> {
    let request = StartBuildRequest { template: name, ..body.try_into()? };
    Ok((StatusCode::CREATED, Json(services.templates.start_build(&caller, request).await?)))
}

/// List a template's builds
#[utoipa::path(
    get, path = "/v1/templates/{name}/builds", tag = "templates", params(("name" = String, Path)),
    security(("key" = ["read", "tenant"])),
    responses((status = 200, description = "Newest first.", body = Page<Build>)),
)]
async fn list_builds(
    State(services): State<AppState>,
    Path(name): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Build>>> {
    Ok(Json(services.templates.builds(&caller, name).await?))
}

/// Make or move a tag
#[utoipa::path(
    put, path = "/v1/templates/{name}/tags/{tag}", tag = "templates",
    params(("name" = String, Path), ("tag" = String, Path)), request_body = SetTag,
    security(("key" = ["manage", "tenant"])),
    responses((status = 200, description = "The build that the tag points at.", body = Build)),
)]
async fn set_tag(
    State(services): State<AppState>,
    Path((name, tag)): Path<(String, String)>,
    AuthedJson(caller, body): AuthedJson<SetTag>,
) -> ApiResult<Json<Build>> {
    Ok(Json(services.templates.set_tag(&caller, name, tag, body.target).await?))
}

/// Delete a tag
#[utoipa::path(
    delete, path = "/v1/templates/{name}/tags/{tag}", tag = "templates",
    params(("name" = String, Path), ("tag" = String, Path)),
    security(("key" = ["manage", "tenant"])),
    responses((status = 204, description = "It was deleted.")),
)]
async fn delete_tag(
    State(services): State<AppState>,
    Path((name, tag)): Path<(String, String)>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.templates.delete_tag(&caller, name, tag).await?;
    Ok(StatusCode::NO_CONTENT)
}
