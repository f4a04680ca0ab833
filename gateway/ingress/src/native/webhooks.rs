//! `/v1/webhooks`. Even reading them needs `manage`, since a receiver's URL often holds a token.

use axum::{Json, extract::State, response::IntoResponse};
use coppice_proto::{
    Result,
    api::{
        CreateWebhook, Delivery, DeliveryFilter, DeliveryOutcome, NewWebhook, Page, UpdateWebhook,
        Webhook,
    },
};
use http::{StatusCode, header::CACHE_CONTROL};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::web::{
    ApiResult, AppState, AuditDetails, AuthedJson, AuthedQuery, FromQuery, Path, QueryParams,
};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(create_webhook, list_webhooks))
        .routes(routes!(get_webhook, update_webhook, delete_webhook))
        .routes(routes!(list_deliveries))
}

/// Make a webhook
///
/// It is sent the tenant's events from now on, at least once and in order for each sandbox.
#[utoipa::path(
    post, path = "/v1/webhooks", tag = "webhooks", security(("key" = ["manage", "tenant"])),
    request_body = CreateWebhook,
    responses((status = 201, description = "The webhook, with its secret.", body = NewWebhook)),
)]
async fn create_webhook(
    State(services): State<AppState>,
    AuthedJson(caller, request): AuthedJson<CreateWebhook>,
) -> ApiResult<impl IntoResponse> {
    let new = NewWebhook::from(services.webhooks.create(&caller, request.into()).await?);
    let audited = AuditDetails::target(&new.webhook.id);
    Ok((StatusCode::CREATED, audited, [(CACHE_CONTROL, "no-store")], Json(new)))
}

/// List webhooks
#[utoipa::path(
    get, path = "/v1/webhooks", tag = "webhooks", security(("key" = ["manage", "tenant"])),
    responses((status = 200, description = "Oldest first, with no secrets.", body = Page<Webhook>)),
)]
async fn list_webhooks(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Page<Webhook>>> {
    Ok(Json(Page::new(services.webhooks.list(&caller).await?, None)))
}

/// Show a webhook
#[utoipa::path(
    get, path = "/v1/webhooks/{webhook}", tag = "webhooks",
    security(("key" = ["manage", "tenant"])), params(("webhook" = String, Path)),
    responses((status = 200, description = "The webhook, without its secret.", body = Webhook)),
)]
async fn get_webhook(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Webhook>> {
    Ok(Json(services.webhooks.get(&caller, id).await?.into()))
}

/// Change a webhook
///
/// The events that wait for a retry are tried at once, with the new settings.
#[utoipa::path(
    patch, path = "/v1/webhooks/{webhook}", tag = "webhooks",
    security(("key" = ["manage", "tenant"])), params(("webhook" = String, Path)),
    request_body = UpdateWebhook,
    responses((status = 200, description = "The webhook, as it now is.", body = Webhook)),
)]
async fn update_webhook(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedJson(caller, request): AuthedJson<UpdateWebhook>,
) -> ApiResult<Json<Webhook>> {
    Ok(Json(services.webhooks.update(&caller, request.into_request(id)).await?.into()))
}

/// Delete a webhook
#[utoipa::path(
    delete, path = "/v1/webhooks/{webhook}", tag = "webhooks",
    security(("key" = ["manage", "tenant"])), params(("webhook" = String, Path)),
    responses((status = 204, description = "Nothing more is sent to it.")),
)]
async fn delete_webhook(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.webhooks.delete(&caller, id).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl FromQuery for DeliveryFilter {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let mut filter = Self::default();
        filter.outcome = fields.optional("outcome")?;
        filter.sandbox = fields.optional("sandbox")?;
        Ok(filter)
    }
}

/// List a webhook's deliveries
///
/// The latest 200 attempts of each outcome are kept. While the bucket is away, the page may be
/// `partial`.
#[utoipa::path(
    get, path = "/v1/webhooks/{webhook}/deliveries", tag = "webhooks",
    security(("key" = ["manage", "tenant"])),
    params(
        ("webhook" = String, Path),
        ("outcome" = Option<DeliveryOutcome>, Query),
        ("sandbox" = Option<String>, Query, description = "A sandbox's id."),
    ),
    responses((status = 200, description = "Newest first.", body = Page<Delivery>)),
)]
async fn list_deliveries(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedQuery(caller, filter): AuthedQuery<DeliveryFilter>,
) -> ApiResult<Json<Page<Delivery>>> {
    let list = services.webhooks.deliveries(&caller, filter.into_request(id)).await?;
    let mut page = Page::new(list.items, None);
    page.partial = list.partial;
    Ok(Json(page))
}
