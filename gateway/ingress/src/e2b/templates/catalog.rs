//! Finding, listing and deleting templates. To E2B a snapshot is one too, but it is not listed.

use axum::{Json, extract::State, response::Response};
use coppice_proto::{
    Code, Result,
    api::{Build, Template, Timestamp},
    cluster::DEFAULT_TAG,
};
use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{names, status};
use crate::{
    e2b::{
        paging::{self, PageParams},
        snapshots,
        unsupported::refuse_if,
        views::ENVD_VERSION,
    },
    service::{Caller, Paging, Services, invalid},
    web::{ApiResult, AppState, AuthedJson, AuthedQuery, FromQuery, Path, QueryParams},
};

const CONCURRENT_READS: usize = 8;

pub async fn all(
    State(services): State<AppState>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Vec<Value>>> {
    let templates = services.templates.list(&caller).await?.items;
    Ok(Json(views(&services, &caller, templates).await?))
}

pub async fn page(
    State(services): State<AppState>,
    AuthedQuery(caller, PageParams(paging)): AuthedQuery<PageParams>,
) -> ApiResult<Response> {
    let mut templates = services.templates.list(&caller).await?.items;
    templates.sort_by(|a, b| a.name.cmp(&b.name));
    let next = paginate(&mut templates, &paging, |template| template.name.clone())?;
    Ok(paging::respond(views(&services, &caller, templates).await?, next))
}

pub async fn describe(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Value>> {
    let template = services.templates.get(&caller, names::name(&id)).await?;
    Ok(Json(view(&services, &caller, template).await?))
}

pub async fn alias(
    State(services): State<AppState>,
    Path(handle): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<Json<Value>> {
    let (name, tag) = names::split(&handle);
    let has_tag = |template: &Template| match tag.map(names::from_e2b_tag) {
        None => true,
        Some(tag) if template.built_in => tag == DEFAULT_TAG,
        Some(tag) => template.tags.contains_key(tag),
    };
    let (id, public) = match services.templates.get(&caller, name).await {
        Ok(template) if has_tag(&template) => (template.name, template.built_in),
        Err(error) if error.code != Code::NotFound => return Err(error.into()),
        _ => (snapshots::find(&services, &caller, &handle).await?.id, false),
    };
    Ok(Json(json!({"templateID": id, "public": public})))
}

/// A snapshot's id has a tag, so it never takes with it a template of the same name. A limited
/// key may delete the snapshots that it reaches.
pub async fn remove(
    State(services): State<AppState>,
    Path(handle): Path<String>,
    AuthedQuery(caller, ()): AuthedQuery,
) -> ApiResult<StatusCode> {
    if let (name, None) = names::split(&handle) {
        match services.templates.get(&caller, name).await {
            Ok(template) if template.name == name => {
                caller.grant().require_whole_tenant("delete a template")?;
                services.templates.delete(&caller, template.name).await?;
                return Ok(StatusCode::NO_CONTENT);
            }
            Err(error) if error.code != Code::NotFound => return Err(error.into()),
            _ => {}
        }
    }
    snapshots::delete(&services, &caller, &handle).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Visibility {
    public: Option<bool>,
}

pub async fn publish(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedJson(caller, Visibility { public }): AuthedJson<Visibility>,
) -> ApiResult<Json<Value>> {
    refuse_if(public == Some(true), "public templates")?;
    let template = services.templates.get(&caller, names::name(&id)).await?;
    Ok(Json(json!({"names": [template.name]})))
}

/// A build must have one of the statuses and one of the tags, where any are given.
pub struct Filter {
    statuses: Vec<String>,
    tags: Vec<String>,
}

impl FromQuery for Filter {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let mut list = |name| -> Vec<String> {
            let all = fields.all(name).join(",");
            all.split(',').filter(|item| !item.is_empty()).map(Into::into).collect()
        };
        let (statuses, tags) = (list("statuses"), list("tags"));
        let known = ["waiting", "building", "ready", "error"];
        match statuses.iter().find(|status| !known.contains(&status.as_str())) {
            Some(malformed) => Err(invalid(format!("`statuses`: {malformed:.40?} is no status"))),
            None => Ok(Self { statuses, tags }),
        }
    }
}

impl Filter {
    fn admits(&self, build: &Build) -> bool {
        let has = |tag: &String| build.tags.iter().any(|own| own == names::from_e2b_tag(tag));
        (self.statuses.is_empty() || self.statuses.iter().any(|it| it == status::of(&build.state)))
            && (self.tags.is_empty() || self.tags.iter().any(has))
    }
}

pub async fn builds(
    State(services): State<AppState>,
    Path(id): Path<String>,
    AuthedQuery(caller, (filter, PageParams(paging))): AuthedQuery<(Filter, PageParams)>,
) -> ApiResult<Response> {
    let mut builds = services.templates.builds(&caller, names::name(&id).into()).await?.items;
    builds.retain(|build| filter.admits(build));
    let newest_first = |it: &Build| format!("{:016x}{}", !it.created_at.unix_ms(), it.id);
    builds.sort_by_cached_key(newest_first);
    let next = paginate(&mut builds, &paging, newest_first)?;
    Ok(paging::respond(builds.iter().map(build_view), next))
}

/// Truncates items that are sorted by `key` to one page, and returns the next page's token.
fn paginate<T>(
    items: &mut Vec<T>,
    paging: &Paging,
    key: fn(&T) -> String,
) -> Result<Option<String>> {
    let limit = paging.checked_limit()? as usize;
    items.retain(|item| paging.cursor.as_ref().is_none_or(|first| key(item) >= *first));
    let next = items.get(limit).map(key);
    items.truncate(limit);
    Ok(next)
}

/// Skips a template that is deleted in the meantime.
async fn views(services: &Services, caller: &Caller, all: Vec<Template>) -> Result<Vec<Value>> {
    let views = stream::iter(all).map(|template| view(services, caller, template));
    let is_there = |it: &Result<Value>| !it.as_ref().is_err_and(|it| it.code == Code::NotFound);
    views
        .buffered(CONCURRENT_READS)
        .filter(|it| std::future::ready(is_there(it)))
        .try_collect()
        .await
}

/// The view has the fields of both E2B's list form and its detail form.
async fn view(services: &Services, caller: &Caller, template: Template) -> Result<Value> {
    let builds = services.templates.builds(caller, template.name.clone()).await?.items;
    let default = builds.iter().find(|build| build.tags.iter().any(|tag| tag == DEFAULT_TAG));
    // A built-in one has no builds, and so no dates.
    let (shown, never) = (default.or(builds.first()), Timestamp::from_unix_ms(0));
    let mut view = json!({
        "templateID": template.name,
        "names": [template.name],
        "aliases": [template.name],
        "public": template.built_in,
        "isDefault": template.built_in,
        "buildID": names::uuid(shown.map_or("", |build| &build.id)),
        "buildStatus": shown.map_or("ready", |build| status::of(&build.state)),
        "buildCount": builds.len(),
        "cpuCount": template.vcpus,
        "memoryMB": template.memory_mib,
        "diskSizeMB": template.disk_mib,
        "envdVersion": ENVD_VERSION,
        "createdAt": builds.last().map_or(never, |build| build.created_at),
        "updatedAt": builds.first().map_or(never, updated),
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
    });
    if let Some(default) = default {
        view["defaultBuild"] = build_view(default);
    }
    Ok(view)
}

fn build_view(build: &Build) -> Value {
    json!({
        "buildID": names::uuid(&build.id),
        "status": status::of(&build.state),
        "createdAt": build.created_at,
        "updatedAt": updated(build),
        "cpuCount": build.vcpus,
        "memoryMB": build.memory_mib,
        "diskSizeMB": build.disk_mib,
        "tags": Vec::from_iter(build.tags.iter().map(|tag| names::to_e2b_tag(tag))),
    })
}

fn updated(build: &Build) -> Timestamp {
    build.ended_at.unwrap_or(build.created_at)
}
