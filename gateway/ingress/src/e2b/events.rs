//! `/events/sandboxes`: those of a tenant's events that E2B also has, in E2B's form.

use axum::{Json, extract::State};
use coppice_proto::{
    Result,
    api::e2b_event::{self, E2bEvent},
    cluster::ListEventsRequest,
};

use crate::{
    service::{Caller, SandboxRef, Services, check, invalid},
    web::{
        ApiResult, AppState, AuthedQuery, FromQuery, Path, Permission, QueryParams, ScopedRouter,
    },
};

const DEFAULT_LIMIT: u32 = 10;
const MAX_LIMIT: u32 = 100;
/// The events before an offset have to be read to be counted.
const MAX_OFFSET: u32 = 10_000;
/// How many of the leader's pages one request may take, and how many events each may hold.
const MAX_PAGES: usize = 128;
const MAX_PAGE_ITEMS: u32 = 1000;

pub fn routes() -> ScopedRouter {
    ScopedRouter::new().get("/events/sandboxes", Permission::Read, of_team).get(
        "/events/sandboxes/{id}",
        Permission::Read,
        of_sandbox,
    )
}

struct EventQuery {
    offset: u32,
    limit: u32,
    oldest_first: bool,
    types: Vec<String>,
}

impl FromQuery for EventQuery {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let mut types = fields.all("types");
        if let Some(unknown) = types.iter().find(|it| !e2b_event::TYPES.contains(&it.as_str())) {
            let known = e2b_event::TYPES.join(", ");
            return Err(invalid(format!("`types`: {unknown:.80?} is none of {known}")));
        }
        if types.is_empty() {
            types = e2b_event::TYPES.map(Into::into).into();
        }
        let (offset, limit) = (fields.optional("offset")?, fields.optional("limit")?);
        Ok(Self {
            offset: check::within("offset", offset.unwrap_or(0), 0..=MAX_OFFSET)?,
            limit: check::within("limit", limit.unwrap_or(DEFAULT_LIMIT), 1..=MAX_LIMIT)?,
            oldest_first: fields.optional("orderAsc")?.unwrap_or(false),
            types,
        })
    }
}

async fn of_team(
    State(services): State<AppState>,
    AuthedQuery(caller, query): AuthedQuery<EventQuery>,
) -> ApiResult<Json<Vec<E2bEvent>>> {
    Ok(Json(list(&services, &caller, None, query).await?))
}

async fn of_sandbox(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, query): AuthedQuery<EventQuery>,
) -> ApiResult<Json<Vec<E2bEvent>>> {
    Ok(Json(list(&services, &caller, Some(sandbox.to_string()), query).await?))
}

async fn list(
    services: &Services,
    caller: &Caller,
    sandbox: Option<String>,
    EventQuery { offset, limit, oldest_first, types }: EventQuery,
) -> Result<Vec<E2bEvent>> {
    let sources = types.iter().flat_map(|kind| e2b_event::sources_of(kind));
    let mut request = ListEventsRequest {
        types: sources.map(ToString::to_string).collect(),
        sandbox,
        newest_first: !oldest_first,
        limit: offset + limit,
        ..ListEventsRequest::default()
    };
    let (wanted, mut events) = ((offset + limit) as usize, Vec::new());
    for _ in 0..MAX_PAGES {
        request.limit = request.limit.min(MAX_PAGE_ITEMS);
        let page = services.events.list(caller, request.clone()).await?;
        let found = page.items.iter().filter_map(E2bEvent::of);
        events.extend(found.filter(|event| types.iter().any(|kind| kind == event.kind)));
        if events.len() >= wanted || page.next_cursor.is_none() {
            return Ok(events.into_iter().take(wanted).skip(offset as usize).collect());
        }
        // Some of our events have no counterpart, so a page may not have been enough.
        (request.cursor, request.limit) = (page.next_cursor, request.limit * 2);
    }
    Err(invalid("there are too many events to search; use /v1/events/history, with a time range"))
}
