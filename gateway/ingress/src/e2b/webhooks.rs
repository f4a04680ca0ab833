//! `/events/webhooks`. A webhook made here is sent E2B's events with E2B's signature. These routes
//! see no other kind.

use axum::{Json, extract::State};
use coppice_proto::{
    Code, Result,
    api::{CreateWebhook, SigningSecret, Timestamp, UpdateWebhook},
    cluster::{CreateWebhookRequest, Webhook, webhook::Format},
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    service::{Caller, Services},
    web::{
        ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, Path,
        Permission::ManageTenant, ScopedRouter,
    },
};

pub fn routes() -> ScopedRouter {
    ScopedRouter::new()
        .get("/events/webhooks", ManageTenant, list)
        .post("/events/webhooks", ManageTenant, create)
        .get("/events/webhooks/{id}", ManageTenant, show)
        .patch("/events/webhooks/{id}", ManageTenant, update)
        .delete("/events/webhooks/{id}", ManageTenant, remove)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewWebhook {
    name: String,
    url: String,
    enabled: Option<bool>,
    events: Vec<String>,
    signature_secret: SigningSecret,
}

async fn create(
    State(services): State<AppState>,
    AuthedJson(caller, body): AuthedJson<NewWebhook>,
) -> ApiResult<(StatusCode, Audited, Json<Value>)> {
    let mut request =
        CreateWebhook::new(body.url).description(body.name).secret(body.signature_secret);
    (request.events, request.enabled) = (body.events, body.enabled);
    let mut request = CreateWebhookRequest::from(request);
    request.webhook.get_or_insert_default().set_format(Format::E2b);
    let webhook = services.webhooks.create(&caller, request).await?.webhook.unwrap_or_default();
    Ok((StatusCode::CREATED, AuditDetails::target(&webhook.id), Json(view(&caller, &webhook))))
}

async fn list(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Vec<Value>>> {
    let all = services.webhooks.list(&caller).await?;
    let own = all.iter().filter(|webhook| webhook.format() == Format::E2b);
    Ok(Json(own.map(|webhook| view(&caller, webhook)).collect()))
}

async fn show(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Value>> {
    Ok(Json(view(&caller, &find(&services, &caller, id).await?)))
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct WebhookChange {
    name: Option<String>,
    url: Option<String>,
    enabled: Option<bool>,
    events: Option<Vec<String>>,
    signature_secret: Option<SigningSecret>,
}

async fn update(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedJson(caller, body): AuthedJson<WebhookChange>,
) -> ApiResult<Json<Value>> {
    let mut change = UpdateWebhook::default();
    (change.description, change.url, change.enabled) = (body.name, body.url, body.enabled);
    (change.events, change.secret) = (body.events, body.signature_secret);
    let request = change.into_request(find(&services, &caller, id).await?.id);
    Ok(Json(view(&caller, &services.webhooks.update(&caller, request).await?)))
}

async fn remove(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.webhooks.delete(&caller, find(&services, &caller, id).await?.id).await?;
    Ok(StatusCode::OK)
}

async fn find(services: &Services, caller: &Caller, id: String) -> Result<Webhook> {
    let webhook = services.webhooks.get(caller, id).await?;
    if webhook.format() == Format::E2b {
        return Ok(webhook);
    }
    Err(Code::NotFound.because(format!("webhook {} is managed at /v1/webhooks", webhook.id)))
}

fn view(caller: &Caller, webhook: &Webhook) -> Value {
    json!({
        "id": webhook.id,
        "teamId": caller.tenant(),
        "name": webhook.description,
        "createdAt": Timestamp::from_unix_ms(webhook.created_unix_ms),
        "enabled": webhook.enabled,
        "url": webhook.url,
        "events": webhook.events,
    })
}
