//! Timeouts, pausing, connecting and forking. E2B's pause is a suspend, and its fork a branch.

use axum::{Extension, Json, extract::State};
use coppice_proto::{
    Code, Error, Result,
    api::Timestamp,
    cluster::{
        self, BranchRequest, ResumeRequest, Sandbox, Scope, SizeChoice, SuspendRequest,
        UpdateRequest,
    },
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    create::{SHORT_TIMEOUT_S, TIMEOUT_S, ttl},
    errors::is_not_running,
    sandboxes::get_existing,
    views,
};
use crate::{
    ports::PortDomain,
    service::{Caller, SandboxRef, Services},
    web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson, Path, Permission, ScopedRouter},
};

pub fn routes() -> ScopedRouter {
    ScopedRouter::new()
        .post("/sandboxes/{id}/timeout", Permission::Manage, set_timeout)
        .post("/sandboxes/{id}/pause", Permission::Manage, pause)
        .post("/sandboxes/{id}/connect", Permission::Use, connect)
        .post("/v2/sandboxes/{id}/connect", Permission::Use, connect)
        .post("/sandboxes/{id}/fork", Permission::Manage, fork)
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
        _ => set_ttl(&services, &caller, &sandbox, Some(timeout)).await?,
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
    let sandbox = get_existing(&services, &caller, &id).await?;
    let status = if views::is_paused(&sandbox) { StatusCode::CREATED } else { StatusCode::OK };
    let sandbox = match caller.grant().allows(Scope::Manage) {
        true => extend_and_resume(&services, &caller, sandbox, &body).await?,
        false => wake(&services, &caller, sandbox, &body).await?,
    };
    Ok((status, Json(views::connection_info(&services, &caller, &domain, &sandbox).await?)))
}

/// Connects a key that may only use the sandbox, and so wakes it only if any other request would.
/// The timeout is left as it is and not refused, because clients always send one.
async fn wake(
    services: &Services,
    caller: &Caller,
    sandbox: Sandbox,
    body: &Connect,
) -> Result<Sandbox> {
    if body.cpu_count.or(body.memory_mb).is_some() || body.memory == Some(false) {
        return Err(needs_manage("resize or reboot it"));
    }
    if !views::is_paused(&sandbox) {
        return Ok(sandbox);
    }
    let id = SandboxRef::from(&sandbox);
    match services.agents.ensure_running(caller, &id).await {
        Ok(()) => get_existing(services, caller, &id).await,
        Err(error) if is_not_running(&error) => Err(needs_manage("resume it without `autoResume`")),
        Err(error) => Err(error),
    }
}

fn needs_manage(action: &str) -> Error {
    Code::Forbidden.because(format!(
        "the API key can use the sandbox, but needs the scope `manage` to {action}"
    ))
}

async fn extend_and_resume(
    services: &Services,
    caller: &Caller,
    sandbox: Sandbox,
    body: &Connect,
) -> Result<Sandbox> {
    let timeout = body.timeout.unwrap_or(TIMEOUT_S);
    let end_ms = Timestamp::now().unix_ms() + u64::from(timeout) * 1000;
    // Connecting never shortens a sandbox's life, so a sandbox with no TTL gets none.
    let is_limited = sandbox.lifetime.is_some_and(|lifetime| lifetime.ttl_s.is_some());
    if is_limited && sandbox.expires_unix_ms.is_none_or(|expiry_ms| expiry_ms < end_ms) {
        set_ttl(services, caller, &sandbox, body.timeout).await?;
    }
    let size = SizeChoice { vcpus: body.cpu_count, memory_mib: body.memory_mb, disk_mib: None };
    if !views::is_paused(&sandbox) && size == SizeChoice::default() {
        return Ok(sandbox);
    }
    let (disk_only, size) = (body.memory == Some(false), Some(size));
    let request = ResumeRequest { sandbox: sandbox.id, disk_only, size, as_needed: true };
    services.sandboxes.resume(caller, request).await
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
    let request = BranchRequest {
        sandbox: source.id,
        count: body.count.unwrap_or(1),
        lifetime: Some(ttl(body.timeout, SHORT_TIMEOUT_S)),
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
    timeout: Option<u32>,
) -> Result<()> {
    let lifetime = Some(ttl(timeout, TIMEOUT_S));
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
