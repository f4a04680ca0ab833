//! What a request to a route passes first: its key, its tenant's rate, and the audit log.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Extension,
    extract::{MatchedPath, Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use coppice_proto::{ApiKey, Code, Error, Result, api::Timestamp};
use http::{HeaderMap, Method, header::AUTHORIZATION};
use utoipa::openapi::OpenApi;

use super::{
    Failure, Shared, Trace,
    envelope::RequestId,
    revocable::{revocable, revocable_answer},
};
use crate::{
    audit::{AuditLog, Record},
    operations::Caller,
    server::Remote,
};

/// The routes with these tags act inside a sandbox. They are many, and are the tenant's own affair.
const UNAUDITED: [&str; 2] = ["commands", "files"];
/// Of each text that a record quotes from a request.
const QUOTE_BYTES: usize = 256;

pub struct Gate {
    operations: Shared,
    log: Arc<AuditLog>,
    front: Front,
}

enum Front {
    /// The names of the calls that are audited, by route and method.
    Native(HashMap<String, Vec<(Method, String)>>),
    /// All calls but reads are audited, and go by their routes.
    E2b,
}

/// What a handler adds to its call's record, as an extension of its response.
#[derive(Clone, Default)]
pub struct Note {
    /// For a call whose URL names nothing.
    pub target: Option<String>,
    pub affected: Vec<String>,
    pub dry_run: bool,
}

/// Writes its record when dropped, and so also for a call whose client has hung up.
struct Entry<'a>(&'a AuditLog, Record);

impl Gate {
    /// A call goes by the name that the OpenAPI document gives it.
    pub fn new(operations: Shared, log: Arc<AuditLog>, api: &OpenApi) -> Self {
        let actions = api.paths.paths.iter().map(|(route, path)| {
            let calls = [
                (Method::GET, path.get.as_ref().filter(|_| is_for_admins(route))),
                (Method::POST, path.post.as_ref()),
                (Method::PUT, path.put.as_ref()),
                (Method::PATCH, path.patch.as_ref()),
                (Method::DELETE, path.delete.as_ref()),
            ];
            let audited = calls.into_iter().filter_map(|(method, call)| {
                let inside = call?.tags.iter().flatten().any(|tag| UNAUDITED.contains(&&**tag));
                Some((method, call?.operation_id.clone().filter(|_| !inside)?))
            });
            (route.clone(), audited.collect())
        });
        Self { operations, log, front: Front::Native(actions.collect()) }
    }

    pub fn for_e2b(operations: Shared, log: Arc<AuditLog>) -> Self {
        Self { operations, log, front: Front::E2b }
    }

    fn action(&self, method: &Method, route: &str) -> Option<String> {
        match &self.front {
            Front::Native(actions) => {
                actions.get(route)?.iter().find(|(it, _)| it == method).map(|(_, it)| it.clone())
            }
            Front::E2b => (method != Method::GET).then(|| format!("e2b {method} {route}")),
        }
    }

    fn key_in(&self, headers: &HeaderMap) -> Result<ApiKey> {
        match (&self.front, headers.get("x-api-key")) {
            (Front::Native(_), _) => bearer(headers),
            (Front::E2b, Some(key)) => Ok(ApiKey::new(key.to_str().unwrap_or_default())),
            (Front::E2b, None) => bearer(headers)
                .map_err(|_| Code::Unauthorized.because("send an API key as `X-API-Key: KEY`")),
        }
    }

    fn entry(&self, route: &str, request: &Request) -> Option<Entry<'_>> {
        let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
        let action = self.action(method, route)?;
        let mut segments = route.split('/').zip(request.uri().path().split('/'));
        let named = segments.find(|(pattern, _)| pattern.starts_with('{')).map(|(_, name)| name);
        let forwarded = request.headers().get_all("x-forwarded-for").iter().next_back();
        let id = request.extensions().get::<RequestId>();
        let remote = request.extensions().get::<Remote>();
        let record = Record {
            time: Timestamp::now(),
            request_id: id.map(ToString::to_string).unwrap_or_default(),
            tenant: None,
            key: None,
            action,
            target: named.map(quote),
            affected: Vec::new(),
            dry_run: false,
            status: None,
            outcome: "abandoned",
            client: remote.map(|remote| remote.address),
            tls: remote.is_some_and(|remote| remote.secure),
            forwarded_for: forwarded.map(|value| {
                let tail = &value.as_bytes()[value.len().saturating_sub(QUOTE_BYTES)..];
                String::from_utf8_lossy(tail).into()
            }),
        };
        Some(Entry(&self.log, record))
    }

    /// Puts the [`Caller`] in the request's extensions.
    async fn admit(
        &self,
        route: &str,
        request: &mut Request,
        entry: Option<&mut Entry<'_>>,
    ) -> Result<Caller> {
        let secret = self.key_in(request.headers())?;
        let key = self.operations.identify(&secret).await?;
        if let Some(Entry(_, record)) = entry {
            (record.tenant, record.key) = (Some(key.tenant.clone()), Some(key.id.clone()));
        }
        let trace = request.extensions().get::<Trace>().cloned();
        let caller = Caller::holding(Arc::clone(&key), trace.unwrap_or_default())?;
        // An operator must be able to lift a limit that their own tenant is up against.
        if !(key.admin && is_for_admins(route)) {
            self.operations.charge(&caller)?;
        }
        if is_for_admins(route) {
            caller.must_be_admin()?;
        }
        request.extensions_mut().insert(caller.clone());
        Ok(caller)
    }
}

pub async fn pass(
    State(gate): State<Arc<Gate>>,
    route: MatchedPath,
    mut request: Request,
    next: Next,
) -> Response {
    let mut entry = gate.entry(route.as_str(), &request);
    let mut response = match gate.admit(route.as_str(), &mut request, entry.as_mut()).await {
        Err(refusal) => Failure::from(refusal).into_response(),
        // Once its body is in, it takes effect whether or not anyone waits, so its outcome is
        // worth having.
        Ok(caller) if entry.is_some() => {
            next.run(request.map(|body| revocable(body, &caller))).await
        }
        Ok(caller) => match caller.unless_ended(next.run(request)).await {
            Ok(response) => response.map(|body| revocable_answer(body, &caller)),
            Err(ended) => Failure::from(ended).into_response(),
        },
    };
    if let Some(Entry(_, record)) = &mut entry {
        let note = response.extensions_mut().remove::<Note>().unwrap_or_default();
        record.target = record.target.take().or(note.target);
        (record.affected, record.dry_run) = (note.affected, note.dry_run);
        record.status = Some(response.status().as_u16());
        record.outcome = response.extensions().get().map_or("ok", |it: &Error| it.code.name());
    }
    response
}

/// Leaves out a key's secret, which is easily given where its id belongs.
fn quote(name: &str) -> String {
    let secret = ApiKey::new(name).is_well_formed();
    if secret { "(a secret)" } else { &name[..name.floor_char_boundary(QUOTE_BYTES)] }.into()
}

fn is_for_admins(route: &str) -> bool {
    route.starts_with("/v1/cluster")
}

fn bearer(headers: &HeaderMap) -> Result<ApiKey> {
    let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => Ok(ApiKey::new(key.trim())),
        _ => Err(Code::Unauthorized.because("send an API key as `Authorization: Bearer KEY`")),
    }
}

impl Note {
    pub fn target(name: &str) -> Extension<Self> {
        Extension(Self { target: Some(name.into()), ..Self::default() })
    }

    pub fn affected<'a>(ids: impl IntoIterator<Item = &'a String>) -> Extension<Self> {
        Extension(Self { affected: ids.into_iter().cloned().collect(), ..Self::default() })
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.0.write(&self.1);
    }
}
