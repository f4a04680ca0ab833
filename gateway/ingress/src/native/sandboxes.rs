//! `/v1/sandboxes`

use axum::{Json, extract::State};
use coppice_proto::{
    Result,
    api::{
        BranchSandbox, Branches, CreateSandbox, MapPatch, Page, ResumeSandbox, RollbackSandbox,
        Sandbox, SandboxFilter, UpdateSandbox,
    },
    cluster::{
        self, BASE_TEMPLATE, BranchRequest, CreateRequest, ListSandboxesRequest, MapChange,
        ResumeRequest, SizeChoice, SuspendRequest, UpdateRequest,
        create_request::Source,
        update_request::{Name, Ports},
    },
};
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::{Paging, SandboxRef, SnapshotRef, check, invalid},
    web::{
        ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, FromQuery, Path,
        QueryParams,
    },
};

pub fn routes() -> OpenApiRouter<AppState> {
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
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let mut filter = Self::default();
        filter.state = fields.optional("state")?;
        filter.labels = fields.labels()?;
        Ok(filter)
    }
}

/// A list takes more parameters than a delete does.
struct ListFilter(SandboxFilter);

impl FromQuery for ListFilter {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let mut filter = SandboxFilter::take(fields)?;
        filter.template = fields.optional("template")?;
        filter.search = fields.optional("search")?;
        filter.newest_first = fields.optional("newest_first")?;
        Ok(Self(filter))
    }
}

/// Create a sandbox
#[utoipa::path(
    post, path = "/v1/sandboxes", tag = "sandboxes", request_body = CreateSandbox,
    security(("key" = ["manage"])),
    responses((status = 201, description = "The sandbox is ready for commands.", body = Sandbox)),
)]
async fn create_sandbox(
    State(services): State<AppState>,
    AuthedJson(caller, body): AuthedJson<CreateSandbox>,
) -> ApiResult<(StatusCode, Audited, Json<Sandbox>)> {
    let sandbox = Sandbox::from(services.sandboxes.create(&caller, create_request(body)?).await?);
    Ok((StatusCode::CREATED, AuditDetails::target(&sandbox.id), Json(sandbox)))
}

fn create_request(body: CreateSandbox) -> Result<CreateRequest> {
    let lifetime = Some((&body).into());
    let source = match (body.template, body.snapshot) {
        (Some(_), Some(_)) => {
            return Err(invalid("give `template` or `snapshot`, not both"));
        }
        (None, Some(snapshot)) => Source::Snapshot(snapshot),
        (template, None) => Source::Template(template.unwrap_or_else(|| BASE_TEMPLATE.into())),
    };
    let network = body.network.map(TryInto::try_into).transpose()?;
    let CreateSandbox { name, vcpus, memory_mib, disk_mib, env, labels, disk_only, .. } = body;
    Ok(CreateRequest {
        source: Some(source),
        name,
        size: Some(SizeChoice { vcpus, memory_mib, disk_mib }),
        env,
        labels,
        network,
        lifetime,
        disk_only: disk_only.unwrap_or(false),
        worker_labels: body.worker_labels,
        public_ports: ports(body.public_ports)?,
        rewrite_host: body.rewrite_host.unwrap_or(false),
        volumes: body.volumes.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
        ..CreateRequest::default()
    })
}

/// List sandboxes
///
/// A page examines at most 10,000 records. With a filter it may therefore be short, or empty, and
/// still have a `next_cursor`.
#[utoipa::path(
    get, path = "/v1/sandboxes", tag = "sandboxes",
    params(
        ("state" = Option<String>, Query, description = "Only those in this state."),
        ("label" = Option<Vec<String>>, Query),
        ("template" = Option<String>, Query, description = "Only those of this template."),
        ("search" = Option<String>, Query, description = "Part of the id, the name, the template's name or a label's `NAME=VALUE`, in either case."),
        ("newest_first" = Option<bool>, Query),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "Oldest first by default.", body = Page<Sandbox>)),
)]
async fn list_sandboxes(
    State(services): State<AppState>,
    AuthedQuery(caller, (ListFilter(mut filter), paging)): AuthedQuery<(ListFilter, Paging)>,
) -> ApiResult<Json<Page<Sandbox>>> {
    let request = ListSandboxesRequest {
        template: filter.template.take(),
        search: filter.search.take().unwrap_or_default(),
        newest_first: filter.newest_first.unwrap_or(false),
        filter: Some(to_filter(filter)),
        limit: paging.checked_limit()?,
        cursor: paging.cursor,
        ..ListSandboxesRequest::default()
    };
    let page = services.sandboxes.list(&caller, request).await?;
    Ok(Json(Page::new(page.items, page.next_cursor)))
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
    security(("key" = ["manage"])),
    responses((status = 200, description = "Those that were deleted.", body = Page<Sandbox>)),
)]
async fn delete_sandboxes(
    State(services): State<AppState>,
    AuthedQuery(caller, filter): AuthedQuery<SandboxFilter>,
) -> ApiResult<(Audited, Json<Page<Sandbox>>)> {
    if filter == SandboxFilter::default() {
        return Err(invalid("say which sandboxes to delete, with `state` or `label`").into());
    }
    let deleted = services.sandboxes.delete_matching(&caller, to_filter(filter)).await?;
    let deleted = Page::<Sandbox>::new(deleted, None);
    Ok((AuditDetails::affected(deleted.items.iter().map(|sandbox| &sandbox.id)), Json(deleted)))
}

/// Get a sandbox
///
/// This does not count as activity, and does not wake the sandbox. A deleted sandbox can be read by
/// id for an hour, or for its `history_s` if that is longer.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", params(("sandbox" = String, Path)),
    security(("key" = ["read"])),
    responses((status = 200, description = "Its record.", body = Sandbox)),
)]
async fn get_sandbox(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Sandbox>> {
    Ok(Json(services.sandboxes.get(&caller, &sandbox).await?.into()))
}

/// Change a sandbox's name, labels, environment, port settings or lifetime
#[utoipa::path(
    patch, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", params(("sandbox" = String, Path)),
    request_body = UpdateSandbox,
    security(("key" = ["manage"])),
    responses((status = 200, description = "It is changed.", body = Sandbox)),
)]
async fn update_sandbox(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, patch): AuthedJson<UpdateSandbox>,
) -> ApiResult<Json<Sandbox>> {
    let lifetime = Some((&patch).into());
    let request = UpdateRequest {
        sandbox: sandbox.to_string(),
        name: patch.name.map(|value| Name { value }),
        labels: patch.labels.map(map_change),
        env: patch.env.map(map_change),
        lifetime,
        public_ports: patch.public_ports.map(ports).transpose()?.map(|value| Ports { value }),
        rewrite_host: patch.rewrite_host,
        ..UpdateRequest::default()
    };
    Ok(Json(services.sandboxes.update(&caller, request).await?.into()))
}

/// Delete a sandbox
///
/// The snapshots that a user took of it stay.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", params(("sandbox" = String, Path)),
    security(("key" = ["manage"])),
    responses((status = 204, description = "It is deleted.")),
)]
async fn delete_sandbox(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.sandboxes.delete(&caller, &sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Stop a sandbox's vCPUs
///
/// This frees no memory.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/pause", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    security(("key" = ["manage"])),
    responses((status = 200, description = "It is paused.", body = Sandbox)),
)]
async fn pause(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<Json<Sandbox>> {
    Ok(Json(services.sandboxes.pause(&caller, &sandbox).await?.into()))
}

/// Save a sandbox to the store, and stop its VM
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/suspend", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    security(("key" = ["manage"])),
    responses((status = 200, description = "It is suspended, and durable.", body = Sandbox)),
)]
async fn suspend(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<Json<Sandbox>> {
    let request = SuspendRequest { sandbox: sandbox.to_string(), ..SuspendRequest::default() };
    Ok(Json(services.sandboxes.suspend(&caller, request).await?.into()))
}

/// Continue a paused or suspended sandbox
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/resume", tag = "sandboxes",
    params(("sandbox" = String, Path)), request_body = ResumeSandbox,
    security(("key" = ["manage"])),
    responses((status = 200, description = "It is running.", body = Sandbox)),
)]
async fn resume(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<ResumeSandbox>,
) -> ApiResult<Json<Sandbox>> {
    let ResumeSandbox { disk_only, vcpus, memory_mib, disk_mib, .. } = body;
    let request = ResumeRequest {
        sandbox: sandbox.to_string(),
        disk_only: disk_only.unwrap_or(false),
        size: Some(SizeChoice { vcpus, memory_mib, disk_mib }),
        as_needed: false,
    };
    Ok(Json(services.sandboxes.resume(&caller, request).await?.into()))
}

/// Put a sandbox back to a snapshot
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/rollback", tag = "sandboxes",
    params(("sandbox" = String, Path)), request_body = RollbackSandbox,
    security(("key" = ["manage"])),
    responses((status = 200, description = "It runs, in a new generation.", body = Sandbox)),
)]
async fn rollback(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<RollbackSandbox>,
) -> ApiResult<Json<Sandbox>> {
    Ok(Json(
        services.sandboxes.rollback(&caller, &sandbox, SnapshotRef(body.snapshot)).await?.into(),
    ))
}

/// Make running copies of a sandbox
///
/// It makes all of them or none, and leaves the source as it was. With `snapshot` they start from an
/// earlier moment of it, such as a step's.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/branch", tag = "sandboxes",
    params(("sandbox" = String, Path)), request_body = BranchSandbox,
    security(("key" = ["manage"])),
    responses((status = 201, description = "The copies take commands.", body = Branches)),
)]
async fn branch(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<BranchSandbox>,
) -> ApiResult<(StatusCode, Audited, Json<Branches>)> {
    let request = BranchRequest {
        sandbox: sandbox.to_string(),
        count: body.count.unwrap_or(1),
        lifetime: Some((&body).into()),
        snapshot: body.snapshot,
        labels: body.labels,
        env: body.env,
        network: body.network.map(TryInto::try_into).transpose()?,
        ..BranchRequest::default()
    };
    let copies = Branches::from(services.sandboxes.branch(&caller, request).await?);
    let details = AuditDetails::affected(copies.items.iter().map(|sandbox| &sandbox.id));
    Ok((StatusCode::CREATED, details, Json(copies)))
}

/// Revoke every token and signed URL of a sandbox
///
/// This works in any state, and does not wake the sandbox. Requests and streams that use the tokens
/// are ended.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/tokens/revoke", tag = "sandboxes",
    params(("sandbox" = String, Path)),
    security(("key" = ["manage"])),
    responses((status = 204, description = "The tokens are revoked. New ones can be issued.")),
)]
async fn revoke_tokens(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<StatusCode> {
    services.sandboxes.revoke_tokens(&caller, &sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn to_filter(filter: SandboxFilter) -> cluster::SandboxFilter {
    let state = filter.state.map(|state| cluster::State::from(state).into());
    cluster::SandboxFilter { state, labels: filter.labels }
}

fn ports(body: Option<Vec<u16>>) -> Result<Vec<u32>> {
    let checked = |port| check::within("public_ports", port, 1..=u16::MAX).map(u32::from);
    body.into_iter().flatten().map(checked).collect()
}

fn map_change(patch: MapPatch) -> MapChange {
    let mut change = MapChange { clear: patch.is_none(), ..MapChange::default() };
    for (name, value) in patch.into_iter().flatten() {
        match value {
            Some(value) => drop(change.set.insert(name, value)),
            None => change.remove.push(name),
        }
    }
    change
}
