//! Tags. E2B's `default` is our `latest`.

use axum::{Json, extract::State};
use coppice_proto::{Code, Result};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::names::{self, E2B_DEFAULT_TAG, check_word};
use crate::{
    service::invalid,
    web::{ApiResult, AppState, AuditDetails, Audited, AuthedJson, AuthedQuery, Path},
};

const MAX_TAGS: usize = 32;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Assignment {
    target: String,
    tags: Vec<String>,
}

pub async fn assign(
    State(services): State<AppState>,
    AuthedJson(caller, Assignment { target, tags }): AuthedJson<Assignment>,
) -> ApiResult<(StatusCode, Audited, Json<Value>)> {
    let (caller, (name, tag)) = (caller.without_idempotency(), names::split(&target));
    let tag = tag.unwrap_or(E2B_DEFAULT_TAG);
    check_word("a template's name", name).and(check_word("a tag", tag)).and(check(&tags))?;
    let mut build =
        names::build_id(tag).map_or_else(|_| names::from_e2b_tag(tag).into(), String::from);
    for tag in &tags {
        let tag = names::from_e2b_tag(tag).into();
        // After the first tag the build is named by id, since the target tag could move in the
        // meantime.
        build = services.templates.set_tag(&caller, name.into(), tag, build).await?.id;
    }
    let response = json!({"buildID": names::uuid(&build), "tags": tags});
    Ok((StatusCode::CREATED, AuditDetails::target(name), Json(response)))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Removal {
    name: String,
    tags: Vec<String>,
}

/// A tag that is not there counts as removed, but its template must be.
pub async fn remove(
    State(services): State<AppState>,
    AuthedJson(caller, Removal { name, tags }): AuthedJson<Removal>,
) -> ApiResult<(StatusCode, Audited)> {
    let name = names::name(&name);
    check_word("a template's name", name).and(check(&tags))?;
    services.templates.get(&caller, name).await?;
    for tag in &tags {
        match services
            .templates
            .delete_tag(&caller, name.into(), names::from_e2b_tag(tag).into())
            .await
        {
            Err(error) if error.code != Code::NotFound => return Err(error.into()),
            _ => {}
        }
    }
    Ok((StatusCode::NO_CONTENT, AuditDetails::target(name)))
}

pub async fn list(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Vec<Value>>> {
    let builds = services.templates.builds(&caller, names::name(&id).into()).await?.items;
    let tags = builds.iter().flat_map(|build| {
        let (id, at) = (names::uuid(&build.id), build.ended_at.unwrap_or(build.created_at));
        let tags = build.tags.iter().map(|tag| names::to_e2b_tag(tag));
        tags.map(move |tag| json!({"tag": tag, "buildID": id, "createdAt": at}))
    });
    Ok(Json(tags.collect()))
}

fn check(tags: &[String]) -> Result<()> {
    if !(1..=MAX_TAGS).contains(&tags.len()) {
        return Err(invalid(format!("`tags` must hold 1 to {MAX_TAGS}")));
    }
    tags.iter().try_for_each(|tag| check_word("a tag", tag))
}
