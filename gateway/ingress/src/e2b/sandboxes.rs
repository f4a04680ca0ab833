//! `/sandboxes`: finding them, changing their settings and killing them.

use axum::{Extension, Json, extract::State, response::Response};
use coppice_proto::{
    Code, Result,
    api::{Map, Timestamp},
    cluster::{
        LifetimeChange, ListSandboxesRequest, Sandbox, SandboxFilter, UpdateRequest,
        lifetime_change::Seconds,
    },
};
use http::StatusCode;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    create::create,
    egress::Egress,
    paging::{self, PageParams},
    templates, views,
};
use crate::{
    ports::PortDomain,
    service::{Caller, SandboxRef, Services, invalid, unavailable_reason},
    web::{
        ApiResult, AppState, AuthedJson, AuthedQuery, FromQuery, Path, Permission, QueryParams,
        ScopedRouter,
    },
};

pub fn routes() -> ScopedRouter {
    ScopedRouter::new()
        .get("/sandboxes", Permission::Read, list_running)
        .post("/sandboxes", Permission::Manage, create)
        .get("/v2/sandboxes", Permission::Read, list)
        .post("/v2/sandboxes", Permission::Manage, create)
        .get("/sandboxes/{id}", Permission::Read, detail)
        .delete("/sandboxes/{id}", Permission::Manage, kill)
        .put("/sandboxes/{id}/network", Permission::Manage, set_network)
        .put("/sandboxes/{id}/paused-retention", Permission::Manage, set_retention)
}

/// Returns a sandbox's record. To E2B's clients, a deleted sandbox is not found.
pub async fn get_existing(
    services: &Services,
    caller: &Caller,
    id: &SandboxRef,
) -> Result<Sandbox> {
    let sandbox = services.sandboxes.get(&caller.without_idempotency(), id).await?;
    unavailable_reason(&sandbox).filter(|why| why.code == Code::NotFound).map_or(Ok(sandbox), Err)
}

struct ListParams(ListSandboxesRequest);

impl FromQuery for ListParams {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let PageParams(paging) = PageParams::take(fields)?;
        let mut states = Vec::new();
        for name in fields.all("state").iter().flat_map(|names| names.split(',')) {
            states.extend(match name {
                "running" => views::RUNNING.map(i32::from),
                "paused" => views::PAUSED.map(i32::from),
                _ => return Err(invalid(format!("`state` has {name:?}; give running or paused"))),
            });
        }
        let newest_first = match fields.optional::<String>("order")?.as_deref() {
            None | Some("desc") => true,
            Some("asc") => false,
            Some(other) => return Err(invalid(format!("`order` is {other:?}; give asc or desc"))),
        };
        let labels = metadata(&fields.optional::<String>("metadata")?.unwrap_or_default())?;
        let since =
            fields.optional::<String>("startedAfter")?.map(|text| time(&text)).transpose()?;
        Ok(Self(ListSandboxesRequest {
            filter: Some(SandboxFilter { state: None, labels }),
            limit: paging.checked_limit()?,
            cursor: paging.cursor,
            newest_first,
            states,
            template: fields.optional::<String>("template")?.map(|it| templates::name(&it).into()),
            created_since_unix_ms: since.map_or(0, Timestamp::unix_ms),
            search: String::new(),
        }))
    }
}

/// Parses `metadata`, a nested query string whose keys and values are percent-encoded twice.
fn metadata(query: &str) -> Result<Map> {
    let decode = |text: &str| match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(invalid("`metadata` is not UTF-8")),
    };
    let pairs = url::form_urlencoded::parse(query.as_bytes());
    pairs.map(|(key, value)| Ok((decode(&key)?, decode(&value)?))).collect()
}

fn time(text: &str) -> Result<Timestamp> {
    let time = chrono::DateTime::parse_from_rfc3339(text)
        .map_err(|error| invalid(format!("`startedAfter` is no time in RFC 3339: {error}")))?;
    Ok(Timestamp::from_unix_ms(time.timestamp_millis().try_into().unwrap_or(0)))
}

async fn list(
    State(services): State<AppState>,
    AuthedQuery(caller, ListParams(request)): AuthedQuery<ListParams>,
) -> ApiResult<Response> {
    let page = services.sandboxes.list(&caller, request).await?;
    Ok(paging::respond(page.items.iter().map(views::listed), page.next_cursor))
}

/// Older clients know of no paused sandboxes.
async fn list_running(
    services: State<AppState>,
    mut query: AuthedQuery<ListParams>,
) -> ApiResult<Response> {
    query.1.0.states = views::RUNNING.map(i32::from).into();
    list(services, query).await
}

async fn detail(
    State(services): State<AppState>,
    Extension(domain): Extension<PortDomain>,
    Path(id): Path<SandboxRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Value>> {
    let sandbox = get_existing(&services, &caller, &id).await?;
    Ok(Json(views::detail(&services, &caller, &domain, &sandbox).await?))
}

async fn kill(
    State(services): State<AppState>,
    Path(id): Path<SandboxRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    let sandbox = get_existing(&services, &caller, &id).await?;
    services.sandboxes.delete(&caller, &SandboxRef::from(&sandbox)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_network(
    State(services): State<AppState>,
    Path(id): Path<SandboxRef>,
    AuthedJson(caller, egress): AuthedJson<Egress>,
) -> ApiResult<StatusCode> {
    services.sandboxes.set_network(&caller, &id, egress.compile()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Retention {
    paused_retention_seconds: Option<u32>,
}

async fn set_retention(
    State(services): State<AppState>,
    Path(id): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<Retention>,
) -> ApiResult<StatusCode> {
    let retain_s = Some(Seconds { value: body.paused_retention_seconds });
    let lifetime = Some(LifetimeChange { retain_s, ..LifetimeChange::default() });
    let request = UpdateRequest { sandbox: id.to_string(), lifetime, ..Default::default() };
    services.sandboxes.update(&caller, request).await?;
    Ok(StatusCode::NO_CONTENT)
}
