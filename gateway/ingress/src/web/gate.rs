//! The middleware in front of the routes that need an API key: authentication, the tenant's rate
//! limit, the route's permission, and the audit log.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{MatchedPath, Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use coppice_proto::{ApiKey, Code, Error, Result, api::Timestamp};
use http::{HeaderMap, Method, header::AUTHORIZATION};

use super::{
    ApiError, AppState, PeerInfo,
    audit::{AuditLog, AuditRecord},
    permission::{Permission, Permissions},
    revocable::{revocable, revocable_response},
    trace::RequestId,
};
use crate::service::{Caller, Trace, is_secret};

/// The limit on each text that a record quotes from a request.
const FIELD_BYTES: usize = 256;

pub struct Gate {
    services: AppState,
    log: Arc<AuditLog>,
    policy: Box<dyn GatePolicy>,
    permissions: Permissions,
}

/// What differs between the fronts' gates.
pub trait GatePolicy: Send + Sync {
    fn api_key(&self, headers: &HeaderMap) -> Result<ApiKey>;

    /// The call's name in the audit log, or `None` if it is not audited.
    fn audit_action(&self, method: &Method, route: &str) -> Option<String>;
}

/// What a handler adds to its call's record, as an extension of its response.
#[derive(Clone, Default)]
pub struct AuditDetails {
    /// The target, for a call whose URL names none.
    pub target: Option<String>,
    pub affected: Vec<String>,
    pub dry_run: bool,
    /// The tenant and the id of the key that a call with no key of its own was given.
    pub signed_in: Option<(String, String)>,
}

/// Writes the record when dropped, so a call whose client hangs up is recorded too.
struct PendingRecord<'a>(&'a AuditLog, AuditRecord);

impl Gate {
    pub fn new(
        services: AppState,
        log: Arc<AuditLog>,
        policy: Box<dyn GatePolicy>,
        permissions: Permissions,
    ) -> Arc<Self> {
        Arc::new(Self { services, log, policy, permissions })
    }

    fn entry(&self, route: &str, request: &Request) -> Option<PendingRecord<'_>> {
        let action = self.policy.audit_action(routed_method(request), route)?;
        let mut segments = route.split('/').zip(request.uri().path().split('/'));
        let named = segments.find(|(pattern, _)| pattern.starts_with('{')).map(|(_, name)| name);
        let forwarded = request.headers().get_all("x-forwarded-for").iter().next_back();
        let id = request.extensions().get::<RequestId>();
        let peer = request.extensions().get::<PeerInfo>();
        let record = AuditRecord {
            time: Timestamp::now(),
            request_id: id.map(ToString::to_string).unwrap_or_default(),
            tenant: None,
            key: None,
            action,
            target: named.map(redact),
            affected: Vec::new(),
            dry_run: false,
            status: None,
            outcome: "abandoned",
            client: peer.map(|peer| peer.address),
            tls: peer.is_some_and(|peer| peer.secure),
            forwarded_for: forwarded.map(|value| {
                let tail = &value.as_bytes()[value.len().saturating_sub(FIELD_BYTES)..];
                String::from_utf8_lossy(tail).into()
            }),
        };
        Some(PendingRecord(&self.log, record))
    }

    /// Puts the [`Caller`] in the request's extensions.
    async fn authenticate(
        &self,
        route: &str,
        request: &mut Request,
        entry: Option<&mut PendingRecord<'_>>,
    ) -> Result<Caller> {
        let secret = self.policy.api_key(request.headers())?;
        let key = self.services.auth.authenticate(&secret).await?;
        if let Some(PendingRecord(_, record)) = entry {
            (record.tenant, record.key) = (Some(key.tenant.clone()), Some(key.id.clone()));
        }
        let trace = request.extensions().get::<Trace>().cloned();
        let caller = Caller::with_key(Arc::clone(&key), trace.unwrap_or_default())?;
        let permission = self.permissions.get(routed_method(request), route);
        let permission =
            permission.ok_or_else(|| Code::Internal.because("this route states no scope"))?;
        // An operator must be able to lift a limit that their own tenant is up against.
        if !(key.admin && permission == Permission::Admin) {
            self.services.auth.check_rate_limit(&caller)?;
        }
        permission.check(&caller)?;
        request.extensions_mut().insert(caller.clone());
        Ok(caller)
    }
}

pub async fn enforce(
    State(gate): State<Arc<Gate>>,
    route: MatchedPath,
    mut request: Request,
    next: Next,
) -> Response {
    let mut entry = gate.entry(route.as_str(), &request);
    let mut response = match gate.authenticate(route.as_str(), &mut request, entry.as_mut()).await {
        Err(error) => ApiError::from(error).into_response(),
        // An audited call takes effect once its body has arrived, so it runs to its end even if the
        // key is revoked, and its outcome is recorded.
        Ok(caller) if entry.is_some() => {
            next.run(request.map(|body| revocable(body, &caller))).await
        }
        Ok(caller) => match caller.until_revoked(next.run(request)).await {
            Ok(response) => response.map(|body| revocable_response(body, &caller)),
            Err(ended) => ApiError::from(ended).into_response(),
        },
    };
    if let Some(entry) = entry {
        entry.finish(&mut response);
    }
    response
}

/// Audits a route that needs no key, and enforces nothing.
pub async fn audit(
    State(gate): State<Arc<Gate>>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Response {
    let entry = gate.entry(route.as_str(), &request);
    let mut response = next.run(request).await;
    if let Some(entry) = entry {
        entry.finish(&mut response);
    }
    response
}

/// The method under which the request's handler is registered.
fn routed_method(request: &Request) -> &Method {
    if request.method() == Method::HEAD { &Method::GET } else { request.method() }
}

/// Truncates the name, and hides a secret, which a user can easily send in place of a key's id.
fn redact(name: &str) -> String {
    if is_secret(name) { "(a secret)" } else { &name[..name.floor_char_boundary(FIELD_BYTES)] }
        .into()
}

pub fn bearer(headers: &HeaderMap) -> Result<ApiKey> {
    let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => Ok(ApiKey::new(key.trim())),
        _ => Err(Code::Unauthorized.because("send an API key as `Authorization: Bearer KEY`")),
    }
}

impl AuditDetails {
    pub fn target(name: &str) -> Extension<Self> {
        Extension(Self { target: Some(name.into()), ..Self::default() })
    }

    pub fn affected<'a>(ids: impl IntoIterator<Item = &'a String>) -> Extension<Self> {
        Extension(Self { affected: ids.into_iter().cloned().collect(), ..Self::default() })
    }
}

impl PendingRecord<'_> {
    fn finish(mut self, response: &mut Response) {
        let record = &mut self.1;
        let details = response.extensions_mut().remove::<AuditDetails>().unwrap_or_default();
        if let Some((tenant, key)) = details.signed_in {
            (record.tenant, record.key) = (Some(tenant), Some(key));
        }
        record.target = record.target.take().or(details.target);
        (record.affected, record.dry_run) = (details.affected, details.dry_run);
        record.status = Some(response.status().as_u16());
        record.outcome = response.extensions().get().map_or("ok", |it: &Error| it.code.name());
    }
}

impl Drop for PendingRecord<'_> {
    fn drop(&mut self) {
        self.0.write(&self.1);
    }
}
