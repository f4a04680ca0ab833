//! `/v1/sandboxes/{sandbox}/metrics`

use axum::{Json, extract::State};
use coppice_proto::api::Metrics;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::SandboxRef,
    web::{ApiResult, AppState, AuthedQuery, Path},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(get_metrics))
}

/// Measure a running sandbox's CPU, memory and disk
///
/// It does not wake one that is suspended.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/metrics", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    responses((status = 200, description = "What it uses now.", body = Metrics)),
)]
async fn get_metrics(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Metrics>> {
    Ok(Json(services.sandboxes.metrics(&caller, &sandbox).await?))
}
