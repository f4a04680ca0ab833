//! `/v1/cluster`, its members and workers, and `/v1/pools`

use axum::{Extension, Json, extract::State};
use coppice_proto::{
    api::{
        AddMember, ChangeWorker, Cluster, Member, Page, Pool, Revocation, RevokeNode, SetPool,
        Worker, WorkerChange,
    },
    cluster::{AddMemberRequest, PoolRequest, SizeChoice},
};
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::WorkerAction,
    web::{Answer, Asked, Note, Noted, Path, Sent, Shared},
};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(get_cluster))
        .routes(routes!(list_members, add_member))
        .routes(routes!(remove_member))
        .routes(routes!(list_workers))
        .routes(routes!(get_worker))
        .routes(routes!(cordon))
        .routes(routes!(uncordon))
        .routes(routes!(drain))
        .routes(routes!(declare_lost))
        .routes(routes!(revoke_node))
        .routes(routes!(list_pools))
        .routes(routes!(set_pool))
}

/// Get the cluster at a glance
///
/// With no leader it has a `problem`, which schedulers answer, and where sandboxes last ran.
#[utoipa::path(
    get, path = "/v1/cluster", tag = "cluster",
    responses((status = 200, description = "Members, workers, load and pools.", body = Cluster)),
)]
async fn get_cluster(
    State(services): State<Shared>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Cluster>> {
    Ok(Json(services.cluster.overview(&caller).await?))
}

/// List the schedulers
#[utoipa::path(
    get, path = "/v1/cluster/members", tag = "cluster",
    responses((status = 200, description = "By name.", body = Page<Member>)),
)]
async fn list_members(
    State(services): State<Shared>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Page<Member>>> {
    Ok(Json(services.cluster.members(&caller).await?))
}

/// Add a scheduler
#[utoipa::path(
    post, path = "/v1/cluster/members", tag = "cluster", request_body = AddMember,
    responses((status = 201, description = "It has caught up, and votes.", body = Member)),
)]
async fn add_member(
    State(services): State<Shared>,
    Sent(caller, asked): Sent<AddMember>,
) -> Answer<(StatusCode, Noted, Json<Member>)> {
    let request = AddMemberRequest { name: asked.name, endpoint: asked.endpoint };
    let member = services.cluster.add_member(&caller, request).await?;
    Ok((StatusCode::CREATED, Note::target(&member.name), Json(member)))
}

/// Remove a scheduler
#[utoipa::path(
    delete, path = "/v1/cluster/members/{member}", tag = "cluster",
    params(("member" = String, Path, description = "A scheduler's name.")),
    responses((status = 204, description = "It has left the group.")),
)]
async fn remove_member(
    State(services): State<Shared>,
    Path(member): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<StatusCode> {
    services.cluster.remove_member(&caller, member).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List the workers
#[utoipa::path(
    get, path = "/v1/cluster/workers", tag = "cluster",
    responses((status = 200, description = "By name.", body = Page<Worker>)),
)]
async fn list_workers(
    State(services): State<Shared>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Page<Worker>>> {
    Ok(Json(services.cluster.workers(&caller).await?))
}

/// Get a worker
#[utoipa::path(
    get, path = "/v1/cluster/workers/{worker}", tag = "cluster", params(("worker" = String, Path)),
    responses((status = 200, description = "Its state and load.", body = Worker)),
)]
async fn get_worker(
    State(services): State<Shared>,
    Path(worker): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Worker>> {
    Ok(Json(services.cluster.worker(&caller, &worker).await?))
}

type Changed = Answer<(Noted, Json<WorkerChange>)>;

/// Place nothing more on a worker
#[utoipa::path(
    post, path = "/v1/cluster/workers/{worker}/cordon", tag = "cluster",
    params(("worker" = String, Path)), request_body = ChangeWorker,
    responses((status = 200, description = "It keeps what it has.", body = WorkerChange)),
)]
async fn cordon(state: State<Shared>, worker: Path<String>, sent: Sent<ChangeWorker>) -> Changed {
    change(WorkerAction::Cordon, state, worker, sent).await
}

/// End a worker's cordon or drain
#[utoipa::path(
    post, path = "/v1/cluster/workers/{worker}/uncordon", tag = "cluster",
    params(("worker" = String, Path)), request_body = ChangeWorker,
    responses((status = 200, description = "It takes sandboxes again.", body = WorkerChange)),
)]
async fn uncordon(state: State<Shared>, worker: Path<String>, sent: Sent<ChangeWorker>) -> Changed {
    change(WorkerAction::Uncordon, state, worker, sent).await
}

/// Cordon a worker, and move its sandboxes with their processes alive
#[utoipa::path(
    post, path = "/v1/cluster/workers/{worker}/drain", tag = "cluster",
    params(("worker" = String, Path)), request_body = ChangeWorker,
    responses((status = 200, description = "Each has moved or is stuck.", body = WorkerChange)),
)]
async fn drain(state: State<Shared>, worker: Path<String>, sent: Sent<ChangeWorker>) -> Changed {
    change(WorkerAction::Drain, state, worker, sent).await
}

/// Give a silent worker up for good
///
/// Its certificate is revoked. Each of its sandboxes goes back to its last snapshot, or to what it
/// was made from.
#[utoipa::path(
    post, path = "/v1/cluster/workers/{worker}/declare-lost", tag = "cluster",
    params(("worker" = String, Path)), request_body = ChangeWorker,
    responses((status = 200, description = "What became of each.", body = WorkerChange)),
)]
async fn declare_lost(
    state: State<Shared>,
    worker: Path<String>,
    sent: Sent<ChangeWorker>,
) -> Changed {
    change(WorkerAction::DeclareLost, state, worker, sent).await
}

async fn change(
    action: WorkerAction,
    State(services): State<Shared>,
    Path(worker): Path<String>,
    Sent(caller, how): Sent<ChangeWorker>,
) -> Changed {
    let dry_run = how.dry_run.unwrap_or(false);
    let change = services.cluster.change_worker(&caller, worker, action, dry_run).await?;
    let Extension(note) = Note::affected(change.sandboxes.iter().map(|fate| &fate.sandbox));
    Ok((Extension(Note { dry_run, ..note }), Json(change)))
}

/// Revoke a worker's or a gateway's certificates and join tokens
///
/// Every node refuses its calls until it joins again with a token that is made after this.
#[utoipa::path(
    post, path = "/v1/cluster/revocations", tag = "cluster", request_body = RevokeNode,
    responses((status = 201, description = "It is on record.", body = Revocation)),
)]
async fn revoke_node(
    State(services): State<Shared>,
    Sent(caller, asked): Sent<RevokeNode>,
) -> Answer<(StatusCode, Noted, Json<Revocation>)> {
    let revocation = services.cluster.revoke_node(&caller, asked.role, asked.name).await?;
    let note = Note::target(&format!("{}/{}", revocation.role, revocation.name));
    Ok((StatusCode::CREATED, note, Json(revocation)))
}

/// List the warm pools
#[utoipa::path(
    get, path = "/v1/pools", tag = "pools",
    responses((status = 200, description = "All of them.", body = Page<Pool>)),
)]
async fn list_pools(
    State(services): State<Shared>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Page<Pool>>> {
    Ok(Json(services.cluster.pools(&caller).await?))
}

/// Make, resize or remove a template's warm pool of one size
///
/// Needs an admin key.
#[utoipa::path(
    put, path = "/v1/pools/{template}", tag = "pools", request_body = SetPool,
    params(("template" = String, Path, description = "Such as `base`.")),
    responses((status = 200, description = "It is recorded, and fills from now.", body = Pool)),
)]
async fn set_pool(
    State(services): State<Shared>,
    Path(template): Path<String>,
    Sent(caller, pool): Sent<SetPool>,
) -> Answer<Json<Pool>> {
    let SetPool { target, vcpus, memory_mib, disk_mib, tenant, .. } = pool;
    let size = Some(SizeChoice { vcpus, memory_mib, disk_mib });
    let request = PoolRequest { template, size, target, tenant };
    Ok(Json(services.cluster.set_pool(&caller, request).await?))
}
