//! `/volumes`. A volume's record comes with a token, which opens its files on the [`content`] routes.

pub mod content;
mod token;

use axum::{Extension, Json, extract::State};
use coppice_proto::{
    Code, Error, Result,
    cluster::{CreateVolumeRequest, Mount, Scope, Volume},
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    limits::PAGE_ITEMS,
    ports::PortDomain,
    service::{Caller, Paging, Services, VolumeRef},
    web::{
        ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, Path, Permission,
        ScopedRouter,
    },
};

pub fn routes() -> ScopedRouter {
    ScopedRouter::new()
        .get("/volumes", Permission::Read, list)
        .post("/volumes", Permission::ManageTenant, create)
        .get("/volumes/{id}", Permission::Read, show)
        .delete("/volumes/{id}", Permission::Manage, remove)
}

/// An item of a sandbox's `volumeMounts`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    name: String,
    path: String,
}

impl From<VolumeMount> for Mount {
    fn from(VolumeMount { name, path }: VolumeMount) -> Self {
        Self { volume: name, path, ..Self::default() }
    }
}

/// Clients require a name, so here and in [`listed`] a volume that has none goes by its id.
impl From<&Mount> for VolumeMount {
    fn from(mount: &Mount) -> Self {
        Self {
            name: mount.name.as_ref().unwrap_or(&mount.volume).clone(),
            path: mount.path.clone(),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NewVolume {
    name: String,
}

async fn create(
    State(services): State<AppState>,
    Extension(domain): Extension<PortDomain>,
    AuthedJson(caller, NewVolume { name }): AuthedJson<NewVolume>,
) -> ApiResult<(StatusCode, Audited, Json<Value>)> {
    let created =
        services.volumes.create(&caller, CreateVolumeRequest { name, source: None }).await;
    // E2B answers a name that is taken with 400.
    let volume = created.map_err(|error| match error.code {
        Code::NameTaken => Error { code: Code::InvalidRequest, ..error },
        _ => error,
    })?;
    let view = with_token(&services, &caller, &domain, &volume)?;
    Ok((StatusCode::CREATED, AuditDetails::target(&volume.id), Json(view)))
}

/// Clients know of no pages. The limit on a tenant's volumes bounds the list.
async fn list(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Vec<Value>>> {
    let (mut all, mut cursor) = (Vec::new(), None);
    loop {
        let page =
            services.volumes.list(&caller, Paging { limit: Some(*PAGE_ITEMS.end()), cursor });
        let page = page.await?;
        all.extend(page.items.iter().map(listed));
        cursor = page.next_cursor;
        if cursor.is_none() {
            return Ok(Json(all));
        }
    }
}

async fn show(
    State(services): State<AppState>,
    Extension(domain): Extension<PortDomain>,
    Path(id): Path<VolumeRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Value>> {
    let volume = services.volumes.get(&caller, id).await?;
    Ok(Json(with_token(&services, &caller, &domain, &volume)?))
}

async fn remove(
    State(services): State<AppState>,
    Path(id): Path<VolumeRef>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    services.volumes.delete(&caller, id).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn listed(volume: &Volume) -> Value {
    json!({"volumeID": volume.id, "name": volume.name.as_ref().unwrap_or(&volume.id)})
}

/// Clients require `token`, so it is empty for a key that may obtain none. Without `domain`, a client
/// that has no `E2B_VOLUME_API_URL` could send the token and the files to the hosted service.
fn with_token(
    services: &Services,
    caller: &Caller,
    domain: &PortDomain,
    volume: &Volume,
) -> Result<Value> {
    let mut view = listed(volume);
    view["domain"] = domain.authority().into();
    view["token"] = match caller.grant().allows(Scope::Use) {
        true => token::sign(&services.auth.signer()?, caller, &volume.id)?.into(),
        false => "".into(),
    };
    Ok(view)
}
