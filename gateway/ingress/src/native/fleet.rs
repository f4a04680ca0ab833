//! `/v1/cluster`, its members and workers, and `/v1/pools`

use axum::{Extension, Json, extract::State};
use coppice_proto::{
    api::{
        AddMember, ChangeWorker, Cluster, Member, Page, Pool, Revocation, RevokeNode, SetPool,
        Worker, WorkerChange, WorkerSandbox,
    },
    cluster::{AddMemberRequest, PoolRequest, SizeChoice},
};
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::WorkerAction,
    web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, Path},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(get_cluster))
        .routes(routes!(list_members, add_member))
        .routes(routes!(remove_member))
        .routes(routes!(list_workers))
        .routes(routes!(get_worker))
        .routes(routes!(list_worker_sandboxes))
        .routes(routes!(cordon))
        .routes(routes!(uncordon))
        .routes(routes!(drain))
        .routes(routes!(declare_lost))
        .routes(routes!(revoke_node))
        .routes(routes!(list_pools))
        .routes(routes!(set_pool))
}

/// Get the cluster's status
///
/// With no leader it has a `problem`, which schedulers answer, and where sandboxes last ran.
#[utoipa::path(
    get, path = "/v1/cluster", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 200, description = "Members, workers, load and pools.", body = Cluster)),
)]
async fn get_cluster(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Cluster>> {
    Ok(Json(services.cluster.overview(&caller).await?))
}

/// List the schedulers
#[utoipa::path(
    get, path = "/v1/cluster/members", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 200, description = "By name.", body = Page<Member>)),
)]
async fn list_members(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Member>>> {
    Ok(Json(services.cluster.members(&caller).await?))
}

/// Add a scheduler
#[utoipa::path(
    post, path = "/v1/cluster/members", tag = "cluster", request_body = AddMember,
    security(("key" = ["admin"])),
    responses((status = 201, description = "The scheduler has caught up, and votes.", body = Member)),
)]
async fn add_member(
    State(services): State<AppState>,
    AuthedJson(caller, body): AuthedJson<AddMember>,
) -> ApiResult<(StatusCode, Audited, Json<Member>)> {
    let request = AddMemberRequest { name: body.name, endpoint: body.endpoint };
    let member = services.cluster.add_member(&caller, request).await?;
    Ok((StatusCode::CREATED, AuditDetails::target(&member.name), Json(member)))
}

/// Remove a scheduler
#[utoipa::path(
    delete, path = "/v1/cluster/members/{member}", tag = "cluster",
    params(("member" = String, Path, description = "A scheduler's name.")),
    security(("key" = ["admin"])),
    responses((status = 204, description = "It has left the group.")),
)]
async fn remove_member(
    State(services): State<AppState>,
    Path(member): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.cluster.remove_member(&caller, member).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the workers
#[utoipa::path(
    get, path = "/v1/cluster/workers", tag = "cluster",
    security(("key" = ["admin"])),
    responses((status = 200, description = "By name.", body = Page<Worker>)),
)]
async fn list_workers(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Worker>>> {
    Ok(Json(services.cluster.workers(&caller).await?))
}

/// Get a worker
#[utoipa::path(
    get, path = "/v1/cluster/workers/{worker}", tag = "cluster", params(("worker" = String, Path)),
    security(("key" = ["admin"])),
    responses((status = 200, description = "Its state and load.", body = Worker)),
)]
async fn get_worker(
    State(services): State<AppState>,
    Path(worker): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Worker>> {
    Ok(Json(services.cluster.worker(&caller, &worker).await?))
}

/// List a worker's sandboxes
///
/// While the worker drains, each says whether it is moving, and if not, why.
#[utoipa::path(
    get, path = "/v1/cluster/workers/{worker}/sandboxes", tag = "cluster",
    params(("worker" = String, Path)),
    security(("key" = ["admin"])),
    responses((status = 200, description = "Every tenant's, oldest first.", body = Page<WorkerSandbox>)),
)]
async fn list_worker_sandboxes(
    State(services): State<AppState>,
    Path(worker): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<WorkerSandbox>>> {
    Ok(Json(services.cluster.sandboxes_on(&caller, worker).await?))
}

type Changed = ApiResult<(Audited, Json<WorkerChange>)>;

/// Stop placing sandboxes on a worker
#[utoipa::path(
    post, path = "/v1/cluster/workers/{worker}/cordon", tag = "cluster",
    params(("worker" = String, Path)), request_body = ChangeWorker,
    security(("key" = ["admin"])),
    responses((status = 200, description = "The worker keeps its current sandboxes.", body = WorkerChange)),
)]
async fn cordon(
    state: State<AppState>,
    worker: Path<String>,
    request: AuthedJson<ChangeWorker>,
) -> Changed {
    change(WorkerAction::Cordon, state, worker, request).await
}

/// End a worker's cordon or drain
#[utoipa::path(
    post, path = "/v1/cluster/workers/{worker}/uncordon", tag = "cluster",
    params(("worker" = String, Path)), request_body = ChangeWorker,
    security(("key" = ["admin"])),
    responses((status = 200, description = "It takes sandboxes again.", body = WorkerChange)),
)]
async fn uncordon(
    state: State<AppState>,
    worker: Path<String>,
    request: AuthedJson<ChangeWorker>,
) -> Changed {
    change(WorkerAction::Uncordon, state, worker, request).await
}

/// Cordon a worker, and move its sandboxes with their processes alive
#[utoipa::path(
    post, path = "/v1/cluster/workers/{worker}/drain", tag = "cluster",
    params(("worker" = String, Path)), request_body = ChangeWorker,
    security(("key" = ["admin"])),
    responses((status = 200, description = "Each sandbox has moved or is stuck.", body = WorkerChange)),
)]
async fn drain(
    state: State<AppState>,
    worker: Path<String>,
    request: AuthedJson<ChangeWorker>,
) -> Changed {
    change(WorkerAction::Drain, state, worker, request).await
}

/// Declare an unresponsive worker permanently lost
///
/// Its certificate is revoked. Each of its sandboxes goes back to its last snapshot, or to what it
/// was made from.
#[utoipa::path(
    post, path = "/v1/cluster/workers/{worker}/declare-lost", tag = "cluster",
    params(("worker" = String, Path)), request_body = ChangeWorker,
    security(("key" = ["admin"])),
    responses((status = 200, description = "The outcome for each sandbox.", body = WorkerChange)),
)]
async fn declare_lost(
    state: State<AppState>,
    worker: Path<String>,
    request: AuthedJson<ChangeWorker>,
) -> Changed {
    change(WorkerAction::DeclareLost, state, worker, request).await
}

async fn change(
    action: WorkerAction,
    State(services): State<AppState>,
    Path(worker): Path<String>,
    AuthedJson(caller, body): AuthedJson<ChangeWorker>,
) -> Changed {
    let dry_run = body.dry_run.unwrap_or(false);
    let change = services.cluster.change_worker(&caller, worker, action, dry_run).await?;
    let Extension(details) =
        AuditDetails::affected(change.sandboxes.iter().map(|fate| &fate.sandbox));
    Ok((Extension(AuditDetails { dry_run, ..details }), Json(change)))
}

/// Revoke a worker's or a gateway's certificates and join tokens
///
/// Every node refuses its calls until it joins again with a token that is made after this.
#[utoipa::path(
    post, path = "/v1/cluster/revocations", tag = "cluster", request_body = RevokeNode,
    security(("key" = ["admin"])),
    responses((status = 201, description = "The revocation is recorded.", body = Revocation)),
)]
async fn revoke_node(
    State(services): State<AppState>,
    AuthedJson(caller, body): AuthedJson<RevokeNode>,
) -> ApiResult<(StatusCode, Audited, Json<Revocation>)> {
    let revocation = services.cluster.revoke_node(&caller, body.role, body.name).await?;
    let details = AuditDetails::target(&format!("{}/{}", revocation.role, revocation.name));
    Ok((StatusCode::CREATED, details, Json(revocation)))
}

/// List the warm pools
#[utoipa::path(
    get, path = "/v1/pools", tag = "pools",
    security(("key" = ["read", "tenant"])),
    responses((status = 200, description = "All of them.", body = Page<Pool>)),
)]
async fn list_pools(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Pool>>> {
    Ok(Json(services.cluster.pools(&caller).await?))
}

/// Make, resize or remove a template's warm pool of one size
///
/// Needs an admin key.
#[utoipa::path(
    put, path = "/v1/pools/{template}", tag = "pools", request_body = SetPool,
    params(("template" = String, Path, description = "Such as `base`.")),
    security(("key" = ["admin"])),
    responses((status = 200, description = "It is recorded, and fills from now.", body = Pool)),
)]
async fn set_pool(
    State(services): State<AppState>,
    Path(template): Path<String>,
    AuthedJson(caller, pool): AuthedJson<SetPool>,
) -> ApiResult<Json<Pool>> {
    let SetPool { target, max_target, vcpus, memory_mib, disk_mib, tenant, .. } = pool;
    let size = Some(SizeChoice { vcpus, memory_mib, disk_mib });
    let request = PoolRequest { template, size, target, max_target, tenant };
    Ok(Json(services.cluster.set_pool(&caller, request).await?))
}
