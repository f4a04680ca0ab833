//! Timeouts, pausing, connecting and forking. E2B's pause is a suspend, and its fork a branch.

use axum::{Extension, Json, Router, extract::State, routing::post};
use coppice_proto::{
    Code, Error, Result,
    api::Timestamp,
    cluster::{
        self, BranchRequest, LifetimeChange, ResumeRequest, Sandbox, SizeChoice, SuspendRequest,
        UpdateRequest,
    },
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    create::{SHORT_TIMEOUT_S, TIMEOUT_S, ttl},
    sandboxes::get_existing,
    views,
};
use crate::{
    ports::PortDomain,
    service::{Caller, SandboxRef, Services},
    web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson, Path},
};

pub fn routes() -> Router<AppState> {
    Router::new()
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/v2/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/fork", post(fork))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Timeout {
    timeout: u32,
}

async fn set_timeout(
    State(services): State<AppState>,
    Path(id): Path<SandboxRef>,
    AuthedJson(caller, Timeout { timeout }): AuthedJson<Timeout>,
) -> ApiResult<StatusCode> {
    let sandbox = get_existing(&services, &caller, &id).await?;
    if views::is_paused(&sandbox) && !is_evicted(&sandbox) {
        return Err(paused_error(&sandbox).into());
    }
    let lifetime = sandbox.lifetime.unwrap_or_default();
    // Zero is not stored as the TTL, or the sandbox would expire again each time it was woken.
    match timeout {
        0 if lifetime.suspend_on_ttl => {
            suspend(&services, &caller, sandbox, lifetime.drop_memory_on_ttl).await?
        }
        0 => services.sandboxes.delete(&caller, &SandboxRef::from(&sandbox)).await?,
        _ => set_ttl(&services, &caller, &sandbox, timeout).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
}

async fn pause(
    State(services): State<AppState>,
    Path(id): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<Pause>,
) -> ApiResult<StatusCode> {
    let sandbox = get_existing(&services, &caller, &id).await?;
    // A sandbox that is still suspending is waited for, so that success means that its state is
    // durable.
    if sandbox.state() == cluster::State::Suspended && !is_evicted(&sandbox) {
        return Err(paused_error(&sandbox).into());
    }
    if body.require_healthy_guest == Some(true) {
        let answer = services
            .sandboxes
            .metrics(&caller.without_idempotency(), &SandboxRef::from(&sandbox))
            .await;
        answer.map_err(|error| Error { code: Code::Unavailable, ..error })?;
    }
    suspend(&services, &caller, sandbox, body.memory == Some(false)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

async fn connect(
    State(services): State<AppState>,
    Extension(domain): Extension<PortDomain>,
    Path(id): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<Connect>,
) -> ApiResult<(StatusCode, Json<Value>)> {
    let mut sandbox = get_existing(&services, &caller, &id).await?;
    let (paused, timeout) = (views::is_paused(&sandbox), body.timeout.unwrap_or(TIMEOUT_S));
    let end_ms = Timestamp::now().unix_ms() + u64::from(timeout) * 1000;
    // Connecting never shortens a sandbox's life, so a sandbox with no TTL gets none.
    let is_limited = sandbox.lifetime.is_some_and(|lifetime| lifetime.ttl_s.is_some());
    if is_limited && sandbox.expires_unix_ms.is_none_or(|expiry_ms| expiry_ms < end_ms) {
        set_ttl(&services, &caller, &sandbox, timeout).await?;
    }
    let size = SizeChoice { vcpus: body.cpu_count, memory_mib: body.memory_mb, disk_mib: None };
    if paused || size != SizeChoice::default() {
        let (disk_only, size) = (body.memory == Some(false), Some(size));
        let request = ResumeRequest { sandbox: sandbox.id, disk_only, size, as_needed: true };
        sandbox = services.sandboxes.resume(&caller, request).await?;
    }
    let status = if paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(views::connection_info(&services, &caller, &domain, &sandbox).await?)))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fork {
    count: Option<u32>,
    timeout: Option<u32>,
}

async fn fork(
    State(services): State<AppState>,
    Extension(domain): Extension<PortDomain>,
    Path(id): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<Fork>,
) -> ApiResult<(StatusCode, Audited, Json<Vec<Value>>)> {
    let source = get_existing(&services, &caller, &id).await?;
    if views::is_paused(&source) {
        return Err(paused_error(&source).into());
    }
    let ttl_s = ttl(body.timeout.unwrap_or(SHORT_TIMEOUT_S));
    let request = BranchRequest {
        sandbox: source.id,
        count: body.count.unwrap_or(1),
        lifetime: Some(LifetimeChange { ttl_s, ..LifetimeChange::default() }),
        exposure: source.exposure,
        token_key: caller.key()?.id.clone(),
        ..BranchRequest::default()
    };
    let routes = services.sandboxes.branch(&caller, request).await?.items;
    let forks: Vec<_> = routes.into_iter().filter_map(|route| route.sandbox).collect();
    let mut handles = Vec::new();
    for fork in &forks {
        handles.push(
            json!({"sandbox": views::connection_info(&services, &caller, &domain, fork).await?}),
        );
    }
    Ok((
        StatusCode::CREATED,
        AuditDetails::affected(forks.iter().map(|fork| &fork.id)),
        Json(handles),
    ))
}

/// Whether the platform suspended the sandbox, as it does when a host shuts down. Its timeout then
/// still runs, so its client must be able to extend it or to pause the sandbox.
fn is_evicted(sandbox: &Sandbox) -> bool {
    matches!(sandbox.state(), cluster::State::Suspending | cluster::State::Suspended)
        && sandbox.expires_unix_ms.is_some()
}

fn paused_error(sandbox: &Sandbox) -> Error {
    Code::Conflict.because(format!("sandbox {} is paused; connect to it first", sandbox.id))
}

async fn set_ttl(
    services: &Services,
    caller: &Caller,
    sandbox: &Sandbox,
    timeout: u32,
) -> Result<()> {
    let lifetime = Some(LifetimeChange { ttl_s: ttl(timeout), ..LifetimeChange::default() });
    let request = UpdateRequest { sandbox: sandbox.id.clone(), lifetime, ..Default::default() };
    services.sandboxes.update(&caller.without_idempotency(), request).await.map(drop)
}

/// To E2B it makes no difference who paused a sandbox: `autoResume` wakes it.
async fn suspend(
    services: &Services,
    caller: &Caller,
    sandbox: Sandbox,
    drop_memory: bool,
) -> Result<()> {
    let request = SuspendRequest { sandbox: sandbox.id, drop_memory, wakeable: true };
    services.sandboxes.suspend(caller, request).await.map(drop)
}
