//! `/v1/sandboxes`

use axum::{Json, extract::State};
use coppice_proto::api::{
    BranchSandbox, Branches, CreateSandbox, Page, ResumeSandbox, RollbackSandbox, Sandbox,
    SandboxFilter, UpdateSandbox,
};
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Answer, Noted, Shared,
    extract::{Asked, Path, Sent},
    gate::Note,
    query::{Fields, FromQuery},
};
use crate::operations::Paging;

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(create_sandbox, list_sandboxes, delete_sandboxes))
        .routes(routes!(get_sandbox, update_sandbox, delete_sandbox))
        .routes(routes!(pause))
        .routes(routes!(suspend))
        .routes(routes!(resume))
        .routes(routes!(rollback))
        .routes(routes!(branch))
        .routes(routes!(revoke_tokens))
}

impl FromQuery for SandboxFilter {
    fn take(fields: &mut Fields) -> coppice_proto::Result<Self> {
        let mut filter = Self::default();
        filter.state = fields.optional("state")?;
        filter.labels = fields.labels()?;
        Ok(filter)
    }
}

/// Create a sandbox
#[utoipa::path(
    post, path = "/v1/sandboxes", tag = "sandboxes", request_body = CreateSandbox,
    responses((status = 201, description = "It takes commands.", body = Sandbox)),
)]
async fn create_sandbox(
    State(operations): State<Shared>,
    Sent(caller, asked): Sent<CreateSandbox>,
) -> Answer<(StatusCode, Noted, Json<Sandbox>)> {
    let sandbox = operations.create_sandbox(&caller, asked).await?;
    Ok((StatusCode::CREATED, Note::target(&sandbox.id), Json(sandbox)))
}

/// List sandboxes
#[utoipa::path(
    get, path = "/v1/sandboxes", tag = "sandboxes",
    params(
        ("state" = Option<String>, Query, description = "Only those in this state."),
        ("label" = Option<Vec<String>>, Query),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    responses((status = 200, description = "Oldest first.", body = Page<Sandbox>)),
)]
async fn list_sandboxes(
    State(operations): State<Shared>,
    Asked(caller, (filter, paging)): Asked<(SandboxFilter, Paging)>,
) -> Answer<Json<Page<Sandbox>>> {
    Ok(Json(operations.sandboxes(&caller, filter, paging).await?))
}

/// Delete the sandboxes that match
///
/// At least one filter must be given.
#[utoipa::path(
    delete, path = "/v1/sandboxes", tag = "sandboxes",
    params(
        ("state" = Option<String>, Query, description = "Only those in this state."),
        ("label" = Option<Vec<String>>, Query),
    ),
    responses((status = 200, description = "Those that were deleted.", body = Page<Sandbox>)),
)]
async fn delete_sandboxes(
    State(operations): State<Shared>,
    Asked(caller, filter): Asked<SandboxFilter>,
) -> Answer<(Noted, Json<Page<Sandbox>>)> {
    let deleted = operations.delete_sandboxes(&caller, filter).await?;
    Ok((Note::affected(deleted.items.iter().map(|sandbox| &sandbox.id)), Json(deleted)))
}

/// Get a sandbox
///
/// This is not activity, and wakes nothing. A deleted one can be read by id for an hour.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", params(("sandbox" = String, Path)),
    responses((status = 200, description = "Its record.", body = Sandbox)),
)]
async fn get_sandbox(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Sandbox>> {
    Ok(Json(operations.sandbox(&caller, sandbox).await?))
}

/// Change a sandbox's name, labels, environment, public ports or lifetime
#[utoipa::path(
    patch, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", params(("sandbox" = String, Path)),
    request_body = UpdateSandbox,
    responses((status = 200, description = "It is changed.", body = Sandbox)),
)]
async fn update_sandbox(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Sent(caller, patch): Sent<UpdateSandbox>,
) -> Answer<Json<Sandbox>> {
    Ok(Json(operations.update_sandbox(&caller, sandbox, patch).await?))
}

/// Delete a sandbox
///
/// The snapshots that a user took of it stay.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", params(("sandbox" = String, Path)),
    responses((status = 204, description = "It is deleted.")),
)]
async fn delete_sandbox(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<StatusCode> {
    operations.delete_sandbox(&caller, sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Stop a sandbox's vCPUs
///
/// This frees no memory.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/pause", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    responses((status = 200, description = "It is paused.", body = Sandbox)),
)]
async fn pause(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Sent(caller, _): Sent,
) -> Answer<Json<Sandbox>> {
    Ok(Json(operations.pause(&caller, sandbox).await?))
}

/// Save a sandbox to the store, and free its VM
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/suspend", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    responses((status = 200, description = "It is suspended, and durable.", body = Sandbox)),
)]
async fn suspend(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Sent(caller, _): Sent,
) -> Answer<Json<Sandbox>> {
    Ok(Json(operations.suspend(&caller, sandbox).await?))
}

/// Continue a paused or suspended sandbox
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/resume", tag = "sandboxes",
    params(("sandbox" = String, Path)), request_body = ResumeSandbox,
    responses((status = 200, description = "It is running.", body = Sandbox)),
)]
async fn resume(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Sent(caller, asked): Sent<ResumeSandbox>,
) -> Answer<Json<Sandbox>> {
    Ok(Json(operations.resume(&caller, sandbox, asked).await?))
}

/// Put a sandbox back to a snapshot
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/rollback", tag = "sandboxes",
    params(("sandbox" = String, Path)), request_body = RollbackSandbox,
    responses((status = 200, description = "It runs, in a new generation.", body = Sandbox)),
)]
async fn rollback(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Sent(caller, asked): Sent<RollbackSandbox>,
) -> Answer<Json<Sandbox>> {
    Ok(Json(operations.rollback(&caller, sandbox, asked.snapshot).await?))
}

/// Make running copies of a sandbox
///
/// It makes all of them or none, and leaves the source as it was.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/branch", tag = "sandboxes",
    params(("sandbox" = String, Path)), request_body = BranchSandbox,
    responses((status = 201, description = "The copies take commands.", body = Branches)),
)]
async fn branch(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Sent(caller, asked): Sent<BranchSandbox>,
) -> Answer<(StatusCode, Noted, Json<Branches>)> {
    let copies = operations.branch(&caller, sandbox, asked).await?;
    let note = Note::affected(copies.items.iter().map(|sandbox| &sandbox.id));
    Ok((StatusCode::CREATED, note, Json(copies)))
}

/// Revoke every token and signed URL of a sandbox
///
/// It works in any state, and wakes nothing. What is open under them ends.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/tokens/revoke", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    responses((status = 204, description = "They are void. New ones can be had at once.")),
)]
async fn revoke_tokens(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Sent(caller, _): Sent,
) -> Answer<StatusCode> {
    operations.revoke_tokens(&caller, sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}
