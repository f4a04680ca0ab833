//! `/v1/sandboxes/{sandbox}/metrics`

use axum::{Json, extract::State};
use coppice_proto::{
    Code, Result,
    api::{MetricSample, Metrics, Page, Timestamp},
};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::SandboxRef,
    web::{ApiResult, AppState, AuthedQuery, FromQuery, Path, QueryParams},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(get_metrics)).routes(routes!(list_metrics))
}

struct Period {
    from: Option<Timestamp>,
    to: Option<Timestamp>,
}

impl FromQuery for Period {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self { from: fields.optional("from")?, to: fields.optional("to")? })
    }
}

/// Measure a sandbox's CPU, memory and disk
///
/// It wakes nothing. A sandbox that is not running gives the last sample that its host took.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/metrics", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    security(("key" = ["read"])),
    responses((status = 200, description = "What it uses now, or used last.", body = Metrics)),
)]
async fn get_metrics(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Metrics>> {
    let error = match services.sandboxes.metrics(&caller, &sandbox).await {
        Ok(metrics) => return Ok(Json(metrics)),
        Err(error) => error,
    };
    let last_sample = match error.code {
        Code::SandboxPaused | Code::SandboxSuspended | Code::SandboxFailed | Code::NotFound => {
            services.histories.metrics(&caller, &sandbox).await?.items.pop()
        }
        _ => None,
    };
    Ok(Json(last_sample.ok_or(error)?.into()))
}

/// List the samples that the host has taken of a sandbox
///
/// This works in any state, and wakes nothing.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/metrics/series", tag = "sandboxes",
    params(
        ("sandbox" = String, Path),
        ("from" = Option<Timestamp>, Query, description = "Leave out the samples before this."),
        ("to" = Option<Timestamp>, Query, description = "Leave out the samples after this."),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "Oldest first.", body = Page<MetricSample>)),
)]
async fn list_metrics(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, Period { from, to }): AuthedQuery<Period>,
) -> ApiResult<Json<Page<MetricSample>>> {
    let mut page = services.histories.metrics(&caller, &sandbox).await?;
    page.items
        .retain(|it| from.is_none_or(|from| from <= it.at) && to.is_none_or(|to| it.at <= to));
    Ok(Json(page))
}
