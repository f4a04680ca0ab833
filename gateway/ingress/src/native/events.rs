//! `/v1/events/history` and `/v1/cluster/events`

use axum::{Json, extract::State};
use coppice_proto::{
    Result,
    api::{EventFilter, EventType, LifecycleEvent, Page, Timestamp},
    cluster::ListEventsRequest,
};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::{Paging, invalid},
    web::{ApiResult, AppState, AuthedQuery, FromQuery, QueryParams},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(list_events)).routes(routes!(list_cluster_events))
}

impl FromQuery for EventFilter {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let kind = |name: &String| {
            name.parse::<EventType>().map_err(|why| invalid(format!("`type`: {}", why.message)))
        };
        let mut filter = Self::default();
        (filter.from, filter.to) = (fields.optional("from")?, fields.optional("to")?);
        filter.types = fields.all("type").iter().map(kind).collect::<Result<_>>()?;
        filter.sandbox = fields.optional("sandbox")?;
        filter.labels = fields.labels()?;
        filter.worker = fields.optional("worker")?;
        filter.newest_first = fields.optional("newest_first")?.unwrap_or(false);
        Ok(filter)
    }
}

struct OfTenant(Option<String>);

impl FromQuery for OfTenant {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        fields.optional("tenant").map(Self)
    }
}

fn request(filter: EventFilter, paging: Paging) -> Result<ListEventsRequest> {
    if filter.from.zip(filter.to).is_some_and(|(from, to)| from > to) {
        return Err(invalid("`from` is after `to`"));
    }
    Ok(ListEventsRequest {
        from_unix_ms: filter.from.map(Timestamp::unix_ms),
        to_unix_ms: filter.to.map(Timestamp::unix_ms),
        types: filter.types.iter().map(ToString::to_string).collect(),
        sandbox: filter.sandbox,
        labels: filter.labels,
        worker: filter.worker,
        tenant: None,
        newest_first: filter.newest_first,
        limit: paging.checked_limit()?,
        cursor: paging.cursor,
    })
}

/// List the events of the last 7 days
///
/// A page may be short, or empty, and still have a `next_cursor`.
#[utoipa::path(
    get, path = "/v1/events/history", tag = "sandboxes", security(("key" = ["read"])),
    params(
        ("from" = Option<Timestamp>, Query, description = "Only from this time on."),
        ("to" = Option<Timestamp>, Query, description = "Only before this time."),
        ("type" = Option<Vec<String>>, Query, description = "Only those of any of these types."),
        ("sandbox" = Option<String>, Query, description = "An id, or a live sandbox's name."),
        ("label" = Option<Vec<String>>, Query),
        ("worker" = Option<String>, Query, description = "Only those on this worker."),
        ("newest_first" = Option<bool>, Query, description = "Reverses the order."),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    responses((status = 200, description = "Oldest first.", body = Page<LifecycleEvent>)),
)]
async fn list_events(
    State(services): State<AppState>,
    AuthedQuery(caller, (filter, paging)): AuthedQuery<(EventFilter, Paging)>,
) -> ApiResult<Json<Page<LifecycleEvent>>> {
    let page = services.events.list(&caller, request(filter, paging)?).await?;
    Ok(Json(Page::new(page.items, page.next_cursor)))
}

/// List the events of every tenant and worker
///
/// A page may be short, or empty, and still have a `next_cursor`.
#[utoipa::path(
    get, path = "/v1/cluster/events", tag = "cluster", security(("key" = ["admin"])),
    params(
        ("tenant" = Option<String>, Query, description = "Only this tenant's."),
        ("from" = Option<Timestamp>, Query, description = "Only from this time on."),
        ("to" = Option<Timestamp>, Query, description = "Only before this time."),
        ("type" = Option<Vec<String>>, Query, description = "Only those of any of these types."),
        ("sandbox" = Option<String>, Query, description = "Only those of the sandbox with this id."),
        ("label" = Option<Vec<String>>, Query),
        ("worker" = Option<String>, Query, description = "Only this worker's, and its sandboxes'."),
        ("newest_first" = Option<bool>, Query, description = "Reverses the order."),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    responses((status = 200, description = "Oldest first.", body = Page<LifecycleEvent>)),
)]
async fn list_cluster_events(
    State(services): State<AppState>,
    AuthedQuery(caller, query): AuthedQuery<(OfTenant, (EventFilter, Paging))>,
) -> ApiResult<Json<Page<LifecycleEvent>>> {
    let (OfTenant(tenant), (filter, paging)) = query;
    let request = ListEventsRequest { tenant, ..request(filter, paging)? };
    let page = services.events.list_cluster(&caller, request).await?;
    Ok(Json(Page::new(page.items, page.next_cursor)))
}
