//! A sandbox's record, as E2B's clients see it.

use coppice_proto::{
    Result,
    api::Timestamp,
    cluster::{Sandbox, Scope, State, template_name},
};
use serde_json::{Value, json};

use super::{egress::Egress, tokens::Token, volumes::VolumeMount};
use crate::{
    ports::PortDomain,
    service::{Caller, Services},
};

/// Clients enable features according to this version.
pub const ENVD_VERSION: &str = "0.6.13";
/// Clients require an end time, even for a sandbox that has none.
const FOREVER_MS: u64 = 100 * 365 * 24 * 3600 * 1000;

/// E2B has two states, and these are all of ours that fall under each.
pub const RUNNING: [State; 4] =
    [State::Starting, State::Running, State::Resuming, State::Unreachable];
pub const PAUSED: [State; 4] = [State::Paused, State::Suspending, State::Suspended, State::Failed];

pub fn is_paused(sandbox: &Sandbox) -> bool {
    PAUSED.contains(&sandbox.state())
}

/// Whether it was saved without its memory, and so belongs to no VMM.
fn is_disk_only(sandbox: &Sandbox) -> bool {
    sandbox.state() == State::Suspended && sandbox.vmm.is_none()
}

/// What a client needs to connect to the sandbox. It includes the traffic token even if ports are
/// public, because that is the only token that clients send on the interpreter's `/contexts`
/// routes.
pub async fn connection_info(
    services: &Services,
    caller: &Caller,
    domain: &PortDomain,
    sandbox: &Sandbox,
) -> Result<Value> {
    let (signer, size) = (services.auth.signer()?, sandbox.size.unwrap_or_default());
    let binding = services.auth.record_binding(caller, sandbox).await?;
    Ok(json!({
        "sandboxID": sandbox.id,
        "templateID": template_name(&sandbox.template),
        "alias": template_name(&sandbox.template),
        "clientID": "coppice",
        "envdVersion": ENVD_VERSION,
        "envdAccessToken": Token::Access.of(&signer, &sandbox.id, &binding),
        "trafficAccessToken": Token::Traffic.of(&signer, &sandbox.id, &binding),
        "domain": domain.authority(),
        "cpuCount": size.vcpus,
        "memoryMB": size.memory_mib,
    }))
}

pub fn listed(sandbox: &Sandbox) -> Value {
    let (size, retain_s) =
        (sandbox.size.unwrap_or_default(), sandbox.lifetime.unwrap_or_default().retain_s);
    let paused_ms = sandbox.last_checkpoint_unix_ms.filter(|_| sandbox.state() == State::Suspended);
    let end_ms =
        sandbox.expires_unix_ms.or(paused_ms).unwrap_or(sandbox.created_unix_ms + FOREVER_MS);
    json!({
        "sandboxID": sandbox.id,
        "templateID": template_name(&sandbox.template),
        "alias": template_name(&sandbox.template),
        "clientID": "coppice",
        "envdVersion": ENVD_VERSION,
        "state": if is_paused(sandbox) { "paused" } else { "running" },
        "startedAt": Timestamp::from_unix_ms(sandbox.created_unix_ms),
        "endAt": Timestamp::from_unix_ms(end_ms),
        "cpuCount": size.vcpus,
        "memoryMB": size.memory_mib,
        "diskSizeMB": size.disk_mib,
        "metadata": sandbox.labels,
        "volumeMounts": Vec::from_iter(sandbox.volumes.iter().map(VolumeMount::from)),
        "pausedRetentionSeconds": retain_s,
        "expiresAt": sandbox.retained_until_unix_ms.map(Timestamp::from_unix_ms),
    })
}

pub async fn detail(
    services: &Services,
    caller: &Caller,
    domain: &PortDomain,
    sandbox: &Sandbox,
) -> Result<Value> {
    let lifetime = sandbox.lifetime.unwrap_or_default();
    let mut detail = listed(sandbox);
    if caller.grant().allows(Scope::Use) {
        let binding = services.auth.record_binding(caller, sandbox).await?;
        detail["envdAccessToken"] =
            Token::Access.of(&services.auth.signer()?, &sandbox.id, &binding).into();
    }
    detail["domain"] = domain.authority().into();
    detail["lifecycle"] = json!({
        "autoResume": lifetime.auto_resume,
        "onTimeout": if lifetime.suspend_on_ttl { "pause" } else { "kill" },
    });
    if sandbox.state() == State::Suspended {
        detail["pauseMode"] = if is_disk_only(sandbox) { "filesystem" } else { "full" }.into();
    }
    // A policy that was set through the native API has no form in E2B's terms.
    if let Some(mut egress) = sandbox.network.as_ref().and_then(Egress::from_policy) {
        let exposure = sandbox.exposure.clone().unwrap_or_default();
        detail["allowInternetAccess"] = egress.allow_internet_access.take().into();
        detail["network"] = json!(egress);
        detail["network"]["allowPublicTraffic"] = exposure.public.into();
        detail["network"]["exposeLocalhostPorts"] = (!exposure.skip_loopback).into();
        detail["network"]["httpsPorts"] = exposure.tls_ports.into();
        if !exposure.host_mask.is_empty() {
            detail["network"]["maskRequestHost"] = exposure.host_mask.into();
        }
    }
    Ok(detail)
}
