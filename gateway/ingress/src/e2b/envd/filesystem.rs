//! `filesystem.Filesystem`, but for its watches.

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
    ports::Front,
    service::{Paging, invalid},
    web::Answer,
};

pub fn routes() -> Router<Arc<Front>> {
    Router::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/MakeDir", post(make_dir))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
        .route("/filesystem.Filesystem/ListDir", post(list))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct At {
    path: String,
}

async fn stat(Unary(visit, At { path }): Unary<At>) -> Answer<Json<Value>> {
    let found = visit.services.files.stat(&visit.caller, visit.sandbox(), visit.at(&path)).await?;
    Ok(Json(json!({"entry": entry::view(&found)})))
}

async fn make_dir(Unary(visit, At { path }): Unary<At>) -> Answer<Json<Value>> {
    match visit.services.files.make_folder(&visit.caller, visit.sandbox(), visit.at(&path)).await {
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

async fn rename(Unary(visit, Move { source, destination }): Unary<Move>) -> Answer<Json<Value>> {
    let source = GuestPath::new(source).user(&visit.user);
    let moved = visit
        .services
        .files
        .rename(&visit.caller, visit.sandbox(), source, destination, true)
        .await?;
    Ok(Json(json!({"entry": entry::view(&moved)})))
}

async fn remove(Unary(visit, At { path }): Unary<At>) -> Answer<Json<Value>> {
    if path.is_empty() {
        return Err(invalid("`path` is empty; name a file or folder").into());
    }
    match visit.services.files.remove(&visit.caller, visit.sandbox(), visit.at(&path)).await {
        Err(error) if error.code != Code::NotFound => Err(error.into()),
        // This may repeat a call that was cut off between its removal and its sync.
        Err(_) => {
            visit.services.files.upload_batch(&visit.caller, visit.sandbox()).sync().await?;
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

/// E2B has no pages, so they are all gathered, as text, which takes the least room.
async fn list(Unary(visit, List { path, depth }): Unary<List>) -> Answer<Response> {
    let (mut entries, mut top) = (String::new(), None);
    let mut paging = Paging { limit: Some(*PAGE_ITEMS.end()), cursor: None };
    loop {
        let (at, levels) = (visit.at(&path), Some(depth.clamp(1, LIST_DEPTH)));
        let page =
            visit.services.files.list(&visit.caller, visit.sandbox(), at, levels, paging.clone());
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
