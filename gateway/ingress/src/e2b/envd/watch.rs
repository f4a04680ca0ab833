//! The watches of `filesystem.Filesystem`: as a stream, or as a watcher that is polled.

use std::sync::Arc;

use async_stream::try_stream;
use axum::{Json, Router, response::Response, routing::post};
use coppice_proto::{
    Code, Error, Result,
    agent::{Change, change::Kind},
};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Visit,
    connect::{Call, Unary},
    entry,
};
use crate::{limits::LISTING_BYTES, ports::Front, service::WatcherId, web::Answer};

pub fn routes() -> Router<Arc<Front>> {
    Router::new()
        .route("/filesystem.Filesystem/WatchDir", post(follow))
        .route("/filesystem.Filesystem/CreateWatcher", post(create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// Lifts a ban that we do not have.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

impl Watch {
    async fn start(self, visit: &Visit) -> Result<WatcherId> {
        let (Visit { services, caller, .. }, at) = (visit, visit.at(&self.path));
        services
            .watchers
            .start(caller, visit.sandbox(), at, self.recursive, self.include_entry)
            .await
    }
}

/// A stream's watcher, which nobody can come back to. A sandbox has room for only a few.
struct Private(Visit, WatcherId);

impl Drop for Private {
    fn drop(&mut self) {
        let (visit, watcher) = (self.0.clone(), self.1);
        tokio::spawn(async move {
            visit.services.watchers.abandon(&visit.caller, visit.sandbox(), watcher).await;
        });
    }
}

async fn follow(mut call: Call) -> Answer<Response> {
    let messages = async {
        let (asked, visit) = (call.only::<Watch>().await?, &call.visit);
        let watcher = Private(visit.clone(), asked.start(visit).await?);
        let changes = visit.services.watchers.read(&visit.caller, visit.sandbox(), watcher.1, true);
        let mut changes = changes.await?;
        let messages = try_stream! {
            let _watcher = watcher;
            yield json!({"start": {}});
            while let Some(change) = changes.try_next().await? {
                let event = event(&change)?;
                yield json!({"filesystem": event});
            }
        };
        Ok(messages.boxed())
    };
    let messages = messages.await;
    call.answer(messages, json!({"keepalive": {}}))
}

async fn create(Unary(visit, asked): Unary<Watch>) -> Answer<Json<Value>> {
    Ok(Json(json!({"watcherId": asked.start(&visit).await?.to_string()})))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Named {
    watcher_id: String,
}

async fn poll(Unary(visit, Named { watcher_id }): Unary<Named>) -> Answer<Json<Value>> {
    let changes =
        visit.services.watchers.read(&visit.caller, visit.sandbox(), watcher_id.parse()?, false);
    let (mut changes, mut events, mut bytes) = (changes.await?, Vec::new(), 0);
    while let Some(change) = changes.try_next().await? {
        let event = event(&change)?;
        bytes += event.to_string().len();
        // An honest agent keeps far less.
        if bytes > LISTING_BYTES / 8 {
            return Err(missed().into());
        }
        events.push(event);
    }
    Ok(Json(json!({"events": events})))
}

async fn remove(Unary(visit, Named { watcher_id }): Unary<Named>) -> Answer<Json<Value>> {
    visit.services.watchers.stop(&visit.caller, visit.sandbox(), watcher_id.parse()?).await?;
    Ok(Json(json!({})))
}

fn event(change: &Change) -> Result<Value> {
    let kind = match change.kind() {
        Kind::Created => "EVENT_TYPE_CREATE",
        Kind::Written => "EVENT_TYPE_WRITE",
        Kind::Removed => "EVENT_TYPE_REMOVE",
        Kind::Renamed => "EVENT_TYPE_RENAME",
        Kind::Metadata => "EVENT_TYPE_CHMOD",
        Kind::Overflow => return Err(missed()),
    };
    Ok(json!({"name": change.path, "type": kind, "entry": change.entry.as_ref().map(entry::view)}))
}

fn missed() -> Error {
    Code::Conflict.because("changes came faster than they were read, and some were missed")
}
