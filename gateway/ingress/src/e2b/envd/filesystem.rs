//! `filesystem.Filesystem`, except for its watches.

use std::sync::Arc;

use axum::{
    Json, Router,
    response::{IntoResponse, Response},
    routing::post,
};
use coppice_proto::{
    Code, Error,
    agent::{LIST_DEPTH, entry::Kind},
    api::GuestPath,
};
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{connect::Unary, entry};
use crate::{
    limits::{LISTING_BYTES, PAGE_ITEMS},
    ports::PortProxy,
    service::{FileSource, Paging, invalid},
    web::ApiResult,
};

pub fn routes() -> Router<Arc<PortProxy>> {
    Router::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/MakeDir", post(make_dir))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
        .route("/filesystem.Filesystem/ListDir", post(list))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PathRequest {
    path: String,
}

async fn stat(Unary(context, PathRequest { path }): Unary<PathRequest>) -> ApiResult<Json<Value>> {
    let (source, at) = (FileSource::Vm(context.sandbox()), context.at(&path));
    let found = context.services.files.stat(&context.caller, source, at).await?.message;
    Ok(Json(json!({"entry": entry::view(&found)})))
}

async fn make_dir(
    Unary(context, PathRequest { path }): Unary<PathRequest>,
) -> ApiResult<Json<Value>> {
    match context
        .services
        .files
        .make_dir(&context.caller, context.sandbox(), context.at(&path))
        .await
    {
        Ok((folder, true)) => Ok(Json(json!({"entry": entry::view(&folder)}))),
        Ok((_, false)) => {
            Err(Code::NameTaken.because(format!("the folder {path:?} exists")).into())
        }
        // A file is in the way.
        Err(Error { code: Code::Conflict, message }) => Err(invalid(message).into()),
        Err(error) => Err(error.into()),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Move {
    source: String,
    destination: String,
}

async fn rename(
    Unary(context, Move { source, destination }): Unary<Move>,
) -> ApiResult<Json<Value>> {
    let source = GuestPath::new(source).user(&context.user);
    let moved = context
        .services
        .files
        .rename(&context.caller, context.sandbox(), source, destination, true)
        .await?;
    Ok(Json(json!({"entry": entry::view(&moved)})))
}

async fn remove(
    Unary(context, PathRequest { path }): Unary<PathRequest>,
) -> ApiResult<Json<Value>> {
    if path.is_empty() {
        return Err(invalid("`path` is empty; name a file or folder").into());
    }
    match context.services.files.remove(&context.caller, context.sandbox(), context.at(&path)).await
    {
        Err(error) if error.code != Code::NotFound => Err(error.into()),
        // This may repeat a call that was cut off between its removal and its sync.
        Err(_) => {
            context.services.files.upload_batch(&context.caller, context.sandbox()).sync().await?;
            Ok(Json(json!({})))
        }
        Ok(()) => Ok(Json(json!({}))),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct List {
    path: String,
    depth: u32,
}

/// E2B does not paginate, so every page is collected. They are kept as JSON text, which takes the
/// least memory.
async fn list(Unary(context, List { path, depth }): Unary<List>) -> ApiResult<Response> {
    let (mut entries, mut top) = (String::new(), None);
    let mut paging = Paging { limit: Some(*PAGE_ITEMS.end()), cursor: None };
    loop {
        let (at, levels) = (context.at(&path), Some(depth.clamp(1, LIST_DEPTH)));
        let page = context.services.files.list(
            &context.caller,
            FileSource::Vm(context.sandbox()),
            at,
            levels,
            paging.clone(),
        );
        let page = page.await?;
        for found in &page.items {
            let slashes = found.path.matches('/').count();
            let is_deepest = slashes + 1 >= *top.get_or_insert(slashes) + LIST_DEPTH as usize;
            if depth > LIST_DEPTH && is_deepest && found.kind() == Kind::Folder {
                return Err(invalid(format!(
                    "a folder is listed {LIST_DEPTH} levels down at most"
                ))
                .into());
            }
            entries += if entries.is_empty() { "" } else { "," };
            entries += &entry::view(found).to_string();
        }
        if entries.len() > LISTING_BYTES {
            let message = format!("the list is over {LISTING_BYTES} bytes; list fewer levels");
            return Err(Code::TooLarge.because(message).into());
        }
        // An empty page that is not the last could go on for ever.
        paging.cursor = page.next_cursor.filter(|_| !page.items.is_empty());
        if paging.cursor.is_none() {
            let body = format!(r#"{{"entries":[{entries}]}}"#);
            return Ok(([(CONTENT_TYPE, "application/json")], body).into_response());
        }
    }
}
