//! `POST /sandboxes`

use std::{net::IpAddr, num::NonZeroU16};

use axum::{
    Extension, Json,
    extract::{MatchedPath, State},
};
use coppice_proto::{
    Code, Result, SnapshotId,
    api::Map,
    cluster::{
        CreateRequest, Exposure, LifetimeChange, Sandbox, SizeChoice, create_request::Source,
        lifetime_change::Seconds, template_name,
    },
};
use http::{StatusCode, uri::Authority};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    egress::{Egress, Rules},
    snapshots, templates,
    unsupported::{refuse_if, unsupported},
    views,
    volumes::VolumeMount,
};
use crate::{
    ports::PortDomain,
    service::{Caller, Services, invalid},
    web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson},
};

pub const TIMEOUT_S: u32 = 300;
/// The default timeout on older clients' routes, and for a fork.
pub const SHORT_TIMEOUT_S: u32 = 15;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<Map>,
    env_vars: Option<Map>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<NetworkConfig>,
    /// Ignored, since every sandbox is secure. A client that sends `false` still gets the token,
    /// and uses it.
    secure: Option<bool>,
    volume_mounts: Option<Vec<VolumeMount>>,
    mcp: Option<Value>,
    iam: Option<Iam>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Iam {
    #[serde(default)]
    tokens: serde_json::Map<String, Value>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NetworkConfig {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    dns_servers: Option<Vec<IpAddr>>,
    rules: Option<Rules>,
    egress_proxy: Option<Value>,
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    https_ports: Option<Vec<NonZeroU16>>,
}

pub async fn create(
    State(services): State<AppState>,
    Extension(domain): Extension<PortDomain>,
    route: MatchedPath,
    AuthedJson(caller, mut body): AuthedJson<NewSandbox>,
) -> ApiResult<(StatusCode, Audited, Json<Value>)> {
    let is_current = route.as_str().starts_with("/v2/");
    let timeout = ttl(body.timeout, if is_current { TIMEOUT_S } else { SHORT_TIMEOUT_S });
    let source = std::mem::take(&mut body.template);
    let request = CreateRequest { token_key: caller.key()?.id.clone(), ..body.translate(timeout)? };
    let sandbox = from_source(&services, &caller, &source, request).await?;
    let handle = views::connection_info(&services, &caller, &domain, &sandbox).await?;
    Ok((StatusCode::CREATED, AuditDetails::affected([&sandbox.id]), Json(handle)))
}

/// To E2B a snapshot is a kind of template, so a name may be either's. A template comes first.
async fn from_source(
    services: &Services,
    caller: &Caller,
    source: &str,
    request: CreateRequest,
) -> Result<Sandbox> {
    let (reference, mut refusal) = (templates::reference(source), None);
    if !SnapshotId::could_be(template_name(&reference)) {
        let source = Some(Source::Template(reference));
        match services.sandboxes.create(caller, CreateRequest { source, ..request.clone() }).await {
            Err(error) if error.code == Code::NotFound => refusal = Some(error),
            created => return created,
        }
    }
    // What the first attempt did not find may have been a volume, and not the template.
    let refusal = refusal.filter(|_| !request.volumes.is_empty());
    let snapshot = snapshots::find(services, caller, source).await;
    let snapshot = snapshot
        .map_err(|error| refusal.filter(|_| error.code == Code::NotFound).unwrap_or(error))?;
    let (source, disk_only) = (Some(Source::Snapshot(snapshot.id)), snapshot.class.is_none());
    services.sandboxes.create(caller, CreateRequest { source, disk_only, ..request }).await
}

/// The change that sets a client's timeout, or the route's default if it gave none. A timeout of zero
/// becomes the shortest possible TTL.
pub fn ttl(timeout: Option<u32>, default_s: u32) -> LifetimeChange {
    let ttl_s = Some(Seconds { value: Some(timeout.unwrap_or(default_s).max(1)) });
    LifetimeChange { ttl_s, ttl_is_implied: timeout.is_none(), ..LifetimeChange::default() }
}

impl NewSandbox {
    /// Leaves the source for the caller to set.
    fn translate(self, timeout: LifetimeChange) -> Result<CreateRequest> {
        if self.mcp.is_some() {
            // The prefix is the one that clients themselves use when a template has no MCP gateway.
            return Err(invalid(format!(
                "Failed to start MCP gateway: {}",
                unsupported("one (`mcp`)")
            )));
        }
        refuse_if(self.iam.is_some_and(|it| !it.tokens.is_empty()), "identity tokens (`iam`)")?;
        let drop_memory_on_ttl = self.auto_pause_memory == Some(false);
        let lifetime = LifetimeChange {
            suspend_on_ttl: self.auto_pause.or(drop_memory_on_ttl.then_some(false)),
            drop_memory_on_ttl,
            auto_resume_is_implied: self.auto_resume.is_none(),
            auto_resume: Some(self.auto_resume.is_some_and(|it| it.enabled)),
            retain_s: self.paused_retention_seconds.map(|it| Seconds { value: Some(it) }),
            ..timeout
        };
        if lifetime.drop_memory_on_ttl && lifetime.auto_resume == Some(true) {
            return Err(invalid(
                "`autoResume` needs the memory that `autoPauseMemory: false` drops",
            ));
        }
        let (exposure, mut egress) = self.network.unwrap_or_default().split()?;
        egress.allow_internet_access = self.allow_internet_access;
        // `allow_internet_access: true` is E2B's default, so that alone names no policy.
        let network_is_implied = egress.allow_internet_access != Some(false)
            && [&egress.allow_out, &egress.deny_out].into_iter().flatten().all(Vec::is_empty)
            && egress.rules.as_ref().is_none_or(Rules::is_empty);
        Ok(CreateRequest {
            size: Some(SizeChoice {
                vcpus: self.cpu_count,
                memory_mib: self.memory_mb,
                disk_mib: None,
            }),
            env: self.env_vars.unwrap_or_default(),
            labels: self.metadata.unwrap_or_default(),
            lifetime: Some(lifetime),
            network: Some(egress.compile()?),
            network_is_implied,
            exposure: Some(exposure),
            volumes: self.volume_mounts.into_iter().flatten().map(Into::into).collect(),
            ..CreateRequest::default()
        })
    }
}

impl NetworkConfig {
    /// Separates the inbound settings from the outbound ones.
    fn split(self) -> Result<(Exposure, Egress)> {
        let host_mask = self.mask_request_host.unwrap_or_default();
        if !host_mask.is_empty() && host_mask.replace("${PORT}", "1").parse::<Authority>().is_err()
        {
            return Err(invalid("`maskRequestHost` must be a host, as in `example.com:${PORT}`"));
        }
        let exposure = Exposure {
            public: self.allow_public_traffic != Some(false),
            host_mask,
            tls_ports: self.https_ports.into_iter().flatten().map(|it| it.get().into()).collect(),
            skip_loopback: self.expose_localhost_ports == Some(false),
        };
        let Self { allow_out, deny_out, dns_servers, rules, egress_proxy, .. } = self;
        Ok((
            exposure,
            Egress {
                allow_out,
                deny_out,
                dns_servers,
                rules,
                egress_proxy,
                allow_internet_access: None,
            },
        ))
    }
}
