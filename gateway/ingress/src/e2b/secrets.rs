//! `/secrets`. They are the tenant's own, and E2B's clients see those whose names are in lower case.

use axum::{Json, extract::State, response::Response};
use coppice_proto::{
    Code, Result,
    api::{Map, Timestamp},
    cluster::{PutSecretRequest, Secret, SecretValue, put_secret_request::Labels},
    network::ANY_HOST,
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    paging::{self, PageParams},
    unsupported::refuse_if,
};
use crate::{
    service::{Caller, Services, invalid},
    web::{
        ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, FromQuery, Path,
        Permission, QueryParams, ScopedRouter,
    },
};

/// A secret's id is this prefix and its name.
const ID_PREFIX: &str = "sec_";

pub fn routes() -> ScopedRouter {
    ScopedRouter::new()
        .get("/secrets", Permission::ReadTenant, list)
        .post("/secrets", Permission::ManageTenant, create)
        .get("/secrets/{id}", Permission::ReadTenant, show)
        .post("/secrets/{id}", Permission::ManageTenant, replace)
        .delete("/secrets/{id}", Permission::ManageTenant, remove)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewSecret {
    name: String,
    value: Value,
    metadata: Option<Map>,
    randomized_placeholder: Option<bool>,
}

async fn create(
    State(services): State<AppState>,
    AuthedJson(caller, body): AuthedJson<NewSecret>,
) -> ApiResult<(StatusCode, Audited, Json<Value>)> {
    refuse_if(body.randomized_placeholder == Some(true), "`randomizedPlaceholder`")?;
    let name = body.name.to_ascii_lowercase();
    if name.starts_with(ID_PREFIX) {
        return Err(invalid(format!("`name` cannot begin with {ID_PREFIX}, as ids do")).into());
    }
    // In E2B it is the rules alone that say where a secret goes.
    let request = put_request(name, vec![ANY_HOST.into()], body.value, body.metadata)?;
    let secret =
        services.secrets.put(&caller, PutSecretRequest { only_new: true, ..request }).await?;
    Ok((StatusCode::CREATED, AuditDetails::target(&secret.name), Json(view(&secret))))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NewVersion {
    value: Value,
    metadata: Option<Map>,
}

async fn replace(
    State(services): State<AppState>,
    Path(handle): Path<String>,
    AuthedJson(caller, body): AuthedJson<NewVersion>,
) -> ApiResult<Json<Value>> {
    let Secret { name, hosts, .. } = find(&services, &caller, &handle).await?;
    let request = put_request(name, hosts, body.value, body.metadata)?;
    Ok(Json(view(&services.secrets.put(&caller, request).await?)))
}

async fn list(
    State(services): State<AppState>,
    AuthedQuery(caller, PageParams(paging)): AuthedQuery<PageParams>,
) -> ApiResult<Response> {
    let limit = paging.checked_limit()? as usize;
    let (mut secrets, from) =
        (services.secrets.list(&caller).await?, paging.cursor.unwrap_or_default());
    secrets.retain(|secret| secret.name >= from && secret.name == secret.name.to_ascii_lowercase());
    let next = secrets.get(limit).map(|secret| secret.name.clone());
    Ok(paging::respond(secrets.iter().take(limit).map(view), next))
}

struct WithPlaceholder(bool);

impl FromQuery for WithPlaceholder {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self(fields.optional("includePlaceholder")?.unwrap_or(true)))
    }
}

async fn show(
    State(services): State<AppState>,
    Path(handle): Path<String>,
    AuthedQuery(caller, WithPlaceholder(wanted)): AuthedQuery<WithPlaceholder>,
) -> ApiResult<Json<Value>> {
    let mut view = view(&find(&services, &caller, &handle).await?);
    if let Some(fields) = view.as_object_mut().filter(|_| !wanted) {
        fields.remove("placeholder");
    }
    Ok(Json(view))
}

async fn remove(
    State(services): State<AppState>,
    Path(handle): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.secrets.delete(&caller, name_of(&handle)).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn name_of(handle: &str) -> String {
    handle.strip_prefix(ID_PREFIX).unwrap_or(handle).to_ascii_lowercase()
}

async fn find(services: &Services, caller: &Caller, handle: &str) -> Result<Secret> {
    let (name, all) =
        (name_of(handle), services.secrets.list(&caller.without_idempotency()).await?);
    let found = all.into_iter().find(|secret| secret.name == name);
    found.ok_or_else(|| Code::NotFound.because(format!("there is no secret `{name:.80}`")))
}

/// Takes the value as any JSON, since serde's own error would quote one of the wrong type.
fn put_request(
    name: String,
    hosts: Vec<String>,
    value: Value,
    metadata: Option<Map>,
) -> Result<PutSecretRequest> {
    let Value::String(value) = value else { return Err(invalid("`value` must be a string")) };
    let labels = metadata.map(|value| Labels { value });
    Ok(PutSecretRequest {
        secret: Some(SecretValue { name, value, hosts }),
        labels,
        only_new: false,
    })
}

fn view(secret: &Secret) -> Value {
    json!({
        "secretID": format!("{ID_PREFIX}{}", secret.name),
        "name": secret.name,
        "currentVersion": u64::from(secret.replacements) + 1,
        "metadata": secret.labels,
        "createdAt": Timestamp::from_unix_ms(secret.created_unix_ms),
        "updatedAt": Timestamp::from_unix_ms(secret.updated_unix_ms),
        "placeholder": format!("${{e2b.secrets.{}}}", secret.name),
        "randomizedPlaceholder": false,
    })
}
