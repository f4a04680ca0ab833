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
    EnvdContext,
    connect::{Call, Unary},
    entry,
};
use crate::{limits::LISTING_BYTES, ports::PortProxy, service::WatcherId, web::ApiResult};

pub fn routes() -> Router<Arc<PortProxy>> {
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
    /// Ignored, since Coppice never refuses to watch a network mount.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

impl Watch {
    async fn start(self, context: &EnvdContext) -> Result<WatcherId> {
        let (EnvdContext { services, caller, .. }, at) = (context, context.at(&self.path));
        services
            .watchers
            .start(caller, context.sandbox(), at, self.recursive, self.include_entry)
            .await
    }
}

/// Stops a stream's watcher when dropped. No client can resume it, and a sandbox allows only a few.
struct WatcherGuard(EnvdContext, WatcherId);

impl Drop for WatcherGuard {
    fn drop(&mut self) {
        let (context, watcher) = (self.0.clone(), self.1);
        tokio::spawn(async move {
            context.services.watchers.abandon(&context.caller, context.sandbox(), watcher).await;
        });
    }
}

async fn follow(mut call: Call) -> ApiResult<Response> {
    let messages = async {
        let (body, context) = (call.single_message::<Watch>().await?, &call.context);
        let watcher = WatcherGuard(context.clone(), body.start(context).await?);
        let changes =
            context.services.watchers.read(&context.caller, context.sandbox(), watcher.1, true);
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
    call.respond(messages, json!({"keepalive": {}}))
}

async fn create(Unary(context, body): Unary<Watch>) -> ApiResult<Json<Value>> {
    Ok(Json(json!({"watcherId": body.start(&context).await?.to_string()})))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct WatcherRequest {
    watcher_id: String,
}

async fn poll(
    Unary(context, WatcherRequest { watcher_id }): Unary<WatcherRequest>,
) -> ApiResult<Json<Value>> {
    let changes = context.services.watchers.read(
        &context.caller,
        context.sandbox(),
        watcher_id.parse()?,
        false,
    );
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

async fn remove(
    Unary(context, WatcherRequest { watcher_id }): Unary<WatcherRequest>,
) -> ApiResult<Json<Value>> {
    context.services.watchers.stop(&context.caller, context.sandbox(), watcher_id.parse()?).await?;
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
