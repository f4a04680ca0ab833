//! `/v1/sandboxes/{sandbox}/timeline` and `…/undo`

use axum::{Json, extract::State};
use coppice_proto::{
    Result,
    api::{Page, Sandbox, Step, TimelineOptions, UndoSteps},
};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::{Paging, SandboxRef},
    web::{
        ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, FromQuery, Path,
        QueryParams,
    },
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(list_steps)).routes(routes!(undo))
}

impl FromQuery for TimelineOptions {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let mut options = Self::default();
        options.files_changed = fields.optional("files_changed")?;
        Ok(options)
    }
}

/// List a sandbox's steps
///
/// This does not count as activity, and does not wake the sandbox. A sandbox without `timeline` has
/// no steps.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/timeline", tag = "timeline",
    params(
        ("sandbox" = String, Path),
        (
            "files_changed" = Option<bool>, Query,
            description = "Count the files that each step changed. A page then holds at most 100."
        ),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "Oldest first.", body = Page<Step>)),
)]
async fn list_steps(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, (options, paging)): AuthedQuery<(TimelineOptions, Paging)>,
) -> ApiResult<Json<Page<Step>>> {
    Ok(Json(services.timelines.list(&caller, &sandbox, options, paging).await?))
}

/// Take back a sandbox's last commands
///
/// The sandbox is saved first, and `last_undo` in the answer names that snapshot.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/undo", tag = "timeline",
    params(("sandbox" = String, Path)), request_body = UndoSteps,
    security(("key" = ["manage"])),
    responses((
        status = 200, description = "It is as it was before them, in a new generation.",
        body = Sandbox,
    )),
)]
async fn undo(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<UndoSteps>,
) -> ApiResult<(Audited, Json<Sandbox>)> {
    let steps = body.steps.unwrap_or(1);
    let sandbox = Sandbox::from(services.timelines.undo(&caller, &sandbox, steps).await?);
    let details = AuditDetails::affected(sandbox.last_undo.iter().map(|undo| &undo.snapshot));
    Ok((details, Json(sandbox)))
}
