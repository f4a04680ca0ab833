//! `/v1/usage`

use axum::{Json, extract::State};
use coppice_proto::{
    Result,
    api::{Timestamp, UsageQuery, UsageReport},
};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::{Paging, invalid},
    web::{ApiResult, AppState, AuthedQuery, FromQuery, QueryParams},
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(get_usage))
}

impl FromQuery for UsageQuery {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let mut query = Self::default();
        (query.from, query.to) = (time(fields, "from")?, time(fields, "to")?);
        (query.by, query.tenant) = (fields.optional("by")?, fields.optional("tenant")?);
        Ok(query)
    }
}

fn time(fields: &mut QueryParams, name: &str) -> Result<Option<Timestamp>> {
    let time = fields.optional::<String>(name)?.map(|text| UsageQuery::parse_time(&text));
    time.transpose().map_err(|error| invalid(format!("`{name}`: {}", error.message)))
}

/// Sum what sandboxes have used
///
/// It includes the sandboxes that are running, up to this moment. An admin key sees every tenant.
#[utoipa::path(
    get, path = "/v1/usage", tag = "usage", security(("key" = ["read", "tenant"])),
    params(
        ("from" = Option<String>, Query, description = "A date or a time, in UTC. By default, the start of the month."),
        ("to" = Option<String>, Query, description = "The first moment that is left out, at most 400 days after `from`. By default, now."),
        ("by" = Option<String>, Query, description = "`day` (the default), `hour`, `key`, `template`, `sandbox`, `tenant` or `label:NAME`."),
        ("tenant" = Option<String>, Query, description = "Only this tenant."),
        ("limit" = Option<u32>, Query, description = "The most items in a page: 1 to 10,000, which is the default."),
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the page before."),
    ),
    responses((status = 200, description = "One page of the sums.", body = UsageReport)),
)]
async fn get_usage(
    State(services): State<AppState>,
    AuthedQuery(caller, (query, paging)): AuthedQuery<(UsageQuery, Paging)>,
) -> ApiResult<Json<UsageReport>> {
    Ok(Json(services.usage.query(&caller, query, paging).await?))
}
