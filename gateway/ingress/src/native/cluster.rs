//! `/v1/templates` and `/v1/cluster`

use axum::{Json, extract::State};
use coppice_proto::api::{Collection, Page, Template, Verification};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Answer, Shared,
    extract::{Asked, Path, Sent},
};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(get_template))
        .routes(routes!(verify))
        .routes(routes!(collect))
}

/// List templates
#[utoipa::path(
    get, path = "/v1/templates", tag = "templates",
    responses((status = 200, description = "All of them.", body = Page<Template>)),
)]
async fn list_templates(
    State(operations): State<Shared>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Page<Template>>> {
    Ok(Json(operations.templates(&caller).await?))
}

/// Get a template, with the progress of its build
#[utoipa::path(
    get, path = "/v1/templates/{name}", tag = "templates",
    params(("name" = String, Path, description = "Such as `base`.")),
    responses((status = 200, description = "Its record.", body = Template)),
)]
async fn get_template(
    State(operations): State<Shared>,
    Path(name): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Template>> {
    Ok(Json(operations.template(&caller, &name).await?))
}

/// Read every live snapshot back from the store
///
/// Needs an admin key.
#[utoipa::path(
    post, path = "/v1/cluster/verify", tag = "cluster",
    responses((status = 200, description = "It ran; see `faults`.", body = Verification)),
)]
async fn verify(
    State(operations): State<Shared>,
    Sent(caller, _): Sent,
) -> Answer<Json<Verification>> {
    Ok(Json(operations.verify(&caller).await?))
}

/// Run a round of compaction and collection now
///
/// Needs an admin key.
#[utoipa::path(
    post, path = "/v1/cluster/collect", tag = "cluster",
    responses((status = 200, description = "What it did.", body = Collection)),
)]
async fn collect(
    State(operations): State<Shared>,
    Sent(caller, _): Sent,
) -> Answer<Json<Collection>> {
    Ok(Json(operations.collect(&caller).await?))
}
