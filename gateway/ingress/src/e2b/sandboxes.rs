//! `/sandboxes`: finding them, changing their settings and killing them.

use axum::{
    Extension, Json, Router,
    extract::State,
    response::Response,
    routing::{get, put},
};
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
    paging::{self, Paged},
    templates, views,
};
use crate::{
    ports::PortDomain,
    service::{Caller, SandboxRef, Services, invalid, refusal},
    web::{Answer, Asked, Fields, FromQuery, Path, Sent, Shared},
};

pub fn routes() -> Router<Shared> {
    Router::new()
        .route("/sandboxes", get(list_running).post(create))
        .route("/v2/sandboxes", get(list).post(create))
        .route("/sandboxes/{id}", get(detail).delete(kill))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
}

/// A sandbox's record. To E2B's clients a deleted one has none.
pub async fn live(services: &Services, caller: &Caller, id: &SandboxRef) -> Result<Sandbox> {
    let sandbox = services.sandboxes.get(&caller.aside(), id).await?;
    refusal(&sandbox).filter(|why| why.code == Code::NotFound).map_or(Ok(sandbox), Err)
}

struct Selection(ListSandboxesRequest);

impl FromQuery for Selection {
    fn take(fields: &mut Fields) -> Result<Self> {
        let Paged(paging) = Paged::take(fields)?;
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
        }))
    }
}

/// A query inside the query, whose keys and values were encoded once more before that.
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
    State(services): State<Shared>,
    Asked(caller, Selection(request)): Asked<Selection>,
) -> Answer<Response> {
    let page = services.sandboxes.list(&caller, request).await?;
    Ok(paging::answer(page.items.iter().map(views::listed), page.next_cursor))
}

/// Older clients know of no paused sandboxes.
async fn list_running(services: State<Shared>, mut asked: Asked<Selection>) -> Answer<Response> {
    asked.1.0.states = views::RUNNING.map(i32::from).into();
    list(services, asked).await
}

async fn detail(
    State(services): State<Shared>,
    Extension(domain): Extension<PortDomain>,
    Path(id): Path<SandboxRef>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Value>> {
    let sandbox = live(&services, &caller, &id).await?;
    Ok(Json(views::detail(&services, &caller, &domain, &sandbox).await?))
}

async fn kill(
    State(services): State<Shared>,
    Path(id): Path<SandboxRef>,
    Asked(caller, ()): Asked,
) -> Answer<StatusCode> {
    let sandbox = live(&services, &caller, &id).await?;
    services.sandboxes.delete(&caller, &SandboxRef::from(&sandbox)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_network(
    State(services): State<Shared>,
    Path(id): Path<SandboxRef>,
    Sent(caller, egress): Sent<Egress>,
) -> Answer<StatusCode> {
    services.sandboxes.set_network(&caller, &id, egress.compile()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Retention {
    paused_retention_seconds: Option<u32>,
}

async fn set_retention(
    State(services): State<Shared>,
    Path(id): Path<SandboxRef>,
    Sent(caller, asked): Sent<Retention>,
) -> Answer<StatusCode> {
    let retain_s = Some(Seconds { value: asked.paused_retention_seconds });
    let lifetime = Some(LifetimeChange { retain_s, ..LifetimeChange::default() });
    let request = UpdateRequest { sandbox: id.to_string(), lifetime, ..Default::default() };
    services.sandboxes.update(&caller, request).await?;
    Ok(StatusCode::NO_CONTENT)
}
